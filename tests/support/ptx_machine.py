"""Runs the casts' inline PTX in NumPy, so that the interpreter can take the paths of newer GPUs.

A register is an array of `uint64`, with one entry for each thread.
"""

import functools
import re
from types import SimpleNamespace

import numpy as np
import torch

_WIDTHS = {"h": 16, "r": 32, "f": 32, "l": 64}
_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_SIGN, _NAN = 0x80000000, 0x7FFFFFFF
_WITHOUT_RESULT = ("griddepcontrol", "prefetch")
_INTEGER = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "shl": np.left_shift,
    "shr": np.right_shift,
}


def _floats(register):
    return register.astype(np.uint32).view(np.float32)


def _bits(values):
    """Of computed values, whose NaN on a GPU is always the same."""
    values = np.asarray(values, np.float32)
    return np.where(np.isnan(values), _NAN, values.view(np.uint32)).astype(np.uint64)


def _fma(a, b, c):
    """The sum is rounded to odd in 64 bits, so that its rounding to 32 is the only one."""
    product, addend = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + addend
    share = total - product
    error = (product - (total - share)) + (addend - share)
    is_inexact = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(is_inexact, np.nextafter(total, np.copysign(np.inf, error)), total)


def _narrow(values, dtype):
    """The bits of the nearest value."""
    codes = torch.from_numpy(np.ascontiguousarray(values)).to(dtype)
    bits = codes.view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy()
    mask = 2 ** (8 * dtype.itemsize) - 1
    return np.where(np.isnan(values), mask >> 1, bits.astype(np.int64) & mask).astype(np.uint64)


def _convert(modifiers, *sources):
    target, source = modifiers[-2:]
    if target[:4] in _FP8:
        dtype = _FP8[target[:4]]
        largest = torch.finfo(dtype).max
        high, low = (_narrow(_floats(s).clip(-largest, largest), dtype) for s in sources)
        return high << 8 | low
    if source[:4] in _FP8:
        values = torch.arange(256, dtype=torch.uint8).view(_FP8[source[:4]]).float().numpy()
        halves = _narrow(values, torch.float16)
        return halves[sources[0] >> 8] << 16 | halves[sources[0] & 255]
    if target in ("f16x2", "bf16x2"):
        dtype = torch.float16 if target == "f16x2" else torch.bfloat16
        return _narrow(_floats(sources[0]), dtype) << 16 | _narrow(_floats(sources[1]), dtype)
    return {
        "sat.f32.f32": lambda bits: _bits(np.fmax(_floats(bits), 0).clip(max=1) + 0),
        "rni.u32.f32": lambda bits: np.rint(_floats(bits)).astype(np.uint64),
        "rn.f32.u32": _bits,
        **dict.fromkeys(("u8.u32", "u16.u32", "u32.u8", "u32.u16"), lambda bits: bits),
    }[".".join(modifiers)](*sources)


def _extreme(name, modifiers, a, b):
    if modifiers[-1] == "bf16x2":
        scalar = functools.partial(_extreme, name, [*modifiers[:-1], "f32"])
        low, high = (scalar(a >> shift << 16, b >> shift << 16) >> 16 for shift in (0, 16))
        return high << 16 | low
    drops, keeps = (np.fmin, np.minimum) if name == "min" else (np.fmax, np.maximum)
    choose = keeps if "NaN" in modifiers else drops
    if "xorsign" not in modifiers:
        return _bits(choose(_quiet(_floats(a)), _quiet(_floats(b))))
    magnitude = _bits(choose(abs(_quiet(_floats(a))), abs(_quiet(_floats(b)))))
    return np.where(magnitude == _NAN, magnitude, magnitude | (a ^ b) & _SIGN)


def _quiet(values):
    """NumPy's `fmin` and `fmax` may keep a signalling NaN."""
    return _floats(_bits(values))


