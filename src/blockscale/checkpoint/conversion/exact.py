"""Plans an output whose weights keep their codes and scales, or finds the options that would."""

from collections.abc import Sequence

from ..files.container import CheckpointError
from ..fused_layers import unequal_scales
from ..loaders.base import Loader
from ..model import Model
from ..roles import model_types
from .alternatives import Change, working
from .plan import Plan, plan_as_asked
from .request import Request, loaders_of
from .target import Target, check_stored, parse_dialect, with_default_dialect


def plan_exact(
    model: Model, dialect: str | None, loaders: Sequence[Loader] | None, activations: bool
) -> Plan:
    """No weight is cast or decoded. Inputs that the model leaves unquantized are declared so,
    unless `activations` is set. Quantized ones that the dialect cannot declare are dropped."""
    format = next(weight.format for weight in model.weights.values() if weight.format)
    target = Target(format.with_default_rule, parse_dialect(dialect), strict=False)
    if dialect is None:
        target = with_default_dialect(target, model_types(model.config))
    request = Request(
        loaders, activations=activations, allow_drop=True, keeps_formats=True, keeps_inputs=True
    )
    try:
        return _plan(model, target, request)
    except CheckpointError as error:
        cause = error.cause
    if options := " or ".join(map(_keywords, working(model, target, request, _plan))):
        raise CheckpointError(cause, f"{options} would work")
    raise CheckpointError(
        f"{cause}. No other dialect or loader takes it as it is; give those layers another "
        "recipe, or leave them out with skip="
    )


def _keywords(change: Change) -> str:
    loader = change.loader and change.loader.name.lower()
    values = {"dialect": change.dialect, "loaders": loader, "activations": change.activations}
    return ", ".join(f"{key}={value!r}" for key, value in values.items() if value is not None)


def _plan(model: Model, target: Target, request: Request) -> Plan:
    check_stored(target.dialect, target.format)
    plan = plan_as_asked(model, target, request)
    if fuser := next((each.name for each in loaders_of(request, target) if each.fuses), None):
        _check_shared_scales(plan, fuser)
    _check_moves(plan)
    return plan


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
