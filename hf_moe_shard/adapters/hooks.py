"""Where we enter PEFT, which has no plugin interface. Any model but ours goes straight to the stock code."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from inspect import signature
from typing import Any

from peft import PEFT_TYPE_TO_TUNER_MAPPING, PeftModel, PeftType
from peft.utils import hotswap
from torch import nn

from ..experts.derived import Mixin, adopt
from ..models import MoeShardModel
from .folder import OtherMethodError
from .hub import push_adapters
from .loading import load_adapter
from .saving import save_adapters
from .tuner import ExpertLoraModel, LoraDispatch, holds_our_model

# These say where tensors are kept on the way. `AutoPeftModel` passes on the base's dtype, which PEFT ignores too.
_SAME_RESULT = {"torch_device", "device_map", "low_cpu_mem_usage", "ephemeral_gpu_offload", "dtype", "torch_dtype"}
_FALSE_IS_A_CHOICE = ("autocast_adapter_dtype", "token")


class AdaptedModel(Mixin):
    """What a `PeftModel` with a LoRA on one of our models does differently."""

    save_pretrained, push_to_hub = save_adapters, push_adapters

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        _load(PeftModel.load_adapter, self, *args, **kwargs)
        return nn.Module().load_state_dict({})  # The report that all keys matched.


def _load(stock: Callable, *args: Any, **kwargs: Any) -> PeftModel:
    """Call our `load_adapter` with the arguments meant for `stock`. It refuses those that it does not know."""
    given = signature(stock).bind_partial(*args, **kwargs).arguments
    given |= given.pop("kwargs", {})
    model, source = given.pop(next(iter(given))), given.pop("model_id")
    if given.pop("strict_adapter_check", "error") not in ("warn", "error"):
        raise ValueError("strict_adapter_check cannot be turned off: an adapter that does not fit is always refused")
    asked = {name for name, value in given.items() if value or name in _FALSE_IS_A_CHOICE} - _SAME_RESULT
    return load_adapter(model, source, **{name: given[name] for name in asked})


@cache
def install() -> None:
    stock_init, stock_load = PeftModel.__init__, PeftModel.from_pretrained.__func__
    stock_swap = hotswap.hotswap_adapter_from_state_dict

    @wraps(stock_init)
    def init(self: PeftModel, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        if isinstance(self.base_model, ExpertLoraModel) and isinstance(self.base_model.model, MoeShardModel):
            adopt(self, AdaptedModel)

    @wraps(stock_load)
    def from_pretrained(cls: type, model: Any, *args: Any, **kwargs: Any) -> PeftModel:
        # Stock would change the model before it has checked the adapter.
        if isinstance(model, MoeShardModel):
            with suppress(OtherMethodError):
                return _load(stock_load.__get__(cls), model, *args, **kwargs)
        return stock_load(cls, model, *args, **kwargs)

    @wraps(stock_swap)
    def swap(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if holds_our_model(model):
            raise NotImplementedError("To swap this model's adapter in place, call hf_moe_shard.load_adapter on it")
        stock_swap(model, *args, **kwargs)

    PEFT_TYPE_TO_TUNER_MAPPING[PeftType.LORA], hotswap.hotswap_adapter_from_state_dict = LoraDispatch, swap
    PeftModel.__init__, PeftModel.from_pretrained = init, classmethod(from_pretrained)
