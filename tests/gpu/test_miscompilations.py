"""The checks on compiled kernels, and what the packed kernel's speed needs of the compiler."""

import json
import textwrap

import pytest

from tests.support.helpers import run_python

pytest.importorskip("triton")

from blockscale.gpu.runtime import miscompilations, releases

WGMMA = "HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24"
LAST, OTHER = f"{WGMMA}, gsb0", "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
WAIT, WAIT_FOR_OLDER = (f"WARPGROUP.DEPBAR.LE gsb0, {count:#x}" for count in (0, 1))
WRITE = "LOP3.LUT R7, R1, R2, RZ, 0xc0, !PT"


def check(*instructions):
    lines = (f"  /*{16 * at:04x}*/   {each} ;  /* 0x01 */" for at, each in enumerate(instructions))
    miscompilations.check_wgmma_operands("\n".join(lines))


@pytest.mark.parametrize(
    "code",
    [
        (LAST, WRITE, WAIT),
        (LAST, WAIT_FOR_OLDER, WRITE),
        (WGMMA, WAIT, WRITE),
        (LAST, f"@P0 {WAIT}", WRITE),
        (LAST, "LDS.128 R1, [R0]"),
        (LAST, "IMAD.WIDE.U32 R3, R0, 0x2, R12"),
        (LAST, "SHFL.BFLY PT, R5, R0, 0x1, 0x1f"),
        ("NOP", WRITE, LAST, "@P0 BRA 0x10", WAIT),
        (LAST, "@P0 BRA 0x30", WAIT, WRITE),
        (LAST, "@P0 CALL.REL.NOINC 0x40", WAIT, "EXIT", WRITE),
    ],
)
def test_an_overwritten_operand_is_found(code):
    with pytest.raises(RuntimeError, match="overwrite what a wgmma still reads"):
        check(*code)


def test_safe_code_passes_and_unreadable_code_does_not():
    check("NOP", WRITE, LAST, WAIT, "@P0 BRA 0x10")
    check(LAST, OTHER, WAIT_FOR_OLDER, WRITE)
    check(LAST, "STS [R4], R5", "ISETP.NE.AND P0, PT, R4, RZ, PT", "LDS.64 R2, [R4]", "EXIT", WRITE)
    for code in ["NOP"], [LAST, "BRX R2 -0x20"]:
        with pytest.raises(RuntimeError, match="cannot be checked"):
            check(*code)


@pytest.mark.parametrize(("size", "lanes"), [("1, 2", "1, 32"), ("1, 1", "2, 16")])
def test_mma_sync_in_another_layout_is_refused(size, lanes):
    def ir(size, lanes):
        return (
            f"#blocked1 = #ttg.blocked<{{sizePerThread = [{size}], threadsPerWarp = [{lanes}]}}>\n"
            '%0:4 = tt.elementwise_inline_asm "mma.sync" %a -> tensor<2x128xf32, #blocked1>'
        )

    miscompilations.check_lanes(ir("1, 1", "1, 32"))
    for wrong in ir(size, lanes), ir("1, 1", "1, 32").replace("->", "gives"):
        with pytest.raises(RuntimeError, match="wrong lanes"):
            miscompilations.check_lanes(wrong)


@pytest.mark.slow
def test_the_audit_of_the_packed_kernel_as_it_is_compiled():
    code = """
        import dataclasses, json, re, torch, blockscale as bs
        from blockscale.gpu.gemm import packed, tile_rules
        from blockscale.gpu.runtime import launch, miscompilations
        from blockscale.jobs.gemm import Operand, PackedJob

        def compiled(format, tokens, arch=90, rows=28672, **changes):
            weight = Operand(bs.get_format(format), "linear", rows, (256, 1))
            dtype = torch.bfloat16
            jobs = [PackedJob((tokens, 4096), dtype, weight, False, None, dtype)]
            chip = tile_rules.Chip(arch, arch, 132)
            tile = tile_rules.fit(tile_rules.choose(jobs, chip), jobs, chip, True)
            described = packed.describe(jobs, dataclasses.replace(tile, **changes), arch)
            return launch.compile_variant(described[-1].variant(), arch)[0].asm

        def refusal(call):
            try:
                return "" if call() else "nothing"
            except RuntimeError as error:
                return str(error)

        def slow_steps(ir):
            loop = ir[ir.index("scf.for") : ir.rindex("scf.yield")]
            return re.findall(r"tt\\.load|local_store|local_alloc", loop)

        few = compiled("nvfp4", 1)["ttgir"].replace("32], warps", "16], warps")
        many = [compiled(format, 256) for format in ("nvfp4", "mxfp4", "mxfp8")]
        print(json.dumps([
            refusal(lambda: compiled("nvfp4", 256, has_wgmma=False)),
            refusal(lambda: miscompilations.check_lanes(few)),
            refusal(lambda: compiled("mxfp8", 64, arch=100, rows=4096)),
            [slow_steps(asm["ttgir"]) for asm in many],
            [asm["ptx"].partition("wgmma.wait_group.sync.aligned 0; // %")[0].count("bar.sync")
             for asm in many],
        ]))
    """
    hazard, lanes, crash, slow_steps, barriers = json.loads(run_python(textwrap.dedent(code)))
    # From 3.9, Triton waits by itself.
    assert ("overwrite what a wgmma still reads" in hazard) == (releases.installed() < (3, 9))
    assert "wrong lanes" in lanes
    assert crash == ""
    assert slow_steps == [[], [], []]  # each load is pipelined
    assert 0 < min(barriers) <= max(barriers) <= 4  # decoded values stay in their registers
