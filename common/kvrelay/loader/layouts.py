"""The tensor layouts of quantized modules. A constructor checks headers, and `read` loads data."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection

import torch

from kvrelay.loader.paging import take_rows
from kvrelay.loader.quantization import Awq, Fp8, Gptq, ModelOpt, Quantization
from kvrelay.loader.shards import FLOATS, Header, Shards
from kvrelay.loader.source import TensorSlice
from kvrelay_kernels.quantized import FP4, Quantized, WeightQuant, run_for

WORDS = ["I32"]
_EXPONENTS = "F8_E8M0", "U8"  # Scales that are powers of two.
_BYTES = {"I8": WeightQuant.INT8, "F8_E4M3": WeightQuant.FP8}
_INTEGERS = WeightQuant.INT8, WeightQuant.INT4
_QuantByShape = dict[tuple[int, ...], WeightQuant]
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # The position in a packed word of each of its 8 columns.


class Layout(ABC):
    quant: WeightQuant
    run: int

    def __init__(self, shards: Shards, config: Quantization, wanted: TensorSlice) -> None:
        self._shards, self._config, self._wanted = shards, config, wanted
        self._outputs, self._inputs = wanted.shape
        self._rows = wanted.row_index
        self._transposed = (
            wanted.transposed and bool(wanted.experts) and isinstance(config, ModelOpt)
        )
        self._check()

    @abstractmethod
    def _check(self) -> None:
        """Sets `quant` and `run` from the headers."""

    @abstractmethod
    def read(self) -> Quantized:
        """The wanted rows. No others are unpacked, since each rank wants only its share."""

    def _name(self, part: str) -> str:
        """Stacked experts have no module of their own, so `weight_scale` is `down_proj_scale`."""
        if self._wanted.experts and isinstance(self._config, ModelOpt) and part != "weight":
            return f"{self._wanted.name}_{part}"
        if part.startswith("weight"):
            return self._wanted.name + part.removeprefix("weight")
        return f"{self._wanted.name.removesuffix('.weight')}.{part}"

    def _has(self, part: str) -> bool:
        return self._name(part) in self._shards.headers

    def _first_of(self, *parts: str) -> str:
        return next(filter(self._has, parts), parts[0])

    def _first_axes(self, part: str) -> tuple[int, ...]:
        """Stacked experts may share one number."""
        shared = self._shards.header(self._name(part)).shape in ((), (1,))
        return () if shared else self._wanted.first_axes

    def _read(self, part: str) -> torch.Tensor:
        whole = self._shards.read(self._name(part))
        own = whole[self._wanted.expert] if self._first_axes(part) else whole
        return own.t() if self._transposed else own

    def _header(self, part: str) -> Header:
        header = self._shards.header(self._name(part))
        shape = header.shape[len(self._first_axes(part)) :]
        return header._replace(shape=shape[::-1] if self._transposed else shape)

    def _expect(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Header:
        first, step = self._first_axes(part), -1 if self._transposed else 1
        self._shards.expect(self._name(part), dtypes, *(first + each[::step] for each in shapes))
        return self._header(part)


class _Fp4(Layout):
    """MXFP4 and NVFP4: two codes in a byte, and a byte of scale for each few of those."""

    def _check(self) -> None:
        inputs, outputs = self._inputs, self._outputs
        self._codes = self._first_of("weight", "weight_packed", "weight_blocks")
        self._expect(self._codes, ("U8", "I8"), (outputs, inputs // 2), (outputs, inputs // 32, 16))
        self._scales = self._first_of("weight_scale", "weight_scales", "weight_scale_inv", "scale")
        is_nvfp4 = self._header(self._scales).dtype == "F8_E4M3"
        self.quant = WeightQuant.NVFP4 if is_nvfp4 else WeightQuant.MXFP4
        if inputs % (group := FP4[self.quant]):
            reason = f"{inputs} inputs do not make groups of {group}"
            raise self._shards.wrong(self._name(self._codes), reason)
        self._expect(self._scales, ("F8_E4M3", *_EXPONENTS), (outputs, inputs // group))
        self.run = 4 * group
        self._factor = self._first_of("weight_global_scale", "weight_scale_2")
        if is_nvfp4:
            self._expect(self._factor, FLOATS, (), (1,))

    def read(self) -> Quantized:
        codes, scales = (
            take_rows(self._read(part).view(torch.uint8), self._rows).contiguous()
            for part in (self._codes, self._scales)
        )
        factor = float(self._read(self._factor)) if self.quant is WeightQuant.NVFP4 else 1.0
        if self._factor == "weight_global_scale":  # It is a divisor.
            factor = 1 / factor if factor else math.inf
        return Quantized.from_fp4(self.quant, codes.flatten(1), scales, factor)


class _Grouped(Layout):
    """Codes with a float as the scale of each group of inputs."""

    group: int

    def _check(self) -> None:
        scales = self._check_tensors()
        # An optional tensor that gives each input's group.
        self._index = "g_idx" if isinstance(self._config, Gptq | Awq) else "weight_g_idx"
        if self._has(self._index):
            self._expect(self._index, [*WORDS, "I64"], (self._inputs,))
        try:
            self.run = run_for(self.group, self._inputs)
        except ValueError as error:
            raise self._shards.wrong(self._name(scales), str(error)) from error

    @abstractmethod
    def _check_tensors(self) -> str:
        """Sets `quant` and `group` from the headers. Returns the name of the scales."""

    def _find_group(self, scales: str, size: int, axis: int) -> int:
        """How much of `size` one scale covers. A module's group may differ from the config's."""
        shape = self._header(scales).shape
        count = max(shape[axis], 1) if len(shape) == 2 else 1
        only_declared = isinstance(self._config, Fp8) and self._config.groups and 1 < count < size
        exact = [] if size % count or only_declared else [size // count]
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


class _Qweight(_Grouped):
    """GPTQ and AWQ: scales and zeros are [group][output], and the zeros are packed."""

    def _check_tensors(self) -> str:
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
            codes = self._unpack(codes.T[self._rows], self._inputs)
            zeros = self._unpack(zeros, self._outputs).T
        else:
            columns = (self._unpack(words, self._outputs).T for words in (codes, zeros))
            codes, zeros = (c.unflatten(0, (-1, 8))[:, _AWQ_PLACES].flatten(0, 1) for c in columns)
            codes = codes[self._rows].clone()
        return self._sorted_by_group(codes, self._read("scales").T[self._rows], zeros[self._rows])


class _Scaled(_Grouped):
    """compressed-tensors and FP8: bytes or packed words, with a scale for each block of them."""

    def _check_tensors(self) -> str:
        inputs, outputs = self._inputs, self._outputs
        if self._has("weight_packed"):
            packed: _QuantByShape = {(outputs, _words(inputs, q)): q for q in _INTEGERS}
            self.quant = packed[self._expect("weight_packed", WORDS, *packed).shape]
        else:
            self.quant = _BYTES[self._expect("weight", _BYTES, (outputs, inputs)).dtype]
        # In spite of its name, weight_scale_inv is a multiplier too.
        self._scales = self._first_of("weight_scale", "weight_scale_inv", "scale")
        self._block_rows = self._find_group(self._scales, outputs, 0)
        self.group = self._find_group(self._scales, inputs, 1)
        blocks = _divide_up(outputs, self._block_rows), _divide_up(inputs, self.group)
        shapes = [blocks, (), (1,)] if blocks == (1, 1) else [blocks]
        self._expect(self._scales, [*FLOATS, *_EXPONENTS], *shapes)
        if self._has(zeros := "weight_zero_point"):
            if self._header(zeros).dtype in WORDS:
                self._expect(zeros, WORDS, (_words(blocks[0], self.quant), blocks[1]))
            else:
                self._expect(zeros, _BYTES, *shapes)
        return self._scales

    def read(self) -> Quantized:
        if self._has("weight_packed"):
            codes = self._unpack(take_rows(self._read("weight_packed"), self._rows), self._inputs)
        else:
            codes = take_rows(self._read("weight").view(torch.int8), self._rows).contiguous()
        rows, zeros = torch.arange(self._outputs)[self._rows] // self._block_rows, None
        if self._has("weight_zero_point") and self.quant is not WeightQuant.FP8:
            zeros = torch.atleast_2d(self._read("weight_zero_point"))
            if zeros.dtype == torch.int32:
                zeros = self._unpack(zeros.T, self._outputs).T
            zeros = zeros[rows]
        scales = torch.atleast_2d(self._read(self._scales))
        if scales.dtype.itemsize == 1:
            scales = scales.view(torch.float8_e8m0fnu).float()
        return self._sorted_by_group(codes, scales[rows], zeros)


class _JointKv(_Grouped):
    """MiMo V2's block FP8. Each head's keys and then its values were quantized as one matrix, so a
    block may hold both. Its scale is with the keys. Windows' heads were quantized in pairs, which
    makes the usual blocks.
    """

    @staticmethod
    def heads(shards: Shards, config: Quantization, name: str) -> int:
        """0 for a projection with the usual blocks."""
        module, _, own = name.removesuffix(".weight").rpartition(".")
        keys, scales = (
            shards.headers.get(f"{module}.k_proj.weight{s}") for s in ("", "_scale_inv")
        )
        if own not in ("k_proj", "v_proj") or not (keys and scales and config.groups):
            return 0
        (rows, *_), (count, *_) = keys.shape or (0,), scales.shape or (0,)
        fitting = (
            n for n in range(1, count) if n * _divide_up(rows, n * config.groups[0]) == count
        )
        heads = next(fitting, 0)
        return heads if heads > 1 and not rows % heads else 0

    def _check_tensors(self) -> str:
        self._module = self._wanted.name.removesuffix("_proj.weight")[:-1]
        self._heads = self.heads(self._shards, self._config, self._wanted.name)
        self.quant = _BYTES[self._expect("weight", ["F8_E4M3"], self._wanted.shape).dtype]
        self.group = self._find_group("weight_scale_inv", self._inputs, 1)
        keys, values = (self._shards.header(f"{self._module}{n}_proj.weight") for n in "kv")
        self._key_rows, block = keys.shape[0] // self._heads, self._config.groups[0]
        of_keys = _divide_up(self._key_rows, block)
        of_both = _divide_up(self._key_rows + values.shape[0] // self._heads, block)
        for name, blocks in zip("kv", (of_keys, of_both - of_keys), strict=True):
            shape = self._heads * blocks, _divide_up(self._inputs, self.group)
            self._shards.expect(f"{self._module}{name}_proj.weight_scale_inv", FLOATS, shape)
        return "weight_scale_inv"

    def read(self) -> Quantized:
        halves = (self._shards.read(f"{self._module}{n}_proj.weight_scale_inv") for n in "kv")
        scales = torch.cat([each.unflatten(0, (self._heads, -1)) for each in halves], dim=1)
        first = self._key_rows if self._wanted.name.endswith("v_proj.weight") else 0
        blocks = (first + torch.arange(self._outputs // self._heads)) // self._config.groups[0]
        codes = take_rows(self._read("weight").view(torch.int8), self._rows)
        return self._sorted_by_group(codes, scales[:, blocks].flatten(0, 1)[self._rows], None)


def find_layout(shards: Shards, config: Quantization | None, wanted: TensorSlice) -> Layout | None:
    """Returns None if the tensor is not quantized."""
    names = (wanted.name + suffix for suffix in ("", "_packed", "_blocks"))
    codes = next(filter(None, map(shards.headers.get, names)), None)
    if config is None or len(wanted.shape) != 2 or (codes and codes.dtype in FLOATS):
        return None
    if isinstance(config, Gptq | Awq):
        return _Qweight(shards, config, wanted)
    if isinstance(config, Fp8) and _JointKv.heads(shards, config, wanted.name):
        return _JointKv(shards, config, wanted)
    halved = codes and codes.dtype == "I8" and codes.shape[-1:] == (wanted.shape[1] // 2,)
    is_fp4 = halved or (codes and codes.dtype == "U8")
    return (_Fp4 if is_fp4 else _Scaled)(shards, config, wanted)


def _words(count: int, quant: WeightQuant) -> int:
    return _divide_up(count * quant.bits, 32)


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)
