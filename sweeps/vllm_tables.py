"""Derives what loaders/vllm.py says of vLLM's models from the installed vLLM.

    python sweeps/vllm_tables.py fused                         # fails if a group is not listed
    python sweeps/vllm_tables.py architectures                 # lists the classes that it has
    python sweeps/vllm_tables.py unquantized FOLDER [TYPE...]  # writes loaders/vllm.json

FOLDER keeps the tiny models between runs.
"""

from __future__ import annotations

import argparse
import ast
import collections
import importlib.util
import json
import re
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path

from blockscale.checkpoint import ConversionWarning, convert
from blockscale.checkpoint.fused_layers import fused_groups
from blockscale.checkpoint.loaders import vllm as loader

#: The model types of those of vLLM's modules that have groups of their own and another name.
_MODEL_TYPES = {
    "bailing_moe_v3": "bailing_hybrid",
    "glm4v": "chatglm",
    "glm5next": "glm5_next",
    "kimi_k3": "kimi_linear",
    "minimax_m3": "minimax_m3_vl",
}
#: Convolutions, and a name for padding.
_NO_LINEAR = re.compile(r".*conv1d|_.*")


def _mappings(tree: ast.AST) -> Iterator[tuple[str, object]]:
    """The literals that are given to a name of packed or stacked layers."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            name = ast.unparse(node.targets[0])
        elif isinstance(node, (ast.AnnAssign, ast.AugAssign)):
            name = ast.unparse(node.target)
        elif isinstance(node, ast.keyword):
            name = node.arg or ""
        else:
            continue
        if node.value and re.search("packed_modules|stacked", name):
            try:
                yield name, ast.literal_eval(node.value)
            except ValueError:  # it is made of other mappings
                continue


def _groups(name: str, mapping: object) -> Iterator[frozenset[str]]:
    pairs = []  # of a fused layer and one of its parts
    if "packed" in name and isinstance(mapping, dict):
        pairs = [(fused, part) for fused, parts in mapping.items() for part in parts]
    elif "packed" in name and isinstance(mapping, list):
        pairs = [(name, part) for part in mapping]
    elif isinstance(mapping, dict):
        pairs = [(fused[0], part) for part, fused in mapping.items()]
    elif isinstance(mapping, (list, tuple)):
        pairs = [entry[:2] for entry in mapping if isinstance(entry, tuple)]
    # Where a shard repeats, a second spelling of the same layers begins.
    groups, shards = collections.defaultdict(set), collections.Counter()
    for index, (fused, part) in enumerate(pairs):
        parent, _, leaf = re.sub(r"\.(weight|bias)$", "", part).strip(".").rpartition(".")
        if not _NO_LINEAR.fullmatch(leaf):
            shard = index if "packed" in name else _shard(mapping, index)
            shards[fused, shard] += 1
            groups[fused, parent, shards[fused, shard]].add(leaf)
    return (frozenset(group) for group in groups.values() if len(group) > 1)


def _shard(mapping: object, index: int) -> str:
    entries = list(mapping.values() if isinstance(mapping, dict) else mapping)
    return str(entries[index][-1])


def check_fused() -> int:
    root = Path(importlib.util.find_spec("vllm").origin).parent
    found = set()
    for folder in (root / "model_executor" / "models", root / "models"):
        for path in folder.rglob("*.py"):
            module = path.relative_to(folder).parts[0].removesuffix(".py")
            if re.search("packed_modules|stacked", text := path.read_text()):
                for mapping in _mappings(ast.parse(text)):
                    found |= {(module, group) for group in _groups(*mapping)}
    missing = 0
    for module, group in sorted(found, key=str):
        fused = loader.needs(frozenset({_MODEL_TYPES.get(module, module)}), None).fused
        if len(group) not in map(len, fused_groups([f"x.{leaf}.weight" for leaf in group], fused)):
            print(f"{module} fuses {', '.join(sorted(group))}")
            missing += 1
    print(f"{len({group for _, group in found})} groups, {missing} of which are not listed")
    return 1 if missing or not found else 0


def _runs(module: str) -> list[str]:
    """Patterns of the runs of a name's parts, shortest first."""
    parts = [r"\d+" if part.isdecimal() else part for part in module.split(".")]
    spans = [(n, first) for n in range(1, len(parts) + 1) for first in range(len(parts) - n + 1)]
    return [r"\.".join(parts[first : first + n]) for n, first in spans if parts[first] != r"\d+"]


def unquantized_layers(folder: Path, kind: str) -> list[str]:
    """Those that vLLM builds as plain matrices though the config quantizes them."""
    import vllm_on_cpu  # isort: skip
    import vllm_sources
    from safetensors.torch import load_file

    with tempfile.TemporaryDirectory() as scratch:
        source, output = vllm_sources.source(folder, kind, None, Path(scratch)), Path(scratch, "q")
        options = {"loaders": "blockscale", "include": "*", "activations": True}
        convert(source, output, "fp8_row", **options)
        weights, stored = (load_file(path / "model.safetensors") for path in (source, output))
        loaded = dict(vllm_on_cpu.load(source).named_parameters())
        built = dict(vllm_on_cpu.load(output, weights=False).named_parameters())
    # vLLM renames and joins layers, so each is known by its first row.
    plain_rows = {
        tuple(row)
        for name, tensor in loaded.items()
        if tensor.dim() > 1 and name in built and built[name].element_size() > 1
        for row in tensor.flatten(0, -2)[:, :8].tolist()
    }
    plain, taken = set(), {"model", "language_model"}
    for name, weight in weights.items():
        if name + "_scale" in stored:
            module = name.removesuffix(".weight")
            if tuple(weight[0, :8].tolist()) in plain_rows:
                plain.add(module)
            else:
                taken.update(_runs(module))
        elif weight.dim() == 3 and re.search("expert|moe", name):  # another dialect may take them
            taken.update(_runs(name))
    # By the fewest parts of its name that no quantized layer has.
    return sorted({next((r for r in _runs(m) if r not in taken), re.escape(m)) for m in plain})


def write_unquantized(folder: Path, kinds: list[str]) -> int:
    import vllm_sources

    warnings.simplefilter("ignore", ConversionWarning)
    file = Path(loader.__file__).with_suffix(".json")
    found = json.loads(file.read_text()) if kinds else {}
    for kind in kinds or vllm_sources.kinds():
        try:
            found[kind] = unquantized_layers(folder, kind)
        except Exception as error:  # each architecture has its own checks and errors
            print(kind, "is skipped:", " ".join(repr(error).split())[:150], flush=True)
            continue
        print(kind, found[kind], flush=True)
    lines = (f'  "{kind}": {json.dumps(runs)}' for kind, runs in sorted(found.items()) if runs)
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return 0


def write_architectures() -> int:
    from vllm.model_executor.models import ModelRegistry

    names = " ".join(sorted(ModelRegistry.get_supported_archs()))
    path = Path(loader.__file__).with_name("vllm_architectures.txt")
    path.write_text(textwrap.fill(names, 100, break_on_hyphens=False) + "\n")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("fused")
    modes.add_parser("architectures")
    unquantized = modes.add_parser("unquantized")
    unquantized.add_argument("folder", type=Path)
    unquantized.add_argument("types", nargs="*")
    args = parser.parse_args()
    if args.mode == "architectures":
        sys.exit(write_architectures())
    sys.exit(check_fused() if args.mode == "fused" else write_unquantized(args.folder, args.types))
