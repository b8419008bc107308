"""The real Granite. `make test-real` runs these; docs/architecture.md says how to give them llama.cpp and its files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import demo


@pytest.fixture(scope="session")
def adapter(tmp_path_factory):
    if given := os.environ.get("DEMO_ADAPTER"):
        return given
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run([sys.executable, demo.__file__, "--output", folder], check=True)
    return str(folder)


def _folder(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


@pytest.fixture
def ggufs():
    return _folder("GRANITE_GGUFS")


@pytest.fixture
def llama():
    programs = _folder("LLAMA_CPP_BIN")

    def run(name, *flags):
        command = [programs / f"llama-{name}", "-t", str(torch.get_num_threads()), *map(str, flags)]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)

    return run
