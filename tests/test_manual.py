"""The manual's snippets and the examples, with a tiny model in Granite's place."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_moe_shard.cli import main
from tests.families import adapt, load, load_stock
from tests.gguf_files import wide, write_gguf

ROOT = Path(__file__).parents[1]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SNIPPET = re.compile(r"(?<!-->\n)^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    "README",
    "docs/memory",
    *(f"docs/{name}" for name in ("fine-tuning", "data", "several-gpus", "formats", "gguf", "adapters", "decoding")),
]


@pytest.fixture
def tiny(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return checkpoint("granitemoe")


@pytest.mark.parametrize("page", PAGES)
def test_snippets(page, tiny, checkpoint):
    Path("train.jsonl").write_text("\n".join(json.dumps({"text": f"Example {n}"}) for n in range(16)))
    adapt(load(tiny, expert_format="nf4")).save_pretrained("trained")
    write_gguf(checkpoint(**wide("qwen3_moe")), Path())
    snippets, names = SNIPPET.findall((ROOT / f"{page}.md").read_text().replace(GRANITE, tiny)), {}
    assert snippets
    for language, code in snippets:
        if language == "python":
            exec(code, names)
            continue
        for program, *words in (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()):
            if program == "hf-moe-shard":
                main(words)
            elif program != "make":
                assert program == "torchrun"
                subprocess.run([sys.executable, "-m", "torch.distributed.run", *words], check=True)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


@pytest.fixture
def example(tiny, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", tiny])
    monkeypatch.syspath_prepend(ROOT / "examples")
    return lambda name: runpy.run_path(str(ROOT / f"examples/{name}.py"))


def test_packed_documents(example):
    names = example("packed_documents")
    assert names["after"] < names["before"]


def test_classification(example):
    names = example("classification")
    # The scores, because a tiny model may well give every request the same label.
    torch.testing.assert_close(names["reloaded"], names["trained"])


def test_switch_learns_to_reverse(example):
    assert example("encoder_decoder")["right"] >= 90


@torch.no_grad()
def test_candidates(example, tiny):
    names = example("candidates")
    stock = load_stock(tiny, like=names["model"])
    ids = names["tokenizer"]("The capital of France is", return_tensors="pt").input_ids
    for _ in range(3):
        top = stock(ids).logits[:, -1].log_softmax(-1).topk(4)
        ids = torch.cat([ids, top.indices[:, 1:2]], dim=1)
    torch.testing.assert_close(tuple(names["top"]), (top.indices, top.values))
