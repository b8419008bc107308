"""Integer formats, described once for both of their uses: decoding a tile, and the dot product for a single row.

A description says how one block's bytes give 32-byte runs of codes and their scales. It runs at compile time, on
`Lanes`, and so reads like NumPy while it emits vector instructions.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from .. import vectors as v
from ..target import AVX2

RUN = 32
_EIGHT = ir.VectorType(v.F32, 8)


class Lanes:
    """An LLVM vector of any length. Integers are unsigned unless a method says otherwise."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value, self.kind = builder, value, value.type.element

    def __len__(self) -> int:
        return self.value.type.count

    def _emit(self, instruction: str, *operands: Any) -> "Lanes":
        return Lanes(self.builder, getattr(self.builder, instruction)(self.value, *operands))

    def _binary(self, instruction: str, other: Any) -> "Lanes":
        if not isinstance(other, Lanes):
            return self._emit(instruction, ir.Constant(self.value.type, other))
        count = max(len(self), len(other))
        return self.stretched(count)._emit(instruction, other.stretched(count).value)

    def __getitem__(self, picks: slice | Sequence[int]) -> "Lanes":
        picks = range(len(self))[picks] if isinstance(picks, slice) else picks
        return Lanes(self.builder, v.shuffle(self.builder, self.value, self.value, picks))

    def then(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, v.shuffle(self.builder, self.value, other.value, range(2 * len(self))))

    def stretched(self, count: int) -> "Lanes":
        return self if count == len(self) else self[[lane * len(self) // count for lane in range(count)]]

    def __and__(self, other: Any) -> "Lanes":
        return self._binary("and_", other)

    def __or__(self, other: Any) -> "Lanes":
        return self._binary("or_", other)

    def __lshift__(self, other: Any) -> "Lanes":
        return self._binary("shl", other)

    def __rshift__(self, other: Any) -> "Lanes":
        return self._binary("lshr", other)

    def __add__(self, other: Any) -> "Lanes":
        return self._binary("fadd" if self.kind == v.F32 else "add", other)

    def __sub__(self, other: Any) -> "Lanes":
        return self._binary("fsub" if self.kind == v.F32 else "sub", other)

    def __mul__(self, other: Any) -> "Lanes":
        return self._binary("fmul" if self.kind == v.F32 else "mul", other)

    def times_plus(self, factor: "Lanes", addend: "Lanes") -> "Lanes":
        values = self.value, factor.stretched(len(self)).value, addend.value
        return Lanes(self.builder, v.call(self.builder, f"llvm.fmuladd.v{len(self)}f32", self.value.type, *values))

    def widened(self, kind: ir.Type = v.I32, signed: bool = False) -> "Lanes":
        return self if kind == self.kind else self._emit("sext" if signed else "zext", ir.VectorType(kind, len(self)))

    def viewed(self, kind: ir.Type) -> "Lanes":
        bits = [32 if element == v.F32 else element.width for element in (self.kind, kind)]
        return self._emit("bitcast", ir.VectorType(kind, len(self) * bits[0] // bits[1]))

    def floats(self, signed: bool = False) -> "Lanes":
        return self.widened(signed=signed)._emit("sitofp", ir.VectorType(v.F32, len(self)))

    def below(self, bound: int, yes: "Lanes", no: "Lanes") -> "Lanes":
        test = self.builder.icmp_unsigned("<", self.value, ir.Constant(self.value.type, bound))
        return Lanes(self.builder, self.builder.select(test, yes.value, no.value))

    def looked_up(self, table: Sequence[int]) -> "Lanes":
        """32 bytes below 16, through a table of 16 bytes."""
        entries = ir.Constant(self.value.type, [entry & 255 for entry in table] * 2)
        if AVX2:
            return Lanes(self.builder, v.call(self.builder, "llvm.x86.avx2.pshuf.b", entries.type, entries, self.value))
        result = entries
        for lane in map(v.I32, range(RUN)):
            entry = self.builder.extract_element(entries, self.builder.extract_element(self.value, lane))
            result = self.builder.insert_element(result, entry, lane)
        return Lanes(self.builder, result)

    def pair_products(self, other: "Lanes") -> "Lanes":
        """Sixteen int16 on each side; neighbouring products are added."""
        if AVX2:
            result = v.call(self.builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(v.I32, 8), self.value, other.value)
            return Lanes(self.builder, result)
        products = self.widened(signed=True) * other.widened(signed=True)
        return products[0::2] + products[1::2]


class Memory(NamedTuple):
    builder: ir.IRBuilder
    address: ir.Value

    def read(self, offset: int, count: int, kind: ir.Type = v.I8) -> Lanes:
        at = self.builder.add(self.address, v.I64(offset))
        return Lanes(self.builder, v.read(self.builder, at, ir.VectorType(kind, count)))

    def halves(self, offset: int, count: int = 1) -> Lanes:
        """fp16 values, as fp32."""
        if AVX2:
            return self.read(offset, count, ir.HalfType())._emit("fpext", ir.VectorType(v.F32, count))
        bits = self.read(offset, count, v.I16).widened()
        return ((bits & 0x7FFF) << 13 | (bits & 0x8000) << 16).viewed(v.F32) * 2.0**112


class Block(NamedTuple):
    """`value = code · scale - minimum`, with a scale for each run or for each half of one."""

    runs: list[Lanes]
    scales: Lanes
    minimums: Lanes | None = None
    signed: bool = False
    high_bytes: Lanes | None = None
    """Makes the codes of a single run int16."""


Description = Callable[[Memory, Lanes, Lanes], Block]
"""Takes the block, and a scale and a zero point for formats that keep those elsewhere."""

_OUTSIDE = (types.float32, types.uint8)

sums = v.Vector("sums", _EIGHT)
no_sums = v.primitive(sums)(lambda builder: ir.Constant(_EIGHT, 0.0))
total = v.primitive(types.float32, sums)(v.reducer(lambda builder, x, y: builder.fadd(x, y)))


def _unpacked(describe: Description, builder: ir.IRBuilder, at: ir.Value, *outside: ir.Value) -> Block:
    singles = (builder.insert_element(ir.Constant(ir.VectorType(x.type, 1), None), x, v.I32(0)) for x in outside)
    return describe(Memory(builder, at), *(Lanes(builder, single) for single in singles))


def _part(values: Lanes, run: int, runs: int) -> Lanes:
    each = len(values) // runs
    return values[run * each : (run + 1) * each]


def block_decoder(describe: Description) -> Any:
    """`decode(block, scale, zero, out)` writes the block as fp32."""

    @v.primitive(types.void, v.address, *_OUTSIDE, v.address)
    def decode(builder: ir.IRBuilder, at: ir.Value, scale: ir.Value, zero: ir.Value, out: ir.Value) -> None:
        block = _unpacked(describe, builder, at, scale, zero)
        for index, codes in enumerate(block.runs):
            values = codes.floats(block.signed) * _part(block.scales, index, len(block.runs))
            if block.minimums is not None:
                values -= _part(block.minimums, index, len(block.runs))
            v.write(builder, builder.add(out, v.I64(4 * RUN * index)), values.value)

    return decode


def block_dot(describe: Description) -> Any:
    """`dot(block, scale, zero, x, x_sums, sums)` adds the block times a `SplitRow`'s part to eight running sums."""

    @v.primitive(sums, v.address, *_OUTSIDE, v.address, v.address, sums)
    def dot(
        builder: ir.IRBuilder,
        at: ir.Value,
        scale: ir.Value,
        zero: ir.Value,
        x: ir.Value,
        x_sums: ir.Value,
        old: ir.Value,
    ) -> ir.Value:
        block, row = _unpacked(describe, builder, at, scale, zero), Memory(builder, x)
        # Two chains of additions, to hide their latency.
        chains = [Lanes(builder, old), Lanes(builder, ir.Constant(_EIGHT, -0.0))]
        for index, codes in enumerate(block.runs):
            even, odd = _even_and_odd(codes.viewed(v.I16), block)
            x_even, x_odd = (row.read(2 * RUN * index + offset, RUN // 2, v.I16) for offset in (0, RUN))
            products = (even.pair_products(x_even) + odd.pair_products(x_odd)).floats()
            chains[index % 2] = products.times_plus(_part(block.scales, index, len(block.runs)), chains[index % 2])
        if block.minimums is not None:
            # The row's sums are kept negated: for each run, and then for each half.
            first = 0 if len(block.minimums) == 8 else 32
            for part in range(len(block.minimums) // 8):
                negated = Memory(builder, x_sums).read(first + 32 * part, 8, v.F32)
                chains[part] = block.minimums[8 * part : 8 * part + 8].times_plus(negated, chains[part])
        return (chains[0] + chains[1]).value

    return dot


def _even_and_odd(pairs: Lanes, block: Block) -> tuple[Lanes, Lanes]:
    if block.high_bytes is not None:
        high = block.high_bytes.viewed(v.I16)
        return pairs & 255 | high << 8, pairs >> 8 | high & 0xFF00
    if block.signed:
        return (pairs << 8)._binary("ashr", 8), pairs._binary("ashr", 8)
    return pairs & 255, pairs >> 8


def nibble_halves(packed: Lanes) -> Lanes:
    """16 bytes as 32 codes: the low nibbles, then the high ones."""
    return (packed.then(packed).viewed(v.I32) >> ([0] * 4 + [4] * 4)).viewed(v.I8) & 15
