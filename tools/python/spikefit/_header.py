"""Makes ctypes declarations from spikefit.h, so that the C interface is written down only once.

It reads the little of C that the header uses, and refuses the rest.
"""

import ctypes
import re
from collections.abc import Iterator
from typing import Any

_SCALARS: dict[str, Any] = {
    "void": None,
    "bool": ctypes.c_bool,
    "char": ctypes.c_char,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    "int": ctypes.c_int,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint8_t": ctypes.c_uint8,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
}

_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_NUMBER = re.compile(r"^#define (\w+) (?:U?INT64_C\()?(-?\d+)\)?\s*$", re.MULTILINE)
_FOR_CPLUSPLUS = re.compile(r"^#ifdef __cplusplus$.*?^#endif$", re.DOTALL | re.MULTILINE)
_DIRECTIVE = re.compile(r"^#(?:.*\\\n)*.*$", re.MULTILINE)
_STATEMENT = re.compile(r"((?:[^;{]|\{[^}]*\})+);")

_ENUM = re.compile(r"typedef enum \w+ \{(.*)\} (\w+)")
_STRUCT = re.compile(r"typedef struct \w+ (?:\{(.*)\} )?(\w+)")
_FUNCTION = re.compile(r"SFIT_API (\w+) (\** ?)(\w+)\((.*)\)")
_CALLBACK = re.compile(r"(\w+) (\** ?)\(\*(\w+)\)\((.*)\)")
_VARIABLE = re.compile(r"(\**)(\w+)(?:\[(\w+)\])?")


class Header:
    """Its constants, its types, and each function's result and arguments, all by their C names."""

    def __init__(self, source: str) -> None:
        source = _COMMENT.sub("", source)
        self.constants = {name: int(value) for name, value in _NUMBER.findall(source)}
        self.types = dict(_SCALARS)
        self.functions: dict[str, tuple[Any, list[Any]]] = {}
        source = _DIRECTIVE.sub("", _FOR_CPLUSPLUS.sub("", source))
        for statement in _STATEMENT.findall(re.sub(r"\bconst\b\s*", "", source)):
            self._declare(" ".join(statement.split()))

    def _declare(self, statement: str) -> None:
        if match := _ENUM.fullmatch(statement):
            self._enumerate(match[1])
            self.types[match[2]] = ctypes.c_uint
        elif match := _STRUCT.fullmatch(statement):
            self.types[match[2]] = self._struct(match[2], match[1])
        elif match := _FUNCTION.fullmatch(statement):
            self.functions[match[3]] = self._type(match[1], match[2]), self._arguments(match[4])
        elif statement.startswith("typedef "):
            self.types.update(self._variables(statement.removeprefix("typedef ")))
        else:
            raise ImportError(f"cannot read `{statement}` in spikefit.h")

    def _enumerate(self, body: str) -> None:
        value = -1
        for item in body.strip(" ,").split(","):
            name, _, given = item.partition("=")
            value = int(given, 0) if given else value + 1
            self.constants[name.strip()] = value

    def _struct(self, name: str, body: str | None) -> type:
        # Without slots, a misspelt field would be accepted and ignored.
        members: dict[str, Any] = {"__slots__": ()}
        if body is not None:
            lines = body.split(";")[:-1]
            members["_fields_"] = [field for line in lines for field in self._variables(line)]
        return type(name, (ctypes.Structure,), members)

    def _arguments(self, text: str) -> list[Any]:
        parts = [] if text.strip() == "void" else text.split(",")
        return [kind for part in parts for _, kind in self._variables(part)]

    def _variables(self, text: str) -> Iterator[tuple[str, Any]]:
        """The names and types in one declaration, such as `double *rates, norms[4]`."""
        if match := _CALLBACK.fullmatch(text.strip()):
            result = self._type(match[1], match[2])
            yield match[3], ctypes.CFUNCTYPE(result, *self._arguments(match[4]))
            return
        base, declarators = text.split(maxsplit=1)
        for declarator in declarators.replace(" ", "").split(","):
            match = _VARIABLE.fullmatch(declarator)
            if match is None:
                raise ImportError(f"cannot read `{text}` in spikefit.h")
            stars, name, length = match.groups()
            kind = self._type(base, stars)
            yield name, kind * int(self.constants.get(length, length)) if length else kind

    def _type(self, base: str, stars: str) -> Any:
        kind = self.types[base]
        for _ in range(stars.count("*")):
            special = {None: ctypes.c_void_p, ctypes.c_char: ctypes.c_char_p}
            kind = special.get(kind) or ctypes.POINTER(kind)
        return kind
