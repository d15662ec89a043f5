"""`checkpoint.save` and `load`, and `inspect` of quantized checkpoints."""

import itertools
import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import blockscale as bs
from blockscale.checkpoint import CheckpointError, load, save
from blockscale.checkpoint.files.container import DTYPES
from blockscale.formats import VARIANTS
from blockscale.testing import assert_same_bytes, reference_dequantize, reference_quantize
from tests.support.checkpoints import (
    DOWN,
    KEY,
    LAYER,
    SAMPLES,
    convert,
    decode,
    edited,
    llama,
    read,
    write,
)
from tests.support.cli import fails, report, run
from tests.support.helpers import DATA, DIRECTIONS, LAYOUTS, as_bytes, sample


def every_cast(x):
    casts = {}
    for (name, format), direction, layout in itertools.product(
        VARIANTS.items(), DIRECTIONS, LAYOUTS
    ):
        if layout == "linear" or format.has_byte_scales:
            options = {"direction": direction, "layout": layout}
            casts[f"{name} {direction} {layout}"] = reference_quantize(x, format, **options)
    return casts


def assert_same(actual, expected):
    assert_same_bytes(actual, expected)
    assert (actual._encoding, actual.shape) == (expected._encoding, expected.shape)


@pytest.mark.parametrize("shape", [(3, 5, 131), (7,), (0, 32)])
def test_every_format_and_layout_comes_back(native, shape, tmp_path):
    casts = every_cast(sample(shape, torch.float16))
    casts["hadamard"] = reference_quantize(sample((4, 32)), "nvfp4", hadamard=True)
    save({name: q.to(native) for name, q in casts.items()}, tmp_path / "q.safetensors")
    loaded = load(tmp_path / "q.safetensors", device=native)
    assert loaded.keys() == casts.keys()
    for name, q in casts.items():
        assert loaded[name].device.type == native
        assert_same(loaded[name].to("cpu"), q)
        allocated = bs.empty(
            q.shape, q.format, direction=q.direction, layout=q.layout, device="meta"
        )
        assert len(shape) < 3 or loaded[name].scales.stride() == allocated.scales.stride()


def test_plain_tensors_come_back_and_the_library_reads_them(tmp_path):
    x = torch.randn(4, 6, requires_grad=True)
    noise = torch.randint(2, (3, 16), dtype=torch.uint8)
    tensors = {f"{name}.weight": noise.view(dtype) for name, dtype in DTYPES.items()}
    tensors |= {
        "x": x,
        "shared": x,
        "view": x.T[::2],
        "one": x[:1, 2],
        "scalar": x.sum(),
        "é\n": x[:0],
    }
    save(tensors, tmp_path / "plain")
    for loaded in (load(tmp_path / "plain"), load_file(tmp_path / "plain")):
        assert loaded.keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
            if tensor.requires_grad:
                assert torch.equal(loaded[name], tensor)
            else:
                assert torch.equal(as_bytes(loaded[name]), noise)


def test_version_1_opens():
    loaded = load(DATA / "saved-v1.safetensors")
    x = loaded.pop("input")
    assert len(loaded) == 51
    for name, q in loaded.items():
        format, direction, layout, *hadamard = name.split()
        options = {"direction": direction, "layout": layout, "hadamard": bool(hadamard)}
        assert_same(q, reference_quantize(x, format, **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, table: table.update(version=2), "version 2 .* upgrade blockscale"),
        (lambda tensors, table: table["tensors"]["q"].update(shape=[4, 64]), "must be U8 .4, 32."),
        (lambda tensors, table: table["tensors"]["q"].update(format="fp7"), "damaged .* 'fp7'"),
        (lambda tensors, table: tensors.pop("q.tensor_scale"), "'q.tensor_scale' .* is missing"),
    ],
)
def test_a_damaged_or_later_file(change, message, tmp_path):
    save({"q": bs.quantize(sample((4, 32)), "nvfp4")}, tmp_path / "a")
    with safe_open(tmp_path / "a", "pt") as file:
        table = json.loads(file.metadata()["blockscale"])
    tensors = load_file(tmp_path / "a")
    change(tensors, table)
    save_file(tensors, tmp_path / "b", {"blockscale": json.dumps(table)})
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path / "b")


