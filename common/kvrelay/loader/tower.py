"""Checks, sizes and loads a checkpoint's vision tower, apart from its text model."""

import importlib
import json
import logging
from importlib.metadata import distributions

import xxhash

from kvrelay.distributed.rank import Rank
from kvrelay.engine.settings import ComputeSettings
from kvrelay.layers.layer import UnsupportedLayerError
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.parameters import Precision, add_matrices, load_floats, measure, pack_matrices
from kvrelay.loader.random import RandomWeights
from kvrelay.loader.source import DTYPE_NAMES, DTYPES, Weights
from kvrelay.loader.stored import FOR_IMAGES, StoredWeights
from kvrelay.loader.weight_map import WeightMap
from kvrelay.media.format import FAMILIES, TEXT_ONLY, MediaFormat, format_of
from kvrelay.runtime.errors import StartupError
from kvrelay.vision.runner import TowerRunner
from kvrelay.vision.tower import Tower
from kvrelay_kernels.ops import Kernels

log = logging.getLogger(__name__)


class TowerLoader:
    """A tower is small beside its model, and sensitive, so --weights-dtype never quantizes it."""

    def __init__(
        self, checkpoint: Checkpoint, form: MediaFormat, settings: ComputeSettings
    ) -> None:
        self.checkpoint, self.format, self._settings = checkpoint, form, settings
        family = importlib.import_module(
            f"kvrelay.vision.towers.{FAMILIES[form.config.model_type]}"
        )
        try:
            self.tower: Tower = family.build(form.config)
        except (UnsupportedLayerError, ValueError, ZeroDivisionError) as error:
            raise StartupError(f"unsupported vision tower ({error}); {TEXT_ONLY}") from error
        self._map, self._precision, self.weights_bytes = self._open()
        self.largest_tile = form.largest_tile(settings.max_image_tokens)
        self.working_bytes = 4 * self.largest_tile * self.tower.floats_per_token
        self._digest = ""

    def numerics_id(self, kernels: Kernels) -> str:
        """Another version of a decoder may give other pixels for the same file."""
        decoders = (each for name in ("pillow", "av") for each in distributions(name=name))
        versions = "".join(f"/{each.name}{each.version}" for each in decoders)
        return f"{kernels.numerics}/{DTYPE_NAMES[self._precision.floats]}{versions}"

    def digest(self) -> str:
        """Of its weights and its image processor's settings. It reads them, and keeps nothing."""
        self._digest = self._digest or self._digest_of(self._map.stored)
        return self._digest

    def refuse_other(self, checkpoint: Checkpoint) -> None:
        """New weights must keep the tower, since encode workers and cached embeddings do."""
        own, other = self._map.stored, StoredWeights(checkpoint)
        measure(WeightMap(self.tower, Rank(), other), self._precision)
        if not isinstance(own, StoredWeights) or own.checked_digest() != other.checked_digest():
            raise StartupError(
                "its vision tower is not the one served, which only a restart changes"
            )

    def load(self, kernels: Kernels) -> TowerRunner:
        """This may come long after the start, so it checks that the files are still the same."""
        weight_map, precision, _ = self._open()
        weights = load_floats(weight_map, kernels.device)
        add_matrices(weights, weight_map, pack_matrices(weight_map, kernels, precision))
        found = self._digest_of(weight_map.stored)
        if self._digest not in ("", found):
            raise StartupError(f"the tower in {self.checkpoint.folder} has changed since the start")
        self._digest = found
        return TowerRunner(self.tower, self.format, weights, kernels, precision.floats)

    def _open(self) -> tuple[WeightMap, Precision, int]:
        checkpoint, settings = self.checkpoint, self._settings
        weights: Weights = (
            StoredWeights(checkpoint)
            if settings.reads_weights
            else RandomWeights(checkpoint.config)
        )
        chosen = DTYPES.get(settings.weights_dtype)
        precision = Precision(chosen or weights.dtype, chosen)
        try:
            weight_map = WeightMap(self.tower, Rank(), weights)
            return weight_map, precision, measure(weight_map, precision).bytes
        except StartupError as error:
            raise StartupError(f"{error}; {TEXT_ONLY}") from error

    def _digest_of(self, weights: Weights) -> str:
        of_weights = (
            weights.checked_digest() if isinstance(weights, StoredWeights) else weights.finish()
        )
        processor = json.dumps(self.checkpoint.image_processor_config(), sort_keys=True)
        return xxhash.xxh3_128_hexdigest((of_weights + processor).encode())


def tower_loader(checkpoint: Checkpoint, settings: ComputeSettings) -> TowerLoader | None:
    """None if only text is to be served."""
    if not (settings.max_image_tokens and checkpoint.config.get("vision_config")):
        return None
    form = format_of(checkpoint)
    if form and (
        not settings.reads_weights
        or any(map(FOR_IMAGES.fullmatch, StoredWeights(checkpoint).shards.headers))
    ):
        return TowerLoader(checkpoint, form, settings)
    served = checkpoint.config["model_type"] in FAMILIES
    why = (
        "the checkpoint lacks its tower or its image processor"
        if served
        else "kvrelay lacks this family's tower"
    )
    log.info("only the text model is served: %s", why)
    return None
