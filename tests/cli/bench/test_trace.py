import csv
import io
import json
from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.runtime.errors import StartupError
from kvrelay_cli.bench.trace import read_trace
from kvrelay_cli.bench.workload import Shape

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
DATES = ["%Y-%m-%d %H", "%Y/%m/%dT%H", "%d/%m/%Y %H", "%m/%d/%y %I", "%d.%m.%Y %H", "%d %b %Y %H"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_trace(path)

    return read


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    requests=st.dictionaries(
        st.integers(0, 10**8), st.tuples(*[st.integers(1, 2 * 10**6)] * 2), min_size=1, max_size=5
    ),
    locale=st.sampled_from([",.,", ";,.", ";, ", ";.'", "\t.,", "\t,.", ",.\xa0"]),
    date=st.sampled_from(DATES),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    order=st.permutations(range(5)),
    title=st.sampled_from(["", "sep=;\n", "Requêtes, 2024\n\n"]),
)
def test_a_spreadsheets_copy_reads_as_the_clean_one(
    read, requests, locale, date, encoding, line_end, quoting, order, title
):
    delimiter, decimal, thousands = locale
    rows = [["Timestamp ", "context tokens", "GENERATED_TOKENS", "Notes", ""], [""] * 5]
    for ms, counts in requests.items():
        moment = datetime(2024, 3, 25, 11, 30, 0, 500) + timedelta(milliseconds=ms)
        when = moment.strftime(f"{date}:%M:%S{decimal}%f0{' %p' if '%I' in date else ''}")
        rows.append([when, *(f"{n:,}".replace(",", thousands) for n in counts), "x", ""])
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end, quoting=quoting)
    writer.writerows([row[column] for column in order] for row in rows)
    expected = [Shape((ms - min(requests)) / 1000, *requests[ms]) for ms in sorted(requests)]
    assert read(title + text.getvalue(), encoding) == expected


def test_mooncake_reads_the_same_in_every_wrapping(read):
    records = [
        {"timestamp": 2500, "input_length": 600, "output_length": 3, "hash_ids": [7, 9]},
        {"timestamp": 1000, "input_length": 20, "output_length": 0, "hash_ids": [7]},
    ]
    lines = list(map(json.dumps, records))
    for text in (
        "\r\n\r\n".join(lines),
        json.dumps(records, indent=2),
        "\n".join('"' + line.replace('"', '""') + '"' for line in lines),
        "timestamp;input_length;output_length;hash_ids\n2.500;600;3;[7, 9]\n1.000;20;0;[7]",
    ):
        assert read(text) == [Shape(0, 20, 1, (7,)), Shape(1.5, 600, 3, (7, 9))]


def test_the_order_of_day_and_month_is_needed_only_where_it_matters(read):
    first = HEADER + "01/02/2024 23:59:58,1,1\n"
    assert read(first + "01/02/2024 23:59:59,1,1")[1].due == 1
    with pytest.raises(StartupError, match=r"line 3: .*'02/02/2024 00:00:01'.* day or the month"):
        read(first + "02/02/2024 00:00:01,1,1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "2024-03-25 10:00:01,1.234,5", "line 2: ContextTokens is '1.234', which could"),
        (HEADER + "2024-03-25 10:00:01,1,234,5", "line 2: .* more cells than the header's 3"),
        (HEADER + "2024-03-25 10:00:01,12,#REF!", "line 2: GeneratedTokens is '#REF!'"),
        (HEADER + "2024-03-25 10:00:01,12.5,5", "'12.5', not a whole number"),
        (HEADER + "3/25/2024 10:00,12,5", "'3/25/2024 10:00', which has lost its seconds"),
        (HEADER + "15:46.7,12,5", "'15:46.7', which has lost its seconds or its hour"),
        (HEADER + "2024-03-25 10:07:00,12,5\n" * 2, "every time is a whole minute"),
        (HEADER, "it has no requests"),
        ("TIMESTAMP,ContextTokens\n", "0 columns are called GeneratedTokens"),
        ('{"timestamp": 0, "input_length": 1}', "line 1: output_length is ''"),
        ('{"timestamp": 0}\n\n{"timest', "line 3: .* is not a whole JSON object"),
        ("PK\x03\x04", "save it as CSV"),
    ],
)
def test_what_is_lost_or_ambiguous_is_refused(read, text, message):
    with pytest.raises(StartupError, match=message):
        read(text)


def test_a_trace_that_would_fill_the_memory_is_refused_at_once(tmp_path):
    with (path := tmp_path / "week.csv").open("wb") as file:
        file.truncate((128 << 20) + 1)
    with pytest.raises(StartupError, match="has 134217729 bytes, above the limit of 134217728"):
        read_trace(path)
