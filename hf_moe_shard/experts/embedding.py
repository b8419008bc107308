"""An embedding whose rows stay packed, as a GGUF file's do. A tied head shares its bytes."""

from torch import Tensor, nn

from ..formats import Float, Shape, Weight
from ..kernels import backend_for
from .derived import adopt
from .storage import Stored


class Embedding(Stored):
    weight: nn.Parameter
    dtype_marker: Tensor
    embed_scale: Tensor
    """Gemma 4 has one."""
    rank = 2

    @staticmethod
    def fits(module: nn.Module) -> bool:
        """Other subclasses have a forward of their own, which may read the weight in any way."""
        return type(module) is nn.Embedding or type(module).__name__ == "Gemma4TextScaledWordEmbedding"

    @classmethod
    def adopt(cls, module: nn.Embedding) -> "Embedding":
        embedding = adopt(module, cls)
        embedding.layouts = {"weight": (Float(), Shape(1, *module.weight.shape))}
        # An empty buffer follows the model's casts, and so tells which dtype to decode to.
        embedding.register_buffer("dtype_marker", module.weight.new_empty(0), persistent=False)
        return embedding

    def forward(self, ids: Tensor) -> Tensor:
        if not self.is_packed("weight"):
            return super().forward(ids)
        format, shape = self.layouts["weight"]
        rows = self.weight.view(shape.outputs, -1).index_select(0, ids.flatten())
        if not len(rows):
            return self.dtype_marker.new_empty(*ids.shape, shape.inputs)
        picked = Weight(format, rows.flatten(), shape._replace(outputs=len(rows)))
        values = backend_for(rows.device).decode(picked, self.dtype_marker.dtype).view(*ids.shape, shape.inputs)
        return values * self.embed_scale.to(values.dtype) if hasattr(self, "embed_scale") else values
