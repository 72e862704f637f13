"""A checkpoint's safetensors, in floats or in any quantized layout."""

import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.hub import tensor_headers
from kvrelay.loader.layouts import Layout, find_layout
from kvrelay.loader.quantization import read_quantization
from kvrelay.loader.shards import FLOATS, Header, Shards
from kvrelay.loader.source import TensorSlice, Weights
from kvrelay.loader.unused import log_left_out, mtp_modules, separate_modules
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.quantized import Weight

log = logging.getLogger(__name__)

HEADERS_AT_ONCE = 8  # A large model has hundreds of files.
_CONSTANTS = re.compile(
    r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|attn\.(masked_)?bias|weight_shape"
    r"|_extra_state)"
)
FOR_IMAGES = re.compile(
    r"((vision|audio)_tower|vision_model|visual|connector|(multi_modal|mm)_projector"
    r"|embed_(vision|audio))\..*"
)
_FOR_ACTIVATIONS = re.compile(
    r".*(\.(q|k|v|kv)|[._](input|output|activation))(_global)?_(scale|zero_point)"
)


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, *, digest: bool = True) -> None:
        self._quantization = read_quantization(checkpoint)
        self.shards = _shards_of(checkpoint, digest)
        self.hashes = self.shards.hashes
        separate = separate_modules(self.shards.headers, checkpoint.text_config)
        self._separate = {name for name in separate if not FOR_IMAGES.fullmatch(name)}
        self._mtp_modules = mtp_modules(checkpoint.text_config)
        self.dtype = self.shards.usual_floats(without=self._separate)
        paths = {header.path for header in self.shards.headers.values()}
        self.files: Sequence[Path] = sorted([*paths, *checkpoint.folder.glob("config.json")])

    def __contains__(self, name: str) -> bool:
        forms = name, f"{name}_packed", f"{name}_blocks", name.replace(".weight", ".qweight")
        return any(form in self.shards.headers for form in forms)

    def check(self, wanted: TensorSlice) -> float | None:
        if layout := self._layout(wanted):
            return layout.quant.bytes_per_weight(layout.run)
        self.shards.expect(
            wanted.name, ("I64", "I32") if wanted.indices else FLOATS, wanted.stored_shape
        )
        return None

    def refuse_unchecked(self) -> None:
        shards = self.shards
        for name in sorted(shards.unchecked - self._separate):
            if any(kind.fullmatch(name) for kind in (_CONSTANTS, FOR_IMAGES, _FOR_ACTIVATIONS)):
                continue
            # AutoGPTQ saves biases of zeros. Headers alone cannot show that they are.
            here = shards.headers[name].path.exists()
            if not name.endswith(".bias") or (here and shards.read(name).any()):
                stored = shards.headers[name].stored_name
                raise StartupError(f"unsupported model: config.json has no use for tensor {stored}")

    def read(self, wanted: TensorSlice) -> Weight:
        if layout := self._layout(wanted):
            return layout.read()
        return wanted.take(self.shards.read(wanted.name))

    def finish(self) -> str:
        if any(map(_FOR_ACTIVATIONS.fullmatch, self.shards.unchecked)):
            log.info("the checkpoint's scales for activations are not used")
        unused = self._separate & self.shards.unchecked
        drafts = {name for name in unused if name.startswith(self._mtp_modules)}
        if drafts and unused == self._separate:
            log.info("the checkpoint's MTP layer is not loaded: see --speculate mtp")
        log_left_out([self.shards.headers[name].stored_name for name in unused])
        return self.shards.digest(without=self._separate)  # An MTP layer cannot change the output.

    def checked_digest(self) -> str:
        """The digest of the tensors that have been checked, which it reads if nothing else has."""
        self.shards.hash_checked()
        return self.shards.digest()

    def _layout(self, wanted: TensorSlice) -> Layout | None:
        return None if wanted.indices else find_layout(self.shards, self._quantization, wanted)


def stored_weights(checkpoint: Checkpoint, *, digest: bool = True) -> Weights:
    """From safetensors or from GGUF."""
    if not checkpoint.gguf:
        return StoredWeights(checkpoint, digest=digest)
    from kvrelay.loader.gguf.weights import GgufWeights  # Only this needs the gguf library.

    if not checkpoint.only_headers:
        checkpoint.fetch_weights()
    return GgufWeights(checkpoint.gguf, digest=digest)


def _shards_of(checkpoint: Checkpoint, digest: bool) -> Shards:
    folder, name = checkpoint.folder, checkpoint.hub_name
    if not (name and checkpoint.only_headers):
        checkpoint.fetch_weights()
        return Shards([folder / file for file in checkpoint.weight_files()], digest=digest)
    files = checkpoint.files_on_hub()
    if all((folder / file).exists() for file in files):
        return Shards([folder / file for file in files], digest=False)
    with ThreadPoolExecutor(HEADERS_AT_ONCE) as pool:
        fetched = zip(
            files, pool.map(partial(tensor_headers, name, folder.name), files), strict=True
        )
        known = [
            Header(n, folder / file, *form) for file, found in fetched for n, form in found.items()
        ]
    return Shards([folder / file for file in files], known=known)
