"""The kernel that the benchmarks take for the memory roof."""

import pytest
import torch

from blockscale.bench.cases import streams


@pytest.mark.interpreted
@pytest.mark.not_on("reference", "numba", "sm89", "sm80")
@pytest.mark.parametrize(("bits", "outputs"), [((16, 6), 2), ((16, 4), 1), ((6, 16), 1)])
def test_the_roof_reads_every_plane_and_writes_every_byte(device, bits, outputs):
    stream = pytest.importorskip("blockscale.gpu.stream")
    source, *outs = (
        torch.zeros(9000 * width, dtype=torch.uint8, device=device)[: 8992 * width]
        for width in (bits[0], *[bits[1]] * outputs)
    )
    (call,), moved = streams([source, *outs], stream.FROM_MEMORY[:1], bits)
    assert moved == sum(tensor.nbytes for tensor in (source, *outs))
    for out in outs:
        out._base.fill_(1)
    call()
    assert all(out._base.sum() == 8 * bits[1] and not out.any() for out in outs)
    for place in range(0, len(source) // 2, 4099):  # a byte of each plane
        source.zero_()[place] = 1
        call()
        assert outs[-1].any()
