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
from ..parallel import Whole
from . import optimizer_state
from .checkpoints import RUN_FILE, Checkpoints
from .engines import base_of

logger = logging.getLogger(__name__)


class Resuming(Checkpoints):
    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        checkpoint = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        saved = self._check_resumable(checkpoint) if checkpoint else {}
        if checkpoint and self.engine == "zero3":
            self._load_weights(checkpoint, resuming=True)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        if checkpoint and (checkpoint / "optimizer.pt").exists():
            self._restore_optimizer(checkpoint, saved)
        self._set_aside_other_run(checkpoint)
        return prepared

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Trainer would take a step more when it resumes a run that has finished.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)  # type: ignore[misc]

    def _check_resumable(self, checkpoint: Path) -> dict[str, Any]:
        if not (checkpoint / "optimizer.pt").exists() and not self.args.save_only_model:
            raise ValueError(f"{checkpoint} has no optimizer.pt; to go on from its weights alone, use load_adapter")
        now = self._describe_run()
        saved = now | (json.loads((checkpoint / RUN_FILE).read_bytes()) if (checkpoint / RUN_FILE).exists() else {})
        if saved["optim"] != now["optim"]:
            raise ValueError(f"{checkpoint} holds the state of optim={saved['optim']!r}, not of {now['optim']!r}")
        changed = [
            f"{name} ({before}, now {after})"
            for name, before, after in (
                ("examples per step", saved["examples_per_step"], now["examples_per_step"]),
                ("seed", saved["seed"], now["seed"]),
                *((key, saved["data"][key], now["data"][key]) for key in now["data"] if key in saved["data"]),
            )
            if before != after
        ]
        if changed and not self.args.ignore_data_skip:
            raise ValueError(
                f"{checkpoint} would resume at another place in the data, as these differ: {'; '.join(changed)}. "
                "Change them back, or pass ignore_data_skip=True to read the data from its start."
            )
        self.routing.first = saved["first_routing"]
        return saved

    def _restore_optimizer(self, checkpoint: Path, run: dict[str, Any]) -> None:
        """Its state is the checkpoint's. Its settings and schedule are this run's, where Trainer would ignore them."""
        optimizer, scheduler = optimizer_state.innermost(self.optimizer), self.lr_scheduler
        # Other schedulers keep the rate in their state, and some cycle the betas.
        follows, rates = type(scheduler) is LambdaLR, set(getattr(scheduler, "base_lrs", ()))
        settings = ("weight_decay", "eps", *(("initial_lr", "betas") if follows else ()))
        asked = [{key: group[key] for key in settings if key in group} for group in optimizer.param_groups]
        if self.engine is None:
            self._load_optimizer_and_scheduler(str(checkpoint))
            self._load_scaler(str(checkpoint))  # type: ignore[attr-defined]
        else:
            saved = torch.load(checkpoint / "optimizer.pt", "cpu", weights_only=True, mmap=True)
            optimizer_state.restore(self.model, optimizer, self._usual_groups(), saved)
            schedule = torch.load(checkpoint / "scheduler.pt", weights_only=True)
            scheduler.load_state_dict(optimizer_state.fit_scheduler(schedule, len(asked)))
        same_rate = run["learning_rate"] == self.args.learning_rate and rates >= set(getattr(scheduler, "base_lrs", ()))
        if not (follows or same_rate):
            raise ValueError(f"{type(scheduler).__name__} can resume only at the learning rate that it was saved with")
        for group, own in zip(optimizer.param_groups, asked, strict=True):
            group.update(own)
        if follows:
            scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
            for group, factor in zip(optimizer.param_groups, scheduler.lr_lambdas, strict=True):
                group["lr"] = group["initial_lr"] * factor(scheduler.last_epoch)
            scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]

    def _set_aside_other_run(self, resumed: Path | None) -> None:
        """Its checkpoints would be overwritten, rotated away, or resumed in place of this run's."""
        folder = Path(self.args.output_dir)
        own_steps = self.state.global_step if resumed and resumed.resolve().parent == folder.resolve() else -1
        steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
        others = [path for path, step in steps.items() if step.isdigit() and int(step) > own_steps]
        aside = next(path for n in itertools.count(1) if not (path := folder / f"_earlier-run-{n}").exists())
        if resumed and (best := Path(self.state.best_model_checkpoint or "")).name:
            beside, moves = resumed.absolute().with_name(best.name), best.resolve() in map(Path.resolve, others)
            self.state.best_model_checkpoint = str(beside if beside.is_dir() else aside / best.name if moves else best)
        with self._together("Setting aside an earlier run"):
            if others and self.args.should_save:
                _move(folder, others, aside)
                logger.warning(f"{folder} held another run, which is now in {aside}")

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._load_weights(Path(resume_from_checkpoint), resuming=True)

    def _load_best_model(self) -> None:
        self._load_weights(Path(self.state.best_model_checkpoint), resuming=False)

    def _load_weights(self, checkpoint: Path, resuming: bool) -> None:
        if self.model is not base_of(self.model):
            for name in self.model.peft_config:
                folder, trains = (
                    checkpoint if name == "default" else checkpoint / name,
                    name in self.model.active_adapters,
                )
                if trains or (folder / WEIGHTS_FILE).exists():
                    self.model.load_adapter(folder, name, is_trainable=resuming and trains)
            return
        entries, whole = (
            read_safetensors([str(path) for path in sorted(checkpoint.glob("*.safetensors"))]),
            Whole(self.model),
        )
        loaded = {id(whole.tensors[name]) for name in entries if name in whole.tensors}
        missing = [name for name, p in self.model.named_parameters() if p.requires_grad and id(p) not in loaded]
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
