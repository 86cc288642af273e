"""Follows one thread through a kernel, as a card would, but without the data.

Indices, addresses and conditions are computed exactly, from the kernel's real arguments. Whatever
is loaded or computed in floating point is an ordinary number, and comparisons of such numbers all
come out one way. An instruction that is not known here is an error, never a guess.
"""

import re
import struct
from collections.abc import Callable

from arithmetic import OPERATIONS, WORD, signed, to_bits
from sass import FIRST_ARGUMENT, Instruction, Kernel

ORDINARY = to_bits(1.5)
MOST_INSTRUCTIONS = 20_000_000
INSTRUCTION_BYTES = 16

REGISTER = re.compile(r"(U?R)(\d+|Z)")
PREDICATE = re.compile(r"!?U?P[\dT]")
CONSTANT = re.compile(r"c\[0x0\]\[(?:(U?R\w+)\+?)?(-?0x\w+)?\]")
ADDRESS = re.compile(r".*\[(R\d+)\.64(?:\+(-?0x\w+))?\]")

OF_DATA = {
    *("LDG", "LDS", "FADD", "FMUL", "FFMA", "FSEL", "FMNMX", "HADD2", "HFMA2", "F2F"),
    *("F2FP", "I2FP", "DADD", "DMUL", "DFMA", "FSETP", "DSETP", "FSET"),
}
WITHOUT_RESULT = {"STG", "STS", "REDG", "BAR", "BSSY", "BSYNC", "NOP", "WARPSYNC", "YIELD", "BREAK"}
SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}

Source = Callable[[], int]
Action = Callable[[], int | None]  # returns where it jumps to


class TraceError(Exception):
    pass


def bytes_moved(instruction: Instruction) -> int:
    return next((SIZES[name] for name in instruction.modifiers if name in SIZES), 4)


def next_register(name: str, count: int = 1) -> str:
    match = REGISTER.fullmatch(name)
    assert match, name
    return name if match[2] == "Z" else f"{match[1]}{int(match[2]) + count}"


