"""The tile of a grouped product."""

from dataclasses import dataclass

from ....jobs.grouped import GroupedMatmulJob

#: Pairs of bf16 leave up to 2^-8 of a sum in the tensor cores, which is here as much as one run.
_MOST_ROWS_IN_PAIRS = 1 << 18


@dataclass(frozen=True)
class GroupTile:
    rows: int
    columns: int
    #: The elements of each line that one step sums.
    depth: int
    warps: int
    #: `None` gives three, and leaves scales out of the pipeline, where each warp would copy them.
    stages: int | None
    #: The rows of tiles that run side by side.
    band: int = 8
    #: For tokens: how many programs a multiprocessor holds at once, which then take all tiles in
    #: turn. With 0, each tile has its own.
    resident: int = 0
    #: For tokens: whether the depth is a multiple of a step, so that loads need no mask.
    whole: bool = False
    #: For tokens: whether all columns lie in one square block of the expert.
    in_one_block: bool = False
    #: For weights: whether the sum of the earlier runs is kept as pairs of bf16, and not in fp32.
    keeps_pairs: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def flattens(self) -> bool:
        return self.resident > 0


def choose(job: GroupedMatmulJob, arch: int) -> GroupTile:
    """The largest that does not spill, since L2 bounds the smaller. Only Hopper's were timed."""
    depth = 128 // job.values_dtype.itemsize  # the span of shared memory's widest swizzle
    is_hopper = arch // 10 == 9
    # On sm_100 a thread holds a run of a row, with a scale and a bias for each element.
    has_long_runs = arch // 10 == 10 and not job.sums_tokens
    if job.width % 8:  # each narrow store takes registers for an address
        return GroupTile(64, 32, depth, warps=4, stages=None)
    if job.has_fp32_blocks:  # while one program scales its sums, another multiplies
        columns = 128 if is_hopper and job.has_square_experts else 32 if has_long_runs else 64
        return GroupTile(64, columns, depth, warps=4, stages=None)
    if not is_hopper:
        rows, columns = 64 if job.sums_tokens else 128, 64 if has_long_runs else 128
        return GroupTile(rows, columns, depth, warps=8, stages=3)
    if job.sums_tokens and job.dtype.itemsize == 2 and job.rows <= _MOST_ROWS_IN_PAIRS:
        return GroupTile(128, 256, depth, warps=8, stages=4, keeps_pairs=True)
    if job.sums_tokens:  # its sums take twice the registers
        return GroupTile(128, 128, depth, warps=8, stages=4)
    if job.dtype.itemsize == 4:  # beside the next tile's loads, it would not fit in shared memory
        return GroupTile(128, 128, depth, warps=8, stages=4, resident=1)
    return GroupTile(128, 256, depth, warps=8, stages=3, resident=1)
