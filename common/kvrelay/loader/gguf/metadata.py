"""The metadata that describes the model, which notes the keys that nothing has asked for."""

from typing import Any

from kvrelay.loader.gguf.header import Header

WAY_OUT = "put the original model's config.json and tokenizer files beside it"
MOST_LAYERS = 4096
_REQUIRED: Any = object()


class Metadata:
    """Keys are given without the architecture's name, with which they all start."""

    def __init__(self, header: Header) -> None:
        self.header, self.prefix = header, f"{header.metadata.get('general.architecture')}."
        self._values = {
            key.removeprefix(self.prefix): value
            for key, value in header.metadata.items()
            if key.startswith(self.prefix)
        }
        self.unread = set(self._values)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if key not in self._values and default is _REQUIRED:
            raise self.header.unsupported(f"its metadata lacks {self.prefix}{key}")
        return self._values.get(key, default)

    def count(self, key: str, default: Any = _REQUIRED) -> int:
        if not isinstance(value := self.get(key, default), int) or value < 1:
            raise self.header.unsupported(f"{self.prefix}{key} is {value}, not a positive integer")
        return value

    def expect(self, key: str, usual: Any) -> None:
        """For a setting of which only one value is served."""
        if (value := self.get(key, usual)) != usual:
            raise self.header.unsupported(f"{self.prefix}{key} is {value}, not {usual}")

    def has_tensor(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.header.tensors)

    @property
    def layers(self) -> int:
        """Without the layers for multi-token prediction, which come last."""
        if (blocks := self.count("block_count")) > MOST_LAYERS:
            raise self.header.unsupported(
                f"{self.prefix}block_count is {blocks}, above {MOST_LAYERS}"
            )
        return blocks - int(self.get("nextn_predict_layers", 0))

    @property
    def head_dim(self) -> int:
        usual = self.count("embedding_length") // self.count("attention.head_count")
        return self.count("attention.key_length", usual)

    @property
    def vocabulary(self) -> int:
        if not (embeddings := self.header.tensors.get("token_embd.weight")):
            raise self.header.unsupported("it lacks the tensor token_embd.weight")
        return embeddings.shape[0]
