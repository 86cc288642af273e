"""The ctypes declarations against what a compiler makes of spikefit.h."""

import ctypes
import os
import re
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

from spikefit import _errors, _files
from spikefit._header import Header
from spikefit._library import library

# Spells out a type as `spelled` does. A struct is known by its name and its size.
PROGRAM = """
#include "spikefit.h"
#include <iostream>
#include <string>
#include <type_traits>
using std::string, std::to_string;
template <class T> struct Spell {
    static string it() {
        if constexpr (std::is_const_v<T>) return Spell<std::remove_const_t<T>>::it();
        else if constexpr (std::is_void_v<T>) return "void";
        else if constexpr (std::is_same_v<T, bool>) return "bool";
        else if constexpr (std::is_same_v<T, char>) return "char";
        else if constexpr (std::is_enum_v<T>) return Spell<std::underlying_type_t<T>>::it();
        else if constexpr (std::is_pointer_v<T>) return Spell<std::remove_pointer_t<T>>::it() + "*";
        else if constexpr (std::is_array_v<T>)
            return Spell<std::remove_extent_t<T>>::it() + "[" + to_string(std::extent_v<T>) + "]";
        else return (std::is_floating_point_v<T> ? "f" : std::is_signed_v<T> ? "i" : "u") +
                    to_string(sizeof(T));
    }
};
template <class R, class... A> struct Spell<R(A...)> {
    static string it() {
        return Spell<R>::it() + "(" + (string() + ... + (Spell<A>::it() + ",")) + ")";
    }
};
NAMES
int main() { LINES }
"""
CODES = {"?": "bool", "c": "char", "P": "void*", "z": "char*"}


def spelled(kind):
    if kind is None:
        return "void"
    if issubclass(kind, ctypes.Structure):
        return kind.__name__
    if issubclass(kind, ctypes.Array):
        return f"{spelled(kind._type_)}[{kind._length_}]"
    if issubclass(kind, ctypes._Pointer):
        return spelled(kind._type_) + "*"
    if issubclass(kind, ctypes._CFuncPtr):
        return signature(kind._restype_, kind._argtypes_) + "*"
    code = kind._type_
    family = "f" if code in "fd" else "i" if code.islower() else "u"
    return CODES.get(code, f"{family}{ctypes.sizeof(kind)}")


def signature(result, arguments):
    return spelled(result) + "(" + "".join(spelled(kind) + "," for kind in arguments) + ")"


def structs(header):
    kinds = header.types.items()
    return {name: kind for name, kind in kinds if kind and issubclass(kind, ctypes.Structure)}


def claims(header):
    """C++ expressions, and the values that the declarations say they have."""
    said = {f"int64_t({name})": value for name, value in header.constants.items()}
    for name, prototype in header.functions.items():
        said[f"Spell<decltype({name})>::it()"] = signature(*prototype)
    for name, struct in structs(header).items():
        for field, kind in getattr(struct, "_fields_", []):
            said[f"sizeof({name})"] = ctypes.sizeof(struct)
            said[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            said[f"Spell<decltype({name}::{field})>::it()"] = spelled(kind)
    return {expression: str(value) for expression, value in said.items()}


def by_the_compiler(header, expressions):
    names = "\n".join(
        f'template <> struct Spell<{name}> {{ static string it() {{ return "{name}"; }} }};'
        for name in structs(header)
    )
    lines = "\n".join(f"std::cout << {expression} << '\\n';" for expression in expressions)
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "ask.cpp"), Path(folder, "ask")
        source.write_text(PROGRAM.replace("NAMES", names).replace("LINES", lines))
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        flags = ["-std=c++17", "-static-libstdc++", f"-I{_files.header().parent}"]
        subprocess.run([*compiler, *flags, source, "-o", program], check=True)
        answers = subprocess.check_output(program, text=True).splitlines()
    return dict(zip(expressions, answers, strict=True))


class Declarations(unittest.TestCase):
    maxDiff = None

    def test_constants_structs_and_prototypes_are_the_compilers(self):
        said = claims(library.header)
        self.assertGreater(len(said), 500)
        self.assertEqual(said, by_the_compiler(library.header, list(said)))

    def test_every_function_of_the_library_is_declared(self):
        listed = subprocess.check_output(
            ["nm", "-D", "--defined-only", _files.library()], text=True
        )
        exported = set(re.findall(r" T (sfit_\w+)", listed))
        self.assertEqual(exported, set(library.header.functions))

    def test_every_status_has_an_exception(self):
        body = re.search(r"enum sfit_status \{(.*?)\}", _files.header().read_text(), re.DOTALL)[1]
        statuses = set(re.findall(r"^ +(SFIT_\w+)", body, re.MULTILINE))
        self.assertEqual(statuses - {"SFIT_OK"}, set(_errors.BY_STATUS))

    def test_what_cannot_be_read_is_refused(self):
        for source in ["union u { int a; };", "typedef struct s { int a : 3; } s;"]:
            with self.subTest(source), self.assertRaisesRegex(ImportError, "cannot read"):
                Header(source)
