"""Small mixtures whose experts are a list of modules, with each kind of loop that models have."""

import torch
import torch.nn.functional as F
from torch import nn

import blockscale as bs
from tests.support.nn import nearest

WIDTH, INNER = 144, 48


class Expert(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.w1, self.w2 = nn.Linear(WIDTH, INNER, bias), nn.Linear(INNER, WIDTH, bias)
        self.w3, self.act_fn = nn.Linear(WIDTH, INNER, bias), nn.SiLU()

    def forward(self, x):
        return self.w2(self.act_fn(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    """Expert 1 is idle."""

    def __init__(self, expert=Expert):
        super().__init__()
        self.num_experts, self.top_k, self.ranks, self.rank = 4, 3, 1, 0
        self.router = nn.Linear(WIDTH, self.num_experts, bias=False)
        self.experts = nn.ModuleList(expert() for _ in range(self.num_experts))

    def choose(self, x):
        logits = self.router(x).float()
        is_idle = torch.arange(self.num_experts, device=x.device) == 1
        return logits.masked_fill(is_idle, -torch.inf).softmax(-1).topk(self.top_k)


class Masked(Block):
    """As Mixtral and Qwen's mixtures in transformers 4."""

    def forward(self, x):
        shape, width = x.shape, x.shape[-1]
        x = x.view(-1, width)
        weights, chosen = self.choose(x)
        weights = weights.to(x.dtype)
        out = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        mask = F.one_hot(chosen, num_classes=self.num_experts).permute(2, 1, 0)
        busy = torch.greater(mask.sum(dim=(-1, -2)), 0).nonzero()
        for index in busy:
            slots, tokens = torch.where(mask[index].squeeze(0))
            rows = x[None, tokens].reshape(-1, width)
            y = self.experts[index](rows) * weights[tokens, slots, None]
            out.index_add_(0, tokens, y.to(x.dtype))
        return out.view(shape)


class InMethod(Block):
    """As DeepSeek-V3 in transformers 4, with sums in fp32."""

    def mix(self, x, chosen, weights):
        out = torch.zeros_like(x, dtype=weights.dtype)
        for index in range(len(self.experts)):
            tokens, slots = torch.where(chosen == index)
            if tokens.numel() > 0:
                y = self.experts[index](x[tokens])
                out.index_add_(0, tokens, y * weights[tokens, slots].unsqueeze(-1))
        return out.type(x.dtype)

    def forward(self, x):
        weights, chosen = self.choose(x)
        return self.mix(x, chosen, weights=weights)


class TwoLoops(Block):
    """As DeepSeek's own code, which repeats the tokens to train and sorts them to infer."""

    def forward(self, x):
        weights, chosen = self.choose(x)
        flat = chosen.view(-1)
        if self.training:
            x = x.repeat_interleave(self.top_k, dim=0)
            y = torch.empty_like(x)
            for index, expert in enumerate(self.experts):
                y[flat == index] = expert(x[flat == index])
            y = (y.view(*weights.shape, -1) * weights.unsqueeze(-1)).sum(dim=1)
            y = y.to(x.dtype)
        else:
            y = self.infer(x, chosen, weights)
        return y

    @torch.no_grad()
    def infer(self, x, chosen, weights):
        marks = chosen.new_zeros((chosen.shape[0], len(self.experts)))
        marks.scatter_(1, chosen, 1)
        order = chosen.view(-1).argsort()
        rows = x[order // chosen.shape[1]]
        if self.ranks > 1:
            raise NotImplementedError("this would send the rows to other ranks")
        results, start = [], 0
        for index, size in enumerate(marks.sum(dim=0).cpu().numpy()):
            if size == 0:
                continue
            expert = self.experts[index + self.rank * self.num_experts]
            results.append(expert(rows[start : start + size]))
            start += size
        joined = torch.cat(results) if len(results) else rows.new_empty(0)
        y = torch.empty_like(joined)
        y[order] = joined
        y = y.view(*chosen.shape, -1).type(weights.dtype).mul_(weights[..., None])
        y = y.sum(dim=1).type(joined.dtype)
        return y


class ExpertList(nn.ModuleList):
    def forward(self, hidden_states, top_k_index, top_k_weights):
        out = torch.zeros_like(hidden_states)
        for index, expert in enumerate(self):
            tokens, slots = torch.where(top_k_index == index)
            y = expert(hidden_states[tokens]) * top_k_weights[tokens, slots, None]
            out.index_add_(0, tokens, y.to(out.dtype))
        return out


class OwnForward(Block):
    def __init__(self, expert=Expert):
        super().__init__(expert)
        self.experts = ExpertList(self.experts)

    def forward(self, x):
        weights, chosen = self.choose(x)
        return self.experts(x, chosen, weights)


KINDS = Masked, InMethod, TwoLoops, OwnForward


def block(kind=Masked, recipe=None, device="cpu", dtype=torch.bfloat16, expert=Expert, **options):
    torch.manual_seed(2)
    model = kind(expert).to(device, dtype)
    return model if recipe is None else bs.nn.convert(model, nearest(recipe), **options)
