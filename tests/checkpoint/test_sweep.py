"""A sample of sweeps/transformers_sweep.py: each output is right in transformers, or refused."""

import ast
import importlib
import random
from pathlib import Path

import pytest

from blockscale.checkpoint.loaders.transformers import model_tables

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
#: Architectures that once loaded wrongly, with their verdicts in `fp8_row` and `nvfp4`.
ONCE_WRONG = {
    kind: marks
    for marks, kinds in (
        ("rr", "falcon gpt_bigcode gte jina_embeddings_v3 llama4_text mamba modernbert"),
        ("rr", "nomic_bert qwen4 swin t5 vit zamba2"),
        ("r-", "deepseek_v3 mixtral olmo_hybrid qwen3_moe"),
        ("--", "deimv2 dinov2 gpt_oss hrm_text qwen3_vl_moe_text"),
    )
    for kind in kinds.split()
}
SAMPLE_SIZE = 12


@pytest.fixture
def sweep():
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("transformers", minversion="5.27")
    return importlib.import_module("transformers_sweep")


def verdicts(sweep, source):
    return [sweep.verdict(source, to) for to in ("fp8_row", "nvfp4")]


@pytest.mark.parametrize("kind", ONCE_WRONG)
def test_architectures_that_once_loaded_wrongly(kind, sweep, tmp_path):
    expected = [sweep.RIGHT if mark == "r" else sweep.REFUSED for mark in ONCE_WRONG[kind]]
    assert verdicts(sweep, sweep.source_of(kind, tmp_path)) == expected


@pytest.mark.parametrize("number", range(SAMPLE_SIZE))
def test_a_sample_of_the_others(number, sweep, tmp_path):
    others = sorted(sweep.tiny_models.architectures().keys() - ONCE_WRONG)
    kind = random.Random(0).sample(others, SAMPLE_SIZE)[number]
    source = sweep.tiny_source(kind, tmp_path) or pytest.skip("it has no tiny model")
    assert set(verdicts(sweep, source)) <= {sweep.RIGHT, sweep.REFUSED, sweep.NOTHING}, kind


@pytest.mark.parametrize(
    ("kind", "to", "options"),
    [
        ("vit", "mxfp8", {"exclude": "layer.0"}),
        ("gte", "fp8", {}),
        ("qwen3_moe", "fp8_row", {"exclude": "layers.0"}),
        ("llama", "mxfp6", {"activations": True}),
        ("bert", "fp8_128x128", {"dialect": "deepseek"}),
    ],
)
def test_other_options(kind, to, options, sweep, tmp_path):
    sweep.tiny_models.build(kind).save_pretrained(tmp_path)
    assert sweep.verdict(tmp_path, to, **options) == sweep.RIGHT


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "nemotron_h"])
def test_experts_saved_in_3d(kind, sweep, tmp_path):
    sweep.tiny_models.build(kind).save_pretrained(tmp_path, save_original_format=False)
    assert sweep.verdict(tmp_path, "mxfp4") == sweep.RIGHT


def test_the_sweep_sees_a_wrong_output(sweep, tmp_path):
    source = sweep.source_of("qwen3_moe", tmp_path)
    assert sweep.verdict(source, "nvfp4", loaders="vllm").startswith("wrong")


def test_the_tables_cover_the_installed_release(sweep):
    """If not, run sweeps/transformers_tables.py."""
    import transformers_tables

    found = transformers_tables.from_source()
    for layers, kinds in found.pop("merges_experts").items():
        assert set(kinds) <= set(model_tables()["merges_experts"][layers])
    for table, kinds in found.items():
        assert set(kinds) <= set(model_tables()[table])
    for kind, rules in transformers_tables.rearranged().items():
        assert rules.items() <= model_tables()["rearranged"][kind].items()


def test_the_scripts_import_names_that_exist():
    """Those for vLLM run in no test."""
    for script in (Path(__file__).parents[2] / "sweeps").glob("*.py"):
        for node in ast.walk(ast.parse(script.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("blockscale"):
                exec(ast.unparse(node), {})
