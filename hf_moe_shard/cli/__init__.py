"""The `hf-moe-shard` command. Nothing heavy is imported until a subcommand runs."""

import sys
from collections.abc import Sequence
from importlib import import_module

from .arguments import parse


def main(argv: Sequence[str] | None = None) -> None:
    try:
        command, options, rest = parse(sys.argv[1:] if argv is None else list(argv))
        import_module(f".{command}", __name__).run(options, *rest)
    except (ValueError, OSError, ImportError, NotImplementedError, MemoryError) as error:
        sys.exit(f"hf-moe-shard: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
