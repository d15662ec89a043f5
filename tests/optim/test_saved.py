"""State that release 0.1.0 saved, and state that passes through `torch.distributed.checkpoint`."""

import copy
import functools
from pathlib import Path

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict as states

from blockscale import optim, te
from tests.support.lists import assert_close_lists, assert_same_lists, clones, set_grads

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

BF16 = torch.bfloat16
STORED = torch.load(Path(__file__).parents[1] / "data" / "optimizers-0.1.0.pt", weights_only=True)


def stored_optimizer(case, device):
    family, name = case["kind"].split(".")
    params = clones(case["params"], device)
    kind = getattr({"optim": optim, "te": te}[family], name)
    return params, kind([{"params": params[:2]}, {"params": params[2:]}], 5.0, **case["options"])


def check_resumes(case, params, optimizer):
    set_grads(params, case["grads"])
    optimizer.step()
    assert_close_lists(params, case["next_params"])


@pytest.mark.parametrize("name", STORED)
def test_stored_state_loads_whole_and_resumes(native, name):
    case = STORED[name]
    params, optimizer = stored_optimizer(case, native)
    optimizer.load_state_dict(case["state_dict"])
    for number, param in enumerate(params):
        saved = case["state_dict"]["state"].get(number, {})
        assert_same_lists([optimizer.state[param][key] for key in saved], saved.values())
    groups = zip(optimizer.param_groups, case["state_dict"]["param_groups"], strict=True)
    for group, saved in groups:
        for key in saved.keys() - {"params"}:
            is_tensor = isinstance(group[key], torch.Tensor)
            assert (group[key].cpu() if is_tensor else group[key]) == saved[key]
    check_resumes(case, params, optimizer)


@pytest.mark.parametrize("name", [name for name in STORED if " under " not in name])
def test_stored_state_resumes_from_a_distributed_checkpoint(tmp_path, name):
    case = STORED[name]
    checkpoint.save(copy.deepcopy(case["state_dict"]), checkpoint_id=tmp_path, no_dist=True)
    params, optimizer = stored_optimizer(case, "cpu")
    set_grads(params, case["grads"])
    optimizer.step()
    torch._foreach_copy_(params, case["params"])
    state = optimizer.state_dict()
    # A bf16 momentum had no count of its steps yet.
    planner = checkpoint.DefaultLoadPlanner(allow_partial_load=name == "SGD bf16 moments")
    checkpoint.load(state, checkpoint_id=tmp_path, planner=planner, no_dist=True)
    optimizer.load_state_dict(state)
    check_resumes(case, params, optimizer)


class Run:
    def __init__(self, kind, dtype, device, steps=0):
        self.model = torch.nn.Linear(32, 8, dtype=dtype, device=device)
        self.optimizer = kind(self.model.parameters(), lr=1e-3)
        self.train(steps)

    def train(self, steps):
        x = torch.linspace(-1, 1, 128).view(4, 32).to(self.model.weight)
        for _ in range(steps):
            self.model(x).float().square().mean().backward()
            for param in self.model.parameters():
                param.decoupled_grad = param.grad
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.model.zero_grad()

    def resume(self, other, folder, mode="sharded", partial=False):
        options = states.StateDictOptions(
            full_state_dict=mode == "full", flatten_optimizer_state_dict=mode == "flat"
        )

        def state_of(run):
            both = states.get_state_dict(run.model, run.optimizer, options=options)
            return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))

        state = state_of(other)
        if mode != "full":
            checkpoint.save(state, checkpoint_id=folder, no_dist=True)
            state, planner = state_of(self), checkpoint.DefaultLoadPlanner(True, True, partial)
            checkpoint.load(state, checkpoint_id=folder, planner=planner, no_dist=True)
        states.set_state_dict(self.model, self.optimizer, **copy.deepcopy(state), options=options)

    def weight(self):
        """With its extra bits."""
        param = self.model.weight.detach().float()
        master = self.optimizer.state[self.model.weight].get("master_param", param)
        if master.dtype == torch.int16:
            return (param.view(torch.int32) + master).view(torch.float32)
        return master


def resumed_weights(first, second, dtype, device, folder, *how):
    saver, loader = Run(first, dtype, device, 3), Run(second, dtype, device)
    loader.resume(saver, folder, *how)
    saver.train(2)
    loader.train(2)
    return [loader.weight()], [saver.weight()]


def built(kind, **options):
    return functools.partial(kind, **options)


every_mode = pytest.mark.parametrize("mode", ["sharded", "flat", "full"])
MASTERS, REMAINDERS = (
    built(optim.AdamW, master_weights=True),
    built(optim.AdamW, store_param_remainders=True),
)
TE_MASTERS = built(te.FusedAdam, master_weights=True)
TE_REMAINDERS = built(TE_MASTERS, store_param_remainders=True)


