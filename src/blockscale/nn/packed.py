"""What all modules with packed weights share: their buffers keep their bytes, and their state dict
names their format."""

from collections.abc import Callable
from typing import Any

import torch

from .pretrained import watch_saving

#: The state dict names the format in a key. A value would just be overwritten by a load in place.
_FORMAT = "weight_format_"


def as_held(buffer: torch.Tensor) -> torch.Tensor:
    """As integers, fp32 scales are safe from `Module.to(dtype)`."""
    return (buffer.view(torch.int32) if buffer.is_floating_point() else buffer).contiguous()


class Packed(torch.nn.Module):
    def packed_elements(self) -> int:
        raise NotImplementedError

    def packed_keys(self) -> list[str]:
        """Those of its state dict that stand for the packed weights."""
        return [*self._packed_buffers(), self._format_key()]

    def _describe(self) -> str:
        """All that a state dict must agree in."""
        raise NotImplementedError

    def _packed_buffers(self) -> dict[str, torch.Tensor]:
        return dict(self.named_buffers(recurse=False))

    def _format_key(self) -> str:
        return _FORMAT + self._describe()

    def _name_format(self) -> None:
        """torch.distributed.checkpoint looks for an attribute behind each key of a state dict."""
        vars(self)[self._format_key()] = None
        watch_saving(Packed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._name_format()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        data, *_ = self._packed_buffers().values()
        destination[prefix + self._format_key()] = data.new_zeros(1, dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if misfit := self._misfit(state_dict, prefix):
            errors = arguments[-1]
            errors.append(misfit)
            return
        state_dict.pop(prefix + self._format_key(), None)  # this dict is torch's copy
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _misfit(self, state_dict: Any, prefix: str) -> str | None:
        """The buffers make sense only together, so all are checked before one is written."""
        ours = self._describe()
        for key in state_dict:  # version 1 names no format
            if (
                key.startswith(prefix + _FORMAT)
                and (stored := key[len(prefix + _FORMAT) :]) != ours
            ):
                return f"{prefix}weight is '{stored}' in the state dict and '{ours}' here"
        keys = {prefix + name: buffer for name, buffer in self._packed_buffers().items()}
        absent = [key for key in keys if key not in state_dict]
        if len(absent) == len(keys):
            return None  # which `strict` decides on
        if absent:
            return f"the state dict has a part of {prefix}weight, but no {absent[0]}"
        for key, buffer in keys.items():
            saved = state_dict[key]
            if (saved.dtype, saved.shape) != (buffer.dtype, buffer.shape):
                return (
                    f"{key} is {saved.dtype} {list(saved.shape)} in the state dict, and "
                    f"'{ours}' needs {buffer.dtype} {list(buffer.shape)}"
                )
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`Module.type` converts integers too, but may only move the packed weight."""
        packed = set(map(id, self._packed_buffers().values()))

        def keeping_bytes(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in packed and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(keeping_bytes, recurse)  # type: ignore[no-untyped-call]
