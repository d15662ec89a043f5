"""Transformer Engine's layouts of heads, as views in torch's `[batch, heads, tokens, features]`."""

from torch import Tensor

LAYOUTS = ("sbhd", "bshd", "thd")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def heads_first(x: Tensor, layout: str) -> Tensor:
    """The packed sequences of `thd` are a batch of one."""
    if x.dim() != len(layout):
        raise ValueError(f"{layout} has {len(layout)} axes, got shape {tuple(x.shape)}")
    if layout == "sbhd":
        return x.permute(1, 2, 0, 3)
    return (x if layout == "bshd" else x[None]).transpose(1, 2)


def in_layout(x: Tensor, layout: str) -> Tensor:
    """The inverse of `heads_first`."""
    if layout == "sbhd":
        return x.permute(2, 0, 1, 3)
    return x.transpose(1, 2) if layout == "bshd" else x.squeeze(0).transpose(0, 1)
