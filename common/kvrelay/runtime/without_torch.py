"""For processes that use transformers, but no model."""

import os
import sys
from typing import Any


def keep_torch_out() -> None:
    """transformers imports torch wherever it can, at a cost of seconds and hundreds of MB.

    This makes the process look as if torch were not installed.
    """
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Leaves the cores to the workers.
