"""A checkpoint's weights, in floats or in any quantized layout."""

import logging
import re

from kvrelay.checkpoint import Checkpoint
from kvrelay.engine.weights.layouts import Layout, find_layout
from kvrelay.engine.weights.quantization import read_quantization
from kvrelay.engine.weights.shards import FLOATS, Shards, model_shards
from kvrelay.engine.weights.source import Wanted
from kvrelay.engine.weights.unused import log_left_out, separate_modules
from kvrelay.errors import StartupError
from kvrelay_kernels.quantized import Weight

log = logging.getLogger(__name__)

_CONSTANTS = re.compile(
    r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|attn\.(masked_)?bias|weight_shape"
    r"|_extra_state)"
)
FOR_IMAGES = re.compile(r"(vision_tower|multi_modal_projector)\..*")
_FOR_ACTIVATIONS = re.compile(r".*\.(input|output|q|k|v|kv)_(scale|zero_point)")


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, *, digest: bool = True) -> None:
        self._quantization = read_quantization(checkpoint.config)
        checkpoint.fetch_weights()
        self.shards = Shards(model_shards(checkpoint.folder), digest=digest)
        separate = separate_modules(self.shards.headers, checkpoint.text_config)
        self._separate = {name for name in separate if not FOR_IMAGES.fullmatch(name)}
        self.dtype = self.shards.usual_floats(without=self._separate)

    def __contains__(self, name: str) -> bool:
        forms = name, f"{name}_packed", name.replace(".weight", ".qweight")
        return any(form in self.shards.headers for form in forms)

    def check(self, wanted: Wanted) -> float | None:
        if layout := self._layout(wanted):
            return layout.coding.bytes_per_weight(layout.run)
        self.shards.expect(wanted.name, FLOATS, wanted.shape[:: -1 if wanted.transposed else 1])
        return None

    def refuse_unchecked(self) -> None:
        shards = self.shards
        for name in sorted(shards.unchecked - self._separate):
            if any(kind.fullmatch(name) for kind in (_CONSTANTS, FOR_IMAGES, _FOR_ACTIVATIONS)):
                continue
            if not name.endswith(".bias") or shards.read(name).any():  # AutoGPTQ saves zeros.
                stored = shards.headers[name].stored_name
                raise StartupError(f"unsupported model: config.json has no use for tensor {stored}")

    def read(self, wanted: Wanted) -> Weight:
        rows = slice(wanted.rows.start, wanted.rows.stop)
        if layout := self._layout(wanted):
            return layout.read()[rows]
        tensor = self.shards.read(wanted.name)
        return (tensor.T if wanted.transposed else tensor)[rows]

    def finish(self) -> str:
        if any(map(FOR_IMAGES.fullmatch, self.shards.unchecked)):
            log.info("only the text model is served: the checkpoint's image encoder is not loaded")
        if any(map(_FOR_ACTIVATIONS.fullmatch, self.shards.unchecked)):
            log.info(
                "the checkpoint's scales for activations are not needed: they are not quantized"
            )
        unused = self._separate & self.shards.unchecked
        log_left_out([self.shards.headers[name].stored_name for name in unused])
        return self.shards.digest()

    def _layout(self, wanted: Wanted) -> Layout | None:
        module = wanted.name.removesuffix(".weight")
        return find_layout(self.shards, self._quantization, module, wanted.shape)
