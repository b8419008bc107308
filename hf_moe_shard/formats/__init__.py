"""Weight formats: their bytes, their packing and their reference decode."""

from typing import Any

from .base import Format, PackedFormat, Shape, Weight
from .floats import Float, float_weight
from .fp8 import FP8
from .gguf import GGUF
from .int4 import Int4, Int8
from .joined import Joined
from .nf4 import NF4
from .nvfp4 import NVFP4

FORMATS: dict[str, type[Format]] = {f.name: f for f in (Float, NF4, Int4, Int8, FP8, NVFP4, GGUF, Joined)}


def format_from_dict(fields: dict[str, Any]) -> Format:
    """The inverse of `Format.to_dict`."""
    parameters = {key: format_from_dict(value) if isinstance(value, dict) else value for key, value in fields.items()}
    name = parameters.pop("name")
    if name not in FORMATS:
        raise ValueError(f"Unknown weight format {name!r}; this release has {', '.join(FORMATS)}")
    return FORMATS[name](**parameters)
