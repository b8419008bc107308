"""What a run will need, from the model's config alone."""

import copy
import math
import os
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from ..formats import NF4, PackedFormat, Shape
from ..models.checkpoints import expected_formats
from ..models.checks import check_config
from ..models.config import locate_gguf
from ..models.loss import CHUNK_LOGITS
from ..models.structure import (
    attention_linears,
    body_linears,
    experts_of,
    experts_per_token,
    layers_of,
)

RUNTIME_BYTES = {"cpu": 0.6e9, "cuda": 1.0e9}
"""The libraries and compiled kernels, or the CUDA context and workspaces."""
SLACK = 1.15
"""What an allocator holds beyond the activations that are live."""


@dataclass(frozen=True)
class Setting:
    tokens: int = 2048
    """In one rank's batch."""
    ranks: int = 1
    expert_parallel_size: int = 1
    sharded: bool = False
    expert_format: str = "auto"
    dense_format: str = "auto"
    nf4_double_quant: bool | None = None
    nf4_block_size: int | None = None
    rank: int = 16
    expert_rank: int = 16
    full_finetune: bool = False
    checkpointing: bool = True
    device: str = "cuda"


class Estimate(NamedTuple):
    memory: dict[str, float]
    """Bytes on each rank."""
    traffic: dict[str, float]
    """Bytes that each rank sends for one batch."""

    @property
    def peak(self) -> float:
        return sum(self.memory.values())


