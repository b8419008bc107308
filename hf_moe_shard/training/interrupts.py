"""Turning Ctrl-C and SIGTERM into a checkpoint at the end of the step."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from ..parallel.collecting import control_group

logger = logging.getLogger(__name__)


class Interrupts(TrainerCallback):
    received = 0
    stopping = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """The signal is raised again afterwards, so that a script does not take a stopped run for a finished one."""
        self.received, self.stopping = 0, False
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self.stopping:
            logger.info("Stopped. The last checkpoint resumes this run.")
            raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)

    def _note(self, number: int, frame: Any) -> None:
        # A launcher passes on a signal that its ranks have already had from the terminal.
        if self.received and number == signal.SIGINT and not dist.is_initialized():
            raise KeyboardInterrupt
        logger.info("Saving a checkpoint when this step ends, then stopping.")
        self.received = self.received or number

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        number = torch.tensor(self.received, device="cpu")
        if args.world_size > 1:
            dist.all_reduce(number, dist.ReduceOp.MAX, control_group(dist.group.WORLD))
        if number:
            self.received, self.stopping = int(number), True
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.stopping:
            control.should_save = control.should_evaluate = False
