"""Attaches the drafter that --speculate names to a model, if it is one that reads hidden states."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kvrelay.drafters import dflash, eagle
from kvrelay.drafters.trained import PREFIX, Trained, TrainedDrafter
from kvrelay.engine.settings import MTP, EngineSettings
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.layer import UnsupportedLayerError
from kvrelay.layers.weights import Linear
from kvrelay.loader.checkpoint import Checkpoint, open_checkpoint
from kvrelay.loader.config import layer_config
from kvrelay.loader.source import TensorSlice, Weights
from kvrelay.loader.stored import StoredWeights
from kvrelay.runtime.errors import StartupError, first_reason
from kvrelay_kernels.quantized import Weight

_KINDS: dict[str, tuple[type[Trained], Callable[..., TrainedDrafter]]] = {
    "eagle3": (eagle.About, eagle.Eagle),
    "dflash": (dflash.About, dflash.DFlash),
}


class WithDrafter:
    """A model's weights and a drafter's. Only the model's are in the digest, since only they can
    change the output.
    """

    def __init__(self, model: Weights, drafter: Weights) -> None:
        self._model, self._drafter, self.dtype = model, drafter, model.dtype
        self.files: Sequence[Path] = [*model.files, *drafter.files]
        self.hashes = model.hashes

    def __contains__(self, name: str) -> bool:
        return name.removeprefix(PREFIX) in self._owner(name)

    def check(self, wanted: TensorSlice) -> float | None:
        return self._owner(wanted.name).check(_without_prefix(wanted))

    def refuse_unchecked(self) -> None:
        self._model.refuse_unchecked()

    def read(self, wanted: TensorSlice) -> Weight:
        return self._owner(wanted.name).read(_without_prefix(wanted))

    def finish(self) -> str:
        return self._model.finish()

    def _owner(self, name: str) -> Weights:
        return self._drafter if name.startswith(PREFIX) else self._model


def attach_drafter(
    checkpoint: Checkpoint, decoder: Decoder, weights: Weights, settings: EngineSettings
) -> Weights:
    """Returns the weights of both."""
    if settings.speculate == MTP:
        _attach_predictor(checkpoint, decoder, weights if settings.reads_weights else None)
    if not (name := settings.draft_model):
        return weights
    files = replace(open_checkpoint(name, flag="--speculate"), only_headers=checkpoint.only_headers)
    if not files.is_drafter:
        return weights
    try:
        kind: Any = files.config["model_type"]
        if kind not in _KINDS:
            raise ValueError(f"it is of type {kind!r}, not {' or '.join(_KINDS)}")
        about = _KINDS[kind][0].model_validate(files.config)
        if settings.reads_weights:
            weights = WithDrafter(weights, StoredWeights(files, digest=False))
        config = layer_config(files, about.transformer_layer_config)
        if config.model_type not in ("llama", "qwen3"):
            raise ValueError(f"its layers are of type {config.model_type!r}, not llama or qwen3")
        decoder.attach(_KINDS[kind][1](about, config, decoder, weights.__contains__))
    except (ValueError, UnsupportedLayerError) as error:
        reason = first_reason(error) if isinstance(error, ValidationError) else error
        raise StartupError(
            f"--speculate is {name!r}, which cannot draft for --model: {reason}"
        ) from error
    return weights


def _attach_predictor(checkpoint: Checkpoint, decoder: Decoder, stored: Weights | None) -> None:
    try:
        predictor = decoder.new_predictor and decoder.new_predictor()
    except ValueError as error:
        raise checkpoint.invalid(str(error)) from error
    own = (each for each in (predictor.weights if predictor else ()) if isinstance(each, Linear))
    if not predictor or (stored and f"{next(own).modules[0]}.weight" not in stored):
        raise StartupError(
            f"--speculate is mtp, but {checkpoint.hub_name or checkpoint.folder} has no MTP layer "
            "that kvrelay can run: try --speculate ngram"
        )
    decoder.attach(predictor)


def _without_prefix(wanted: TensorSlice) -> TensorSlice:
    return wanted._replace(name=wanted.name.removeprefix(PREFIX))
