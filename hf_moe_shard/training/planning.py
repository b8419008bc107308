"""What a run will need, from the model's config alone."""

import copy
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from ..formats import NF4, PackedFormat, Shape
from ..models.checkpoints import expected_formats
from ..models.checks import check_config
from ..models.config import locate_gguf
from ..models.documents import attends_by_document
from ..models.loss import CHUNK_LOGITS
from ..models.structure import attention_linears, body_linears, experts_of, experts_per_token, layers_of

RUNTIME_BYTES = {"cpu": 0.8e9, "cuda": 1.0e9}
"""The libraries and compiled kernels, or the CUDA context and workspaces."""
SLACK = 1.15
"""What an allocator holds beyond the activations that are live."""
HEADROOM = {"cpu": 0.95, "cuda": 0.9}
"""The share of a budget that an estimate may fill. Those for a GPU have never been checked."""
FOR_SPEED = {"cpu": 0.9, "cuda": 0.7}
"""The same, where the memory would only save recomputation."""
KEEPS = dict.fromkeys(("qwen3_moe", "granitemoe", "mixtral", "olmoe", "minimax_m2"), 1) | {"qwen3_5_moe_text": 4}
"""The families whose layers may be spared recomputation, and how many times the estimate such a layer can keep."""
MOMENTS = {"^sgd|lomo": 0, "adafactor": 0.25, "lion|adagrad|rmsprop|free_sgd": 1, "ademamix": 3}
"""What an optimizer keeps for each trained value, by a pattern of its name, if not Adam's two."""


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
    kept_layers: int | None = 0
    """How many layers keep their activations in spite of checkpointing. None leaves it to `Planner.fit`."""
    offload: bool | None = False
    """Whether the experts are offloaded. None leaves it to `Planner.fit`."""
    optim: str = "adamw_torch_fused"
    trained_whole: tuple[str, ...] = ()
    """PEFT's `modules_to_save`."""
    dropout: bool = False
    keeps_gradients: bool = True
    """Whether gradients exist during a forward, as they do when batches accumulate and on several ranks."""


class Estimate(NamedTuple):
    memory: dict[str, float]
    """Bytes on each rank."""
    traffic: dict[str, float]
    """Bytes that each rank sends for one batch."""
    offloaded: float
    """Bytes of experts in host memory or in a file."""

    @property
    def peak(self) -> float:
        return sum(self.memory.values())


