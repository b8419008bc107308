"""Turning Ctrl-C, or a scheduler's signal, into a checkpoint and an exit."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from ..parallel.collecting import control_group

_SIGNALS = [number for number in signal.Signals if number.name[3:] in ("INT", "TERM", "HUP", "USR1", "USR2")]
logger = logging.getLogger(__name__)


class Interrupts(TrainerCallback):
    """Every rank stops at the first point after a signal where `save` can write an exact checkpoint."""

    def __init__(self, save: Callable[[], None]) -> None:
        self.save, self.received, self.saved_step = save, 0, 0
        self.deferring = multiprocessing.RawValue("b", False)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A signal always ends in an exception, so that a script does not take a stopped run for a finished one."""
        # nohup, or a library that requeues jobs, may have claimed the others.
        numbers = [n for n in _SIGNALS if n in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(n) == signal.SIG_DFL]
        self.received, self.deferring.value, note = 0, True, partial(self._note, os.getpid())
        before = {n: signal.signal(n, note) for n in numbers if threading.current_thread() is threading.main_thread()}
        try:
            yield
        finally:
            self.deferring.value = False
            for number, handler in before.items():
                signal.signal(number, handler)
        self._exit_if_signalled()

    def _note(self, trainer_process: int, number: int, frame: Any) -> None:
        if os.getpid() != trainer_process:
            os._exit(128 + number)
        # A launcher passes on a signal that its ranks have already had from the terminal.
        if self.received and number == signal.SIGINT and not dist.is_initialized():
            raise KeyboardInterrupt
        logger.info("Saving a checkpoint when this step ends, then stopping.")
        self.received = self.received or number

    def _exit_if_signalled(self) -> None:
        if self.received:
            logger.info("Stopped. The last checkpoint resumes this run.")
            raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)

    def _any_rank_signalled(self, args: Any) -> bool:
        number = torch.tensor(self.received, device="cpu")
        if args.world_size > 1 and self.deferring.value:
            dist.all_reduce(number, dist.ReduceOp.MAX, control_group(dist.group.WORLD))
        self.received = int(number) or self.received
        return bool(number and self.deferring.value)

    def shield_workers(self, loader: Any) -> None:
        """A signal to the whole job reaches a dataloader's workers too, and a worker's death would end the step."""
        loader = getattr(loader, "base_dataloader", loader)
        if getattr(loader, "num_workers", 0) and getattr(loader.worker_init_fn, "func", None) is not _start_worker:
            loader.worker_init_fn = partial(_start_worker, self.deferring, loader.worker_init_fn)

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        self.saved_step = state.global_step
        self.shield_workers(train_dataloader)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._any_rank_signalled(args):
            control.should_save, control.should_evaluate = True, False
            # After a hangup there may be no terminal to print to.
            control.should_log &= signal.Signals(self.received).name != "SIGHUP"

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.saved_step = state.global_step
        self.on_prediction_step(args, state, control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """An evaluation can outlast the time that a scheduler allows, so it is abandoned."""
        if self._any_rank_signalled(args):
            if self.saved_step != state.global_step:
                self.save()
            self._exit_if_signalled()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The best weights are in a checkpoint already, and are not this step's.
        if not args.load_best_model_at_end:
            self.on_prediction_step(args, state, control)

    on_evaluate, on_epoch_end = on_step_end, on_prediction_step


def _start_worker(deferring: Any, start: Callable[[int], None] | None, worker: int) -> None:
    """Outside training a worker must still obey, as that is how Python ends it at exit."""
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: deferring.value or os._exit(0))
    if start:
        start(worker)
