"""A block's dot product with a row of activations, in two arithmetics.

fp32 is exact. For int16, each run of the row is rounded to multiples of a unit of its own, and the variance that this
gives the result is summed beside it. So each result shows whether it can be trusted, whatever the outliers.

A row is first laid out as `floats`, or as `integers` and their `units`, with the negated `totals` that minimums need.
"""

import operator
from collections.abc import Iterable, Iterator

from .. import vectors as v
from ..target import LANES
from .blocks import RUN, Block, Lanes, Memory, joined

_LONG = 8
"""A block of this many runs has a vector of scales."""
_PEAK = 32600
"""A run's largest integer, with room for what `_gain` adds."""
_LEAST_PEAK = 1e-9
"""Keeps units from squares that are subnormal, and so slow."""


def lay_out_floats(block: Block, source: Memory, floats: Memory, totals: Memory) -> None:
    """Write the activations at `source` as `add_floats` reads them."""
    x = _with_totals(block, source, totals)
    groups = x.split(4 * LANES)
    floats.write(joined([group[k::4] for group in groups for k in range(4)]) if len(block.runs) == _LONG else x)


def lay_out_integers(block: Block, source: Memory, integers: Memory, units: Memory, totals: Memory) -> None:
    """The same for `add_integers`. A NaN or an infinity passes to its run's unit, and so to the variance."""
    x = _with_totals(block, source, totals)
    peaks = (x.viewed(v.I32) & 0x7FFFFFFF).merged(lambda a, b: a.below(b, b, a), len(block.runs))
    unit = (peaks.viewed(v.F32) + _LEAST_PEAK) * (1 / _PEAK)
    evens, odds = (x[side::2] / unit for side in (0, 1))
    if _gain(block) > 1:
        evens -= odds * (1 / 256)
    pairs = zip(evens.rounded().split(RUN // 2), odds.rounded().split(RUN // 2), strict=True)
    integers.write(joined([half for pair in pairs for half in pair]))
    units.write(unit * (1 / _gain(block)))


def _with_totals(block: Block, source: Memory, totals: Memory) -> Lanes:
    x = source.read(0, block.size, v.F32)
    if block.minimums is not None:
        totals.write(x.merged(operator.add, max(LANES, len(block.minimums))) * -1.0)
    return x


def add_integers(block: Block, integers: Memory, units: Memory, totals: Memory, sums: Lanes) -> Lanes:
    """Needs eight lanes."""
    terms, xs = [], integers.read(0, block.size, v.I16).split(RUN // 2)
    steps = _steps(block, units).parts(len(block.runs))
    for index, (codes, step) in enumerate(zip(block.runs, steps, strict=True)):
        pairs = zip(_even_and_odd(codes, block), xs[2 * index :], strict=False)
        even, odd = (Lanes(sums.builder, v.multiply_pairs(sums.builder, a.value, b.value)) for a, b in pairs)
        terms.append(((even + odd).floats(), step))
    return _add([*terms, *_minimum_terms(block, totals)], sums)


def add_variances(block: Block, units: Memory, variances: Lanes) -> Lanes:
    steps = _steps(block, units)
    return _add(((part, part) for part in steps.stretched(max(LANES, len(steps))).split(LANES)), variances)


def squared_error(block: Block, variances: Lanes) -> Lanes:
    """From what `add_variances` summed, the parts of the result's variance if every code were the largest."""
    return variances * ((block.largest * _gain(block)) ** 2 / 12 * block.size / max(LANES, len(block.scales)))


def _steps(block: Block, units: Memory) -> Lanes:
    """What an integer product of 1 is worth."""
    return block.scales * units.read(0, len(block.runs), v.F32)


def _gain(block: Block) -> int:
    """Two small unsigned codes serve unmasked as 256 times the odd one. The even one's factor takes back the rest."""
    return 256 if not block.signed and block.largest < 64 else 1


def _even_and_odd(codes: Lanes, block: Block) -> list[Lanes]:
    if codes.kind != v.I8:
        return [codes[0::2], codes[1::2]]
    pairs = codes.viewed(v.I16)
    if _gain(block) > 1:
        return [pairs << 8, pairs]
    return [(pairs << 8).signed_shift(8), pairs.signed_shift(8)] if block.signed else [pairs & 255, pairs >> 8]


def add_floats(block: Block, floats: Memory, totals: Memory, sums: Lanes) -> Lanes:
    if len(block.runs) == _LONG:
        return _add(_long_terms(block, floats, totals), sums)
    for index, codes in enumerate(block.runs):
        xs = floats.read(4 * RUN * index, RUN, v.F32).split(LANES)
        if block.signed and len(block.scales) == len(block.runs):
            sums = _sum_of_products(codes.floats(signed=True).split(LANES), xs).times_plus(block.scales[[index]], sums)
        else:
            sums = _add(zip(block.values(index).split(LANES), xs, strict=True), sums)
    return sums


def _long_terms(block: Block, floats: Memory, totals: Memory) -> Iterator[tuple[Lanes, Lanes]]:
    """Each lane takes four neighbouring codes, which share a scale and need no shuffle across lanes."""
    # A signed code goes into its word's top byte, which spares extending its sign.
    place, scales = (3, block.scales * 2.0**-24) if block.signed else (0, block.scales)
    picks = [[at + k - place if at % 4 == place else 4 * LANES for at in range(4 * LANES)] for k in range(4)]
    lane_scales = scales.stretched(block.size // 4).split(LANES)
    for index, codes in enumerate(joined(block.runs).split(4 * LANES)):
        words = [codes.then(codes & 0)[kth].viewed(v.I32).floats() for kth in picks]
        xs = floats.read(16 * LANES * index, 4 * LANES, v.F32).split(LANES)
        yield _sum_of_products(words, xs), lane_scales[index]
    yield from _minimum_terms(block, totals)


def _minimum_terms(block: Block, totals: Memory) -> Iterator[tuple[Lanes, Lanes]]:
    if block.minimums is not None:
        count = max(LANES, len(block.minimums))
        negated_sums = totals.read(0, count, v.F32)
        yield from zip(block.minimums.stretched(count).split(LANES), negated_sums.split(LANES), strict=True)


def _sum_of_products(lefts: list[Lanes], rights: list[Lanes]) -> Lanes:
    return _add(zip(lefts[1:], rights[1:], strict=True), lefts[0] * rights[0])


def _add(terms: Iterable[tuple[Lanes, Lanes]], sums: Lanes) -> Lanes:
    for left, right in terms:
        sums = left.times_plus(right, sums)
    return sums
