"""The tensor layouts of quantized modules. A constructor checks headers, and `read` loads data."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import torch

from kvrelay.loader.quantization import Awq, Gptq, Quantization
from kvrelay.loader.shards import FLOATS, Header, Shards
from kvrelay_kernels.quantized import Quantized, WeightQuant, run_for

WORDS = ["I32"]
_BYTES = {"I8": WeightQuant.INT8, "F8_E4M3": WeightQuant.FP8}
_INTEGERS = WeightQuant.INT8, WeightQuant.INT4
_QuantByShape = dict[tuple[int, ...], WeightQuant]
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The position in a packed word of each of its 8 columns.


class Layout(ABC):
    quant: WeightQuant
    group: int

    def __init__(
        self, shards: Shards, config: Quantization, module: str, shape: tuple[int, ...]
    ) -> None:
        self._shards, self._config, self._module = shards, config, module
        self._outputs, self._inputs = shape
        scales = self._check()
        # An optional tensor that gives each input's group.
        self._index = "g_idx" if isinstance(config, Gptq | Awq) else "weight_g_idx"
        if self._has(self._index):
            self._expect(self._index, [*WORDS, "I64"], (self._inputs,))
        try:
            self.run = run_for(self.group, self._inputs)
        except ValueError as error:
            raise shards.wrong(self._name(scales), str(error)) from error

    @abstractmethod
    def _check(self) -> str:
        """Sets `quant` and `group` from the headers. Returns the name of the scales."""

    @abstractmethod
    def read(self) -> Quantized: ...

    def _name(self, part: str) -> str:
        return f"{self._module}.{part}"

    def _has(self, part: str) -> bool:
        return self._name(part) in self._shards.headers

    def _read(self, part: str) -> torch.Tensor:
        return self._shards.read(self._name(part))

    def _expect(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Header:
        return self._shards.expect(self._name(part), dtypes, *shapes)

    def _find_group(self, scales: str, size: int, axis: int) -> int:
        """How much of `size` one scale covers. A module's group may differ from the config's."""
        shape = self._shards.header(self._name(scales)).shape
        count = max(shape[axis], 1) if len(shape) == 2 else 1
        exact = [] if size % count else [size // count]
        for group in [*self._config.groups, *exact] if count > 1 else exact:
            if group > 0 and _divide_up(size, group) == count:
                return group
        raise self._shards.wrong(self._name(scales), f"no size of group makes {count} of {size}")

    def _sorted_by_group(
        self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
    ) -> Quantized:
        """Reorders the inputs so that those of each group are adjacent."""
        order, index = None, self._index
        if self._has(index):
            groups, usual = self._read(index).long(), torch.arange(self._inputs) // self.group
            if not torch.equal(groups, usual):
                order = groups.argsort(stable=True)
                if not torch.equal(groups[order], usual):
                    reason = f"its groups are not of {self.group}"
                    raise self._shards.wrong(self._name(index), reason)
                codes = codes[:, order]
        return Quantized.from_groups(self.quant, codes, self.group, scales, zeros, order)

    def _unpack(self, words: torch.Tensor, count: int) -> torch.Tensor:
        """Unpacks each row's words, lowest bits first, and subtracts the unsigned offset."""
        codes = words.contiguous().view(torch.uint8)
        if self.quant is WeightQuant.INT4:
            codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)
        return (codes[:, :count] - (1 << self.quant.bits - 1)).view(torch.int8)


class _Qweight(Layout):
    """GPTQ and AWQ: scales and zeros are [group][output], and the zeros are packed."""

    def _check(self) -> str:
        inputs, outputs = self._inputs, self._outputs
        shapes: _QuantByShape = {(_words(inputs, quant), outputs): quant for quant in _INTEGERS}
        if isinstance(self._config, Awq):
            shapes = {(inputs, _words(outputs, WeightQuant.INT4)): WeightQuant.INT4}
        self.quant = shapes[self._expect("qweight", WORDS, *shapes).shape]
        self.group = self._find_group("scales", inputs, 0)
        groups = _divide_up(inputs, self.group)
        self._expect("scales", FLOATS, (groups, outputs))
        self._expect("qzeros", WORDS, (groups, _words(outputs, self.quant)))
        return "scales"

    def read(self) -> Quantized:
        config, codes, zeros = self._config, self._read("qweight"), self._read("qzeros")
        if isinstance(config, Gptq):
            if "gptq_v2" not in (config.format, config.checkpoint_format):  # v1 stores zero - 1.
                zeros = zeros + (0x11111111 if self.quant is WeightQuant.INT4 else 0x01010101)
            codes, zeros = self._unpack(codes.T, self._inputs), self._unpack(zeros, self._outputs).T
        else:
            columns = (self._unpack(words, self._outputs).T for words in (codes, zeros))
            codes, zeros = (c.unflatten(0, (-1, 8))[:, _AWQ_PLACES].flatten(0, 1) for c in columns)
        return self._sorted_by_group(codes, self._read("scales").T, zeros)


class _Scaled(Layout):
    """compressed-tensors and FP8: bytes or packed words, with a scale for each block of them."""

    def _check(self) -> str:
        inputs, outputs = self._inputs, self._outputs
        if self._has("weight_packed"):
            packed: _QuantByShape = {(outputs, _words(inputs, q)): q for q in _INTEGERS}
            self.quant = packed[self._expect("weight_packed", WORDS, *packed).shape]
        else:
            self.quant = _BYTES[self._expect("weight", _BYTES, (outputs, inputs)).dtype]
        # In spite of its name, weight_scale_inv is a multiplier too.
        self._scales = "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"
        self._block_rows = self._find_group(self._scales, outputs, 0)
        self.group = self._find_group(self._scales, inputs, 1)
        blocks = _divide_up(outputs, self._block_rows), _divide_up(inputs, self.group)
        shapes = [blocks, (), (1,)] if blocks == (1, 1) else [blocks]
        self._expect(self._scales, FLOATS, *shapes)
        if self._has(zeros := "weight_zero_point"):
            if self._shards.header(self._name(zeros)).dtype in WORDS:
                self._expect(zeros, WORDS, (_words(blocks[0], self.quant), blocks[1]))
            else:
                self._expect(zeros, _BYTES, *shapes)
        return self._scales

    def read(self) -> Quantized:
        if self._has("weight_packed"):
            codes = self._unpack(self._read("weight_packed"), self._inputs)
        else:
            codes = self._read("weight").view(torch.int8)
        rows, zeros = torch.arange(self._outputs) // self._block_rows, None
        if self._has("weight_zero_point") and self.quant is not WeightQuant.FP8:
            zeros = torch.atleast_2d(self._read("weight_zero_point"))
            if zeros.dtype == torch.int32:
                zeros = self._unpack(zeros.T, self._outputs).T
            zeros = zeros[rows]
        scales = torch.atleast_2d(self._read(self._scales))[rows]
        return self._sorted_by_group(codes, scales, zeros)


def find_layout(
    shards: Shards, config: Quantization | None, module: str, shape: tuple[int, ...]
) -> Layout | None:
    """Returns None if the module is not quantized."""
    weight = shards.headers.get(f"{module}.weight")
    if config is None or len(shape) != 2 or (weight and weight.dtype in FLOATS):
        return None
    return (_Qweight if isinstance(config, Gptq | Awq) else _Scaled)(shards, config, module, shape)


def _words(count: int, quant: WeightQuant) -> int:
    return _divide_up(count * quant.bits, 32)


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)
