"""Reads Azure and Mooncake traces, also as a spreadsheet or a Windows editor saves them."""

import contextlib
import csv
import functools
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import UNICODE, decoded
from kvrelay_cli.bench.workload import Shape

_AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE = ("timestamp", "input_length", "output_length")
_MAX_TOKENS = 10_000_000
_MAX_BYTES = 128 << 20  # Reading a trace takes about 25 times its size in memory.
# Only the ASCII text and the spaces in numbers matter, so Latin-1 stands in for other code pages.
_ENCODINGS = (*UNICODE, "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1")
_FILLER = re.compile(r"[\s,;\"\[\]]*$|\s*(```|//|# )")
_MOMENT = re.compile(
    r"(?P<date>.+?)[T ,]+(?P<clock>\d\d?:\d\d:\d\d)(?:[.,](?P<fraction>\d+))?"
    r" ?(?P<half>[AP]M)? ?(?:UTC)?(?P<zone>Z|[+-]\d\d(?::?\d\d)?)?"
)
_PLAIN_DATES = ("%Y %m %d", "%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_DATE_FIX = "save the original with that column as text, or formatted as yyyy-mm-dd hh:mm:ss.000"


@dataclass(frozen=True)
class _Row:
    line: int
    cells: dict[str, Any]
    thousands_mark: str = ","

    def __getitem__(self, name: str) -> Any:
        return self.cells.get(_key(name), "")

    def wrong(self, name: str, problem: str) -> ValueError:
        return ValueError(f"line {self.line}: {name} is {self[name]!r:.60}, {problem}")


def read_trace(path: Path) -> list[Shape]:
    """Returns the requests in order of arrival, with the first at time 0."""
    try:
        if (size := path.stat().st_size) > _MAX_BYTES:
            limit = f"above the limit of {_MAX_BYTES}"
            raise ValueError(f"it has {size} bytes, {limit}; keep its start, as `head -n` does")
        lines = re.split(r"\r\n?|\n", _text_of(path.read_bytes()))
        if not any(map(str.strip, lines)):
            raise ValueError("it is empty")
        is_json = any(re.match(r'[\s"\[]*\{', line) for line in lines[:20])
        rows = list(_json_rows(lines) if is_json else _table_rows(lines))
        if not rows:
            raise ValueError("it has no requests")
        if _key(_AZURE[1]) in rows[0].cells:
            columns, times = _AZURE, _seconds_from_dates(rows)
        else:
            columns, times = _MOONCAKE, [_number(row, "timestamp") / 1000 for row in rows]
        shapes = [
            Shape(due, _tokens(row, columns[1]), _tokens(row, columns[2]), _block_ids(row))
            for due, row in zip(times, rows, strict=True)
        ]
    except (OSError, ValueError, csv.Error) as error:
        raise StartupError(f"--trace {path}: {getattr(error, 'strerror', error)}") from error
    shapes.sort(key=lambda shape: shape.due)
    return [replace(shape, due=round(shape.due - shapes[0].due, 6)) for shape in shapes]


def _text_of(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("it is a workbook or an archive; save it as CSV, or unpack it")
    # NFKC makes no-break spaces and full-width digits plain.
    return unicodedata.normalize("NFKC", decoded(data, _ENCODINGS))


@functools.lru_cache
def _key(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _json_rows(lines: list[str]) -> Iterator[_Row]:
    # A spreadsheet quotes each line, and may have split it at its commas.
    lines = [",".join(*csv.reader([line])) if line.startswith('"{') else line for line in lines]
    text = "\n".join("" if re.match(r"\s*(```|//|#)", line) else line for line in lines)
    between, decoder = re.compile(r"[\s,;\[\]]*"), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (gap := between.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise ValueError(f"line {line}: {lines[line - 1]!r:.60} is not a whole JSON object")
        yield _Row(line, {_key(name): value for name, value in record.items()})


def _table_rows(lines: list[str]) -> Iterator[_Row]:
    start, delimiter, header = _find_header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        line, cells = start + reader.line_num, [cell.strip() for cell in cells]
        first = next(filter(None, cells), "")
        if _FILLER.match(first) or _key(first) in ("total", "totals", "sum", "grandtotal"):
            continue
        if line == start + 1 and not re.search(r"[\d#]", lines[start]):
            continue  # Units, under the header.
        if any(cells[len(header) :]):
            raise ValueError(
                f"line {line}: {lines[line - 1]!r:.60} has more cells than the header's "
                f"{len(header)}; quote any value that has {delimiter!r} in it"
            )
        named = dict(zip(header, cells, strict=False))
        decimal_comma = delimiter == ";" or re.search(r":\d\d,\d", named.get("timestamp", ""))
        yield _Row(line, named, "." if decimal_comma else ",")


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Returns the header's line number, delimiter and columns. Earlier lines are skipped."""
    for number, line in enumerate(lines[:100], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = list(map(_key, cells))
            for columns in (_AZURE, _MOONCAKE):
                counts = {name: header.count(_key(name)) for name in columns}
                if sum(map(bool, counts.values())) < 2:
                    continue
                for name, count in counts.items():
                    if count != 1:
                        raise ValueError(f"line {number}: {count} columns are called {name}, not 1")
                return number, delimiter, header
    raise ValueError(
        f"it has neither Azure's columns ({', '.join(_AZURE)}) "
        f"nor Mooncake's fields ({', '.join(_MOONCAKE)})"
    )


def _number(row: _Row, name: str) -> float:
    text = str(row[name]).strip()
    if isinstance(row[name], str):
        if lone_mark := re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}", text):
            if lone_mark[1] != row.thousands_mark:
                raise row.wrong(name, "which could be a fraction or thousands; remove the mark")
            text = text.replace(lone_mark[1], "")
        elif grouped := re.fullmatch(r"[1-9]\d{0,2}([., '])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", text):
            text = text.replace(grouped[1], "")
        text = text.replace(",", ".")
    if not re.fullmatch(r"\d{1,20}(\.\d*)?([eE][+-]?\d\d?)?", text):
        raise row.wrong(name, "not a number of 0 or more; correct it or remove the line")
    return float(text)


def _tokens(row: _Row, name: str) -> int:
    count = _number(row, name)
    if not count.is_integer() or count > _MAX_TOKENS:
        raise row.wrong(name, f"not a whole number up to {_MAX_TOKENS}")
    return max(1, int(count))


def _block_ids(row: _Row) -> tuple[int, ...]:
    ids = re.findall(r"[^\s,;'\"\[\]]+", str(row["hash_ids"] or ""))
    if not all(re.fullmatch(r"-?\d+(\.0)?", one) for one in ids):
        raise row.wrong("hash_ids", "not a list of whole numbers")
    return tuple(int(one.removesuffix(".0")) for one in ids)


def _seconds_from_dates(rows: list[_Row]) -> list[float]:
    """Whether the day or the month comes first matters only if it changes the intervals."""
    readings, failures = [], []
    for order in ("%d %m", "%m %d"):
        moments: list[datetime] = []
        try:
            moments.extend(_moment(row, order) for row in rows)
            readings.append([(moment - moments[0]).total_seconds() for moment in moments])
        except ValueError as error:
            failures.append((len(moments), error))
    if not readings:
        raise max(failures, key=lambda failure: failure[0])[1]
    for row, one, other in zip(rows, readings[0], readings[-1], strict=True):
        if one != other:
            raise row.wrong("TIMESTAMP", f"where the day or the month may be first; {_DATE_FIX}")
    is_cut = all(re.search(r"\d:\d\d:00(?![.,]0*[1-9])", str(row["TIMESTAMP"])) for row in rows)
    if is_cut and len(set(readings[0])) < len(rows):
        raise rows[0].wrong("TIMESTAMP", f"and every time is a whole minute; {_DATE_FIX}")
    return readings[0]


def _moment(row: _Row, order: str) -> datetime:
    text = str(row["TIMESTAMP"]).upper()
    if (parts := _MOMENT.fullmatch(text)) and (day := _day(parts["date"], order)):
        with contextlib.suppress(ValueError):
            clock = time.fromisoformat(
                f"{parts['clock']:0>8}.{parts['fraction'] or 0}{parts['zone'] or 'Z'}"
            )
            if parts["half"]:
                clock = clock.replace(hour=clock.hour % 12)
            return datetime.combine(day, clock) + timedelta(hours=12 * (parts["half"] == "PM"))
    if re.fullmatch(r"[^:]*\d:\d\d([.,]\d+)?( ?[AP]M)?", text):
        raise row.wrong("TIMESTAMP", f"which has lost its seconds or its hour; {_DATE_FIX}")
    raise row.wrong("TIMESTAMP", f"not a date and time; remove the line, or {_DATE_FIX}")


@functools.lru_cache
def _day(text: str, order: str) -> datetime | None:
    order = "%d %m" if "." in text else order  # Nobody writes month.day.year.
    for pattern in (*_PLAIN_DATES, f"{order} %Y", f"{order} %y"):
        with contextlib.suppress(ValueError):
            return datetime.strptime(re.sub(r"[-/., ]+", " ", text).strip(), pattern)
    return None
