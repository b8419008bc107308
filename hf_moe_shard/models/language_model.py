"""A model that predicts tokens: the family's own forward, with our loss."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.utils import ModelOutput

from ..experts.derived import Overlay
from ..upstream.torch import ASSERT_ASYNC, IS_REPLICA
from ..upstream.transformers import CUSTOM_LOSS
from .documents import starts_of
from .loss import Objective, Tap
from .model import MoeShardModel
from .towers import has_towers, media_by_rank

# Checked here, since torch.compile cannot trace the check.
_CUSTOM_LOSS, _IS_REPLICA = CUSTOM_LOSS.name, IS_REPLICA.name
_PER_TOKEN_INPUTS = ("attention_mask", "position_ids", "inputs_embeds", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")


@dataclass
class LazyLogits(ModelOutput):
    """What we add to a stock output. Logits that the loss skipped are computed when first asked for."""

    loss_sum: Tensor | None = None
    """The cross-entropy summed over labelled tokens, with no auxiliary loss."""
    num_tokens: Tensor | None = None
    """How many tokens that sum is over."""
    make_logits: Callable[[], Tensor] | None = None

    @property
    def logits(self) -> Tensor | None:
        if self.__dict__.get("logits") is None and self.make_logits:
            self.__dict__["logits"] = self.make_logits()
        return self.__dict__.get("logits")

    @logits.setter
    def logits(self, value: Tensor | None) -> None:
        self.__dict__["logits"] = value

    def __getitem__(self, key: Any) -> Any:
        if key == "logits":
            return self.logits
        # The loss comes first, and reading it must not make the logits.
        return super().__getitem__("loss" if key == 0 and "loss" in self else key)

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or (key == "logits" and self.make_logits is not None)

    def get(self, key: str, default: Any = None) -> Any:
        return self.logits if key == "logits" else super().get(key, default)

    def to_tuple(self) -> tuple:
        """As the stock output's, with the logits in their place."""
        names = (name for name in self.__match_args__ if name not in LazyLogits.__match_args__)
        return tuple(self[name] for name in names if name in self or name == "logits")


@dataclass
class CausalLMOutput(LazyLogits, MoeCausalLMOutputWithPast):
    pass


