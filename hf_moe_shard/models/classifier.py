"""Sequence classification and regression, for any causal family."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

from ..upstream.transformers import FP32_MODULES, TIED_WEIGHTS
from .documents import starts_of
from .model import MoeShardModel

POOLINGS = ("last", "first", "mean", "max")


class SequenceClassifier(MoeShardModel):
    """Derived from the family's causal model, with a new head in place of its own."""

    head_options = ("pooling", "num_labels", "id2label", "label2id", "problem_type")

    @classmethod
    def derived_name(cls, stock: type) -> str:
        return stock.__name__.rpartition("For")[0] + "ForSequenceClassification"

    @classmethod
    def derived_attributes(cls, stock: Any) -> dict[str, Any]:
        # In 16 bits, a head's small updates would be rounded away.
        wide = [*(FP32_MODULES.of(stock) or ()), r"^score\."]
        return super().derived_attributes(stock) | {TIED_WEIGHTS.name: None, FP32_MODULES.name: wide}

    @classmethod
    def can_generate(cls) -> bool:
        return False

    def reshape(self) -> None:
        self.config.pooling = getattr(self.config, "pooling", None) or "last"
        if self.config.pooling not in POOLINGS:
            raise ValueError(f"pooling must be one of {POOLINGS}, not {self.config.pooling!r}")
        self.num_labels = self.config.num_labels
        self.score = nn.Linear(self.lm_head.in_features, self.num_labels, bias=False, dtype=torch.float32)
        del self.lm_head
        nn.init.normal_(self.score.weight, std=getattr(self.config, "initializer_range", 0.02))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Gives a row of logits for each row of a padded batch, or for each document of a packed one."""
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids}
        outputs = self.base_model(
            input_ids=input_ids, inputs_embeds=inputs_embeds, **inputs, **kwargs | {"use_cache": False}
        )
        hidden = outputs.last_hidden_state
        starts = hidden.new_zeros(hidden.shape[:2], dtype=torch.bool)
        if (packed := starts_of(inputs)) is not None:
            starts.copy_(packed)
        starts[:, 0] = True
        padding = self.config.get_text_config().pad_token_id
        if attention_mask is None and position_ids is None and input_ids is not None and padding is not None:
            attention_mask = input_ids != padding
        visible = torch.ones_like(starts) if attention_mask is None else attention_mask.to(starts.device) != 0
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in self.score.parameters())
        if trains and self.config.pooling == "last" and input_ids is not None and padding is not None:
            self._note_pooled_padding(input_ids.to(starts.device) == padding, visible, starts)
        with torch.autocast(hidden.device.type, enabled=False):
            logits = self.score(pool(hidden, visible, starts, self.config.pooling))
        loss = None if labels is None else self._loss(logits.float(), labels.to(logits.device), num_items_in_batch)
        result = SequenceClassifierOutput(loss, logits, outputs.hidden_states, outputs.attentions)
        return result.to_tuple() if return_dict is False else result

    def _note_pooled_padding(self, is_pad: Tensor, visible: Tensor, starts: Tensor) -> None:
        if hasattr(self.config, "pools_pad_token"):
            return
        found = pool(is_pad[..., None], visible, starts, "last").sum()
        if self.sharding:
            torch.distributed.all_reduce(found)
        if found:
            self.config.pools_pad_token = True
            warnings.warn(
                "An example ends in the pad token, and stock Transformers would read the token before it. So this head "
                "will load only with hf_moe_shard. To avoid that, pad with another token than EOS.",
                stacklevel=2,
            )

    def _loss(self, logits: Tensor, labels: Tensor, total: Tensor | int | None) -> Tensor:
        usual = "multi_label_classification" if labels.is_floating_point() else "single_label_classification"
        kind = self.config.problem_type = self.config.problem_type or ("regression" if self.num_labels == 1 else usual)
        single = kind == "single_label_classification"
        if labels.numel() != (len(logits) if single else logits.numel()):
            raise ValueError(
                f"head: {kind} on {len(logits)} documents cannot take labels of shape {tuple(labels.shape)}"
            )
        if single:
            summed = F.cross_entropy(logits, labels.flatten(), reduction="sum")
        else:
            measure = F.mse_loss if kind == "regression" else F.binary_cross_entropy_with_logits
            summed = measure(logits, labels.view_as(logits).float(), reduction="sum")
        count = (labels != -100).sum() if single else labels.numel()
        return summed / torch.as_tensor(count if total is None else total, device=summed.device).clamp(min=1)


def pool(hidden: Tensor, visible: Tensor, starts: Tensor, pooling: str) -> Tensor:
    """`[documents, width]` in fp32, from visible tokens only. A document with none gives zeros."""
    documents, places = starts.flatten().cumsum(0) - 1, visible.flatten().nonzero()[:, 0]
    count, hidden = int(documents[-1]) + 1, hidden.flatten(0, 1)
    if pooling in ("first", "last"):
        changes = documents[places].diff() != 0
        places = places[F.pad(changes, (1, 0) if pooling == "first" else (0, 1), value=True)[: len(places)]]
    values, owners = hidden[places].float(), documents[places, None].expand(-1, hidden.shape[1])
    pooled = values.new_zeros(count, hidden.shape[1])
    return pooled.scatter_reduce(0, owners, values, "amax" if pooling == "max" else "mean", include_self=False)
