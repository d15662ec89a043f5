"""An exported layer computes what the layer does, and refuses the backward pass that it lost."""

import pytest
import torch

import blockscale as bs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:the recipe .* is emulated")]


class FakeQuantize(torch.nn.Module):
    def forward(self, x):
        return bs.fake_quantize(x, "mxfp8")


LAYERS = {
    "Linear": lambda: bs.nn.Linear(32, 32, recipe="fp8"),
    "GatedMLP": lambda: bs.nn.GatedMLP(32, 32, recipe="fp8"),
    "QuantizedLinear": lambda: bs.nn.QuantizedLinear.from_linear(torch.nn.Linear(32, 32), "mxfp8"),
    "fake_quantize": FakeQuantize,
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_an_exported_layer_drops_no_gradient_in_silence(layer, strict):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), LAYERS[layer](), torch.nn.Linear(32, 4))
    x = torch.randn(16, 32)
    exported = torch.export.export(model, (x,), strict=strict).module()
    runs = [exported]
    if layer == "Linear":
        runs.append(torch.compile(exported, backend="aot_eager", fullgraph=True))
    for run in runs:
        y = run(x)
        assert torch.equal(y, model(x))
        with pytest.raises(RuntimeError, match="export has dropped the backward pass"):
            y.sum().backward()