class Planner:
    def __init__(self, config: Any, dtype: torch.dtype | None = None) -> None:
        with torch.device("meta"):
            self.model = model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        check_config(model, config.stored_quantization)
        self.text, self.chosen = config.get_text_config(), experts_per_token(config)
        unstated = torch.bfloat16 if config.gguf_file else torch.float32
        self.item = (dtype or config.dtype or self.text.dtype or unstated).itemsize
        self.experts, self.layers = list(experts_of(model).values()), len(layers_of(model))
        self.shapes = [shape for module in self.experts for _, shape in module.layouts.values()]
        self.attention = [model.get_submodule(name).weight.shape for name in attention_linears(model)]
        dense = [Shape(1, *model.get_submodule(name).weight.shape) for name in body_linears(model)]
        self.matrices = {"experts": self.shapes, "dense": dense}
        self.values = {part: sum(map(math.prod, shapes)) for part, shapes in self.matrices.items()}
        self.values["rest"] = model.num_parameters() - sum(self.values.values())
        self.stored: dict[str, float] = {part: count * self.item for part, count in self.values.items()}
        """Each part's bytes, as the checkpoint has it."""
        formats = expected_formats(config.stored_quantization)
        self.is_packed = "experts" in formats or bool(config.gguf_file)
        self.stored |= {part: min(self.stored[part], self._packed_size(part, f)) for part, f in formats.items()}
        if config.gguf_file:
            paths = locate_gguf(config.name_or_path, config.gguf_file, {"revision": config.base_revision})
            rate = sum(map(os.path.getsize, paths)) / sum(self.values.values())
            self.stored = {part: count * rate for part, count in self.values.items()}

    def _packed_size(self, part: str, format: PackedFormat) -> float:
        """Infinite if the format cannot hold the part's widths, so that it is never recommended."""
        try:
            return sum(shape.experts * format.expert_bytes(shape) for shape in self.matrices[part])
        except ValueError:
            return math.inf

    def estimate(self, s: Setting) -> Estimate:
        size, nf4 = dict(self.stored), NF4(s.nf4_block_size or NF4.block_size, bool(s.nf4_double_quant))
        for part, choice in (("experts", s.expert_format), ("dense", s.dense_format)):
            if choice != "auto":
                size[part] = self._packed_size(part, nf4) if choice == "nf4" else self.values[part] * self.item
        shards, replicas = s.ranks if s.sharded else 1, s.ranks // s.expert_parallel_size
        own_experts, others = size["experts"] / s.expert_parallel_size, size["dense"] + size["rest"]
        trained_experts = s.expert_rank * sum(e * (n + k) for e, n, k in self.shapes)
        trained_others = s.rank * sum(map(sum, self.attention))
        if s.full_finetune:
            trained_experts, trained_others = self.values["experts"], self.values["dense"] + self.values["rest"]
        trained = (trained_experts + trained_others) / shards
        # A gradient and Adam's two moments. ZeRO-3 and 16-bit weights add a master copy and a second gradient.
        state = 20 if s.sharded else 18 if s.full_finetune and self.item == 2 else 12
        gathered = (
            2 * (own_experts + size["dense"]) / self.layers + size["rest"] + 12 * trained * replicas / self.layers
        )
        memory = {
            "weights": sum(size.values()) / shards + (gathered if s.sharded else 0),
            "adapters": 0 if s.full_finetune else 4 * trained,
            "optimizer": state * trained,
            "activations": SLACK * self._activations(s),
            "runtime": RUNTIME_BYTES[s.device],
        }
        passes = 3 if s.checkpointing else 2
        elsewhere, among_replicas = 1 - 1 / s.ranks, 1 - 1 / replicas
        reduced = 4 * (trained_others * elsewhere + trained_experts / s.expert_parallel_size * among_replicas)
        exchanged = s.tokens * len(self.experts) * self._ranks_per_token(s) * self.shapes[0].inputs * self.item
        traffic = {
            "token exchange": 2 * passes * exchanged,
            "weight gathers": 2 * (others * elsewhere + own_experts * among_replicas) if s.sharded else 0,
            "gradients": reduced if s.sharded else 2 * reduced,
        }
        return Estimate(memory, traffic)

    def _ranks_per_token(self, s: Setting) -> float:
        """How many other ranks a token is dispatched to, if experts are chosen evenly."""
        count, chosen = self.shapes[0].experts, self.chosen
        missed = math.comb(count - count // s.expert_parallel_size, chosen) / math.comb(count, chosen)
        return (s.expert_parallel_size - 1) * (1 - missed)

    def _activations(self, s: Setting) -> float:
        (first, down), chosen, hidden = self.shapes[:2], self.chosen, self.text.hidden_size
        attention = sum(outputs for outputs, _ in self.attention) / self.layers - hidden
        queries = self.attention[0][0] if self.attention else 0
        normed = attention if any("q_norm" in name for name, _ in self.model.named_modules()) else 0
        shared = (self.values["dense"] - sum(map(math.prod, self.attention))) / self.layers / hidden
        # Kept for backward: each norm's input and output, attention's inputs and output, and the experts'.
        kept = self.item * (4 * hidden + attention + normed + queries + shared + chosen * (first.outputs + down.inputs))
        kept += 4 * (4 * s.rank + 2 * chosen * s.expert_rank + 8 * chosen + 2 * first.experts)
        kept += self.item * hidden * self._ranks_per_token(s)
        passing = self.item * chosen * (2 * hidden + first.outputs)
        held = self.item * hidden * self.layers + kept if s.checkpointing else kept * self.layers
        logits = min(CHUNK_LOGITS[s.device], s.tokens * self.text.vocab_size) * 2 * self.item
        parts = max(1, s.tokens // self.experts[0].part_tokens(chosen)) if s.device == "cpu" else 1
        return s.tokens * (held + passing / parts) + logits

    def recommend(self, wanted: Setting, limit: float) -> Setting | None:
        """The most exact format that fits, at the fullest rank, in the layout that sends least."""
        formats: list[dict[str, Any]] = [{}]
        if not (self.is_packed or wanted.full_finetune):
            # Only what the user left open is changed.
            for name in ("expert_format", "dense_format"):
                formats += [formats[-1] | {name: "nf4"}] if getattr(wanted, name) == "auto" else []
            tightest = replace(wanted, **formats[-1])
            if wanted.nf4_double_quant is None and "nf4" in (tightest.expert_format, tightest.dense_format):
                formats.append(formats[-1] | {"nf4_double_quant": True})
        sizes = [n for n in range(2, min(wanted.ranks, self.shapes[0].experts) + 1) if wanted.ranks % n == 0]
        layouts = [
            replace(wanted, sharded=False),
            *(replace(wanted, sharded=True, expert_parallel_size=n) for n in sizes),
        ]
        lower = [formats[-1] | {"expert_rank": rank} for rank in (8, 4, 2) if rank < wanted.expert_rank]
        for change in formats + lower:
            fitting = [s for layout in layouts if self.estimate(s := replace(layout, **change)).peak <= limit]
            if fitting:
                return min(fitting, key=lambda s: sum(self.estimate(s).traffic.values()))
        return None