class Thread:
    """The first thread of the first block."""

    def __init__(self, kernel: Kernel, arguments: bytes, comparisons_hold: bool) -> None:
        self.kernel = kernel
        self.constants = bytes(FIRST_ARGUMENT) + arguments
        self.comparisons_hold = comparisons_hold
        self.values: dict[str, int] = {"PT": 1, "UPT": 1}
        self.bytes_loaded: dict[int, int] = {}  # by address

    def run(self) -> int:
        """Returns the instructions issued, those that a predicate turns off included."""
        code = self.kernel.code
        decoded: dict[int, tuple[Source, Action]] = {}
        at = 0
        for count in range(1, MOST_INSTRUCTIONS):
            if at not in decoded:
                decoded[at] = self.source(code[at].guard or "PT"), self.action(code[at])
            guard, action = decoded[at]
            target = action() if guard() else None
            at = at + 1 if target is None else target
            if at == len(code):
                return count
        raise TraceError("the thread does not end")

    def source(self, text: str, size: int = 4) -> Source:
        values = self.values
        if re.fullmatch(r"-?0x\w+", text):
            literal = int(text, 16) % 2 ** (8 * size)
            return lambda: literal
        if text[0] in "-~!":
            inner = self.source(text[1:], size)
            flipped = 1 if text[0] == "!" else 2 ** (8 * size) - 1
            return lambda: (inner() ^ flipped) + (text[0] == "-")
        if match := CONSTANT.fullmatch(text):
            index, offset = self.source(match[1] or "RZ"), int(match[2] or "0", 16)
            return lambda: self.constant(signed(index()) + offset, size)
        if REGISTER.fullmatch(text) and size == 8:
            high = next_register(text)
            return lambda: values.get(high, 0) << 32 | values.get(text, 0)
        if REGISTER.fullmatch(text) or PREDICATE.fullmatch(text) or text.startswith("SR"):
            return lambda: values.get(text, 0)
        return lambda: ORDINARY  # a floating-point literal or magnitude

    def constant(self, offset: int, size: int) -> int:
        return int.from_bytes(self.constants[offset : offset + size], "little")

    def write(self, name: str, value: int, words: int = 1) -> None:
        if name[-1] in "ZT":
            return
        self.values[name] = value & WORD
        for word in range(1, words):
            self.values[next_register(name, word)] = value >> 32 * word & WORD

    def action(self, instruction: Instruction) -> Action:
        name, operands = instruction.name, instruction.operands
        if name in ("BRA", "CALL", "RET", "EXIT"):
            return self.jump(instruction)
        if name in WITHOUT_RESULT:
            return lambda: None
        if name in ("P2R", "R2P"):
            return self.move_predicates(instruction)
        if name == "SHFL":  # no path depends on a value that differs between lanes
            shuffled = self.source(operands[2])
            return lambda: self.write(operands[1], shuffled())
        if name == "HFMA2" and operands[1:3] == ("-RZ", "RZ"):  # a way to load a constant
            halves = struct.pack("ee", float(operands[4]), float(operands[3]))
            return lambda: self.write(operands[0], int.from_bytes(halves, "little"))
        if name in OF_DATA or "F64" in instruction.modifiers:
            return self.compute_on_data(instruction)
        if name.removeprefix("U") in OPERATIONS:
            return self.compute(instruction)
        raise TraceError(f"tools/instructions does not know the instruction {instruction}")

    def jump(self, instruction: Instruction) -> Action:
        if instruction.name == "EXIT":
            return lambda: len(self.kernel.code)
        if instruction.name == "RET":
            address = self.source(instruction.operands[0].split()[0])
            return lambda: address() // INSTRUCTION_BYTES
        *conditions, label = instruction.operands
        target = self.kernel.labels[label[2:-1]]
        if "DIV" in instruction.modifiers:  # taken only by a warp that has split
            return lambda: None
        condition = self.source(conditions[0] if conditions else "PT")
        return lambda: target if condition() else None

    def move_predicates(self, instruction: Instruction) -> Action:
        register, _, byte = instruction.operands[-2].partition(".B")
        other = self.source(register)
        mask = int(instruction.operands[-1], 16)
        shift = 8 * int(byte or "".join(instruction.modifiers).removeprefix("B") or "0")
        chosen = [bit for bit in range(7) if mask >> bit & 1]

        def save() -> None:
            saved = sum(self.values.get(f"P{bit}", 0) << bit for bit in chosen)
            self.write(instruction.operands[0], other() & ~(mask << shift) | saved << shift)

        def restore() -> None:
            for bit in chosen:
                self.write(f"P{bit}", other() >> (shift + bit) & 1)

        return save if instruction.name == "P2R" else restore

    def compute_on_data(self, instruction: Instruction) -> Action:
        name, operands = instruction.name, instruction.operands
        if name in ("FSETP", "DSETP"):
            joined = self.source(operands[-1])
            if "OR" in instruction.modifiers:
                return lambda: self.write(operands[0], self.comparisons_hold | joined())
            return lambda: self.write(operands[0], self.comparisons_hold & joined())
        result = operands[0]
        size = bytes_moved(instruction)
        words = 2 if name[0] == "D" or instruction.modifiers[:1] == ("F64",) else max(size // 4, 1)
        ordinary = sum(ORDINARY << 32 * word for word in range(words))
        if name != "LDG":
            return lambda: self.write(result, ordinary, words)
        match = ADDRESS.fullmatch(operands[1])
        if not match:
            raise TraceError(f"tools/instructions does not know the address in {instruction}")
        base, offset = self.source(match[1], 8), int(match[2] or "0", 16)

        def load() -> None:
            self.bytes_loaded[base() + offset] = size
            self.write(result, ordinary, words)

        return load

    def compute(self, instruction: Instruction) -> Action:
        name, modifiers = instruction.name.removeprefix("U"), instruction.modifiers
        results, texts = split_operands(name, instruction.operands)
        sizes = [bytes_moved(instruction) if name == "LDC" else 4] * len(texts)
        if name == "IMAD" and ("WIDE" in modifiers or "HI" in modifiers):
            sizes[2] = 8
        elif name == "I2F" and "U64" in modifiers:
            sizes[0] = 8
        is_wide = (
            bool({"WIDE", "64"} & set(modifiers))
            or (name == "CS2R" and "32" not in modifiers)
            or (name == "F2I" and "U64" in modifiers)
        )
        sources = [self.source(text, size) for text, size in zip(texts, sizes, strict=True)]
        operation = OPERATIONS[name]

        def act() -> None:
            values = operation(modifiers, [source() for source in sources])
            self.write(results[0], values[0], 2 if is_wide else 1)
            for result, value in zip(results[1:], values[1:], strict=False):
                self.write(result, value)

        return act


def split_operands(name: str, operands: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The results, main one first, and the sources."""
    if name == "LOP3" and PREDICATE.fullmatch(operands[0]):
        return [operands[1], operands[0]], list(operands[2:])
    count = 2 if name in ("ISETP", "PLOP3") else 1
    while name in ("IADD3", "IMAD", "LEA") and PREDICATE.fullmatch(operands[count]):
        count += 1
    return list(operands[:count]), list(operands[count:])
