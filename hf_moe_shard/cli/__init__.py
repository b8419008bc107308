"""The `hf-moe-shard` command. Nothing heavy is imported until a subcommand runs."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from ..garbage import collection_paused
from .arguments import parse


def main(argv: Sequence[str] | None = None) -> None:
    try:
        command, options, rest = parse(sys.argv[1:] if argv is None else list(argv))
        _imported(command).run(options, *rest)
    except (ValueError, OSError, ImportError, NotImplementedError, MemoryError, FloatingPointError) as error:
        sys.exit("\n".join([f"hf-moe-shard: {error}", *getattr(error, "__notes__", ())]))
    except KeyboardInterrupt:
        sys.exit(130)


def _imported(command: str) -> ModuleType:
    owns_process = "torch" not in sys.modules
    with collection_paused():
        module = import_module(f".{command}", __name__)
        if owns_process:
            # The libraries' objects are never garbage, so later collections need not walk them. Some libraries report
            # leaks unless they are collected at exit.
            gc.freeze()
            atexit.register(gc.unfreeze)
    return module
