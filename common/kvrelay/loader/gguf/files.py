"""Finds the GGUF files that a model's name stands for, on disk or on the hub."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from kvrelay.loader import hub
from kvrelay.runtime.errors import StartupError

MAGIC = b"GGUF"
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_ON_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::(.+)|/(.+\.gguf))")
_NO_MODEL = re.compile(r"mmproj|^mtp-|imatrix\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class GgufFiles:
    folder: Path
    """For a model on the hub, its snapshot, which is named by its commit."""
    names: tuple[str, ...]
    """One file, or each part of a split one."""
    hub_name: str | None = None

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.names]

    def fetch(self) -> None:
        if self.hub_name and not all(path.exists() for path in self.paths):
            hub.download(self.hub_name, self.folder.name, list(self.names), "the model")

    def open(self, path: Path) -> BinaryIO:
        """Of a file that has not been downloaded, only what is read is fetched."""
        if self.hub_name and not path.exists():
            name = path.relative_to(self.folder).as_posix()
            return hub.open_remote(self.hub_name, self.folder.name, name)
        try:
            return path.open("rb")
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from error


def find_gguf(
    model: str, revision: str | None, flag: str, beside: Sequence[str]
) -> GgufFiles | None:
    """Returns None if `model` names no GGUF. From the hub it fetches only the files `beside` it."""
    path = Path(os.path.expanduser(model)).absolute()
    folder, _, tag = str(path).rpartition(":")
    if os.path.isdir(path):
        names = _names_in(path)
        if any(path.glob("*.safetensors*")) or not _models(names):
            return None
        found = GgufFiles(path, _choose(names, "", model, flag))
    elif os.path.isfile(path):
        if path.suffix != ".gguf" and not _has_magic(path):
            return None
        found = GgufFiles(path.parent, _parts(path.name))
    elif os.path.isdir(folder):
        found = GgufFiles(Path(folder), _choose(_names_in(Path(folder)), tag, model, flag))
    elif named := _ON_HUB.fullmatch(model):
        return _on_hub(named[1], named[2] or named[3], revision, flag, beside)
    elif path.suffix == ".gguf":
        raise StartupError(f"{flag} is {model!r}, but there is no such file")
    else:
        return None
    if revision:
        raise StartupError(f"--revision is {revision!r}, but {flag} {model} is not on the hub")
    return found


def _on_hub(
    repo: str, tag: str, revision: str | None, flag: str, beside: Sequence[str]
) -> GgufFiles:
    snapshot = hub.download(repo, revision, list(beside), flag)
    listed = hub.file_names(repo, snapshot.name)
    if listed is None:  # With no hub, the choice is among the files that were downloaded.
        listed = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
    return GgufFiles(snapshot, _choose(listed, tag, f"{repo}:{tag}", flag), repo)


def _choose(names: Iterable[str], tag: str, model: str, flag: str) -> tuple[str, ...]:
    """`tag` is a file's name, the quantization with which a name ends, or empty for any."""
    models = _models(names)
    ending = re.compile(rf"(.*[-./])?{re.escape(tag)}\.gguf", re.IGNORECASE)
    fitting = [name for name in models if not tag or ending.fullmatch(_PART.sub("", name))]
    fitting = [name for name in models if tag in _parts(name)] or fitting
    if len(fitting) == 1:
        return _parts(fitting[0])
    if not models:
        raise StartupError(f"{flag} is {model!r}, but no GGUF model was found there")
    raise StartupError(
        f"{flag} is {model!r}, which fits {len(fitting) or 'none'} of the GGUF models there: "
        f"after a colon, name one of {', '.join(fitting or models)}"
    )


def _models(names: Iterable[str]) -> list[str]:
    """The first file of each model."""
    own = (n for n in names if n.endswith(".gguf") and not _NO_MODEL.search(Path(n).name))
    return sorted({_parts(name)[0] for name in own})


def _parts(name: str) -> tuple[str, ...]:
    if not (split := _PART.search(name)):
        return (name,)
    numbers = range(1, max(int(split[1]), 1) + 1)
    return tuple(_PART.sub(f"-{number:05}-of-{split[1]}", name) for number in numbers)


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*.gguf")]


def _has_magic(path: Path) -> bool:
    """Ollama keeps its GGUF files under names with no suffix."""
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False
