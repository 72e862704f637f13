"""What must be the same on every rank of a worker, and the check that it is."""

from collections.abc import Mapping
from importlib.metadata import version

from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.weights_cache import code_digest
from kvrelay_kernels.backends import CUDA, REFERENCE

# The others are of one host, such as --threads, or are read by the leader alone.
_FLAGS = (
    "nnodes tensor_parallel pipeline_parallel expert_parallel load_format weights_dtype kv_dtype "
    "block_size kv_tokens gpu_memory_utilization max_model_len max_num_seqs chunk_tokens "
    "max_image_tokens require_lane adapter_cache_gib"
)


def traits_of(
    settings: EngineSettings, role: str, backend: str, checkpoint: Checkpoint
) -> dict[str, str]:
    """Paths may differ between hosts. The weights behind them are compared once they are loaded."""
    values = {name: getattr(settings, name) for name in _FLAGS.split()}
    values |= {"lora": settings.lora and "given"}
    values |= {"speculate": "a drafter" if settings.draft_model else settings.speculate}
    return {
        "the version": f"{version('kvrelay')} (build {code_digest()[:12]})",
        "the role": role,
        "the kernels": backend if backend in (CUDA, REFERENCE) else "cpu",
        "the model's config": checkpoint.config_digest()[:12],
        **{f"--{name.replace('_', '-')}": _shown(value) for name, value in values.items()},
    }


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Names the first that differs, or is empty. With another version, the rest may too."""
    name = next((name for name, value in ours.items() if theirs.get(name) != value), None)
    return f"{name} is {theirs.get(name)} there, but {ours[name]} on rank 0" if name else ""


def _shown(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(value)
    return "not given" if value is None else str(value)
