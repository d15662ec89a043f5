"""The audit compiles again whatever may have changed, and nothing else."""

import importlib
import json
import re
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

import blockscale as bs
from tests.support.helpers import run_python

triton = pytest.importorskip("triton")

from blockscale.gpu.audit import checks
from blockscale.gpu.audit.fingerprints import fingerprint
from blockscale.gpu.runtime import launch

# `JITFunction` is what `triton.jit` makes outside the interpreter.
FILES = {
    "toy_math": '''
import dataclasses
from typing import NamedTuple
import triton, triton.language as tl

STEP = tl.constexpr(3)
SHIFT = tl.constexpr(4)
_FACTORS = {"wide": 5}
_SPARE = 100

@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int = dataclasses.field(repr=False)

    @property
    def size(self):
        return self.rows * _FACTORS["wide"]

class Pair(NamedTuple):
    first: int
    second: int

@triton.constexpr_function
def _twice(n, by=2):
    return n * by

@triton.constexpr_function
def width(n):
    """Python runs this one."""
    return _twice(n) + 6

@triton.JITFunction
def inner(x):
    """Adds a step."""
    return x + STEP

@triton.JITFunction
def outer(x):
    N: tl.constexpr = width(7)
    return inner(Pair(x, 1).first) * N

@triton.JITFunction
def unused(x):
    return x - _SPARE
''',
    "toy_kernel": """
import torch, triton, triton.language as tl
import toy_math
from blockscale.gpu.runtime.launch import Launch, Pointer

@triton.JITFunction
def kernel(x_ptr: tl.tensor, TILE: tl.constexpr):
    tl.store(x_ptr, toy_math.outer(TILE.size) + toy_math.SHIFT)

arguments = {"x_ptr": Pointer(0, torch.int32, True), "TILE": toy_math.Tile(8)}
variant = Launch(kernel, (1, 1, 1), arguments, warps=1, overlap=False, registers=None).variant()
""",
}


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The architectures that were compiled for, by a stand-in, with an empty cache folder."""
    calls = []

    def compile(source, target, options):
        calls.append(target.arch)
        metadata = types.SimpleNamespace(num_warps=1, shared=2048)
        return types.SimpleNamespace(asm={"ttgir": "", "ptx": "", "cubin": b""}, metadata=metadata)

    for arch in (80, 90):
        launch.compiler_key(arch)  # which runs ptxas, once
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(triton, "compile", compile)
    fake = types.ModuleType("subprocess")
    fake.run = lambda command, **options: types.SimpleNamespace(stdout="REG:32 STACK:0")
    monkeypatch.setattr(launch, "subprocess", fake)
    return calls


@pytest.fixture
def variant(monkeypatch, tmp_path_factory):
    """Imports the toy kernel from a new folder, after an edit."""

    def load(old="", new=""):
        assert any(old in text for text in FILES.values())
        folder = tmp_path_factory.mktemp("toy")
        for name, text in FILES.items():
            (folder / f"{name}.py").write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(folder)
        try:
            return importlib.import_module("toy_kernel").variant
        finally:
            for name in FILES:
                del sys.modules[name]

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("tl.store(x_ptr,", "tl.store(x_ptr + 1,"),
        ("x + STEP", "x - STEP"),
        ("N: tl.constexpr =", "N ="),
        ("constexpr(3)", "constexpr(3.0)"),
        ("constexpr(4)", "constexpr(5)"),
        ("(n) + 6", "(n) + 7"),
        ("n * by", "n + by"),
        ("by=2", "by=3"),
        ("self.rows *", "self.rows +"),
        ('"wide": 5', '"wide": 6'),
        ("first: int\n    second: int", "second: int\n    first: int"),
        ("Tile(8)", "Tile(9)"),
        ("torch.int32", "torch.int64"),
        ("int32, True", "int32, False"),
        ("warps=1", "warps=2"),
        ("overlap=False", "overlap=True"),
        ("registers=None", "registers=64"),
    ],
)
def test_an_edit_of_whatever_a_kernel_reaches_is_noticed(compiled, variant, old, new):
    for _ in range(2):
        assert all(checks.check(one, 90).resources for one in (variant(), variant(old, new)))
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import triton, ", "\n\nimport triton, "),
        ("\n    return ", "\n    # A comment.\n    return "),
        ("Adds a step.", "Adds one step."),
        ("Python runs", "Python calls"),
        ("x - _SPARE", "x + _SPARE"),
        ("_SPARE = 100", "_SPARE = 101"),
    ],
)
def test_comments_moved_lines_and_other_code_cost_nothing(compiled, variant, old, new):
    assert checks.check(variant(), 90)[1:] == checks.check(variant(old, new), 90)[1:]
    assert compiled == [90]


@pytest.mark.parametrize(
    "edit", [("constexpr(3)", "constexpr(object())"), ("return n * by", "import math; return n")]
)
def test_what_cannot_be_hashed_is_never_taken_for_unchanged(variant, edit):
    toy = variant(*edit)
    assert fingerprint(toy, {}) != fingerprint(toy, {})


def test_a_format_counts_by_value():
    format = bs.get_format("mxfp8")
    before, changed = fingerprint(format, {}), format.replace()
    assert fingerprint(changed, {}) == before
    vars(changed)["scale_dtype"] = torch.float32
    assert repr(changed) == repr(format) and fingerprint(changed, {}) != before


def test_limits_are_applied_anew(compiled, variant, monkeypatch):
    assert checks.check(variant(), 90).faults == []
    monkeypatch.setitem(checks.SHARED_KIB, 90, 1)
    assert checks.check(variant(), 90).faults == ["2048 bytes of shared memory exceed 1 KiB"]
    assert compiled == [90]


def test_another_gpu_compiler_or_rule_compiles_again(compiled, variant, monkeypatch):
    toy, cache = variant(), triton.runtime.cache
    checks.check(toy, 90)
    checks.check(toy, 80)
    assert compiled == [90, 80]
    for count, change in enumerate(
        [
            lambda: monkeypatch.setattr(cache, "triton_key", lambda: "another Triton"),
            lambda: monkeypatch.setattr(
                "triton.backends.nvidia.compiler.get_ptxas_version", lambda arch: "another ptxas"
            ),
            lambda: monkeypatch.setenv("DISABLE_LLVM_OPT", "1"),
            lambda: monkeypatch.setattr(launch, "REGISTER_FILE", 32768),
            lambda: monkeypatch.setattr(
                launch.miscompilations, "check_reductions", lambda ir: None
            ),
            lambda: monkeypatch.setattr(checks, "races", lambda variant, ir: ["a new rule"]),
        ],
        start=3,
    ):
        change()
        checks.check(toy, 90)
        assert checks.check(toy, 90).resources and len(compiled) == count
    assert checks.check(toy, 90).faults == ["a new rule"]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: b"\xff" + data, lambda data: data[:-3] + b"1]]"]
)
def test_a_damaged_file_costs_one_compilation(compiled, variant, tmp_path, damage):
    toy = variant()
    finding = checks.check(toy, 90)
    (file,) = (tmp_path / "cache" / "blockscale" / "audit").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert checks.check(toy, 90) == checks.check(toy, 90) == finding
    assert len(compiled) == 2


def test_an_unwritable_cache_costs_only_compilations(compiled, variant, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    assert [checks.check(variant(), 90).faults for _ in range(2)] == [[], []]
    assert len(compiled) == 2


def test_a_failure_is_not_kept(compiled, variant, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(triton, "compile", mock.Mock(side_effect=OSError("disk full")))
        assert checks.check(variant(), 90).faults == ["OSError: disk full"]
    assert checks.check(variant(), 90).faults == []


@pytest.mark.slow
def test_the_packages_kernels_keep_their_hashes_until_what_they_reach_changes(tmp_path):
    code = """if True:
        import json
        from blockscale.gpu.audit import checks, fused_probes, probes
        from blockscale.gpu.audit.fingerprints import fingerprint

        probes._DRAWS = fused_probes._DRAWS = 100
        known = {}
        print(json.dumps({
            kernel.__name__: fingerprint((checks._measure, variants[:20]), known)
            for kernel, variants in checks.reachable(90).items()
        }))
    """
    before = json.loads(run_python(code, PYTHONHASHSEED="1"))
    package = shutil.copytree(
        Path(bs.__file__).parent, tmp_path / "blockscale", ignore=shutil.ignore_patterns("__pyc*")
    )
    for path in package.rglob("*.py"):
        text = re.sub(r"(?m)^( *)return ", r"\1# A comment.\n\1return ", path.read_text())
        path.write_text(text.replace("0x7FC17FC3", "0x7FC17FC5"))  # in the stream kernel
    after = json.loads(run_python(code, PYTHONHASHSEED="2", PYTHONPATH=str(tmp_path)))
    assert [name for name in before if before[name] != after[name]] == ["stream_kernel"]
