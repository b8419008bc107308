"""Files that each release saved still open, and give what they gave."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_moe_shard import load_adapter
from tests.families import load, logits_of
from tests.released.write import classifier_on, run_on, scores_of
from tests.runs import read_weights, train


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def release(request):
    return request.param


def test_a_packed_model_and_a_classifiers_adapter(release):
    classifier = load_adapter(classifier_on(release / "packed"), release / "classifier")
    outputs = {"logits": logits_of(load(release / "packed"))[0, :4], "scores": scores_of(classifier)}
    torch.testing.assert_close(outputs, load_file(release / "outputs.safetensors"))


def test_a_checkpoint_resumes_to_the_same_adapter(release, tmp_path):
    train(run_on(release / "packed", tmp_path, resume=str(release / "checkpoint-2")))
    torch.testing.assert_close(read_weights(tmp_path / "final"), read_weights(release / "adapter"))
