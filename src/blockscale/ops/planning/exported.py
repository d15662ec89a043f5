"""`torch.export` keeps only the forward of an `autograd.Function`, and would drop its gradients
without a word. So an exported result passes through an op whose backward raises."""

from typing import Any

import torch

from ...torch_private import is_exporting


def apply(function: type[torch.autograd.Function], *arguments: Any) -> torch.Tensor:
    """`function.apply`, for one that returns a tensor."""
    result: torch.Tensor = function.apply(*arguments)
    if is_exporting():
        inputs = [t for t in arguments if isinstance(t, torch.Tensor) and t.requires_grad]
        result = _forward_only(result.detach(), inputs, False)
    return result


# The op itself raises, so that a compiler can still trace a backward pass that never runs.
@torch.library.custom_op("blockscale::forward_only", mutates_args=())
def _forward_only(x: torch.Tensor, inputs: list[torch.Tensor], is_backward: bool) -> torch.Tensor:
    if is_backward:
        raise RuntimeError(
            "torch.export has dropped the backward pass of blockscale's layers and of "
            "fake_quantize; train the original model, with or without torch.compile"
        )
    return x.clone()


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, list[torch.Tensor], None]:
    return None, [_forward_only(t, [gradient], True) for t in ctx.saved_tensors], None


_forward_only.register_fake(lambda x, inputs, is_backward: torch.empty_like(x))
_forward_only.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1])
)
