"""A checkpoint's weights, in floats or in any quantized layout."""

import logging
import re

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.layouts import Layout, find_layout
from kvrelay.loader.quantization import read_quantization
from kvrelay.loader.shards import FLOATS, Shards
from kvrelay.loader.source import TensorSlice
from kvrelay.loader.unused import log_left_out, separate_modules
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.quantized import Weight

log = logging.getLogger(__name__)

_CONSTANTS = re.compile(
    r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|attn\.(masked_)?bias|weight_shape"
    r"|_extra_state)"
)
FOR_IMAGES = re.compile(r"(vision_tower|multi_modal_projector|visual)\..*")
_FOR_ACTIVATIONS = re.compile(r".*\.(input|output|q|k|v|kv)_(scale|zero_point)")


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, *, digest: bool = True) -> None:
        self._quantization = read_quantization(checkpoint.config)
        checkpoint.fetch_weights()
        paths = [checkpoint.folder / name for name in checkpoint.weight_files()]
        self.shards = Shards(paths, digest=digest)
        separate = separate_modules(self.shards.headers, checkpoint.text_config)
        self._separate = {name for name in separate if not FOR_IMAGES.fullmatch(name)}
        self.dtype = self.shards.usual_floats(without=self._separate)

    def __contains__(self, name: str) -> bool:
        forms = name, f"{name}_packed", name.replace(".weight", ".qweight")
        return any(form in self.shards.headers for form in forms)

    def check(self, wanted: TensorSlice) -> float | None:
        if layout := self._layout(wanted):
            return layout.quant.bytes_per_weight(layout.run)
        self.shards.expect(wanted.name, FLOATS, wanted.stored_shape)
        return None

    def refuse_unchecked(self) -> None:
        shards = self.shards
        for name in sorted(shards.unchecked - self._separate):
            if any(kind.fullmatch(name) for kind in (_CONSTANTS, FOR_IMAGES, _FOR_ACTIVATIONS)):
                continue
            if not name.endswith(".bias") or shards.read(name).any():  # AutoGPTQ saves zeros.
                stored = shards.headers[name].stored_name
                raise StartupError(f"unsupported model: config.json has no use for tensor {stored}")

    def read(self, wanted: TensorSlice) -> Weight:
        if layout := self._layout(wanted):
            return layout.read()[wanted.row_index]
        return wanted.take(self.shards.read(wanted.name))

    def finish(self) -> str:
        if any(map(FOR_IMAGES.fullmatch, self.shards.unchecked)):
            log.info("only the text model is served: the checkpoint's image encoder is not loaded")
        if any(map(_FOR_ACTIVATIONS.fullmatch, self.shards.unchecked)):
            log.info("the checkpoint's scales for activations are unused: they are not quantized")
        unused = self._separate & self.shards.unchecked
        if drafts := {name for name in unused if name.startswith("mtp.")}:
            log.info("the checkpoint's MTP layer is not loaded: see --speculate mtp")
        log_left_out([self.shards.headers[name].stored_name for name in unused - drafts])
        return self.shards.digest(without=self._separate)  # An MTP layer cannot change the output.

    def _layout(self, wanted: TensorSlice) -> Layout | None:
        if wanted.experts:
            return None
        module = wanted.name.removesuffix(".weight")
        return find_layout(self.shards, self._quantization, module, wanted.shape)
