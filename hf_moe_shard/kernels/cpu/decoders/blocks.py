"""Block formats, described once for both of their uses: decoding a tile, and the dot product for a single row.

A description says how one block's bytes give 32-byte runs of codes and their scales. It runs at compile time, on
`Lanes`, and so reads like NumPy while it emits vector instructions.
"""

from collections.abc import Callable, Sequence
from functools import partialmethod
from typing import Any, NamedTuple

from llvmlite import ir

from .. import vectors as v
from ..target import AVX2

RUN = 32


class Lanes:
    """An LLVM vector of any length. Integers are unsigned unless a method says otherwise."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value, self.kind = builder, value, value.type.element

    def __len__(self) -> int:
        return self.value.type.count

    def _emit(self, instruction: str, *operands: Any) -> "Lanes":
        return Lanes(self.builder, getattr(self.builder, instruction)(self.value, *operands))

    def _binary(self, instruction: str, other: Any) -> "Lanes":
        instruction = f"f{instruction}" if self.kind == v.F32 else instruction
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

    def parts(self, count: int) -> list["Lanes"]:
        return self.split(len(self) // count)

    def stretched(self, count: int) -> "Lanes":
        return self if count == len(self) else self[[lane * len(self) // count for lane in range(count)]]

    def merged(self, merge: Callable, count: int) -> "Lanes":
        """Merge each of `count` groups of neighbours into one lane."""
        if not (half := len(self) // count // 2):
            return self
        low, high = (self[[lane for lane in range(len(self)) if lane // half % 2 == side]] for side in (0, 1))
        return merge(low, high).merged(merge, count)

    __and__, __or__ = partialmethod(_binary, "and_"), partialmethod(_binary, "or_")
    __lshift__, __rshift__ = partialmethod(_binary, "shl"), partialmethod(_binary, "lshr")
    __add__, __sub__ = partialmethod(_binary, "add"), partialmethod(_binary, "sub")
    __mul__, __truediv__ = partialmethod(_binary, "mul"), partialmethod(_binary, "div")
    signed_shift = partialmethod(_binary, "ashr")

    def rounded(self) -> "Lanes":
        """The nearest int16: adding this number leaves it in the lowest bits."""
        return (self + 1.5 * 2**23).viewed(v.I32)._emit("trunc", ir.VectorType(v.I16, len(self)))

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

    def below(self, bound: Any, yes: "Lanes", no: "Lanes") -> "Lanes":
        test = self.builder.icmp_unsigned("<", self.value, (self & 0 | bound).value)
        return Lanes(self.builder, self.builder.select(test, yes.value, no.value))

    def looked_up(self, table: Sequence[float], kind: ir.Type = v.I8) -> "Lanes":
        """A run of codes below 16, through a table of 16 values."""
        entries = ir.VectorType(kind, 16)([kind(entry) for entry in table])
        if AVX2 and kind == v.I8:
            twice = Lanes(self.builder, entries)[[*range(16)] * 2].value
            return Lanes(self.builder, v.call(self.builder, "llvm.x86.avx2.pshuf.b", twice.type, twice, self.value))
        result = ir.VectorType(kind, RUN)(None)
        for lane in map(v.I32, range(RUN)):
            entry = self.builder.extract_element(entries, self.builder.extract_element(self.value, lane))
            result = self.builder.insert_element(result, entry, lane)
        return Lanes(self.builder, result)


class Memory(NamedTuple):
    builder: ir.IRBuilder
    address: ir.Value

    def after(self, offset: int) -> "Memory":
        return Memory(self.builder, self.builder.add(self.address, v.I64(offset)))

    def read(self, offset: int, count: int, kind: ir.Type = v.I8) -> Lanes:
        return Lanes(self.builder, v.read(self.builder, self.after(offset).address, ir.VectorType(kind, count)))

    def write(self, lanes: Lanes) -> None:
        v.write(*self, lanes.value)

    def halves(self, offset: int, count: int = 1) -> Lanes:
        """fp16 values, as fp32."""
        bits = self.read(offset, count, v.I16)
        if not AVX2:
            return ((bits.widened() & 0x7FFF) << 13 | (bits.widened() & 0x8000) << 16).viewed(v.F32) * 2.0**112
        if count == 1:
            # LLVM would load it into a register that is still in use, which chains each block to the one before.
            padded = bits.then(bits & 0)[[0] + [1] * 7].value
            bits.value = self.builder.asm(ir.FunctionType(padded.type, [padded.type]), "", "=x,0", [padded], False)
        halves = bits._emit("bitcast", ir.VectorType(ir.HalfType(), len(bits)))[:4]
        return halves._emit("fpext", ir.VectorType(v.F32, len(halves)))[:count]


class Block(NamedTuple):
    """`value = (code - zero) · scale - minimum`, with one scale, or one for each run or each half of a run."""

    runs: list[Lanes]
    largest: int
    """No code's magnitude is above this."""
    scales: Lanes
    minimums: Lanes | None = None
    zero: Lanes | int | None = None
    """A block has minimums, or a zero, or signed codes."""

    @property
    def signed(self) -> bool:
        return self.minimums is None

    @property
    def size(self) -> int:
        return RUN * len(self.runs)

    def without_zero(self, exact: bool) -> "Block":
        """In the codes, the zero makes a weight of 0 exactly 0. As minimums, it spares each code a subtraction."""
        if self.zero is None:
            return self
        zero = self.zero if isinstance(self.zero, Lanes) else self.runs[0][:1] & 0 | self.zero
        if not exact:
            return Block(self.runs, self.largest, self.scales, self.scales * zero.floats())
        kind = v.I8 if self.largest < 128 else v.I32
        return Block([codes.widened(kind) - zero.widened(kind) for codes in self.runs], self.largest, self.scales)

    def values(self, run: int) -> Lanes:
        values = self.runs[run].floats(self.signed) * self.scales.parts(len(self.runs))[run]
        return values if self.minimums is None else values - self.minimums.parts(len(self.runs))[run]


Description = Callable[[Memory, Lanes, Lanes], Block]
"""Takes the block, and a scale and a zero point for formats that keep those elsewhere."""


def joined(parts: Sequence[Lanes]) -> Lanes:
    half = len(parts) // 2
    return joined(parts[:half]).then(joined(parts[half:])) if half else parts[0]


def nibble_halves(packed: Lanes) -> Lanes:
    """16 bytes as 32 codes: the low nibbles, then the high ones."""
    return (packed.then(packed).viewed(v.I32) >> ([0] * 4 + [4] * 4)).viewed(v.I8) & 15
