"""What a user should know of a conversion that is right by its dialect's rules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ..formats import WHOLE
from .plan import Plan
from .roles import experts_of
from .selection import has_partial_blocks
from .target import Target
from .weights import Weight


def unequal_scales(weights: Mapping[str, Weight], group: Sequence[str]) -> bool:
    """Whether a fused group's NVFP4 global scales differ."""
    scalars = [weights[name].scalar("tensor_scale") for name in group]
    values = {tuple(scalar.value.tolist()) for scalar in scalars if scalar}
    return len(values) > 1 and all(value == value for own in values for value in own)


def notes(plan: Plan) -> list[str]:
    found = list(_dropped(plan))
    if isinstance(plan.target, Target):
        found += _hazards(plan, plan.target)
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
    if dialect == "deepseek" and any(has_partial_blocks(target, step.weight) for step in steps):
        yield "some weights end in partial blocks, which transformers refuses or misreads on a CPU"
    if dialect == "modelopt":
        yield "transformers does not apply ModelOpt's scales; load this in vLLM or TensorRT-LLM"
        if target.format.is_one_block and "input_scale" not in steps[0].outputs:
            yield "there are no input scales, which those engines need for FP8; calibrate first"
    if dialect == "compressed-tensors" and any(map(experts_of, names)):
        format, advice = target.format, "load this in vLLM, or convert to mxfp4 or fp8_row"
        if format.has_tensor_scale:
            yield f"transformers 5.21 ignores the global scales of experts; {advice}"
        elif format.element.bits == 8 and format.block_length != WHOLE:
            yield f"transformers 5.21 refuses experts in {format.name}; {advice}"
