"""What `import blockscale` loads, and what works without Triton."""

import pytest

from tests.support.helpers import run_python

WITHOUT_TRITON = """
import sys, torch, blockscale as bs, blockscale.testing
print({"triton", "numba"} & {*sys.modules}, torch.cuda.is_initialized())

sys.modules["triton"] = None
print(bs.fake_quantize(torch.ones(2, 32), "mxfp8").sum())

from blockscale.ops.planning import backends
torch.cuda.get_device_capability = lambda device: (9, 0)
try:
    backends.choose(torch.device("cuda", 0))
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_import_loads_no_compiler_and_only_a_gpu_needs_triton():
    loaded, decoded, message = run_python(WITHOUT_TRITON).splitlines()
    assert loaded == "set() False"
    assert decoded == "tensor(64.)"
    assert "pip install 'triton>=3.6'" in message
