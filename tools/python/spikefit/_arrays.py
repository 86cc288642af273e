"""The caller's arrays, which the library uses where they lie."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._dlpack import Memory, borrow
from ._errors import InvalidInput

_CHANNELS_LAST = (0, 2, 3, 1)


def _from_numpy(array: NDArray[Any]) -> Memory:
    if not array.flags.aligned:
        raise BufferError("its elements are not aligned; pass a copy")
    strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
    address, read_only = array.__array_interface__["data"]
    return Memory(address, array.shape, strides, str(array.dtype), "cpu", not read_only, array)


class Array:
    """A view of a NumPy array, or of any array that has `__dlpack__`. It keeps the array alive.

    Every call that takes an array makes one of these; making it once saves that time. `stream` is
    the cudaStream_t on which a GPU's array is going to be used.
    """

    __slots__ = ("_memory",)

    def __init__(self, source: Any, stream: int | None = None, *, name: str = "the array") -> None:
        self._memory: Memory
        try:
            if isinstance(source, Array):
                self._memory = source._memory
            elif isinstance(source, np.ndarray):
                self._memory = _from_numpy(source)
            elif hasattr(source, "__dlpack__"):
                self._memory = borrow(source, stream)
            else:
                raise BufferError(f"it is a {type(source).__name__}, not a NumPy or DLPack array")
        except (BufferError, RuntimeError) as error:
            raise InvalidInput(f"{name} cannot be used: {error}") from None

    @classmethod
    def from_address(
        cls,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        dtype: str = "float32",
        *,
        device: str = "cpu",
        owner: object = None,
    ) -> "Array":
        """Memory that `owner` keeps alive. `strides` count elements, and nothing checks them."""
        array = cls.__new__(cls)
        steps = None if strides is None else tuple(strides)
        array._memory = Memory(address, tuple(shape), steps, dtype, device, True, owner)
        return array

    @property
    def address(self) -> int:
        return self._memory.address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._memory.shape

    @property
    def dtype(self) -> str:
        return self._memory.dtype

    @property
    def device(self) -> str:
        return self._memory.device

    def _is_dense(self, axes: Sequence[int]) -> bool:
        """Whether the elements follow one another with these axes, the outermost first."""
        shape, strides = self._memory.shape, self._memory.strides
        if 0 in shape:
            return True
        if strides is None:
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        expected = 1
        for axis in reversed(axes):
            if shape[axis] != 1 and strides[axis] != expected:
                return False
            expected *= shape[axis]
        return True

    @property
    def contiguous(self) -> bool:
        return self._is_dense(range(len(self.shape)))

    @property
    def channels_last(self) -> bool:
        """Whether it is a filter that is stored as [out, height, width, in], and not contiguous."""
        return len(self.shape) == 4 and not self.contiguous and self._is_dense(_CHANNELS_LAST)

    def __repr__(self) -> str:
        return f"<spikefit.Array: {self.dtype} {list(self.shape)} on {self.device}>"


class Borrower:
    """Checks the arrays of one call, and keeps them alive for as long as it lives itself."""

    def __init__(self, device: str = "cpu", stream: int | None = None) -> None:
        self.device = device  # "cuda" stands for the GPU of the first array
        self.stream = stream
        self._held: list[object] = []

    def view(self, source: Any, name: str) -> Array:
        array = source if isinstance(source, Array) else Array(source, self.stream, name=name)
        if self.device == "cuda" and array.device.startswith("cuda"):
            self.device = array.device
        if array.device != self.device:
            hint = "; arrays on a GPU need a plan with device_arrays=True" * (self.device == "cpu")
            raise InvalidInput(f"{name} is on {array.device}, and must be on {self.device}{hint}")
        self._held.append(array)
        return array

    def floats(
        self,
        source: Any,
        name: str,
        shape: Sequence[int],
        *,
        written: bool = False,
        channels_last: bool = False,
    ) -> int | None:
        """The address of a float32 array of this shape; None for None."""
        if source is None:
            return None
        array = self.view(source, name)
        if array.dtype != "float32":
            raise InvalidInput(f"{name} is {array.dtype}, and must be float32; convert it first")
        if array.shape != tuple(shape):
            raise InvalidInput(f"{name} has shape {list(array.shape)}, and must have {list(shape)}")
        if channels_last and not array.channels_last:
            raise InvalidInput(f"{name} must be stored channels-last, as its tensor is")
        if not channels_last and not array.contiguous:
            raise InvalidInput(
                f"{name} is not contiguous; pass numpy.ascontiguousarray(x) or x.contiguous()"
            )
        if written and not array._memory.writable:
            raise InvalidInput(f"{name} is read-only, but is written to")
        return array.address

    def integers(self, source: Any, name: str, *shape: int) -> int | None:
        """The address of an int32 copy. They are few, so any integer type is taken."""
        if source is None:
            return None
        if hasattr(source, "__dlpack__") and not isinstance(source, np.ndarray):
            device = Array(source, self.stream, name=name).device
            if device != "cpu":
                raise InvalidInput(f"{name} are on {device}, and must be on the cpu")
            source = np.from_dlpack(source)
        given = np.asarray(source)
        if given.dtype.kind not in "iu" and given.size > 0:
            raise InvalidInput(f"{name} are {given.dtype}, and must be integers")
        if given.shape != shape:
            raise InvalidInput(f"{name} have shape {list(given.shape)}, and must have {[*shape]}")
        values = given.astype(np.int32, order="C")
        if (values != given).any():
            raise InvalidInput(f"{name} hold {given[values != given][0]}, which is out of range")
        self._held.append(values)
        return values.ctypes.data

    def arena(self, source: Any) -> tuple[int, int]:
        """The address and the size of memory that the net may use as it likes."""
        array = self.view(source, "the arena")
        if array.dtype not in ("uint8", "int8") or not array.contiguous:
            raise InvalidInput("the arena must be a contiguous array of uint8")
        if not array._memory.writable:
            raise InvalidInput("the arena is read-only")
        return array.address, math.prod(array.shape)


def addresses(values: Sequence[int | None]) -> Any:
    return (ctypes.c_void_p * len(values))(*values)
