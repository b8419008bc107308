"""Weight formats: their bytes, their packing and their reference decode."""

from typing import Any

from .base import Format, PackedFormat, Shape, Weight
from .floats import Float, float_weight
from .nf4 import NF4

FORMATS: dict[str, type[Format]] = {format.name: format for format in (Float, NF4)}


def format_from_dict(fields: dict[str, Any]) -> Format:
    """The inverse of `Format.to_dict`."""
    parameters = dict(fields)
    name = parameters.pop("name")
    if name not in FORMATS:
        raise ValueError(f"Unknown weight format {name!r}; this release has {', '.join(FORMATS)}")
    return FORMATS[name](**parameters)


__all__ = ["FORMATS", "NF4", "Float", "Format", "PackedFormat", "Shape", "Weight", "float_weight", "format_from_dict"]
