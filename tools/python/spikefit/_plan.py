"""Plans: how one step runs inside a budget, and the report that says so."""

import ctypes
import json
import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from numbers import Real
from typing import Any, Literal

from ._callbacks import Callbacks
from ._devices import describe_device, device_number, nearest_card
from ._errors import DoesNotFit, InvalidInput, Remedy
from ._library import (
    Handle,
    call,
    choose,
    constant,
    describe,
    each,
    encode,
    field_types,
    library,
    new,
    plain,
    strings,
)
from ._model import Model, Shape
from ._sizes import format_size, parse_size
from ._world import World

Size = int | float | str
_LEAST_BUDGET = 1024  # a smaller number was meant to have a unit


def _bytes(size: Size, what: str) -> int:
    if isinstance(size, str):
        return parse_size(size)
    if isinstance(size, bool) or not isinstance(size, Real) or not math.isfinite(size) or size < 0:
        raise InvalidInput(f'{what} is {size!r}; give a size such as "2GiB", or a number of bytes')
    return int(size)


def _given_budget(budget: Size) -> int:
    if budget == "min":
        return constant("SFIT_BUDGET_MIN")
    size = _bytes(budget, "budget")
    if size < _LEAST_BUDGET:
        raise InvalidInput(f'a budget of {budget!r} is in bytes; give a size such as "2GiB"')
    return size


def _default_budget(**fields: Any) -> int:
    budget = ctypes.c_uint64()
    call(library.sfit_default_budget, new("sfit_budget_options", **fields), budget)
    return budget.value


def _count(value: int | str | None, what: str) -> int | str | None:
    """To the library 0 means the default, which here is None."""
    if value == 0:
        raise InvalidInput(f"{what} is 0; it must be at least 1")
    if isinstance(value, str) and not (value == "max" and what in ("batch", "timesteps")):
        raise InvalidInput(f"{what} is {value!r}; it must be a number")
    return None if value == "max" else value


def _process_bytes(of_step: Callable[[int, int], int], model_timesteps: int, options: Any) -> int:
    tried = options.contents
    return _bytes(of_step(tried.batch, tried.timesteps or model_timesteps), "process_bytes")