class Planner:
    def __init__(self, config: Any, dtype: str = "auto") -> None:
        with torch.device("meta"):
            self.model = model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        check_config(model, config.stored_quantization)
        self.text, self.chosen = config.get_text_config(), experts_per_token(config)
        unstated = torch.bfloat16 if config.gguf_file else torch.float32
        self.item = (getattr(torch, dtype, None) or config.dtype or self.text.dtype or unstated).itemsize
        self.experts, self.layers = list(experts_of(model).values()), len(layers_of(model))
        self.shapes = [shape for module in self.experts for _, shape in module.layouts.values()]
        self.attention = [model.get_submodule(name).weight.shape for name in attention_linears(model)]
        dense = [Shape(1, *model.get_submodule(name).weight.shape) for name in body_linears(model)]
        self.own_values = {name: sum(p.numel() for p in part.parameters()) for name, part in model.named_modules()}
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
        trained_others += sum(size for name, size in self.own_values.items() if name.endswith(s.trained_whole))
        if s.full_finetune:
            trained_experts, trained_others = self.values["experts"], self.values["dense"] + self.values["rest"]
        trained = (trained_experts + trained_others) / shards
        moments = next((count for pattern, count in MOMENTS.items() if re.search(pattern, s.optim)), 2)
        state = moments * (1 if "8bit" in s.optim else 0.5 if "4bit" in s.optim else 4)
        # Beside a gradient, ZeRO-3 and 16-bit weights keep a master copy and a second gradient.
        state += 12 if s.sharded else 10 if s.full_finetune and self.item == 2 else 4
        offloaded = size["experts"] if s.offload else 0
        size["experts"] *= min(1, 2 / len(self.experts)) if s.offload else 1
        gathered = (
            2 * (own_experts + size["dense"]) / self.layers + size["rest"] + 12 * trained * replicas / self.layers
        )
        memory = {
            "weights": sum(size.values()) / shards + (gathered if s.sharded else 0),
            "adapters": 0 if s.full_finetune else 4 * trained,
            "optimizer": state * trained,
            "activations": SLACK * self._activations(s, 0 if s.keeps_gradients else 4 * trained_experts),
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
        return Estimate(memory, traffic, offloaded)

    def _ranks_per_token(self, s: Setting) -> float:
        """How many other ranks a token is dispatched to, if experts are chosen evenly."""
        count, chosen = self.shapes[0].experts, self.chosen
        missed = math.comb(count - count // s.expert_parallel_size, chosen) / math.comb(count, chosen)
        return (s.expert_parallel_size - 1) * (1 - missed)

    def _activations(self, s: Setting, late_gradients: float) -> float:
        """Beyond the room of `late_gradients`, which backward fills only as it frees the logits and layers' inputs."""
        (first, down), chosen, hidden = self.shapes[:2], self.chosen, self.text.hidden_size
        attention = sum(outputs for outputs, _ in self.attention) / self.layers - hidden
        queries = self.attention[0][0] if self.attention else 0
        normed = attention if any("q_norm" in name for name in self.own_values) else 0
        shared = (self.values["dense"] - sum(map(math.prod, self.attention))) / self.layers / hidden
        # Kept for backward: each norm's input and output, attention's inputs and output, and the experts'.
        kept = self.item * (4 * hidden + attention + normed + queries + shared + chosen * (first.outputs + down.inputs))
        kept += 4 * (4 * s.rank + 2 * chosen * s.expert_rank + 8 * chosen + 2 * first.experts)
        kept += self.item * hidden * self._ranks_per_token(s)
        kept += self.item * (4 * hidden + queries + chosen * down.inputs) if s.dropout else 0
        passing = self.item * chosen * (2 * hidden + first.outputs)
        doubt, unrecomputed = KEEPS.get(self.text.model_type, 1), s.kept_layers or 0
        inputs = self.item * hidden * (self.layers - unrecomputed) if s.checkpointing else 0
        held = kept * (max(1, doubt * unrecomputed) if s.checkpointing else self.layers)
        logits = min(CHUNK_LOGITS[s.device], s.tokens * self.text.vocab_size) * 2 * self.item
        parts = max(1, s.tokens // self.experts[0].part_tokens(chosen)) if s.device == "cpu" else 1
        return s.tokens * (held + passing / parts) + max(0, s.tokens * inputs + logits - late_gradients / SLACK)

    def fit(self, s: Setting, budget: float) -> Setting | None:
        """Decide what `s` leaves open, none of which changes the result: offload and recompute only what must be."""
        for offload in (False, True) if s.offload is None else (s.offload,):
            chosen = replace(s, offload=offload, kept_layers=s.kept_layers or 0)
            if self.estimate(chosen).peak <= HEADROOM[s.device] * budget:
                # Any other attention may keep the square of the length.
                known = self.text.model_type in KEEPS and attends_by_document(self.model, s.tokens)
                most = self.layers if s.kept_layers is None and known else 0
                faster = (replace(chosen, kept_layers=count) for count in range(most, 0, -1))
                return next((own for own in faster if self.estimate(own).peak <= FOR_SPEED[s.device] * budget), chosen)
        return None

    def recommend(self, wanted: Setting, budget: float, host_memory: float) -> Setting:
        """The first choice that fits, in the layout that sends least. If none fits, the smallest."""
        for layouts in (choices := list(self._choices(wanted, host_memory))):
            if fitting := [s for layout in layouts if (s := self.fit(layout, budget))]:
                return min(fitting, key=lambda s: sum(self.estimate(s).traffic.values()))
        return min((s for layouts in choices for s in layouts), key=lambda s: self.estimate(s).peak)

    def _choices(self, wanted: Setting, host_memory: float) -> Iterator[list[Setting]]:
        """Best first, each in all its layouts: the most exact format, then the same offloaded, then lower ranks."""
        formats = [wanted]
        if not (self.is_packed or wanted.full_finetune):
            # Only what the user left open is changed.
            for name in ("expert_format", "dense_format"):
                change: dict[str, Any] = {name: "nf4"}
                formats += [replace(formats[-1], **change)] if getattr(wanted, name) == "auto" else []
            if wanted.nf4_double_quant is None and "nf4" in (formats[-1].expert_format, formats[-1].dense_format):
                formats.append(replace(formats[-1], nf4_double_quant=True))
        sizes = [n for n in range(2, min(wanted.ranks, self.shapes[0].experts) + 1) if wanted.ranks % n == 0]
        # Experts that the host's memory can hold need not be read from a disk at each step.
        hosted = sorted(formats, key=lambda s: max(self.estimate(replace(s, offload=True)).offloaded, host_memory))
        for rank in [wanted.expert_rank, *(rank for rank in (8, 4, 2, 1) if rank < wanted.expert_rank)]:
            for s in () if wanted.offload else formats if rank == wanted.expert_rank else formats[-1:]:
                s = replace(s, expert_rank=rank, offload=False, sharded=False, expert_parallel_size=1)
                yield [s, *(replace(s, sharded=True, expert_parallel_size=n) for n in sizes)]
            for s in () if wanted.offload is False else hosted:
                yield [replace(s, expert_rank=rank, offload=True)]
