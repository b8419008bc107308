"""Stock classes with one of our mixins in front, made on demand so that no family needs code of its own."""

from functools import cache
from typing import Any


class Mixin:
    stock_class: type
    mixin_class: type

    @classmethod
    def derived_name(cls, stock: type) -> str:
        """Transformers and PEFT look classes up by name, so a derived class keeps its parent's."""
        return stock.__name__

    @classmethod
    def derived_attributes(cls, stock: type) -> dict[str, Any]:
        return {}

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _blank, (self.mixin_class, self.stock_class), self.__getstate__()


@cache
def derive(mixin: type[Mixin], stock: type) -> Any:
    attributes = {"__module__": stock.__module__, "stock_class": stock, "mixin_class": mixin}
    return type(mixin.derived_name(stock), (mixin, stock), attributes | mixin.derived_attributes(stock))


def adopt(instance: Any, mixin: type[Mixin]) -> Any:
    """Give a stock instance the mixin's behaviour, in place."""
    if not isinstance(instance, mixin):
        object.__setattr__(instance, "__class__", derive(mixin, type(instance)))  # type: ignore[arg-type]
    return instance


def _blank(mixin: type[Mixin], stock: type) -> Any:
    return object.__new__(derive(mixin, stock))  # type: ignore[arg-type]
