"""Packed experts and dense layers, with their autograd."""

from .embedding import Embedding
from .grouped_linear import Lora
from .linear import Linear
from .routed import Experts
from .storage import Stored
