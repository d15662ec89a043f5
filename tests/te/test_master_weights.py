import copy
import itertools

import pytest
import torch
import torch.distributed as dist

import blockscale.te as te

E4M3, SHAPE = te.DType.kFloat8E4M3, (160, 256)


def delayed(device):
    return te.Float8Quantizer(
        torch.full((1,), 9.0, device=device), torch.zeros(1, device=device), E4M3
    )


QUANTIZERS = {
    "delayed": delayed,
    "current": lambda device: te.Float8CurrentScalingQuantizer(E4M3, device),
    "blockwise": lambda _: te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True),
    "mxfp8": lambda _: te.MXFP8Quantizer(E4M3),
    "mxfp8_2d": lambda _: te.MXFP8Quantizer(E4M3, with_2d_quantization=True),
    "nvfp4": lambda _: te.NVFP4Quantizer(with_2d_quantization=True),
}


def random_weight(device="cpu"):
    """Its blocks have different maxima."""
    return (torch.randn(SHAPE) * torch.rand(SHAPE[0], 1) * torch.rand(SHAPE[1]) * 9).to(device)


def assert_same_buffers(got, expected):
    for name in expected._BUFFERS:
        assert torch.equal(getattr(got, name), getattr(expected, name)), name


def gathered_buffers(weight):
    if isinstance(weight, te.MXFP8Tensor):
        return [weight._rowwise_data, weight._columnwise_data]
    return [weight._data if isinstance(weight, te.Float8Tensor) else weight._rowwise_data]


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_whole_master_is_cast_as_by_the_quantizer(native, name, manual):
    quantizer, master = QUANTIZERS[name](native), random_weight(native)
    weight = quantizer(random_weight(native).bfloat16())
    addresses = [buffer.data_ptr() for buffer in weight._present_buffers()]
    te.quantize_master_weights([weight], [master.view(-1)], [0], None, None, manual)
    assert weight._has(0) == (manual or "mxfp8" in name)
    te.post_all_gather_processing(weight)
    assert_same_buffers(weight, quantizer(master.bfloat16()))
    assert not manual or addresses == [buffer.data_ptr() for buffer in weight._present_buffers()]


