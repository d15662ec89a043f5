"""The method "fp8": DeepSeek's 128x128 blocks, and what others have published under its name."""

from collections.abc import Sequence
from dataclasses import replace

from ...formats import WHOLE
from ...names import is_expert, module_of
from ..storage import Storage
from . import compressed_tensors, modelopt
from .base import Activations, Claim, Context, Declaration, Dialect, Json, Outcome, Unsupported
from .grids import E8M0, FLOAT_SCALES, MATRICES, fp8_in_blocks
from .mimo import MimoRanks
from .patterns import matcher

# Despite its name, this scale multiplies.
_WRITTEN = Storage(
    "fp8_128x128", "fp8", "{}", "{}_scale_inv", FLOAT_SCALES, parameters=r"(?![^.]*scale)[^.]+"
)
_FIELDS = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

#: The names are transformers', DeepSeek's, Mistral's and vLLM's.
_PER_TENSOR = Storage(
    "fp8",
    "fp8",
    "{}",
    "{}_scale_inv|{}_scale|scale|qscale_weight",
    FLOAT_SCALES + E8M0,
    input_scale="input_scale|activation_scale|{}_activation_scale|qscale_act",
    parameters=MATRICES,
)
#: Without blocks, transformers gives the gate and the up half of an expert a scale each.
_PER_HALF = replace(
    _PER_TENSOR, format_name="fp8_row", parameters="gate_up_proj", block=(WHOLE, WHOLE), runs=2
)
_UNBLOCKED = (_PER_TENSOR, *fp8_in_blocks(_PER_TENSOR, 1, WHOLE), _PER_HALF)
_BLOCKED = (
    *fp8_in_blocks(_PER_TENSOR, 128, 128),
    replace(_WRITTEN, input_scale=_PER_TENSOR.input_scale),
)
_MXFP8 = fp8_in_blocks(_PER_TENSOR, 1, 32)
_MXFP4 = replace(
    _PER_TENSOR, format_name="mxfp4", scale_dtypes=E8M0, other_data_dtypes=("I8", "F4")
)
_NVFP4 = (modelopt.NVFP4, compressed_tensors.NVFP4)


def _storages(config: Json) -> tuple[Storage, ...]:
    block = config.get("weight_block_size")
    if block is None and str(config["quant_method"]).lower() == "mxfp8":
        return _MXFP8
    if block is None:  # without the key, transformers takes 128x128 and vLLM no blocks
        return _UNBLOCKED if "weight_block_size" in config else _BLOCKED + _UNBLOCKED
    return _BLOCKED if block == [128, 128] else fp8_in_blocks(_PER_TENSOR, *block)


def _read(config: Json, context: Context) -> Declaration:
    if config.get("fmt") not in (None, "e4m3"):
        raise Unsupported(f"FP8 whose fmt is {config['fmt']!r}, not 'e4m3'")
    scheme = str(config.get("activation_scheme", "dynamic")).lower()
    if scheme not in ("dynamic", "static"):
        raise Unsupported(f"the activation_scheme {config['activation_scheme']!r}")
    activations: Activations = "static" if scheme == "static" else "dynamic"
    dense = (Claim(_storages(config), activations),)
    # Models declare MXFP4 experts in four different fields, or in none. Their dtype tells.
    experts: tuple[Claim, ...] = (*dense, Claim((_MXFP4,), "dynamic"))
    if algorithm := config.get("moe_quant_algo"):
        if algorithm.upper() != "NVFP4":
            raise Unsupported(f"the moe_quant_algo {algorithm!r}")
        experts += Claim(_NVFP4, "static"), Claim(_NVFP4)
    names = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    ignored = matcher(names, wildcards=True)
    ranks = MimoRanks(context.config) if context.model_type.startswith("mimo_v2") else None
    ranked = dense
    if ranks:  # each rank's rows may start new blocks
        by_rank = replace(_PER_TENSOR, format_name="fp8_1x128", block=(128, 128), runs=ranks.count)
        ranked = (Claim((by_rank, *dense[0].storages), activations),)

    def of(weight: str) -> Sequence[Claim]:
        if ignored(module_of(weight)):
            return ()
        if ranks and ranks.holds(weight):
            return ranked
        return experts if is_expert(weight) else dense

    return Declaration(of, fp8_cache=None, ranks=ranks)


def _write(outcome: Outcome) -> tuple[Json, dict[str, Json]]:
    ignored = outcome.with_fused_names(outcome.ignored) + outcome.loaded_as
    return _FIELDS | {"modules_to_not_convert": ignored}, {}


DEEPSEEK = Dialect(
    "deepseek",
    "fp8",
    (_WRITTEN,),
    _read,
    _write,
    also_read=(*_BLOCKED, *_UNBLOCKED, *_MXFP8, _MXFP4, *_NVFP4),
    aliases=("mxfp8", "deepseek_v4_fp8"),
)
