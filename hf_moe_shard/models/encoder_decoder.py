"""Switch Transformers and NLLB-MoE, whose experts are separate modules, on our one experts module."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.core_model_loading import MergeModulelist, WeightConverter
from transformers.modeling_outputs import Seq2SeqMoEOutput

from ..experts.derived import Mixin, adopt
from ..upstream.transformers import FP32_MODULES, IS_INITIALIZED, SAVED_CONVERSIONS
from .language_model import LanguageModel, LazyLogits

STOCK_NAMES = {
    "switch_transformers": {"up_proj": "wi", "down_proj": "wo"},
    "nllb-moe": {"up_proj": "fc1", "down_proj": "fc2"},
}


@dataclass
class Seq2SeqOutput(LazyLogits, Seq2SeqMoEOutput):
    pass


class StackedExperts(nn.Module):
    """A family's separate experts, with the attributes of Transformers' experts interface."""

    has_gate = has_post_expert_norm = is_transposed = False
    is_concatenated = True

    def __init__(self, separate: nn.ModuleDict, names: dict[str, str]) -> None:
        super().__init__()
        experts = [module for name, module in separate.items() if name.startswith("expert_")]
        first: Any = experts[0]
        self.has_bias = first.get_submodule(names["up_proj"]).bias is not None
        self.act_fn = nn.Sequential(first.act, first.dropout)
        for ours, theirs in _parameter_names(names, self.has_bias).items():
            setattr(self, ours, nn.Parameter(torch.stack([e.get_parameter(theirs).detach() for e in experts])))


def _parameter_names(names: dict[str, str], has_bias: bool) -> dict[str, str]:
    weights = {ours: f"{theirs}.weight" for ours, theirs in names.items()}
    return weights | {f"{ours}_bias": f"{theirs}.bias" for ours, theirs in names.items() if has_bias}


class _SwitchBlock(Mixin, nn.Module):
    router: Any
    experts: Any

    def forward(self, hidden_states: Tensor) -> Tensor:
        kept, weights, _ = self.router(hidden_states)
        # A token past its expert's capacity goes to none.
        choices = torch.where(kept.any(-1), kept.argmax(-1), -1).view(-1, 1)
        return self.experts(hidden_states.flatten(0, 1), choices, weights.view(-1, 1)).view_as(hidden_states)


class _NllbBlock(Mixin, nn.Module):
    """Each token goes to the two experts that its router chose. Stock reads the router's mask as expert numbers."""

    router: Any
    experts: Any
    token_dropout: float

    def forward(self, hidden_states: Tensor, mask: Tensor | None = None) -> Tensor:
        tokens, capacity = hidden_states.flatten(0, 1), self.router.expert_capacity
        if mask is not None:
            last = (mask[:, 0, -1] if mask.dim() == 4 else mask)[:, -hidden_states.shape[1] :]
            mask = (last != 0 if last.is_floating_point() else last == 0).expand(hidden_states.shape[:2]).flatten()
        gates = self.router(tokens, mask)[1]
        # The router would keep this batch's capacity for all later ones.
        self.router.expert_capacity = capacity
        weights, choices = gates.topk(2, dim=-1)
        choices = choices.masked_fill(weights == 0, -1)
        weights = F.dropout(weights, self.token_dropout) if self.training else weights * (1 - self.token_dropout)
        return self.experts(tokens, choices, weights).view_as(hidden_states)


class EncoderDecoder(LanguageModel):
    output_class = Seq2SeqOutput

    @classmethod
    def derived_attributes(cls, stock: Any) -> dict[str, Any]:
        # Otherwise the routers cast their own weights while running, under an engine's feet.
        return super().derived_attributes(stock) | {FP32_MODULES.name: ["router.classifier"]}

    @property
    def is_switch(self) -> bool:
        return self.config.model_type == "switch_transformers"

    def reshape(self) -> None:
        for block in [module for module in self.modules() if type(module).__name__.endswith("SparseMLP")]:
            block.experts = StackedExperts(block.experts, STOCK_NAMES[self.config.model_type])
            adopt(block, _SwitchBlock if self.is_switch else _NllbBlock)
            block.token_dropout = getattr(self.config, "moe_token_dropout", 0.0)
            IS_INITIALIZED.set(block, True)
        SAVED_CONVERSIONS.set(self, self.own_conversions())

    def untied_head_scale(self) -> float:
        return self.config.d_model**-0.5 if self.is_switch and self.config.tie_word_embeddings else 1.0

    def own_conversions(self) -> list[Any]:
        names = _parameter_names(STOCK_NAMES[self.config.model_type], not self.is_switch)
        return [
            WeightConverter(f"experts.expert_*.{theirs}", f"experts.{ours}", [MergeModulelist(dim=0)])
            for ours, theirs in names.items()
        ]

    def targets_for(self, labels: Tensor, ignore_index: int, inputs: dict[str, Any]) -> Tensor:
        if inputs.get("decoder_input_ids") is None and inputs.get("decoder_inputs_embeds") is None:
            start = getattr(self.config, "decoder_start_token_id", None)
            if start is None:
                raise ValueError("The config needs a decoder_start_token_id to make decoder inputs from labels")
            previous = F.pad(labels[:, :-1], (1, 0), value=start)
            inputs["decoder_input_ids"] = previous.masked_fill(previous == ignore_index, self.config.pad_token_id)
        return labels

    def auxiliary_loss(self, outputs: dict[str, Any], inputs: dict[str, Any], targets: Tensor) -> Tensor | None:
        given, total = inputs.get("decoder_attention_mask"), None
        for side, mask in (
            ("encoder", inputs.get("attention_mask")),
            ("decoder", targets >= 0 if given is None else given),
        ):
            if not (logits := outputs[f"{side}_router_logits"]):
                continue
            if self.is_switch:
                outputs[f"{side}_aux_loss"], outputs[f"{side}_z_loss"] = switch_losses(logits, mask)
                loss = self.router_z_loss_coef * outputs[f"{side}_z_loss"]
            else:
                balance = sys.modules[self.stock_class.__module__].load_balancing_loss_func
                seen = None if mask is None or not mask.any() else mask
                outputs[f"{side}_aux_loss"], loss = balance(tuple(logits), self.num_experts, 2, seen), 0
            loss = loss + self.router_aux_loss_coef * outputs[f"{side}_aux_loss"]
            total = loss if total is None else total + loss
        return total


def switch_losses(layers: tuple[Tensor, ...], mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Stock's load-balancing loss and z-loss, without the padding that it counts."""
    logits = torch.cat(layers, dim=1).float()
    seen = torch.ones_like(logits[..., :1]) if mask is None else (mask != 0).repeat(1, len(layers))[..., None].float()
    lengths, experts = seen.sum(1), logits.shape[-1]
    load, preference = (
        (x * seen).sum(1) / lengths.clamp(min=1) for x in (F.one_hot(logits.argmax(-1), experts), logits.softmax(-1))
    )
    balance = experts * (load * preference).sum() / (lengths > 0).sum().clamp(min=1)
    return balance, (logits.logsumexp(-1, keepdim=True).square() * seen).sum() / seen.sum().clamp(min=1)
