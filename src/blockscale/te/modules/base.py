"""What the modules with GEMMs share: parameters, the state of `autocast`, ranks and saved state."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import torch_private
from ...checks import check_input, is_dtensor
from ...distributed.maxima import Split
from ...nn.stacks import Stack, result_dtype
from ..dtypes import refuse
from ..quantization import Settings, state
from ..views import QuantizedView
from . import extra_state
from .first_runs import settings_of
from .gemms import Gemm, plain_linear
from .main_grads import Sink, stand_ins
from .parameters import MODULE_NAME, Device, Init, Origin, device_or_default, materialized, normal
from .quantized_weights import decoded, quantized_parameter


class TransformerEngineBaseModule(torch.nn.Module):
    """The base of `Linear`, `LayerNormLinear`, `LayerNormMLP` and `GroupedLinear`.

    Their shared arguments are:

    Args:
        sequence_parallel: with several ranks, inputs and results outside the parallel GEMMs are
            sharded along axis 0. The caller sums the gradients of parameters that have a true
            attribute `sequence_parallel`.
        fuse_wgrad_accumulation: adds each weight's gradient to its `main_grad`, which the caller
            allocates, in place of `grad`. The first micro-batch overwrites it.
        tp_group, tp_size: the ranks of tensor parallelism. Sizes are those of the whole layer.
        get_rng_state_tracker, rng_tracker_name: weights are drawn in that tracker's `fork`.
        init_method: fills a weight. By default it is normal, with a deviation of 0.023.
        return_bias: returns the bias after the result, and does not add it.
        device: by default the GPU, if there is one. On "meta", values wait for `reset_parameters`.
        ub_*, symmetric_ar_type, delay_wgrad_compute: refused where they would take effect.
        save_original_input, name: have no effect.

    In a call, `is_first_microbatch=True` keeps the weights' casts. `False` reuses them, unless a
    weight was written or an optimizer has stepped.
    """

    fp8 = fp8_calibration = False
    tp_group: Any = None
    activation_dtype: torch.dtype | None = None

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.__module__, self.name = MODULE_NAME, name
        self.tp_size, self.sequence_parallel, self.tp_group_initialized = 1, False, True
        self.fuse_wgrad_accumulation = False
        self.get_rng_state_tracker: Callable[[], Any] | None = None
        self.rng_tracker_name: str | None = None
        self.fp8_meta: dict[str, Any] = {"fp8_checkpoint": False}
        self._init_settings = state.init_settings
        self.primary_weights_in_fp8 = self._init_settings.planned is not None
        self._gemms: list[Gemm] = []
        self._origins: dict[str, Origin] = {}

    def _set_ranks(self, tp_group: Any, tp_size: int, sequence_parallel: bool) -> None:
        self.tp_group = tp_group
        self.tp_size = tp_size if tp_group is None else dist.get_world_size(tp_group)
        self.tp_group_initialized = tp_group is not None or tp_size == 1
        self.sequence_parallel = self.tp_size > 1 and sequence_parallel

    def _set_bias(self, bias: bool, return_bias: bool) -> None:
        self.use_bias, self.return_bias = bias, return_bias
        self.apply_bias = bias and not return_bias

    def _refuse_options(
        self, delay_wgrad_compute: bool, symmetric_ar_type: str | None, **overlaps: bool
    ) -> None:
        if delay_wgrad_compute:
            raise refuse("delay_wgrad_compute=True")
        if symmetric_ar_type is not None and self.tp_size > 1:
            raise refuse(f"symmetric_ar_type={symmetric_ar_type!r}")
        for name, is_set in overlaps.items():
            if is_set and self.sequence_parallel:
                raise refuse(f"{name}=True, which overlaps communication with a GEMM")

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """For a module that was given only `tp_size`, before its first call."""
        self.tp_group, self.tp_group_initialized = tp_group, True

    def _ranks(self) -> Any:
        if not self.tp_group_initialized:
            raise RuntimeError(
                f"this module has tp_size={self.tp_size} and no group; call "
                "set_tensor_parallel_group first"
            )
        group = dist.group.WORLD if self.tp_group is None else self.tp_group
        if (size := dist.get_world_size(group)) != self.tp_size:
            raise ValueError(f"tp_size is {self.tp_size}, and the group has {size} ranks")
        return group

    # Parameters

    def _add_weight(
        self, name: str, values: Tensor, init: Init | None, attributes: dict[str, Any]
    ) -> None:
        self._add(name, values, Origin(init or normal, attributes, is_weight=True))

    def _add_bias(
        self, name: str, size: int | None, like: Tensor, attributes: dict[str, Any]
    ) -> None:
        """Without a `size` it is an empty tensor, and no parameter."""
        if size is None:
            setattr(self, name, like.new_empty(0))
        else:
            self._add(name, like.new_empty(size), Origin(torch.nn.init.zeros_, attributes))

    def _add(self, name: str, values: Tensor, origin: Origin) -> None:
        self.register_parameter(name, torch.nn.Parameter(values))
        self._origins[name] = origin

    def _like(self, device: Device, dtype: torch.dtype | None) -> Tensor:
        return torch.empty(0, dtype=dtype, device=device_or_default(device))

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """Give all parameters their first values. Those on "meta" move to the default device."""
        if defer_init:
            return
        formats, keeps_values = self._init_settings
        for name, (init, attributes, is_weight) in self._origins.items():
            parameter = old = getattr(self, name)
            if isinstance(old, QuantizedView):
                values = torch.empty(old.shape, dtype=old.dtype, device=old.device)
                parameter = torch.nn.Parameter(values, old.requires_grad)
            parameter = materialized(parameter)
            with self._forked() if is_weight else contextlib.nullcontext(), torch.no_grad():
                init(parameter)
            if is_weight and formats is not None:
                if is_dtensor(parameter):
                    raise refuse("quantized_model_init for weights that are DTensors")
                assert formats.weight is not None
                parameter = quantized_parameter(parameter, formats.weight, keeps_values)
            vars(parameter).update(attributes)
            if parameter is not old:
                setattr(self, name, parameter)
        for gemm in self._gemms:
            gemm.forget_weights()

    def _forked(self) -> Any:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        tracker, name = self.get_rng_state_tracker(), self.rng_tracker_name
        return tracker.fork(name) if name else tracker.fork()

    def _tensors(self, names: Sequence[str]) -> list[Tensor]:
        """As attributes they take several times as long, but wrappers may leave them only there."""
        found = torch_private.parameters_of(self)
        return [found[name] if name in found else getattr(self, name) for name in names]

    # A call

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Set `fp8`, `fp8_calibration` and `fp8_meta` from the open `autocast`, as a call does."""
        self._show(state.settings)

    def _show(self, settings: Settings) -> None:
        meta, is_enabled = self.fp8_meta, settings.planned is not None
        vars(self).update(fp8=is_enabled, fp8_calibration=settings.calibrating)
        meta["fp8_checkpoint"] = is_enabled or settings.calibrating
        if is_enabled:
            old, new = type(meta.get("recipe", settings.recipe)), type(settings.recipe)
            meta["recipe"] = settings.recipe
            if not (issubclass(old, new) or issubclass(new, old)):
                message = f"Recipe type changed from {old.__name__} to {new.__name__}"
                warnings.warn(message, stacklevel=2)

    def _begin(self, inp: Tensor, weight: Tensor) -> Tensor:
        """Checks the input, and makes the GEMMs follow `autocast`. Gives the input's values."""
        if type(inp) is not Tensor:
            inp = decoded(inp)
            check_input(inp)
        if is_dtensor(weight):
            raise TypeError("te's modules take no DTensors; under FSDP2, call the module itself")
        dtype = result_dtype(inp)
        if weight.dtype != dtype and not torch.is_autocast_enabled(inp.device.type):
            raise TypeError(
                "outside torch.autocast, the input and the weights must have one dtype, got "
                f"{inp.dtype} and {weight.dtype}"
            )
        vars(self)["activation_dtype"] = dtype
        self._show(settings := settings_of(self))
        if settings.planned is not None:
            for gemm in self._gemms:
                gemm.follow(settings, self.training, weight.device)
        return inp

    def _sink(self, gemm: Gemm, weights: Sequence[Tensor], is_first: bool | None) -> Sink | None:
        return gemm.sink(weights, is_first) if self.fuse_wgrad_accumulation else None

    def _plain(
        self,
        x: Tensor,
        gemm: Gemm,
        weights: list[Tensor],
        biases: Sequence[Tensor],
        is_first: bool | None,
    ) -> Tensor:
        sink = self._sink(gemm, weights, is_first)
        return plain_linear(x, weights, biases, None if sink is None else stand_ins(weights, sink))

    def _may_keep(self, is_first: bool | None) -> bool | None:
        """FSDP frees the whole weight after forward, and a kept cast would undo that saving."""
        return None if is_first is None or vars(self).get(torch_private.FSDP_MARK) else is_first

    def _stack(
        self,
        gemm: Gemm,
        weights: list[Tensor],
        biases: Sequence[Tensor],
        sharded_axis: int | None,
        is_first: bool | None,
    ) -> Stack:
        split = None if sharded_axis is None else Split(sharded_axis, self._ranks().group_name)
        sink = self._sink(gemm, weights, is_first)
        return gemm.stack(weights, biases, split, self._may_keep(is_first), sink)

    def need_backward_dw(self) -> bool:
        """False, since backward never puts off the weights' gradients."""
        return False

    def backward_dw(self) -> None:
        """Does nothing, as in Transformer Engine without `delay_wgrad_compute`."""

    # Saved state

    def get_extra_state(self) -> Tensor:
        """The scales and histories of delayed scaling as bytes, or an empty tensor."""
        return extra_state.encode(self._gemms)

    def set_extra_state(self, state: Any) -> None:
        """Restore them. Transformer Engine's own state is a pickle, and only gives a warning."""
        extra_state.restore(self._gemms, state)

    def reset_fp8_meta_tensors(self, fp8_meta_tensors: Any = None) -> None:
        """Start delayed scaling anew, as after a warm-up. Given tensors are refused."""
        if fp8_meta_tensors is not None:
            raise refuse("fp8_meta_tensors; set_extra_state restores the delayed scales")
        for gemm in self._gemms:
            gemm.forget_weights()

    def get_fp8_meta_tensors(self) -> None:
        """Not supported."""
        raise refuse("get_fp8_meta_tensors; get_extra_state gives the delayed scales")

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        for gemm in self._gemms:
            gemm.forget_weights()
        super()._load_from_state_dict(*arguments, **options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for gemm in self._gemms:
            gemm.forget_casts()
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