def _permute(low, high, selector):
    both, result = high << 32 | low, 0
    for place in range(4):
        digit = selector >> 4 * place
        byte = both >> 8 * (digit & 7) & 255
        result |= np.where(digit & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _look_up(a, b, c, table):
    result = 0
    for row in range(8):
        term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result |= term * (table >> row & 1)
    return result


def _reciprocal(bits):
    """The nearest one, and so one of the results that the manual allows."""

    def flushed(values):
        return np.where(abs(values) < 2.0**-126, values * 0, values)

    return _bits(flushed(1 / flushed(_floats(bits))))


def _execute(opcode, *sources):
    name, *modifiers = opcode.split(".")
    if name == "cvt":
        return _convert(modifiers, *sources)
    if name in ("min", "max") and modifiers[-1] != "u32":
        return _extreme(name, modifiers, *sources)
    if modifiers[-1] in ("b32", "u32") and name in _INTEGER:
        return _INTEGER[name](*sources)
    return {
        "mov.b32": lambda bits: bits,
        "mov.b64": lambda bits: bits,
        "mul.rn.f32": lambda a, b: _bits(_floats(a) * _floats(b)),
        "fma.rn.f32": lambda *operands: _bits(_fma(*map(_floats, operands))),
        "rcp.approx.ftz.f32": _reciprocal,
        "prmt.b32": _permute,
        "lop3.b32": _look_up,
        "dp2a.lo.u32.u32": lambda a, b, c: (
            (a & 0xFFFF) * (b & 255) + (a >> 16) * (b >> 8 & 255) + c
        ),
        "setp.gt.u32": lambda a, b: (a > b).astype(np.uint64),
        "selp.b32": lambda a, b, condition: np.where(condition, a, b),
    }[opcode](*sources)


@functools.cache
def _parse(text):
    """The width of each declared register, and each instruction's opcode and operands."""
    widths, instructions = {}, []
    for statement in re.sub(r"//.*", "", text).split(";"):
        opcode, _, rest = statement.lstrip("{} \n").partition(" ")
        if opcode == ".reg":
            kind, _, names = rest.partition(" ")
            width = 1 if kind == ".pred" else int(kind[2:])
            widths |= dict.fromkeys(re.findall(r"\w+", names), width)
        elif opcode and not opcode.startswith(_WITHOUT_RESULT):
            operands = re.findall(r"\{.*?\}|[$\w]+", rest)
            instructions.append((opcode, [re.findall(r"[$\w]+", each) for each in operands]))
    return widths, instructions


def run(text, constraints, inputs):
    """The outputs of inline PTX, from a register for each of its inputs."""
    kinds, (declared, instructions) = constraints.split(","), _parse(text)
    widths = declared | {f"${number}": _WIDTHS[kind[-1]] for number, kind in enumerate(kinds)}
    count = len(kinds) - len(inputs)
    registers = {f"${number}": value for number, value in enumerate(inputs, count)}

    def read(names):
        if names[0][0].isdigit():
            return np.array([int(re.sub("^0f", "0x", names[0]), 0)], np.uint64)
        return sum(registers[name] << widths[name] * place for place, name in enumerate(names))

    for opcode, (targets, *sources) in instructions:
        with np.errstate(all="ignore"):
            result = _execute(opcode, *map(read, sources))
        for place, name in enumerate(targets):
            registers[name] = result >> widths[name] * place & 2 ** widths[name] - 1
    return [registers.get(f"${number}") for number in range(count)]


def _run_on_tensors(text, constraints, tensors, dtypes, pack):
    """Each thread takes `pack` neighbours, and narrow ones share registers, as in Triton."""
    shape = tensors[0].shape
    inputs = []
    for tensor in tensors:
        neighbours = np.resize(tensor, (-(-tensor.size // pack), pack))
        inputs += [*neighbours.view(f"u{_unit(tensor.dtype, pack)}").astype(np.uint64).T]
    outputs = iter(run(text, constraints, inputs))
    for dtype in dtypes:
        unit = _unit(dtype, pack)
        registers = [next(outputs) for _ in range(pack * dtype.itemsize // unit)]
        values = np.stack(registers, 1).astype(f"u{unit}").view(dtype)
        yield values.flatten()[: tensors[0].size].reshape(shape)


def _unit(dtype, pack):
    """The bytes that a register holds."""
    return max(dtype.itemsize, min(4, dtype.itemsize * pack))


def install(monkeypatch, rewrite):
    """The interpreter runs `rewrite` of any inline PTX, and rounds and compares as a GPU does."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def inline_asm(_, text, constraints, operands, types, is_pure, pack):
        kinds = [kind.scalar for kind in types]
        dtypes = [np.dtype(interpreter._get_np_dtype(kind)) for kind in kinds]
        tensors = [operand.data for operand in operands]
        if text.startswith(_WITHOUT_RESULT):
            results = [np.zeros(tensors[0].shape if tensors else 1, dtypes[0])]
        else:
            results = [*_run_on_tensors(rewrite(text), constraints, tensors, dtypes, pack)]
        return SimpleNamespace(get_result=lambda index: handle(results[index], kinds[index]))

    def computed(function):
        def operation(_, *operands):
            assert all(operand.dtype.scalar == tl.float32 for operand in operands)
            values = function(*(_quiet(operand.data) for operand in operands))
            return handle(_floats(_bits(values)), tl.float32)

        return operation

    def truncate(_, source, kind):
        dtype = torch.bfloat16 if kind.scalar == tl.bfloat16 else torch.float16
        bits = _narrow(source.data, dtype).astype(np.uint16)
        return handle(bits.view(interpreter._get_np_dtype(kind.scalar)), kind.scalar)

    def reduce_by_halves(reduction, inputs):
        """Triton's would call the function for each element."""
        (source,) = inputs
        values = source.handle.data
        while values.shape[reduction.axis] > 1:
            halves = np.split(values, 2, reduction.axis)
            halves = [reduction.to_tensor(half.copy(), source.dtype) for half in halves]
            values = reduction.combine_fn(*halves).handle.data
        return [reduction.to_tensor(values.squeeze(reduction.axis), source.dtype)]

    monkeypatch.setattr(builder, "create_inline_asm", inline_asm)
    monkeypatch.setattr(builder, "create_fp_trunc", truncate)
    monkeypatch.setattr(interpreter.ReduceOps, "generic_reduce", reduce_by_halves)
    functions = {"fma": _fma, "fmul": np.multiply, "fadd": np.add, "fsub": np.subtract}
    for name, function in (functions | {"minnumf": np.fmin, "maxnumf": np.fmax}).items():
        monkeypatch.setattr(builder, f"create_{name}", computed(function))
