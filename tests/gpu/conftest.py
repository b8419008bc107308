"""Spare Triton's interpreter two chores that change no result. This holds for every test collected beside these."""

import dataclasses

from triton.runtime import interpreter

_call = interpreter.InterpretedFunction.__call__


def _call_without_patching(self, *args, **options):
    """Each call would patch all of `triton.language` again, which the launch has done."""
    if self.fn.__module__.startswith("hf_moe_shard."):
        return self.rewrite()(*args, **options)
    return _call(self, *args, **options)


interpreter.InterpretedFunction.__call__ = _call_without_patching
# It works out whether each integer sum overflows, and outside debug mode drops the answer.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
