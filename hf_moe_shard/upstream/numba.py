"""What the CPU kernels take from `numba.core`, which Numba does not promise to keep."""

from typing import Any

from numba.core import cgutils, event
from numba.core.registry import cpu_target

from . import Private

_MAGIC_TUPLE = Private("numba.core.codegen", "magic_tuple")
_ADD_LIBRARIES = Private("numba.core.base", "add_linking_libs")
_CALL = Private("numba.core.base", "call_internal_no_propagate")


def cpu_features() -> set[str]:
    """LLVM's names, such as `+avx2`, for the CPU that Numba compiles for."""
    _triple, _name, features = _MAGIC_TUPLE.of(cpu_target.target_context.codegen())()
    return set(features.split(","))


def call_compiled(context: Any, builder: Any, function: Any, kinds: tuple, values: list) -> None:
    """Emit a call of a jitted function that is compiled for `kinds`, from code that is not one of Numba's functions."""
    compiled = function.overloads[kinds]
    _ADD_LIBRARIES.of(context)([compiled.library])
    _CALL.of(context)(builder, compiled.fndesc, compiled.signature, values)


__all__ = ["call_compiled", "cgutils", "cpu_features", "event"]
