"""A user's whole job on a second device, and what it costs in launches and waits."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_moe_shard import MoeShardConfig, load_adapter
from tests import stand_in
from tests.families import adapt, batch, load
from tests.stand_in import DEVICE


def load_there(folder, dtype=torch.float32, **options):
    config = MoeShardConfig.from_pretrained(folder, **options)
    return AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype, device_map={"": DEVICE})


def there(inputs):
    return {name: value.to(DEVICE) for name, value in inputs.items()}


def _plays_by_cudas_rules():
    before, x = stand_in.held_bytes(), torch.arange(256.0).to(DEVICE)
    assert stand_in.held_bytes() == before + 1024
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(256)
    with stand_in.recording() as log:
        assert (x[2:] * 2)[1].item() == 6
    assert log.launches == ["mul", "_local_scalar_dense"]
    assert len(log.waits) == 1
    del x
    assert stand_in.held_bytes() == before


def test_the_stand_in_plays_by_cudas_rules():
    stand_in.run(_plays_by_cudas_rules)


def _job(folder, output):
    model = adapt(load_there(folder, expert_format="nf4")).train()
    model.save_pretrained(output)
    model.gradient_checkpointing_enable()
    twin = load_adapter(load(folder, expert_format="nf4"), output, is_trainable=True).train()
    losses = model(**there(batch())).loss, twin(**batch()).loss
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(losses[0].cpu(), losses[1])
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        if theirs.requires_grad:
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=1e-3, atol=1e-5)
    prompt, options = batch(1)["input_ids"], {"max_new_tokens": 4, "do_sample": False}
    assert (
        model.eval().generate(prompt.to(DEVICE), **options).tolist() == twin.eval().generate(prompt, **options).tolist()
    )


def test_a_job_gives_the_cpus_results(checkpoint, tmp_path):
    stand_in.run(_job, checkpoint(), str(tmp_path))
