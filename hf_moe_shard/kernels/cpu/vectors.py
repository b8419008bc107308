"""The vector primitives that every CPU kernel is written in. Only this file knows instruction sets.

A vector is LANES fp32 values or LANES 32-bit words. Memory is reached by byte address.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from ...upstream.numba import cgutils
from .target import AVX2, AVX512, LANES, inline

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
VECTOR_BYTES = 4 * LANES


class Vector(types.Type):
    def __init__(self, name: str, llvm_type: ir.VectorType) -> None:
        super().__init__(name)
        self.llvm_type = llvm_type


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm_type)


floats, words = Vector("floats", FLOATS), Vector("words", WORDS)
address = types.int64


def primitive(result: Any, *parameters: Any) -> Callable[[Callable], Any]:
    """Make `emit(builder, *values)` callable from compiled code. Arguments are cast to `parameters`."""

    def define(emit: Callable) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        # Numba reads the number of arguments from the typing function's own signature.
        names = "".join(f", a{index}" for index in range(len(parameters)))
        return intrinsic(eval(f"lambda context{names}: typed", {"typed": (result(*parameters), generate)}))

    return define


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def read(builder: ir.IRBuilder, at: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.inttoptr(at, kind.as_pointer()), align=1, typ=kind)


def write(builder: ir.IRBuilder, at: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.inttoptr(at, value.type.as_pointer()), align=1)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picks)), list(picks)))


def spread(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


def fused_multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def multiply_pairs(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Each word holds two int16: multiply them pairwise and add the two products. Needs AVX2."""
    halves = ir.VectorType(I16, 2 * LANES)
    name = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd"
    return call(builder, name, WORDS, builder.bitcast(a, halves), builder.bitcast(b, halves))


def _lanes(kind: ir.Type) -> ir.VectorType:
    return ir.VectorType(kind, LANES)


def reader(result: Any, kind: ir.Type) -> Any:
    return primitive(result, address)(lambda b, at: read(b, at, kind))


def _widening_reader(result: Any, kind: ir.Type, wide: ir.Type, signed: bool = False) -> Any:
    return primitive(result, address)(lambda b, at: (b.sext if signed else b.zext)(read(b, at, kind), wide))


load, load_words = reader(floats, FLOATS), reader(words, WORDS)
load_halfwords = _widening_reader(words, _lanes(I16), WORDS)
load_bytes = _widening_reader(words, _lanes(I8), WORDS)
store = primitive(types.void, address, floats)(write)
store_words = primitive(types.void, address, words)(write)
store_halfwords = primitive(types.void, address, words)(lambda b, at, v: write(b, at, b.trunc(v, _lanes(I16))))
store_bytes = primitive(types.void, address, words)(lambda b, at, v: write(b, at, b.trunc(v, _lanes(I8))))

float_at, int64_at = reader(types.float32, F32), reader(types.int64, I64)
int32_at = _widening_reader(types.int64, I32, I64, signed=True)
halfword_at = _widening_reader(types.int64, I16, I64)
byte_at = _widening_reader(types.int64, I8, I64)
set_float = primitive(types.void, address, types.float32)(write)
set_int64 = primitive(types.void, address, types.int64)(write)
set_int32 = primitive(types.void, address, types.int32)(write)
set_byte = primitive(types.void, address, types.uint8)(write)

