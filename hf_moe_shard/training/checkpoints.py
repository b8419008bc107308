"""Checkpoints that appear whole or not at all, hold nothing frozen, and are the same files on any layout of ranks."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import rotate_checkpoints

from ..files import naming_full_disk, staged
from ..models.model import check_no_adapter_in
from ..parallel import Collection, Whole, resident, together
from ..upstream.transformers import GENERATION_HASH
from . import optimizer_state
from .engines import base_of

RUN_FILE = "hf_moe_shard_run.json"
UNFINISHED = "_unfinished"
"""Where in the output folder every rank writes a checkpoint. The search for the last one skips this name."""


def describe_run(trainer: Any) -> dict[str, Any]:
    args = trainer.args
    order = {name: getattr(args, name) for name in ("train_sampling_strategy", "dataloader_drop_last")}
    return {
        "version": 1,
        "examples_per_step": trainer.get_total_train_batch_size(args),
        "data": order | trainer.describe_data(),
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "optim": args.optim.value.removesuffix("_fused"),
        "learning_rate": args.learning_rate,
        "first_routing": trainer.routing.first,
    }


@contextmanager
def _unfinished(args: Any) -> Iterator[Path]:
    """An empty folder that no other run can be using, as this one holds the output folder's lock."""
    folder = Path(args.output_dir, UNFINISHED)
    try:
        with together("Saving a checkpoint"), naming_full_disk(args.output_dir):
            if args.should_save:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
        yield folder
    finally:
        if args.should_save:
            shutil.rmtree(folder, ignore_errors=True)


def rehearse(trainer: Any) -> None:
    """Save everything but the tensors and throw it away, so that what would fail at the first save fails now."""
    args, state, model, base = trainer.args, trainer.state, trainer.model, base_of(trainer.model)
    if generation := getattr(base, "generation_config", None):
        # Trainer has edited its tokens, and an edited config refuses to save flags that a base often comes with.
        GENERATION_HASH.set(generation, hash(generation))
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, ExportableState):
            # A checkpoint that is resumed knows only the callbacks of its own run.
            state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
    configs = [base.config, generation] if model is base else model.peft_config.values()
    with _unfinished(args) as folder, together("Preparing to save"), naming_full_disk(args.output_dir):
        if not args.should_save:
            return
        try:
            if model is base:
                check_no_adapter_in(args.output_dir)
            for part in (*configs, trainer.processing_class):
                if part is not None:
                    part.save_pretrained(str(folder))
            _write_state(trainer, folder)
            if args.save_strategy != "no" and not args.save_only_model:
                torch.save(trainer.lr_scheduler.state_dict(), folder / "scheduler.pt")
        except Exception as error:
            raise ValueError(f"This run could not be saved, so it has not started: {error}") from error
        # At least this much: a rank may hold only a part of the weights, and Adam keeps two moments of each.
        copies = 3 if isinstance(optimizer_state.innermost(trainer.optimizer), torch.optim.Adam) else 1
        needed = sum(resident(p).nbytes for p in model.parameters() if p.requires_grad)
        needed, disk = needed * (1 if args.save_only_model else copies), shutil.disk_usage(folder)
        if args.save_strategy != "no" and disk.total and disk.free < needed:
            raise OSError(f"A checkpoint takes at least {needed:,} bytes, and {args.output_dir} has {disk.free:,} free")


def save_checkpoint(trainer: Any, write: Callable[[], None]) -> Path:
    """Have `write` put Trainer's checkpoint in `UNFINISHED`, then give it its real name and drop the oldest."""
    args, state, run = trainer.args, trainer.state, Path(trainer.args.output_dir)
    final, best = run / f"checkpoint-{state.global_step}", run / f"checkpoint-{state.best_global_step}"
    with _unfinished(args) as folder:
        with together("Saving a checkpoint"), naming_full_disk(final):
            write()
        if best == final or best.exists():
            state.best_model_checkpoint = str(best)
        with together("Saving a checkpoint"):
            if args.should_save:
                with staged(final, replaces=["*.*"]) as stage:
                    stage.rmdir()
                    _write_state(trainer, (folder / final.name).rename(stage))
                rotate_checkpoints(str(run), args.save_total_limit, state.best_model_checkpoint)
    return final


def _write_state(trainer: Any, folder: Path) -> None:
    trainer.state.save_to_json(folder / "trainer_state.json")
    (folder / RUN_FILE).write_text(json.dumps(describe_run(trainer)))


def save_model(trainer: Any, folder: str, in_checkpoint: bool) -> None:
    """The weights and the tokenizer, which appear together."""
    model, writes = trainer.model, trainer.args.should_save
    # Under DDP, a script may save from one rank alone.
    joined: Any = together if in_checkpoint or base_of(model).sharding else nullcontext
    with ExitStack() as output:
        with joined("save_model"), naming_full_disk(folder):
            if writes:
                stage = output.enter_context(staged(folder))
                if trainer.processing_class is not None:
                    trainer.processing_class.save_pretrained(stage)
        if model is not base_of(model):
            model.save_pretrained(folder, is_main_process=writes, published_as=trainer.hub_model_id)
        elif not in_checkpoint or all(p.requires_grad for p in model.parameters()):
            # Under the model's own names, a checkpoint is read back without conversion.
            model.save_pretrained(folder, is_main_process=writes, save_original_format=not in_checkpoint)
        else:
            whole, trained = Whole(model), (name for name, p in model.named_parameters() if p.requires_grad)
            with Collection(folder, writes) as collection:
                tensors = {name: collection.keep(whole.read(name)) for name in trained}
            if writes:
                save_file(tensors, stage / "trained.safetensors")
        with joined("save_model"):
            output.close()


def save_sharded_optimizer(trainer: Any, folder: Path) -> None:
    with Collection(folder, trainer.args.should_save) as collection:
        state = optimizer_state.collect(trainer, collection)
    if trainer.args.should_save:
        torch.save(state, folder / "optimizer.pt")
        torch.save(optimizer_state.fit_scheduler(trainer.lr_scheduler.state_dict(), 2), folder / "scheduler.pt")
