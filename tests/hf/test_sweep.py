"""A sample of sweeps/loading_sweep.py: each architecture loads, casts and saves rightly."""

import importlib
import random

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
#: Splits, joins, permutations, shared layers, tensors in fp32, and experts in each form.
UNUSUAL = (
    *("deepseek_v4", "deimv2", "dinov2", "gpt_oss", "gte", "hrm_text", "kimi_k25", "mamba"),
    *("minimax_m3_vl", "mixtral", "qwen3_vl_moe", "qwen3_vl_moe_text", "rwkv", "zamba2"),
)
SAMPLE_SIZE = 10


@pytest.fixture
def sweep():
    pytest.importorskip("transformers", minversion="5.27")
    return importlib.import_module("loading_sweep")


@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_architectures(kind, sweep, tmp_path):
    source = sweep.transformers_sweep.source_of(kind, tmp_path)
    assert sweep.verdict(source, "nvfp4") == sweep.RIGHT


@pytest.mark.parametrize("number", range(SAMPLE_SIZE))
def test_a_sample_of_the_others(number, sweep, tmp_path):
    others = sorted(sweep.tiny_models.architectures().keys() - UNUSUAL)
    kind = random.Random(1).sample(others, SAMPLE_SIZE)[number]
    source = sweep.transformers_sweep.tiny_source(kind, tmp_path) or pytest.skip("no tiny model")
    for to in ("nvfp4", "fp8_128x128"):
        assert not (found := sweep.verdict(source, to)).startswith("wrong"), (kind, found)


def test_the_sweep_sees_rows_in_a_wrong_order(sweep, tmp_path, monkeypatch):
    from blockscale.hf import conversions

    take = conversions.take_rows
    monkeypatch.setattr(conversions, "take_rows", lambda n, ws, rows: take(n, ws, rows.flip(0)))
    source = sweep.transformers_sweep.source_of("gte", tmp_path)
    assert sweep.verdict(source, "nvfp4").startswith("wrong: loading")
