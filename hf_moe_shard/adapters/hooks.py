"""Where we enter PEFT. Each hook passes any other model straight to the stock code."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from peft import PEFT_TYPE_TO_TUNER_MAPPING, PeftModel, PeftType
from peft.utils import hotswap
from torch.nn.modules.module import _IncompatibleKeys

from ..models import MoeShardModel
from ..models.config import HUB_ARGUMENTS
from .folder import OtherMethodError
from .hub import push_adapters
from .loading import load_adapter
from .saving import save_adapters
from .tuner import ExpertLoraModel, LoraDispatch


def has_our_adapters(model: Any) -> bool:
    tuner = model.base_model if isinstance(model, PeftModel) else None
    return isinstance(tuner, ExpertLoraModel) and isinstance(tuner.model, MoeShardModel)


def _redirect(name: str, ours: Callable) -> None:
    stock = getattr(PeftModel, name)

    @wraps(stock)
    def method(self: PeftModel, *args: Any, **kwargs: Any) -> Any:
        return (ours if has_our_adapters(self) else stock)(self, *args, **kwargs)

    setattr(PeftModel, name, method)


def _load(model: Any, model_id: str, adapter_name: str = "default", is_trainable: bool = False, **kwargs: Any) -> Any:
    if unsupported := [name for name in ("config", "key_mapping", "ignore_mismatched_sizes") if kwargs.get(name)]:
        raise ValueError(f"{unsupported[0]}= is not supported on this model; call hf_moe_shard.load_adapter")
    options = {name: kwargs[name] for name in (*HUB_ARGUMENTS, "base_id", "allow_changed") if kwargs.get(name)}
    return load_adapter(model, model_id, adapter_name=adapter_name, is_trainable=is_trainable, **options)


def _load_another(model: PeftModel, *args: Any, **kwargs: Any) -> _IncompatibleKeys:
    _load(model, *args, **kwargs)
    return _IncompatibleKeys([], [])


def install() -> None:
    PEFT_TYPE_TO_TUNER_MAPPING[PeftType.LORA] = LoraDispatch
    _redirect("save_pretrained", save_adapters)
    _redirect("push_to_hub", push_adapters)
    _redirect("load_adapter", _load_another)
    stock = PeftModel.from_pretrained.__func__

    @wraps(stock)
    def from_pretrained(cls: type, model: Any, *args: Any, **kwargs: Any) -> PeftModel:
        if isinstance(model, MoeShardModel):
            with suppress(OtherMethodError):
                return _load(model, *args, **kwargs)
        return stock(cls, model, *args, **kwargs)

    PeftModel.from_pretrained = classmethod(from_pretrained)
    swap = hotswap.hotswap_adapter_from_state_dict

    @wraps(swap)
    def hotswap_unless_ours(model: Any, *args: Any, **kwargs: Any) -> None:
        if has_our_adapters(getattr(model, "_orig_mod", model)):
            raise NotImplementedError("To swap this model's adapter in place, call hf_moe_shard.load_adapter on it")
        swap(model, *args, **kwargs)

    hotswap.hotswap_adapter_from_state_dict = hotswap_unless_ours
