"""Models of the instructions that Blackwell adds, in PTX that Hopper runs.

They follow the PTX manual, and share no arithmetic with the package. Each replaces one instruction
in the kernel's text, so the order of operands and the packing around it stay Blackwell's own.
"""

import functools
import hashlib
import re
from pathlib import Path

from blockscale.formats import E2M1, E2M3, E3M2

_ELEMENTS = {f"{element.name}x2": element for element in (E2M1, E2M3, E3M2)}
_INSTRUCTION = re.compile(r"\b(\w+\.[\w.]*(?:e2m1|e2m3|e3m2|ue8m0|f32)x2[\w.]*)\s+(.*?);")
_REGISTERS = ".reg .b32 m_x, m_y, m_e, m_low, m_high, m_both; .reg .pred m_p;"


def _encode(element, source, target):
    """To nearest even. Too large a magnitude gives the largest, and so does a NaN, without sign."""
    least = 128 - element.bias  # fp32's exponent field for the least normal value
    largest = element.max_code + (least - 1 << element.mantissa_bits) << 23 - element.mantissa_bits
    return f"""mov.b32 m_y, {source}; and.b32 m_x, m_y, 0x7FFFFFFF;
        setp.gt.u32 m_p, m_x, 0x7F800000; selp.b32 m_y, 0, m_y, m_p;
        shr.b32 m_y, m_y, 31; shl.b32 {target}, m_y, {element.bits - 1};
        min.u32 m_x, m_x, {largest}; shr.b32 m_e, m_x, 23; max.u32 m_e, m_e, {least};
        sub.u32 m_y, {254 + element.mantissa_bits}, m_e; shl.b32 m_y, m_y, 23;
        mul.rn.f32 m_x, m_x, m_y; cvt.rni.u32.f32 m_x, m_x;
        sub.u32 m_e, m_e, {least}; shl.b32 m_e, m_e, {element.mantissa_bits};
        add.u32 m_x, m_x, m_e; or.b32 {target}, {target}, m_x;"""


def _decode(element, shift, target):
    """To fp32, from the code that lies `shift` bits up in `m_both`."""
    bits = element.mantissa_bits
    return f"""shr.b32 m_y, m_both, {shift}; and.b32 m_x, m_y, {element.sign_bit - 1};
        and.b32 m_y, m_y, {element.sign_bit}; shl.b32 {target}, m_y, {32 - element.bits};
        shr.b32 m_e, m_x, {bits}; max.u32 m_e, m_e, 1; sub.u32 m_e, m_e, 1;
        shl.b32 m_y, m_e, {bits}; sub.u32 m_x, m_x, m_y; cvt.rn.f32.u32 m_x, m_x;
        add.u32 m_e, m_e, {128 - element.bias - bits}; shl.b32 m_e, m_e, 23;
        mul.rn.f32 m_x, m_x, m_e; or.b32 {target}, {target}, m_x;"""


def _round_up(source, target):
    """To a power of two from 2^-127 to 2^127. A NaN gives 255."""
    return f"""mov.b32 m_x, {source}; and.b32 m_x, m_x, 0x7FFFFFFF; shr.b32 m_e, m_x, 23;
        and.b32 m_y, m_x, 0x7FFFFF; min.u32 m_y, m_y, 1; add.u32 m_e, m_e, m_y;
        min.u32 m_e, m_e, 254; setp.gt.u32 m_p, m_x, 0x400000; selp.b32 m_e, m_e, 0, m_p;
        setp.gt.u32 m_p, m_x, 0x7F800000; selp.b32 {target}, 255, m_e, m_p;"""


def _join(encode, width, target, high, low):
    """The first source gives the upper half."""
    return f"""{encode(high, "m_high")} {encode(low, "m_low")} shl.b32 m_high, m_high, {width};
        or.b32 m_both, m_high, m_low; cvt.u{2 * width}.u32 {target}, m_both;"""


def _paired(name, target, *sources):
    low, high = ([f"m_{half}{n}" for n in range(len(sources))] for half in ("low", "high"))
    split = (f"mov.b64 {{{a}, {b}}}, {x};" for a, b, x in zip(low, high, sources, strict=True))
    return f""".reg .b32 {", ".join(low + high)}; {" ".join(split)}
        {name}.rn.f32 m_low, {", ".join(low)}; {name}.rn.f32 m_high, {", ".join(high)};
        mov.b64 {target}, {{m_low, m_high}};"""


def _model(opcode, operands):
    match opcode.split("."):
        case [("mul" | "fma") as name, "rn", "f32x2"]:
            return _paired(name, *operands)
        case ["cvt", "rp", "satfinite", "ue8m0x2", "f32"]:
            return _join(_round_up, 8, *operands)
        case ["cvt", "rn", "satfinite", name, "f32"]:
            element = _ELEMENTS[name]
            return _join(functools.partial(_encode, element), _width(element), *operands)
        case ["cvt", "rn", "f16x2", name]:
            element, (target, source) = _ELEMENTS[name], operands
            return f"""cvt.u32.u{2 * _width(element)} m_both, {source};
                {_decode(element, 0, "m_low")} {_decode(element, _width(element), "m_high")}
                cvt.rn.f16x2.f32 {target}, m_high, m_low;"""
    raise NotImplementedError(f"{opcode} has no model")


def _width(element):
    """FP6 has a byte for each code."""
    return 4 if element.bits == 4 else 8


@functools.lru_cache(64)
def with_models(ptx):
    def replace(match):
        return f"{{ {_REGISTERS} {_model(match[1], re.split(r', *', match[2]))} }}"

    return _INSTRUCTION.sub(replace, ptx)


def install(monkeypatch):
    """Triton puts the models into every kernel that it compiles, under cache keys of their own."""
    from triton.backends.nvidia.compiler import CUDABackend

    make_cubin, usual_hash = CUDABackend.make_cubin, CUDABackend.hash
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    def assemble(backend, ptx, *rest):
        return make_cubin(backend, with_models(ptx), *rest)

    monkeypatch.setattr(CUDABackend, "make_cubin", assemble)
    monkeypatch.setattr(CUDABackend, "hash", lambda backend: usual_hash(backend) + digest)
