"""libspikefit, loaded at its first use, and its conventions: structs, statuses and handles.

ctypes releases the GIL for the length of every call.
"""

import ctypes
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import count
from typing import Any, TypeVar

from . import _errors, _files, _openmp
from ._header import Header

T = TypeVar("T")
PathLike = str | os.PathLike[str]


class _Library:
    """Has each of the C functions as an attribute."""

    @cached_property
    def header(self) -> Header:
        return Header(_files.header().read_text(encoding="utf-8"))

    @cached_property
    def _object(self) -> ctypes.CDLL:
        try:
            _openmp.share_with_pytorch()
            return ctypes.CDLL(str(_files.library()))
        except OSError as error:
            raise ImportError(f"spikefit's library cannot be loaded: {error}") from None

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("sfit_"):
            raise AttributeError(name)
        function = getattr(self._object, name)
        function.restype, function.argtypes = self.header.functions[name]
        setattr(self, name, function)
        return function


library = _Library()


def constant(name: str) -> int:
    return library.header.constants[name]


def choices(prefix: str) -> dict[str, int]:
    """The members of an enum by their short names: SFIT_DEVICE_ has "cpu" and "cuda"."""
    items = library.header.constants.items()
    return {name[len(prefix) :].lower(): at for name, at in items if name.startswith(prefix)}


def choose(prefix: str, what: str, word: object) -> int:
    known = choices(prefix)
    if str(word) not in known:
        raise _errors.InvalidInput(f"{what} is {word!r}; it must be one of {', '.join(known)}")
    return known[str(word)]


def encode(text: PathLike) -> bytes:
    data = os.fsencode(text)
    if b"\0" in data:
        raise _errors.InvalidInput(f"{text!r} has a NUL character in it")
    return data


def suggestion(typed: str, known: Iterable[str]) -> str:
    """The end of a message that names the nearest, if any is near enough to have been meant."""
    too_far = ctypes.c_size_t(-1).value
    distances = {name: library.sfit_name_distance(encode(typed), encode(name)) for name in known}
    near = [name for name, distance in distances.items() if distance != too_far]
    return f"; did you mean {min(near, key=distances.__getitem__)!r}?" if near else ""


def strings(texts: Iterable[str]) -> Any:
    """A list that ends with NULL. A lone string is a list of one."""
    items = [*map(encode, [texts] if isinstance(texts, str) else texts), None]
    return (ctypes.c_char_p * len(items))(*items)


def pointer(kind: str, address: int | None) -> Any:
    return ctypes.cast(address or 0, ctypes.POINTER(library.header.types[kind]))


def _assign(target: Any, name: str, kind: Any, value: Any) -> None:
    if isinstance(value, str):
        value = encode(value)
    if issubclass(kind, ctypes._Pointer) and isinstance(value, int | ctypes.Array):
        value = ctypes.cast(value, kind)
    try:
        setattr(target, name, value)
    except TypeError:
        raise _errors.InvalidInput(f"{name} cannot be {value!r}") from None
    stored = getattr(target, name)
    if type(stored) is int and stored != value:  # ctypes cuts off what does not fit
        raise _errors.InvalidInput(f"{name} is {value}, which is out of range")


@cache
def field_types(name: str) -> dict[str, Any]:
    return dict(library.header.types[name]._fields_)


def new(name: str, /, **fields: Any) -> Any:
    """A struct, as SFIT_INIT makes it, with those of the fields that are not None."""
    made, kinds = library.header.types[name](), field_types(name)
    if "struct_size" in kinds:
        made.struct_size = ctypes.sizeof(made)
    for field, value in fields.items():
        if value is not None:
            _assign(made, field, kinds[field], value)
    return made


def plain(value: Any) -> Any:
    """A field's value as Python has it."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, library.header.types["sfit_shape"]):
        return tuple(value.dims[: value.rank])
    return value


def record(kind: Callable[..., T], source: Any, **renamed: str) -> T:
    """A dataclass, from the struct's fields of the same names or of those in `renamed`."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(*(plain(getattr(source, renamed.get(name, name))) for name in names))


def describe(function: Any, name: str, *subject: Any) -> Any:
    info = new(name)
    function(*subject, info)
    return info


def each(function: Any, name: str, *subject: Any) -> Iterator[Any]:
    """The structs from a function that returns false past the last index."""
    for index in count():
        info = new(name)
        if not function(*subject, index, info):
            return
        yield info


def check(status: int, error: Any) -> None:
    if status != 0:
        kinds = {constant(name): kind for name, kind in _errors.BY_STATUS.items()}
        raise kinds.get(status, _errors.Error)(plain(error.message))


def call(function: Any, *arguments: Any) -> None:
    """Calls a function that returns a status, and raises its failure."""
    error = library.header.types["sfit_error"]()
    check(function(*arguments, error), error)


def _destroy(function: Any, address: Any, process: int, _needed: tuple[object, ...]) -> None:
    # A forked child, such as a data loader's worker, has neither the threads nor the GPU.
    if os.getpid() == process:
        function(address)


class Handle:
    """Owns a C handle, and keeps all that it `needs` alive until it has been destroyed."""

    def __init__(self, name: str, create: Any, *arguments: Any, needs: Iterable[object] = ()):
        self._name = name
        self._address = ctypes.POINTER(library.header.types[f"sfit_{name}"])()
        destroy = getattr(library, f"sfit_{name}_destroy")
        # Set up first, so that an interrupt that arrives during `create` leaks nothing.
        self.close = weakref.finalize(
            self, _destroy, destroy, self._address, os.getpid(), tuple(needs)
        )
        # At exit another thread may still be using it.
        self.close.atexit = False  # type: ignore[misc]
        call(create, *arguments, self._address)

    @property
    def _as_parameter_(self) -> Any:
        return self._address

    def check_open(self) -> None:
        if not self.close.alive:
            raise _errors.InvalidInput(f"the {self._name} has been closed")
