"""Tile sizes, fixed by class of product: nothing is tuned at run time, and none depends on the number of rows."""

from functools import cache
from typing import NamedTuple

import torch

from .launch import power_of_two

SKINNY_WIDTH = 64
"""A side this narrow is a LoRA rank. Such a product is bound by reading its other side."""


class Tile(NamedTuple):
    """A program sums `rows x columns` results, `depth` terms at a time."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


# All but "hopper" fit the 99 KB of shared memory that sm_86 and sm_89 have.
TILES = {
    "few": Tile(1, 8, 512, 4, 1),
    "few_transposed": Tile(1, 64, 64, 4, 1),
    "packed": Tile(128, 64, 64, 4, 3),  # small enough for two a core: one decodes while the other multiplies
    "float": Tile(128, 128, 32, 8, 4),
    "hopper": Tile(128, 256, 64, 8, 3),
    "skinny": Tile(64, SKINNY_WIDTH, 64, 4, 4),
    "fp32": Tile(64, 64, 32, 4, 2),
    "skinny_outer": Tile(128, 128, 64, 4, 3),
}


def matmul_tile(device: torch.device, columns: int, few: bool, transpose: bool, packed: bool, fp32: bool) -> Tile:
    if few:
        return TILES["few_transposed" if transpose else "few"]
    if columns <= SKINNY_WIDTH:
        return TILES["skinny"]._replace(columns=_fitted(columns, SKINNY_WIDTH))
    return TILES["fp32" if fp32 else "packed" if packed else "hopper" if is_hopper(device) else "float"]


def outer_tile(outputs: int, inputs: int, fp32: tuple[bool, bool]) -> Tile:
    rank, rank_is_fp32, other_is_fp32 = (outputs, *fp32) if outputs <= inputs else (inputs, *fp32[::-1])
    if rank <= SKINNY_WIDTH and not other_is_fp32:
        tile = TILES["skinny_outer"]
    else:
        tile = TILES["fp32" if rank_is_fp32 or other_is_fp32 else "float"]
    return tile._replace(rows=_fitted(outputs, tile.rows), columns=_fitted(inputs, tile.columns))


@cache
def row_tile(width: int, widest: int = 1024) -> tuple[int, int]:
    """The rows and columns that a program of a row-wise op holds."""
    columns = min(power_of_two(width), widest)
    return max(1, 1024 // columns), columns


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def _fitted(size: int, most: int) -> int:
    return min(max(16, power_of_two(size)), most)
