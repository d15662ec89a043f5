"""Recipes, and the contexts that apply them."""

import dataclasses
import pickle

import pytest
import torch

import blockscale as bs
from blockscale import te
from blockscale.te.recipes import as_planned
from tests.support.te_modules import RECIPES

STATE = te.FP8GlobalStateManager


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_is_one_of_nn(name):
    recipe = RECIPES[name]()
    assert as_planned(recipe) == bs.nn.get_recipe(name)
    assert as_planned(recipe) is as_planned(RECIPES[name]())
    assert pickle.loads(pickle.dumps(recipe)) == recipe


OPTIONS = [
    ("fp8_delayed", {"margin": 2, "amax_history_len": 4}, {"margin": 2, "history": 4}),
    ("fp8_delayed", {"amax_compute_algo": "most_recent"}, {"algorithm": "most_recent"}),
    ("fp8", {"fp8_format": te.Format.E4M3}, {"gradient": "fp8"}),
    (
        "fp8",
        {"use_power_2_scales": True},
        {"input": "fp8:pow2", "weight": "fp8:pow2", "gradient": "fp8_e5m2:pow2"},
    ),
    ("mxfp8", {"fp8_format": te.Format.HYBRID}, {"gradient": "mxfp8_e5m2"}),
    ("mxfp8", {"enable_2d_quantization": True}, {"weight": "mxfp8_32x32"}),
    ("fp8_block", {"w_block_scaling_dim": 1}, {"weight": "fp8_1x128"}),
    ("nvfp4", {"disable_rht": True}, {"hadamard": False}),
    ("nvfp4", {"disable_stochastic_rounding": True}, {"stochastic": False}),
    ("nvfp4", {"disable_2d_quantization": True}, {"weight": "nvfp4"}),
]


@pytest.mark.parametrize(("name", "options", "changes"), OPTIONS)
def test_options_reach_the_casts(name, options, changes):
    assert as_planned(RECIPES[name](**options)) == bs.nn.get_recipe(name).replace(**changes)


def test_the_environment_gives_defaults(monkeypatch):
    monkeypatch.setenv("NVTE_FP8_BLOCK_SCALING_FP32_SCALES", "1")
    assert as_planned(te.Float8BlockScaling()).weight.scale_rule == "exact"


def test_a_subclass_may_pass_keywords_of_other_releases():
    class Client(te.DelayedScaling):
        def __init__(self):
            super().__init__(margin=1, interval=1, override_linear_precision=(False,) * 3)

    assert dataclasses.asdict(Client()) == dataclasses.asdict(te.DelayedScaling(1))
    assert Client.delayed() and Client.float8_per_tensor_scaling() and not Client.mxfp8()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fp8", {"fp8_format": te.Format.E5M2}),
        ("fp8_delayed", {"amax_compute_algo": "mean"}),
        ("fp8_block", {"x_block_scaling_dim": 2}),
        ("nvfp4", {"nvfp4_4over6": "some"}),
    ],
)
def test_a_bad_value_is_named(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RECIPES[name](**options)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (te.CustomRecipe(qfactory=print), "CustomRecipe"),
        (te.DelayedScaling(amax_compute_algo=max), "amax_compute_algo"),
        (te.MXFP8BlockScaling(backward_override="dequantized"), "backward_override"),
    ],
)
def test_what_is_lacking_is_refused_at_its_use(recipe, cause):
    with te.autocast(False, recipe=recipe):
        assert STATE.get_fp8_recipe() is recipe
    with pytest.raises(NotImplementedError, match=cause), te.autocast(recipe=recipe):
        pass
    assert not STATE.is_fp8_enabled()


def test_an_inner_context_replaces_all_settings_until_it_ends():
    recipe, group = te.NVFP4BlockScaling(), object()
    with te.autocast(recipe=recipe, amax_reduction_group=group) as outer:
        assert [STATE.is_first_fp8_module(), STATE.is_first_fp8_module()] == [True, False]
        with pytest.raises(KeyError), te.autocast(False, calibrating=True):
            assert not STATE.is_fp8_enabled() and STATE.is_fp8_calibration()
            assert STATE.get_fp8_recipe() == te.get_default_recipe()
            assert STATE.get_fp8_group() is None and not STATE.is_first_fp8_module()
            raise KeyError
        assert STATE.get_fp8_recipe() is recipe and STATE.get_fp8_group() is group
        with pytest.raises(RuntimeError, match="more than once"), outer:
            pass
        assert STATE.is_fp8_enabled()
    assert not STATE.is_fp8_enabled()


def test_the_old_names_warn_and_work():
    recipe = te.MXFP8BlockScaling()
    with pytest.deprecated_call(), te.fp8_autocast(fp8_recipe=recipe):
        assert STATE.get_fp8_recipe() is recipe
    with pytest.deprecated_call(), te.fp8_model_init(recipe=recipe):
        assert STATE.with_fp8_parameters() and not STATE.is_fp8_enabled()
    assert not STATE.with_fp8_parameters()


def test_every_recipe_is_available():
    assert te.is_nvfp4_available() is True
    assert te.is_mxfp8_available(return_reason=True) == te.check_fp8_support() == (True, "")
    assert (te.get_device_compute_capability() > (0, 0)) == torch.cuda.is_available()


@pytest.mark.parametrize("context", [te.autocast, te.quantized_model_init])
def test_a_recipe_in_place_of_enabled_is_an_error(context):
    with pytest.raises(TypeError, match="pass the recipe by"), context(te.NVFP4BlockScaling()):
        pass
