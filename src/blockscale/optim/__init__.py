"""Drop-in optimizers and gradient clipping that never wait for the device."""

from .adam import Adam, AdamW
from .clip import clip_grad_norm_
from .sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "clip_grad_norm_"]
