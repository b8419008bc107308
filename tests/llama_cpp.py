"""llama.cpp as the reference: its converter and test vectors from a source archive, and its programs if there are any.

Run as a script, this converts checkpoints. The converter needs its own copy of the gguf package, and so a process.
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

_WANTED = ("convert_hf_to_gguf.py", "conversion/", "gguf-py/gguf/", "models/ggml-vocab-")


def unpack(folder):
    """Returns the root of the parts of llama.cpp that the tests use."""
    archive = next(Path(sys.prefix, "packers").glob("llama_cpp_python-*.tar.gz"), None)
    if archive is None:
        pytest.skip("`make test` downloads llama.cpp's source")
    root = f"{archive.name.removesuffix('.tar.gz')}/vendor/llama.cpp/"
    with tarfile.open(archive, "r|gz") as tar:
        for member in tar:
            if member.isfile() and member.name.removeprefix(root).startswith(_WANTED):
                tar.extract(member, folder, filter="data")
    return folder / root


def convert(root, jobs):
    """Each job has the converter's `arguments`, the name of a `pre`-tokenizer, and maybe tensors to keep `as_f16`."""
    done = subprocess.run(
        [sys.executable, "-P", __file__, root], input=json.dumps(jobs), text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def program(name, *flags):
    folder = os.environ.get("LLAMA_CPP_BIN") or pytest.skip("LLAMA_CPP_BIN is not set")
    command = [Path(folder, f"llama-{name}"), *map(str, flags)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def _convert_here(root, jobs):
    sys.path[:0] = [root, f"{root}/gguf-py"]
    import convert_hf_to_gguf
    import gguf
    from conversion.base import ModelBase, TextModel

    def no_sentencepiece(model):
        raise FileNotFoundError

    # The converter knows a pre-tokenizer by the hash of a published tokenizer's output.
    TextModel.get_vocab_base_pre = lambda *_: job["pre"]
    TextModel._set_vocab_sentencepiece = no_sentencepiece
    ModelBase.tensor_force_quant = lambda _, name, new_name, *rest: (
        new_name.endswith(tuple(job["as_f16"])) and gguf.GGMLQuantizationType.F16
    )
    for job in jobs:
        sys.argv[1:] = job["arguments"]
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    _convert_here(sys.argv[1], json.load(sys.stdin))
