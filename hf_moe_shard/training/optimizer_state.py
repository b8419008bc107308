"""Optimizer state as one process would hold it, with experts in global order, so that any layout can resume it."""

from typing import Any

import torch
from torch import Tensor, nn

from ..parallel import Collection, Whole, zero3
from ..parallel.tensors import in_zero3, resident
from ..parallel.zero3 import MASTER, is_elementwise
from .master_weights import copies_in, reconciled


def innermost(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def usual_groups(model: nn.Module, decayed: set[str]) -> list[list[str]]:
    """The names in the two parameter groups that `Trainer` makes."""
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return [[name for name in trained if (name in decayed) == decays] for decays in (True, False)]


def collect(model: nn.Module, optimizer: Any, groups: list[list[str]], collection: Collection) -> dict[str, Any]:
    """A stock optimizer's state dict. Collective."""
    whole, optimizer, state, saved_groups = Whole(model), innermost(optimizer), {}, []
    index = 0
    for names, settings in zip(groups, (optimizer.param_groups[0], optimizer.param_groups[-1]), strict=True):
        for number, name in enumerate(names, index):
            parameter = whole.tensors[name]
            own = (
                zero3.read_state(parameter)
                if in_zero3(parameter)
                else optimizer.state.get(copies_in(optimizer).get(parameter, parameter), {})
            )
            state[number] = {
                key: collection.keep(whole.read(name, value)) if is_elementwise(value) else _copied(value)
                for key, value in sorted(own.items())
            }
        kept = {key: value for key, value in settings.items() if not key.startswith(("_", "params"))}
        saved_groups.append(kept | {"params": list(range(index, index + len(names))), "param_names": names})
        index += len(names)
    return {"state": {number: own for number, own in state.items() if own}, "param_groups": saved_groups}


def restore(model: nn.Module, optimizer: Any, groups: list[list[str]], saved: dict[str, Any]) -> None:
    whole, optimizer = Whole(model), innermost(optimizer)
    numbers: dict[str, Any] = {}
    for usual, group in zip(groups, saved["param_groups"], strict=False):
        names = group.get("param_names", usual)
        numbers |= dict(zip(names, group["params"], strict=False)) if len(names) == len(group["params"]) else {}
    if differing := numbers.keys() ^ {name for names in groups for name in names}:
        raise ValueError(f"load: the checkpoint's optimizer was for other parameters, such as {min(differing)}")
    for name, number in numbers.items():
        parameter = whole.tensors[name]
        own = {
            key: whole.shard(name, value) if is_elementwise(value) else _copied(value)
            for key, value in saved["state"].get(number, {}).items()
        }
        if in_zero3(parameter):
            if MASTER in own:
                own[MASTER] = reconciled(own[MASTER], resident(parameter))
            zero3.write_state(parameter, own)
        elif own:
            if (updated := copies_in(optimizer).get(parameter, parameter)) is parameter:
                own.pop(MASTER, None)
            device = parameter.device if optimizer.defaults.get("fused") else "cpu"
            optimizer.state[updated] = {
                key: value.to(updated.dtype, copy=True)
                if is_elementwise(value)
                else torch.tensor(float(value), device=device)
                for key, value in own.items()
            }
    first = optimizer.param_groups[0].get("initial_lr")
    for group in optimizer.param_groups:
        group["lr"] = saved["param_groups"][0]["lr"] * (group["initial_lr"] / first if first else 1)


def fit_scheduler(saved: dict[str, Any], groups: int) -> dict[str, Any]:
    """An engine may split the parameter groups, and a scheduler keeps a few values for each."""
    lists = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs")
    return saved | {key: saved[key][:1] * groups for key in lists if key in saved and len(saved[key]) != groups}


def _copied(value: Any) -> Any:
    """ZeRO-3 has one step counter for many parameters; shared, it would be advanced once for each."""
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value
