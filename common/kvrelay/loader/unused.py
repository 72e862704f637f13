"""Which of a checkpoint's tensors are no part of the decoder, so that leaving them out is safe.

Any other tensor that the config has no use for stops the load, since it shows that the checkpoint
was trained with arithmetic that the config does not describe.
"""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from kvrelay.loader.shards import Header

log = logging.getLogger(__name__)

MOST_NAMES_LOGGED = 8

# Heads that read the decoder's output, or draft tokens for it. They may have any prefix.
_OTHER_HEAD = re.compile(r"(v_head|value_head|score|classifier|medusa_head|mtp|mtp_layers)\..*")


def separate_modules(headers: Mapping[str, Header], config: Mapping[str, Any]) -> set[str]:
    """The tensors of modules that were saved beside the decoder, such as a trainer's value head.

    `headers` is keyed by the names without their `model.` or the like.
    """
    inside = {_module(name) for name, header in headers.items() if header.stored_name != name}
    extra_layers = _prediction_layers(config)

    def is_separate(name: str) -> bool:
        # If the decoder's tensors have no prefix, other modules are recognized only by name.
        beside = inside and "." in name and _module(name) not in {*inside, "lm_head"}
        return bool(beside or _OTHER_HEAD.fullmatch(name) or name.startswith(extra_layers))

    return set(filter(is_separate, headers))


def log_left_out(names: Collection[str]) -> None:
    if names:
        shown = ", ".join(map(repr, sorted(names)[:MOST_NAMES_LOGGED]))
        more = len(names) - MOST_NAMES_LOGGED
        rest = f" and {more} more" if more > 0 else ""
        log.warning("left out tensors that are no part of the model: %s%s", shown, rest)


def _prediction_layers(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Layers for multi-token prediction are numbered on from the decoder's last."""
    match config.get("num_hidden_layers"), config.get("num_nextn_predict_layers"):
        case int(first), int(count):
            return tuple(f"layers.{number}." for number in range(first, first + count))
    return ()


def _module(name: str) -> str:
    return name.partition(".")[0]
