"""Keeps what callers can have loaded inside the folder that the operator names."""

import os
from collections.abc import Iterable
from pathlib import Path

from kvrelay.runtime.errors import StartupError


def folder_under(root: str | None, path: str) -> Path:
    """A relative path starts at the root. No error says whether anything outside it exists."""
    if not root:
        raise StartupError("nothing can be loaded, since no --weights-root was given")
    if "\0" in path:
        raise StartupError("it is not a path")
    folder = Path(os.path.realpath(Path(root).expanduser() / path))
    refuse_outside(root, [folder])
    if not os.path.isdir(folder):
        raise StartupError("it is not a folder")
    return folder


def refuse_outside(root: str | None, paths: Iterable[Path]) -> None:
    """Links are followed."""
    real_root = os.path.realpath(os.path.expanduser(root or ""))
    if not (root and all(Path(os.path.realpath(each)).is_relative_to(real_root) for each in paths)):
        raise StartupError(f"it leads outside --weights-root {root}")


def check_root(root: str | None) -> None:
    if root and not os.path.isdir(os.path.expanduser(root)):
        raise StartupError(f"--weights-root is {root!r}, which is not a folder")
