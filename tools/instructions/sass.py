"""Reads nvdisasm's listing of sm_90 code."""

import re
from dataclasses import dataclass, field

FIRST_ARGUMENT = 0x210  # in a kernel's bank of constants

SECTION = re.compile(r"\.(text|nv\.constant0)\.(\S+):")
LABEL = re.compile(r"(\S+):")
INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]{4,}\*/\s+(?:@(!?U?P\w) )?([\w.]+) ?(.*?) ?;")
ZEROS = re.compile(r"\s+\.zero\s+(\d+)")


@dataclass(frozen=True)
class Instruction:
    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]

    def __str__(self) -> str:
        return f"{'.'.join((self.name, *self.modifiers))} {', '.join(self.operands)}"


@dataclass
class Kernel:
    code: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    argument_bytes: int = 0


def read_instruction(match: re.Match[str]) -> Instruction:
    name, *modifiers = match[2].split(".")
    operands = [part.strip() for part in match[3].replace(".reuse", "").split(",")]
    return Instruction(match[1], name, tuple(modifiers), tuple(filter(None, operands)))


def read_kernels(listing: str) -> dict[str, Kernel]:
    kernels: dict[str, Kernel] = {}
    kernel, section = Kernel(), ""
    for line in listing.splitlines():
        if line.startswith("\t.section\t"):
            section = ""
        elif match := SECTION.fullmatch(line):
            section, kernel = match[1], kernels.setdefault(match[2], Kernel())
        elif section == "nv.constant0" and (match := ZEROS.match(line)):
            kernel.argument_bytes = int(match[1]) - FIRST_ARGUMENT
        elif section == "text" and (match := LABEL.fullmatch(line)):
            kernel.labels[match[1]] = len(kernel.code)
        elif section == "text" and (match := INSTRUCTION.match(line)):
            kernel.code.append(read_instruction(match))
    return kernels
