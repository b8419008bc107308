"""Optimizer state as one process would hold it, with experts in global order, so that any layout can resume it."""

from typing import Any

import torch
from torch import Tensor

from ..parallel import Collection, Whole, resident
from ..upstream.deepspeed import flat_copy, in_zero3
from .master_weights import MASTER, copies_in, reconciled


def innermost(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _usual_groups(trainer: Any) -> list[list[str]]:
    """The names in the two parameter groups that `Trainer` makes."""
    trained = [name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad]
    decayed = set(trainer.get_decay_parameter_names(trainer.model))
    return [[name for name in trained if (name in decayed) == decays] for decays in (True, False)]


def _locate(optimizer: Any, parameter: Tensor) -> tuple[Tensor, slice | None]:
    """The tensor that the optimizer updates for a parameter and, under ZeRO-3, the parameter's part of it."""
    return flat_copy(parameter) if in_zero3(parameter) else (copies_in(optimizer).get(parameter, parameter), None)


def collect(trainer: Any, collection: Collection) -> dict[str, Any]:
    """A stock optimizer's state dict. Collective."""
    whole, optimizer, state, groups, first = Whole(trainer.model), innermost(trainer.optimizer), {}, [], 0
    for names, settings in zip(_usual_groups(trainer), (optimizer.param_groups[i] for i in (0, -1)), strict=True):
        for number, name in enumerate(names, first):
            updated, span = _locate(optimizer, whole.tensors[name])
            master = {MASTER: updated.detach()} if span and whole.tensors[name].dtype != torch.float32 else {}
            state[number] = {
                key: collection.keep(whole.read(name, x[span] if span else x)) if _is_elementwise(x) else _copied(x)
                for key, x in sorted((optimizer.state.get(updated, {}) | master).items())
            }
        kept = {key: value for key, value in settings.items() if not key.startswith(("_", "params"))}
        groups.append(kept | {"params": list(range(first, first := first + len(names))), "param_names": names})
    return {"state": {number: own for number, own in state.items() if own}, "param_groups": groups}


def restore(trainer: Any, saved: dict[str, Any]) -> None:
    """The inverse of `collect`: give this rank its part of a stock optimizer's state dict."""
    whole, optimizer, groups = Whole(trainer.model), innermost(trainer.optimizer), _usual_groups(trainer)
    numbers: dict[str, Any] = {}
    for usual, group in zip(groups, saved["param_groups"], strict=False):
        names = group.get("param_names", usual)
        numbers |= dict(zip(names, group["params"], strict=False)) if len(names) == len(group["params"]) else {}
    if differing := numbers.keys() ^ {name for names in groups for name in names}:
        raise ValueError(f"load: the checkpoint's optimizer was for other parameters, such as {min(differing)}")
    from_torch = type(optimizer).__module__.startswith("torch.")
    for name, number in numbers.items():
        updated, span = _locate(optimizer, parameter := whole.tensors[name])
        state, device = optimizer.state[updated], updated.device if optimizer.defaults.get("fused") else "cpu"
        for key, value in saved["state"].get(number, {}).items():
            if not _is_elementwise(value):
                if value is not None:
                    state[key] = torch.tensor(float(value), device=device) if from_torch else int(value)
            elif span and key == MASTER:
                updated.detach()[span].copy_(reconciled(whole.shard(name, value), resident(parameter)))
            elif span:
                state[key] = state[key] if key in state else torch.zeros_like(updated)
                state[key][span].copy_(whole.shard(name, value))
            elif key != MASTER or updated is not parameter:
                state[key] = whole.shard(name, value).to(updated.dtype, copy=True)
    first = optimizer.param_groups[0].get("initial_lr")
    for group in optimizer.param_groups:
        group["lr"] = saved["param_groups"][0]["lr"] * (group["initial_lr"] / first if first else 1)


def fit_scheduler(saved: dict[str, Any], groups: int) -> dict[str, Any]:
    """An engine may split the parameter groups, and a scheduler keeps a few values for each."""
    lists = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")
    return saved | {key: saved[key][:1] * groups for key in lists if key in saved and len(saved[key]) != groups}


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _copied(value: Any) -> Any:
    """ZeRO-3 has one step counter for many parameters; shared, it would be advanced once for each."""
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value