def grouped(params, lr):
    return optim.AdamW([{"params": params, "moment_dtype": BF16, "bias_correction": False}], lr)


EXACT = {
    "masters": MASTERS,
    "remainders": REMAINDERS,
    "stochastic AdamW": built(optim.AdamW, moment_dtype=BF16, stochastic_rounding=True),
    "options of a group": grouped,
    "dampened SGD": built(optim.SGD, momentum=0.9, dampening=0.5, master_weights=True),
    "stochastic SGD": built(optim.SGD, momentum=0.9, moment_dtype=BF16, stochastic_rounding=True),
    "te remainders": TE_REMAINDERS,
    "te capturable": built(TE_MASTERS, capturable=True),
    "te decoupled": built(TE_MASTERS, use_decoupled_grad=True),
    "te SGD": built(te.FusedSGD, momentum=0.9),
}


@every_mode
@pytest.mark.parametrize("kind", EXACT.values(), ids=EXACT)
def test_a_resume_is_exact(native, tmp_path, kind, mode):
    assert_same_lists(*resumed_weights(kind, kind, BF16, native, tmp_path, mode))


@every_mode
@pytest.mark.parametrize("order", [1, -1], ids=["from torch", "to torch"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("Adam", {"amsgrad": True}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ],
    ids=str,
)
def test_torchs_optimizers_and_ours_read_each_other(native, tmp_path, name, options, order, mode):
    kinds = [built(getattr(family, name), **options) for family in (torch.optim, optim)][::order]
    weights = resumed_weights(*kinds, torch.float32, native, tmp_path, mode)
    assert_close_lists(*weights, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "partial"),
    [(built(optim.AdamW, moment_dtype=BF16), False), (MASTERS, True), (REMAINDERS, True)],
    ids=["bf16 moments", "masters", "remainders"],
)
def test_torchs_checkpoint_starts_a_run_that_stores_its_state_otherwise(tmp_path, kind, partial):
    saver, loader = Run(torch.optim.AdamW, BF16, "cpu", 3), Run(kind, BF16, "cpu")
    loader.resume(saver, tmp_path, partial=partial)
    moments = [run.optimizer.state[run.model.weight]["exp_avg"] for run in (loader, saver)]
    assert torch.equal(moments[0].float(), moments[1].float())
    loader.optimizer.param_groups[0]["lr"] = 0
    loader.train(1)
    assert torch.equal(loader.weight(), saver.weight())


@pytest.mark.parametrize(
    ("first", "second", "mode"),
    [
        (REMAINDERS, MASTERS, "sharded"),
        (REMAINDERS, MASTERS, "flat"),
        (REMAINDERS, MASTERS, "full"),
        (MASTERS, REMAINDERS, "full"),
        (TE_REMAINDERS, TE_MASTERS, "sharded"),
    ],
)
def test_the_extra_bits_survive_a_change_of_form(native, tmp_path, first, second, mode):
    weights = resumed_weights(first, second, BF16, native, tmp_path, mode)
    assert_close_lists(*weights, rtol=1e-6, atol=0)


def test_masters_that_were_read_into_remainders_are_refused(tmp_path):
    with pytest.raises(ValueError, match="cut to integers"):
        resumed_weights(MASTERS, REMAINDERS, BF16, "cpu", tmp_path)


@pytest.mark.parametrize("kind", [MASTERS, TE_MASTERS])
def test_masters_that_are_whole_numbers_stay_masters(kind):
    param = torch.tensor([1, 256, 1024], dtype=BF16)
    optimizer, param.grad = kind([param], lr=0), torch.zeros_like(param)
    optimizer.step()
    optimizer.state[param]["master_param"][1:] += 1
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert optimizer.state[param]["master_param"].tolist() == [1, 257, 1025]


def test_the_optimizer_may_be_loaded_before_the_model():
    saver, loader = Run(REMAINDERS, BF16, "cpu", 3), Run(MASTERS, BF16, "cpu", 1)
    loader.optimizer.load_state_dict(saver.optimizer.state_dict())
    loader.model.load_state_dict(saver.model.state_dict())
    loader.optimizer.init_state()
    assert_close_lists([loader.weight()], [saver.weight()], rtol=2**-23, atol=0)
    assert loader.optimizer.state[loader.model.weight]["master_param"].dtype == torch.float32


def test_transformer_engines_count_of_steps_carries_over():
    theirs, ours = (torch.nn.Parameter(torch.ones(8)) for _ in range(2))
    source, target = te.FusedAdam([theirs], lr=0.1), optim.AdamW([ours])
    for _ in range(5):
        theirs.grad = torch.randn(8)
        source.step()
    target.load_state_dict(source.state_dict())
    ours.data, ours.grad = theirs.detach().clone(), theirs.grad
    source.step(), target.step()
    torch.testing.assert_close(ours, theirs)
