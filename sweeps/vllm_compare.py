"""Judges a quantized model as vLLM holds it, against its source and against our own decoding."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import torch

Tensors = Mapping[str, torch.Tensor]
#: vLLM keeps some scales in bf16.
_ROUNDING = 0.005
#: Well above the error of FP4, and well below that of a misplaced row.
_QUANTIZATION = 0.35
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M3 = torch.tensor([m / 8 if e == 0 else (8 + m) * 2**e / 16 for e in range(4) for m in range(8)])


class Wrong(Exception):
    """vLLM loaded the model, but not its values."""


def check(model: torch.nn.Module, source: Tensors, decoded: Tensors, stored: Tensors) -> None:
    """`source` has vLLM's parameters of the unquantized model. The other two are by our names."""
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        key = name.removesuffix("_packed")
        if key + "_scale" in parameters or key + "_scale_inv" in parameters:
            if not source[key].isnan().all():  # the checkpoint has no such layer
                _check_weight(name, parameters, source[key], decoded)
        elif name in source and not source[name].isnan().any():
            # Experts' biases may be padded.
            loaded = parameter[tuple(map(slice, source[name].shape))]
            if not torch.equal(loaded.float(), source[name].float()):
                raise Wrong(f"{name} is not the source's")
    for kind in ("input_(global_)?scale", "k_scale", "v_scale"):
        ours, theirs = (_scalars(tensors, kind) for tensors in (stored, parameters))
        if ours and not ours <= theirs:
            raise Wrong(f"it lacks some of our {kind}")


def _scalars(tensors: Tensors, kind: str) -> set[float]:
    found = (tensor for name, tensor in tensors.items() if re.search(rf"[._]{kind}$", name))
    return {value for tensor in found for value in tensor.flatten().tolist()}


def _check_weight(name: str, parameters: Tensors, source: torch.Tensor, decoded: Tensors) -> None:
    key = name.removesuffix("_packed")
    scales = parameters.get(key + "_scale", parameters.get(key + "_scale_inv"))
    assert scales is not None
    # Each fused part has a slot for its global scale. The kernels take one for them all.
    factor = parameters.get(key + "_scale_2")
    if (divisor := parameters.get(key + "_global_scale")) is not None:
        factor = 1 / divisor
    codes = parameters[name]
    if codes.dim() == 2:
        codes, scales, source = codes[None], scales[None], source[None]
        factor = None if factor is None else factor[None]
    for index, wanted in enumerate(source.float()):
        values = _decode(codes[index], scales[index])
        if factor is not None:
            values *= _one_of(factor[index], name)
        values, wanted = _used_rows(values[:, : wanted.shape[1]]), _used_rows(wanted)
        if values.shape != wanted.shape or not _error(values, wanted) < _QUANTIZATION:
            raise Wrong(f"{name} is far from the source's")
        ours = torch.cat(list(_rows(decoded, wanted.shape[1])))
        sample = values[:: max(len(values) // 32, 1)]
        if not _error(sample, ours[torch.cdist(sample, ours).argmin(1)]) < _ROUNDING:
            raise Wrong(f"{name} is not what we decode")


def _one_of(scales: torch.Tensor, name: str) -> torch.Tensor:
    """Where one tensor fills a fused layer, the other slots keep a negative mark."""
    filled = scales[scales > 0].unique()
    if len(filled) != 1:
        raise Wrong(f"the parts of {name} have {len(filled)} scales for the tensor")
    return filled.float()


def _decode(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    values = codes.float() if codes.is_floating_point() else _unpack(codes, scales)
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if scales.dim() < 2:
        return values * _one_of(scales, "a fused layer")
    scales = scales.reshape(len(scales), -1)
    block = (1, values.shape[1] // scales.shape[1]) if len(scales) == len(values) else (128, 128)
    scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return values * scales[: len(values), : values.shape[1]]


def _unpack(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    codes = codes.view(torch.uint8).long()
    if codes.shape[1] == 24 * scales.shape[1]:
        words = (codes.unflatten(1, (-1, 3)) << torch.tensor([0, 8, 16])).sum(2, keepdim=True)
        return torch.cat([_E2M3, -_E2M3])[(words >> torch.arange(0, 24, 6) & 63).flatten(1)]
    return torch.cat([_E2M1, -_E2M1])[torch.stack([codes & 15, codes >> 4], 2).flatten(1)]


def _used_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Without vLLM's padding."""
    return matrix[matrix.ne(0).any(1)]


def _rows(decoded: Tensors, width: int) -> Iterator[torch.Tensor]:
    for tensor in decoded.values():
        for matrix in (tensor, tensor.mT) if tensor.dim() > 1 else ():
            # vLLM cuts a matrix that is wider than it expects from the config.
            if matrix.shape[-1] >= width and (matrix is tensor or tensor.dim() == 3):
                yield matrix[..., :width].reshape(-1, width)


def _error(values: torch.Tensor, wanted: torch.Tensor) -> float:
    """That of the worst row."""
    return float(((values - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
