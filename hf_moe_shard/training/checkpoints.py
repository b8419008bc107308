"""Checkpoints that appear whole or not at all, hold nothing frozen, and are the same files on any layout of ranks."""

import itertools
import json
import logging
import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.trainer_utils import rotate_checkpoints

from ..adapters.folder import WEIGHTS_FILE
from ..files import staged, sync
from ..models.checkpoints.entries import read_safetensors
from ..models.model import WEIGHT_FILES
from ..parallel import Collection, Whole, together
from . import optimizer_state
from .engines import Engines, base_of
from .routing import RoutingCounts

RUN_FILE = "hf_moe_shard_run.json"
TRAINED_FILE = "trained.safetensors"
_UNFINISHED = "_unfinished"
"""Hub uploads and the search for the last checkpoint both skip this name."""

logger = logging.getLogger(__name__)


class Checkpoints(Engines):
    state: Any
    lr_scheduler: Any
    processing_class: Any
    routing: RoutingCounts
    _writing_checkpoint = False

    def _together(self, what: str) -> AbstractContextManager:
        return together(what) if self.args.world_size > 1 else nullcontext()

    def set_aside_earlier_run(self) -> None:
        """Its checkpoints would be overwritten, rotated away, or resumed in place of this run's."""
        folder = Path(self.args.output_dir)
        if self.args.should_save and (earlier := list(folder.glob("checkpoint-*"))):
            aside = next(path for n in itertools.count(1) if not (path := folder / f"_earlier-run-{n}").exists())
            aside.mkdir()
            for path in earlier:
                path.rename(aside / path.name)
            # The final weights stay in place too, as this run may have been loaded from them.
            for pattern in ("adapter_*", "[!_]*/adapter_*", "config.json", *WEIGHT_FILES):
                for path in folder.glob(pattern):
                    (copy := aside / path.relative_to(folder)).parent.mkdir(exist_ok=True)
                    shutil.copy(path, copy)
            logger.warning(f"{folder} held another run, which is now in {aside}")

    def _get_output_dir(self, trial: Any) -> str:
        folder = super()._get_output_dir(trial)  # type: ignore[misc]
        return os.path.join(folder, _UNFINISHED) if self._writing_checkpoint else folder

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run = Path(self._get_output_dir(trial))
        name, best = f"checkpoint-{self.state.global_step}", f"checkpoint-{self.state.best_global_step}"
        with self._together("Saving a checkpoint"):
            if self.args.should_save:
                shutil.rmtree(run / _UNFINISHED, ignore_errors=True)
                (run / _UNFINISHED / name).mkdir(parents=True)
        pushes, self.args.push_to_hub, self._writing_checkpoint = self.args.push_to_hub, False, True
        try:
            with self._together("Saving a checkpoint"):
                super()._save_checkpoint(model, trial)  # type: ignore[misc]
        finally:
            self.args.push_to_hub, self._writing_checkpoint = pushes, False
        if best == name or (run / best).exists():
            self.state.best_model_checkpoint = str(run / best)
        with self._together("Saving a checkpoint"):
            if self.args.should_save:
                self._publish(run / _UNFINISHED / name, run / name)
                rotate_checkpoints(str(run), self.args.save_total_limit, self.state.best_model_checkpoint, True)
        if pushes:
            self._push_from_checkpoint(str(run / name))  # type: ignore[attr-defined]

    def _publish(self, written: Path, final: Path) -> None:
        self.state.save_to_json(written / "trainer_state.json")
        (written / RUN_FILE).write_text(
            json.dumps(
                {"version": 1, "examples_per_step": self._examples_per_step(), "first_routing": self.routing.first}
            )
        )
        sync(written)
        if final.exists():
            final.rename(written.with_name("replaced"))
        written.rename(final)
        shutil.rmtree(written.parent)

    def _examples_per_step(self) -> int:
        return self.get_total_train_batch_size(self.args)  # type: ignore[attr-defined]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.push_to_hub and not _internal_call and output_dir in (None, self.args.output_dir):
            self.push_to_hub()  # type: ignore[attr-defined]
            return
        folder = output_dir or self.args.output_dir
        adapted = self.model is not base_of(self.model)
        if self._writing_checkpoint and not adapted and not all(p.requires_grad for p in self.model.parameters()):
            self._save_trained(folder)
        else:
            # Under the model's own names, a checkpoint is read back without conversion.
            options = {"wait_for_disk": True} if adapted else {"save_original_format": not self._writing_checkpoint}
            if adapted and self.hub_model_id:  # type: ignore[attr-defined]
                options["published_as"] = self.hub_model_id  # type: ignore[attr-defined]
            self.model.save_pretrained(folder, is_main_process=self.args.should_save, **options)
        if self.args.should_save and self.processing_class is not None:
            with staged(folder) as stage:
                self.processing_class.save_pretrained(stage)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)  # type: ignore[attr-defined]

    def _save_trained(self, folder: str) -> None:
        whole, collection = Whole(self.model), Collection(folder, self.args.should_save)
        names = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        tensors = {name: collection.keep(whole.read(name)) for name in names}
        if self.args.should_save:
            save_file(tensors, os.path.join(folder, TRAINED_FILE))

    def _usual_groups(self) -> list[list[str]]:
        return optimizer_state.usual_groups(self.model, set(self.get_decay_parameter_names(self.model)))  # type: ignore[attr-defined]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.engine is None:
            return super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]
        collection = Collection(output_dir, self.args.should_save)
        state = optimizer_state.collect(self.model, self.optimizer, self._usual_groups(), collection)
        if self.args.should_save:
            torch.save(state, os.path.join(output_dir, "optimizer.pt"))
            torch.save(
                optimizer_state.fit_scheduler(self.lr_scheduler.state_dict(), 2),
                os.path.join(output_dir, "scheduler.pt"),
            )

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if resume_from_checkpoint:
            self._check_resumable(Path(resume_from_checkpoint))
        if self.engine is None:
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if resume_from_checkpoint and self.engine == "zero3":
            self._load_from_checkpoint(resume_from_checkpoint)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        if resume_from_checkpoint and os.path.exists(path := os.path.join(resume_from_checkpoint, "optimizer.pt")):
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)
            optimizer_state.restore(self.model, self.optimizer, self._usual_groups(), saved)
            schedule = torch.load(os.path.join(resume_from_checkpoint, "scheduler.pt"), weights_only=True)
            groups = len(optimizer_state.innermost(self.optimizer).param_groups)
            self.lr_scheduler.load_state_dict(optimizer_state.fit_scheduler(schedule, groups))
        return prepared

    def _check_resumable(self, checkpoint: Path) -> None:
        if not (checkpoint / "optimizer.pt").exists() and not self.args.save_only_model:
            raise ValueError(f"{checkpoint} has no optimizer.pt; to go on from its weights alone, use load_adapter")
        if (checkpoint / RUN_FILE).exists():
            run = json.loads((checkpoint / RUN_FILE).read_bytes())
            self.routing.first, before, now = run["first_routing"], run["examples_per_step"], self._examples_per_step()
            if before != now and not self.args.ignore_data_skip:
                raise ValueError(
                    f"{checkpoint} took {before} examples a step and this run takes {now}, so it would resume at "
                    "another place in the data. Change the batch size or accumulation, or pass ignore_data_skip=True."
                )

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
