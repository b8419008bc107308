"""A sharded model's vision and audio towers, on ranks whose batch gives them nothing to encode.

A tower's weights are gathered as it runs, so all ranks must run it or none. A rank with no image of its own encodes
another rank's, and adds nothing of the result to its embeddings.
"""

import inspect
from functools import partial
from typing import Any

import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor

from ..parallel.collecting import control_group

MEDIA = {"pixel_values": "image", "pixel_values_videos": "video", "input_features": "audio"}
"""The input that holds each kind."""


def has_towers(model: Any) -> bool:
    return any(hasattr(model.base_model, f"get_{kind}_features") for kind in MEDIA.values())


def media_by_rank(inputs: dict[str, Any]) -> list[set[str]]:
    """Which of `MEDIA` each rank was given. Collective."""
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, {n for n in MEDIA if inputs.get(n) is not None}, control_group(dist.group.WORLD))
    return found


def borrow_media(backbone: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The backbone's inputs, with a job for `encode_borrowed` if other ranks have media and this one has none."""
    found = media_by_rank(inputs)
    if all(kinds == found[0] for kinds in found):
        return inputs
    if len(names := set().union(*found)) > 1:
        raise ValueError(f"layer: in one step, ranks may differ in one kind of media only, and they have {found}")
    lender, encode = found.index(names), getattr(backbone, f"get_{MEDIA[names.pop()]}_features")
    own = {name: inputs[name] for name in inspect.signature(encode).parameters if inputs.get(name) is not None}
    lent: list[Any] = [send_to_device(own, "cpu") if dist.get_rank() == lender else None]
    dist.broadcast_object_list(lent, lender, control_group(dist.group.WORLD))
    return inputs if found[dist.get_rank()] else inputs | {"borrowed": partial(_encode, encode, lent[0])}


def _encode(encode: Any, media: dict[str, Any], embeddings: Tensor) -> Tensor:
    output = encode(**send_to_device(media, embeddings.device), return_dict=True)
    groups = (output.get(name) for name in ("pooler_output", "deepstack_features"))
    # Backward must pass through the tower on this rank too.
    return embeddings + sum(_sum(group) for group in groups if group is not None) * 0


def _sum(features: Any) -> Any:
    return features.mean() if isinstance(features, Tensor) else sum(map(_sum, features))


def encode_borrowed(text_model: Any, args: tuple, inputs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A hook on the text model, which is the point at which the other ranks have just run the tower."""
    if encode := inputs.pop("borrowed", None):
        inputs["inputs_embeds"] = encode(inputs["inputs_embeds"])
    return args, inputs
