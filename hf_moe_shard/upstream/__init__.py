"""The private names of other libraries that this package relies on, in one module per library."""

import re
from collections.abc import Callable
from functools import cached_property, wraps
from importlib import import_module
from inspect import getsource
from typing import Any


class Private:
    """A name in another library's `module` that the library does not promise to keep.

    Overriding a method or setting an attribute that has been renamed would do nothing, silently. So the first use
    checks that the module's source still has the name.
    """

    def __init__(self, module: str, name: str) -> None:
        self.module, self.expected = module, name

    @cached_property
    def name(self) -> str:
        if not re.search(rf"\b{self.expected}\b", getsource(import_module(self.module))):
            raise ImportError(
                f"hf_moe_shard needs {self.expected} in {self.module}, which the installed release lacks: "
                "install one that hf-moe-shard's requirements allow"
            )
        return self.expected

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module's function of this name."""
        return self.of(import_module(self.module))(*args, **kwargs)

    def of(self, owner: Any, *default: Any) -> Any:
        """Like `getattr`. A name that is there skips the check, which torch.compile could not trace."""
        return getattr(owner, self.expected if hasattr(owner, self.expected) else self.name, *default)

    def set(self, owner: Any, value: Any) -> None:
        setattr(owner, self.name, value)

    def override(self, method: Any) -> Any:
        """In a class body, make `method(self, stock, ...)` override this name. `stock` is the inherited method."""
        return _Override(self.name, method)


class _Override:
    def __init__(self, name: str, method: Any) -> None:
        self.name, self.method = name, method

    def __set_name__(self, owner: type, own_name: str) -> None:
        name, function = self.name, getattr(self.method, "__func__", self.method)

        @wraps(function)
        def hook(instance: Any, *args: Any, **kwargs: Any) -> Any:
            stock: Callable = getattr(super(owner, instance), name)
            return function(instance, stock, *args, **kwargs)

        delattr(owner, own_name)
        setattr(owner, name, classmethod(hook) if isinstance(self.method, classmethod) else hook)
