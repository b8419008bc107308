"""The trainer's side of ZeRO-3 and FSDP2. This and its subclasses override private methods of `Trainer`."""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from ..models import MoeShardModel
from ..models.placement import check_ranks_joined, launcher_engine, sharding_for
from ..parallel import fsdp2, launched_ranks, zero3
from . import optimizer_state

_ELEMENTWISE = {"Adam", "AdamW", "SGD", "Adagrad", "RMSprop", "NAdam", "RAdam", "Adamax"}

logger = logging.getLogger(__name__)


def base_of(model: Any) -> Any:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(base, MoeShardModel):
        raise TypeError(
            "MoeTrainer needs a model loaded with config=MoeShardConfig.from_pretrained(...), not model_init"
        )
    return base


class Engines:
    args: Any
    model: Any
    accelerator: Any
    optimizer: Any
    engine: str | None
    """`zero3`, `fsdp2`, or None where each rank holds the whole model."""

    def create_accelerator_and_postprocess(self) -> None:
        base, args = base_of(self.model), self.args
        check_ranks_joined(args.world_size)
        if args.n_gpu > 1 and not hasattr(base, "hf_device_map"):
            logger.warning(f"Training on {args.device} alone. To use all {args.n_gpu} GPUs, start with torchrun.")
        # DataParallel would copy the packed model to each card at every step.
        args._n_gpu = min(args.n_gpu, 1)
        self.engine = _choose_engine(base, args)
        if self.engine and not args.accelerator_config.even_batches:
            raise ValueError("even_batches=False would leave some ranks of a sharded model waiting for the others")
        if self.engine and (args.auto_find_batch_size or args.bf16_full_eval or args.fp16_full_eval):
            raise ValueError("auto_find_batch_size and *_full_eval are not supported on a sharded model")
        if self.engine == "fsdp2" and base.config.is_encoder_decoder:
            raise ValueError("Encoder-decoder models are sharded by ZeRO-3 only")
        if self.engine == "zero3":
            self.args = _with_deepspeed(args)
        elif self.engine == "fsdp2":
            self.args = _without_fsdp_plugin(args)
        with _environment(ACCELERATE_USE_DEEPSPEED=self.engine == "zero3", ACCELERATE_USE_FSDP=False):
            super().create_accelerator_and_postprocess()  # type: ignore[misc]
        if self.engine == "zero3":
            zero3.check_config(self.accelerator.state.deepspeed_plugin.deepspeed_config)

    def start_engine(self) -> None:
        """Hand the model's parameters over, once."""
        if self.engine is None:
            return
        base = base_of(self.model)
        base.sharding = sharding = base.sharding or sharding_for(base)
        if self.engine == "zero3":
            zero3.start(sharding.ranks.device)
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            config.setdefault("gradient_clipping", self.args.max_grad_norm)
            zero3.complete_config(config, self.model, base, sharding, self.args.fp16)
        else:
            # Trainer's route for a model that is already wrapped.
            self.is_distributed_loading_by_transformers = True
        if sharding.engine is None:
            # An engine releases a layer when the gradient of its input is ready, so there must be one.
            base.enable_input_require_grads()
            zero3.shard(self.model, base, sharding) if self.engine == "zero3" else fsdp2.shard(base, sharding)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self.engine == "zero3" and self.deepspeed is not None:  # type: ignore[attr-defined]
            raise RuntimeError("A ZeRO-3 trainer trains once: load the model again and resume from its checkpoint")
        if self.engine == "fsdp2" and self.optimizer is not None and not base_of(self.model).sharding.engine:
            raise ValueError("FSDP2 replaces the parameters, so pass optimizer_cls_and_kwargs, not an optimizer")
        self.start_engine()
        prepared = super()._prepare_for_training(*args, **kwargs)  # type: ignore[misc]
        self._adopt_optimizer()
        return prepared

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.engine != "zero3" or self.deepspeed is not None:  # type: ignore[attr-defined]
            return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]
        if not base_of(self.model).sharding:
            self.model.to(self.args.device)
        # Before training the model needs no engine, and one made for inference could not train afterwards.
        self.is_deepspeed_enabled = False
        self.accelerator._models.append(self.model)
        try:
            return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.is_deepspeed_enabled = True
            self.accelerator._models.pop()

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        # An engine moves each unit as it shards it.
        if self.engine is None:
            super()._move_model_to_device(model, device)  # type: ignore[misc]

    def _adopt_optimizer(self) -> None:
        """Not in `create_optimizer`, which users override."""
        optimizer = optimizer_state.innermost(self.optimizer)
        kind, library = type(optimizer).__name__, type(optimizer).__module__.partition(".")[0]
        if self.engine and library != "deepspeed" and not (kind in _ELEMENTWISE and library == "torch"):
            raise ValueError(f"{kind} cannot train shards exactly; use one of torch's {sorted(_ELEMENTWISE)}")

    def _defer_fsdp_gradient_reduction(self) -> AbstractContextManager:
        """Deferring would keep every layer's gradient whole during accumulation."""
        return nullcontext()

    def _clip_grad_norm(self, model: Any) -> Any:
        if self.engine == "fsdp2":
            return fsdp2.finish_gradients(model, self.args.max_grad_norm, self.args.device)
        return super()._clip_grad_norm(model)  # type: ignore[misc]

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        if self.engine == "fsdp2" and grad_norm is None:
            return fsdp2.finish_gradients(model, float("inf"), self.args.device)
        return super()._get_grad_norm(model, grad_norm)  # type: ignore[misc]


