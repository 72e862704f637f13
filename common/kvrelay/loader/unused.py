"""Which of a checkpoint's tensors are no part of the decoder, so that leaving them out is safe.

Any other tensor that the config has no use for stops the load, since it shows that the checkpoint
was trained with arithmetic that the config does not describe.
"""

import logging
import re
from collections.abc import Collection, Mapping
from itertools import product
from typing import Any

from kvrelay.loader.shards import Header

log = logging.getLogger(__name__)

MOST_NAMES_LOGGED = 8

# Heads that read the decoder's output, or draft tokens for it. They may have any prefix.
_OTHER_HEAD = re.compile(r"(v_head|value_head|score|classifier|medusa_head|mtp_layers)\..*")


def separate_modules(headers: Mapping[str, Header], config: Mapping[str, Any]) -> set[str]:
    """The tensors of modules that were saved beside the decoder, such as a trainer's value head.

    `headers` is keyed by the names without their `model.` or the like.
    """
    inside = {_module(name) for name, header in headers.items() if header.stored_name != name}
    unused = *mtp_modules(config), *_unused_kv_modules(config)

    def is_separate(name: str) -> bool:
        # If the decoder's tensors have no prefix, other modules are recognized only by name.
        beside = inside and "." in name and _module(name) not in {*inside, "lm_head", "head"}
        return bool(beside or _OTHER_HEAD.fullmatch(name) or name.startswith(unused))

    return set(filter(is_separate, headers))


def log_left_out(names: Collection[str]) -> None:
    if names:
        shown = ", ".join(map(repr, sorted(names)[:MOST_NAMES_LOGGED]))
        more = len(names) - MOST_NAMES_LOGGED
        rest = f" and {more} more" if more > 0 else ""
        log.warning("left out tensors that are no part of the model: %s%s", shown, rest)


def mtp_modules(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Layers for multi-token prediction stand apart, or are numbered on from the decoder's last."""
    count = config.get("num_nextn_predict_layers", config.get("num_mtp_layers"))
    match config.get("num_hidden_layers"), count:
        case int(first), int(count):
            return "mtp.", *(f"layers.{number}." for number in range(first, first + count))
    return ("mtp.",)


def _unused_kv_modules(config: Mapping[str, Any]) -> list[str]:
    """The last layers may read an earlier one's KV, and still be stored with their own weights."""
    match config.get("num_hidden_layers"), config.get("num_kv_shared_layers"):
        case int(end), int(count):
            modules = product(range(end - count, end), ("k_proj", "v_proj", "k_norm", "v_norm"))
            return [f"layers.{number}.self_attn.{name}." for number, name in modules]
    return []


def _module(name: str) -> str:
    return name.partition(".")[0]
