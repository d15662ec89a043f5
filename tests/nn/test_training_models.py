"""A fused transformers model under what people train with."""

import copy
import datetime
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import blockscale as bs
from tests.support.nn import assert_all_equal, recorded_jobs, relative_error

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the recipe .* is emulated")]
FINETUNE = Path(__file__).parents[2] / "examples" / "finetune.py"


def llama(recipe, device="cpu", dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, use_cache=False)
    model = transformers.LlamaForCausalLM(config).to(device, dtype).train()
    return model if recipe is None else bs.nn.convert(model, recipe, **options)


def batches(count, device="cpu"):
    return torch.randint(64, (count, 2, 16), generator=torch.Generator().manual_seed(1)).to(device)


def gradients(model, tokens):
    model.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def assert_near(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        a = a.full_tensor() if hasattr(a, "full_tensor") else a
        assert relative_error(a.float(), b.float()) <= tolerance


def saved_bytes(model, tokens):
    parameters, sizes = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _graph = model(tokens)
    return sum(size for address, size in sizes.items() if address not in parameters)


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8"])
def test_it_saves_much_less_for_backward_than_bf16(recipe):
    tokens = batches(8).view(1, -1)
    assert saved_bytes(llama(recipe), tokens) < 0.65 * saved_bytes(llama(None), tokens)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_delayed"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(recipe, reentrant):
    plain, wrapped = llama(recipe), llama(recipe)
    wrapped.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for tokens in batches(2):
        assert_all_equal(gradients(wrapped, tokens), gradients(plain, tokens))


@pytest.mark.parametrize("recipe", ["fp8", "fp8_delayed", "fp8_block"])
def test_cached_weights_serve_layers_that_share_a_gemm(native, recipe, monkeypatch):
    cached, tokens = llama(recipe, native), batches(1, native)[0]
    expected = gradients(llama(recipe, native), tokens)
    with bs.nn.cached_weights(cached):
        jobs = recorded_jobs(monkeypatch)
        assert_near(gradients(cached, tokens), expected, 0.01 if native == "cuda" else 0)
        assert {job.rows for job in jobs} == {tokens.numel()}
        with torch.no_grad():
            cached.model.layers[0].self_attn.v_proj.weight.zero_()
        assert not gradients(cached, tokens)[1].any()  # of that layer's q


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", ["fp8", "fp8_delayed"])
def test_a_captured_step_equals_eager_ones(recipe):
    eager, captured = (llama(recipe, "cuda") for _ in range(2))
    first, *others = batches(4, "cuda")

    def step(model):
        loss = model(first).logits.float().square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(eager), step(captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(captured)
    for tokens in others:
        first.copy_(tokens)
        graph.replay()
        assert_near(results, step(eager), 0.01)  # attention adds in any order


@pytest.mark.cuda
def test_beside_ligers_fused_loss():
    liger = pytest.importorskip("liger_kernel.transformers")
    plain, patched, tokens = llama("fp8", "cuda"), llama("fp8", "cuda"), batches(1, "cuda")[0]
    expected = gradients(plain, tokens)
    liger.apply_liger_kernel_to_llama(rope=False, rms_norm=False, swiglu=False, model=patched)
    assert patched(tokens, labels=tokens).logits is None
    assert bs.nn.summary(patched).startswith(bs.nn.summary(plain))  # all is still fused
    assert_near(gradients(patched, tokens), expected, 0.15)  # E5M2 has two bits of mantissa


def check_data_parallel(mesh, recipe):
    from torch.distributed.fsdp import fully_shard

    sharded, replicated, *alone = (llama(recipe, dtype=torch.float32) for _ in range(4))
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    replicated = torch.nn.parallel.DistributedDataParallel(replicated)
    for pair in batches(4).view(2, 2, 2, -1):
        each = [gradients(model, tokens) for model, tokens in zip(alone, pair, strict=True)]
        mean = [(a + b) / 2 for a, b in zip(*each, strict=True)]
        for model in (sharded, replicated):
            assert_near(gradients(model, pair[mesh.get_rank()]), mean, 1e-5)


def check_tensor_parallel(mesh):
    from torch.distributed.tensor import parallel

    whole = llama("fp8_row", dtype=torch.float32, fuse=False)
    split = bs.nn.convert(copy.deepcopy(whole), "fp8_row")
    columns = [
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    ]
    plan = {name: parallel.ColwiseParallel() for name in columns}
    plan |= {name: parallel.RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in split.model.layers:
        parallel.parallelize_module(layer, mesh, plan)
    tokens = batches(1)[0]
    # The fused norm's last bit flips a few codes. A lost term would err by half or more.
    assert_near(gradients(split, tokens), gradients(whole, tokens), 0.1)


def worker(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=300)
    torch.distributed.init_process_group("gloo", f"file://{store}", timeout, 2, rank)
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    for recipe in ("fp8", "fp8_delayed"):
        check_data_parallel(mesh, recipe)
    check_tensor_parallel(mesh)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def test_two_processes_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), 2)


def test_the_example_fine_tunes_with_the_trainer(tmp_path, monkeypatch, capsys):
    def finetune(recipe):
        options = f"--recipe {recipe} --steps 36 --context 32 --lr 1e-3".split()
        paths = tmp_path / "model", tmp_path / "text", tmp_path / recipe
        monkeypatch.setattr(sys, "argv", [*map(str, (FINETUNE, *paths)), *options])
        runpy.run_path(str(FINETUNE), run_name="__main__")
        return float(re.search(r"mean loss (\S+)", capsys.readouterr().out)[1])

    pytest.importorskip("accelerate")
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
    for part in (tokenizer, llama(None)):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(str(n % 61) for n in range(2000)))

    plain, quantized = finetune("bf16"), finetune("fp8")
    assert plain < 2.5  # it starts at 4.2
    assert quantized == pytest.approx(plain, rel=0.03)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "fp8")
    tokens = tokenizer((tmp_path / "text").read_text(), return_tensors="pt").input_ids[:, :32]
    assert tuned(tokens, labels=tokens).loss < quantized
    with pytest.raises(SystemExit):  # the folder is taken
        finetune("fp8")
