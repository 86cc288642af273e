"""Reads a DLPack capsule. It is never consumed, so dropping it gives the memory back."""

import ctypes
from typing import Any, NamedTuple

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY, _IS_COPY = 1, 2
_LEGACY_STREAM = 1  # DLPack's name for CUDA's stream 0


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: those on ctypes.pythonapi are shared with every other package.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Memory(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None if it is contiguous
    dtype: str
    device: str
    writable: bool
    owner: object


def _export(source: Any, stream: int | None) -> Any:
    on_gpu = source.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)
    arguments = {"stream": stream or _LEGACY_STREAM} if on_gpu else {}
    try:
        return source.__dlpack__(max_version=(1, 0), **arguments)
    except TypeError:  # a library from before DLPack 1.0
        return source.__dlpack__(**arguments)


def _device(tensor: _Tensor) -> str:
    if tensor.device_type in (_CPU, _CUDA_HOST):
        return "cpu"
    if tensor.device_type in (_CUDA, _CUDA_MANAGED):
        return f"cuda:{tensor.device_id}"
    return f"DLPack device {tensor.device_type}"


def borrow(source: Any, stream: int | None) -> Memory:
    """The source's memory. On a GPU, its library makes it ready for use on `stream`."""
    capsule = _export(source, stream)
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    flags = 0
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(address)
        if versioned.major != 1:
            raise BufferError(f"it is of DLPack {versioned.major}, and only 1 is known")
        tensor, flags = versioned.tensor, versioned.flags
    elif name == b"dltensor":
        tensor = _Tensor.from_address(address)
    else:
        raise BufferError("its __dlpack__ did not give a DLPack capsule")
    lanes = f"x{tensor.lanes}" if tensor.lanes != 1 else ""
    return Memory(
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]),
        strides=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        dtype=f"{_KINDS.get(tensor.code, 'unknown')}{tensor.bits}{lanes}",
        device=_device(tensor),
        writable=not flags & (_READ_ONLY | _IS_COPY),
        owner=(capsule, source),
    )
