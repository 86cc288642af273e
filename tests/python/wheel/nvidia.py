"""nvidia.py PROBE [after-pytorch]: the loader takes PyTorch's cuBLAS and cuDNN, and no others."""

import ctypes
import re
import sys
from importlib import import_module
from pathlib import Path

if "after-pytorch" in sys.argv:
    import_module("torch")
error = ctypes.create_string_buffer(1024)
assert ctypes.CDLL(sys.argv[1]).probe(error) == 0, error.value
import_module("torch")
loaded = set(re.findall(r"/\S*/lib(?:cublas|cudnn)\.so\S*", Path("/proc/self/maps").read_text()))
print(*sorted(loaded), sep="\n")
assert len(loaded) == 2 and all("site-packages/nvidia/" in path for path in loaded)