class LanguageModel(MoeShardModel):
    trains_new_head = False
    accepts_loss_kwargs = True
    """Multimodal classes say no, and Trainer would then average batches' means instead of counting tokens."""
    output_class: Any

    @classmethod
    def derived_attributes(cls, stock: Any) -> dict[str, Any]:
        positions = list(inspect.signature(stock.forward).parameters)[1:]

        # Trainer and generate read the family's own signature to learn what it takes.
        @wraps(stock.forward)
        def forward(self: LanguageModel, *args: Any, **kwargs: Any) -> Any:
            return self.run(**dict(zip(positions, args, strict=False)), **kwargs)

        return super().derived_attributes(stock) | {"forward": forward}

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if self.sharding and has_towers(self) and len(set(map(frozenset, media_by_rank(kwargs)))) > 1:
            raise ValueError("generate on a sharded model needs images on every rank or on none")
        # A rank that has finished still serves the others' tokens.
        return super().generate(*args, **kwargs | ({"synced_gpus": True} if self.sharding else {}))

    def targets_for(self, labels: Tensor, ignore_index: int, inputs: dict[str, Any]) -> Tensor:
        """The token that each position should predict. May complete `inputs`."""
        raise NotImplementedError

    def auxiliary_loss(self, outputs: dict[str, Any], inputs: dict[str, Any], targets: Tensor) -> Tensor | None:
        """The routers' weighted losses. May correct `outputs`."""
        raise NotImplementedError

    def run(
        self,
        labels: Any = None,
        shift_labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        skip_logits: bool | None = None,
        **inputs: Any,
    ) -> Any:
        """The forward. With `skip_logits`, the default in training, logits are computed only if they are read."""
        stock_forward = self.stock_class.forward
        if labels is None and shift_labels is None:
            return stock_forward(self, **inputs)
        if hasattr(self, _CUSTOM_LOSS):
            given = {"shift_labels": shift_labels, "num_items_in_batch": num_items_in_batch}
            given |= {"ignore_index": ignore_index} if ignore_index != -100 else {}
            return stock_forward(self, labels=labels, **{k: v for k, v in given.items() if v is not None}, **inputs)
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")

        return_dict = inputs.pop("return_dict", None)
        as_tuple = not (self.config.return_dict if return_dict is None else return_dict)
        targets = self.targets_for(labels, ignore_index, inputs) if shift_labels is None else shift_labels
        targets, tap = self._checked_targets(targets, ignore_index), Tap(self.get_output_embeddings())
        skip = (self.training if skip_logits is None else skip_logits) and not as_tuple
        chunks = skip and getattr(tap, "can_chunk", False)
        outputs = stock_forward(Overlay(self, lm_head=tap) if chunks else self, return_dict=True, **inputs)

        result = {name: outputs.get(name) for name in self.output_class.__match_args__}
        if tap.hidden is None:
            logits = outputs.logits.float().flatten(0, -2)
            flat = targets.flatten().to(logits.device)
            loss_sum = F.cross_entropy(logits, flat, reduction="sum", label_smoothing=label_smoothing)
        elif targets.numel() != tap.hidden[..., 0].numel():
            raise ValueError(f"head: labels are {tuple(targets.shape)}, for {tuple(tap.hidden.shape[:-1])} positions")
        else:
            # DataParallel can gather tensors only, and a sharded head cannot run on one rank's demand.
            keeps_logits = not (self.sharding or getattr(self, _IS_REPLICA, False))
            objective = Objective(targets, outputs.logits, label_smoothing, keeps_logits)
            loss_sum = tap.target(tap.hidden, objective=objective)
            result |= {"logits": None, "make_logits": objective.make_logits}

        count = (targets >= 0).sum().to(loss_sum.device)
        total = count if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).to(count.device)
        total = torch.where(total > 0, total, 1)
        result["loss"] = loss_sum / total
        if (auxiliary := self.auxiliary_loss(result, inputs, targets)) is not None:
            # Weighted by this batch's share of the step's tokens, it is the same for any accumulation or world size.
            result["loss"] = result["loss"] + auxiliary.to(count.device) * (count / total)
        if as_tuple:
            return self.output_class(**result).to_tuple()
        return self.output_class(**result | {"loss_sum": loss_sum, "num_tokens": count})

    def _checked_targets(self, targets: Tensor, ignore_index: int) -> Tensor:
        ignored = targets == ignore_index
        vocabulary = self.config.get_text_config().vocab_size
        valid = (ignored | (targets >= 0) & (targets < vocabulary)).all()
        message = f"head: labels must be {ignore_index} or token ids below {vocabulary}"
        if torch.compiler.is_compiling() or not targets.is_cpu:
            ASSERT_ASYNC.of(torch)(valid, message)
        elif not valid:
            raise ValueError(message)
        return targets.long().masked_fill(ignored, -100)


class CausalLM(LanguageModel):
    output_class = CausalLMOutput

    def targets_for(self, labels: Tensor, ignore_index: int, inputs: dict[str, Any]) -> Tensor:
        if not labels.numel():
            # Stock layers cannot run on nothing, and this rank must still join every collective.
            for name in _PER_TOKEN_INPUTS:
                inputs.pop(name, None)
            inputs["input_ids"] = labels.new_zeros((1, 1), dtype=torch.long)
            return torch.full_like(inputs["input_ids"], ignore_index)
        if (starts := starts_of(inputs)) is not None:
            labels = labels.masked_fill(starts.to(labels.device), ignore_index)
        return F.pad(labels[..., 1:], (0, 1), value=ignore_index)

    def auxiliary_loss(self, outputs: dict[str, Any], inputs: dict[str, Any], targets: Tensor) -> Tensor | None:
        usual = getattr(self.config.get_text_config(), "router_aux_loss_coef", 0)
        loss = outputs["aux_loss"]
        return vars(self).get("router_aux_loss_coef", usual) * loss if isinstance(loss, Tensor) else None
