"""Packed batches: several documents in one row, each of whose position ids start again."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.generation.continuous_batching import PagedAttentionCache

from ..upstream.transformers import ATTENTION_NAME
from .attention import reads_documents
from .recurrent import Recurrent, restarts

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_HYBRIDS = {"qwen3_5_moe_text", "qwen3_next", "lara_mini", "lfm2_moe"}
"""Families whose other layers are all `Recurrent`, and are handed the call's keyword arguments."""
_MROPE = {"qwen3_5_moe_text", "qwen3_vl_moe_text", "glm4v_moe_text", "ernie4_5_vl_moe_text", "qwen3_omni_moe_text"}
"""Families with M-RoPE whose position ids are the text's, then time, height and width."""
_MEDIA = ("pixel_values", "input_features", "mm_encoder_outputs")


class DocumentsMask(Tensor):
    """Stands in for a packed batch's mask, which would cost the square of the pack. Only our attention can read it."""

    document_lengths: list[list[int]]
    document_keys: Tensor
    document_bounds: Tensor
    """Where each document starts among all the rows' tokens, then their end. On the device, in int32."""

    @classmethod
    def of(cls, lengths: list[list[int]], device: torch.device) -> "DocumentsMask":
        total = sum(lengths[0])
        # NaN, so that a layer that used it as a mask could not go unnoticed.
        mask = torch.full((), torch.nan, device=device).expand(len(lengths), 1, total, total).as_subclass(cls)
        sizes = [torch.tensor(row, device="cpu") for row in lengths]
        first = torch.stack([(row.cumsum(0) - row).repeat_interleave(row) for row in sizes])
        ends = torch.arange(1, total + 1, device="cpu").expand_as(first)
        mask.document_lengths, mask.document_keys = lengths, torch.stack([first, ends], dim=-1).int()
        mask.document_bounds = F.pad(torch.cat(sizes).cumsum(0), (1, 0)).int().to(device, non_blocking=True)
        return mask

    def to(self, *args: Any, **kwargs: Any) -> "DocumentsMask":
        """A `device_map` moves each layer's inputs, and a copy would lose the documents."""
        return self


def starts_of(inputs: dict[str, Any]) -> Tensor | None:
    """`[batch, length]`, True where a visible token's position does not follow that of the visible token before it."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if positions is None or positions.dim() not in (2, 3):
        return None
    if mask is not None and getattr(mask, "shape", ())[1:] != positions.shape[-1:]:
        return None
    places = torch.arange(positions.shape[-1], device=positions.device)
    if positions.dim() == 3:
        # M-RoPE's positions go back within an image, but only a document's first token is at 0 on every axis.
        positions = places * positions.any(0)
    if mask is None:
        return F.pad(positions[:, 1:] <= positions[:, :-1], (1, 0))
    visible, positions = torch.broadcast_tensors(mask.to(positions.device) != 0, positions)
    before = torch.where(visible, places, -1).cummax(1).values[:, :-1]
    return F.pad(visible[:, 1:] & (before >= 0) & (positions[:, 1:] <= positions.gather(1, before.clamp(0))), (1, 0))


def packing_obstacle(model: Any) -> str | None:
    """What would carry one document into the next, if anything."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if kinds and config.model_type not in _HYBRIDS:
        return f"its {min(kinds)} layers"
    restarting = tuple(f"{name}." for name, x in model.named_modules() if isinstance(x, Recurrent) and restarts(x))
    for name, module in model.named_modules():
        mixes_tokens = isinstance(module, nn.Conv1d) and not name.startswith(restarting)
        if (mixes_tokens or "indexer" in name) and "audio" not in name:
            return name
    has_mrope = "mrope_section" in str(getattr(config, "rope_parameters", ""))
    return "its position ids" if has_mrope and config.model_type not in _MROPE else None


def attends_by_document(model: Any, longest: float) -> bool:
    """Otherwise one mask covers the pack, which costs its whole square."""
    config = model.config.get_text_config()
    window = min(getattr(config, name, None) or longest for name in ("sliding_window", "attention_chunk_size"))
    causal = getattr(config, "is_causal", True) and getattr(config, "use_bidirectional_attention", None) != "all"
    return causal and longest <= window and reads_documents(model)


