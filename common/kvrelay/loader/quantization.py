"""Validates a model's quantization_config. The other details come from each module's tensors."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.runtime.errors import StartupError, first_reason

_Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Format = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
]


class Quantization(BaseModel):
    quant_method: str

    @property
    def groups(self) -> list[int]:
        """The group or block sizes that the config declares."""
        return []


class _Grouped(Quantization):
    group_size: int = 128

    @property
    def groups(self) -> list[int]:
        return [self.group_size]


class Gptq(_Grouped):
    bits: Literal[4, 8]
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], _Lower] = "gptq"
    format: Annotated[Literal["gptq", "gptq_v2"], _Lower] = "gptq"
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False
    rotation: None = None


class Awq(_Grouped):
    bits: Literal[4] = 4
    version: Annotated[Literal["gemm"], _Lower] = "gemm"
    format: Annotated[Literal["gemm"], _Lower] = "gemm"


class Fp8(Quantization):
    weight_block_size: tuple[PositiveInt, ...] = ()
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"

    @property
    def groups(self) -> list[int]:
        return list(self.weight_block_size)


class ModelOpt(Quantization):
    quant_algo: Literal["FP8", "NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4", "MIXED_PRECISION"]


class _Numbers(BaseModel):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, ...] | None = None


class _Scheme(BaseModel):
    weights: _Numbers | None = None
    format: _Format | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(Quantization):
    config_groups: dict[str, _Scheme] = {}
    format: _Format | Literal["mixed-precision", "dense"] = "dense"
    sparsity_config: _Sparsity = _Sparsity()
    transform_config: dict[str, Any] = Field({}, max_length=0)

    @property
    def groups(self) -> list[int]:
        declared = [scheme.weights for scheme in self.config_groups.values() if scheme.weights]
        return [n for each in declared for n in each.block_structure or [each.group_size or 0]]


METHODS: dict[str, type[Quantization]] = {
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Quantization,
}


def read_quantization(checkpoint: Checkpoint) -> Quantization | None:
    config = checkpoint.text_config | checkpoint.config
    if not (given := config.get("quantization_config") or config.get("compression_config")):
        return None
    method = given.get("quant_method") if isinstance(given, dict) else given
    if not (isinstance(given, dict) and (kind := METHODS.get(str(method).lower()))):
        raise StartupError(
            f"unsupported model: quant_method is {method!r}, not one of {', '.join(METHODS)}"
        )
    try:
        return kind.model_validate({k: value for k, value in given.items() if value is not None})
    except ValidationError as error:
        reason = first_reason(error)
        raise StartupError(f"unsupported model: in quantization_config, {reason}") from error
