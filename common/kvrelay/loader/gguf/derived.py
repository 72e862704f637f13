"""Keeps the tokenizer files that are derived from GGUF metadata, which take seconds to build."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import tokenizers
import xxhash
from huggingface_hub import constants

from kvrelay.loader.gguf import header as header_module
from kvrelay.loader.gguf import tokenizer
from kvrelay.loader.gguf.header import Header, read_header


def tokenizer_folder(header: Header) -> Path:
    """A folder with `tokenizer.FILES`. Any number of processes may ask for it at once."""
    folder = _folder_for(header)
    if all(os.path.isfile(folder / name) for name in tokenizer.FILES):
        return folder
    whole = read_header(header.files, vocabulary=True)
    try:
        folder, texts = _folder_for(whole), tokenizer.tokenizer_files(whole)
    except (TypeError, AttributeError) as error:
        raise whole.unsupported(f"a value of its tokenizer has the wrong type ({error})") from error
    try:
        _write(folder, texts)
    except OSError:  # The cache may be mounted read-only.
        folder = Path(tempfile.mkdtemp(prefix="kvrelay-gguf-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        _write(folder, texts)
    return folder


def _folder_for(header: Header) -> Path:
    """Its name is a digest of all that decides its content: the metadata, and the code."""
    key = xxhash.xxh3_128(f"{header.digest} {tokenizers.__version__}".encode())
    for module in (header_module, tokenizer):
        key.update(Path(str(module.__file__)).read_bytes())
    return Path(constants.HF_ASSETS_CACHE, "kvrelay", "gguf", key.hexdigest())


def _write(folder: Path, texts: dict[str, str]) -> None:
    """Each file appears whole, or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as drafts:
        for name, text in texts.items():
            with (draft := Path(drafts, name)).open("wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(folder / name)
