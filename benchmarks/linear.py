"""Linear and GatedMLP without bias, forward and backward, in eager, on a GPU.

python benchmarks/linear.py [speed] [peer] [crossover] [host] [memory] [mlp]

With no section it runs all but `peer`, which needs torchao.
"""

import statistics
import sys
import time
import traceback

import torch
import torch.nn.functional as F

import blockscale as bs
from blockscale.nn.recipes import RECIPES

TOKENS, IN, OUT = 16384, 4096, 14336
OPTIONS = {"bias": False, "device": "cuda", "dtype": torch.bfloat16}


def layers(features, recipes=RECIPES):
    ours = {name: bs.nn.Linear(*features, recipe=name, **OPTIONS) for name in recipes}
    return {"bf16": torch.nn.Linear(*features, **OPTIONS)} | ours


def stepper(layer, x, dy):
    parameters = x, *layer.parameters()
    return lambda: torch.autograd.grad(layer(x), parameters, dy)


def operands(tokens, features):
    x, dy = (torch.randn(tokens, n, device="cuda", dtype=torch.bfloat16) for n in features)
    return x.requires_grad_(), dy


def milliseconds(candidates, tokens, features, rounds=7, calls=10, make=stepper):
    """Medians of wall time. The candidates take turns, as a GPU's clock follows its heat."""
    x, dy = operands(tokens, features)
    steps = {name: make(layer, x, dy) for name, layer in candidates.items()}
    times = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            step()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / calls * 1e3)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def error(layer, other, x, dy):
    """The largest of the gradients' differences, each over the gradient's norm."""
    pairs = zip(stepper(layer, x, dy)(), stepper(other, x, dy)(), strict=True)
    return max(((a.float() - b).norm() / b.float().norm()).item() for a, b in pairs)


def compare(candidates):
    x, dy = operands(TOKENS, (IN, OUT))
    for name, layer in candidates.items():
        next(layer.parameters()).data.copy_(candidates["bf16"].weight.data)
        stepper(layer, x, dy)()  # gives delayed scaling its first maxima
        found = error(layer, candidates["bf16"], x, dy)
        print(f"{name}: gradients within {found:.3f} of bf16's", flush=True)
        assert found < (0.3 if "fp4" in name else 0.08), name
    times = milliseconds(candidates, TOKENS, (IN, OUT))
    for name, ms in times.items():
        print(f"{name}: {ms:.2f} ms, {times['bf16'] / ms:.2f} of bf16's speed", flush=True)


def peers():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    found = {}
    for recipe in ("tensorwise", "rowwise"):
        config = Float8LinearConfig.from_recipe_name(recipe)
        layer = convert_to_float8_training(torch.nn.Linear(IN, OUT, **OPTIONS), config=config)
        found |= {f"torchao {recipe}": layer, f"torchao {recipe}, compiled": torch.compile(layer)}
    return found


def speed():
    compare(layers((IN, OUT)))


def peer():
    compare(layers((IN, OUT), ("fp8", "fp8_row")) | peers())


def captured(layer, x, dy):
    step, graph = stepper(layer, x, dy), torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def crossover():
    """Backward stays on this thread. `host` shows what handing it to another costs."""
    native = "fp8", "fp8_delayed", "fp8_row", "fp8_block"
    sizes = [(tokens, IN, OUT) for tokens in (256, 512, 1024, 2048, 4096)]
    sizes += [(TOKENS, n, n) for n in (1024, 1536, 2048, 3072, 4096)]
    for tokens, *features in sizes:
        for mode, make in (("eager", stepper), ("graph", captured)):
            # As a decorator this would take effect at import, and for every section.
            with torch.autograd.set_multithreading_enabled(False):
                times = milliseconds(layers(features, native), tokens, features, 3, 20, make)
            ratios = ", ".join(f"{name} {times['bf16'] / times[name]:.2f}" for name in native)
            print(
                f"{tokens} x {features}, {mode}: bf16 {times['bf16']:.3f} ms; {ratios}", flush=True
            )


def host():
    candidates, sizes = layers((128, 128)), (128, (128, 128))
    columns = {"step": milliseconds(candidates, *sizes, 3, 30)}
    with torch.autograd.set_multithreading_enabled(False):
        columns["step on one thread"] = milliseconds(candidates, *sizes, 5, 100)
    with torch.no_grad():
        columns["inference"] = milliseconds(
            candidates, *sizes, 5, 100, lambda f, x, _: lambda: f(x)
        )
    for name in candidates:
        print(name, *(f"{key} {ms[name] * 1e3:.0f} us;" for key, ms in columns.items()), flush=True)


def memory():
    """The input needs no gradient here, so no copy of the weight is among what is saved."""
    x = operands(TOKENS, (IN, OUT))[0]
    for name, layer in layers((IN, OUT)).items():
        saved = []

        def note(tensor, saved=saved):
            saved.append(tensor)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            layer(x.detach())
        share = sum(t.nbytes for t in saved) / x.nbytes
        print(f"{name}: saves {share:.3f} of the input's bytes", flush=True)


class Unfused(torch.nn.Module):
    def __init__(self, norm, gate_up, down):
        super().__init__()
        self.norm, self.gate_up, self.down = norm, gate_up, down

    def forward(self, x):
        gate, up = self.gate_up(self.norm(x)).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


def peak_megabytes(layer, x, dy):
    """Of a step, with its output and gradients, above the parameters and the two operands."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    stepper(layer, x, dy)()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def mlp():
    x, dy = operands(TOKENS, (IN, IN))
    fused = bs.nn.GatedMLP(IN, OUT, **OPTIONS)
    linears = torch.nn.Linear(IN, 2 * OUT, **OPTIONS), torch.nn.Linear(OUT, IN, **OPTIONS)
    candidates = {
        "fused": fused,
        "unfused": Unfused(*fused.children()),
        "bf16": Unfused(fused.norm, *linears),
    }
    candidates["bf16"].load_state_dict(fused.state_dict())
    for recipe in RECIPES:
        fused.recipe = recipe
        times = milliseconds(candidates, TOKENS, (IN, IN), rounds=3, calls=3)
        peaks = {name: peak_megabytes(layer, x, dy) for name, layer in candidates.items()}
        errors = (error(candidates[n], candidates["bf16"], x, dy) for n in ("fused", "unfused"))
        print(
            f"{recipe}:",
            *(f"{name} {times[name]:.2f} ms, {peaks[name]:.0f} MB;" for name in candidates),
            "gradients within {:.3f} and {:.3f} of bf16's".format(*errors),
            flush=True,
        )


def main(names):
    sections = {
        section.__name__: section for section in (speed, peer, crossover, host, memory, mlp)
    }
    if set(names) - set(sections) or not torch.cuda.is_available():
        sys.exit(__doc__)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    failed = []
    for name in names or [name for name in sections if name != "peer"]:
        print(f"\n{name}", flush=True)
        try:
            sections[name]()
        except Exception:  # the other sections still count
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
