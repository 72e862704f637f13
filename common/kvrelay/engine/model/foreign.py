"""Runs an unlisted architecture on transformers' own code, with our paged attention plugged in."""

import copy
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.activations import ACT2CLS

from kvrelay.checkpoint import Checkpoint, refuse_features
from kvrelay.engine.model.architecture import Shape, validated
from kvrelay.engine.model.rope import still_table
from kvrelay.engine.weights.unused import log_left_out
from kvrelay.errors import StartupError
from kvrelay_kernels.batch import Batch, Span
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.ops import Attend, Kernels, RopeStore

log = logging.getLogger(__name__)

TRIAL_TOKENS, TRIAL_TOLERANCE = 12, 0.1  # Of the logits' spread. BF16's rounding takes a fifth.


def read_shape(checkpoint: Checkpoint) -> Shape:
    kind = checkpoint.config["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        version = transformers.__version__
        raise _refusal(kind, f"transformers {version} lacks it, and remote code is never run")
    try:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(checkpoint.config))
    except Exception as error:  # Config classes validate with error types of their own.
        raise checkpoint.invalid(" ".join(str(error).split())) from error
    refuse_features(config.to_dict())  # Now with those that it has by default.
    model: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model is None:
        raise _refusal(kind, "it is not a decoder that generates text")
    checkpoint.refuse_other_heads()
    if isinstance(name := getattr(config, "hidden_act", None), str) and name not in ACT2CLS:
        raise checkpoint.invalid(f"hidden_act is {name!r}, not one of {', '.join(sorted(ACT2CLS))}")
    if checkpoint.config.get("quantization_config"):
        raise _refusal(kind, "an unlisted architecture cannot have quantized weights")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise _refusal(kind, "it takes no positions: it keeps recurrent state, or finds its own")
    if not getattr(model, "_can_set_attn_implementation", lambda: True)():
        raise _refusal(kind, "transformers' code for it cannot take another attention")
    names = [field.alias or name for name, field in Shape.model_fields.items()]
    fields = {name: getattr(config, name, None) for name in names}
    if getattr(config, "multi_query", False):
        fields["num_key_value_heads"] = 1
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Beyond it, one long row would change all the others.
        fields["max_position_embeddings"] = rope["original_max_position_embeddings"]
    return validated(Shape, fields, checkpoint)


