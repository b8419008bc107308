import pkgutil
from importlib import import_module

import pytest
from transformers import Trainer

from hf_moe_shard import upstream
from hf_moe_shard.upstream import Private


def declared():
    for module in pkgutil.iter_modules(upstream.__path__):
        names = vars(import_module(f"{upstream.__name__}.{module.name}"))
        groups = (value if isinstance(value, tuple) else [value] for value in names.values())
        yield from (value for group in groups for value in group if isinstance(value, Private))


def test_the_installed_libraries_have_every_private_name():
    assert [private.name for private in declared()] == [private.expected for private in declared()]


@pytest.mark.parametrize("use", [lambda p: p.override(print), lambda p: p.set(p, 1), lambda p: p.of(Trainer, None)])
def test_a_renamed_one_is_an_error_that_names_it(use):
    with pytest.raises(ImportError, match=r"_save_checkpoint_v2 in transformers\.trainer"):
        use(Private("transformers.trainer", "_save_checkpoint_v2"))


def test_an_override_is_called_under_the_private_name_and_reaches_the_inherited_method():
    class Stock:
        def _save_checkpoint(self, step):
            return f"saved {step}"

    class Ours:
        @Private("transformers.trainer", "_save_checkpoint").override
        def save(self, stock, step):
            return stock(step + 1).upper()

    class Both(Ours, Stock):
        pass

    assert Both()._save_checkpoint(1) == "SAVED 2"
