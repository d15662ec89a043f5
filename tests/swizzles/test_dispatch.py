"""Every choice of the swizzle's tile rule, and both sides of each threshold, give right bytes."""

import dataclasses

import pytest

from blockscale.jobs.swizzles import ScaleLines
from tests.support.swizzles import check_both_ways, check_groups, check_list

pytest.importorskip("triton")

from blockscale.gpu.audit import probes
from blockscale.gpu.swizzles import runs

#: Scaled down, so that the interpreter crosses them quickly.
TINY, SMALL = 8, 20
ROWWISE, COLUMNWISE = "rowwise", "columnwise"
#: Thin and long lines, as words and as bytes, then columnwise with and without 16-byte accesses.
KINDS = [(ROWWISE, inner) for inner in (12, 11, 16, 13)] + [(COLUMNWISE, 16), (COLUMNWISE, 15)]


def shape_of(direction, side, tiles):
    """The most scales with one `side` that fit `tiles`, less a few to make the end ragged."""
    if direction == ROWWISE:
        return tiles // -(-side // 4) * 128 - 5, side
    return 4 * tiles - 1, side


def without_overlap(run):
    """The interpreter has no dependent launch, so choices are compared without it."""
    return dataclasses.replace(run, overlap=False, invites=False)


@pytest.mark.not_on("reference", "numba")
def test_every_choice_gives_the_right_bytes(device, monkeypatch):
    possible = {
        without_overlap(launch.arguments["TILE"])
        for launch in probes.launches(90)
        if isinstance(launch.arguments["TILE"], runs.Run)
    }
    reached, choose = set(), runs.choose_run

    def spy(matrices, arch, aligned, grouped_axis=None):
        run = choose(matrices, arch, aligned, grouped_axis)
        reached.add(without_overlap(run))
        return run

    monkeypatch.setattr(runs, "choose_run", spy)
    monkeypatch.setattr(runs, "TINY", TINY)
    monkeypatch.setattr(runs, "SMALL", SMALL)
    for direction, side in KINDS:
        for tiles in (TINY, SMALL, SMALL + 4):
            shape = shape_of(direction, side, tiles)
            check_both_ways(shape, direction, device)
            check_list([shape], direction, device)
        check_groups(shape, direction, [5, 0, shape[0] // 2], device)
    assert reached == possible


def lines(tiles=1, inner=4):
    return [ScaleLines(128 * tiles, inner, inner, 1)]


@pytest.mark.parametrize(
    ("below", "above", "field"),
    [
        (lines(runs.TINY), lines(runs.TINY + 1), "invites"),
        (lines(runs.SMALL), lines(runs.SMALL + 1), "tiles"),
        (lines() * runs.SMALL, lines() * (runs.SMALL + 1), "tiles"),
        (lines(inner=runs.THIN), lines(inner=runs.THIN + 1), "rows"),
    ],
)
def test_both_sides_of_each_threshold(native, below, above, field):
    chosen = [getattr(runs.choose_run(side, 90, True), field) for side in (below, above)]
    assert chosen[0] != chosen[1]
    for side in (below, above) if native == "cuda" else ():  # the CPU has no tiles
        shapes = [(matrix.outer, matrix.inner) for matrix in side]
        check_both_ways(shapes[0], ROWWISE, native)
        check_list(shapes, ROWWISE, native)


def test_dependent_launch_starts_with_hopper():
    assert [runs.choose_run(lines(), arch, True).overlap for arch in (89, 90)] == [False, True]
