"""Works out an engine's capacity from its flags and the machine's memory and cores."""

from dataclasses import replace

from kvrelay.cache.specs import FULL, CacheSpec, Capacity
from kvrelay.engine.settings import ComputeSettings, EngineSettings
from kvrelay.runtime import numa
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.cores import Cores, CoreSlot

# By default a pool takes a fifth of the worker's spare memory, since other programs usually share
# the host. It takes up to half if one full context needs that much.
USUAL_SHARE, LARGEST_SHARE = 1 / 5, 1 / 2
# A default pool stops at the larger of these, since touching its pages takes about a second a GiB.
AMPLE_BYTES, AMPLE_CONTEXTS = 1 << 30, 4
AMPLE_STATES = 64  # Recurrent states, beside that.
GPU_SHARE = 0.9  # The most that weights and pool take by default.
HOST_CHUNK_TOKENS, GPU_CHUNK_TOKENS = 256, 2048


def size_engine(
    settings: EngineSettings,
    block_bytes: int,
    *,
    on_gpu: bool,
    model_context: int,
    weights_bytes: int,
    total_memory: int,
    free_memory: int,
    working_bytes: int = 0,
    groups: tuple[CacheSpec, ...] = (FULL,),
    state_blocks: int = 0,
    least_chunk: int = 0,
    shared_bytes: int = 0,
) -> Capacity:
    """`working_bytes` is what a worker on a GPU needs beyond its weights and pool.

    `shared_bytes` is the part of the weights that the host's workers are likely to hold only once.
    A step must have room for `least_chunk` tokens, whatever --chunk-tokens is.
    """
    context = settings.max_model_len or model_context
    if context > model_context:
        raise StartupError(f"--max-model-len is {context}, above the model's {model_context}")

    if weights_bytes + working_bytes > free_memory:
        buffers = f" and {_gib(working_bytes)} for buffers" if working_bytes else ""
        raise StartupError(
            f"the model needs {_gib(weights_bytes)} for its weights{buffers}, "
            f"but the free memory is {_gib(free_memory)}: "
            "try a quantized checkpoint, --weights-dtype int8, or more devices"
        )
    chunk_tokens = settings.chunk_tokens or (GPU_CHUNK_TOKENS if on_gpu else HOST_CHUNK_TOKENS)
    chunk_tokens = max(chunk_tokens, least_chunk)
    sizes = settings.block_size, context, settings.max_num_seqs, chunk_tokens
    sized = Capacity(0, *sizes, groups, state_blocks)
    room = (free_memory - weights_bytes - working_bytes) // block_bytes
    if settings.kv_tokens and settings.gpu_memory_utilization is not None:
        raise StartupError("--kv-tokens and --gpu-memory-utilization both size the pool: give one")
    if settings.kv_tokens:
        sized_by = f"--kv-tokens {settings.kv_tokens}"
        blocks = settings.kv_tokens // settings.block_size * max(len(groups), 1)
        blocks += sized.least_state_blocks()
    elif settings.gpu_memory_utilization is not None:
        sized_by = f"--gpu-memory-utilization {settings.gpu_memory_utilization}"
        budget = settings.gpu_memory_utilization * total_memory - weights_bytes
        blocks = int(budget // block_bytes)
    elif on_gpu:
        sized_by = f"the GPU's free memory ({_gib(free_memory)})"
        share = min(free_memory, total_memory / settings.workers_on_host)
        budget = min(GPU_SHARE * share, share - working_bytes)
        blocks = int((budget - weights_bytes) // block_bytes)
    else:
        sized_by = f"the free memory ({_gib(free_memory)} for {settings.workers_on_host} workers)"
        spare = (free_memory / settings.workers_on_host - weights_bytes) / block_bytes
        # The other workers may have other weights, so only one context's room counts on sharing.
        saved = shared_bytes * (1 - 1 / settings.workers_on_host) / block_bytes
        one_context = sized.blocks_needed(context)
        blocks = max(
            int(spare * USUAL_SHARE), min(one_context, int((spare + saved) * LARGEST_SHARE))
        )
        ample = max(AMPLE_BYTES // block_bytes, AMPLE_CONTEXTS * one_context)
        ample += AMPLE_STATES * state_blocks
        blocks = min(
            blocks, ample, one_context * settings.max_num_seqs + AMPLE_STATES * state_blocks
        )

    tokens = replace(sized, blocks=blocks).longest_request()
    needed = settings.max_model_len or 2
    if tokens < needed:
        wanted = "--max-model-len" if settings.max_model_len else "the shortest request's"
        raise StartupError(
            f"{sized_by} with --block-size {settings.block_size} and {_gib(weights_bytes)} of "
            f"weights leaves room for {tokens} tokens, below {wanted} {needed}"
        )
    if blocks > room:
        raise StartupError(
            f"{sized_by} needs {_gib(blocks * block_bytes)} for the pool beside "
            f"{_gib(weights_bytes + working_bytes)} of weights and buffers, "
            f"but {_gib(free_memory)} is free"
        )
    chunk_tokens = min(chunk_tokens, blocks * settings.block_size if groups else tokens)
    return replace(sized, blocks=blocks, max_context=tokens, chunk_tokens=chunk_tokens)


def share_cores(settings: ComputeSettings, cores: int) -> Cores:
    """One rank's cores. Even if it borrows none, it takes a slot, so others see when it is busy.

    Where a host's ranks can divide its NUMA nodes among them, this process moves to its own.
    """
    processes = settings.workers_on_host * settings.ranks_per_node
    domains = [] if settings.threads else numa.domains(processes)
    try:
        slot = CoreSlot(settings.cores_file, len(domains) or 1) if settings.cores_file else None
    except OSError as error:
        raise StartupError(f"cannot use --cores-file {settings.cores_file}: {error}") from error
    own = settings.threads or max(cores // settings.workers_on_host, 1)
    own, alone = max(own // settings.ranks_per_node, 1), settings.ranks_per_node == 1
    if slot and len(domains) > 1:
        numa.stay_on(domains[slot.domain])
        # A container's CPU limit may allow fewer than the domain has.
        cores = max(cores * len(domains[slot.domain]) // sum(map(len, domains)), 1)
        own = max(cores // len(range(slot.domain, processes, len(domains))), 1)
    borrows = slot and alone and not settings.threads and not settings.no_borrow_cores
    return Cores(own, cores if borrows else own, slot)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
