"""What sm_90's integer and predicate instructions compute: all that a kernel's path depends on.

Each function takes the modifiers and the sources, and returns the result and any carries. A negated
source arrives as its complement plus one, in 33 bits, which is how a subtraction gets its carry.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence

WORD = 0xFFFFFFFF

Modifiers = tuple[str, ...]
Values = Sequence[int]
Operation = Callable[[Modifiers, Values], Values]

ORDERS = {
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "EQ": operator.eq,
    "NE": operator.ne,
}
JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


def signed(value: int, bits: int = 32) -> int:
    value &= (1 << bits) - 1
    return value - (value >> (bits - 1) << bits)


def number(modifiers: Modifiers, value: int) -> int:
    return value & WORD if "U32" in modifiers else signed(value)


def to_float(bits: int) -> float:
    return float(struct.unpack("f", struct.pack("I", bits & WORD))[0])


def to_bits(value: float) -> int:
    return int(struct.unpack("I", struct.pack("f", value))[0])


def add(_: Modifiers, sources: Values) -> Values:
    total = sum(sources)
    return total, total >> 32 >= 1, total >> 32 >= 2


def multiply_add(modifiers: Modifiers, sources: Values) -> Values:
    product = number(modifiers, sources[0]) * number(modifiers, sources[1])
    if "WIDE" not in modifiers and "HI" not in modifiers:
        return (product + sum(sources[2:]),)
    total = product % 2**64 + sum(sources[2:])
    return total >> 32 if "HI" in modifiers else total, total >> 64


def shift_and_add(modifiers: Modifiers, sources: Values) -> Values:
    low, addend, *rest = sources
    if "HI" not in modifiers:
        shifted = low << rest.pop(0)
    else:
        high = signed(low) >> 32 if "SX32" in modifiers else rest.pop(0)
        shifted = (high << 32 | low & WORD) << rest.pop(0) >> 32
    total = (shifted & WORD) + addend + sum(rest)
    return total, total >> 32


def funnel_shift(modifiers: Modifiers, sources: Values) -> Values:
    low, distance, high = sources
    width = 64 if "U64" in modifiers or "S64" in modifiers else 32
    distance = distance % width if "W" in modifiers else min(distance, width)
    both = (signed(high) if "S32" in modifiers or "S64" in modifiers else high) << 32 | low
    both = both << distance if "L" in modifiers else both >> distance
    return (both >> 32 if "HI" in modifiers else both,)


def logic(_: Modifiers, sources: Values) -> Values:
    a, b, c, table = sources[:4]
    result = 0
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result, result & WORD != 0


def predicate_logic(_: Modifiers, sources: Values) -> Values:
    a, b, c, *tables = sources
    return [table >> (4 * a + 2 * b + c) & 1 for table in tables]


def compare(modifiers: Modifiers, sources: Values) -> Values:
    a, b = number(modifiers, sources[0]), number(modifiers, sources[1])
    holds = sources[3] if "EX" in modifiers and a == b else ORDERS[modifiers[0]](a, b)
    join = next(JOINS[name] for name in modifiers if name in JOINS)
    return join(holds, sources[2]), join(not holds, sources[2])


def least_or_most(modifiers: Modifiers, sources: Values) -> Values:
    *terms, other, wants_least = sources
    pair = number(modifiers, sum(terms)), number(modifiers, other)
    return (min(pair) if wants_least else max(pair),)


def permute(_: Modifiers, sources: Values) -> Values:
    low, choices, high = sources
    result = 0
    for place in range(4):
        choice = choices >> 4 * place
        byte = (high << 32 | low) >> 8 * (choice & 7) & 0xFF
        result |= ((byte >> 7) * 0xFF if choice & 8 else byte) << 8 * place
    return (result,)


def integer_to_float(modifiers: Modifiers, sources: Values) -> Values:
    """Rounds up, as in the divisions, which are all that needs it."""
    exact = sources[0] if "U64" in modifiers else number(modifiers, sources[0])
    bits = to_bits(exact)
    return (bits + (0 < to_float(bits) < exact),)


def float_to_integer(modifiers: Modifiers, sources: Values) -> Values:
    value = to_float(sources[0])
    most = 2**64 - 1 if "U64" in modifiers else WORD
    return (min(int(value), most) if math.isfinite(value) else 0,)


def special_function(modifiers: Modifiers, sources: Values) -> Values:
    """Only a reciprocal can be part of a division; any other result is just some number."""
    value = to_float(sources[0])
    return (to_bits(1 / value if modifiers == ("RCP",) and abs(value) > 1e-30 else 1.5),)


OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(("MOV", "LDC", "R2UR", "S2R", "S2UR", "CS2R"), lambda _, sources: sources),
    "IADD3": add,
    "VIADD": add,
    "IMAD": multiply_add,
    "LEA": shift_and_add,
    "SHF": funnel_shift,
    "LOP3": logic,
    "PLOP3": predicate_logic,
    "ISETP": compare,
    "VIMNMX": least_or_most,
    "VIADDMNMX": least_or_most,
    "PRMT": permute,
    "SEL": lambda _, sources: (sources[0] if sources[2] else sources[1],),
    "IABS": lambda _, sources: (abs(signed(sources[0])),),
    "POPC": lambda _, sources: (sources[0].bit_count(),),
    "I2F": integer_to_float,
    "F2I": float_to_integer,
    "MUFU": special_function,
    "FCHK": lambda _, __: (False,),  # no division needs the path for extreme numbers
}
