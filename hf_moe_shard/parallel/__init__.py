"""Expert ownership, the token exchange, and the engines that shard everything again."""

from .collecting import Collection, together
from .ranks import is_first_rank, launched_ranks
from .sharding import Sharding
from .tensors import Whole, local_shape, resident
