"""Which files a conversion writes, copies and replaces, and how large a source may be."""

import gc
import json
import pathlib
import sys

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from blockscale.checkpoint import CheckpointError
from blockscale.checkpoint.files.container import read_header
from tests.support.checkpoints import (
    DOWN,
    config_of,
    contents,
    convert,
    edited,
    llama,
    weight,
    write,
)
from tests.support.cli import fails, run
from tests.support.helpers import run_python

INDEX = "model.safetensors.index.json"
KEPT = [
    "mmproj-f16.gguf",
    *("adapter_model.safetensors", "mtp.safetensors", "model_mtp.safetensors", "model_head.pkl"),
    *("sparse_linear.pt", "training_args.bin", "2_Dense/pytorch_model.bin", "vad.onnx"),
    *("speech_tokenizer/model.safetensors", "speech_tokenizer/config.json", "assets/a/b.png"),
    *("NOTICE", "modeling.py", "original/tokenizer.model", ".gitattributes", "recipe.yaml"),
]
DUPLICATES = [
    *("pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"),
    *("tf_model.h5", "flax_model.msgpack", "rust_model.ot", "consolidated.safetensors"),
    *("model.fp16.safetensors", "model.safetensors.index.fp16.json", "llama-Q4_K_M.gguf"),
    *("onnx/model_O2.onnx", "original/consolidated.00.pth", "coreml/a.mlpackage/Manifest.json"),
]


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", llama(), config={"model_type": "llama"})


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_every_file_is_copied_but_duplicates_and_hidden_ones(source, tmp_path):
    add(source, *KEPT, *DUPLICATES, ".git/HEAD", ".env")
    files = convert(source, tmp_path / "out", "mxfp8")["files"]
    written = contents(tmp_path / "out")
    assert written.keys() == {*KEPT, "config.json", "model.safetensors"}
    assert all(written[name] == name.encode() for name in KEPT)
    assert sorted(files["copied"]) == sorted(KEPT)
    assert files["left_out"].keys() == {*DUPLICATES, ".git", ".env"}
    printed = run("convert", source, tmp_path / "out", "--to", "mxfp8", "--overwrite").stdout
    assert "Not copied (hidden): .env, .git" in printed


def test_what_describes_the_sources_quantization_is_left_out(tmp_path):
    source = edited("modelopt-nvfp4", tmp_path)
    add(source, "recipe.yaml")
    left_out = convert(source, tmp_path / "out", "bf16")["files"]["left_out"]
    assert left_out.keys() == {"hf_quant_config.json", "recipe.yaml"}
    assert not left_out.keys() & contents(tmp_path / "out").keys()


def test_shards_and_their_index_keep_their_names_and_metadata(tmp_path):
    source, index = tmp_path / "source", "diffusion_pytorch_model.safetensors.index.json"
    weight_map = {"a": "first.safetensors", "b": "parts/second.safetensors"}
    (source / "parts").mkdir(parents=True)
    for key, name in weight_map.items():
        save_file({key: weight(4)}, source / name, {"license": key, "modelspec.hash_sha256": "0"})
    metadata = {"total_size": 16, "total_parameters": 8}
    (source / index).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}))
    convert(source, tmp_path / "out", "fp32")
    assert contents(tmp_path / "out").keys() == contents(source).keys()
    expected = {"metadata": metadata | {"total_size": 32}, "weight_map": weight_map}
    assert config_of(tmp_path / "out", index) == expected
    assert read_header(tmp_path / "out" / weight_map["b"])[1] == {"format": "pt", "license": "b"}


@pytest.mark.parametrize("name", ["model.fp16.safetensors", "step-100.safetensors"])
def test_a_named_file_keeps_its_name_and_its_config(name, source):
    save_file({DOWN + ".weight": weight(128, 128)}, source / name)
    add(source, "tokenizer.json")
    for _ in range(2):  # the second time, the output is among the source's neighbours
        convert(source / name, source / "out", "mxfp8", overwrite=True)
        assert contents(source / "out").keys() == {name, INDEX, "config.json", "tokenizer.json"}
    assert config_of(source / "out")["model_type"] == "llama"
    assert set(config_of(source / "out", INDEX)["weight_map"].values()) == {name}


def test_an_adapter_is_the_model_only_on_its_own(tmp_path):
    add(tmp_path / "source", "adapter_config.json")
    save_file({"a": weight(2)}, tmp_path / "source" / "adapter_model.safetensors")
    convert(tmp_path / "source", tmp_path / "out", "fp16")
    assert contents(tmp_path / "out").keys() == contents(tmp_path / "source").keys()
    add(tmp_path / "source", "pytorch_model.bin")
    assert "pickled weights" in fails("inspect", tmp_path / "source")


