import re
from dataclasses import dataclass

from kvrelay.media.limits import MAX_MEDIUM_TOKENS
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import (
    MAX_PORT,
    ServiceSettings,
    flag,
    one_of,
    port_flag,
    weights_root_flag,
)

MAX_BLOCK_SIZE, MAX_RANKS = 4096, 256
_ADDRESS = re.compile(r"(tcp://)?(?P<host>\[[\w:.%]+\]|[\w.-]+):(?P<port>[0-9]{1,5})")
LEAST_IMAGE_TOKENS = 16
NGRAM, MTP, DRAFT_TOKENS = "ngram", "mtp", 16
DTYPES = one_of("auto", "bf16", "fp16", "fp32") | {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float": "fp32",
}


@dataclass(frozen=True, kw_only=True)
class ComputeSettings(ServiceSettings):
    """Those of every worker, whether it runs a language model or only a vision tower."""

    device: str | None = flag(
        None, "Where the model runs: cpu, cuda, or cuda:N for GPU N. [default: cpu]"
    )
    load_format: str = flag(
        "auto",
        "random uses random weights, for benchmarks.",
        choices=one_of("auto", "random") | {"safetensors": "auto", "dummy": "random"},
    )
    threads: int | None = flag(
        None,
        "A fixed number of compute threads. [default: its share of the cores, plus idle ones]",
        kind=int,
        low=1,
        high=1024,
    )
    weights_dtype: str = flag(
        "auto",
        "auto keeps the checkpoint's. int8, fp8 and int4 quantize its float weights at load.",
        choices=DTYPES | one_of("int8", "fp8", "int4"),
    )
    workers_on_host: int = flag(
        1,
        "How many workers share the host, or its GPU: they divide the default threads and pool.",
        low=1,
    )
    cores_file: str | None = flag(
        None,
        "Workers that are given the same file, such as /dev/shm/kvrelay, borrow each other's "
        "idle cores. --workers-on-host says which share is their own.",
    )
    no_borrow_cores: bool = flag(
        False, "Use only this worker's share of the cores, even if others are idle."
    )
    max_image_tokens: int = flag(
        4096,
        "Most tokens for one image; a larger one is scaled down. 0 serves only text.",
        low=0,
        high=MAX_MEDIUM_TOKENS,
    )
    media_cache_gib: float = flag(
        1.0, "The most host memory for the embeddings of recent images.", low=0, high=1 << 20
    )

    def __post_init__(self) -> None:
        if self.device is not None:
            if not re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", device := self.device.strip().lower()):
                raise StartupError(f"--device is {self.device!r}, not cpu, cuda or cuda:N")
            object.__setattr__(self, "device", device)
        if 0 < self.max_image_tokens < LEAST_IMAGE_TOKENS:
            raise StartupError(
                f"--max-image-tokens is {self.max_image_tokens}, "
                f"not 0 or at least {LEAST_IMAGE_TOKENS}"
            )

    @property
    def ranks(self) -> int:
        return 1

    @property
    def ranks_per_node(self) -> int:
        return 1

    @property
    def first_gpu(self) -> int:
        return int((self.device or "").partition(":")[2] or 0)

    @property
    def reads_weights(self) -> bool:
        return self.load_format != "random"


