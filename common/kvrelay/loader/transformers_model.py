"""Runs a model of no native family on transformers' code, with our paged attention."""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from kvrelay.layers.attention import window_of
from kvrelay.layers.shape import Shape, declares, shape_of
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.config import check_heads, unsupported
from kvrelay.loader.unused import log_left_out
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.backends import CUDA, cache_type
from kvrelay_kernels.batch import Batch, BlockTables, Span
from kvrelay_kernels.kv_layout import KvLayout
from kvrelay_kernels.ops import Attend, CacheLayer, Kernels, RopeStore

log = logging.getLogger(__name__)

TRIAL_TOKENS, TRIAL_TOLERANCE = 12, 0.1  # As a share of the logits' standard deviation.


def fallback_shape(checkpoint: Checkpoint, config: Any) -> Shape:
    """Returns the model's shape, or raises StartupError if it cannot run this way."""
    from transformers.activations import ACT2CLS  # Slow to import, and most workers never need it.

    kind = config.model_type
    model: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model is None:
        raise unsupported(kind, "it is not a decoder that generates text")
    if isinstance(name := getattr(config, "hidden_act", None), str) and name not in ACT2CLS:
        raise checkpoint.invalid(f"hidden_act is {name!r}, not one of {', '.join(sorted(ACT2CLS))}")
    if checkpoint.config.get("quantization_config"):
        raise unsupported(kind, "an unlisted architecture cannot have quantized weights")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise unsupported(kind, "it takes no positions: it keeps recurrent state, or finds its own")
    if not getattr(model, "_can_set_attn_implementation", lambda: True)():
        raise unsupported(kind, "transformers' code for it cannot take another attention")
    check_heads(checkpoint, config)
    shape, rope = shape_of(config), getattr(config, "rope_parameters", None) or {}
    if getattr(config, "multi_query", False):
        shape = shape._replace(kv_heads=1)
    # Beyond this context, transformers would switch the whole batch to LongRoPE's long factors.
    if rope.get("rope_type") == "longrope":
        shape = shape._replace(context=rope["original_max_position_embeddings"])
    return shape


class TransformersModel:
    short_context, media, media_inputs = 0, None, None
    numerics = f"+transformers-{transformers.__version__}"

    def __init__(
        self, checkpoint: Checkpoint, shape: Shape, kernels: Kernels, dtype: torch.dtype
    ) -> None:
        self._shape, self._kernels, self.vocabulary = shape, kernels, shape.vocabulary
        self._kind = checkpoint.config["model_type"]
        self._model: Any = _load(checkpoint, dtype).to(kernels.device)
        self._selects_logits = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        self._check_causal(dtype)
        message = "%s runs on transformers' own code: it is SLOWER, and results vary with the batch"
        log.warning(message, self._kind)

    def record(
        self, batch: Batch, outputs: Batch, logits: torch.Tensor
    ) -> list[Callable[[], None]]:
        attention = _PagedAttention(self._shape, self._model.config, self._kernels, batch)
        transformers.AttentionInterface.register(name := f"kvrelay-{id(self)}", attention)
        self._model.set_attn_implementation(name)
        to_device = partial(torch.tensor, dtype=torch.long, device=batch.device)

        @torch.no_grad()
        def step() -> None:
            torch.set_num_threads(self._kernels.threads() or 1)
            tokens, positions = to_device(batch.fields[:2, None, : batch.rows])
            wanted = to_device(outputs.sources[: outputs.rows])
            options = {"logits_to_keep": wanted} if self._selects_logits else {}
            attention.layer = 0
            scores = self._model(tokens, position_ids=positions, use_cache=False, **options).logits
            logits[: outputs.rows] = scores[0] if self._selects_logits else scores[0, wanted]

        return [step]

    @torch.no_grad()
    def _check_causal(self, dtype: torch.dtype) -> None:
        """Checks that two chunks match one plain forward pass, as they do with causal attention."""
        count, half, device = TRIAL_TOKENS, TRIAL_TOKENS // 2, self._kernels.device
        tokens = [index * self.vocabulary // (count + 1) for index in range(1, count + 1)]
        plain = self._model(torch.tensor([tokens], device=device), use_cache=False)
        expected = plain.logits[0, half:].float()
        shape, backend = self._shape, self._kernels.backend
        layout = KvLayout(
            shape.layers, shape.kv_heads, shape.head_dim, count, dtype, backend == CUDA
        )
        cache = cache_type(backend).allocate(layout, 1, device)
        tables = BlockTables(cache, slots=1, max_context=count)
        batch = Batch(tables, vocabulary=self.vocabulary, max_rows=half, max_source_rows=half)
        [step] = self.record(batch, batch, logits := torch.zeros_like(expected))
        for start in (0, half):
            batch.load([Span(tokens[start : start + half], start, [0])], range(half))
            try:
                step()
            except (ValueError, RuntimeError, TypeError, AttributeError) as error:
                reason = f"it cannot run on paged attention: {error}"
                raise unsupported(self._kind, reason) from error
        if not (logits - expected).std() <= TRIAL_TOLERANCE * expected.std():
            reason = "its tokens depend on each other by more than causal attention"
            raise unsupported(self._kind, reason)


class _PagedAttention:
    """transformers calls it for each layer, with a step's rows as one sequence, after RoPE."""

    def __init__(self, shape: Shape, config: Any, kernels: Kernels, batch: Batch) -> None:
        self._shape, self._config, self._kernels, self._batch = shape, config, kernels, batch
        self._qkv, self._out = (
            torch.zeros(batch.max_rows, heads * shape.head_dim, device=batch.device)
            for heads in (shape.query_heads + 2 * shape.kv_heads, shape.query_heads)
        )
        self._programs: list[Callable[[], None]] = []
        self.layer = 0

    def __call__(self, module: Any, *inputs: Any, **options: Any) -> tuple[torch.Tensor, None]:
        query, key, value, *_masks = inputs
        if self.layer == len(self._programs):
            self._programs.append(self._record(options))
        rows = self._batch.rows
        self._qkv[:rows] = torch.cat([query, key, value], dim=1)[0].transpose(0, 1).flatten(1)
        self._programs[self.layer]()
        self.layer += 1
        output = self._out[None, :rows].unflatten(2, (query.shape[1], -1))
        return output.to(query.dtype, copy=True), None

    def _record(self, options: dict[str, Any]) -> Callable[[], None]:
        if options.get("s_aux") is not None:
            raise ValueError("its attention has sinks")
        # Some models put their window only in the mask, and do not pass it here.
        slides = declares(self._config, "sliding_window")
        configured = window_of(self._config, self.layer) if slides else 0
        window = options.get("sliding_window", configured) or 0
        scale = options.get("scaling") or self._shape.head_dim**-0.5
        heads = self._batch, CacheLayer(0, self.layer), self._shape.query_heads, self._qkv
        attend = Attend(*heads, scale, self._out, window, options.get("softcap") or 0)
        return self._kernels.record([RopeStore(*heads, rotations=None), attend])


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    try:
        model, report = load(
            checkpoint.folder,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # They are named below.
            output_loading_info=True,
        )
    except Exception as error:  # Each model's code raises its own error types.
        raise StartupError(f"transformers cannot load {checkpoint.folder}: {error!r}") from error
    for name in sorted(report["missing_keys"]):
        raise StartupError(f"the weights in {checkpoint.folder} lack the tensor {name}")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise StartupError(
            f"{name} has shape {list(stored)}, but the config calls for {list(wanted)}"
        )
    log_left_out(report["unexpected_keys"])
    # They may be mapped from the checkpoint's files, and would change if those were overwritten.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    return model.eval()
