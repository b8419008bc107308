"""The family sweep, on the configs of published models."""

import pytest
from transformers import AutoConfig

from tests import sweep
from tests.small_configs import published_config, small_config

CANNOT_PACK = {"minimax_m3_vl_text", "glm_moe_dsa", "deepseek_v32", "deepseek_v4", "nemotron_h"}


@pytest.fixture(scope="module", params=sweep.PUBLISHED)
def saved(request, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("published") / "model")
    return folder, sweep.write_stock(request.param, folder)


@pytest.fixture(scope="module")
def pair(saved):
    return sweep.adapted_pair(*saved, "nf4")


def test_float_experts(saved):
    sweep.compare(sweep.padded_step, *sweep.adapted_pair(*saved, "float"))


@pytest.mark.parametrize("call", sweep.CALLS)
def test_nf4_experts(pair, call):
    if not sweep.compare(call, *pair):
        pytest.skip("stock cannot make this call")


def test_packed_documents_are_kept_apart_or_refused(pair):
    family = pair[1].config.get_text_config().model_type
    assert sweep.packing(*pair) == ("refused" if family in CANNOT_PACK else "isolated")


@pytest.mark.parametrize("repo", sweep.PUBLISHED)
def test_shrinking_keeps_every_kind_of_layer(repo):
    published = AutoConfig.for_model(**published_config(repo)).get_text_config()
    small = small_config(repo).get_text_config()
    for name in ("layer_types", "mlp_layer_types", "indexer_types"):
        assert set(getattr(small, name, None) or ()) == set(getattr(published, name, None) or ())
