"""Log lines, as text or JSON. A call's `extra` may hold `fields`, such as a request's ids."""

import json
import logging
import math
from datetime import UTC, datetime

EXPORTER_QUIET_SECONDS = 60  # With its collector down, the exporter would log at every retry.


class _Text(logging.Formatter):
    def __init__(self, service: str) -> None:
        pattern = "%(asctime)s %(levelname)s %(service)s: %(message)s"
        super().__init__(pattern, "%H:%M:%S", defaults={"service": service})
        self._service = service

    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={value}" for name, value in _fields(record).items())
        return " ".join((super().formatMessage(record), *pairs))


class _Json(_Text):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | _fields(record))


class _QuietExporter(logging.Filter):
    _last = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name.startswith("opentelemetry"):
            if record.created - self._last < EXPORTER_QUIET_SECONDS:
                return False
            self._last = record.created
        return True


def start_logging(service: str, level: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter((_Json if log_format == "json" else _Text)(service))
    handler.addFilter(_QuietExporter())
    logging.root.addHandler(handler)
    logging.captureWarnings(True)
    for package in ("", "_gateway", "_prefill", "_decode", "_kernels"):
        logging.getLogger(f"kvrelay{package}").setLevel(level.upper())


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields: dict[str, object] = getattr(record, "fields", {})
    return {name: value for name, value in fields.items() if value not in (None, "")}
