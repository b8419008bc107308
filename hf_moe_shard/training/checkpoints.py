"""Checkpoints that appear whole or not at all, hold nothing frozen, and are the same files on any layout of ranks."""

import json
import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.trainer_utils import has_length, rotate_checkpoints

from ..files import staged
from ..parallel import Collection, Whole, together
from . import optimizer_state
from .engines import base_of
from .precision import Precision
from .routing import RoutingCounts

RUN_FILE = "hf_moe_shard_run.json"
TRAINED_FILE = "trained.safetensors"
_UNFINISHED = "_unfinished"
"""Hub uploads and the search for the last checkpoint both skip this name."""


class Checkpoints(Precision):
    lr_scheduler: Any
    processing_class: Any
    routing: RoutingCounts
    _writing_checkpoint = False

    def _together(self, what: str) -> AbstractContextManager:
        return together(what) if self.args.world_size > 1 else nullcontext()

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
        (written / RUN_FILE).write_text(json.dumps(self._describe_run()))
        with staged(final, replaces=["*.*"]) as stage:
            written.replace(stage)
        shutil.rmtree(written.parent)

    def _describe_run(self) -> dict[str, Any]:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return {
            "version": 1,
            "examples_per_step": self._examples_per_step(),
            "data": self.describe_data(),
            "seed": seed,
            "optim": self.args.optim.value.removesuffix("_fused"),
            "learning_rate": self.args.learning_rate,
            "first_routing": self.routing.first,
        }

    def describe_data(self) -> dict[str, Any]:
        """What must be the same for a step's number to mean the same place in the data."""
        data = self.train_dataset  # type: ignore[attr-defined]
        return {"examples": len(data)} if has_length(data) else {}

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
        whole = Whole(self.model)
        names = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        with Collection(folder, self.args.should_save) as collection:
            tensors = {name: collection.keep(whole.read(name)) for name in names}
        if self.args.should_save:
            save_file(tensors, os.path.join(folder, TRAINED_FILE))

    def _usual_groups(self) -> list[list[str]]:
        return optimizer_state.usual_groups(self.model, set(self.get_decay_parameter_names(self.model)))  # type: ignore[attr-defined]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.engine is None:
            return super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]
        with Collection(output_dir, self.args.should_save) as collection:
            state = optimizer_state.collect(self.model, self.optimizer, self._usual_groups(), collection)
        if self.args.should_save:
            torch.save(state, os.path.join(output_dir, "optimizer.pt"))
            torch.save(
                optimizer_state.fit_scheduler(self.lr_scheduler.state_dict(), 2),
                os.path.join(output_dir, "scheduler.pt"),
            )
