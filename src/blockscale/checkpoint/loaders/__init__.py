"""The programs that read a conversion's output, and what each of them needs of it."""

from .base import Loader
from .sglang import SGLANG
from .transformers import TRANSFORMERS
from .vllm import VLLM

#: It reads all that it writes.
BLOCKSCALE = Loader("blockscale", schemes=None)
LOADERS = {loader.name.lower(): loader for loader in (TRANSFORMERS, VLLM, SGLANG, BLOCKSCALE)}
#: By dialect, and under `None` for an unquantized model.
USUAL_LOADERS: dict[str | None, tuple[Loader, ...]] = {
    None: (TRANSFORMERS, VLLM),
    "compressed-tensors": (TRANSFORMERS, VLLM),
    "deepseek": (TRANSFORMERS, VLLM),
    "gpt-oss": (TRANSFORMERS, VLLM),
    "modelopt": (VLLM,),
}
