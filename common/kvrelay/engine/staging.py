"""Loads a rank's share of new weights, beside those that it goes on serving."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from kvrelay.distributed.rendezvous import Rendezvous
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.runner import Runner
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import TEXT_FILES, Checkpoint, open_checkpoint
from kvrelay.loader.config import read_config
from kvrelay.loader.loaders import Loader, Model, loader_for
from kvrelay.runtime import host
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.weights_root import folder_under, refuse_outside
from kvrelay.text.vocabulary import ServedVocabulary
from kvrelay_kernels.quantized import Quantized, Weight

LARGEST_WEIGHT = torch.finfo(torch.float16).max  # Only a run that has diverged has larger ones.
_ROWS_AT_ONCE = 1024
# What a trainer changes in a config as it saves. None of it reaches a worker's arithmetic.
_INCIDENTAL = {
    *("_name_or_path", "architectures", "transformers_version", "dtype", "torch_dtype"),
    *("use_cache", "bos_token_id", "eos_token_id", "pad_token_id", "output_router_logits"),
    *("attention_dropout", "router_aux_loss_coef", "initializer_range"),
}


class Staged(NamedTuple):
    model: Model
    digest: str
    """Only the leader has it."""


@dataclass
class Stager:
    profile: MemoryProfile
    settings: EngineSettings
    runner: Runner
    others: Rendezvous | None

    def __post_init__(self) -> None:
        served, is_leader = self.profile.checkpoint, not self.profile.rank.index
        compares = self.settings.weights_root and is_leader and served.has_tokenizer
        self._vocabulary = ServedVocabulary(served) if compares else None

    def stage(self, path: str, number: int) -> Staged:
        """Every rank calls it, on a thread of its own. If any fails, all raise StartupError."""
        try:
            loader, model = self._load(path)
            outcome: list[Any] = ["", model.numerics, loader.report]
        except Exception as error:  # The other ranks wait for its outcome, whatever that is.
            outcome = [str(error) or "there is no memory left for them", "", None]
        host.return_freed_memory()
        outcomes, names = [outcome], list[str]()
        if self.others:
            self.others.withdraw(f"staged-{number - 2}")  # A rank may still read the last one.
            outcomes, names = self.others.exchange(f"staged-{number}", outcome), self.others.names
        errors, numerics, reports = zip(*outcomes, strict=True)
        for rank, reason in enumerate(errors):
            if reason:
                raise StartupError(f"on {names[rank]}, {reason}" if rank else reason)
        if self.profile.rank.index:
            return Staged(model, "")
        if self.runner.kernels.numerics + max(numerics) != self.runner.numerics:
            raise StartupError("they are not quantized as the served weights are")
        return Staged(model, loader.digest(reports, names))

    def _load(self, path: str) -> tuple[Loader, Model]:
        profile, root = self.profile, self.settings.weights_root
        folder = folder_under(root, path)
        refuse_outside(root, [*folder.glob("*.json"), *(folder / name for name in TEXT_FILES)])
        checkpoint = open_checkpoint(str(folder), flag="model_path")
        refuse_outside(root, (folder / name for name in checkpoint.weight_files()))
        _refuse_other_config(checkpoint, profile.checkpoint)
        checkpoint = replace(checkpoint, config=profile.checkpoint.config)
        self._refuse_other_tokens(checkpoint)
        settings = replace(self.settings, load_format="auto")
        loader = loader_for(checkpoint, settings, digest=True, served=profile.loader)
        if (dtype := profile.weights_dtype_of(loader)) != profile.weights_dtype:
            raise StartupError(f"they would be held as {dtype}, not as {profile.weights_dtype}")
        needed, free = profile.weights_bytes, host.memory_bytes()[1]
        if needed > free:
            sizes = f"{needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB is free"
            raise StartupError(f"beside the served weights they need {sizes}")
        if loader.tower and not profile.rank.index:
            loader.tower.refuse_other(checkpoint)
        model = loader.load(self.runner.kernels, profile.rank)
        for name, weight in loader.stored(profile.rank):
            if not _is_in_range(weight):
                beyond = f"beyond ±{LARGEST_WEIGHT:.0f}"
                raise StartupError(f"{name} has numbers that are not finite, or {beyond}")
        return loader, model

    def _refuse_other_tokens(self, new: Checkpoint) -> None:
        """The gateways keep the tokenizer that they started with. A trainer may save none."""
        difference = self._vocabulary and new.has_tokenizer and self._vocabulary.difference(new)
        if difference:
            raise StartupError(f"its {difference} as in the served model, so it needs a restart")


def _refuse_other_config(new: Checkpoint, served: Checkpoint) -> None:
    theirs, ours = (read_config(each).to_dict() for each in (new, served))
    for name in [
        "model_type",
        "quantization_config",
        *sorted(ours.keys() & theirs.keys() - _INCIDENTAL),
    ]:
        if theirs.get(name) != ours.get(name):
            values = f"{theirs.get(name)!r}, but the served model's is {ours.get(name)!r}"
            raise StartupError(f"its config's {name} is {values}")


def _is_in_range(weight: Weight) -> bool:
    """A NaN shows in the smallest and the largest, and finding those copies nothing."""
    if isinstance(weight, Quantized):
        starts = range(0, weight.shape[0], _ROWS_AT_ONCE)
        return all(_is_in_range(weight[at : at + _ROWS_AT_ONCE].floats()) for at in starts)
    ends = weight.aminmax() if weight.numel() and weight.is_floating_point() else ()
    return all(abs(each.item()) <= LARGEST_WEIGHT for each in ends)
