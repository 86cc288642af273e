"""The counting part of tools/count-instructions: count.py LIBRARY LISTING STEPS."""

import ctypes
import itertools
import os
import sys
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from sass import Kernel, read_kernels
from thread import Thread, TraceError

FORWARD, SUMS, BACKWARD = range(3)
LIMITS = {FORWARD: 16, SUMS: 35, BACKWARD: 35}
SURROGATES = ("atan", "fast sigmoid", "sigmoid")  # in the order of sfit_surrogate
NORMS = {"none": (False, False), "all steps": (True, False), "each step": (True, True)}
OPERAND_BITS = 40

Watcher = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)


@dataclass(frozen=True)
class Layer:
    """As in layer.c. The size is that of a middling layer, and divides evenly among threads."""

    samples: int = 16
    steps: int = 10
    side: int = 64
    channels: int = 128
    is_bf16: bool = False
    has_norm: bool = False
    per_step: bool = False
    pools: bool = False
    surrogate: int = 0
    resets_hard: bool = True
    emits_bits: bool = True


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    threads: int
    arguments: bytes


class Counter:
    def __init__(self, library: str, listing: str) -> None:
        # ctypes asks for every symbol at once unless the C library has opened the file already.
        ctypes.CDLL(None).dlopen(os.fsencode(library), os.RTLD_LAZY)
        self.library = ctypes.CDLL(library)
        self.kernels = read_kernels(Path(listing).read_text())

    def main_launch(self, layer: Layer, which: int) -> Launch:
        """The op's largest. The others take a few values for each channel."""
        launches = []

        def watch(name: bytes, blocks: int, threads: int, arguments: int) -> None:
            kernel = self.kernels[name.decode()]
            copy = ctypes.string_at(arguments, kernel.argument_bytes)
            launches.append(Launch(kernel, blocks * threads, copy))

        fields = astuple(layer)
        if self.library.launch_layer(
            (ctypes.c_int32 * len(fields))(*fields), which, Watcher(watch)
        ):
            raise TraceError("a launcher failed")
        return max(launches, key=lambda launch: (len(launch.kernel.code), launch.threads))

    def count(self, layer: Layer, which: int) -> float:
        """Instructions for one step of one neuron."""
        launch = self.main_launch(layer, which)
        share = layer.samples * layer.steps * layer.side**2 * layer.channels / launch.threads
        counts = []
        for comparisons_hold in (False, True):
            thread = Thread(launch.kernel, launch.arguments, comparisons_hold)
            counts.append(thread.run() / share)
            loads = thread.bytes_loaded.items()
            read = sum(size for address, size in loads if address >> OPERAND_BITS == 1) / 2
            if read != share:
                raise TraceError(f"the thread read {read:g} values of z, not its {share:g}")
        return max(counts)

    def row(self, layer: Layer) -> list[tuple[int, float | None]]:
        """Each column's pass and count: the worse of fp16, reset hard, and bf16, reset soft."""
        columns = [(FORWARD, replace(layer, emits_bits=bits)) for bits in (True, False)]
        for which, surrogate in itertools.product((SUMS, BACKWARD), range(len(SURROGATES))):
            columns.append((which, replace(layer, surrogate=surrogate)))
        counts: list[tuple[int, float | None]] = []
        for which, one in columns:
            both = one, replace(one, is_bf16=True, resets_hard=False)
            applies = which != SUMS or one.has_norm
            counts.append((which, max(self.count(x, which) for x in both) if applies else None))
        return counts


def main() -> int:
    library, listing, steps = sys.argv[1:]
    counter = Counter(library, listing)
    print(f"Instructions for a neuron's step on sm_90, in {steps} steps\n")
    print(f"{'':15}{'forward':>14}{'sums':>21}{'backward':>21}")
    names = ("bits", "reals", *("atan", "fast", "sigm") * 2)
    print(f"{'norm':10}{'pool':5}" + "".join(f"{name:>7}" for name in names))
    excesses = 0
    for (norm, (has_norm, per_step)), pools in itertools.product(NORMS.items(), (False, True)):
        layer = Layer(steps=int(steps), has_norm=has_norm, per_step=per_step, pools=pools)
        line = f"{norm:10}{'2x2' if pools else 'none':5}"
        for which, count in counter.row(layer):
            line += f"{'-':>7}" if count is None else f"{count:7.1f}"
            excesses += count is not None and count > LIMITS[which]
        print(line, flush=True)
    limits = f"{LIMITS[FORWARD]} forward and {LIMITS[BACKWARD]} in each backward kernel"
    print(f"\n{excesses or 'No'} counts are above the limits of {limits}.")
    return 1 if excesses else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TraceError as error:
        print(f"count-instructions: {error}", file=sys.stderr)
        sys.exit(3)
