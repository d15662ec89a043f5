"""Finds a checkpoint's quantization config, and has the dialect that it names read it."""

import re

from .dialects import DIALECTS
from .dialects.base import Context, Declaration, Dialect, Json, Unsupported
from .dialects.deepseek import DEEPSEEK
from .dialects.inkling2 import INKLING2
from .dialects.modelopt import CONFIG_FILE, MODELOPT
from .files.container import CheckpointError
from .files.source import Source

#: The config of a model in Mistral's own layout.
PARAMS_FILE = "params.json"
_METHODS = {m: d for d in DIALECTS.values() for m in (d.method, *d.aliases)}
_REASONS = {
    "nvfp4": "for which no loader has a stored layout",
    **dict.fromkeys(
        ("awq", "bitnet", "eetq", "experts_int8", "gptq", "hqq", "moe_wna16", "w4afp8"),
        "whose weights are integers",
    ),
}


def detect(files: Source, config: Json | None) -> tuple[Dialect | None, Declaration | None, Json]:
    """The dialect, what its config declares, and that config's fields. May raise `Unsupported`."""
    metadata = {key: text for header in files.metadata.values() for key, text in header.items()}
    try:
        text_config = (config or {}).get("text_config") or {}
        context = Context(metadata, (config or {}) | text_config)
        fields = _fields(files, config or {}, text_config)
        if not fields and "tensor_names" in metadata:
            fields = {"quant_method": "torchao"}
        dialect = _dialect(files, fields, context)
        return dialect, dialect.read(fields, context) if dialect else None, fields
    except CheckpointError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, re.error) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        if isinstance(error, TypeError | AttributeError):
            cause = f"a field has the wrong type ({error})"
        raise CheckpointError(
            f"the quantization config of {files.name} is malformed: {cause}"
        ) from None


def mistral_params(files: Source) -> Json | None:
    """The config of weights in Mistral's own layout. It describes no other weights."""
    is_mistral = any(name.startswith("consolidated") for name in files.file_names.values())
    return files.json(PARAMS_FILE) if is_mistral else None


def _fields(files: Source, *scopes: Json) -> Json:
    fields: Json = {}
    for scope in scopes:
        fields = fields or scope.get("quantization_config") or scope.get("compression_config") or {}
    # ModelOpt may list the layers of a mixed model only in its own file.
    lacks_layers = (
        str(fields.get("quant_algo")).upper() == "MIXED_PRECISION"
        and "quantized_layers" not in fields
    )
    if (not fields or lacks_layers) and (summary := files.json(CONFIG_FILE)):
        return fields | summary | {"quant_method": MODELOPT.method}
    if not fields and (params := mistral_params(files)):
        return params.get("quantization_config") or _of_mistral(params.get("quantization") or {})
    return fields


def _of_mistral(fields: Json) -> Json:
    """Mistral's description of its FP8, in the fields of the method "fp8"."""
    if not fields or "quant_method" in fields:
        return fields
    if fields["qformat_weight"] != "fp8_e4m3":
        raise Unsupported(f"the qformat_weight {fields['qformat_weight']!r}")
    is_dynamic = fields.get("qscheme_act") in ("NO_SCALES", "BLOCK")
    has_blocks = fields.get("qscheme_weight") == "BLOCK"
    return {
        "quant_method": DEEPSEEK.method,
        "activation_scheme": "dynamic" if is_dynamic else "static",
        "weight_block_size": [fields["block_size_out"], fields["block_size_in"]]
        if has_blocks
        else None,
    } | ({"scale_fmt": "ue8m0"} if fields.get("use_ue8m0_for_qscales") else {})


def _dialect(files: Source, fields: Json, context: Context) -> Dialect | None:
    method = fields.get("quant_method") or fields.get("producer", {}).get("name")
    method = method or (MODELOPT.method if "quant_algo" in fields else None)
    # Loaders know these experts by the model, whose config names ModelOpt or no method.
    if (
        context.model_type.startswith(INKLING2.name)
        and method in (None, MODELOPT.method)
        and any(name.endswith("experts.w13_weight_scale") for name in files.tensors)
    ):
        return INKLING2
    if not fields:
        return None
    if method is None:
        raise KeyError("quant_method")
    if dialect := _METHODS.get(method.lower()):
        return dialect
    reason = f", {_REASONS[method]}" if method in _REASONS else ""
    known = ", ".join(dialect.method for dialect in DIALECTS.values())
    raise Unsupported(f"the method {method!r}{reason} (it reads {known})")
