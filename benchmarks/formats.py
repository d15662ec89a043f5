"""Every format at bf16 4096x7168: `python benchmarks/formats.py > formats.jsonl`.

It prints a line of JSON for the machine, then one for each case as it ends. Most of a first run
is compilation, which several processes can do beforehand:

    for i in $(seq 0 11); do python benchmarks/formats.py --warm --shard $i/12 & done; wait
"""

import argparse
import json
import re
import sys
import time
from typing import NamedTuple

import torch

import blockscale as bs
from blockscale.bench import casts, figures, peers
from blockscale.bench.cases import Case
from blockscale.cli import common
from blockscale.formats import FORMATS

SHAPE, WEIGHT_SHAPE = (4096, 7168), (8192, 4096)


class Row(NamedTuple):
    case: Case
    peer: bool = False
    host: bool = False

    @property
    def name(self) -> str:
        return " ".join([self.case.format.name, self.case.operation, *self.case.options])


def case(format: str, operation: str = "rowwise", **options: bool) -> Case:
    """A cast is given its amax wherever it takes one, unless the options say otherwise."""
    has_amax = bs.get_format(format).takes_amax and not operation.startswith(("dequantize", "amax"))
    return Case(operation, SHAPE, bs.get_format(format), **({"amax_given": has_amax} | options))


def search_rows() -> list[Row]:
    """A search is for weights, so these have a weight's shape, and find their own amax."""
    formats = map(bs.get_format, ("nvfp4:search", "mxfp4:search"))
    return [Row(Case("rowwise", WEIGHT_SHAPE, format)) for format in formats]


def gpu_rows() -> list[Row]:
    training = {"hadamard": True, "stochastic": True}
    return [
        Row(case("mxfp8"), host=True),
        Row(case("mxfp4"), peer=True, host=True),
        Row(case("nvfp4"), peer=True, host=True),
        Row(case("nvfp4", amax_given=False), peer=True, host=True),
        Row(case("fp8", amax_given=False), peer=True, host=True),
        Row(case("fp8_1x128"), peer=True),
        Row(case("fp8_128x128"), peer=True),
        Row(case("fp8_row"), peer=True),
        Row(case("mxfp6"), peer=True),
        Row(case("nvfp4", "both", **training)),
        Row(case("nvfp4", "both-transposed", **training), host=True),
        Row(case("nvfp4", "both-transposed", hadamard=True)),
        Row(case("nvfp4", stochastic=True)),
        Row(case("nvfp4", hadamard=True)),
        Row(case("fp8", amax_given=False, delayed=True), host=True),
        Row(case("mxfp4:floor")),
        *search_rows(),
        Row(case("fp8_1x128:exact"), peer=True),
        Row(case("nvfp4", "amax"), host=True),
        Row(case("nvfp4", "amax-columnwise", hadamard=True)),
        *(Row(case(format, operation)) for operation in casts.OPERATIONS for format in FORMATS),
    ]


def cpu_rows() -> list[Row]:
    return [
        *(Row(case(format), peer=format in ("mxfp4", "nvfp4")) for format in FORMATS),
        Row(case("nvfp4", amax_given=False)),
        Row(case("fp8", amax_given=False)),
        *search_rows(),
        Row(case("nvfp4", "amax")),
    ]


def run_once(row: Row, device: torch.device) -> dict:
    """Compiles all that `measure` will run, and checks the result."""
    family = figures.FAMILIES[row.case.operation]
    contest = family.contest(row.case._replace(inputs=1), device)
    for calls in contest.roofs:
        calls[0]()
    if row.host:
        family.host_calls(row.case, device).with_out()
    rival = contest.peer() if row.peer else None
    if device.type == "cuda":
        torch.cuda.synchronize()
    return {"peer_same_bytes": rival.same_bytes} if rival else {}


def measure(row: Row, device: torch.device, roofs: dict) -> dict:
    # A CPU's speed drifts, so there each case takes turns with a roof of its own.
    known = roofs if device.type == "cuda" else None
    result = figures.kernel_figures(row.case, device, row.peer, known)
    return result | (figures.host_figures(row.case, device) if row.host else {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--warm", action="store_true", help="run each case once, and time nothing")
    parser.add_argument("--shard", default="0/1", help="I/N: every Nth case, from number I")
    arguments = parser.parse_args()
    if not (shard := re.fullmatch(r"(\d+)/(\d+)", arguments.shard)) or int(shard[1]) >= int(
        shard[2]
    ):
        parser.error(f"--shard must be I/N with I from 0 to N - 1, got {arguments.shard!r}")
    device = common.parse_device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)

    rows: dict[str, Row] = {}
    for row in gpu_rows() if device.type == "cuda" else cpu_rows():
        if re.search(arguments.only, row.name):
            rows.setdefault(row.name, row._replace(peer=row.peer and not arguments.no_peer))
    print(json.dumps(figures.describe_machine(device) | {"peer": peers.installed()}), flush=True)
    failed, roofs = False, {}
    for row in list(rows.values())[int(shard[1]) :: int(shard[2])]:
        start = time.perf_counter()
        try:
            result = run_once(row, device) if arguments.warm else measure(row, device, roofs)
        except Exception as error:  # the other cases are still worth their time
            failed, result = True, {"error": f"{type(error).__name__}: {error}"[-2000:]}
        result["wall_s"] = round(time.perf_counter() - start, 2)
        print(json.dumps({"name": row.name} | figures.describe(row.case) | result), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