def test_a_refused_save_keeps_the_old_file(tmp_path):
    q = bs.quantize(sample((4, 32)), "mxfp8")
    save({"old": q}, tmp_path / "f")
    for tensors, message in (
        ({"q": q, "q.data": torch.ones(1)}, "'q.data' is taken"),
        ({"n": 1}, "'n' must be a torch.Tensor"),
        ({1: q}, "must be a string"),
        ({"m": torch.ones(1, device="meta")}, "meta tensor"),
        ({"c": torch.ones(1, dtype=torch.complex128)}, "cannot store"),
        ([q], "must be a dict"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            save(tensors, tmp_path / "f")
    assert (list(load(tmp_path / "f")), list(tmp_path.iterdir())) == (["old"], [tmp_path / "f"])


def test_saved_files_convert(tmp_path):
    x = sample((130, 64))
    casts = {
        "a.weight": bs.quantize(x, "nvfp4", layout="swizzled"),
        "b.weight": bs.quantize(x, "mxfp8", direction="columnwise"),
        "c": bs.quantize(x[0], "mxfp8"),
        "d": bs.quantize(x.view(2, 65, 64), "mxfp8"),
    }
    (tmp_path / "saved").mkdir()
    save(casts, tmp_path / "saved" / "model.safetensors")
    for name, values in decode(tmp_path / "saved").items():
        assert torch.equal(values, reference_dequantize(casts[name], torch.float32))
    done = convert(tmp_path / "saved", tmp_path / "out", "nvfp4", dialect="modelopt")
    assert [entry["action"] for entry in done["tensors"]] == [
        "move",
        "requantize",
        "decode",
        "decode",
    ]
    assert_same_bytes(
        read(tmp_path / "out")["a.weight_scale"], bs.unswizzle(casts["a.weight"]).scales
    )


def test_load_reads_the_dialects():
    loaded = load(SAMPLES / "ct-nvfp4")
    expected = load_file(SAMPLES / "ct-nvfp4" / "expected.safetensors")
    assert torch.equal(bs.dequantize(loaded[DOWN + ".weight"]), expected[DOWN + ".weight"])
    assert DOWN + ".input_global_scale" in loaded
    with pytest.warns(UserWarning, match="were decoded"):
        loaded = load(SAMPLES / "gptoss-mxfp4")
    name = LAYER + "mlp.experts.down_proj"
    assert torch.equal(
        loaded[name], load_file(SAMPLES / "gptoss-mxfp4" / "expected.safetensors")[name]
    )


def test_inspect_describes_a_quantized_checkpoint():
    found = report("inspect", SAMPLES / "ct-mxfp4")
    assert (found["dialect"], found["formats"]) == ("compressed-tensors", {"mxfp4": 3})
    assert (found["bits_per_weight"], found["problems"], found["warnings"]) == (4.25, [], [])
    assert (
        "compressed-tensors: 3 weights in mxfp4; 4.25"
        in run("inspect", SAMPLES / "ct-mxfp4").stdout
    )
    (warning,) = report("inspect", SAMPLES / "torchao-nvfp4")["warnings"]
    assert KEY in warning
    assert "unequal" in warning


@pytest.mark.parametrize(
    ("name", "part", "value"),
    [
        ("ct-mxfp4", "weight_scale", 255),
        ("ct-nvfp4", "weight_scale", torch.nan),
        ("ct-nvfp4", "weight_global_scale", 0),
        ("modelopt-nvfp4", "input_scale", torch.nan),
        ("deepseek-fp8block", "weight_scale_inv", torch.inf),
    ],
)
def test_inspect_flags_bad_scales(name, part, value, tmp_path):
    source = edited(
        name, tmp_path, lambda tensors: tensors[f"{DOWN}.{part}"].view(-1)[:1].fill_(value)
    )
    (problem,) = report("inspect", source, exit_code=1)["problems"]
    assert problem.startswith(f"'{DOWN}.{part}'")


def test_inspect_against_the_original(native, tmp_path):
    tensors = llama()
    tensors[KEY + ".weight"] *= 2**-16  # far below the scale that it shares
    source = write(tmp_path / "source", tensors, config={})
    done = convert(source, tmp_path / "out", "nvfp4")
    arguments = "inspect", tmp_path / "out", "--against", source, "--device", native
    found = report(*arguments, "--format", "mxfp8")
    assert found["tensors"][0]["name"] == KEY + ".weight"
    figures = [entry["stored_snr_db"] for entry in found["tensors"]]
    expected = sorted(entry["snr_db"] for entry in done["tensors"] if entry["snr_db"])
    assert figures == [*(pytest.approx(snr, abs=1e-3) for snr in expected), None, None]
    assert found["total"]["stored_snr_db"] == pytest.approx(done["total"]["snr_db"], abs=1e-3)
    assert all(30 < entry["snr_db"]["mxfp8"] < 33 for entry in found["tensors"])
    assert f"{figures[0]:.2f}" in run(*arguments).stdout
    assert "is [128, 128] in" in fails("inspect", source, "--against", SAMPLES / "ct-mxfp4")


@pytest.mark.slow
def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    source = write(tmp_path / "source", {r"$\x$.weight": sample((8, 32))})
    convert(source, tmp_path / "out", "mxfp4")
    picture = tmp_path / "errors.svg"
    report("inspect", tmp_path / "out", "--against", source, "--format", "mxfp8", "--plot", picture)
    assert all(text in picture.read_text() for text in ("mxfp4, as stored", "mxfp8", r"$\x$"))
    assert "needs --against or --format" in fails("inspect", tmp_path / "out", "--plot", picture)
    assert "such as .png" in fails("inspect", source, "--plot", tmp_path / "errors")
