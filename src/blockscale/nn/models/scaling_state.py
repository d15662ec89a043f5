"""Saves and restores a model's state of delayed scaling, which its state dict leaves out."""

from collections.abc import Iterator, Mapping

import torch

from ...names import unwrapped
from ...torch_private import without_compile_wrapper
from ..blocks.experts import RecipeExperts
from ..delayed import Scaling
from ..layer import RecipeLayer


def scaling_state_dict(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Copies of the "amax_history" and the "scales" of each layer with delayed scaling.

    The model's state dict leaves them out. Like a random generator's state, they differ by rank.
    """
    return {key: tensor.clone() for key, tensor in _tensors(model).items()}


@torch.no_grad()
def load_scaling_state_dict(model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """Restore what `scaling_state_dict` gave, after the model's own state dict is loaded."""
    tensors = _tensors(model)
    if unknown := state.keys() - tensors.keys():
        raise ValueError(f"the model has no layer with delayed scaling for {min(unknown)!r}")
    for key, tensor in tensors.items():
        saved = state.get(key)
        if not isinstance(saved, torch.Tensor):
            raise ValueError(f"the state has no tensor {key!r}, which the model needs")
        if (saved.dtype, saved.shape) != (tensor.dtype, tensor.shape):
            raise ValueError(
                f"{key!r} must be {tensor.dtype} of shape {tuple(tensor.shape)} for this recipe, "
                f"got {saved.dtype} of shape {tuple(saved.shape)}"
            )
        if tensor.is_meta:
            raise ValueError(f"{key!r} is on the meta device; give the model its weights first")
    for key, tensor in tensors.items():
        tensor.copy_(state[key])  # in place, so that a captured graph follows
    for layer in model.modules():
        if isinstance(layer, RecipeLayer):
            layer._cached = None


def _tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    tensors = {}
    model = without_compile_wrapper(model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    for name, scaling in _scalings(model):
        prefix = f"{unwrapped(name)}.".lstrip(".")
        tensors[prefix + "amax_history"] = scaling.histories
        tensors[prefix + "scales"] = scaling.scales
    return tensors


def _scalings(model: torch.nn.Module) -> Iterator[tuple[str, Scaling]]:
    for name, layer in model.named_modules():
        if isinstance(layer, RecipeExperts):
            yield from ((f"{name}.{leaf}", each) for leaf, each in layer.scalings().items())
        elif isinstance(layer, RecipeLayer) and (scaling := layer._scaling) is not None:
            yield name, scaling if layer.weight.is_meta else layer._scaling_on(layer.weight.device)
