"""Who holds a run's parameters and reduces its gradients: each rank by itself, ZeRO-3 or FSDP2."""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import DeepSpeedPlugin
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from ..models import MoeShardModel
from ..models.placement import check_ranks_joined, launcher_engine, sharding_for
from ..parallel import fsdp2, launched_ranks, zero3
from ..upstream.accelerate import PREPARED_MODELS
from ..upstream.transformers import ALREADY_SHARDED, GPU_COUNT

_ELEMENTWISE = {"Adam", "AdamW", "SGD", "Adagrad", "RMSprop", "NAdam", "RAdam", "Adamax"}


def base_of(model: Any) -> Any:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(base, MoeShardModel):
        raise TypeError("MoeTrainer needs a model loaded with a MoeShardConfig as config=, and takes no model_init")
    return base


class Engine:
    """The engine that a model's config, the training arguments or the launcher ask for."""

    name: str | None
    """`zero3`, `fsdp2`, or None where each rank holds the whole model."""
    args: Any
    """The training arguments, as `Trainer` must see them."""

    def __init__(self, base: Any, args: Any) -> None:
        check_ranks_joined(args.world_size)
        if args.n_gpu > 1 and not hasattr(base, "hf_device_map"):
            logging.getLogger(__name__).warning(f"Training on {args.device} alone: torchrun can use all the GPUs.")
        # DataParallel would copy the packed model to each card at every step.
        GPU_COUNT.set(args, min(args.n_gpu, 1))
        self.base, self.name = base, _choose(base, args)
        if base.config.offload_experts and torch.distributed.is_initialized():
            raise ValueError("offload_experts is for one process: start it without torchrun or accelerate launch")
        if self.name and not args.accelerator_config.even_batches:
            raise ValueError("even_batches=False would leave some ranks of a sharded model waiting for the others")
        if self.name and (args.auto_find_batch_size or args.bf16_full_eval or args.fp16_full_eval):
            raise ValueError("auto_find_batch_size and *_full_eval are not supported on a sharded model")
        if self.name == "fsdp2" and base.config.is_encoder_decoder:
            raise ValueError("Encoder-decoder models are sharded by ZeRO-3 only")
        self.args = {"zero3": _with_deepspeed, "fsdp2": _without_fsdp_plugin}[self.name](args) if self.name else args

    def start(self, trainer: Any) -> None:
        """Hand the model's parameters over, once."""
        if self.name is None:
            return
        base, model = self.base, trainer.model
        base.sharding = sharding = base.sharding or sharding_for(base)
        if self.name == "zero3":
            if trainer.deepspeed is not None:
                raise RuntimeError("A ZeRO-3 trainer trains once: load the model again and resume from its checkpoint")
            zero3.start(sharding.ranks.device)
            config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
            config.setdefault("gradient_clipping", self.args.max_grad_norm)
            zero3.complete_config(config, model, base, sharding, self.args.fp16)
        elif trainer.optimizer is not None and not sharding.engine:
            raise ValueError("FSDP2 replaces the parameters, so pass optimizer_cls_and_kwargs, not an optimizer")
        else:
            ALREADY_SHARDED.set(trainer, True)
        if sharding.engine is None:
            # An engine releases a layer when the gradient of its input is ready, so there must be one.
            base.enable_input_require_grads()
            zero3.shard(model, base, sharding) if self.name == "zero3" else fsdp2.shard(base, sharding)

    def check_optimizer(self, optimizer: Any) -> None:
        kind, library = type(optimizer).__name__, type(optimizer).__module__.partition(".")[0]
        if self.name and library != "deepspeed" and not (kind in _ELEMENTWISE and library == "torch"):
            raise ValueError(f"{kind} cannot train shards exactly; use one of torch's {sorted(_ELEMENTWISE)}")

    @contextmanager
    def evaluating(self, trainer: Any) -> Iterator[None]:
        """Before training the model needs no ZeRO-3 engine, and one made for inference could not train afterwards."""
        if self.name != "zero3" or trainer.deepspeed is not None:
            yield
            return
        trainer.is_deepspeed_enabled, prepared = False, PREPARED_MODELS.of(trainer.accelerator)
        prepared.append(trainer.model if self.base.sharding else trainer.model.to(self.args.device))
        try:
            yield
        finally:
            trainer.is_deepspeed_enabled = True
            prepared.pop()

    def autocast_dtype(self) -> torch.dtype | None:
        """The dtype to compute in, where Accelerate's choice will not do."""
        if not (self.args.bf16 or self.args.fp16):
            # Without loss scaling, a large batch's gradients underflow in fp16.
            return torch.bfloat16 if self.base.dtype == torch.float16 else None
        # Accelerate leaves mixed precision to DeepSpeed, which would narrow the weights to get it.
        return (torch.bfloat16 if self.args.bf16 else torch.float16) if self.name == "zero3" else None


def _choose(base: Any, args: Any) -> str | None:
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
    if args.deepspeed_plugin is None:
        args = copy.copy(args)
        args.hf_deepspeed_config = HfTrainerDeepSpeedConfig(zero3.default_config())
        args.hf_deepspeed_config.trainer_config_process(args)
        args.deepspeed_plugin = DeepSpeedPlugin(hf_ds_config=args.hf_deepspeed_config)
    zero3.check_config(args.deepspeed_plugin.deepspeed_config)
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
    # Reducing only once a step would keep every layer's gradient whole during accumulation.
    accumulation = (args.accelerator_config.gradient_accumulation_kwargs or {}) | {"sync_each_batch": True}
    args.accelerator_config = replace(args.accelerator_config, gradient_accumulation_kwargs=accumulation)
    return args
