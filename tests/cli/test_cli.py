import json
import math

import pytest
import torch
from safetensors.torch import save_file

import blockscale as bs
from blockscale.bench import casts as bench_casts
from blockscale.bench.cases import Case, streams
from blockscale.formats import FORMATS, VARIANTS
from blockscale.selftest import casts as cast_checks
from blockscale.testing import use_backend
from tests.support.cli import fails, report, run
from tests.support.helpers import run_python, sample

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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "missing.safetensors"], "missing.safetensors: no such file or folder"),
        (["inspect", "./missing"], "./missing: no such file or folder"),
        (["inspect", ""], "the source is empty"),
        (["inspect", ".", "--format", "fp7"], "unknown format 'fp7'"),
        (["selftest", "--device", "gpu"], "--device gpu cannot be used"),
        (["selftest", "--device", "cuda:99"], "--device cuda:99 cannot be used"),
        (["selftest", "--device", "meta"], "--device meta cannot be used"),
        (["bench", "--shape", "4096"], "--shape must be like 4096x7168"),
        (["bench", "--shape", "9999999x9999999"], "memory"),
        (["bench", "--op", "cast"], "--op must be one of rowwise"),
        (["bench", "--op", "dequantize", "--count", "2"], "--op dequantize takes no list"),
        (["bench", "--op", "both", "--groups", "2"], "--op both has no groups"),
        (["bench", "--groups", "2", "--hadamard"], "of groups takes no --hadamard"),
        (["bench", "--fuse", "relu"], "--fuse must be one of silu"),
        (["bench", "--fuse", "silu", "--count", "2"], "--fuse takes no list"),
        (["bench", "--op", "swizzle", "--count", "2", "--groups", "2"], "cannot go together"),
        (["bench", "--amax-given"], "amax= does not apply to mxfp8; it applies to nvfp4"),
        (["bench", "--op", "amax", "--stochastic"], "--op amax takes no --stochastic"),
        (["bench", "--op", "swizzle", "--format", "fp8"], "swizzled layout does not apply to fp8"),
        (["selftest", "--all"], "--all needs --resources"),
        (["selftest", "--arch", "90"], "--arch needs --resources"),
        (["bench", "--dtype", "int8"], "--dtype must be one of bfloat16"),
    ],
)
def test_bad_arguments(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]


def test_selftest_passes(native):
    found = report("selftest", "--format", "mxfp8", "--device", native)
    assert found["passed"] > 0
    assert found["failures"] == []


def test_selftest_covers_every_format_and_option_in_few_casts():
    checks = dict(cast_checks.checks(list(FORMATS.values()), torch.device("cpu")))
    assert len(checks) <= 45
    words = {word for name in checks for word in name.split()}
    assert words >= {*FORMATS, "amax", "delayed", "hadamard", "stochastic", "fake_quantize"}
    rules = {VARIANTS[word].scale_rule for word in words & VARIANTS.keys() - FORMATS.keys()}
    assert rules == {"floor", "even", "exact", "pow2"}
    with use_backend("reference"):
        for check in checks.values():
            check()


def test_selftest_fails_on_a_wrong_byte(monkeypatch):
    def wrong(x, format, **options):
        y = bs.fake_quantize(x, format, **options)
        y[3, 5] += 1
        return y

    monkeypatch.setattr("blockscale.selftest.casts.fake_quantize", wrong)
    result = run("selftest", "--format", "mxfp8", "--device", "cpu")
    assert result.exit_code == 1
    assert "FAILED mxfp8 fake_quantize" in result.stdout
    assert "the first, at [3, 5]" in result.stdout


def test_bench_reports_consistent_figures(native):
    arguments = ["bench", "--shape", "128x256", "--no-peer", "--device", native]
    both, decode = report(*arguments, "--op", "both-transposed", "--op", "dequantize")["results"]
    for result, casts in ((both, 2), (decode, 1)):
        moved = 128 * 256 * (2 + casts * 33 / 32)
        assert result["gb_per_s"] == pytest.approx(moved / result["kernel_us"] / 1e3)
        assert result["share_of_roof"] == pytest.approx(
            result["gb_per_s"] / result["roof_gb_per_s"]
        )
    assert "columnwise mxfp8" in " ".join(run(*arguments, "--op", "columnwise").stdout.split())


