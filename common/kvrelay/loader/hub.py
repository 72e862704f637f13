"""Downloads a model's files from the hub, or says in one sentence why it cannot."""

import errno
import io
import os
import re
import warnings
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub as hub  # It imports its submodules only when they are first used.

from kvrelay.runtime.errors import StartupError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_FETCHED_AT_ONCE = 4 << 20


def download(model: str, revision: str | None, files: list[str], flag: str) -> Path:
    # Its warning of a full disk prints a line of source, and the download's error says the same.
    warnings.filterwarnings("ignore", "Not enough free disk space")
    try:
        commit = _served_commit(model, revision) or revision
        return Path(hub.snapshot_download(model, revision=commit, allow_patterns=files))
    except Exception as error:  # The hub client raises its HTTP library's errors beside its own.
        raise StartupError(f"{flag} is {model!r}, {_why_not(error, model, revision)}") from error


def tensor_headers(model: str, commit: str, file: str) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each tensor's dtype and shape, for which only the start of the file is fetched."""
    try:
        tensors = hub.parse_safetensors_file_metadata(model, file, revision=commit).tensors
    except Exception as error:  # As in `download`.
        raise StartupError(f"the model is {model!r}, {_why_not(error, model, commit)}") from error
    return {name: (each.dtype, tuple(each.shape)) for name, each in tensors.items()}


def file_names(model: str, commit: str) -> list[str] | None:
    """None if the hub cannot be asked."""
    try:
        return [each.rfilename for each in hub.model_info(model, revision=commit).siblings or ()]
    except Exception:  # As in `download`.
        return None


def open_remote(model: str, commit: str, file: str) -> BinaryIO:
    """A file on the hub, of which only the parts that are read are fetched."""
    return io.BufferedReader(_RemoteFile(model, commit, file), _FETCHED_AT_ONCE)


class _RemoteFile(io.RawIOBase):
    def __init__(self, model: str, commit: str, file: str) -> None:
        self._model, self._commit, self._at = model, commit, 0
        self._url = hub.hf_hub_url(model, file, revision=commit)
        try:
            self._size = hub.get_hf_file_metadata(self._url).size or 0
        except Exception as error:  # As in `download`.
            raise self._failure(error) from error

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._size}[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if (count := min(len(buffer), self._size - self._at)) <= 0:
            return 0
        headers = build_hf_headers() | {"Range": f"bytes={self._at}-{self._at + count - 1}"}
        try:
            with hub.get_session().stream(
                "GET", self._url, headers=headers, timeout=60
            ) as response:
                hub.hf_raise_for_status(response)
                if response.status_code != HTTPStatus.PARTIAL_CONTENT and count < self._size:
                    raise OSError("it does not serve parts of files, so download the file first")
                buffer[:count] = response.read()
        except Exception as error:  # As in `download`.
            raise self._failure(error) from error
        self._at += count
        return count

    def _failure(self, error: Exception) -> StartupError:
        reason = _why_not(error, self._model, self._commit)
        return StartupError(f"the model is {self._model!r}, {reason}")


def _served_commit(model: str, revision: str | None) -> str | None:
    """Finds the commit from a file, since a mirror's API can name a newer one than it holds."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    try:  # This tries once, whereas a download would keep retrying a hub that is down.
        hub.get_hf_file_metadata(hub.hf_hub_url(model, "config.json", revision=revision))
    except Exception:  # The snapshot then comes from the cache, or fails with the cause.
        return None
    # This also notes the commit in the cache, for a later start without the hub.
    return Path(hub.hf_hub_download(model, "config.json", revision=revision)).parent.name


def _why_not(error: Exception, model: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    match cause or error:
        case errors.GatedRepoError():
            page = f"{constants.ENDPOINT}/{model}"
            return f"which is gated: ask for access at {page}, then set HF_TOKEN to your token"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                "which is neither a folder nor a model on the hub: "
                "check its spelling, or set HF_TOKEN if it is private"
            )
        case errors.RevisionNotFoundError():
            return f"which has no revision {revision or 'main'!r} on the hub"
        case errors.OfflineModeIsEnabled():
            return "which is neither a folder nor fully downloaded, and HF_HUB_OFFLINE is set"
    reason = " ".join(str(cause or error).split())
    for number in _CANNOT_WRITE:
        if (fault := os.strerror(number)) in reason:  # Xet's errors have the text but no errno.
            return (
                f"which cannot be saved in {constants.HF_HUB_CACHE} ({fault}): "
                "set HF_HUB_CACHE to a writable folder with room for it"
            )
    return f"which is not a folder and cannot be downloaded from {constants.ENDPOINT}: {reason}"