def _cast_shards(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    size = SHAPE[0] * SHAPE[1]
    for (name, make), cut, apart in itertools.product(QUANTIZERS.items(), (9010, size), (0, 1)):
        torch.manual_seed(0)
        quantizer, master = make("cpu"), random_weight()
        weight = quantizer(torch.ones(SHAPE, dtype=torch.bfloat16))
        parts, in_a_byte = [slice(0, cut), slice(cut, size)], 2 if name == "nvfp4" else 1
        shard = master.view(-1)[parts[rank]]
        codes = [
            [buffer.view(-1)[p.start // in_a_byte : p.stop // in_a_byte] for p in parts]
            for buffer in gathered_buffers(weight)
        ]
        outs = tuple(torch.empty_like(each[rank]) for each in codes)
        arguments = ([shard], [parts[rank].start]) if len(shard) else ([None], [None])
        te.cast_master_weights_to_fp8([weight], *arguments, None, [outs] if apart else None)
        for each, out in zip(codes, outs, strict=True):
            if apart:
                each[rank].copy_(out)
            for source, part in enumerate(each):
                dist.broadcast(part, source)
        te.post_all_gather_processing([weight])
        if name == "delayed":
            assert quantizer.amax == master.bfloat16().abs().max()
        assert_same_buffers(weight, quantizer(master.bfloat16()))
    dist.destroy_process_group()


@pytest.mark.slow
def test_the_shards_of_two_ranks_gather_to_the_cast_of_the_whole(tmp_path):
    torch.multiprocessing.spawn(_cast_shards, (tmp_path / "store",), nprocs=2)


@pytest.mark.parametrize(
    ("quantizer", "count", "start", "error", "message"),
    [
        (te.MXFP8Quantizer(E4M3), 8, 160 * 256 - 4, ValueError, "not within"),
        (te.MXFP8Quantizer(E4M3), 8, None, ValueError, "not within"),
        (te.NVFP4Quantizer(with_2d_quantization=True), 8, 1, ValueError, "splits a byte"),
        (te.NVFP4Quantizer(), 8, 0, NotImplementedError, "other blocks"),
        (torch.clone, 8, 0, TypeError, "QuantizedTensor"),
    ],
)
def test_a_shard_that_cannot_be_cast_is_refused(quantizer, count, start, error, message):
    with pytest.raises(error, match=message):
        te.quantize_master_weights([quantizer(random_weight())], [torch.ones(count)], [start], None)


def test_replaced_data_lives_in_the_callers_buffer():
    weight = QUANTIZERS["current"]("cpu")(random_weight())
    values, buffer = weight.dequantize(), torch.empty(SHAPE, dtype=torch.uint8)
    te.replace_raw_data(weight, buffer)
    assert torch.equal(weight.dequantize(), values)
    weight.quantize_(torch.zeros(SHAPE))
    assert not buffer.any()
    with pytest.raises(ValueError, match="uint8"):
        te.replace_raw_data(weight, buffer.float())


def quantized_adam(name, device):
    params = [
        torch.nn.Parameter(QUANTIZERS[name](device)(random_weight(device).bfloat16())),
        torch.nn.Parameter(torch.randn(8, device=device).bfloat16()),
    ]
    return params, te.FusedAdam(params, 1e-4, master_weights=True, store_param_remainders=True)


def take_step(params, optimizer, seed):
    torch.manual_seed(seed)
    for param in params:
        param.grad = torch.randn(param.shape).bfloat16().to(param.device, param.dtype)
    optimizer.step()


@pytest.mark.parametrize("name", ["delayed", "blockwise", "nvfp4"])
def test_adam_keeps_steps_that_are_smaller_than_the_rounding(native, name):
    params, optimizer = quantized_adam(name, native)
    plain = [params[0].detach().float().requires_grad_()]
    reference = torch.optim.AdamW(plain, 1e-4, weight_decay=0)
    for seed in range(4):
        take_step(params, optimizer, seed)
        take_step(plain, reference, seed)
    master = optimizer.get_unscaled_state(params[0], "master_param")
    torch.testing.assert_close(master, plain[0].detach(), rtol=1e-6, atol=1e-7)
    assert_same_buffers(params[0], QUANTIZERS[name](native)(master))
    assert optimizer.state[params[1]]["master_param"].any()  # its plain neighbour has remainders


@pytest.mark.parametrize("model_first", [False, True])
@pytest.mark.parametrize("name", ["delayed", "current", "mxfp8"])
def test_adam_resumes_exactly(name, model_first):
    params, optimizer = quantized_adam(name, "cpu")
    take_step(params, optimizer, 0)
    weights, state = copy.deepcopy(([p.detach() for p in params], optimizer.state_dict()))
    take_step(params, optimizer, 1)
    others, resumed = quantized_adam(name, "cpu")
    loads = [
        lambda: resumed.load_state_dict(state),
        lambda: [other.detach().copy_(w) for other, w in zip(others, weights, strict=True)],
    ]
    for load in loads[:: -1 if model_first else 1]:
        load()
    take_step(others, resumed, 1)
    masters = [o.state[p[0]]["master_param"] for o, p in ((optimizer, params), (resumed, others))]
    assert torch.equal(*masters)


@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.data[:32].fill_(64),
        lambda p: p.detach()[:32].copy_(torch.full((32, 256), 64.0)),
        lambda p: p.quantize_(p.detach().dequantize().index_fill(0, torch.arange(32), 64)),
    ],
)
def test_a_write_to_a_quantized_parameter_wins_over_its_master(write):
    params, optimizer = quantized_adam("mxfp8", "cpu")
    take_step(params, optimizer, 0)
    before = optimizer.state[params[0]]["master_param"].clone()
    write(params[0])
    master = optimizer.get_unscaled_state(params[0], "master_param")
    assert (master[:32] == 64).all() and torch.equal(master[32:], before[32:])


def test_setting_a_master_casts_it_into_the_parameter():
    (param, _), optimizer = quantized_adam("current", "cpu")
    optimizer.set_scaled_state(param, "master_param", value := random_weight())
    assert torch.equal(optimizer.get_unscaled_state(param, "master_param"), value)
    assert_same_buffers(param, QUANTIZERS["current"]("cpu")(value))


def test_quantized_parameters_need_masters():
    params = [torch.nn.Parameter(QUANTIZERS["mxfp8"]("cpu")(random_weight()))]
    optimizer = te.FusedAdam(params)
    with pytest.raises(NotImplementedError, match="master_weights=True"):
        take_step(params, optimizer, 0)
    assert not optimizer.state
