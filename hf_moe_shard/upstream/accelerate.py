"""Private names of Accelerate."""

from . import Private

PREPARED_MODELS = Private("accelerate.accelerator", "_models")