class ForeignModel:
    short_context = 0
    numerics = f"+transformers-{transformers.__version__}"

    def __init__(
        self,
        checkpoint: Checkpoint,
        shape: Shape,
        kernels: Kernels,
        dtype: torch.dtype,
        trial_cache: KvCache,
    ) -> None:
        """`trial_cache` is one block of TRIAL_TOKENS."""
        self._shape, self._kernels, self.vocabulary = shape, kernels, shape.vocabulary
        self._kind = checkpoint.config["model_type"]
        self._model: Any = _load(checkpoint, dtype).to(kernels.device)
        self._keeps_some = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        self._try_out(trial_cache)
        log.warning(
            "%s runs on transformers' own code: it is SLOWER, and its bits follow the batch",
            self._kind,
        )

    def record(self, batch: Batch, outputs: Batch, logits: torch.Tensor) -> Callable[[], None]:
        attention = _PagedAttention(self._shape, self._model.config, self._kernels, batch)
        transformers.AttentionInterface.register(name := f"kvrelay-{id(self)}", attention)
        self._model.set_attn_implementation(name)

        @torch.no_grad()
        def step() -> None:
            torch.set_num_threads(self._kernels.threads() or 1)
            tokens, positions = (
                torch.tensor(batch.fields[:2, None, : batch.rows]).long().to(batch.device)
            )
            wanted = torch.tensor(outputs.sources[: outputs.rows]).long().to(batch.device)
            options = {"logits_to_keep": wanted} if self._keeps_some else {}
            attention.layer = 0
            scores = self._model(tokens, position_ids=positions, use_cache=False, **options).logits[
                0
            ]
            logits[: outputs.rows] = scores if self._keeps_some else scores[wanted]

        return step

    @torch.no_grad()
    def _try_out(self, cache: KvCache) -> None:
        """Two steps give what one plain run does only if nothing but attention joins tokens."""
        count, half = TRIAL_TOKENS, TRIAL_TOKENS // 2
        tokens = [index * self.vocabulary // (count + 1) for index in range(1, count + 1)]
        expected = (
            self._model(torch.tensor([tokens], device=self._kernels.device), use_cache=False)
            .logits[0, half:]
            .float()
        )
        batch = Batch(
            cache,
            vocabulary=self.vocabulary,
            max_rows=half,
            max_spans=1,
            max_context=count,
            max_source_rows=half,
        )
        step = self.record(batch, batch, logits := torch.zeros_like(expected))
        for start in (0, half):
            batch.load([Span(tokens[start : start + half], start, [0])], range(half))
            try:
                step()
            except (ValueError, RuntimeError, TypeError, AttributeError) as error:
                raise _refusal(self._kind, f"it cannot run on paged attention: {error}") from error
        if not (logits - expected).std() <= TRIAL_TOLERANCE * expected.std():
            raise _refusal(
                self._kind, "its tokens depend on each other by more than causal attention"
            )


class _PagedAttention:
    """Gets a step's rows as one sequence, already rotated, for each layer in turn."""

    def __init__(self, shape: Shape, config: Any, kernels: Kernels, batch: Batch) -> None:
        self._shape, self._config, self._kernels, self._batch = shape, config, kernels, batch
        self._qkv, self._out = (
            torch.zeros(batch.max_rows, heads * shape.head_dim, device=batch.device)
            for heads in (shape.query_heads + 2 * shape.kv_heads, shape.query_heads)
        )
        self._still = still_table(shape.head_dim, batch.max_context).to(batch.device)
        self._programs: list[Callable[[], None]] = []
        self.layer = 0

    def __call__(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *masks: Any,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        if self.layer == len(self._programs):
            self._programs.append(self._record(options))
        rows = self._batch.rows
        self._qkv[:rows] = torch.cat([query, key, value], dim=1)[0].transpose(0, 1).flatten(1)
        self._programs[self.layer]()
        self.layer += 1
        return self._out[None, :rows].unflatten(2, (query.shape[1], -1)).to(
            query.dtype, copy=True
        ), None

    def _record(self, options: dict[str, Any]) -> Callable[[], None]:
        if options.get("s_aux") is not None:
            raise ValueError("its attention has sinks")
        # Some models tell only their mask of the window.
        config, kinds = self._config, getattr(self._config, "layer_types", None)
        slides = hasattr(type(config), "sliding_window") and (
            not kinds or kinds[self.layer] == "sliding_attention"
        )
        window = options.get("sliding_window", slides and config.sliding_window) or 0
        scale = options.get("scaling") or self._shape.head_dim**-0.5
        heads = self._batch, self.layer, self._shape.query_heads, self._qkv
        attend = Attend(*heads, scale, self._out, window, options.get("softcap") or 0)
        return self._kernels.record([RopeStore(*heads, self._still), attend])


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
    except Exception as error:  # Each model's code has its own.
        raise StartupError(f"transformers cannot load {checkpoint.folder}: {error!r}") from error
    for name in sorted(report["missing_keys"]):
        raise StartupError(f"the weights in {checkpoint.folder} lack the tensor {name}")
    for name, stored, wanted in sorted(report["mismatched_keys"]):
        raise StartupError(
            f"{name} has shape {list(stored)}, but the config calls for {list(wanted)}"
        )
    log_left_out(report["unexpected_keys"])
    return model.eval()


def _refusal(kind: str, reason: str) -> StartupError:
    return StartupError(f"unsupported model: model_type is {kind!r}, and {reason}")
