"""Keeps the process to one OpenMP runtime. The idle threads of a second would spin, on the same
cores, while the first worked.

Since 2.7 PyTorch's copy is called libgomp.so.1, as ours is, so whichever is loaded first serves
both. Older wheels rename theirs, but load it globally, so that it also serves whatever is loaded
later. Loading it here makes that so whether or not PyTorch has been imported yet.
"""

import ctypes
from importlib.util import find_spec
from pathlib import Path


def share_with_pytorch() -> None:
    try:
        torch = find_spec("torch")
    except ValueError:  # something has put a stand-in for it among the modules
        return
    if torch is not None and torch.origin is not None:
        for renamed in Path(torch.origin).parent.glob("lib/libgomp-*.so*"):
            ctypes.CDLL(str(renamed), ctypes.RTLD_GLOBAL)
