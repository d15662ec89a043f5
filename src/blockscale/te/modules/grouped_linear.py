"""Transformer Engine's `GroupedLinear`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...nn.grouped import grouped_linear
from ...torch_private import disable_dynamo
from ..dtypes import refuse
from ..views import QuantizedView
from . import main_grads
from .gemms import Gemm, plain_linear, values_of
from .main_grads import Sink
from .padding import check_rows, checked_splits
from .parameters import Device, Init
from .quantized_weights import checked_storage
from .sharded import Sharded
from .weights import neighbours


class GroupedLinear(Sharded):
    """`num_gemms` layers like `Linear`, each for its own run of the input's rows.

    Their parameters are `weight0`, `bias0`, `weight1` and so on. `parallel_mode` only shards the
    sizes, and the ranks exchange nothing. The weights are made side by side, and a GEMM reads them
    in place; once a client has moved them apart, or if they are quantized, it reads a copy.

    Args:
        single_grouped_weight, single_grouped_bias: not supported.
        use_grouped_tensor: has no effect.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Init | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        super().__init__(name)
        self._set_ranks(tp_group, tp_size, sequence_parallel)
        self._refuse_options(
            delay_wgrad_compute, None, ub_overlap_rs=ub_overlap_rs, ub_overlap_ag=ub_overlap_ag
        )
        if single_grouped_weight or single_grouped_bias:
            raise refuse(f"single_grouped_{'weight' if single_grouped_weight else 'bias'}=True")
        if num_gemms < 1:
            raise ValueError(f"num_gemms must be at least 1, got {num_gemms}")
        if bias and self.tp_size > 1:
            raise ValueError("a GroupedLinear with tp_size > 1 can have no bias: it sums no ranks")
        self.num_gemms, self.fuse_wgrad_accumulation = num_gemms, fuse_wgrad_accumulation
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.ub_name, self.save_original_input = ub_name, save_original_input
        self.single_grouped_weight = self.single_grouped_bias = False
        self._set_features(in_features, out_features, parallel_mode)
        self._set_bias(bias, return_bias)

        like, width = self._like(device, params_dtype), self.out_features
        self.weight_names = [f"weight{number}" for number in range(num_gemms)]
        self.bias_names = [f"bias{number}" for number in range(num_gemms)]
        sizes = [width] * num_gemms
        weights = neighbours(sizes, self.in_features, dtype=like.dtype, device=like.device)
        for values, weight, vector in zip(weights, self.weight_names, self.bias_names, strict=True):
            self._add_weight(weight, values, init_method, self._weight_attributes())
            self._add_bias(vector, width if bias else None, like, self._bias_attributes())
        self._gemms.append(Gemm(experts=(num_gemms,)))
        self.reset_parameters(defer_init=like.is_meta)

    @disable_dynamo
    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """`m_splits` counts each layer's rows. Under `autocast`, the host does not read counts that
        are on a GPU. With `return_bias` a list of biases follows the result. `out` and `dgrad_out`
        are not supported."""
        if out is not None or dgrad_out is not None:
            raise refuse("out= and dgrad_out= of GroupedLinear")
        weights = self._tensors(self.weight_names)
        inp = self._begin(inp, weights[0])
        x = inp if inp.dim() == 2 else inp.reshape(-1, inp.shape[-1])
        sizes: Any = m_splits
        if not (self.fp8 and isinstance(m_splits, Tensor) and m_splits.is_cuda):
            check_rows(sizes := checked_splits(m_splits, self.num_gemms), len(x))
        biases = self._tensors(self.bias_names) if self.apply_bias else []
        sink = self._sink(self._gemms[0], weights, is_first_microbatch)
        if self.fp8:
            y = self._quantized(x, sizes, weights, biases, sink, is_first_microbatch)
        else:
            y = _in_turn(x, sizes, weights, biases, sink)
        y = y if x is inp else y.view(*inp.shape[:-1], y.shape[1])
        if self.return_bias:
            return y, [bias.to(y.dtype) for bias in self._tensors(self.bias_names)]
        return y

    def _quantized(
        self,
        x: Tensor,
        sizes: list[int] | Tensor,
        weights: list[Tensor],
        biases: list[Tensor],
        sink: Sink | None,
        is_first: bool | None,
    ) -> Tensor:
        (gemm,) = self._gemms
        if isinstance(weights[0], QuantizedView):
            assert gemm._recipe.weight is not None
            checked_storage(weights[0], gemm._recipe.weight)
            is_first = None  # a kept copy would undo the saving
        values = functools.partial(values_of, weights)
        whole = gemm.kept(values, weights, self._may_keep(is_first))
        if not isinstance(sizes, Tensor):
            sizes = torch.tensor(sizes, device="cpu").to(x.device, non_blocking=True)
        experts = whole.view(self.num_gemms, self.out_features, self.in_features)
        receiver = main_grads.stacked_stand_in(weights, sink)
        bias = torch.stack(biases) if biases else None
        scaling = gemm._scaling if self.training else None
        return grouped_linear(x, sizes, experts, bias, gemm._recipe, scaling, receiver)

    def get_extra_state(self) -> Tensor:
        # While one of these is set, Megatron unpickles the state to divide it among the experts.
        # Otherwise it saves the state whole. The next call sets them again.
        self.fp8 = self.fp8_calibration = self.fp8_meta["fp8_checkpoint"] = False
        return super().get_extra_state()

    def extra_repr(self) -> str:
        return f"num_gemms={self.num_gemms}, {super().extra_repr()}"


def _in_turn(
    x: Tensor, sizes: list[int], weights: list[Tensor], biases: list[Tensor], sink: Sink | None
) -> Tensor:
    """Outside `autocast`."""
    standing: Sequence[Any] = [None] * len(weights)
    if sink is not None:
        standing = [[one] for one in main_grads.stand_ins(weights, sink)]
    groups = enumerate(x.split_with_sizes(sizes))
    return torch.cat(
        [plain_linear(rows, [weights[n]], biases[n : n + 1], standing[n]) for n, rows in groups]
    )
