"""All of the package's inline PTX. Triton's interpreter can run none of it by itself.

What needs sm_100 has run only with models in the place of its instructions.
"""

from typing import Any

import triton
import triton.language as tl

#: Registers of a thread, as a tuple of tensors. The interpreter's comprehensions give a list.
#: Triton evaluates annotations, so they name it in quotes.
Several = Any


@triton.constexpr_function
def _encode_four(name: str, bits: int) -> str:
    convert = f"cvt.rn.satfinite.{name}x2.f32"
    if bits > 4:
        pairs = f".reg .b16 lo, hi; {convert} lo, $2, $1; {convert} hi, $4, $3;"
        return f"{{ {pairs} mov.b32 $0, {{lo, hi}}; }}"
    # A pair shares a byte. Each is written twice, and then cut to one code.
    pairs = f".reg .b8 lo, hi; .reg .b32 t; {convert} lo, $2, $1; {convert} hi, $4, $3;"
    spread = "shr.b32 t, $0, 4; prmt.b32 $0, $0, t, 0x6240; and.b32 $0, $0, 0x0F0F0F0F;"
    return f"{{ {pairs} mov.b32 $0, {{lo, lo, hi, hi}}; {spread} }}"


@triton.jit
def encode(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """fp32 to a code in each byte, rounded once and saturated: FP8 from sm_89, others sm_100."""
    ASM: tl.constexpr = _encode_four(ELEMENT.name, ELEMENT.bits)
    return tl.inline_asm_elementwise(ASM, "=r,f,f,f,f", [values], tl.uint8, is_pure=True, pack=4)


@triton.jit
def encode_word(four: "Several", ELEMENT: tl.constexpr) -> tl.tensor:
    """As `encode`, from four tensors to one of words."""
    ASM: tl.constexpr = _encode_four(ELEMENT.name, ELEMENT.bits)
    return tl.inline_asm_elementwise(ASM, "=r,f,f,f,f", four, tl.int32, is_pure=True, pack=1)


@triton.constexpr_function
def _encode_eight() -> str:
    pairs = (f"cvt.rn.satfinite.e2m1x2.f32 b{i}, ${i + 5}, ${i + 1};" for i in range(4))
    return f"{{ .reg .b8 b0, b1, b2, b3; {' '.join(pairs)} mov.b32 $0, {{b0, b1, b2, b3}}; }}"


@triton.jit
def encode_eight_e2m1(even: "Several", odd: "Several") -> tl.tensor:
    """Four tensors for the low nibbles and four for the high ones, to one of words (sm_100)."""
    ASM: tl.constexpr = _encode_eight()
    REGISTERS: tl.constexpr = "=r,f,f,f,f,f,f,f,f"
    return tl.inline_asm_elementwise(ASM, REGISTERS, even + odd, tl.int32, is_pure=True, pack=1)


@triton.jit
def nan_to_zero(values: tl.tensor) -> tl.tensor:
    """In one instruction, for a NaN without a sign, as a product's is (sm_86)."""
    ASM: tl.constexpr = "max.xorsign.abs.f32 $0, $1, 0f00000000;"
    return tl.inline_asm_elementwise(ASM, "=f,f", [values], tl.float32, is_pure=True, pack=1)


@triton.constexpr_function
def _encode_four_as_fp8(mantissa_bits: int) -> str:
    convert = f"cvt.rn.satfinite.e{7 - mantissa_bits}m{mantissa_bits}x2.f32"
    return f"""{{ .reg .b16 lo, hi; .reg .b32 codes, nans, signs;
        {convert} lo, $2, $1; {convert} hi, $4, $3; mov.b32 codes, {{lo, hi}};
        shl.b32 nans, codes, 1; prmt.b32 nans, nans, 0, 0xBA98; shr.b32 signs, codes, 2;
        lop3.b32 codes, codes, signs, 0x1F1F1F1F, 0xE4; lop3.b32 $0, codes, nans, 0x3F3F3F3F, 0x20;
    }}"""


@triton.jit
def shrink_to_fp8(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """FP6 is the bottom of the FP8 type with its mantissa, subnormals included."""
    SHRINK: tl.constexpr = 2.0 ** (ELEMENT.bias - (2 ** (6 - ELEMENT.mantissa_bits) - 1))
    operands = [values * SHRINK, tl.full((), ELEMENT.max * SHRINK, tl.float32)]
    CLAMP: tl.constexpr = "min.NaN.xorsign.abs.f32 $0, $1, $2;"
    return tl.inline_asm_elementwise(CLAMP, "=f,f,f", operands, tl.float32, is_pure=True, pack=1)


@triton.jit
def encode_fp6(shrunk: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """From sm_89. After `shrink_to_fp8` only a NaN sets bit 6, which then clears its byte."""
    ASM: tl.constexpr = _encode_four_as_fp8(ELEMENT.mantissa_bits)
    return tl.inline_asm_elementwise(ASM, "=r,f,f,f,f", [shrunk], tl.uint8, is_pure=True, pack=4)


@triton.jit
def encode_fp6_word(four: "Several", ELEMENT: tl.constexpr) -> tl.tensor:
    """As `encode_fp6`, from four tensors to one of words."""
    ASM: tl.constexpr = _encode_four_as_fp8(ELEMENT.mantissa_bits)
    return tl.inline_asm_elementwise(ASM, "=r,f,f,f,f", four, tl.int32, is_pure=True, pack=1)


@triton.constexpr_function
def _decode_four(name: str, bits: int) -> str:
    convert = f"cvt.rn.f16x2.{name}x2"
    if bits > 4:
        pairs = ".reg .b16 lo, hi; mov.b32 {lo, hi}, $2;"
    else:
        pairs = ".reg .b8 lo, hi, a, b; .reg .b32 t; shr.b32 t, $2, 4; or.b32 t, t, $2; "
        pairs += "mov.b32 {lo, a, hi, b}, t;"
    return f"{{ {pairs} {convert} $0, lo; {convert} $1, hi; }}"


@triton.jit
def decode(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The inverse of `encode`, to fp16, which holds every code exactly."""
    ASM: tl.constexpr = _decode_four(ELEMENT.name, ELEMENT.bits)
    return tl.inline_asm_elementwise(ASM, "=r,=r,r", [codes], tl.float16, is_pure=True, pack=4)


@triton.jit
def encode_scale(values: tl.tensor) -> tl.tensor:
    """As `encode`, to E4M3, but each to an int16. Scales repeat within a thread, and ptxas 12.8
    drops half of a packed conversion whose two pairs are the same."""
    ASM: tl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, 0f00000000, $1;"
    return tl.inline_asm_elementwise(ASM, "=h,f", [values], tl.int16, is_pure=True, pack=1)


@triton.jit
def decode_scale(codes: tl.tensor) -> tl.tensor:
    ASM: tl.constexpr = "{ .reg .b32 t; cvt.rn.f16x2.e4m3x2 t, $1; cvt.u16.u32 $0, t; }"
    pairs = codes.to(tl.int16)
    return tl.inline_asm_elementwise(ASM, "=h,h", [pairs], tl.float16, is_pure=True, pack=1)


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    """Rounded exactly from 2^-126 to below 2^126, and NaN under that range. These are the
    instructions of `rcp.rn`, without the branch that keeps several from overlapping."""
    guess = rough_reciprocal(values)
    return tl.fma(guess, tl.fma(values, guess * -1.0, 1.0), guess)  # `-guess` would subtract


@triton.jit
def full_reciprocal(values: tl.tensor) -> tl.tensor:
    """As `reciprocal`, up to the largest fp32. A subnormal result is corrected as in `divide`."""
    is_huge = values >= 2.0**126
    drop = tl.where(is_huge, 2.0**-32, 1.0)
    lifted = reciprocal(values * drop)
    guess = lifted * drop
    return tl.where(is_huge, tl.fma(tl.fma(values, guess * -1.0, 1.0) * lifted, drop, guess), guess)


@triton.jit
def divide_constant(DIVIDEND: tl.constexpr, magnitudes: tl.tensor) -> tl.tensor:
    """Rounded exactly, for the dividends that the tests try, without `div.rn`'s branch. An overflow
    gives Inf or NaN."""
    lift = tl.where(magnitudes < 1, 2.0**24, 2.0**-24)
    divisors = magnitudes * lift
    inverse = reciprocal(divisors)
    guess = inverse * DIVIDEND
    return tl.fma(tl.fma(divisors, guess * -1.0, DIVIDEND), inverse, guess) * lift


@triton.jit
def divide(values: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Rounded exactly, for the divisors that the tests try, without `div.rn`'s branch. Inf gives
    NaN. The correction is rounded while it is large, so that a subnormal tie stays one."""
    guess = values * (1.0 / DIVISOR)
    correction = tl.fma(guess, -DIVISOR, values) * (2.0**24 / DIVISOR)
    return tl.fma(correction, 2.0**-24, guess)


@triton.jit
def rough_exp2(values: tl.tensor) -> tl.tensor:
    """Within two units of the last place. Subnormal results are zero."""
    ASM: tl.constexpr = "ex2.approx.ftz.f32 $0, $1;"
    return tl.inline_asm_elementwise(ASM, "=f,f", [values], tl.float32, is_pure=True, pack=1)


@triton.jit
def rough_reciprocal(values: tl.tensor) -> tl.tensor:
    """Within one unit of the last place. Subnormal results are zero."""
    ASM: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
    return tl.inline_asm_elementwise(ASM, "=f,f", [values], tl.float32, is_pure=True, pack=1)


@triton.jit
def multiply(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Rounded by itself. For sm_100, LLVM pairs products and sums, and ptxas 12.9 then fuses the
    pairs although it is told not to."""
    ASM: tl.constexpr = "mul.rn.f32 $0, $1, $2;"
    operands = [first, second]
    return tl.inline_asm_elementwise(ASM, "=f,f,f", operands, tl.float32, is_pure=True, pack=1)


@triton.constexpr_function
def _on_pairs(instruction: str, operands: int) -> str:
    names = "abc"[:operands]
    joined = " ".join(f"mov.b64 {n}, {{${2 * i}, ${2 * i + 1}}};" for i, n in enumerate(names, 1))
    paired = f"{instruction}.rn.f32x2 d, {', '.join(names)};"
    return f"{{ .reg .b64 a, b, c, d; {joined} {paired} mov.b64 {{$0, $1}}, d; }}"


@triton.jit
def multiply_in_pairs(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Two fp32 in each instruction (sm_100). ptxas may fuse it with a sum that follows."""
    ASM: tl.constexpr = _on_pairs("mul", 2)
    operands = [first, second]
    return tl.inline_asm_elementwise(ASM, "=f,=f,f,f,f,f", operands, tl.float32, True, pack=2)


@triton.jit
def fma_in_pairs(first: tl.tensor, second: tl.tensor, addend: tl.tensor) -> tl.tensor:
    ASM: tl.constexpr = _on_pairs("fma", 3)
    operands = [first, second, addend]
    return tl.inline_asm_elementwise(ASM, "=f,=f,f,f,f,f,f,f", operands, tl.float32, True, pack=2)


@triton.jit
def multiply_wide(words: tl.tensor, FACTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high word of each product, which LLVM may take in two instructions."""
    ASM: tl.constexpr = "{ .reg .b64 t; mul.wide.u32 t, $2, $3; mov.b64 {$0, $1}, t; }"
    operands = [words, tl.full((), FACTOR, tl.uint32)]
    low, high = tl.inline_asm_elementwise(
        ASM, "=r,=r,r,r", operands, (tl.uint32, tl.uint32), is_pure=True, pack=1
    )
    return low, high


@triton.jit
def add_weighted_halves(words: tl.tensor, weights: tl.tensor, addends: tl.tensor) -> tl.tensor:
    """The addend plus each 16-bit half of the word times that byte of the weights."""
    ASM: tl.constexpr = "dp2a.lo.u32.u32 $0, $1, $2, $3;"
    operands = [words, weights, addends]
    return tl.inline_asm_elementwise(ASM, "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1)


@triton.jit
def saturate(values: tl.tensor) -> tl.tensor:
    """Clamp to [0, 1], and NaN to 0. It merges into the instruction that made the values."""
    ASM: tl.constexpr = "cvt.sat.f32.f32 $0, $1;"
    return tl.inline_asm_elementwise(ASM, "=f,f", [values], tl.float32, is_pure=True, pack=1)


@triton.jit
def merge_bits(low: tl.tensor, high: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """`low & MASK | high & ~MASK`, which LLVM would turn into two instructions."""
    operands = [low, high, tl.full((), MASK, tl.int32)]
    ASM: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xE4;"
    return tl.inline_asm_elementwise(ASM, "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1)


@triton.jit
def round_up_to_e8m0(values: tl.tensor) -> tl.tensor:
    """The byte of the smallest power of two that is no less, at most 254 (sm_100)."""
    ASM: tl.constexpr = "{ .reg .b16 t; cvt.rp.satfinite.ue8m0x2.f32 t, 0f00000000, $1; "
    return tl.inline_asm_elementwise(
        ASM + "cvt.u32.u16 $0, t; }", "=r,f", [values], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, SELECTOR: tl.constexpr) -> tl.tensor:
    """Each hex digit picks one of the eight bytes or, with 8 added, copies of that byte's sign."""
    operands = [low, high, tl.full((), SELECTOR, tl.int32)]
    ASM: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(ASM, "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1)


@triton.constexpr_function
def _with_type(asm: str, dtype: tl.dtype) -> str:
    return asm.replace("TYPE", "bf16" if dtype == tl.bfloat16 else "f16")


@triton.jit
def fma_pairs(
    first: tl.tensor, second: tl.tensor, addend: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Of words that hold two bf16 or fp16. Subnormals count."""
    ASM: tl.constexpr = _with_type("fma.rn.TYPEx2 $0, $1, $2, $3;", DTYPE)
    operands = [first, second, addend]
    return tl.inline_asm_elementwise(ASM, "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1)


@triton.jit
def least_of_pairs(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Of words that hold two bf16."""
    ASM: tl.constexpr = "min.bf16x2 $0, $1, $2;"
    return tl.inline_asm_elementwise(ASM, "=r,r,r", [first, second], tl.int32, is_pure=True, pack=1)


@triton.jit
def largest_of_pairs(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The larger magnitudes of words that hold two bf16, under any sign. A NaN wins (sm_86)."""
    ASM: tl.constexpr = "max.NaN.xorsign.abs.bf16x2 $0, $1, $2;"
    return tl.inline_asm_elementwise(ASM, "=r,r,r", [first, second], tl.int32, is_pure=True, pack=1)


@triton.jit
def decode_e4m3_pair(codes: tl.tensor) -> tl.tensor:
    """The two bytes of an int16, to a word of two fp16 (sm_89)."""
    ASM: tl.constexpr = "cvt.rn.f16x2.e4m3x2 $0, $1;"
    return tl.inline_asm_elementwise(ASM, "=r,h", [codes], tl.int32, is_pure=True, pack=1)


@triton.jit
def halves(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high one. Unlike shifts, this vanishes where they are paired again."""
    ASM: tl.constexpr = "mov.b32 {$0, $1}, $2;"
    low, high = tl.inline_asm_elementwise(
        ASM, "=h,=h,r", [words], (tl.int16, tl.int16), is_pure=True, pack=1
    )
    return low, high


@triton.jit
def mma(left: "Several", right: "Several", sums: "Several", DTYPE: tl.constexpr) -> "Several":
    """A warp adds a 16x16 by 16x8 product to its sums. Each lane brings four, two and four
    registers, and the lanes lie along the last axis."""
    ASM: tl.constexpr = _with_type(
        "mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        DTYPE,
    )
    REGISTERS: tl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
    return tl.inline_asm_elementwise(
        ASM, REGISTERS, left + right + sums, (tl.float32,) * 4, is_pure=False, pack=1
    )


@triton.constexpr_function
def _declare_shared(size: int) -> str:
    return f"{{ .shared .align 16 .b8 own[{size}]; mov.u32 $0, own; }}"


@triton.jit
def allocate_shared(BYTES: tl.constexpr) -> tl.tensor:
    """The address of shared memory that Triton knows nothing of, at most 48 KiB."""
    ASM: tl.constexpr = _declare_shared(BYTES)
    return tl.inline_asm_elementwise(ASM, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def store_shared(addresses: tl.tensor, values: tl.tensor) -> None:
    ASM: tl.constexpr = "st.shared.f32 [$1], $2; // $0"
    tl.inline_asm_elementwise(ASM, "=r,r,f", [addresses, values], tl.int32, is_pure=False, pack=1)


@triton.jit
def load_shared(addresses: tl.tensor) -> tl.tensor:
    ASM: tl.constexpr = "ld.shared.f32 $0, [$1];"
    return tl.inline_asm_elementwise(ASM, "=f,r", [addresses], tl.float32, is_pure=False, pack=1)


@triton.jit
def wait_for_wgmma() -> None:
    """Until all of this warp's have ended (sm_90 alone)."""
    ASM: tl.constexpr = "wgmma.wait_group.sync.aligned 0; // $0"
    tl.inline_asm_elementwise(ASM, "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.constexpr_function
def _masked_load(kind: str, words: int) -> str:
    """Never `.nc`, which ptxas may move before the wait for the previous kernel."""
    results = [f"${number}" for number in range(words)]
    clear = " ".join(f"mov.b32 {result}, 0;" for result in results)
    load = f"ld.global{kind} {{{', '.join(results)}}}, [${words}];"
    return f"{{ .reg .pred p; setp.ne.b32 p, ${words + 1}, 0; {clear} @p {load} }}"


@triton.jit
def load_unit(pointers: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """1, 2 or 4 bytes in a word, or zero. Unlike `tl.load`, it asks for no layout."""
    ASM: tl.constexpr = _masked_load((".u8", ".u16", ".u32")[BYTES // 2], 1)
    operands = [pointers, mask.to(tl.int32)]
    return tl.inline_asm_elementwise(ASM, "=r,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def load_words(pointers: tl.tensor, mask: tl.tensor, ONCE: tl.constexpr) -> "Several":
    """Four words, or zeros. What is read only `ONCE` stays out of L1, and L2 gets its line."""
    ASM: tl.constexpr = _masked_load(".L1::no_allocate.L2::128B.v4.b32" if ONCE else ".v4.b32", 4)
    operands = [pointers, mask.to(tl.int32)]
    return tl.inline_asm_elementwise(
        ASM, "=r,=r,=r,=r,l,r", operands, (tl.int32,) * 4, is_pure=False, pack=1
    )


@triton.jit
def prefetch_to_l2(pointers: tl.tensor) -> None:
    """Start to fetch the lines of these addresses. L2 is coherent, so this is never stale."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def prefetch_run_to_l2(start: tl.tensor, size: tl.tensor) -> None:
    """The same for a run of bytes, once for the program (sm_90). Both are multiples of 16."""
    ASM: tl.constexpr = (
        "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; "
        "setp.gt.and.s32 p, $2, 0, p; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0"
    )
    tl.inline_asm_elementwise(ASM, "=r,l,r", [start, size], tl.int32, is_pure=False, pack=1)


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr, INVITES: tl.constexpr = True) -> None:
    """Under programmatic dependent launch (sm_90): block until the stream's previous kernel has
    ended and its writes are visible. If this one `INVITES` the next, and that asked for it, it
    becomes resident then; otherwise when this one's programs have ended.

    The wait comes first. An earlier invitation would start the next kernel beside the previous one,
    and other libraries' kernels read weights before their own wait."""
    if OVERLAP:
        INVITE: tl.constexpr = " griddepcontrol.launch_dependents;" if INVITES else ""
        ASM: tl.constexpr = "griddepcontrol.wait;" + INVITE + " // $0"
        tl.inline_asm_elementwise(ASM, "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def round_to_pair(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two fp32 as a pair of bf16 in an int32, ties to even."""
    ASM: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
    return tl.inline_asm_elementwise(ASM, "=r,f,f", [low, high], tl.int32, is_pure=True, pack=1)
