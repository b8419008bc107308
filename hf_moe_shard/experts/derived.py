"""Stock classes with one of our mixins in front, made on demand so that no family needs code of its own."""

from functools import cache
from typing import Any


class Mixin:
    stock_class: Any
    mixin_class: Any

    @classmethod
    def derived_name(cls, stock: type) -> str:
        return f"MoeShard{stock.__name__}"

    @classmethod
    def derived_attributes(cls, stock: type) -> dict[str, Any]:
        return {}

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _blank, (self.mixin_class, self.stock_class), self.__getstate__()


@cache
def derive(mixin: Any, stock: type) -> Any:
    attributes = {"__module__": mixin.__module__, "stock_class": stock, "mixin_class": mixin}
    return type(mixin.derived_name(stock), (mixin, stock), attributes | mixin.derived_attributes(stock))


def adopt(instance: Any, mixin: Any) -> Any:
    """Give a stock instance the mixin's behaviour, in place."""
    if not isinstance(instance, mixin):
        object.__setattr__(instance, "__class__", derive(mixin, instance.__class__))
    return instance


def _blank(mixin: Any, stock: type) -> Any:
    return object.__new__(derive(mixin, stock))


class Overlay:
    """Stands in for `target`, which is left as it is, with a few attributes of its own."""

    target: Any = None
    """What a copy has while it is being made."""

    def __init__(self, target: Any, **own: Any) -> None:
        for name, value in (own | {"target": target}).items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)