def _without_padding_mask(backbone: Any, mask: Any) -> Any:
    """What can replace a mask that on a GPU would rule out flash attention. Only the padding's own outputs change."""
    if not isinstance(mask, Tensor) or mask.is_cpu or mask.dim() != 2 or torch.compiler.is_compiling():
        return mask
    visible, length = mask.cpu() != 0, mask.shape[1]
    starts = F.pad(visible, (1, 0)).diff() & visible
    if (starts.sum(1) != 1).any() or not attends_by_document(backbone, 1 if starts[:, 0].all() else length):
        return mask
    if starts[:, 0].all():
        return None  # no token sees the padding on its right
    # Padding on the left becomes a document of its own, unless recurrent layers or M-RoPE read the mask too.
    if backbone.config.get_text_config().model_type in _HYBRIDS | _MROPE or packing_obstacle(backbone):
        return mask
    firsts = starts.nonzero()[:, 1].tolist()
    return DocumentsMask.of([[first, length - first] if first else [length] for first in firsts], mask.device)


def isolate_documents(backbone: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    """A hook on the backbone. Stock isolates documents only when it is given neither a mask nor a cache."""
    if args:
        kwargs = dict(zip(inspect.signature(backbone.forward).parameters, args, strict=False)) | kwargs
    positions, cache = kwargs.get("position_ids"), kwargs.get("cache", kwargs.get("past_key_values"))
    media = any(name.startswith(_MEDIA) and value is not None for name, value in kwargs.items())
    # Continuous batching flattens its requests too, and brings its own mask.
    may_pack = positions is not None and positions.shape[-1] > 1 and not isinstance(cache, PagedAttentionCache)
    starts, mask = starts_of(kwargs) if may_pack else None, kwargs.get("attention_mask")
    if positions is None or starts is None or not starts.any():
        lighter = _without_padding_mask(backbone, mask) if cache is None and not media else mask
        return None if lighter is mask else ((), kwargs | {"attention_mask": lighter})
    config = backbone.config.get_text_config()
    if obstacle := packing_obstacle(backbone):
        raise ValueError(
            f"layer: {config.model_type} cannot keep packed documents apart, "
            f"because of {obstacle}: pad the batch instead"
        )
    if cache is not None:
        raise ValueError("layer: a packed batch cannot fill or continue a cache")
    if media or (positions.dim() == 3 and (positions != positions[0]).any()):
        raise ValueError("layer: a packed batch can hold only text: pad a batch with images, video or audio instead")
    positions = positions[0] if positions.dim() == 3 else positions
    if mask is not None:
        # Without the mask, each run of padding must be a document of its own.
        edges = (mask[:, 1:] != 0) & (mask[:, :-1] == 0)
        resumes = ~starts[:, 1:] & ((mask != 0).cumsum(1)[:, :-1] > 0)
        if (edges & (resumes | (positions[:, 1:] == positions[:, :-1] + 1))).any():
            raise ValueError("layer: a packed batch may have padding only between documents")
        starts = starts | F.pad(edges, (1, 0))
    tokens = kwargs["input_ids"] if kwargs.get("input_ids") is not None else kwargs["inputs_embeds"]
    if "flash" in ATTENTION_NAME.of(config) and len(tokens) > 1 and kwargs.get("cu_seq_lens_q") is None:
        raise ValueError("layer: flash attention keeps packed documents apart in a batch of one row only: use sdpa")
    starts = starts.expand(len(tokens), -1).clone()
    starts[:, 0] = True
    lengths = [
        torch.diff(row.nonzero()[:, 0], append=torch.tensor([len(row)], device="cpu")).tolist() for row in starts.cpu()
    ]
    ours = attends_by_document(backbone, max(map(max, lengths)))
    if config.model_type in _HYBRIDS:
        kwargs = kwargs | {"document_lengths": [length for row in lengths for length in row]}
    return (), kwargs | {
        # Of M-RoPE's four rows, stock finds the documents in the first.
        "position_ids": positions.expand(4, len(tokens), -1) if config.model_type in _MROPE else positions,
        "use_cache": False,
        "attention_mask": DocumentsMask.of(lengths, starts.device) if ours else None,
    }
