"""The table and the plot of docs/choosing.md: `python benchmarks/errors.py SRC docs/errors.svg`."""

import collections
import math
import sys

import matplotlib.pyplot as plt
import torch

import blockscale as bs
from blockscale.checkpoint.files.source import open_source
from blockscale.formats import FORMATS, VARIANTS

#: The other scale rules, and the transform.
MARKERS = {
    "floor": ("v", "C1"),
    "even": ("D", "C2"),
    "search": ("o", "C6"),
    "exact": ("s", "C4"),
    "pow2": ("P", "C5"),
    "hadamard": ("x", "C3"),
}


def trials(name):
    yield "default", name, False
    yield from ((rule, f"{name}:{rule}", False) for rule in MARKERS if f"{name}:{rule}" in VARIANTS)
    if not FORMATS[name].compares_scales:
        yield "hadamard", name, True


def measure(source):
    """For each format, the bits per element and each trial's SNR in dB, over all matrices."""
    elements, signal, sizes, noise = 0, 0.0, collections.Counter(), collections.Counter()
    for stored in open_source(source).tensors.values():
        if len(stored.shape) < 2:
            continue
        x = stored.load()
        elements, signal = elements + x.numel(), signal + energy(x.float())
        for name in FORMATS:
            for trial, format, hadamard in trials(name):
                q = bs.quantize(x, format, hadamard=hadamard)
                noise[name, trial] += energy(bs.dequantize(q, torch.float32).sub_(x))
            sizes[name] += q.nbytes
    return {
        name: (
            8 * sizes[name] / elements,
            {trial: 10 * math.log10(signal / noise[name, trial]) for trial, *_ in trials(name)},
        )
        for name in FORMATS
    }


def energy(values):
    return float(torch.linalg.vector_norm(values, dim=-1).double().square().sum())


def print_table(results):
    columns = ["default", *MARKERS]
    print("| Format | Bits |", " | ".join(columns), "|")
    print("|---" * (2 + len(columns)) + "|")
    for name, (bits, snr) in results.items():
        cells = [f"{snr[trial]:.2f}" if trial in snr else "" for trial in columns]
        print(f"| `{name}` | {bits:.2f} |", " | ".join(cells), "|")


def plot(results, source, target):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "errors"})
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 5), sharey=True, layout="constrained")
    snrs = [snr for _, snr in results.values()]
    labels = [f"{name}, {bits:.2f} bits" for name, (bits, _) in results.items()]
    bars = left.barh(labels, [snr["default"] for snr in snrs], 0.7)
    left.bar_label(bars, fmt="%.1f", padding=-26, color="white")
    left.set(title="With the default scale rule", ylim=(len(snrs) - 0.5, -0.5))
    left.set(xlabel="Signal to noise, dB (6 dB halves the error)")

    right.axvline(0, color="gray", linewidth=1)
    for trial, (marker, color) in MARKERS.items():
        rows = [row for row, snr in enumerate(snrs) if trial in snr]
        gains = [snrs[row][trial] - snrs[row]["default"] for row in rows]
        label = "hadamard=True" if trial == "hadamard" else f'rule "{trial}"'
        right.plot(gains, rows, marker, color=color, fillstyle="none", markersize=8, label=label)
    right.set(title="What an option changes", xlabel="Gain over the default, dB")
    right.grid(alpha=0.3)
    right.legend(loc="lower left")
    figure.suptitle(f"Round trip of the weights of {source}")
    figure.savefig(target, metadata={"Date": None})


def main(source: str, target: str) -> None:
    results = dict(sorted(measure(source).items(), key=lambda item: -item[1][1]["default"]))
    print_table(results)
    plot(results, source, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
