"""Matches an adapter's tensors with a checkpoint's, where the two name a module differently.

PEFT names them after transformers' modules, and transformers renames some families' weights as it
loads them: DeepSeek V4's `attn.wkv` becomes `self_attn.kv_proj`. An adapter that was trained on a
model's own code has the checkpoint's names. So both sides are given transformers' names.
"""

from collections.abc import Callable

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming


def transformers_names(model_type: str) -> Callable[[str], str]:
    """A name that is already transformers' stays as it is."""
    conversions = get_checkpoint_conversion_mapping(model_type) or ()  # type: ignore[no-untyped-call]
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

    def rename(name: str) -> str:
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    return rename