class Plan:
    """The fastest way to run a step of `model` inside `budget`. Making it needs no device.

    It has the fields of `memplan --json` as attributes, and prints as `memplan`'s report. A step
    that does not fit is no failure yet: see `fits` and `check`. docs/python.md has the options.
    """

    def __init__(
        self,
        model: Model,
        *,
        budget: Size | None = None,
        batch: int | Literal["max"] | None = None,
        timesteps: int | Literal["max"] | None = None,
        threads: int | None = None,
        device: str | None = None,
        card: str | None = None,
        speeds: str | None = None,
        precision: str = "fp32",
        tf32: bool = False,
        world: World | None = None,
        ranks: int | None = None,
        zero: int | Literal["auto"] = "auto",
        offload: str = "auto",
        step: str = "whole",
        inference: bool = False,
        streaming: bool = False,
        outputs: bool = False,
        output_layer: str | None = None,
        input_gradient: bool = False,
        firing_rates: bool = False,
        masks: bool = False,
        activity: bool = False,
        device_arrays: bool = False,
        shared_context: bool = False,
        process_bytes: Size | Callable[[int, int], int] = 0,
        spare_bytes: Size = 0,
        free_bytes: Size | None = None,
        sharers: int | None = None,
        name: str | None = None,
        fixed: Sequence[str] = (),
    ) -> None:
        self._given = {key: value for key, value in locals().items() if key != "self"}
        if not isinstance(model, Model):
            raise InvalidInput(
                f"a Plan is made from a spikefit.Model, not a {type(model).__name__}; "
                "a PyTorch module goes to spikefit.plan"
            )
        self.source: Model = self._given.pop("model")
        self.world = world
        self.step = step
        self.device = device or ("cuda" if card or speeds else "cpu")
        self.device_arrays = self.device == "cuda" and (device_arrays or step == "gradients")
        self.streaming = streaming
        self.masks = masks or json.loads(model.json).get("loss", {}).get("ignore_index") is not None
        self._lock = threading.Lock()  # the report's text is made when it is first asked for

        options = new(
            "sfit_plan_options",
            batch=_count(batch, "batch"),
            timesteps=_count(timesteps, "timesteps"),
            threads=_count(threads, "threads"),
            ranks=_count(ranks, "ranks"),
            device=device_number(self.device),
            precision=choose("SFIT_PRECISION_", "precision", precision),
            allow_tf32=tf32,
            card=card or speeds,
            zero=choose("SFIT_ZERO_", "zero", zero),
            offload=choose("SFIT_OFFLOAD_", "offload", offload),
            step=choose("SFIT_STEP_", "step", step),
            inference=inference or activity,
            streaming=streaming,
            outputs=outputs or output_layer is not None,
            output_layer=output_layer,
            input_gradient=input_gradient,
            firing_rates=firing_rates,
            masks=masks,
            activity=activity,
            device_arrays=device_arrays,
            shared_context=shared_context,
            process_bytes=0 if callable(process_bytes) else _bytes(process_bytes, "process_bytes"),
        )
        self._fill_in(options)
        self._make(options)

    def _fill_in(self, options: Any) -> None:
        """The defaults that depend on the machine. All ranks must come to the same plan."""
        given, world = self._given, self.world
        free = None if given["free_bytes"] is None else _bytes(given["free_bytes"], "free_bytes")
        if world is not None and world.size > 1:
            options.ranks = options.ranks or world.size
            share = world._share(self.device)
            options.threads = options.threads or share.threads
            free = share.free_bytes if free is None else free
        if self.device == "cuda" and not options.card:
            gpu = world.describe_device("cuda") if world else describe_device("cuda")
            options.card = encode(nearest_card(gpu.name, gpu.total_bytes))
        if given["budget"] is not None:
            options.budget = min(_given_budget(given["budget"]), 2**63)
            return
        options.budget = _default_budget(
            device=options.device,
            card=given["card"],
            free_bytes=None if free is None or given["card"] else max(free, 1),
            sharers=given["sharers"],
            spare_bytes=_bytes(given["spare_bytes"], "spare_bytes"),
        )

    def _make(self, options: Any) -> None:
        given, model = self._given, self.source._handle
        wording = new(
            "sfit_report_options",
            name=given["name"] or self.source.name,
            for_card=given["card"] is not None,
            max_batch=given["batch"] == "max",
            max_timesteps=given["timesteps"] == "max",
            fixed=strings(given["fixed"]),
        )
        self._callbacks = Callbacks()
        if callable(given["process_bytes"]):
            of_options = partial(_process_bytes, given["process_bytes"], self.source.timesteps)
            kind = field_types("sfit_report_options")["process_bytes"]
            wording.process_bytes = self._callbacks.wrap(kind, of_options, failed=0)
        arguments = model, options, wording
        with self._callbacks.raising():
            self._report = Handle("report", library.sfit_report_create, *arguments, needs=arguments)
        self._address = describe(
            library.sfit_report_describe, "sfit_report_info", self._report
        ).plan
        info = describe(library.sfit_plan_describe, "sfit_plan_info", self._address)
        self.fits: bool = info.fits
        self.batch: int = info.batch
        self.rank_batch: int = info.rank_batch
        self.timesteps: int = info.timesteps
        self.threads: int = info.threads
        self.ranks: int = info.ranks
        self.zero: int = info.zero_stage
        self.peak_bytes: int = info.peak_bytes
        self.arena_bytes: int = info.arena_bytes
        self.min_peak_bytes: int = info.min_peak_bytes
        self.forward_passes: float = info.forward_passes
        self.seconds: float = info.seconds
        self.output_shape: Shape = plain(info.output)
        self._budget: int = options.budget
        self._has_outputs: bool = options.outputs or options.streaming
        if given["budget"] is None:
            why = "the card's memory" if given["card"] else "most of the memory that is free"
            setting = f"budget={format_size(options.budget)}"
            call(library.sfit_report_assume, self._report, encode(setting), encode(why))

    def replace(self, **changes: Any) -> "Plan":
        """Plans again, with some options changed."""
        return Plan(self.source, **self._given | changes)

    def check(self) -> None:
        """Raises DoesNotFit unless the plan fits."""
        if self.fits:
            return
        found = each(library.sfit_report_remedy, "sfit_remedy", self._report)
        remedies = tuple(
            Remedy(
                change=plain(remedy.change),
                value=plain(remedy.value),
                setting=plain(remedy.setting),
                note=plain(remedy.note),
                peak_bytes=remedy.plan.contents.peak_bytes,
            )
            for remedy in found
            if remedy.plan.contents.fits
        )
        lines = [
            f"a step of batch {self.batch} and {self.timesteps} timesteps needs at least "
            f"{format_size(self.min_peak_bytes)}, and the budget is "
            f"{format_size(self.budget_bytes or self._budget)}."
            + (" It fits with any one of:" if remedies else "")
        ]
        lines += [f"  {r.setting}" + (f" ({r.note})" if r.note else "") for r in remedies]
        raise DoesNotFit("\n".join(lines), self.min_peak_bytes, remedies, self)

    def _written(self, function: Any, *arguments: Any) -> str:
        text = ctypes.c_char_p()
        with self._lock, self._callbacks.raising():
            call(function, self._report, *arguments, text)
            return plain(text.value)

    def to_dict(self, schedule: bool = False) -> dict[str, Any]:
        """What `memplan --json` prints. `schedule` adds every op and buffer."""
        return json.loads(self._written(library.sfit_report_json, schedule))

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return self.to_dict()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f"a plan has no attribute {name!r}", name=name, obj=self)
        return self._fields[name]

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._fields})

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Plan, self.source, **self._given), ()

    def __str__(self) -> str:
        return self._written(library.sfit_report_text).rstrip("\n")

    __repr__ = __str__  # so that a prompt or a notebook shows the report too
