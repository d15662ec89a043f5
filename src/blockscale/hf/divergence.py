"""Sums that tell how far a quantized model's results are from the original's."""

import math
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Predictions:
    """Sums over tokens."""

    count: int = 0
    kl: float = 0.0
    original_loss: float = 0.0
    loss: float = 0.0
    agreeing: int = 0

    def add(self, original: torch.Tensor, quantized: torch.Tensor, targets: torch.Tensor) -> None:
        """From the logits of some tokens, and the tokens that follow them."""
        self.count += len(targets)
        self.agreeing += int((original.argmax(-1) == quantized.argmax(-1)).sum())
        log_p, log_q = original.log_softmax(-1), quantized.log_softmax(-1)
        self.original_loss -= _total(log_p.gather(-1, targets[:, None]))
        self.loss -= _total(log_q.gather(-1, targets[:, None]))
        terms = log_q.neg_().add_(log_p)
        p = log_p.exp_()
        self.kl += _total(terms.mul_(p).masked_fill_(p == 0, 0).sum(-1))  # a logit may be -Inf

    def report(self) -> dict[str, Any]:
        return {
            "predicted_tokens": self.count,
            "kl_divergence": max(self.kl / self.count, 0.0),
            "perplexity": _perplexity(self.loss / self.count),
            "original_perplexity": _perplexity(self.original_loss / self.count),
            "top1_agreement": self.agreeing / self.count,
        }


@dataclass
class RelativeError:
    """Of hidden states. Each token counts alike, as a few have norms that would hide all others."""

    count: int = 0
    squares: float = 0.0

    def add(self, original: Any, quantized: Any, mask: torch.Tensor) -> None:
        """From a layer's outputs for a batch."""
        exact, actual = _by_token(original, mask), _by_token(quantized, mask)
        energy = exact.square().sum(-1)
        self.count += len(exact)
        self.squares += _total(((actual - exact).square().sum(-1) / energy).where(energy != 0, 0))

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.count)


def _by_token(output: Any, mask: torch.Tensor) -> torch.Tensor:
    """A row for each token. Some models have several streams, before or after the tokens' axes."""
    while not isinstance(output, torch.Tensor):
        output = output[0]
    for axis in range(output.dim() - 2):
        if output.shape[axis : axis + 2] == mask.shape:
            return output.movedim((axis, axis + 1), (0, 1))[mask].flatten(1)
    return output.reshape(-1, output.shape[-1])


def _total(values: torch.Tensor) -> float:
    return values.cpu().double().sum().item()


def _perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # more would overflow
