from dataclasses import dataclass

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import (
    DAY_SECONDS,
    MAX_PORT,
    ServiceSettings,
    flag,
    one_of,
    port_flag,
    weights_root_flag,
)

TOOL_CALL_PARSERS = (
    *("hermes", "llama3_json", "mistral", "mistral_v11", "qwen3_coder", "mimo", "glm45", "glm47"),
    *("minimax_m2", "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "kimi_k2"),
    *("gemma4", "lfm2", "olmo3", "pythonic", "harmony"),
)


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(ServiceSettings):
    http_port: int = port_flag(8000, "the HTTP API")
    grpc_port: int = port_flag(50051, "the gRPC API")
    served_model_name: tuple[str, ...] | None = flag(
        None, "The names that callers use for the model. [default: --model]", kind=str, many=True
    )
    chat_template: str | None = flag(
        None, "A Jinja file, or the template itself. [default: the model's]", kind=str
    )
    tool_call_parser: str = flag(
        "auto",
        "How the model writes tool calls. auto goes by the chat template.",
        choices=one_of("auto", *TOOL_CALL_PARSERS)
        | {"qwen": "hermes", "llama3": "llama3_json", "llama4_json": "llama3_json"}
        | {"qwen3_xml": "qwen3_coder", "llama4_pythonic": "pythonic"}
        | {"openai": "harmony", "gpt-oss": "harmony"},
    )
    reasoning_parser: str = flag(
        "auto",
        "How the model marks its reasoning, which goes to a field of its own. auto goes by the "
        "chat template. Naming one also lets a model think before a format when its template has "
        "no such block.",
        choices=one_of("auto", "think", "mistral", "gemma4", "harmony", "none")
        | dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "glm45"), "think")
        | dict.fromkeys(("glm47", "kimi_k2", "mimo", "minimax_m2", "nemotron_v3"), "think")
        | {"openai_gptoss": "harmony", "gpt-oss": "harmony"},
    )
    generation_config: str = flag(
        "auto",
        "auto takes sampling defaults from the model's generation_config.json.",
        choices=one_of("auto", "none") | {"vllm": "none"},
    )
    allowed_origins: str = flag("", "Web origins that may call, with commas between, or *.")
    api_key: str | None = flag(
        None,
        "Keys, with commas between; callers must send one. Prefer KVRELAY_API_KEY, which ps hides.",
        kind=str,
        secret=True,
    )
    api_key_file: str | None = flag(None, "A file of such keys, one to a line.", kind=str)
    tenants_file: str | None = flag(
        None, "A YAML file that gives keys a name, a weight and limits.", kind=str
    )
    lora_modules: tuple[str, ...] | None = flag(
        None,
        "Adapters that requests may name as their model, each as NAME=DIR. [default: none]",
        kind=str,
        many=True,
        in_words=True,
    )
    weights_root: str | None = weights_root_flag()
    adapter_copies_gib: float = flag(
        4.0,
        "The most temporary disk space for copies of recent adapters, which let a stream outlast a "
        "change to their files.",
        low=0,
        high=1 << 20,
    )
    logprobs_mode: str = flag(
        "raw_logprobs",
        "For a request that does not say. processed_logprobs are after temperature and filters.",
        choices=one_of("raw_logprobs", "processed_logprobs"),
    )
    tls_cert: str | None = flag(None, "PEM certificate chain, for TLS on both APIs.", kind=str)
    tls_key: str | None = flag(None, "Its PEM private key.", kind=str)
    drain_seconds: float = flag(
        DAY_SECONDS,
        "After SIGTERM, how long open requests may take to finish.",
        low=0,
        high=DAY_SECONDS,
    )
    workers: str = flag(
        "",
        "Each worker's host:port, separated by commas. A name stands for all its addresses.",
    )
    default_max_tokens: int = flag(
        65536, "max_tokens for a request that gives none, if the context has room for it.", low=1
    )
    max_media: int = flag(
        256, "Most images and videos in one request. 0 serves only text.", low=0, high=10_000
    )
    max_video_frames: int = flag(
        32, "Most frames taken from one video, at even times.", low=1, high=1024
    )
    allowed_media_domains: tuple[str, ...] | None = flag(
        None,
        "Hosts from which the URLs of images and videos are fetched, each as host, host:port or "
        "*.domain. [default: none]",
        kind=str,
        many=True,
    )
    min_workers: int = flag(
        1,
        "How many workers must be ready before /ready first is. With 0 it stays ready with none, "
        "for pools that scale to zero.",
        low=0,
    )
    target_ttft_ms: float = flag(
        2000.0,
        "The time to a first token that kvrelay_workers_needed aims for.",
        low=1,
        high=3_600_000,
    )
    # Shorter than the stream keep-alive, whose first write fixes the HTTP status at 200.
    worker_wait_seconds: float = flag(
        12.0, "How long a new request waits when no worker can take it.", low=0, high=3600
    )
    resume_wait_seconds: float = flag(
        30.0, "The same, for a request that has lost its worker.", low=0, high=3600
    )
    update_drain_seconds: float = flag(
        600.0,
        "How long requests on the old weights may hold up new ones, before they are aborted.",
        low=0,
        high=86400,
    )
    no_local_prefill: bool = flag(
        False, "With no prefill worker, wait for one instead of computing prompts on decode."
    )
    routing: str = flag(
        "ttft",
        "ttft picks workers by their caches, queues and speeds.",
        choices=one_of("ttft", "round-robin"),
    )
    no_pull_back: bool = flag(
        False,
        "Never pull what another worker has cached, such as a chat's previous answer.",
    )
    local_prefill_tokens: int = flag(
        0, "Decode computes a prompt itself if it lacks at most so many tokens of it.", low=0
    )
    balance_roles: bool = flag(
        False, "In a fixed fleet of like workers, move them to the role that is under pressure."
    )
    max_requests: int = flag(8192, "Most requests open at once; more are refused.", low=1)
    max_connections: int = flag(16384, "Most connections to each API; more are refused.", low=1)
    max_connection_age_seconds: float | None = flag(
        None,
        "Ask gRPC clients to connect afresh after so long, so that they spread over new gateways. "
        "Their running calls go on. [default: never]",
        kind=float,
        low=1,
        high=86400,
    )
    pre_stop_seconds: float = flag(
        0.0,
        "After SIGTERM, how long to go on accepting while unready, before the drain begins.",
        low=0,
        high=3600,
    )
    no_request_log: bool = flag(False, "Log no line for a request, unless the service failed it.")
    receive_seconds: float = flag(
        30.0, "How long a client may take to send a request.", low=0.5, high=3600
    )
    stream_keepalive_seconds: float = flag(
        15.0, "How long a stream may be silent before it gets a keep-alive.", low=0.5, high=3600
    )
    slow_client_seconds: float = flag(
        60.0,
        "How long a client may read none of its answer before it is dropped.",
        low=0.5,
        high=3600,
    )

    @property
    def model_names(self) -> list[str]:
        return [name.strip() for name in self.served_model_name or [self.model]]

    def worker_addresses(self) -> list[tuple[str, int]]:
        entries = self.workers.replace(",", " ").replace(";", " ").split()
        if not entries:
            raise StartupError("--workers is empty: give each worker's host:port")
        addresses = []
        for entry in entries:
            host, _, port = entry.rpartition(":")
            if not host or "/" in host or not port.isdecimal() or not 0 < int(port) <= MAX_PORT:
                raise StartupError(
                    f"--workers has {entry!r}, not host:port with a port from 1 to {MAX_PORT}"
                )
            addresses.append((host.strip("[]"), int(port)))
        return list(dict.fromkeys(addresses))
