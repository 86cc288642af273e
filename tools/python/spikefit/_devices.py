"""This machine's devices, and the cards that the planner has figures for."""

from dataclasses import dataclass

from ._library import choose, describe, each, encode, library, plain, record


@dataclass(frozen=True)
class Device:
    name: str
    built: bool  # this build has the back end
    present: bool
    usable: bool
    count: int  # usable cores, or visible GPUs
    threads: int  # a CPU's default
    total_bytes: int
    available_bytes: int
    details: str
    problem: str  # if it is not usable: what is missing, and the remedy


@dataclass(frozen=True)
class Card:
    name: str
    bytes: int
    has_bf16: bool


def device_number(device: str) -> int:
    return choose("SFIT_DEVICE_", "device", device)


def describe_device(device: str = "cpu") -> Device:
    """What "cpu" or "cuda" is on this machine, and whether it can be used."""
    info = describe(library.sfit_device_describe, "sfit_device_info", device_number(device))
    return record(Device, info)


def cards() -> tuple[Card, ...]:
    """The GPUs that a plan can be made for by name."""
    return tuple(record(Card, info) for info in each(library.sfit_card, "sfit_card_info"))


def nearest_card(gpu_name: str, total_bytes: int) -> str:
    """The card whose speeds stand for a GPU of this name and size."""
    return plain(library.sfit_card_nearest(encode(gpu_name), total_bytes))
