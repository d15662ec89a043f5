"""All of the package's inline PTX. The interpreter can run none of it."""

import triton
import triton.language as tl


@triton.jit
def encode_fp8(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """fp32 to FP8 codes, rounded once and saturated (sm_89 and later)."""
    CVT: tl.constexpr = "cvt.rn.satfinite." + ELEMENT.name + "x2.f32"
    return tl.inline_asm_elementwise(
        "{ .reg .b16 lo, hi; "
        + CVT
        + " lo, $2, $1; "
        + CVT
        + " hi, $4, $3; mov.b32 $0, {lo, hi}; }",
        "=r,f,f,f,f",
        [values],
        dtype=tl.uint8,
        is_pure=True,
        pack=4,
    )


@triton.jit
def decode_fp8(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """FP8 codes to fp16, which holds them all exactly (sm_89 and later)."""
    CVT: tl.constexpr = "cvt.rn.f16x2." + ELEMENT.name + "x2"
    return tl.inline_asm_elementwise(
        "{ .reg .b16 lo, hi; mov.b32 {lo, hi}, $2; " + CVT + " $0, lo; " + CVT + " $1, hi; }",
        "=r,=r,r",
        [codes],
        dtype=tl.float16,
        is_pure=True,
        pack=4,
    )


@triton.jit
def prefetch_to_l2(pointers: tl.tensor) -> None:
    """Start to fetch the lines of these addresses. L2 is coherent, so this is never stale."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr, INVITES: tl.constexpr = True) -> None:
    """Under programmatic dependent launch (sm_90): block until the stream's previous kernel has
    ended and its writes are visible. If this one `INVITES` the next, and that asked for it, it
    becomes resident now; otherwise when this one's programs have ended."""
    if OVERLAP:
        INVITE: tl.constexpr = "griddepcontrol.launch_dependents; " if INVITES else ""
        tl.inline_asm_elementwise(
            INVITE + "griddepcontrol.wait; // $0",
            "=r",
            [],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
