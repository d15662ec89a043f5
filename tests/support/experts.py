"""Small mixtures: one whose experts only have transformers' interface, and its own models."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import blockscale as bs
from tests.support.nn import nearest, randn

#: The flags of each form of experts.
FORMS = {
    "gated": {},
    "transposed": {"is_transposed": True},
    "biases": {"is_transposed": True, "has_bias": True},
    "norm": {"has_gate": False, "has_post_expert_norm": True},
}


class Experts(nn.Module):
    _experts_implementation = "eager"

    def __init__(self, form="gated", sides=(4, 144, 48)):
        super().__init__()
        self.num_experts, width, inner = sides
        self.has_gate, self.has_bias, self.is_transposed = True, False, False
        vars(self).update(FORMS[form])
        self.act_fn = nn.SiLU()
        self.names = "gate_up_proj" if self.has_gate else "up_proj", "down_proj"
        shapes = (inner * (1 + self.has_gate), width), (width, inner)
        for name, (n, k) in zip(self.names, shapes, strict=True):
            weight = torch.randn(self.num_experts, n, k) / k**0.5
            setattr(self, name, nn.Parameter(self.held(weight).contiguous()))
            if self.has_bias:
                setattr(self, f"{name}_bias", nn.Parameter(torch.randn(self.num_experts, n)))
        if form == "norm":
            self.offsets = nn.Parameter(torch.randn(self.num_experts))

    def held(self, weight):
        return weight.mT if self.is_transposed else weight

    def _apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def _apply_post_expert_norm(self, y, experts):
        return F.rms_norm(y, y.shape[1:]) + self.offsets[experts, None]

    def project(self, name, expert, x):
        bias = getattr(self, f"{name}_bias")[expert] if self.has_bias else None
        return F.linear(x, self.held(getattr(self, name))[expert], bias)

    def forward(self, hidden_states, top_k_index, top_k_weights):
        assert self._experts_implementation
        sums = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in range(self.num_experts):
            tokens, choices = torch.where(top_k_index == expert)
            y = self.project(self.names[0], expert, hidden_states[tokens])
            y = self._apply_gate(y) if self.has_gate else self.act_fn(y)
            y = self.project("down_proj", expert, y)
            if hasattr(self, "offsets"):
                y = self._apply_post_expert_norm(y, torch.full_like(tokens, expert))
            sums = sums.index_add(0, tokens, (y * top_k_weights[tokens, choices, None]).float())
        return sums.to(hidden_states.dtype)


class Mixture(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router, self.experts = nn.Linear(144, 4, bias=False), experts

    def forward(self, x):
        weights, chosen = self.router(x).softmax(1).topk(2)
        return self.experts(x, chosen, weights)


def experts(recipe=None, form="gated", device="cpu", dtype=torch.bfloat16, kind=Experts, **options):
    torch.manual_seed(2)
    module = kind(form, **options).to(device, dtype)
    return module if recipe is None else bs.nn.convert(module, nearest(recipe))


def mixture(recipe=None, form="gated", dtype=torch.bfloat16):
    model = Mixture(experts(None, form)).to(dtype)
    return model if recipe is None else bs.nn.convert(model, nearest(recipe))


def batch(tokens=70, width=144, device="cpu", dtype=torch.bfloat16):
    """Tokens, choices, weights and a gradient. Expert 1 is idle, and some choices name none."""
    chosen = torch.tensor([-1, 0, 2, 3, 4])[torch.rand(tokens, 5).argsort(1)[:, :3]]
    x, dy = (randn(tokens, width, device=device, dtype=dtype) for _ in range(2))
    return x, chosen.to(device), torch.rand(tokens, 3).to(device), dy


def step(module, x, chosen, weights, dy, call=None):
    """The result, and the gradients of the tokens, the weights and the parameters."""
    x, weights = (t.detach().requires_grad_() for t in (x, weights))
    y = (module if call is None else call)(x, chosen, weights)
    return [y.detach(), *torch.autograd.grad(y, [x, weights, *module.parameters()], dy)]


def tiny_mixture(kind, **fields):
    """A model of transformers in fp32."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes | fields)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).train()
