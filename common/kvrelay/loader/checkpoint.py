"""Finds a model's files, on disk or on the hub, and refuses models that cannot be served."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from kvrelay.loader.gguf.files import GgufFiles, find_gguf
from kvrelay.loader.hub import download, file_names
from kvrelay.runtime.errors import StartupError

FAMILIES = sorted(path.stem for path in Path(__file__).parents[1].glob("models/[a-z]*.py"))
"""Each `model_type` that is served natively. They are not imported here, since that needs torch."""
TEKKEN, TIKTOKEN = "tekken.json", "tiktoken.model"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", TEKKEN, TIKTOKEN)
_MODELOPT_FILE = "hf_quant_config.json"
TEXT_FILES = [
    *VOCABULARY_FILES,
    *("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"),
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", _MODELOPT_FILE),
    *("preprocessor_config.json", "processor_config.json", "chat_template.json"),
]
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"

RECURRENT = re.compile(r"(mamba|ssm|linear_conv|lru)_.*|state_size|conv_kernel|conv_L_cache")
_ATTENTION = ("full_attention", "sliding_attention")
_ONLY_NATIVE = (
    *("linear_attention", "chunked_attention", "indexed_attention", "deepseek_sparse_attention"),
    *("conv", "mamba", "attention", "mlp", "moe"),
    *("compressed_sparse_attention", "heavily_compressed_attention"),
)
_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}
_WITH_ANY_TEXT_MODEL = ("idefics3", "kimi_k25", "mistral3", "smolvlm")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    hub_name: str | None = None
    only_headers: bool = False
    """Its weights are only to be checked and sized, so they are not downloaded."""
    gguf: GgufFiles | None = None
    """If set, these files have the weights, and `folder` may have only the tokenizer's."""

    @property
    def text_config(self) -> dict[str, Any]:
        """The text model's config, which a model that also sees nests beside a vision config."""
        outer, nested = self.config["model_type"], self.config.get("text_config") or {}
        kind = nested.get("model_type") if outer in _WITH_ANY_TEXT_MODEL else f"{outer}_text"
        if (kind := _OTHER_NAMES.get(str(kind), kind)) not in FAMILIES:
            return self.config
        tied = {"tie_word_embeddings": True} if self.config.get("tie_word_embeddings") else {}
        return nested | tied | {"model_type": kind}

    def whole_config(self) -> Any:
        """As transformers' config class reads it, with the text model's config nested in it."""
        from transformers import AutoConfig

        try:
            return AutoConfig.for_model(**with_infinities(self.config))
        except Exception as error:  # Config classes validate with error types of their own.
            raise self.invalid(" ".join(str(error).split())) from error

    def image_processor_config(self) -> dict[str, Any] | None:
        """Newer checkpoints nest it in the processor's, and older ones keep it apart."""
        nested, apart = (
            self.folder / f"{name}_config.json" for name in ("processor", "preprocessor")
        )
        fields = read_json(nested).get("image_processor") if nested.exists() else None
        return fields or (read_json(apart) if apart.exists() else None)

    @property
    def is_drafter(self) -> bool:
        """Whether it is no model, but a drafter for one, in the speculators library's format."""
        return "speculators_model_type" in self.config

    @property
    def is_derived(self) -> bool:
        """Whether its config and tokenizer come from a GGUF file's metadata."""
        return self.gguf is not None and self.folder != self.gguf.paths[0].parent

    def fetch_weights(self) -> None:
        if self.gguf:
            self.gguf.fetch()
        elif self.hub_name:  # A snapshot's folder is named by its commit.
            download(self.hub_name, self.folder.name, [_SINGLE, _INDEX], "the model")
            download(self.hub_name, self.folder.name, self.weight_files(), "the model")

    def files_on_hub(self) -> list[str]:
        """As `weight_files`, with no weights downloaded."""
        # The hub's client complains if no file matches, and most models have no index.
        download(self.hub_name or "", self.folder.name, [_INDEX, "config.json"], "the model")
        return self.weight_files() if (self.folder / _INDEX).exists() else [_SINGLE]

    def weight_files(self) -> list[str]:
        """Each is relative to `folder`, or absolute."""
        if self.gguf:
            return list(map(str, self.gguf.paths))
        if (self.folder / _SINGLE).exists():
            return [_SINGLE]
        if (index := self.folder / _INDEX).exists():
            names = read_json(index).get("weight_map")
            files = names.values() if isinstance(names, dict) else ()
            if not files or not all(isinstance(file, str) for file in files):
                raise StartupError(f"{index} has no weight_map from tensors to files")
            return sorted(set(files))
        hint = "for a benchmark, --load-format random needs no weights"
        if others := [p.name for p in self.folder.iterdir() if p.suffix in (".bin", ".pt")]:
            hint = f"{min(others)} is in a format that kvrelay does not read"
        raise StartupError(f"{self.folder} has neither {_SINGLE} nor {_INDEX} ({hint})")

    def refuse_other_heads(self) -> None:
        """Refuses a checkpoint with a head other than a language model's, such as a classifier."""
        also_sees = self.text_config is not self.config
        heads = "ForCausalLM", "LMHeadModel", *["ForConditionalGeneration"] * also_sees
        match self.config.get("architectures"):
            case [str(name), *_] if not name.endswith(heads):
                raise StartupError(
                    f"unsupported model: {name} is not a decoder that generates text"
                )

    def invalid(self, reason: str) -> StartupError:
        source = str(self.folder / "config.json")
        if self.is_derived:
            source = f"the config in {self.weight_files()[0]}"
        return StartupError(f"{source} is not valid: {reason}")

    def generation_config(self) -> dict[str, Any]:
        """With no such file, transformers derives one from the model's config."""
        path = self.folder / "generation_config.json"
        given = {name: value for name, value in self.config.items() if value is not None}
        return read_json(path) if path.exists() else self.text_config | given

    def config_digest(self) -> str:
        incidental = ("transformers_version", "_name_or_path")
        kept = {key: value for key, value in self.config.items() if key not in incidental}
        return xxhash.xxh3_128_hexdigest(json.dumps(kept, sort_keys=True).encode())

    @property
    def has_tokenizer(self) -> bool:
        return _has_tokenizer(self.folder)

    def tokenizer_digest(self) -> str:
        for name in VOCABULARY_FILES:
            if (path := self.folder / name).is_file():
                return xxhash.xxh3_128_hexdigest(path.read_bytes())
        raise StartupError(f"{self.folder} has no tokenizer: none of {', '.join(VOCABULARY_FILES)}")