@pytest.mark.parametrize(
    ("arguments", "layout", "bits"),
    [
        ("--format nvfp4 --op both --amax-given --hadamard --stochastic", "swizzled", 16 + 2 * 4.5),
        ("--format fp8 --op rowwise --delayed", "linear", 16 + 8),
        ("--format mxfp6 --op dequantize", "swizzled", 16 + 6.25),
        ("--op amax-columnwise --hadamard", None, 16),
    ],
)
def test_bench_of_formats_and_options(native, arguments, layout, bits):
    common = ["bench", "--shape", "128x256", "--no-peer", "--device", native]
    (result,) = report(*common, *arguments.split())["results"]
    assert result["layout"] == layout
    assert all(f"--{name.replace('_', '-')}" in arguments for name in result["options"])
    moved = result["gb_per_s"] * result["kernel_us"] * 1e3
    assert moved == pytest.approx(128 * 256 * bits / 8, abs=9)  # but for the tensor scales


@pytest.mark.parametrize("format", ["mxfp6", "nvfp4_16x16", "fp8", "fp8_row", "fp8_128x128"])
def test_bench_checks_every_slab(format, monkeypatch):
    monkeypatch.setattr("blockscale.bench.verify._SLAB_ELEMENTS", 1)
    cpu, options = torch.device("cpu"), {"hadamard": True, "stochastic": True, "inputs": 1}
    cases = [Case(op, (272, 144), FORMATS[format], **options) for op in bench_casts.OPERATIONS]

    def wrong(*arguments, **options):
        q = bs.quantize(*arguments, **options)
        q.data.view(torch.uint8)[-1, -1] ^= 1
        return q

    with use_backend("reference"):
        for case in cases:
            bench_casts.contest(case, cpu)
        monkeypatch.setattr(bench_casts, "quantize", wrong)
        with pytest.raises(AssertionError, match="blocks differ"):
            bench_casts.contest(cases[0], cpu)


@pytest.mark.parametrize(("bits", "outputs"), [((16, 6), 2), ((16, 4), 1), ((6, 16), 1)])
def test_the_roof_reads_every_plane_and_writes_every_byte(bits, outputs):
    stream = pytest.importorskip("blockscale.gpu.stream")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source, *outs = (
        torch.zeros(9000 * width, dtype=torch.uint8, device=device)[: 8992 * width]
        for width in (bits[0], *[bits[1]] * outputs)
    )
    with use_backend("triton"):
        (call,), moved = streams([source, *outs], stream.FROM_MEMORY[:1], bits)
    assert moved == sum(tensor.nbytes for tensor in (source, *outs))
    for out in outs:
        out._base.fill_(1)
    call()
    assert all(out._base.sum() == 8 * bits[1] and not out.any() for out in outs)
    for place in range(0, len(source) // 2, 4099):  # a byte of each plane
        source.zero_()[place] = 1
        call()
        assert outs[-1].any()


@pytest.mark.parametrize("several", ["--count", "--groups"])
def test_bench_counts_the_scales_of_lists_and_groups(native, several):
    arguments = ["bench", "--shape", "128x256", "--no-peer", "--device", native, several, 3]
    (result,) = report(*arguments, "--op", "unswizzle-columnwise")["results"]
    assert result["gb_per_s"] * result["kernel_us"] * 1e3 == pytest.approx(2 * 3 * 128 * 256 / 32)


def test_version():
    result = run("--version")
    assert (result.exit_code, result.stdout) == (0, f"blockscale {bs.__version__}\n")


def test_python_dash_m():
    code = "import sys; sys.argv[1:] = ['--help']; import blockscale.__main__"
    assert "selftest" in run_python(code)


@pytest.mark.parametrize(
    ("arguments", "elements", "bytes_each"),
    [
        ("--op rowwise --groups 3 --layout linear", 3 * 128 * 256, 2 + 33 / 32),
        ("--op both --count 3", 3 * 128 * 256, 2 + 2 * 33 / 32),
        ("--op rowwise --fuse swiglu", 128 * 256, 4 + 33 / 32),
        ("--op columnwise --fuse rms_norm", 128 * 256, 4 + 33 / 32),
    ],
)
def test_bench_of_fused_grouped_and_list_casts(native, arguments, elements, bytes_each):
    common = ["bench", "--shape", "128x256", "--no-peer", "--device", native]
    (result,) = report(*common, *arguments.split())["results"]
    moved = result["gb_per_s"] * result["kernel_us"] * 1e3
    assert moved == pytest.approx(elements * bytes_each, abs=25)  # the sizes of the groups
    assert (result["two_steps_us"] is not None) == ("--fuse" in arguments)
