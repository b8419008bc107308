import functools
import os

import hypothesis
import pytest
import torch

from hf_moe_shard.kernels import BACKEND_VARIABLE, backend_for

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.differing_executors],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "numba", "triton"])
def backend(request, monkeypatch):
    """Force each backend in turn. Triton runs on the GPU if there is one, else in its interpreter."""
    monkeypatch.setenv(BACKEND_VARIABLE, request.param)
    return backend_for(torch.device("cpu"))


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend.name == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family)` is the folder of a tiny model. Copy it before changing it."""
    from tests.families import write_checkpoint

    @functools.cache
    def make(family="qwen3_moe", **changes):
        return write_checkpoint(tmp_path_factory.mktemp("model") / family, family, **changes)

    return make