@pytest.mark.parametrize("name", ["out.gguf", "out.Q4.GGUF"])
def test_gguf_is_refused(name, source, tmp_path):
    assert "writes no GGUF" in fails("convert", source, tmp_path / name, "--to", "mxfp4")
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize(
    "name",
    ["thesis.tex", "other/model.safetensors", "lora.safetensors", "pytorch_model.bin", ".git/HEAD"],
)
@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--overwrite", "--dry-run"]])
def test_overwrite_refuses_a_folder_that_holds_anything_else(name, flags, source, tmp_path):
    out = write(tmp_path / "out", {"old": weight(2)}, config={})
    add(out, name)
    before = contents(out)
    assert f"holds '{name}'" in fails("convert", source, out, "--to", "fp16", *flags)
    assert contents(out) == before


@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_a_file_that_arrives_meanwhile_is_kept(moment, source, tmp_path, monkeypatch):
    out, rename = write(tmp_path / "out", {"old": weight(2)}), pathlib.Path.rename
    expected = contents(out) | {"results.csv": b"results.csv"}

    def progress(done, total):
        if moment == "writing":
            add(out, "results.csv")

    def late(path, target):
        if path == out:
            add(out, "results.csv")
        return rename(path, target)

    monkeypatch.setattr(pathlib.Path, "rename", late)
    with pytest.raises(CheckpointError, match=r"holds 'results\.csv'"):
        convert(source, out, "fp16", overwrite=True, progress=progress)
    assert contents(out) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


def sparse(path, header, size):
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    return path


def entry(shape, first, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, end]}


@pytest.mark.parametrize(
    "header",
    [
        {"a": entry([4], 0, 4), "b": entry([0, 3], 4, 4), "__metadata__": None},
        {"b": entry([], 2, 4, "F16"), "a": entry([2, 2], 0, 2, "F4")},
        {"a": entry([4], 0, 4), "b": entry([2], 2, 4)},
        {"a": entry([1], 0, 1), "b": entry([2], 2, 4)},
        {"a": entry([4], 0, 4), "__metadata__": {"n": 1}},
        *({"a": entry([n], 0, n)} for n in (3, 5)),
        *({"a": entry(shape, 0, 4)} for shape in ([3], [-2, -2], [4.0], [True, 4], "4", [[4]])),
        *({"a": other} for other in (None, {"dtype": "U8"}, entry([9], 0, 4, "F4"))),
        {"a": entry([4], 0, 4), "b": entry([0, 1 << 70], 4, 4)},
        {"a": entry([4], 0, 4, ["U8"])},
    ],
)
def test_a_header_is_judged_as_the_library_judges_it(header, tmp_path):
    path = sparse(tmp_path / "m.safetensors", header, 4)
    try:
        with safe_open(path, "pt") as file:
            names = sorted(file.keys())
    except SafetensorError:
        with pytest.raises(CheckpointError, match="truncated or damaged"):
            read_header(path)
    else:
        assert sorted(tensor.name for tensor in read_header(path)[0]) == names


@pytest.mark.parametrize(
    ("stored", "to"),
    [("bf16", "nvfp4"), ("bf16", "fp8"), ("bf16", "mxfp4"), ("nvfp4", "nvfp4"), ("nvfp4", "bf16")],
)
def test_no_tensor_outlives_the_conversion_of_its_weight(tmp_path, stored, to):
    """Even a scalar for each weight splits the freed slabs: 19 GB then took 3.3 GB, not 0.8."""
    plain = write(tmp_path / "plain", llama(layers=4), config={"model_type": "llama"})
    convert(plain, tmp_path / "source", stored)
    counts = []

    def count_tensors(done, total):
        if done == total or (2 * done > total and not counts):
            gc.collect()
            counts.append(sum(type(value) is torch.Tensor for value in gc.get_objects()))

    convert(tmp_path / "source", tmp_path / "out", to, progress=count_tensors)
    halfway, at_the_end = counts
    assert at_the_end <= halfway


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_shard_larger_than_the_address_space(tmp_path):
    """The limit leaves less room than the shard's size, once a small model has warmed all up."""
    size = 256 << 20
    header = {DOWN + ".weight": entry([size // 8192, 4096], 0, size, "BF16")}
    large = sparse(tmp_path / "large.safetensors", header, size)
    small = write(tmp_path / "small", {DOWN + ".weight": weight(2048, 4096)})
    code = f"""
import resource, torch, warnings, blockscale as bs
torch.set_num_threads(1)
warnings.simplefilter("ignore")
bs.checkpoint.convert({str(small)!r}, {str(tmp_path / "warm")!r}, "fp16")
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + {size * 2 // 3}
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
print(bs.checkpoint.convert({str(large)!r}, {str(tmp_path / "out")!r}, "fp16")["total"]["bytes"])
"""
    assert run_python(code) == str(size)
    (stored,), _ = read_header(tmp_path / "out" / large.name)
    assert stored.spec == ("F16", (size // 8192, 4096))


@pytest.mark.slow
def test_an_index_of_a_million_tensors_is_within_the_limits(tmp_path):
    lines = (
        f'"model.layers.{n}.mlp.experts.0.weight_scale": "m.safetensors"' for n in range(10**6)
    )
    (tmp_path / INDEX).write_text('{"weight_map": {' + ",\n    ".join(lines) + "}}")
    assert "m.safetensors: no such file" in fails("inspect", tmp_path)
