"""Integer formats, described once for both of their uses: decoding a tile, and the dot product for a single row.

A description says how one block's bytes give 32-byte runs of codes and their scales. It runs at compile time, on
`Lanes`, and so reads like NumPy while it emits vector instructions.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from .. import vectors as v
from ..target import AVX2, LANES

RUN = 32
LONG_BLOCK = 8 * RUN
_CHAINS = 2
"""A dot product adds to this many vectors in turn, to hide the latency of each addition."""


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

    def split(self, size: int) -> list["Lanes"]:
        return [self[start : start + size] for start in range(0, len(self), size)]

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
        if self.kind == v.F32:
            return self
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


Description = Callable[[Memory, Lanes, Lanes], Block]
"""Takes the block, and a scale and a zero point for formats that keep those elsewhere."""

_OUTSIDE = (types.float32, types.uint8)

sums = v.Vector("sums", ir.VectorType(v.F32, _CHAINS * LANES))
no_sums = v.primitive(sums)(lambda builder: ir.Constant(sums.llvm_type, 0.0))
total = v.primitive(types.float32, sums)(v.reducer(lambda builder, x, y: builder.fadd(x, y)))


def _unpacked(describe: Description, builder: ir.IRBuilder, at: ir.Value, *outside: ir.Value) -> Block:
    singles = (builder.insert_element(ir.Constant(ir.VectorType(x.type, 1), None), x, v.I32(0)) for x in outside)
    return describe(Memory(builder, at), *(Lanes(builder, single) for single in singles))


def _values(block: Block, run: int) -> Lanes:
    def part(values: Lanes) -> Lanes:
        return values.split(len(values) // len(block.runs))[run]

    values = block.runs[run].floats(block.signed) * part(block.scales)
    return values if block.minimums is None else values - part(block.minimums)


def block_decoder(describe: Description) -> Any:
    """`decode(block, scale, zero, out)` writes the block as fp32."""

    @v.primitive(types.void, v.address, *_OUTSIDE, v.address)
    def decode(builder: ir.IRBuilder, at: ir.Value, scale: ir.Value, zero: ir.Value, out: ir.Value) -> None:
        block = _unpacked(describe, builder, at, scale, zero)
        for index in range(len(block.runs)):
            v.write(builder, builder.add(out, v.I64(4 * RUN * index)), _values(block, index).value)

    return decode


def block_dot(describe: Description) -> Any:
    """`dot(block, scale, zero, x, x_sums, sums)` adds to `sums` the block times fp32 values.

    Those lie at the address `2 · x`. A long block reads them at `x_sums`, as `interleave` wrote them.
    """

    @v.primitive(sums, v.address, *_OUTSIDE, v.address, v.address, sums)
    def dot(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
        at, scale, zero, x, x_sums, old = arguments
        block, chains = _unpacked(describe, builder, at, scale, zero), Lanes(builder, old).split(LANES)
        if RUN * len(block.runs) == LONG_BLOCK:
            terms = _long_terms(block, Memory(builder, x_sums))
        else:
            terms = _short_terms(block, Memory(builder, builder.add(x, x)))
        for left, right in terms:
            chains = [*chains[1:], left.times_plus(right, chains[0])]
        return _joined(chains).value

    return dot


def _short_terms(block: Block, x: Memory) -> Iterator[tuple[Lanes, Lanes]]:
    for index, codes in enumerate(block.runs):
        xs = x.read(4 * RUN * index, RUN, v.F32).split(LANES)
        if block.minimums is None and len(block.scales) == len(block.runs):
            yield _sum_of_products(codes.floats(block.signed).split(LANES), xs), block.scales[[index]]
        else:
            yield from zip(_values(block, index).split(LANES), xs, strict=True)


def _long_terms(block: Block, x: Memory) -> Iterator[tuple[Lanes, Lanes]]:
    """Each lane takes four neighbouring codes, which share a scale and need no shuffle across lanes."""
    # A signed code goes into its word's top byte, which spares extending its sign.
    place, scales = (3, block.scales * 2.0**-24) if block.signed else (0, block.scales)
    picks = [[at + k - place if at % 4 == place else 4 * LANES for at in range(4 * LANES)] for k in range(4)]
    lane_scales = scales.stretched(LONG_BLOCK // 4).split(LANES)
    for index, codes in enumerate(_joined(block.runs).split(4 * LANES)):
        words = [codes.then(codes & 0)[kth].viewed(v.I32).floats() for kth in picks]
        yield _sum_of_products(words, x.read(16 * LANES * index, 4 * LANES, v.F32).split(LANES)), lane_scales[index]
    if block.minimums is not None:
        negated_sums = x.read(4 * LONG_BLOCK, 16, v.F32)
        yield from zip(block.minimums.stretched(16).split(LANES), negated_sums.split(LANES), strict=True)


@v.primitive(types.void, v.address, v.address)
def interleave(builder: ir.IRBuilder, source: ir.Value, target: ir.Value) -> None:
    """Write a long block's fp32 values in the order that its dot product reads, then their sums of 16, negated."""
    groups = Memory(builder, source).read(0, LONG_BLOCK, v.F32).split(4 * LANES)
    vectors = [[group[k::4] for k in range(4)] for group in groups]
    v.write(builder, target, _joined([vector for group in vectors for vector in group]).value)
    fours = _joined([a + b + (c + d) for a, b, c, d in vectors])
    sixteens = fours[0::4] + fours[1::4] + (fours[2::4] + fours[3::4])
    v.write(builder, builder.add(target, v.I64(4 * LONG_BLOCK)), (sixteens * -1.0).value)


def _sum_of_products(lefts: list[Lanes], rights: list[Lanes]) -> Lanes:
    result = lefts[0] * rights[0]
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        result = left.times_plus(right, result)
    return result


def _joined(parts: list[Lanes]) -> Lanes:
    half = len(parts) // 2
    return _joined(parts[:half]).then(_joined(parts[half:])) if half else parts[0]


def nibble_halves(packed: Lanes) -> Lanes:
    """16 bytes as 32 codes: the low nibbles, then the high ones."""
    return (packed.then(packed).viewed(v.I32) >> ([0] * 4 + [4] * 4)).viewed(v.I8) & 15
