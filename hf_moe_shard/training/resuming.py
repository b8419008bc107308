"""Going on from a checkpoint exactly, or refusing to, and keeping whatever other run is in the folder."""

import itertools
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from ..adapters.folder import WEIGHTS_FILE
from ..models.checkpoints.entries import read_safetensors
from ..models.model import WEIGHT_FILES
from ..parallel import Whole, together
from ..upstream.torch import LAST_RATES
from ..upstream.transformers import LOAD_OPTIMIZER, LOAD_SCALER
from . import optimizer_state
from .checkpoints import RUN_FILE, describe_run
from .engines import base_of
from .master_weights import MASTER


def check_resumable(trainer: Any, checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / "optimizer.pt").exists() and not trainer.args.save_only_model:
        raise ValueError(f"{checkpoint} has no optimizer.pt; to go on from its weights alone, use load_adapter")
    now = describe_run(trainer)
    saved = now | (json.loads((checkpoint / RUN_FILE).read_bytes()) if (checkpoint / RUN_FILE).exists() else {})
    if saved["optim"] != now["optim"]:
        raise ValueError(f"{checkpoint} holds the state of optim={saved['optim']!r}, not of {now['optim']!r}")
    old, new = ({"examples per step": r["examples_per_step"], "seed": r["seed"], **r["data"]} for r in (saved, now))
    changed = [f"{name} ({old[name]}, now {value})" for name, value in new.items() if old.get(name, value) != value]
    if changed and not trainer.args.ignore_data_skip:
        raise ValueError(
            f"{checkpoint} would resume at another place in the data, as these differ: {'; '.join(changed)}. "
            "Change them back, or pass ignore_data_skip=True to read the data from its start."
        )
    trainer.routing.first = saved["first_routing"]
    return saved


def restore_optimizer(trainer: Any, checkpoint: Path, saved_rate: float) -> None:
    """Take the checkpoint's state, but keep this run's settings and schedule, which Trainer would ignore."""
    optimizer, scheduler = optimizer_state.innermost(trainer.optimizer), trainer.lr_scheduler
    # Other schedulers keep the rate in their state, and some cycle the betas.
    follows, rates = type(scheduler) is LambdaLR, set(getattr(scheduler, "base_lrs", ()))
    settings = ("weight_decay", "eps", *(("initial_lr", "betas") if follows else ()))
    asked = [{key: group[key] for key in settings if key in group} for group in optimizer.param_groups]
    if trainer.engine.name is None:
        LOAD_OPTIMIZER.of(trainer)(str(checkpoint))
        LOAD_SCALER.of(trainer)(str(checkpoint))
        for weight in trainer.model.parameters():
            # A copy saved by a run in 16 bits would go stale in this one.
            optimizer.state.get(weight, {}).pop(MASTER, None)
    else:
        optimizer_state.restore(trainer, torch.load(checkpoint / "optimizer.pt", "cpu", weights_only=True, mmap=True))
        schedule = torch.load(checkpoint / "scheduler.pt", weights_only=True)
        scheduler.load_state_dict(optimizer_state.fit_scheduler(schedule, len(asked)))
    same_rate = saved_rate == trainer.args.learning_rate and rates >= set(getattr(scheduler, "base_lrs", ()))
    if not (follows or same_rate):
        raise ValueError(f"{type(scheduler).__name__} can resume only at the learning rate that it was saved with")
    for group, own in zip(optimizer.param_groups, asked, strict=True):
        group.update(own)
    if follows:
        scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        for group, factor in zip(optimizer.param_groups, scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * factor(scheduler.last_epoch)
        LAST_RATES.set(scheduler, [group["lr"] for group in optimizer.param_groups])


def set_aside_other_run(args: Any, state: Any, resumed: Path | None) -> None:
    """Move away checkpoints that are not this run's: they would be overwritten, rotated away, or resumed."""
    folder = Path(args.output_dir)
    own_steps = state.global_step if resumed and resumed.resolve().parent == folder.resolve() else -1
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
    others = [path for path, step in steps.items() if step.isdigit() and int(step) > own_steps]
    aside = next(path for n in itertools.count(1) if not (path := folder / f"_earlier-run-{n}").exists())
    if resumed and state.best_global_step:
        # An uploaded checkpoint records no path.
        best = Path(state.best_model_checkpoint or resumed.absolute().with_name(f"checkpoint-{state.best_global_step}"))
        beside, moves = resumed.absolute().with_name(best.name), best.resolve() in map(Path.resolve, others)
        if beside.is_dir() or best.is_dir():
            state.best_model_checkpoint = str(beside if beside.is_dir() else aside / best.name if moves else best)
    with together("Setting aside an earlier run"):
        if others and args.should_save:
            _move(folder, others, aside)
            logging.getLogger(__name__).warning(f"{folder} held another run, which is now in {aside}")


def load_weights(model: Any, checkpoint: Path, resuming: bool) -> None:
    if model is not base_of(model):
        for name in model.peft_config:
            folder, trains = checkpoint if name == "default" else checkpoint / name, name in model.active_adapters
            if trains or (folder / WEIGHTS_FILE).exists():
                model.load_adapter(folder, name, is_trainable=resuming and trains)
        return
    entries, whole = read_safetensors([str(path) for path in sorted(checkpoint.glob("*.safetensors"))]), Whole(model)
    loaded = {id(whole.tensors[name]) for name in entries if name in whole.tensors}
    missing = [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in loaded]
    if unfit := [*missing, *entries.keys() - whole.tensors.keys()]:
        raise ValueError(f"load: {checkpoint} and the model differ in {unfit[0]} and {len(unfit) - 1} more tensors")
    for name, entry in entries.items():
        whole.write(name, entry.whole())


def _move(folder: Path, checkpoints: list[Path], aside: Path) -> None:
    aside.mkdir()
    for path in checkpoints:
        path.rename(aside / path.name)
    # The final weights stay in place too, as this run may have been loaded from them.
    for pattern in ("adapter_*", "[!_]*/adapter_*", "config.json", *WEIGHT_FILES):
        for path in folder.glob(pattern):
            if path.is_file() and not (name := path.relative_to(folder)).match("checkpoint-*/*"):
                (aside / name).parent.mkdir(exist_ok=True)
                shutil.copy(path, aside / name)
