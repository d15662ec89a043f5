"""What SGLang 1.0 needs.

The table is read from its source, and no output has been loaded in it. Its models descend from
vLLM's, so vLLM's needs of each architecture stand in for its own.
"""

from . import vllm
from .base import ANY, CT, Loader, Scheme

_SCHEMES = {
    (CT, "mxfp8"): Scheme(("dynamic",)),
    (CT, "mxfp4"): Scheme(ANY, ANY),
    (CT, "nvfp4"): Scheme(ANY, ANY),
    (CT, "fp8"): Scheme(ANY, ("dynamic", "static")),
    (CT, "fp8_row"): Scheme(ANY, ("dynamic",)),
    (CT, "fp8_128x128"): Scheme(("dynamic",), ("dynamic",), fits=vllm.fits_blocks),
    ("modelopt", "mxfp8"): Scheme(ANY, ANY),
    ("modelopt", "nvfp4"): Scheme(ANY, ANY),
    ("modelopt", "fp8"): Scheme(("static",), ("static",)),
    ("deepseek", "fp8_128x128"): Scheme(ANY, ANY, fits=vllm.fits_blocks),
    ("gpt-oss", "mxfp4"): Scheme(experts=ANY, mixes_experts=False),
}

SGLANG = Loader("SGLang", _SCHEMES, vllm.needs, fuses=True, mixes_formats=False)
