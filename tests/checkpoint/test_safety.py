"""Bad input is refused in one line, and no failure costs the user anything."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import blockscale as bs
from blockscale.checkpoint import CheckpointError
from blockscale.checkpoint.files import container
from tests.support.checkpoints import (
    DOWN,
    SAMPLES,
    config_of,
    contents,
    convert,
    edited,
    llama,
    read,
    weight,
    write,
)
from tests.support.cli import fails, report, run
from tests.support.helpers import run_python

NVFP4 = config_of(SAMPLES / "ct-nvfp4")["quantization_config"]
INDEX = "model.safetensors.index.json"


def refused(source, to="mxfp8"):
    """The message, after making sure that nothing is left behind."""
    before = sorted(source.parent.iterdir())
    line = fails("convert", source, source.with_name("out"), "--to", to, "--allow-drop")
    assert sorted(source.parent.iterdir()) == before
    return line


@pytest.fixture
def source(tmp_path):
    folder = write(tmp_path / "source", llama(), config={"model_type": "llama"})
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.mark.parametrize(
    ("sample", "part"),
    [
        *(("ct-nvfp4", part) for part in ("weight_packed", "weight_scale", "weight_global_scale")),
        ("ct-nvfp4", "input_global_scale"),
        *(("modelopt-nvfp4", part) for part in ("weight", "weight_scale", "weight_scale_2")),
        ("ct-mxfp8", "weight_scale"),
        ("ct-fp8block", "weight"),
        ("deepseek-fp8block", "weight_scale_inv"),
        ("torchao-nvfp4", "_weight_per_tensor_scale"),
        ("torchao-mxfp8", "_weight_scale"),
    ],
)
def test_a_missing_part_is_named(sample, part, tmp_path):
    source = edited(sample, tmp_path, lambda tensors: tensors.pop(f"{DOWN}.{part}"))
    assert f"'{DOWN}.{part}' is missing" in refused(source, "bf16")
    (problem,) = report("inspect", source, exit_code=1)["problems"]
    assert f"'{DOWN}.{part}' is missing" in problem


def test_codes_without_scales_or_config(tmp_path):
    source = write(
        tmp_path / "source", {DOWN + ".weight": torch.zeros(8, 32).to(torch.float8_e4m3fn)}
    )
    assert f"'{DOWN}.weight_scale' is missing" in refused(source)


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("sample", "change", "message"),
    [
        ("ct-mxfp4", lambda c: c.update(NVFP4), "is nvfp4, and its tensors are mxfp4"),
        ("ct-mxfp4", lambda c: c.update(format="mxfp8-quantized"), "'mxfp8-quantized' for mxfp4"),
        ("ct-mxfp4", lambda c: c["ignore"].append("re:.*down"), "is unquantized, and its tensors"),
        ("ct-mxfp4", lambda c: weights_of(c).update(group_size=64), "group_size 64"),
        ("ct-mxfp4", lambda c: weights_of(c).update(type="int"), "weights of type 'int'"),
        ("ct-mxfp4", lambda c: weights_of(c).update(num_bits="4"), "num_bits '4'"),
        ("ct-mxfp4", lambda c: c.update(config_groups=[]), "a field has the wrong type"),
        ("ct-mxfp4", lambda c: c.pop("quant_method"), "'quant_method' is missing"),
        ("ct-mxfp4", lambda c: c.update(transform_config={"a": 1}), "transforms of the weights"),
        ("ct-mxfp4", lambda c: c.pop("config_groups"), "'config_groups' is missing"),
        ("ct-mxfp4", lambda c: c.update(ignore=["re:("]), "is malformed"),
        ("ct-mxfp4", lambda c: c.update(quant_method="gptq"), "the method 'gptq'"),
        ("ct-mxfp4", lambda c: c.clear(), "has no quantization_config"),
        ("modelopt-mxfp8", lambda c: c.update(quant_algo="FP8"), "fp8, and its tensors are mxfp8"),
        ("modelopt-nvfp4", lambda c: c.update(quant_algo="NVFP4_AWQ"), "'NVFP4_AWQ'"),
        ("modelopt-nvfp4", lambda c: c.update(group_size=32), "group_size of 32"),
        ("deepseek-fp8block", lambda c: c.update(weight_block_size=[64, 64]), "fp8_64x64, and"),
    ],
)
def test_a_config_that_contradicts_the_tensors(sample, change, message, tmp_path):
    assert message in refused(edited(sample, tmp_path, quantization=change), "bf16")


def test_a_quantized_config_beside_plain_tensors(tmp_path):
    source = write(tmp_path / "source", llama(), config=config_of(SAMPLES / "ct-nvfp4"))
    assert "none of its tensors is quantized" in refused(source)


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("weight_scale", torch.ones(128, 4, dtype=torch.uint8), "is U8 [128, 4], and the mxfp8"),
        ("weight_scale", torch.full((128, 8), 255, dtype=torch.uint8), "decodes to a NaN"),
        ("weight", weight(128, 256), "is BF16 [128, 256], which cannot be the codes"),
        ("weight_zero_point", torch.ones(1), "which blockscale cannot apply"),
    ],
)
@pytest.mark.parametrize("to", ["mxfp8", "nvfp4", "bf16"])
def test_a_wrong_part(part, value, message, to, tmp_path):
    source = edited("ct-mxfp8", tmp_path, lambda tensors: tensors.update({f"{DOWN}.{part}": value}))
    assert message in refused(source, to)


@pytest.mark.parametrize("to", ["mxfp8", "mxfp4", "nvfp4", "fp8_row", "fp32"])
@pytest.mark.parametrize("name", [DOWN + ".weight", "model.embed_tokens.weight"])
def test_a_nan_weight(name, to, tmp_path):
    tensors = llama()
    tensors[name][-1, -1] = torch.nan
    assert f"'{name}' holds a NaN" in refused(write(tmp_path / "source", tensors), to)


def test_an_inf_and_an_overflow(tmp_path):
    tensors = llama() | {"mask": torch.tensor([-torch.inf, torch.inf])}
    convert(write(tmp_path / "source", tensors), tmp_path / "fine", "fp16")
    tensors[DOWN + ".weight"][0, 0] = 1e6
    assert "too large for torch.float16" in refused(write(tmp_path / "source", tensors), "fp16")
    tensors[DOWN + ".weight"][0, 0] = torch.inf
    assert "holds a NaN or an Inf" in refused(write(tmp_path / "source", tensors))


def test_damaged_files(source):
    whole = (source / "model.safetensors").read_bytes()
    (source / "model.safetensors").write_bytes(whole[:-1])
    assert "model.safetensors is truncated" in refused(source)
    (source / "model.safetensors").write_bytes(whole)
    (source / "config.json").write_text('{"model_type": ')
    assert "config.json is not valid JSON" in refused(source)


def test_pickles_are_never_loaded(tmp_path, monkeypatch):
    (tmp_path / "source").mkdir()
    torch.save(llama(), tmp_path / "source" / "pytorch_model.bin")
    monkeypatch.setattr(torch, "load", pytest.fail)
    assert "pickled weights" in refused(tmp_path / "source")
    assert "pickles are never loaded" in refused(tmp_path / "source" / "pytorch_model.bin")


@pytest.mark.parametrize("name", ["../source/model.safetensors", "..\\x", "ABSOLUTE"])
def test_a_shard_cannot_lie_outside(name, source, tmp_path):
    (tmp_path / "model").mkdir()
    name = name.replace("ABSOLUTE", str(source / "model.safetensors"))
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": {DOWN + ".weight": name}}))
    assert "leads outside the model's folder" in refused(tmp_path / "model")


def test_the_links_of_a_hugging_face_cache(tmp_path):
    tensors = llama()
    snapshot = write(tmp_path / "snapshots" / "abc", dict([tensors.popitem()]), tensors, config={})
    (snapshot / "tokenizer.json").write_text("{}")
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        path.symlink_to(f"../../blobs/{number}")
    convert(snapshot, tmp_path / "out", "mxfp8")
    assert DOWN + ".weight_scale" in read(tmp_path / "out")
    assert not (tmp_path / "out" / "tokenizer.json").is_symlink()
    with pytest.raises(CheckpointError, match="holds the source"):
        convert(snapshot, tmp_path / "blobs", "mxfp8", overwrite=True)


def test_a_broken_link_is_found_before_the_work_and_a_pipe_is_no_file(source, tmp_path):
    os.mkfifo(source / "pipe")
    convert(source, tmp_path / "copy", "mxfp8")
    assert not (tmp_path / "copy" / "pipe").exists()
    (source / "vocab.txt").symlink_to("nowhere")
    with pytest.raises(CheckpointError, match="txt is a broken link"):
        convert(source, tmp_path / "out", "mxfp8", dry_run=True)


def test_a_failure_takes_back_the_folders_that_it_made(source, tmp_path):
    bad = write(tmp_path / "bad", {DOWN + ".weight": weight(8, 32) * torch.nan})
    fails("convert", bad, tmp_path / "a" / "b" / "out", "--to", "mxfp8")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad", "source"]
    convert(source, tmp_path / "a" / "b" / "out", "mxfp8")
    assert DOWN + ".weight_scale" in read(tmp_path / "a" / "b" / "out")


@pytest.mark.slow
def test_a_picture_type_that_needs_tex(source, tmp_path):
    pytest.importorskip("matplotlib")
    assert "a picture's type" in fails("inspect", source, "--plot", tmp_path / "errors.pgf")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_people_save_them(encoding, tmp_path):
    source = edited("modelopt-nvfp4", tmp_path)
    convert(source, tmp_path / "clean", "nvfp4")
    for path in source.glob("*.json"):
        content = json.loads(path.read_text(), object_pairs_hook=lambda pairs: dict(pairs[::-1]))
        path.write_text(json.dumps(content, indent="\t"), encoding, newline="\r\n")
    convert(source, tmp_path / "out", "nvfp4")
    assert config_of(tmp_path / "out") == config_of(tmp_path / "clean")
    outputs = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "clean")]
    assert outputs[0] == outputs[1]


def test_names_stay_text(tmp_path):
    name = "[red]\x1b[2J\n$x^$é.weight"
    source = write(tmp_path / "source", {name: weight(8, 32)})
    for extra in (["--dry-run"], []):
        result = run("convert", source, tmp_path / "out", "--to", "mxfp8", *extra)
        assert r"[red]\x1b[2J\n$x^$é.weight" in result.stdout
    assert name + "_scale" in read(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    assert r"[red]\x1b[2J" in refused(write(source, {name: weight(8, 32) / 0}))


def test_limits(source, monkeypatch):
    path = source / "model.safetensors"
    monkeypatch.setattr(container, "MAX_TENSORS", 5)
    monkeypatch.setattr(container, "_tensors", pytest.fail)  # refused before any parsing
    assert "more than 5 tensors, which is the limit" in refused(source)
    path.write_bytes((1 << 40).to_bytes(8, "little") + b'{"a": 1}')
    assert "the limit is 100,000,000" in refused(source)


def test_the_source_is_never_changed(source, tmp_path):
    before = contents(tmp_path)
    (tmp_path / "link").symlink_to(source)
    for destination in (
        source,
        tmp_path,
        source / "out",
        source / "model.safetensors",
        tmp_path / "link",
    ):
        line = fails("convert", source, destination, "--to", "mxfp8", "--overwrite")
        assert "the source, which is never changed" in line
    convert(source, tmp_path / "out", "mxfp8")
    assert before.items() <= contents(tmp_path).items()


def test_overwrite(source, tmp_path, monkeypatch):
    out = write(tmp_path / "out", {"old": torch.ones(1)}, {"older": torch.ones(1)})
    before = contents(out)
    assert "--overwrite replaces it" in fails("convert", source, out, "--to", "mxfp8")
    with monkeypatch.context() as patch:
        patch.chdir(out)
        assert "working or home" in fails("convert", source, ".", "--to", "mxfp8", "--overwrite")
    assert contents(out) == before
    convert(source, out, "mxfp8", overwrite=True)
    assert sorted(p.name for p in out.iterdir()) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_a_killed_conversion(moment, source, tmp_path):
    out = write(tmp_path / "out", {"old": torch.ones(1)})
    before = contents(out)
    code = f"""
