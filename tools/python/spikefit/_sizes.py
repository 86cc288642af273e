"""Sizes as people write them. Every unit is a power of 1024."""

import ctypes

from ._errors import InvalidInput
from ._library import call, encode, library, plain


def parse_size(text: str) -> int:
    """The bytes in a size such as "3GiB", "3G" or "500 MiB"."""
    size = ctypes.c_uint64()
    call(library.sfit_size_parse, encode(text), size)
    return size.value


def format_size(size: int) -> str:
    """Rounds up, so that the text, given as a budget, is never less than `size`."""
    if not 0 <= size < 2**64:
        raise InvalidInput(f"{size} is not a number of bytes")
    return plain(library.sfit_size_format(size).text)
