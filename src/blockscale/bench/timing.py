"""Kernel time and host time, in microseconds. docs/performance.md states the method."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]

_REPLAYS = 7


def kernel_times(
    contenders: Mapping[str, Sequence[Call]], device: torch.device
) -> dict[str, float]:
    """The median time of one call of each contender, whose calls run one after another.

    Contenders take turns, so that a change in the machine's state falls on them all.
    """
    measure = _replay_timer if device.type == "cuda" else _wall_timer
    return _medians({name: measure(calls) for name, calls in contenders.items()})


def host_times(
    contenders: Mapping[str, Call], device: torch.device, repeats: int
) -> dict[str, float]:
    """Wall time of a warm call, without waiting for the device."""

    def measure(call: Call) -> float:
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) * 1e6 / repeats

    return _medians({name: functools.partial(measure, call) for name, call in contenders.items()})


def _medians(timers: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_REPLAYS)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def _replay_timer(calls: Sequence[Call]) -> Callable[[], float]:
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def measure() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the host queues the timed replay
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / len(calls)

    return measure


def _wall_timer(calls: Sequence[Call]) -> Callable[[], float]:
    def measure() -> float:
        for call in calls[-2:]:  # outlasts the spinning threads that the last contender left
            call()
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) * 1e6 / len(calls)

    return measure
