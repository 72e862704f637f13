"""Builds the Dockerfile with Buildah, on a base from debootstrap, so that it needs no registry.

Packages come from wherever this host's apt and pip get theirs. Those settings are mounted into each
step of the build, and are no part of the image.
"""

import ast
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helm.chart import ROOT, run
from tests.helm.sandbox import Image

SUITE = "bookworm"
CACHE = ROOT / f"build/image-base-{SUITE}"
PIP_SOURCES = ("index-url", "extra-index-url", "find-links", "no-index", "constraint")
PIP_NETWORK = ("cert", "proxy", "trusted-host", "timeout", "default-timeout")


class Builder:
    def __init__(self, folder):
        """Everything that it builds is kept in `folder`."""
        self._folder = folder
        self._settings = folder / "settings"

    def buildah(self, *arguments):
        storage = ["--root", self._folder / "storage", "--runroot", self._folder / "run"]
        return run("buildah", *storage, "--storage-driver=overlay", *arguments).strip()

    def add_base(self):
        """Like the default base, it has a `python` and a `pip` that installs to /usr/local."""
        container = self.buildah("from", "scratch")
        self.buildah("add", container, _debian())
        path = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.buildah("config", f"--env=PATH={path}", "--env=LANG=C.UTF-8", container)
        self.buildah("commit", "--rm", container, "base")

    def build(self, target, *flags):
        flags += ("--isolation=chroot", "--pull-never", "--build-arg=PYTHON_IMAGE=base")
        flags += ("--build-arg=TORCH_INDEX_URL=",)
        volumes = [f"--volume={here}:{there}:ro" for there, here in self.mounts().items()]
        self.buildah(
            "build", "--layers", f"--target={target}", "-t", target, *flags, *volumes, ROOT
        )

    def describe(self, target):
        return json.loads(self.buildah("inspect", "--type=image", target))["OCIv1"]

    def mount(self, target):
        config = self.describe(target)["config"]
        root = Path(self.buildah("mount", self.buildah("from", "--pull-never", target)))
        env = dict(each.split("=", 1) for each in config["Env"])
        return Image(env, root, tuple(config["Entrypoint"]), config["User"])

    def mounts(self):
        """What a step of the build sees of this host, by its path there."""
        self._settings.mkdir(exist_ok=True)
        pip, paths = _pip_settings()
        acquire = run("apt-config", "dump", "Acquire") if shutil.which("apt-config") else ""
        apt = "".join(re.findall(r"^Acquire::(?:https?::|Check-).*\n", acquire, re.M))
        mounts = {"/etc/apt/sources.list": CACHE / "sources.list"}
        for there, text in {"/etc/pip.conf": pip, "/etc/apt/apt.conf": apt}.items():
            mounts[there] = self._settings / Path(there).name
            mounts[there].write_text(text)
        return mounts | paths


@contextlib.contextmanager
def builder(folder):
    """Yields one that has the base, and removes all that it built at the end."""
    for name in ("buildah", "debootstrap"):
        if not shutil.which(name):
            pytest.skip(f"needs {name}: apt-get install buildah debootstrap")
    if os.geteuid() != 0:
        pytest.skip("needs root, for debootstrap and for Buildah's chroot")
    made = Builder(folder)
    try:
        made.add_base()
        yield made
    finally:
        made.buildah("rm", "--all")
        made.buildah("rmi", "--all", "--force")


def _debian():
    """An archive of Debian with Python, which is made once."""
    archive = CACHE / "root.tar"
    if not archive.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            root = Path(scratch, "root")
            packages = "--include=ca-certificates,libpython3-dev,python3-venv"
            run("debootstrap", "--variant=minbase", packages, SUITE, root, *_mirror())
            run("chroot", root, "/usr/bin/python3", "-m", "venv", "/usr/local")
            (root / "etc/apt/sources.list").rename(CACHE / "sources.list")
            # What debootstrap downloaded, and what it copied from this host.
            unwanted = ["var/cache/apt", "var/lib/apt/lists", "var/log/bootstrap.log", "dev/*"]
            unwanted += ["etc/hostname", "etc/resolv.conf"]
            excluded = [f"--exclude=./{path}" for path in unwanted]
            run("tar", "-C", root, *excluded, "-cf", Path(scratch, "root.tar"), ".")
            Path(scratch, "root.tar").rename(archive)
    return archive


def _mirror():
    """The one that this host's apt uses. Where it has none, debootstrap takes its default."""
    if not shutil.which("apt-get"):
        return []
    return run("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()[:1]


def _pip_settings():
    """A pip.conf that finds this host's files under /mnt, and those files by their path there.

    They are numbered, since Buildah leaves each mount point in the image, empty.
    """
    listed = re.findall(
        r"^(\S+?)\.([\w-]+)=(.*)", run(sys.executable, "-m", "pip", "config", "list"), re.M
    )
    rank = ["global", "install", ":env:"]  # The last one wins.
    settings = {
        name: ast.literal_eval(value)
        for wanted in rank
        for section, name, value in listed
        if section == wanted and name in PIP_SOURCES + PIP_NETWORK
    }
    lines, paths = ["[global]"], {}
    for name, value in settings.items():
        words = value.split()
        for index, word in enumerate(words):
            if (path := word.removeprefix("file://")).startswith("/") and os.path.exists(path):
                # An index on disk links to files beside it.
                shared = Path(path).parent if name.endswith("index-url") else Path(path)
                paths[there := f"/mnt/{len(paths)}"] = shared
                words[index] = word.replace(str(shared), there, 1)
        lines.append(f"{name} = {' '.join(words)}")
    return "\n".join(lines) + "\n", paths
