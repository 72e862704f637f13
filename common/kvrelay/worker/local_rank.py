"""The main program of a rank that the first one on its host has started."""

import gc
import logging
import os
import sys
import threading
import time

import orjson
import uvloop

from kvrelay.telemetry.logs import start_logging
from kvrelay.worker.settings import WorkerSettings

CAUSE_WAIT_SECONDS = 1.0  # The leader usually says why first.


def main() -> None:
    gc.disable()
    values, role, backend, local = orjson.loads(sys.stdin.buffer.readline())
    settings = WorkerSettings(**values)
    start_logging(settings.log_name(role, local), settings.log_level, settings.log_format)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    from kvrelay.worker.follower import serve_follower  # It takes seconds.

    uvloop.run(serve_follower(settings, role, backend, local))


def _end_with_parent() -> None:
    os.read(0, 1)  # Nothing more is written, so this returns when the parent's end closes.
    time.sleep(CAUSE_WAIT_SECONDS)
    logging.critical("the first rank on this host is lost, so this one ends")
    os._exit(1)


if __name__ == "__main__":
    main()
