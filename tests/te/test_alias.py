import importlib.metadata
import importlib.util
import os
import pickle
import subprocess
import sys
import types

import pytest

import blockscale.te as te
from blockscale.te import __main__ as command
from blockscale.te.alias.paths import LACKING, PATHS


@pytest.fixture
def restored_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    yield
    for path in PATHS:
        sys.modules.pop(path, None)


@pytest.fixture
def alias(restored_imports):
    te.install()
    return sys.modules["transformer_engine"]


def test_nothing_is_aliased_unasked():
    assert "transformer_engine" not in sys.modules
    assert "blockscale" not in str(importlib.util.find_spec("transformer_engine"))


def test_the_paths_give_our_objects(alias):
    import transformer_engine_torch as tex
    from transformer_engine.pytorch.tensor.utils import replace_raw_data

    te.install()
    assert sys.modules["transformer_engine"] is alias
    assert replace_raw_data is te.replace_raw_data and tex.DType is te.DType
    assert alias.pytorch.optimizers.FusedAdam is te.FusedAdam
    assert all(importlib.util.find_spec(path).name == path for path in PATHS)


@pytest.mark.parametrize("name", ["transformer-engine", "transformer_engine"])
def test_the_metadata_has_the_version(alias, name):
    assert importlib.metadata.version(name) == alias.__version__ == "2.20.0+blockscale"


def test_a_pickle_does_not_name_the_alias(alias):
    assert b"transformer_engine" not in pickle.dumps(alias.pytorch.MXFP8Quantizer(7))


def test_a_lacking_name_imports_and_raises_when_it_is_used(alias):
    from transformer_engine.pytorch import InferenceParams, make_graphed_callables

    assert not isinstance(3, InferenceParams)
    with pytest.raises(NotImplementedError, match=r"pytorch\.make_graphed_callables"):
        make_graphed_callables(print, ())
    with pytest.raises(NotImplementedError, match=r"ops\.Linear"):
        alias.pytorch.ops.Linear(4, 4)
    assert not {*LACKING["transformer_engine.pytorch"]} & {*te.__all__}


@pytest.mark.parametrize(
    "statement",
    [
        "cpp_extensions import general_gemm",
        "attention import _SplitAlongDim",
        "cpu_offload import get_cpu_offload_context",
        "permutation import moe_permute",
        "graph import save_fp8_tensors",
        "ops import GroupedLinear",
    ],
)
def test_what_clients_probe_for_is_absent(alias, statement):
    with pytest.raises(ImportError):
        exec(f"from transformer_engine.pytorch.{statement}")


def test_install_refuses_beside_the_real_one(restored_imports):
    sys.modules["transformer_engine"] = types.ModuleType("transformer_engine")
    with pytest.raises(RuntimeError, match="already imported"):
        te.install()


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("-m blockscale.te", ""),
        ("-u -X dev -m blockscale.te", "-u -X dev"),
        ("-um blockscale.te", "-u"),
        ("-O -mblockscale.te", "-O"),
    ],
)
def test_the_interpreter_keeps_its_options(monkeypatch, given, kept):
    monkeypatch.setattr(sys, "orig_argv", ["python", *given.split(), "-m", "program"])
    assert command._interpreter_options(["-m", "program"]) == kept.split()


def test_the_command_refuses_a_folder_that_has_the_real_one(tmp_path):
    (tmp_path / "transformer_engine.py").touch()
    with pytest.raises(SystemExit, match="another folder"):
        command.main([str(tmp_path / "program.py")])


PROGRAM = """
import multiprocessing, subprocess, sys
{first}
import transformer_engine.pytorch as te

def report():
    print(te.FusedAdam.__module__, flush=True)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    if not {first!r}:
        subprocess.run([sys.executable, "-c", "import transformer_engine_torch"], check=True)
    print(sys.argv[1:], flush=True)
    sys.exit(int(sys.argv[1]))
"""
TORCHRUN = "-m torch.distributed.run --standalone"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "status"),
    [
        ("-m blockscale.te program.py", 3),
        ("-m blockscale.te -m program", 0),
        (f"{TORCHRUN} -m blockscale.te program.py", 0),
        ("program.py", 0),
    ],
)
def test_a_program_and_its_children_have_the_alias(tmp_path, launcher, status):
    first = "" if "blockscale" in launcher else "import blockscale.te; blockscale.te.install()"
    (tmp_path / "program.py").write_text(PROGRAM.format(first=first))
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    result = subprocess.run(
        [sys.executable, *launcher.split(), str(status), "--help"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders))},
        capture_output=True,
        text=True,
    )
    expected = f"blockscale.te.optimizers\n['{status}', '--help']\n"
    assert (result.stdout, result.returncode) == (expected, status), result.stderr
