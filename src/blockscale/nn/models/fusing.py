"""Chooses the modules of a model to fuse, and tells what they fuse."""

from collections.abc import Iterator

from torch.nn import Module

from ..blocks import fused
from ..blocks.classes import has_replaced_forward
from ..blocks.experts import RecipeExperts
from ..blocks.fusion import FUSION, Finding, Fusion
from ..gated import GatedMLP
from ..layer import RecipeLayer
from ..linear import Linear
from ..quantized import QuantizedLinear
from .matrices import is_layer


def fuse_blocks(model: Module) -> None:
    unfuse_blocks(model)
    for module in _candidates(model):
        fused.fuse(module)
    for module in model.modules():
        if isinstance(module, RecipeExperts):
            module.fuse()


def unfuse_blocks(model: Module) -> None:
    for module in model.modules():
        fused.unfuse(module)
        if isinstance(module, RecipeExperts):
            module.unfuse()


def _candidates(model: Module) -> list[Module]:
    """The modules in blocks that have a converted or packed layer, each after its children."""

    def visit(module: Module, is_converted: bool) -> Iterator[Module]:
        if isinstance(module, GatedMLP) or is_layer(module):
            return
        if layers := list(filter(is_layer, module.modules())):
            is_converted = any(
                isinstance(layer, (RecipeLayer, QuantizedLinear)) for layer in layers
            )
        if is_converted:
            for child in module.children():
                if child not in seen:
                    seen.add(child)
                    yield from visit(child, is_converted)
            yield module

    seen = {model}
    return list(visit(model, False))


def stacks(model: Module) -> Iterator[tuple[Linear, ...]]:
    """The groups of two or more Linears that would share a GEMM now."""
    for module, fusion in _in_effect(model):
        yield from fusion.stacks(module)


def grouped_layers(model: Module) -> set[Module]:
    """The Linears that would run as grouped experts now."""
    return {layer for module, fusion in _in_effect(model) for layer in fusion.grouped(module)}


def _in_effect(model: Module) -> Iterator[tuple[Module, Fusion]]:
    for module in model.modules():
        fusion = vars(module).get(FUSION)
        if fusion is not None and _obstacle(module, fusion) is None:
            yield module, fusion


def findings(model: Module) -> Iterator[tuple[str, Finding]]:
    """What each module, by name, fuses now, and what it looks as if it could."""
    candidates = set(_candidates(model))
    for name, module in model.named_modules():
        found = [module.finding()] if isinstance(module, RecipeExperts) else []
        fusion = vars(module).get(FUSION)
        if module in candidates:
            for outcome in fused.recognise(module):
                if isinstance(outcome, Fusion):
                    if fusion is None:
                        found += _despite(outcome, module, "convert has not fused it")
                    break
                found.append(outcome)
        if fusion is not None:
            own = _despite(fusion, module, _obstacle(module, fusion))
            known = {finding.what for finding in own}
            found = own + [finding for finding in found if finding.what not in known]
        yield from ((name, finding) for finding in found)


def _despite(fusion: Fusion, module: Module, obstacle: str | None) -> list[Finding]:
    return [Finding(what, obstacle or own) for what, own in fusion.findings(module)]


def _obstacle(module: Module, fusion: Fusion) -> str | None:
    if has_replaced_forward(module):
        return "it has a forward of its own"
    return None if fusion.kind.forward is fusion.forward else "its class's forward was replaced"