splat = primitive(floats, types.float32)(spread)
splat_word = primitive(words, types.int32)(spread)
as_floats = primitive(floats, words)(lambda b, v: b.bitcast(v, FLOATS))
as_words = primitive(words, floats)(lambda b, v: b.bitcast(v, WORDS))
to_floats = primitive(floats, words)(lambda b, v: b.sitofp(v, FLOATS))
fma = primitive(floats, floats, floats, floats)(fused_multiply_add)
absolute = primitive(floats, floats)(lambda b, v: call(b, f"llvm.fabs.v{LANES}f32", FLOATS, v))
square_root = primitive(floats, floats)(lambda b, v: call(b, f"llvm.sqrt.v{LANES}f32", FLOATS, v))
# Both give their second argument when either is NaN.
larger = primitive(floats, floats, floats)(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
smaller = primitive(floats, floats, floats)(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
where_above = primitive(words, floats, floats, words, words)(
    lambda b, x, bound, yes, no: b.select(b.fcmp_unordered(">", x, bound), yes, no)
)
"""`yes` where x is above the bound or is NaN, else `no`."""


def _overload_operator(function: Callable, vector: Vector, instruction: str) -> None:
    """Define `vector op vector` and `vector op scalar`."""
    apply = primitive(vector, vector, vector)(lambda b, x, y: getattr(b, instruction)(x, y))
    widen = splat if vector is floats else splat_word

    @overload(function, jit_options={"forceinline": True})
    def _(x, y):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambdas'.
        if x is vector:
            return (lambda x, y: apply(x, y)) if y is vector else (lambda x, y: apply(x, widen(y)))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _overload_operator(getattr(operator, _name), floats, _instruction)
for _name in ("add", "mul", "and_", "or_", "xor", "lshift", "rshift"):
    _overload_operator(getattr(operator, _name), words, {"lshift": "shl", "rshift": "lshr"}.get(_name, _name))


def _reducer(merge: Callable) -> Callable:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        while (half := value.type.count // 2) > 0:
            low, high = (shuffle(builder, value, value, range(start, start + half)) for start in (0, half))
            value = merge(builder, low, high)
        return builder.extract_element(value, I32(0))

    return emit


total = primitive(types.float32, floats)(_reducer(lambda b, x, y: b.fadd(x, y)))
largest = primitive(types.float32, floats)(_reducer(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y)))
first_lane = primitive(types.float32, floats)(lambda b, value: b.extract_element(value, I32(0)))


@primitive(types.int64, address)
def take_ticket(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    """The next number from a counter that threads share."""
    return builder.atomic_rmw("add", builder.inttoptr(counter, I64.as_pointer()), I64(1), "monotonic")


@primitive(types.void, address)
def prefetch(builder: ir.IRBuilder, at: ir.Value) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(at, I8.as_pointer()), I32(0), I32(3), I32(1))


@primitive(types.void, address, address, types.int64)
def copy_bytes(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
    cgutils.raw_memcpy(builder, *(builder.inttoptr(at, I8.as_pointer()) for at in (target, source)), count, 1)


@primitive(types.void, address, types.int64)
def zero_bytes(builder: ir.IRBuilder, target: ir.Value, count: ir.Value) -> None:
    cgutils.memset(builder, builder.inttoptr(target, I8.as_pointer()), count, 0)


@primitive(types.void, address, types.int64, address, types.int64)
def transpose_square(
    builder: ir.IRBuilder, source: ir.Value, source_stride: ir.Value, target: ir.Value, target_stride: ir.Value
) -> None:
    """Transpose LANES × LANES words."""

    def row_at(start: ir.Value, stride: ir.Value, row: int) -> ir.Value:
        return builder.add(start, builder.mul(stride, I64(row)))

    # Shuffles across 128-bit lanes are slow, so the loads do that part and 4 × 4 transposes do the rest.
    for column in range(0, LANES, 4):
        start = builder.add(source, I64(4 * column))
        rows = []
        for row in range(4):
            parts = [
                read(builder, row_at(start, source_stride, r), ir.VectorType(F32, 4)) for r in range(row, LANES, 4)
            ]
            while len(parts) > 1:
                both = range(2 * parts[0].type.count)
                parts = [shuffle(builder, parts[i], parts[i + 1], both) for i in range(0, len(parts), 2)]
            rows.append(parts[0])
        for patterns in (((0, 4, 1, 5), (2, 6, 3, 7)), ((0, 1, 4, 5), (2, 3, 6, 7))):
            picks = [[lane + p % 4 + p // 4 * LANES for lane in range(0, LANES, 4) for p in ps] for ps in patterns]
            mixed = [shuffle(builder, rows[i], rows[i + 1], pick) for i in (0, 2) for pick in picks]
            rows = [mixed[0], mixed[2], mixed[1], mixed[3]]
        for row, value in enumerate(mixed):
            write(builder, row_at(target, target_stride, column + row), value)


@primitive(words, floats)
def rounded(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The nearest integers, for magnitudes under 2^22. Anything else gives some integer, and never traps."""
    shifted = builder.bitcast(builder.fadd(value, FLOATS(1.5 * 2**23)), WORDS)
    return builder.sub(shifted, WORDS(0x4B400000))


if AVX2:
    load_float16 = primitive(floats, address)(lambda b, at: b.fpext(read(b, at, _lanes(ir.HalfType())), FLOATS))
    store_float16 = primitive(types.void, address, floats)(
        lambda b, at, value: write(b, at, b.fptrunc(value, _lanes(ir.HalfType())))
    )
else:
    # Without F16C, LLVM calls conversion routines that a JIT cannot count on finding.

    @inline
    def load_float16(at: int) -> Any:
        bits = load_halfwords(at)
        magnitude = as_floats((bits & 0x7FFF) << 13) * 2.0**112
        finite = as_words(magnitude)
        return as_floats(where_above(magnitude, splat(65504), finite | 0x7F800000, finite) | (bits & 0x8000) << 16)

    @inline
    def store_float16(at: int, value: Any) -> None:
        magnitude = smaller(splat(65536), absolute(value))
        # Adding and removing 2^13 times the value's power of two rounds it to fp16's eleven bits.
        rounder = larger(as_floats(as_words(magnitude) & 0x7F800000), splat(2.0**-14)) * 8192
        bits = as_words((magnitude + rounder - rounder) * 2.0**-112) >> 13
        bits = where_above(magnitude, splat(65536), splat_word(0x7E00), bits)
        store_halfwords(at, bits | as_words(value) >> 16 & 0x8000)


@inline
def load_bfloat16(at: int) -> Any:
    return as_floats(load_halfwords(at) << 16)


@inline
def store_bfloat16(at: int, value: Any) -> None:
    bits = as_words(value)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    store_halfwords(at, where_above(value, value, splat_word(0x7FC0), nearest_even))


@inline
def exp(x: Any) -> Any:
    """e^x to two units in the last place, with x held to [-87, 88]."""
    x = smaller(splat(88), larger(splat(-87), x))
    twos = rounded(x * 1.4426950408889634)
    # ln 2 in two parts keeps the remainder exact.
    rest = fma(to_floats(twos), splat(2.1219444e-4), fma(to_floats(twos), splat(-0.693359375), x))
    series = fma(fma(fma(splat(1 / 5040), rest, splat(1 / 720)), rest, splat(1 / 120)), rest, splat(1 / 24))
    series = fma(fma(fma(fma(series, rest, splat(1 / 6)), rest, splat(0.5)), rest, splat(1)), rest, splat(1))
    return series * as_floats((twos + 127) << 23)
