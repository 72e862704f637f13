"""Downloads a model's files from the hub, or says in one sentence why it cannot."""

import errno
import os
import re
import warnings
from pathlib import Path

import huggingface_hub as hub  # It imports its submodules only when they are first used.

from kvrelay.runtime.errors import StartupError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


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
