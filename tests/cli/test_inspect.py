import json
import math

import pytest
import torch
from safetensors.torch import save_file

import blockscale as bs
from blockscale.formats import FORMATS
from blockscale.testing import use_backend
from tests.support.cli import fails, report, run
from tests.support.helpers import sample

INDEX = "model.safetensors.index.json"


@pytest.fixture
def weights():
    return {
        "layers.10.weight": sample((48, 70)),
        "layers.2.experts": sample((3, 8, 64), torch.float32),
        "norm.weight": sample((64,)),
        "positions": torch.ones(2, 8, dtype=torch.int64),
    }


@pytest.fixture
def file(tmp_path, weights):
    save_file(weights, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def sharded(tmp_path, weights):
    folder = tmp_path / "sharded [v2]"
    folder.mkdir()
    shards = {name: f"model-{i + 1:05}-of-00004.safetensors" for i, name in enumerate(weights)}
    for name, shard in shards.items():
        save_file({name: weights[name]}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    return folder


def test_inspect_reports_error_and_size(native, file, weights, monkeypatch):
    monkeypatch.setattr("blockscale.checkpoint.weights._CPU_SLAB", 500)
    found = report(
        "inspect", file, "--format", "mxfp8", "--format", "mxfp8_e5m2", "--device", native
    )
    assert [entry["name"] for entry in found["tensors"]] == ["layers.2.experts", "layers.10.weight"]
    for entry in found["tensors"]:
        x = weights[entry["name"]]
        assert (entry["shape"], f"torch.{entry['dtype']}") == (list(x.shape), str(x.dtype))
        for format in ("mxfp8", "mxfp8_e5m2"):
            q = bs.quantize(x, format)
            error = bs.dequantize(q, torch.float32).double() - x.double()
            snr = 10 * math.log10(x.double().square().sum() / error.square().sum())
            assert entry["snr_db"][format] == pytest.approx(snr, abs=1e-3)
            assert entry["quantized_bytes"][format] == q.nbytes
    assert [entry["reason"] for entry in found["skipped"]] == ["not a matrix", "dtype I64"]


def test_inspect_in_slabs_equals_a_cast_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("blockscale.checkpoint.weights._CPU_SLAB", 1)
    x = sample((3, 100, 150)) * torch.tensor([1, 7, 0.3], dtype=torch.bfloat16).view(3, 1, 1)
    x = x.view(300, 150)
    save_file({"w": x}, tmp_path / "m.safetensors")
    names = [*FORMATS, "mxfp4:floor"]
    arguments = [f"--format={name}" for name in (*names, "mxfp4:up")]
    with use_backend("reference"):  # which has nothing to compile
        (entry,) = report("inspect", tmp_path, *arguments, "--device", "cpu")["tensors"]
        assert list(entry["snr_db"]) == names
        for name in names:
            q = bs.quantize(x, name)
            error = bs.dequantize(q, torch.float32).double() - x.double()
            snr = 10 * math.log10(x.double().square().sum() / error.square().sum())
            assert entry["snr_db"][name] == pytest.approx(snr, abs=1e-3)
            assert entry["quantized_bytes"][name] == q.nbytes


def test_inspect_of_exact_and_non_finite_weights(tmp_path):
    tensors = {
        "zeros": torch.zeros(2, 32),
        "nan": torch.full((2, 32), torch.nan),
        "w": sample((2, 32)),
    }
    save_file(tensors, tmp_path / "m.safetensors")
    found = report("inspect", tmp_path)
    nan, w, zeros = found["tensors"]
    assert (nan["snr_db"], nan["finite"]) == ({"mxfp8": None}, False)
    assert (zeros["snr_db"], zeros["finite"]) == ({"mxfp8": None}, True)
    assert found["total"]["snr_db"] == w["snr_db"]
    table = run("inspect", tmp_path).stdout
    assert "NaN or Inf" in table
    assert "exact" in table


def test_names_stay_text(tmp_path):
    names = ["[bold]a[/red]:smile:", "x" * 300, "escape\x1b[2J\n"]
    save_file({name: sample((2, 32)) for name in names}, tmp_path / "m.safetensors")
    table = run("inspect", tmp_path).stdout
    assert all(text in table for text in [*names[:2], r"escape\x1b[2J\n"])
    assert {entry["name"] for entry in report("inspect", tmp_path)["tensors"]} == set(names)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", None])
def test_folders_as_people_save_them(file, sharded, encoding):
    index = sharded / INDEX
    if encoding:
        index.write_text(index.read_text(), encoding)
        (sharded / "consolidated.safetensors").write_bytes(file.read_bytes())
    else:
        index.unlink()
    (sharded / "._model-00001-of-00004.safetensors").write_bytes(b"\0\5\26\7")
    assert report("inspect", sharded)["tensors"] == report("inspect", file)["tensors"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated or damaged"),
        (lambda data: data[:20], "is truncated or damaged"),
        (lambda data: b"", "is truncated or damaged"),
        (lambda data: b"PK\3\4" + bytes(100), "is not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_damaged_file(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    assert f"{file} {message}" in fails("inspect", file)


def test_damaged_folder(sharded, tmp_path):
    save_file({}, sharded / "model-00002-of-00004.safetensors")
    assert "lists 'layers.2.experts' in model-00002" in fails("inspect", sharded)
    (sharded / "model-00002-of-00004.safetensors").unlink()
    assert "model-00002-of-00004.safetensors: no such file" in fails("inspect", sharded)
    (sharded / INDEX).write_text('{"weight_map": {')
    assert "is not valid JSON" in fails("inspect", sharded)
    (sharded / INDEX).write_text("[]")
    assert "has no weight_map" in fails("inspect", sharded)
    (sharded / INDEX).unlink()
    assert "holds 3 of the 4 shards" in fails("inspect", sharded)
    assert "holds no .safetensors file" in fails("inspect", tmp_path)


def test_ambiguous_folder_and_nothing_to_cast(tmp_path):
    for name in "ab":
        save_file({"bias": torch.ones(4)}, tmp_path / f"{name}.safetensors")
    assert "both hold 'bias'" in fails("inspect", tmp_path)
    assert "has no weight matrix" in fails("inspect", tmp_path / "a.safetensors")