@dataclass(frozen=True, kw_only=True)
class EngineSettings(ComputeSettings):
    tensor_parallel: int = flag(
        1,
        "Shard every layer across this many ranks. A host's ranks share the worker's threads, or "
        "take one GPU each, counting up from --device.",
        low=1,
        high=64,
    )
    pipeline_parallel: int = flag(
        1, "Divide the layers among this many stages, each with ranks of its own.", low=1, high=64
    )
    expert_parallel: int = flag(
        1,
        "Divide the experts among this many groups of a stage's ranks. A stage has as many ranks "
        "as the larger of this and --tensor-parallel.",
        low=1,
        high=64,
    )
    nnodes: int = flag(1, "How many hosts the ranks are divided among.", low=1, high=MAX_RANKS)
    node_rank: int = flag(
        0, "Which of those hosts this is. Gateways talk to number 0.", low=0, high=MAX_RANKS - 1
    )
    dist_address: str | None = flag(
        None, "HOST:PORT at which host 0 listens for the other ranks. [default: on loopback]"
    )
    dist_port: int = port_flag(0, "the ranks of one host to meet at, on loopback")
    lora: str | None = flag(
        None, "The folder of a PEFT adapter, which is merged at load. [default: none]"
    )
    adapter_cache_gib: float = flag(
        1.0,
        "The most memory on each rank for the adapters that requests name. 0 serves none.",
        low=0,
        high=1 << 20,
    )
    weights_root: str | None = weights_root_flag()
    weights_cache: str | None = flag(
        None,
        "A folder for packed weights, so that the CPU workers on a host share one copy and restart "
        "quickly, or off. [default: ~/.cache/kvrelay/weights, if that is on a local disk]",
    )
    kv_dtype: str = flag(
        "auto",
        "auto follows the weights' float dtype. fp8, turbo4 and turbo3 are quantized.",
        choices=DTYPES | one_of("fp8", "turbo4", "turbo3") | {"fp8_e4m3": "fp8"},
    )
    block_size: int = flag(
        16, "Tokens per KV block. Multiples of 16 are fastest.", low=1, high=MAX_BLOCK_SIZE
    )
    kv_tokens: int | None = flag(
        None,
        "Size of the KV pool, in tokens of every layer. [default: from free memory]",
        kind=int,
        low=1,
    )
    gpu_memory_utilization: float | None = flag(
        None,
        "Size the pool so that it and the weights take this share of the device's memory "
        "(on a CPU, the host's).",
        kind=float,
        low=0,
        high=1,
    )
    max_model_len: int | None = flag(
        None, "Most tokens in a prompt plus its answer. [default: the model's]", kind=int, low=2
    )
    max_num_seqs: int = flag(128, "Most sequences in one step.", low=1, high=4096)
    chunk_tokens: int | None = flag(
        None,
        "Most prompt tokens computed in one step. [default: 256, or 2048 on a GPU]",
        kind=int,
        low=1,
        high=1 << 17,
    )
    pace_ms: float = flag(
        40.0,
        "While another worker on the host computes a prompt, lend it the cores between decode "
        "steps. Token gaps grow up to this many ms, and at most double. 0 turns it off.",
        low=0,
        high=1000,
    )
    no_prefix_cache: bool = flag(False, "Never reuse one request's KV for another.")
    long_prefill_token_threshold: int | None = flag(
        None, "Most tokens of one prompt in one step. [default: --chunk-tokens]", kind=int, low=1
    )
    mixed_prefill: str = flag(
        "fair",
        "How many prompt tokens join a decode step: skip (none; prompts get steps of their own), "
        "shared (a whole chunk), a number, or fair (as many as --target-gap-ms allows).",
    )
    target_gap_ms: float = flag(
        100.0, "The token gap that --mixed-prefill fair keeps under.", low=1, high=60_000
    )
    decode_interleave_every: int | None = flag(
        None,
        "Run a decode-only step after this many prompt steps. "
        "[default: 4 with --mixed-prefill skip; otherwise every step decodes]",
        kind=int,
        low=1,
    )
    speculate: str | None = flag(
        None,
        "Speculative decoding, which does not change the output. ngram drafts from the request's "
        "own text. mtp uses the checkpoint's multi-token-prediction layer. Or name an EAGLE-3 or "
        "DFlash drafter, or a draft model with the same tokenizer. Prefill workers need the same "
        "mtp or drafter too. [default: off]",
    )
    speculate_tokens: int | None = flag(
        None, f"Most draft tokens in a step. [default: {DRAFT_TOKENS}]", kind=int, low=1, high=64
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        mixed = self.mixed_prefill.strip().lower()
        if not re.fullmatch(r"skip|shared|fair|[1-9][0-9]{0,8}", mixed):
            raise StartupError(
                f"--mixed-prefill is {self.mixed_prefill!r}, not skip, shared, fair "
                "or a number of tokens from 1"
            )
        object.__setattr__(self, "mixed_prefill", mixed)
        self._check_ranks()
        words = {NGRAM: NGRAM, MTP: MTP, "n-gram": NGRAM, "off": None, "none": None, "": None}
        speculate = words.get((self.speculate or "").strip().lower(), self.speculate)
        object.__setattr__(self, "speculate", speculate)
        if self.speculate_tokens and not self.speculate:
            raise StartupError("--speculate-tokens needs --speculate")

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate in (NGRAM, MTP) else self.speculate

    @property
    def ranks(self) -> int:
        return max(self.tensor_parallel, self.expert_parallel) * self.pipeline_parallel

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nnodes

    @property
    def meeting_place(self) -> tuple[str, int]:
        if not self.dist_address:
            return "127.0.0.1", self.dist_port
        found = _ADDRESS.fullmatch(self.dist_address.strip())
        if not (found and 0 < int(found["port"]) <= MAX_PORT):
            raise StartupError(
                f"--dist-address is {self.dist_address!r}, not HOST:PORT with a port of 1 to "
                f"{MAX_PORT}"
            )
        return found["host"].strip("[]"), int(found["port"])

    def _check_ranks(self) -> None:
        tensor, experts, nodes = self.tensor_parallel, self.expert_parallel, self.nnodes
        layout = (
            f"--tensor-parallel {tensor}, --expert-parallel {experts} and --pipeline-parallel "
            f"{self.pipeline_parallel} make {self.ranks} rank{'s' * (self.ranks > 1)}"
        )
        if max(tensor, experts) % min(tensor, experts):
            raise StartupError(
                f"--tensor-parallel is {tensor} and --expert-parallel {experts}, "
                "but one must divide the other"
            )
        if self.ranks > MAX_RANKS:
            raise StartupError(f"{layout}, above the limit of {MAX_RANKS}")
        if self.ranks % nodes:
            raise StartupError(f"{layout}, which --nnodes {nodes} does not divide")
        if self.node_rank >= nodes:
            raise StartupError(f"--node-rank is {self.node_rank}, not below --nnodes {nodes}")
        if nodes > 1 and not self.dist_address:
            raise StartupError(f"--nnodes {nodes} needs --dist-address, with host 0's address")
        if self.dist_address and self.dist_port:
            raise StartupError("--dist-address and --dist-port both give the port: give one")
        if (port := self.meeting_place[1]) and self.ranks == 1:
            given = f"--dist-address is {self.dist_address}" if self.dist_address else ""
            raise StartupError(f"{given or f'--dist-port is {port}'}, but {layout}")
