"""A run's figures for its card, and its uploads. Stock sends the whole output folder, with the pickled Hub token."""

import logging
import shutil
import tempfile
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import run_as_future
from transformers import TrainerCallback

from ..adapters.card import TrainingRecord
from ..adapters.hub import MODEL_FILES, upload
from ..files import link_or_copy
from . import picture


def training_record(trainer: Any) -> TrainingRecord:
    def series(key: str) -> list[tuple[int, float]]:
        return [(entry["step"], entry[key]) for entry in trainer.state.log_history if key in entry]

    args, losses = trainer.args, series("loss") or series("train_loss")
    figures = {"Steps": trainer.state.global_step, "Examples per step": trainer.get_total_train_batch_size(args)}
    figures |= {"Learning rate": args.learning_rate, "Ranks": args.world_size}
    for label, points in (("Training loss", losses), ("Held-out loss", series("eval_loss"))):
        figures |= {f"{label} at step {step}": float(loss) for step, loss in points[:1] + points[-1:]}
    first, latest = trainer.routing.first, trainer.routing.latest
    drawn = picture.draw(torch.tensor(first), latest, losses) if first and latest is not None else None
    return TrainingRecord(figures, drawn)


class Uploads(TrainerCallback):
    """Uploads wait in huggingface_hub's queue, as links in `_uploads`, which outlive a checkpoint and cost no space."""

    def __init__(self) -> None:
        self.pending: list[Future] = []

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        if args.process_index == 0 and (left := Path(args.output_dir, "_uploads")).exists():
            run_as_future(shutil.rmtree, left, ignore_errors=True).result()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        wait(self.pending)

    def push(self, trainer: Any, folder: Path, keep: bool = True, **options: Any) -> Future:
        """Upload `folder`: all of it to a `path_in_repo`, or else its model. `keep` the files if that fails."""
        args, adapters = trainer.args, getattr(trainer.model, "peft_config", ())
        patterns = ["**/*"] if "path_in_repo" in options else [*MODEL_FILES, *(f"{n}/adapter_*" for n in adapters)]
        Path(args.output_dir, "_uploads").mkdir(exist_ok=True)
        links = Path(tempfile.mkdtemp(dir=Path(args.output_dir, "_uploads")))
        for path in {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}:
            (link := links / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(path, link)
        usual = {"token": args.hub_token, "revision": args.hub_revision, "private": args.hub_private_repo}
        options = usual | {name: value for name, value in options.items() if value is not None}
        job = run_as_future(upload, links, trainer.hub_model_id, **options)
        if not keep:
            job.add_done_callback(partial(_clear_up, folder, links))
        return job

    def push_checkpoint(self, trainer: Any, folder: Path) -> None:
        args, step = trainer.args, trainer.state.global_step
        if args.hub_strategy != "all_checkpoints" and not args.hub_always_push:
            # This checkpoint supersedes one that is still waiting for its turn.
            self.pending = [job for job in self.pending if not (job.cancel() or job.done())]
        self.pending.append(self.push(trainer, folder, False, commit_message=f"Training in progress, step {step}"))
        if place := {"checkpoint": "last-checkpoint", "all_checkpoints": folder.name}.get(args.hub_strategy.value):
            message = f"Checkpoint, step {step}"
            self.pending.append(self.push(trainer, folder, False, commit_message=message, path_in_repo=place))


def _clear_up(checkpoint: Path, links: Path, job: Future) -> None:
    shutil.rmtree(links, ignore_errors=True)
    if not job.cancelled() and (error := job.exception()):
        logging.getLogger(__name__).warning(
            f"{checkpoint} was not uploaded; training goes on: {error.__cause__ or error}"
        )
