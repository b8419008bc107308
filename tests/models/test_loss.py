import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from hf_moe_shard import ExpertLoraConfig
from hf_moe_shard.kernels import LogitTransform
from hf_moe_shard.models import loss
from tests import sweep
from tests.families import VOCABULARY, adapt, batch, load, load_stock


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", {"cpu": 1})
    monkeypatch.setattr(loss, "MIN_CHUNK_TOKENS", 4)


class LogitRows(TorchDispatchMode):
    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.shape[-1:] == (VOCABULARY,):
            self.most = max(self.most, out.numel() // VOCABULARY)
        return out


def test_only_a_chunk_of_logits_ever_exists(checkpoint):
    model = adapt(load(checkpoint("granitemoe"), expert_format="nf4")).train()
    with LogitRows() as rows:
        model(**batch()).loss.backward()
    assert rows.most == 4


@pytest.mark.parametrize("skip_logits", [True, False])
def test_smoothing_ignore_index_and_a_head_bias(checkpoint, skip_logits):
    ours, stock = load(checkpoint("granitemoe")), load_stock(checkpoint("granitemoe"))
    for model in (ours, stock):
        model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, VOCABULARY))
    ids = batch()["input_ids"]
    ignored = int(ids[0, 4])
    out = ours(ids, labels=ids, ignore_index=ignored, label_smoothing=0.2, skip_logits=skip_logits)
    expected = F.cross_entropy(stock(ids).logits[:, :-1].mT, ids[:, 1:], ignore_index=ignored, label_smoothing=0.2)

    torch.testing.assert_close(out.loss, expected)
    assert out.num_tokens == (ids[:, 1:] != ignored).sum()
    torch.testing.assert_close(out.loss_sum, expected * out.num_tokens)
    grads = [torch.autograd.grad(x, list(m.parameters())) for x, m in ((out.loss, ours), (expected, stock))]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("total", [None, 0])
def test_no_labels_give_zero_loss_and_gradients(checkpoint, total):
    model, inputs = adapt(load(checkpoint()), target_router=True).train(), batch()
    inputs["labels"][:] = -100
    out = model(**inputs, num_items_in_batch=total, output_router_logits=True)
    out.loss.backward()
    assert out.loss == 0
    assert not any(p.grad.any() for p in model.parameters() if p.requires_grad)


def test_the_auxiliary_loss_does_not_grow_with_accumulation(checkpoint):
    model = load(checkpoint(), output_router_logits=True).train()
    whole = model(**batch())
    parts = [model(**batch(), num_items_in_batch=4 * whole.num_tokens).loss for _ in range(4)]
    assert whole.loss > whole.loss_sum / whole.num_tokens + 0.1
    torch.testing.assert_close(sum(parts), whole.loss)


def test_logits_reach_whoever_asks(checkpoint):
    model, inputs = load(checkpoint("granitemoe")).train(), batch()
    expected = load_stock(checkpoint("granitemoe"))(**inputs).logits
    for logits in (model(**inputs).logits, model(**inputs)["logits"], model(**inputs, return_dict=False)[1]):
        torch.testing.assert_close(logits, expected)
    assert "logits" in model.eval()(**inputs)


@pytest.mark.parametrize("label", [VOCABULARY, -3])
def test_a_label_outside_the_vocabulary(checkpoint, label):
    inputs = batch()
    inputs["labels"][1, 2] = label
    with pytest.raises(ValueError, match="token ids below 131"):
        load(checkpoint()).train()(**inputs)


def test_the_familys_transform_is_recognised_or_refused():
    probe = torch.tensor([[loss._PROBE * 2]])
    assert loss.fit_transform(torch.tanh(probe * 0.5 / 30) * 30) == pytest.approx(LogitTransform(0.5, 30))
    with pytest.raises(NotImplementedError, match=r"^head: .*skip_logits=False"):
        loss.fit_transform(probe.clamp(-5, 5))


@pytest.mark.parametrize(("names", "dropout"), [(["default"], 0.3), (["default", "second"], 0.0)])
def test_a_head_with_dropout_or_two_adapters(checkpoint, names, dropout):
    head_only = {"target_modules": ["lm_head"], "target_parameters": [], "lora_dropout": dropout}
    model, inputs = adapt(load(checkpoint()), **head_only).train(), batch()
    model.add_adapter("second", ExpertLoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **head_only))
    model.base_model.set_adapter(names)
    model.get_input_embeddings().requires_grad_()
    leaves, results = [p for p in model.parameters() if p.requires_grad], []
    for skip_logits in (True, False):
        torch.manual_seed(1)
        # With every position labelled, both ways draw one mask.
        value = model(inputs["input_ids"], shift_labels=inputs["input_ids"], skip_logits=skip_logits).loss
        results.append((value, torch.autograd.grad(value, leaves)))
    torch.testing.assert_close(*results)


def test_skipped_logits_are_where_stock_has_them_and_as_they_were_then(checkpoint):
    model = adapt(load(checkpoint()), target_modules=["lm_head"]).train()
    with torch.no_grad(), model.disable_adapter():
        outputs = [model(**batch(), use_cache=False) for _ in range(3)]
    stock = load_stock(checkpoint()).train()(**batch(), use_cache=False)
    assert outputs[0][0] is outputs[0].loss and "logits" not in dict(outputs[0].items())
    for logits in (outputs[0][1], outputs[1].get("logits"), outputs[2].to_tuple()[-1]):
        torch.testing.assert_close(logits, stock[1])
        assert not logits.requires_grad


@pytest.mark.parametrize("lora", [None, {"target_modules": ["lm_head"]}], ids=["whole", "lora"])
def test_logits_read_after_the_optimizers_step_are_those_of_the_forward(checkpoint, lora):
    model = adapt(load(checkpoint()), **lora) if lora else load(checkpoint())
    before, output = model.eval()(**batch()).logits.detach(), model.train()(**batch())
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    torch.testing.assert_close(output.logits, before)
    assert (model.eval()(**batch()).logits - before).abs().max() > 0.01


def test_a_call_made_while_another_is_under_way_gets_its_own_loss(checkpoint):
    """As a second thread's would."""
    model, stock, found = load(checkpoint()).train(), load_stock(checkpoint()), []

    def interrupt(*_):
        handle.remove()
        found.append(model(**batch(seed=1)).loss)

    handle = model.model.norm.register_forward_hook(interrupt)
    found.append(model(**batch()).loss)
    torch.testing.assert_close(found, [stock(**batch(seed=seed)).loss for seed in (1, 0)])


def test_a_family_that_cuts_its_padded_vocabulary(tmp_path):
    config = sweep.shrink(AutoConfig.for_model("inkling_text"))
    config.vocab_size, config.unpadded_vocab_size = VOCABULARY + 29, VOCABULARY
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    models = load(tmp_path).train(), load_stock(tmp_path).train()
    ours, stock = (model(**batch(), use_cache=False) for model in models)
    assert stock.logits.shape[-1] == VOCABULARY
    torch.testing.assert_close((ours.loss, ours.logits), (stock.loss, stock.logits))
    torch.testing.assert_close(
        *(torch.autograd.grad(out.loss, m.lm_head.weight) for out, m in zip((ours, stock), models, strict=True))
    )
