"""Finds in a compiled kernel the faults that would give wrong results in silence."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

#: How many registers an instruction writes, if its opcode has one of these.
_WIDTHS = {r"\.128|LDSM.*\.4$": 4, r"\.64|\.WIDE|CS2R$|LDSM.*\.2$": 2}
#: `WARPGROUP.DEPBAR` counts no further back.
_OLDEST_GROUP = 8


def check_reductions(ir: str) -> None:
    """Triton 3.6 shuffles as if the lanes along a reduced axis were consecutive bits of the lane's
    number. Where a reordered tile breaks that, it silently reduces the wrong elements."""
    lanes = dict(re.findall(r"^(#linear\d*) = .* lane = (.*), warp", ir, re.MULTILINE))
    for number, layout in re.findall(r'"tt.reduce".*?axis = (\d).*?}\) : \((.*?)\)', ir, re.DOTALL):
        axis = int(number)
        for sliced in re.findall(r"dim = (\d)", layout):
            axis += axis >= int(sliced)
        for name in re.findall(r"#linear\d*", layout):
            along = "".join("x" if base[axis] else " " for base in json.loads(lanes[name]))
            if len(along.split()) > 1:
                raise RuntimeError("Triton would miscompile a reduction over scattered lanes")


def check_lanes(ir: str) -> None:
    """Triton takes an inline `mma.sync` for an elementwise operation, and may give it any layout.
    It is right only if neighbours along the last axis are neighbouring lanes."""
    in_order = r"sizePerThread = \[(?:\d+, )*1\], threadsPerWarp = \[(?:1, )*32\]"
    allowed = re.findall(rf"^(#blocked\d*) = #ttg.blocked<{{{in_order}", ir, re.MULTILINE)
    layouts = re.findall(r'"mma\.sync.*-> tensor<\w+, (#[\w.]+)', ir)
    if len(layouts) < ir.count('"mma.sync') or not set(layouts) <= set(allowed):
        raise RuntimeError("Triton may give mma.sync its operands in the wrong lanes")


class _Instruction(NamedTuple):
    is_conditional: bool
    opcode: str
    operands: list[str]


def check_wgmma_operands(sass: str) -> None:
    """A `wgmma` reads the registers of its left operand until it ends. In a pipelined loop, Triton
    3.6 lets the next iteration overwrite them before that."""
    code = parse(sass)
    if not any("GMMA" in instruction.opcode for instruction in code.values()):
        raise RuntimeError("cuobjdump shows none of the kernel's wgmma, so they cannot be checked")
    if found := min(_overwrites(code), default=None):
        raise RuntimeError(f"at {found:#x}, the kernel would overwrite what a wgmma still reads")


def parse(sass: str) -> dict[int, _Instruction]:
    lines = re.findall(r"/\*([0-9a-f]+)\*/\s+(@\S+ )?(\S+) ?(.*?) ?;", sass)
    return {
        int(address, 16): _Instruction(bool(guard), opcode, operands.split(", "))
        for address, guard, opcode, operands in lines
    }


def _overwrites(code: dict[int, _Instruction]) -> Iterator[int]:
    """Follows each left operand along every path, until a wait covers its group."""
    pending = [
        (address, _registers(each.operands[1], 4), 0)
        for address, each in code.items()
        if "GMMA" in each.opcode and _registers(each.operands[1], 4)
    ]
    seen = set()
    while pending:
        # `closed` counts the groups that were committed since, its own among them.
        state = address, operand, closed = pending.pop()
        if state in seen or address not in code:
            continue
        seen.add(state)
        instruction = is_conditional, opcode, operands = code[address]
        if "GMMA" in opcode:
            closed = min(closed + ("gsb0" in operands), _OLDEST_GROUP)
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            if closed > int(operands[1], 16) and not is_conditional:
                continue
        elif operand & _written(instruction):
            yield address
        pending += [(after, operand, closed) for after in _successors(address, instruction)]


def _registers(operand: str, count: int) -> frozenset[int]:
    first = re.match(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


def _written(instruction: _Instruction) -> frozenset[int]:
    """The result comes first, except in the few instructions that also give a predicate."""
    _, opcode, operands = instruction
    follows = opcode.startswith(("LOP3", "SHFL", "ATOM")) and operands[0].startswith("P")
    width = next((width for name, width in _WIDTHS.items() if re.search(name, opcode)), 1)
    return _registers(operands[follows], width)


def _successors(address: int, instruction: _Instruction) -> Iterator[int]:
    is_conditional, opcode, operands = instruction
    if opcode.startswith(("BRX", "JMX")):
        raise RuntimeError("a wgmma runs across a computed jump, so it cannot be checked")
    if opcode.startswith(("BRA", "CALL")):
        yield int(operands[-1], 16)
    if is_conditional or len(operands) > 1 or not opcode.startswith(("BRA", "EXIT")):
        yield address + 16
