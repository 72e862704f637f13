"""Finds a model's files, on disk or on the hub, and refuses models that cannot be served."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from kvrelay.errors import StartupError

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEXT_FILES = [
    *VOCABULARY_FILES,
    *("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json"),
]
_WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]

# What each config field may be. One that is absent or null is always fine.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "model_type": ("llama",),
    "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "sliding_window": (),
    "rope_type": ("default", "linear", "llama3"),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]

    def generation_config(self) -> dict[str, Any]:
        """With no such file, transformers derives one from the model's config."""
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else self.config

    def config_digest(self) -> str:
        incidental = ("transformers_version", "_name_or_path")
        kept = {key: value for key, value in self.config.items() if key not in incidental}
        return xxhash.xxh3_128_hexdigest(json.dumps(kept, sort_keys=True).encode())

    def tokenizer_digest(self) -> str:
        for name in VOCABULARY_FILES:
            if (path := self.folder / name).is_file():
                return xxhash.xxh3_128_hexdigest(path.read_bytes())
        raise StartupError(f"{self.folder} has no tokenizer: none of {', '.join(VOCABULARY_FILES)}")


def open_checkpoint(
    model: str, revision: str | None = None, *, weights: bool, flag: str = "--model"
) -> Checkpoint:
    """Downloads what is missing. The config is checked before any weights are fetched."""
    folder = Path(model).expanduser()
    local = folder.is_dir()
    if local and revision:
        raise StartupError(f"--revision is {revision!r}, but --model {model} is a folder")
    if not local:
        if model.startswith(("/", ".", "~")) or folder.exists():
            raise StartupError(f"{flag} is {model!r}, which is not a folder")
        folder = _download(model, revision, _TEXT_FILES, flag)
    config = read_json(folder / "config.json")
    _refuse_unsupported(config)
    if weights and not local:
        _download(model, folder.name, _WEIGHT_FILES, flag)  # A snapshot has its commit's name.
    return Checkpoint(folder, config)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, json copes with a BOM and UTF-16.
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} holds a {type(content).__name__}, not a JSON object")
    return content


def _download(model: str, revision: str | None, files: list[str], flag: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=files))
    except Exception as error:  # The hub client raises its HTTP library's errors beside its own.
        reason = " ".join(str(error).split())
        raise StartupError(
            f"{flag} is {model!r}, which is not a folder and cannot be downloaded: {reason}"
        ) from error


def _refuse_unsupported(config: dict[str, Any]) -> None:
    if "model_type" not in config:
        raise StartupError("config.json has no model_type")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise StartupError(f"config.json's RoPE settings are {rope!r}, not an object")
    fields = config | {"rope_type": rope.get("type")} | rope
    for name, supported in _SUPPORTED.items():
        if (value := fields.get(name)) is not None and value not in supported:
            allowed = " or ".join(map(repr, supported)) or "none"
            raise StartupError(f"unsupported model: {name} is {value!r}; kvrelay serves {allowed}")
