"""A pytest plugin that runs the kernels' AVX-512 form on AVX2, with its two intrinsics spelled out.

LLVM splits every other wide operation itself. Give it a NUMBA_CACHE_DIR of its own.
"""

from unittest.mock import patch

from numba.core.registry import cpu_target

codegen = cpu_target.target_context.codegen()
triple, name, features = codegen.magic_tuple()
with patch.object(codegen, "magic_tuple", lambda: (triple, name, f"{features},+avx512f,+avx512bw")):
    from hf_moe_shard.kernels.cpu import vectors as v
assert v.LANES == 16
call_intrinsic = v.call


def multiply_and_add_pairs(builder, a, b):
    a, b = ([builder.sext(v.shuffle(builder, x, x, range(odd, 32, 2)), v.WORDS) for odd in (0, 1)] for x in (a, b))
    return builder.add(builder.mul(a[0], b[0]), builder.mul(a[1], b[1]))


def permute(builder, entries, codes):
    result, codes = entries, builder.and_(codes, v.WORDS(15))
    for lane in map(v.I32, range(16)):
        entry = builder.extract_element(entries, builder.extract_element(codes, lane))
        result = builder.insert_element(result, entry, lane)
    return result


def call(builder, name, result, *values):
    spelled = {"llvm.x86.avx512.pmaddw.d.512": multiply_and_add_pairs, "llvm.x86.avx512.permvar.sf.512": permute}
    return spelled[name](builder, *values) if name in spelled else call_intrinsic(builder, name, result, *values)


v.call = call
