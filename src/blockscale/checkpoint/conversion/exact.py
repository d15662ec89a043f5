"""Plans an output whose weights keep their codes and scales, or finds the options that would."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from ..dialects import WRITTEN
from ..files.container import CheckpointError
from ..fused_layers import unequal_scales
from ..loaders import BLOCKSCALE, LOADERS
from ..loaders.base import Loader
from ..loaders.vllm import has_architecture
from ..model import Model
from ..roles import model_types
from .plan import Plan, plan_quantizing
from .request import Request, loaders_of
from .target import Target, parse_target, spelled_as, with_default_dialect


def plan_exact(model: Model, dialect: str | None, loaders: Sequence[Loader] | None) -> Plan:
    """No weight is cast or decoded. The plan has no notes on inputs, which may be dropped."""
    if dialect is not None and spelled_as(dialect, WRITTEN) not in WRITTEN:
        raise CheckpointError(f"the dialect must be one of {', '.join(WRITTEN)}, got {dialect!r}")
    try:
        return _plan(model, dialect, loaders)
    except CheckpointError as error:
        refusal = str(error).partition("; --")[0]  # the command's options might cast anew
    options = " or ".join(itertools.islice(_working(model, dialect, loaders), 2))
    if options:
        raise CheckpointError(f"{refusal}. With {options} it is written as it is")
    raise CheckpointError(
        f"{refusal}. No other dialect or loader takes it as it is; give those layers another "
        "recipe, or leave them out with skip="
    )


def _plan(model: Model, dialect: str | None, loaders: Sequence[Loader] | None) -> Plan:
    format = next(weight.format for weight in model.weights.values() if weight.format)
    target = parse_target(format.with_default_rule.name, dialect, None)
    assert isinstance(target, Target)
    if dialect is None:
        target = with_default_dialect(target, model_types(model.config))
    request = Request(loaders, allow_drop=True, keeps_formats=True)
    plan = plan_quantizing(model, target, request)
    if fuser := next((each.name for each in loaders_of(request, target) if each.fuses), None):
        _check_shared_scales(plan, fuser)
    _check_moves(plan)
    return dataclasses.replace(plan, notes=[note for note in plan.notes if "inputs" not in note])


def _check_shared_scales(plan: Plan, fuser: str) -> None:
    weights = plan.model.weights
    for group in filter(None, plan.groups):
        format, *others = {weights[name].format for name in group}
        if others or format is None:
            continue
        if unequal_scales(weights, group, "scales" if format.is_one_block else "tensor_scale"):
            raise CheckpointError(
                f"{fuser} keeps one scale for {' and '.join(map(repr, group))}, and the model "
                "gives each its own; they share one after blockscale.nn.convert with fuse=True"
            )


def _check_moves(plan: Plan) -> None:
    steps = plan.steps
    # A cast of one weight takes its whole group along, so the causes go first.
    for name, step in steps.items():
        if step.action == "decode":
            raise CheckpointError(
                f"{name!r} is {step.weight.format_name} in the model, and would be stored "
                f"unquantized: {step.reason or 'not a matrix'}"
            )
        if step.action == "quantize":
            raise CheckpointError(
                f"{name!r} is unquantized in the model, and loaders join it with quantized layers"
            )
    for name, step in steps.items():
        if step.action == "requantize":
            raise CheckpointError(
                f"{name!r} would have to be cast anew: loaders join it with layers of another "
                "format, or the dialect has no place for its blocks or scales"
            )


def _working(model: Model, dialect: str | None, loaders: Sequence[Loader] | None) -> Iterator[str]:
    """Another dialect for the same loaders, and else the first dialect for each single loader."""
    classes = (model.config or {}).get("architectures") or ()
    singles = {
        name: [loader]
        for name, loader in LOADERS.items()
        if loader is BLOCKSCALE or (has_architecture(classes) if loader.fuses else classes)
    }
    for name, readers in [(None, loaders), *singles.items()]:
        for other in dict.fromkeys([dialect, *WRITTEN]) if readers else ():
            try:
                _plan(model, other, readers)
            except CheckpointError:
                continue
            options = [f"dialect={other!r}"] * (other != dialect)
            yield ", ".join(options + [f"loaders={name!r}"] * (name is not None))
            break
