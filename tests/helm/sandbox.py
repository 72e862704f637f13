"""Runs a command as a container runtime would: in its own namespaces, on a read-only root."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import kvrelay
from tests.helm.chart import program
from tests.support.cluster import wait_until

INSTALLATION = [sys.base_prefix, sys.prefix, Path(kvrelay.__file__).parents[2]]


@dataclass(frozen=True)
class Image:
    """With no `root`, this Python installation and checkout stand in for an image's files."""

    env: dict = field(default_factory=dict)
    root: Path | None = None
    entrypoint: tuple = ()
    user: str = "0:0"

    def environment(self):
        if self.root:
            return dict(self.env)
        path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        return {"PATH": path, "PYTHONPATH": os.environ.get("PYTHONPATH", "")} | self.env


class Names:
    """A folder of the files by which containers look up host names."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        (folder / "host.conf").write_text("multi on\n")
        self.publish([])

    def publish(self, hosts):
        """`hosts` has pairs of an address and a name. Running containers see them at once."""
        lines = (f"{address} {name}\n" for address, name in [("127.0.0.1", "localhost"), *hosts])
        (self.folder / "next").write_text("".join(lines))
        (self.folder / "next").rename(self.folder / "hosts")


@dataclass(frozen=True)
class Sandbox:
    image: Image
    hostname: str
    network: str  # The path of a network namespace.
    names: Names
    mounts: list  # Each is a folder here, its path inside, and whether it is read-only.
    user: str  # UID:GID.
    group: int | None = None  # One more.

    def start(self, command, variables, log):
        """`variables` are added to the image's own."""
        # bwrap cannot kill a child of another user, but the end of a PID namespace around it does.
        words = ["setpriv", "--pdeathsig=KILL", "nsenter", f"--net={self.network}"]
        words += ["unshare", "--pid", "--mount-proc", "--kill-child", program("bwrap")]
        words += ["--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts"]
        words += ["--hostname", self.hostname, *self._files(), "--remount-ro", "/", "--chdir", "/"]
        uid, gid = self.user.split(":")
        words += ["setpriv", f"--reuid={uid}", f"--regid={gid}", f"--groups={self.group or gid}"]
        words += ["--no-new-privs", "--inh-caps=-all", *command]
        env = self.image.environment() | variables
        return subprocess.Popen(words, env=env, stdout=log, stderr=log)

    def _files(self):
        kernel = ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
        volumes = [word for mount in self.mounts for word in _bind(*mount)]
        if self.image.root:
            return [*self._image_files(), *kernel, *volumes]
        sources = self.image.environment()["PYTHONPATH"].split(":")
        paths = filter(os.path.exists, ["/usr", "/bin", "/lib", "/lib64", *INSTALLATION, *sources])
        installed = [word for path in paths for word in _bind(path, path)]
        # The checkout may be under /tmp, so it comes after the volumes.
        return [*kernel, *volumes, *installed, *_bind(self.names.folder, "/etc")]

    def _image_files(self):
        """Entry by entry, so that mount points and the files for names can be put among them."""
        root, own = self.image.root, ("hosts", "host.conf", "nsswitch.conf")
        entries = [path for path in root.iterdir() if path.name != "etc"]
        entries += [path for path in (root / "etc").iterdir() if path.name not in own]
        words = ["--perms", "755", "--dir", "/etc", *_bind(self.names.folder, "/.names")]
        for path in entries:
            how = ["--symlink", path.readlink()] if path.is_symlink() else ["--ro-bind", path]
            words += [*how, f"/{path.relative_to(root)}"]
        for name in own:
            words += ["--symlink", f"/.names/{name}", f"/etc/{name}"]
        return words


def _bind(folder, path, read_only=True):
    return ["--perms", "755", "--dir", path, "--ro-bind" if read_only else "--bind", folder, path]


def main_process(started):
    """The process of the command itself, given what `Sandbox.start` returned."""
    [bwrap] = psutil.Process(started.pid).children()
    return bwrap.children()[0]


def kill(started):
    """Returns once every process in the sandbox has ended."""
    running = started.poll() is None
    within = psutil.Process(started.pid).children(recursive=True) if running else []
    started.kill()
    started.wait()
    wait_until(lambda: all(map(_has_ended, within)))


def _has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
