"""The names by which an adapter may know a checkpoint's weights.

PEFT names them after transformers' modules, and transformers renames some families' weights as it
loads them: DeepSeek V4's `attn.wkv` becomes `self_attn.kv_proj`. An adapter that was trained on a
model's own code has the checkpoint's names.
"""

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming


class AdapterNames:
    def __init__(self, model_type: str) -> None:
        conversions = get_checkpoint_conversion_mapping(model_type) or ()  # type: ignore[no-untyped-call]
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

    def of_weight(self, name: str) -> list[str]:
        """The checkpoint's name, and then transformers' if that differs."""
        renamed = name
        for renaming in self._renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        return [name] if renamed == name else [name, renamed]

    def of_module(self, weight: str) -> list[str]:
        """The same for the module that has this weight. Each ends in a dot."""
        return [each.removesuffix("weight") for each in self.of_weight(weight)]