def open_checkpoint(
    model: str, revision: str | None = None, *, flag: str = "--model"
) -> Checkpoint:
    """Downloads what is missing, except for the weights."""
    if gguf := find_gguf(model, revision, flag, TEXT_FILES):
        return _open_gguf(gguf)
    folder = Path(os.path.expanduser(model))
    local = folder.is_dir()
    if local and revision:
        raise StartupError(f"--revision is {revision!r}, but --model {model} is a folder")
    if not local:
        if model.startswith(("/", ".", "~")) or folder.exists():
            raise StartupError(f"{flag} is {model!r}, which is not a folder")
        folder = download(model, revision, TEXT_FILES, flag)
        whole = (folder / "config.json").exists() and _has_tokenizer(folder)
        if not whole and any(n.endswith(".gguf") for n in file_names(model, folder.name) or ()):
            raise StartupError(
                f"{flag} is {model!r}, which has GGUF files: choose one, as in {model}:Q4_K_M"
            )
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise StartupError(
            f"{flag} is {model!r}, an adapter: give it as --lora (KVRELAY_LORA), with its base"
        )
    checkpoint = Checkpoint(folder, read_json(folder / "config.json"), None if local else model)
    if checkpoint.is_drafter and flag == "--model":
        raise StartupError(
            f"--model is {model!r}, a drafter: give it as --speculate, with its model"
        )
    if checkpoint.is_drafter:
        checkpoint.config["model_type"] = checkpoint.config["speculators_model_type"]
    if not isinstance(checkpoint.config.get("model_type"), str):
        raise checkpoint.invalid("it has no model_type")
    config = checkpoint.config
    config["model_type"] = _OTHER_NAMES.get(config["model_type"], config["model_type"])
    if (folder / _MODELOPT_FILE).exists() and isinstance(
        config.get("quantization_config", {}), dict
    ):
        apart = read_json(folder / _MODELOPT_FILE).get("quantization")
        fields = {"quant_method": "modelopt"} | (apart if isinstance(apart, dict) else {})
        config["quantization_config"] = fields | config.get("quantization_config", {})
    for name in ("text_config", "rope_scaling", "rope_parameters"):
        if not isinstance(value := checkpoint.config.get(name) or {}, dict):
            raise checkpoint.invalid(f"{name} is {value!r}, not an object")
    text = checkpoint.text_config
    refuse_features(text, native=text["model_type"] in FAMILIES)
    return checkpoint


def _open_gguf(files: GgufFiles) -> Checkpoint:
    # These import the gguf library, which nothing else here needs.
    from kvrelay.loader.gguf.architectures import adapt_config, derive_config
    from kvrelay.loader.gguf.derived import tokenizer_folder
    from kvrelay.loader.gguf.header import read_header

    header, folder = read_header(files), files.paths[0].parent
    # Many GGUF repositories have a config.json alone, which names little but the model_type.
    if (folder / "config.json").exists() and _has_tokenizer(folder):
        given = Checkpoint(folder, read_json(folder / "config.json"))
        if not isinstance(given.config.get("model_type"), str):
            raise given.invalid("it has no model_type")
        config = adapt_config(header, given.text_config)
    else:
        config, folder = derive_config(header), tokenizer_folder(header)
    return Checkpoint(folder, config, files.hub_name, gguf=files)


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def with_infinities(config: dict[str, Any]) -> Any:
    """A deep copy for transformers' config classes, which save infinity as {"__float__": ...}."""
    return json.loads(
        json.dumps(config), object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, json copes with a BOM and UTF-16.
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: it is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} holds a {type(content).__name__}, not a JSON object")
    return content


def refuse_features(config: dict[str, Any], *, native: bool) -> None:
    """Some features are served only by a `native` family that has them."""
    for name, value in config.items():
        if value and (reason := _unsupported(name, value, native)):
            shown = "set" if isinstance(value, dict) or len(repr(value)) > 60 else repr(value)
            raise StartupError(f"unsupported model: {name} is {shown}, so {reason}")


def _unsupported(name: str, value: Any, native: bool) -> str | None:
    if RECURRENT.fullmatch(name) and not native:
        return "it keeps recurrent state, which is served only for the families in docs/models.md"
    known = _ATTENTION + _ONLY_NATIVE * native
    match name, value:
        case "layer_types", [*kinds] if others := [k for k in kinds if k not in known]:
            return f"it has {others[0]} layers, where kvrelay serves {', '.join(known[:5])}"
        case "kv_lora_rank", _ if not native:
            return (
                "it uses latent attention, which is served only for the families in docs/models.md"
            )
        case "use_bidirectional_attention", "vision":
            return None
        case "vision_config" | "audio_config" | "audio_encoder_config", _:
            return "it takes images or sound"
        case "is_encoder_decoder" | "add_cross_attention" | "use_bidirectional_attention", _:
            return "its attention is not only causal"
    return None
