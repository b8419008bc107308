import torch

from ....formats import NVFP4, Shape
from ....formats.nvfp4 import BLOCK_BYTES, LEVELS
from .. import vectors as v
from .block_kernels import Layout, block_decoder
from .blocks import RUN, Block, Lanes, Memory, nibble_halves
from .interface import Decoder

_HEADER = 4  # A row's global scale shifts all of its blocks.


def _block(block: Memory, global_scale: Lanes, zero: Lanes) -> Block:
    """The levels are doubled to make them integers, so the e4m3 scales are halved. Those under 8 are subnormal."""
    bits = block.read(_HEADER, 2).widened()
    halved = bits.below(8, bits.floats() * 2.0**-10, ((bits << 20) + (119 << 23)).viewed(v.F32))
    codes = nibble_halves(block.read(_HEADER + 2, 16)).looked_up([int(2 * level) for level in LEVELS])
    return Block([codes], 12, halved * global_scale)


def _global_scale(parameters: tuple, expert: int, row: int, block: int) -> tuple[float, int]:
    return v.float_at(expert + row * parameters[1]), 0


def decoder(format: NVFP4, shape: Shape, dtype: torch.dtype) -> Decoder:
    layout = Layout("nvfp4", _block, RUN, BLOCK_BYTES, _global_scale).widened(shape.inputs)
    return block_decoder(layout, shape.inputs, format.row_bytes(shape.inputs))
