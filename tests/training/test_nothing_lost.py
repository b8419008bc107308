"""Signals, other runs, full disks and saves that would fail."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import EarlyStoppingCallback, GenerationConfig, TrainerCallback

from tests.families import tiny_tokenizer
from tests.ranks import on_ranks
from tests.runs import OnStep, Run, assert_same_run, read_weights, train

NF4 = {"expert_format": "nf4"}
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}


def checkpoints_in(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def at(event, action):
    def handle(self, args, state, control, **_):
        action(state.global_step)

    return type("At", (TrainerCallback,), {event: handle})()


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_leaves_a_checkpoint_that_resumes(checkpoint, tmp_path, number, raised):
    whole, stopped = (Run(checkpoint(), tmp_path / name, NF4) for name in ("whole", "stopped"))
    with pytest.raises(raised):
        stopped.trainer(callbacks=[OnStep(lambda step: os.kill(os.getpid(), number))]).train()
    assert [path.name for path in stopped.output.glob("checkpoint-*")] == ["checkpoint-1"]
    assert_same_run(train(replace(stopped, resume=True)), stopped.output, train(whole), whole.output, tolerance=0)


def test_another_run_in_the_folder_is_kept(checkpoint, tmp_path):
    run = Run(checkpoint(), tmp_path, args=SAVING | {"save_total_limit": 1})
    train(run)
    first = read_weights(tmp_path / "checkpoint-4")
    train(replace(run, lora={"r": 2}))
    torch.testing.assert_close(read_weights(tmp_path / "_earlier-run-1/checkpoint-4"), first, rtol=0, atol=0)


def test_a_full_disk_loses_nothing(checkpoint, tmp_path, monkeypatch):
    run = Run(checkpoint(), tmp_path, args=SAVING | {"save_total_limit": 1})

    def fill_disk(step):
        def full(descriptor):
            raise OSError(28, "No space left on device")

        if step == 3:
            monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(OSError, match="No space"):
        run.trainer(callbacks=[OnStep(fill_disk)]).train()
    monkeypatch.undo()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert len(train(replace(run, resume=True))) == 4


@pytest.mark.parametrize(
    ("event", "step", "number"),
    [("on_evaluate", 4, signal.SIGTERM), ("on_prediction_step", 2, signal.SIGUSR1), ("on_train_end", 4, signal.SIGHUP)],
)
def test_a_signal_outside_a_step_stops_the_program_too(checkpoint, tmp_path, event, step, number):
    best = {"load_best_model_at_end": True, "greater_is_better": event != "on_train_end", "save_total_limit": 1}
    run, handler = Run(checkpoint(), tmp_path, args=SAVING | EVALUATING | best), signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit, match=str(128 + number)):
        run.trainer(callbacks=[at(event, lambda now: now == step and signal.raise_signal(number))]).train()
    assert signal.signal(number, handler) == signal.SIG_DFL
    assert event == "on_train_end" or checkpoints_in(tmp_path)[-1] == f"checkpoint-{step}"


def test_a_signal_after_the_last_step_keeps_a_run_that_has_no_checkpoint(checkpoint, tmp_path):
    late = at("on_train_end", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        Run(checkpoint(), tmp_path).trainer(callbacks=[late]).train()
    assert checkpoints_in(tmp_path) == ["checkpoint-3"]


def test_the_earliest_checkpoint_is_dropped_whatever_the_folders_dates(checkpoint, tmp_path):
    run = Run(checkpoint(), tmp_path, args=SAVING | {"save_total_limit": 2})
    train(run)
    # As after a copy to another machine.
    os.utime(tmp_path / "checkpoint-4", (1, 1))
    train(replace(run, resume=True, args=run.args | {"max_steps": 6}))
    assert checkpoints_in(tmp_path) == ["checkpoint-4", "checkpoint-6"]


def signal_the_job(run):
    def send(step):
        (worker,) = multiprocessing.active_children()
        # From another process, as a worker takes its parent's signal for an orderly end.
        subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}"], check=True)
        worker.join(0.5)
        assert worker.is_alive()
        if torch.distributed.get_rank():
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        run.trainer(callbacks=[at("on_step_begin", lambda step: step == 1 and send(step))]).train()


def test_a_signal_to_the_workers_and_to_any_rank_saves_a_checkpoint(checkpoint, tmp_path):
    args = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
    on_ranks(2, signal_the_job, Run(checkpoint(), tmp_path, {"expert_parallel_size": 2}, args=args))
    assert checkpoints_in(tmp_path) == ["checkpoint-2"]


def test_a_second_run_is_refused_while_the_first_lives(checkpoint, tmp_path):
    run, errors = Run(checkpoint(), tmp_path, args=SAVING), []
    with ThreadPoolExecutor() as pool:
        second = run.trainer()
        run.trainer(callbacks=[at("on_save", lambda _: errors.append(pool.submit(second.train).exception()))]).train()
    assert ["Another run is writing" in str(error) for error in errors] == [True, True]
    assert checkpoints_in(tmp_path) == ["checkpoint-2", "checkpoint-4"]


def test_a_failed_save_leaves_the_weights_with_their_own_tokenizer(checkpoint, tmp_path, monkeypatch):
    trainer = Run(checkpoint(), tmp_path).trainer(processing_class=tiny_tokenizer())
    trainer.save_model()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    trainer.processing_class.add_tokens(["new"])
    monkeypatch.setattr(trainer.model, "save_pretrained", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.save_model()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [("tokenizer", "not JSON serializable"), ("adapter", "holds an adapter"), ("disk", "has 100 free")],
)
def test_a_save_that_would_fail_is_found_before_the_first_step(checkpoint, tmp_path, monkeypatch, fault, message):
    tokenizer, no_step = tiny_tokenizer(), at("on_step_begin", lambda _: pytest.fail("it took a step"))
    if fault == "tokenizer":
        tokenizer.init_kwargs["extra"] = object()
    elif fault == "adapter":
        (tmp_path / "adapter_config.json").write_text("{}")
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 30, free=100))
    with pytest.raises((ValueError, OSError), match=message):
        Run(checkpoint(), tmp_path, lora=None, args=SAVING).trainer(
            processing_class=tokenizer, callbacks=[no_step]
        ).train()


def test_what_stock_fails_to_save_is_mended(checkpoint, tmp_path):
    """A sampling flag without do_sample, a NumPy number in the logs, and a callback that the resumed run lacked."""
    base = shutil.copytree(checkpoint(), tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
    run = Run(base, tmp_path / "run", lora=None, args=SAVING | EVALUATING | {"metric_for_best_model": "loss"})
    train(replace(run, args=run.args | {"max_steps": 2}))
    trainer = run.trainer(processing_class=tiny_tokenizer(), callbacks=[EarlyStoppingCallback()])
    trainer.add_callback(at("on_step_begin", lambda _: trainer.log({"mine": np.float32(1)})))
    trainer.train(True)
    saved = GenerationConfig.from_pretrained(run.output / "checkpoint-4")
    assert saved.temperature == 0.6 and saved.pad_token_id == tiny_tokenizer().pad_token_id
