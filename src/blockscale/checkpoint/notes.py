"""What a user should know of a conversion that is right by its dialect's rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ..formats import WHOLE
from .plan import Plan
from .roles import LLAMA4, experts_of, model_types
from .selection import has_partial_blocks
from .target import Target
from .weights import Weight

#: Models whose layers transformers 5.21 splits, joins, shares or replaces, without their scales.
_REARRANGED = {
    *("axk2", "d_fine", "deimv2", "gte", "hrm_text", "ibert", "jina_embeddings_v3"),
    *("minimax_m3_vl", "molmo2", "nomic_bert", "pp_doclayout_v3", "rf_detr", "rt_detr_v2"),
    *("tipsv2", "zamba", "zamba2"),
}
#: Models whose layers it renames so far that a config cannot name one to ignore.
_RENAMED = {
    *("altclip", "bailing_hybrid", "beit", "cohere_asr", "cosmos3_edge", "deepseek_v4", "dinov2"),
    *("dinov2_with_registers", "ijepa", "kimi_k25", "kimi_linear", "pi0", "pp_doclayout_v4"),
    *("rt_detr", "segformer", "swin", "t5gemma2", "vit", "vit_msn"),
}


def unequal_scales(weights: Mapping[str, Weight], group: Sequence[str]) -> bool:
    """Whether a fused group's NVFP4 global scales differ."""
    scalars = [weights[name].scalar("tensor_scale") for name in group]
    values = {tuple(scalar.value.tolist()) for scalar in scalars if scalar}
    return len(values) > 1 and all(value == value for own in values for value in own)


def notes(plan: Plan) -> list[str]:
    found = list(_dropped(plan))
    if isinstance(plan.target, Target):
        found += _hazards(plan, plan.target)
    has_split_experts = any(experts_of(name) and name.endswith(".weight") for name in plan.steps)
    keeps_them = (
        isinstance(plan.target, Target) and plan.target.dialect.name == "compressed-tensors"
    )
    if model_types(plan.model.config) & LLAMA4 and has_split_experts and not keeps_them:
        found.append(
            "Llama 4's experts are still separate layers, which transformers discards in all but "
            "compressed-tensors"
        )
    return found


def _dropped(plan: Plan) -> Iterator[str]:
    steps = plan.steps.values()
    if lost := sum(
        "input_scale" in s.weight.parts and "input_scale" not in s.outputs for s in steps
    ):
        yield f"dropped {lost} calibrated input scales, for which the output has no place"
    if lost := len(plan.model.cache_scales) - len(plan.cache_scales):
        yield f"dropped {lost} calibrated KV-cache scales, for which the output has no place"
    elif plan.model.fp8_cache and not plan.cache_scales:
        yield "dropped the config's FP8 KV cache, which came without scales"
    decoded = [step for step in steps if step.action == "decode"]
    if decoded and isinstance(plan.target, Target):
        name, reason = decoded[0].weight.name, decoded[0].reason or "not a matrix"
        yield f"decoded {len(decoded)} quantized weights, such as {name!r}: {reason}"


def _hazards(plan: Plan, target: Target) -> Iterator[str]:
    dialect, weights = target.dialect.name, plan.model.weights
    steps = [step for step in plan.steps.values() if step.storage]
    names = {step.weight.name for step in steps}
    moved = [g for g in plan.groups if all(plan.steps[name].action == "move" for name in g)]
    if unequal := [group for group in moved if unequal_scales(weights, group)]:
        yield (
            f"the source's global scales differ within {len(unequal)} fused groups, such as that "
            f"of {unequal[0][0]!r}. They were kept, and vLLM would misread them; --requantize "
            "gives each group one"
        )
    if split := [g for g in plan.fused if 0 < len(names.intersection(g)) < len(g)]:
        yield (
            f"{len(split)} fused groups, such as that of {split[0][0]!r}, are quantized only in "
            "part, as in the source. vLLM refuses that; --include or --exclude makes them whole"
        )
    if plan.routers:
        yield (
            f"{len(plan.routers)} routers, such as {plan.routers[0]!r}, are quantized. Loaders "
            "drop the scales of most models' routers; --exclude leaves them alone"
        )
    if plan.former_dtypes:
        yield (
            f"the config's dtype is now bfloat16 and not {plan.former_dtypes[0]}, since "
            f"transformers runs {target.format.name} in no other"
        )
    if dialect == "deepseek" and any(has_partial_blocks(target, step.weight) for step in steps):
        yield "some weights end in partial blocks, which transformers refuses or misreads on a CPU"
    if dialect == "modelopt":
        yield "transformers does not apply ModelOpt's scales; load this in vLLM or TensorRT-LLM"
        if target.format.is_one_block and "input_scale" not in steps[0].outputs:
            yield "there are no input scales, which those engines need for FP8; calibrate first"
    elif rearranged := model_types(plan.model.config) & _REARRANGED:
        yield (
            f"transformers 5.21 rearranges the layers of {min(rearranged)} as it loads them, and "
            "may lose their scales; check the model's output there"
        )
    renamed = model_types(plan.model.config) & _RENAMED
    if dialect == "compressed-tensors" and renamed and plan.skipped:
        yield (
            f"transformers 5.21 renames the layers of {min(renamed)}, so it may take unquantized "
            f"ones, such as {plan.skipped[0]!r}, for quantized; check the model's output there"
        )
    if dialect == "compressed-tensors" and any(map(experts_of, names)):
        format, advice = target.format, "load this in vLLM, or convert to mxfp4 or fp8_row"
        if format.has_tensor_scale:
            yield f"transformers 5.21 ignores the global scales of experts; {advice}"
        elif format.element.bits == 8 and format.block_length != WHOLE:
            yield f"transformers 5.21 refuses experts in {format.name}; {advice}"
