"""ggml's tensor types, in blocks just as they lie in a GGUF file. The gguf package is the reference for each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import PackedFormat, Shape

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class GGUF(PackedFormat):
    name = "gguf"
    by_rows = True

    type: str
    """ggml's name, such as Q4_K."""

    @property
    def block(self) -> tuple[int, int]:
        """Values and bytes in a block."""
        import gguf

        return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]

    def expert_bytes(self, shape: Shape) -> int:
        values, size = self.block
        if shape.inputs % values:
            raise ValueError(f"{self.type}'s block of {values} does not divide its width {shape.inputs}")
        return shape.outputs * (shape.inputs // values) * size

    def decode(self, data: Tensor, shape: Shape) -> Tensor:
        import gguf

        rows = data.reshape(shape.experts * shape.outputs, -1).cpu().numpy()
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[self.type])
        return torch.from_numpy(values).view(shape).to(data.device)
