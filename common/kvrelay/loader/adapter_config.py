"""What kvrelay reads of a PEFT adapter's config. It needs no torch, so gateways can use it."""

import math
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, FiniteFloat, ValidationError, field_validator

from kvrelay.loader.checkpoint import read_json
from kvrelay.runtime.errors import StartupError, first_reason

CONFIG_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
DOWN, UP = "lora_A.weight", "lora_B.weight"


class AdapterConfig(BaseModel):
    peft_type: Literal["LORA"]
    lora_alpha: FiniteFloat = 8
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] = {}
    use_rslora: bool = False
    use_dora: Literal[False] = False
    use_qalora: Literal[False] = False
    alora_invocation_tokens: None = None
    layer_replication: None = None
    init_lora_weights: bool | str = True

    @field_validator("init_lora_weights")
    @classmethod
    def _keeps_base_weights(cls, how: bool | str) -> bool | str:
        if how not in (True, False, "gaussian", "eva", "orthogonal"):
            raise ValueError(f"init_lora_weights is {how!r}, which changes the base model too")
        return how

    def scale(self, stored_name: str, rank: int) -> float:
        """For the pair of factors that has a tensor of this name."""
        module = stored_name.removeprefix("base_model.model.").rpartition(".lora_")[0]
        patterns = self.alpha_pattern.items()
        own = (a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter_config(folder: Path) -> AdapterConfig:
    try:
        return AdapterConfig.model_validate(read_json(path := folder / CONFIG_FILE))
    except ValidationError as error:
        raise StartupError(f"cannot use {path}: {first_reason(error)}") from error