def _choose_engine(base: Any, args: Any) -> str | None:
    asked = {base.config.engine, base.sharding and base.sharding.engine} - {"auto", None}
    asked |= {"zero3"} if args.deepspeed_plugin is not None else set()
    asked |= {"fsdp2"} if args.fsdp or launcher_engine() == "fsdp2" else set()
    if len(asked) > 1:
        raise ValueError("Both ZeRO-3 and FSDP2 were asked for, by the model's config, the arguments or the launcher")
    if launched_ranks() == 1 and not torch.distributed.is_initialized():
        if args.deepspeed_plugin is not None:
            raise ValueError("DeepSpeed needs a launcher: start the script with torchrun or accelerate launch")
        return None
    return asked.pop() if asked else "zero3" if base.sharding else None


def _with_deepspeed(args: Any) -> Any:
    if find_spec("deepspeed") is None:
        raise ImportError("ZeRO-3 needs DeepSpeed: install the zero3 extra, or pass engine='fsdp2' to MoeShardConfig")
    from accelerate.utils import DeepSpeedPlugin

    if args.deepspeed_plugin is None:
        args = copy.copy(args)
        args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(zero3.default_config())
        args.hf_deepspeed_config.trainer_config_process(args)
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)
    return args


def _without_fsdp_plugin(args: Any) -> Any:
    """Accelerate's plugin would shard every rank's different experts as if they were one tensor."""
    settings = {key.removeprefix("fsdp_"): value for key, value in (args.fsdp_config or {}).items()}
    settings |= {key: value for key, value in (args.fsdp_plugin_args or {}).items() if value}
    offloads = settings.get("cpu_offload") or os.environ.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true"
    if offloads or "offload" in str(args.fsdp).lower():
        raise ValueError("hf_moe_shard cannot honour FSDP's CPU offload: remove it")
    if str(settings.get("version", settings.get("fsdp_version", 2))) != "2":
        raise ValueError("hf_moe_shard works with FSDP2 only: set version 2 in fsdp_config")
    if args.fp16:
        raise ValueError("fp16's loss scaling is not supported under FSDP2: use bf16, or ZeRO-3")
    args = copy.copy(args)
    args.activation_checkpointing |= bool(settings.get("activation_checkpointing"))
    args.fsdp, args.fsdp_plugin_args = None, None
    return args


@contextmanager
def _environment(**flags: bool) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in flags}
    os.environ.update({name: str(value).lower() for name, value in flags.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
