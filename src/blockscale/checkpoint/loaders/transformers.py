"""What transformers 5.27 needs. sweeps/transformers_tables.py writes transformers.json."""

import functools
import json
from dataclasses import replace
from importlib import resources

from ..dialects.base import Json
from .base import ANY, CT, Loader, Needs, Scheme, Unquantized

#: It decodes experts as it merges them: without NVFP4's global scale, and in 8 bits by a product
#: that broadcasts. In a packed format it drops those that are not packed.
_SCHEMES = {
    (CT, "mxfp8"): Scheme(ANY, only_bf16=True),
    (CT, "mxfp6"): Scheme(ANY, ANY, mixes_experts=False, only_bf16=True),
    (CT, "mxfp4"): Scheme(ANY, ANY, mixes_experts=False, only_bf16=True),
    (CT, "nvfp4"): Scheme(ANY, mixes_experts=False, only_bf16=True),
    (CT, "fp8"): Scheme(ANY, ANY),
    (CT, "fp8_row"): Scheme(ANY, ANY),
    (CT, "fp8_128x128"): Scheme(ANY),
    # Its decoder takes the size of a block from the shape of the scales.
    ("deepseek", "fp8_128x128"): Scheme(ANY, ANY, partial_blocks=False),
    ("gpt-oss", "mxfp4"): Scheme(experts=ANY),
}
#: For compressed-tensors, and only then, it gives Llama 4 a Linear for each expert.
_LLAMA4 = {"llama4", "llama4_text"}
_PACKED = "mxfp6", "mxfp4", "nvfp4"
#: Faults of its decoder that no output avoids: the table, the dialects, the formats, the reason.
_CANNOT_LOAD = (
    ("converts_weights", (CT,), _PACKED, "loses some of this model's weights in a packed format"),
    ("has_weight_buffers", (CT,), (), f"cannot load this model's frozen norms in {CT}"),
    ("splits_weights", (CT, "deepseek"), (), "cannot load this architecture quantized"),
)


@functools.cache
def model_tables() -> Json:
    """For each habit of transformers, the model types that have it."""
    return dict(json.loads(resources.files(__package__).joinpath("transformers.json").read_text()))


def _needs(types: frozenset[str], dialect: str | None) -> Needs:
    tables = model_tables()
    unquantized = tuple(
        Unquantized(pattern, "rearranges it as it loads", tuple(loaded_as))
        for kind in sorted(types)
        for pattern, loaded_as in tables["rearranged"].get(kind, {}).items()
    )
    # Its decoder takes the first "weight" in a name for the parameter's.
    unquantized += (Unquantized(r"weight.*\.weight$", "misreads a layer of such a name"),)
    for key, dialects, formats, reason in _CANNOT_LOAD:
        if dialect in dialects and not types.isdisjoint(tables[key]):
            unquantized = (Unquantized("", reason, formats=formats), *unquantized)
    # Otherwise it swaps the Linears that the config's names select, and a model that renames,
    # shares or reads its weights then gets garbage or fails. With this it decodes as it loads.
    if dialect == CT:
        decodes = not types.issubset(tables["loads_packed"])
    else:
        decodes = dialect == "deepseek" and not types.isdisjoint(tables["misloads_fp8"])
    needs = decoding(Needs(unquantized)) if decodes else Needs(unquantized)

    if dialect == CT and types & _LLAMA4:
        return replace(needs, reads_stacked_experts=False)
    for layers, kinds in tables["merges_experts"].items():
        if not types.isdisjoint(kinds):
            gate, up, down = layers.split()
            return replace(needs, merges_experts=True, expert_layers=(gate, up, down))
    return replace(needs, reads_split_experts=types.isdisjoint(tables["stacks_experts"]))


def decoding(needs: Needs) -> Needs:
    """When it decodes as it loads, it chooses a config group without looking at a layer's name."""
    return replace(needs, fields={"dequantize": True}, mixes_formats=False)


TRANSFORMERS = Loader("transformers", _SCHEMES, _needs)
