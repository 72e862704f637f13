"""Runs services as child processes: fails fast while they start, and restarts them afterwards."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import click

from kvrelay.runtime.errors import StartupError
from kvrelay_cli.http_client import error_of

POLL_SECONDS = 0.1
STOP_SECONDS = 10.0  # Beyond a child's drain time.
LONGEST_RESTART_DELAY_SECONDS = 30.0
HEALTHY_SECONDS = 20.0  # A child that dies sooner waits longer each time.


@dataclass(frozen=True)
class Child:
    name: str
    service: str
    arguments: list[str]
    settings: Any
    descriptors: tuple[int, ...] = ()
    """Open files that it inherits."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)


class _Process:
    def __init__(self, child: Child) -> None:
        self.child = child
        self.restart_delay = 0.0
        self.restart_at: float | None = None
        self.start()

    def start(self) -> None:
        self.restart_at, self.started_at = None, time.monotonic()
        command = [sys.executable, "-P", "-m", "kvrelay_cli.supervised", self.child.service]
        self.popen = subprocess.Popen(
            [*command, *self.child.arguments],
            stdin=subprocess.PIPE,  # Its closing tells the child that this process is gone.
            pass_fds=self.child.descriptors,
            env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", **self.child.variables},
            process_group=0,  # Ctrl-C comes here only, so that the children stop in order.
        )

    def death(self) -> str | None:
        if (code := self.popen.poll()) is None:
            return None
        how = (
            f"exited with code {code}"
            if code >= 0
            else f"was killed by {signal.Signals(-code).name}"
        )
        return f"{self.child.name} (pid {self.popen.pid}) {how}"

    def restart_if_dead(self) -> None:
        now = time.monotonic()
        if self.restart_at is None and (death := self.death()):
            if now - self.started_at > HEALTHY_SECONDS:
                self.restart_delay = 0
            self.restart_at = now + self.restart_delay
            click.echo(f"{death}; restarting it in {self.restart_delay:g} s", err=True)
            self.restart_delay = min(2 * self.restart_delay or 0.25, LONGEST_RESTART_DELAY_SECONDS)
        if self.restart_at is not None and now >= self.restart_at:
            self.start()


class Supervisor:
    def __init__(self, children: Sequence[Child]) -> None:
        self._children = children
        self._processes: list[_Process] = []
        self._stopping = False
        self._hurry = False

    def run(self, ask_ready: Callable[[], None], on_ready: Callable[[], None]) -> None:
        """Returns after SIGINT, SIGTERM or SIGHUP. No child outlives it.

        `ask_ready` raises OSError until the cluster is ready.
        """
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                signal.signal(number, self._on_signal)
        try:
            for child in self._children:
                self._processes.append(_Process(child))
            if self._wait_until_ready(ask_ready):
                threading.Thread(target=on_ready, daemon=True).start()
            while not self._stopping:
                for process in self._processes:
                    process.restart_if_dead()
                time.sleep(POLL_SECONDS)
        finally:
            self._stop_all()

    def _on_signal(self, number: int, _: object) -> None:
        """SIGTERM starts a drain. Any other signal, or a second one, stops without waiting."""
        self._hurry = self._stopping or number != signal.SIGTERM
        self._stopping = True

    def _wait_until_ready(self, ask_ready: Callable[[], None]) -> bool:
        while not self._stopping:
            for process in self._processes:
                if death := process.death():
                    raise StartupError(f"{death} while starting; its own message is above")
            try:
                ask_ready()
                return True
            except OSError as error:
                if (refusal := error_of(error)).get("code") == "mismatched":
                    raise StartupError(refusal["message"]) from error
                time.sleep(POLL_SECONDS)
        return False

    def _stop_all(self) -> None:
        """The gateway goes first, so its requests finish on workers that are still ready."""
        for index, process in enumerate(self._processes):
            popen, settings = process.popen, process.child.settings
            timeout = getattr(settings, "pre_stop_seconds", 0) + settings.drain_seconds
            deadline = time.monotonic() + (timeout + STOP_SECONDS if self._stopping else 0)
            popen.terminate()
            while popen.poll() is None and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS / 4)
                if self._hurry:
                    popen.terminate()  # A second signal cuts its drain short.
                    deadline = min(deadline, time.monotonic() + STOP_SECONDS)
                elif process.child.service == "gateway":
                    for worker in self._processes[index + 1 :]:  # Its streams still need them.
                        worker.restart_if_dead()
            popen.kill()
            popen.wait()