import os, pathlib, blockscale as bs
def kill(*arguments):
    os.kill(os.getpid(), 9)
if {moment == "renaming"}:
    pathlib.Path.replace = kill
progress = kill if {moment == "writing"} else None
bs.checkpoint.convert({str(source)!r}, {str(out)!r}, "fp32", overwrite=True, progress=progress)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert contents(out) == (before if moment == "writing" else {})
    with pytest.raises(CheckpointError, match="--overwrite"):
        convert(source, out, "fp32")
    assert contents(out) == before
    convert(source, out, "fp32", overwrite=True)
    assert read(out).keys() == read(source).keys()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


@pytest.mark.parametrize("where", ["os.fsync", "shutil.copyfile"])
def test_a_full_disk(where, source, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(where, full)
        assert f"No space left on device: '{tmp_path / 'out'}'" in refused(source)
    convert(source, tmp_path / "out", "mxfp8")
    assert DOWN + ".weight_scale" in read(tmp_path / "out")


@pytest.mark.slow
def test_a_write_that_the_system_cuts_short(source, tmp_path):
    code = f"""
import resource, blockscale as bs
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    bs.checkpoint.convert({str(source)!r}, {str(tmp_path / "out")!r}, "fp32")
except OSError as error:
    print(error.errno)
"""
    assert run_python(code) == str(errno.EFBIG)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_two_conversions_to_one_place(source, tmp_path):
    refusals = []

    def meanwhile(done, total):
        refusals.append(fails("convert", source, tmp_path / "out", "--to", "fp16"))

    bs.checkpoint.convert(source, tmp_path / "out", "fp32", progress=meanwhile)
    assert "another process is writing" in refusals[0]
    assert read(tmp_path / "out")[DOWN + ".weight"].dtype == torch.float32


def test_no_read_grows_with_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("blockscale.checkpoint.weights._CPU_SLAB", 1 << 12)
    tensors = {DOWN + ".weight": weight(8192, 32), "model.embed_tokens.weight": weight(8192, 32)}
    source, sizes, original = write(tmp_path / "source", tensors), [], container.StoredTensor.read

    def counting(self, first, count):
        sizes.append(count)
        return original(self, first, count)

    monkeypatch.setattr(container.StoredTensor, "read", counting)
    convert(source, tmp_path / "a", "nvfp4")
    convert(tmp_path / "a", tmp_path / "b", "nvfp4", dialect="modelopt")
    convert(tmp_path / "b", tmp_path / "c", "bf16")
    assert max(sizes) == 1 << 15
