"""What `train` shows while it runs."""

import resource
import sys
import time
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import TrainerCallback


class Progress(TrainerCallback):
    """A bar, and a line for each log. With several ranks, the figures but for the loss are scaled from the first's."""

    def __init__(self, model: Any) -> None:
        self.bar: Any = None
        self.tokens: Any = 0
        self.router_losses: list[torch.Tensor] = []
        model.register_forward_hook(self._count, with_kwargs=True)

    def _count(self, model: Any, args: Any, inputs: dict[str, Any], output: Any) -> None:
        """Sums stay on the device, so that a step never waits for them."""
        if model.training and self.bar is not None and "input_ids" in inputs:
            mask = inputs.get("attention_mask")
            self.tokens += inputs["input_ids"].numel() if mask is None else mask.sum()
            if isinstance(loss := getattr(output, "aux_loss", None), torch.Tensor):
                self.router_losses.append(loss.detach())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self.bar = tqdm(
                total=state.max_steps, initial=state.global_step, unit=" steps", leave=False, disable=args.disable_tqdm
            )
            self.first_step, self.started = state.global_step, time.monotonic()
            self.logged = self.started

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A short run, or a slow one, would otherwise show no loss for a long time.
        control.should_log |= args.logging_strategy != "no" and state.global_step == state.max_steps
        if self.bar is not None:
            self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self.bar is None or not logs.keys() & {"loss", "eval_loss"}:
            return
        figures, now = [f"step {state.global_step}/{state.max_steps}"], time.monotonic()
        if "loss" in logs:
            figures += [f"loss {logs['loss']:.4f}"]
            figures += [f"router loss {torch.stack(self.router_losses).mean():.4f}"] if self.router_losses else []
            left = (now - self.started) / (state.global_step - self.first_step) * (state.max_steps - state.global_step)
            figures += [f"{int(self.tokens) * args.world_size / (now - self.logged):,.0f} tokens/s"]
            figures += [f"peak memory {_peak_bytes(args.device) / 2**30:.1f} GiB", f"{tqdm.format_interval(left)} left"]
            self.tokens, self.router_losses, self.logged = 0, [], now
        else:
            figures += [f"held-out loss {logs['eval_loss']:.4f}"]
            self.logged += logs.get("eval_runtime", 0)
        tqdm.write("  ".join(figures))
        sys.stdout.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar = self.bar.close()


def _peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
