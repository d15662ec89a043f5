"""`FusedAdam` and `FusedSGD`, against torch's optimizers."""

import copy

import pytest
import torch
from torch.testing import assert_close

from blockscale import te
from blockscale.te import FusedAdam, FusedSGD


def param_and_fp32_copy(device, dtype=torch.float32):
    start = torch.randn(130, device=device).to(dtype)
    return torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.float().clone())


@pytest.mark.parametrize(
    ("ours", "extra", "theirs", "options"),
    [
        (FusedAdam, {}, torch.optim.AdamW, {}),
        (FusedAdam, {"capturable": True}, torch.optim.AdamW, {}),
        (FusedAdam, {"adam_w_mode": False}, torch.optim.Adam, {}),
        (FusedSGD, {}, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
        (FusedSGD, {}, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_follows_torch_under_a_scaler(native, ours, extra, theirs, options, unscale):
    p, q = param_and_fp32_copy(native)
    options = options | {"lr": 0.01, "weight_decay": 0.1}
    optimizer, peer = ours([p], **options, **extra), theirs([q], **options)
    scaler = torch.amp.GradScaler(native)
    for overflows in (True, False, True, False, False):
        q.grad = torch.randn_like(q)
        optimizer.zero_grad()
        scaler.scale((p * q.grad * (torch.inf if overflows else 1)).sum()).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if not overflows:
            assert torch.equal(p.grad, q.grad)
            peer.step()
    assert_close(p, q)
    assert scaler.get_scale() == 2**14
    if ours is FusedAdam:
        assert optimizer.param_groups[0]["step"] == 3
        assert set(optimizer.state[p]) == {"exp_avg", "exp_avg_sq"}


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop")
def test_an_fp16_gradient_that_underflows_when_unscaled_still_counts(native):
    param = torch.nn.Parameter(torch.ones(8, dtype=torch.float16, device=native))
    optimizer = FusedAdam([param], capturable=True, master_weights=True)
    scaler = torch.amp.GradScaler(native, init_scale=2.0**20)
    param.grad = scaler.scale(torch.full((8,), 2.0**-30, device=native)).half()
    scaler.step(optimizer)
    assert not param.grad.any()
    expected = torch.full((8,), 0.1 * 2.0**-30, device=native)
    assert_close(optimizer.state[param]["exp_avg"], expected, atol=0, rtol=1e-5)


@pytest.mark.parametrize("saved_with", [False, True])
def test_the_other_form_of_master_is_refused_by_its_option(saved_with):
    param, _ = param_and_fp32_copy("cpu", torch.bfloat16)
    saver, loader = (
        FusedAdam([param], master_weights=True, store_param_remainders=remainders)
        for remainders in (saved_with, not saved_with)
    )
    saver.initialize_state(param)
    with pytest.raises(TypeError, match=f"needs store_param_remainders={saved_with}"):
        loader.load_state_dict(saver.state_dict())


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("remainders", [False, True])
def test_masters_follow_torch_and_resume_exactly(native, remainders, capturable):
    options = {"master_weights": True, "use_decoupled_grad": True, "capturable": capturable}
    options["store_param_remainders"] = remainders
    p, q = param_and_fp32_copy(native, torch.bfloat16)
    optimizer, peer = FusedAdam([p], **options), torch.optim.Adam([q])
    for _ in range(2):
        p.decoupled_grad = q.grad = torch.randn_like(q)
        optimizer.step()
        peer.step()
    master = optimizer.get_unscaled_state(p, "master_param")
    if remainders:
        master = ((p.detach().view(torch.int16).int() << 16) + master).view(torch.float32)
    assert_close(master, q.detach())

    r = copy.deepcopy(p)
    resumed = FusedAdam([r], lr=5.0, **options)
    resumed.load_state_dict(optimizer.state_dict())
    r.decoupled_grad = p.decoupled_grad
    optimizer.step()
    resumed.step()
    assert_close((r, resumed.state[r]), (p, optimizer.state[p]), rtol=0, atol=0)
    optimizer.zero_grad()
    assert p.decoupled_grad is None


def test_sgd_resumes_exactly(native):
    p = param_and_fp32_copy(native, torch.bfloat16)[0]
    optimizer, p.grad = FusedSGD([p], 0.1, 0.9, dampening=0.5), torch.randn_like(p)
    optimizer.step()
    q = copy.deepcopy(p)
    resumed, q.grad = FusedSGD([q], 5.0), p.grad
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.step()
    resumed.step()
    assert_close((q, resumed.state[q]), (p, optimizer.state[p]), rtol=0, atol=0)


def test_bf16_moments_follow_torch(native):
    p, q = param_and_fp32_copy(native)
    dtypes = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
    optimizer, peer = FusedAdam([p], **dtypes), torch.optim.Adam([q])
    for _ in range(3):
        p.grad = q.grad = torch.randn_like(p)
        optimizer.step()
        peer.step()
    assert {state.dtype for state in optimizer.state[p].values()} == {torch.bfloat16}
    assert_close(p, q, rtol=0, atol=2e-5)


@pytest.mark.slow
def test_dtensors_are_updated_in_their_shards(one_rank):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh, (plain, q) = init_device_mesh("cpu", (1,)), param_and_fp32_copy("cpu")
    p = torch.nn.Parameter(distribute_tensor(plain.detach(), mesh, [Shard(0)]))
    q.grad = torch.randn_like(q)
    p.grad = distribute_tensor(q.grad, mesh, [Shard(0)])
    norm, _ = te.multi_tensor_applier(te.multi_tensor_l2norm, None, [[p.grad]], False)
    FusedAdam([p], master_weights=True).step()
    torch.optim.Adam([q]).step()
    assert_close((p.full_tensor(), norm[0]), (q, q.grad.norm()))


def test_state_accessors():
    p, value = param_and_fp32_copy("cpu")[0], torch.randn(130)
    optimizer = FusedAdam([p], exp_avg_dtype=torch.bfloat16, master_weights=True)
    optimizer.initialize_state(p, False)
    optimizer.set_scaled_state(p, "exp_avg", value)
    assert_close(optimizer.get_unscaled_state(p, "exp_avg"), value.bfloat16().float())
    assert_close(optimizer.get_unscaled_state(p, "master_param"), p.detach())
    assert copy.deepcopy(optimizer).exp_avg_dtype == torch.bfloat16
    with pytest.raises(ValueError, match="exp_avg must have shape"):
        optimizer.set_scaled_state(p, "exp_avg", value[:1])


@pytest.mark.cuda
def test_a_captured_step_advances():
    p, q = param_and_fp32_copy("cuda")
    p.grad = q.grad = torch.randn_like(p)
    optimizer, peer = FusedAdam([p], capturable=True), torch.optim.Adam([q])
    optimizer.step()
    peer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(2):
        graph.replay()
        peer.step()
    assert_close(p, q)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("amsgrad", True),
        ("exp_avg_dtype", torch.float16),
        ("exp_avg_sq_dtype", torch.uint8),
        ("master_weight_dtype", torch.float16),
    ],
)
def test_unsupported_options(option, value):
    with pytest.raises(NotImplementedError, match=option):
        FusedAdam(param_and_fp32_copy("cpu"), **{option: value})


def test_quantized_parameters_are_refused():
    param = te.MXFP8Quantizer(te.DType.kFloat8E4M3).make_empty((32, 32), device="cpu")
    with pytest.raises(NotImplementedError, match="quantized parameters"):
        FusedSGD([param], 0.1)
