"""How `kvrelay up` runs a service: as usual, except that it ends when the launcher does."""

import os
import signal
import threading

from kvrelay_cli.main import main


def _stop_with_launcher() -> None:
    os.read(0, 1)  # Nothing is ever written, so this returns when the launcher's end closes.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It writes to a terminal that it does not own.
    threading.Thread(target=_stop_with_launcher, daemon=True).start()
    main(prog_name="kvrelay")
