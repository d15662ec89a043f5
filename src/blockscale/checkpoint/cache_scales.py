"""The names of attention's calibrated scales, in any dialect."""

import re

#: What follows the attention module's name. The group says which tensor is scaled.
_SPELLINGS = (
    r"(?:(?<=attn\.)attn\.|(?:[qkv]|qkv|qkqkv)_proj\.)?(kv|[qkv])_scale",
    r"([qkv])_proj\.output_scale",
    r"(prob)(?:_output)?_scale",
    r"(kv|[qkv])_fake_quantizer\.qscale_act",
    r"(?<=self_attn\.)(?:(q)|([kv])_cache)\.scale",
    r"([qkv]_zero_point)",
)
_NAME = re.compile(rf"(.+?)\.(?:{'|'.join(_SPELLINGS)})", re.DOTALL)


def cache_scale_keys(name: str) -> list[tuple[str, str]]:
    """The attention module, with "q", "k", "v", "prob" or the name of a zero point.

    There are none for any other tensor, and two for the one scale of keys and values together.
    """
    if not name.endswith(("scale", "scale_act", "zero_point")):
        return []
    if not (found := _NAME.fullmatch(name)):
        return []
    module, scaled = filter(None, found.groups())
    return [(module, "k"), (module, "v")] if scaled == "kv" else [(module, scaled)]
