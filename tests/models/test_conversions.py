"""Checkpoints whose tensors Transformers joins, splits or transposes as it loads them."""

import torch
from transformers import AutoModelForImageTextToText

from tests import sweep
from tests.families import load, load_stock, logits_of


def test_stacks_that_need_no_transposing_get_none(tmp_path):
    sweep.write_stock("Qwen/Qwen3-VL-30B-A3B-Instruct", tmp_path)
    ours = load(tmp_path, expert_format="nf4")
    stock = load_stock(tmp_path, like=ours, auto=AutoModelForImageTextToText)
    torch.testing.assert_close(logits_of(ours), logits_of(stock), atol=1e-4, rtol=0)
