"""The plan for a call, under a module's one budget."""

import math
import os
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from .._devices import device_number, nearest_card
from .._errors import DoesNotFit, InvalidInput
from .._library import library
from .._plan import Plan, Size, _given_budget
from .._sizes import format_size
from .traces import Trace

PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
NOT_OURS = ("ranks", "zero", "offload")  # remedies that a compiled module cannot take
MOST_KEPT = 16


def precision_name(precision: str | torch.dtype | None) -> str | None:
    name = PRECISIONS.get(precision, precision)
    if name is not None and name not in PRECISIONS.values():
        raise InvalidInput(f'precision is {precision!r}; it must be "fp32", "bf16" or "fp16"')
    return name


def _autocast_precision(device: str) -> str:
    if hasattr(torch, "get_autocast_dtype"):
        is_on, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    elif device == "cuda":  # before PyTorch 2.4
        is_on, dtype = torch.is_autocast_enabled(), torch.get_autocast_gpu_dtype()
    else:
        is_on, dtype = torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()
    return PRECISIONS[dtype] if is_on else "fp32"


def bytes_to_come(module: nn.Module, moments: int) -> int:
    """Of the gradients that do not exist yet, and of an optimizer's moments."""
    trained = (parameter for parameter in module.parameters() if parameter.requires_grad)
    return sum(4 * p.numel() * (moments + (p.grad is None)) for p in trained)


def evaluates(trace: Trace) -> bool:
    """Whether a call needs no more than a plan for inference has."""
    runner = trace.network.runner
    is_trained = runner.input_gradient or any(tensor.requires_grad for tensor in trace.tensors)
    return not (trace.has_dropout or trace.has_statistics or (runner.differentiates and is_trained))


def _copied_bytes(trace: Trace) -> int:
    """For a sample. The library's arrays have the samples first, so others are copied."""
    network, runner = trace.network, trace.network.runner
    sequence = network.timesteps * math.prod(network.input.shape) if runner.time_axis == 0 else 0
    outputs = trace.outputs.copied_values * (1 if evaluates(trace) else 2)
    return 4 * (sequence * (1 + runner.input_gradient) + outputs)


@dataclass(frozen=True)
class BesideArena:
    """The bytes that a step takes on a CPU, for each batch and length that the planner tries."""

    tables: int
    copied_in_a_step: float

    def __call__(self, samples: int, timesteps: int) -> int:
        return self.tables + math.ceil(self.copied_in_a_step * samples * timesteps)


def _of_gpu(device: torch.device) -> dict[str, Any]:
    free, total = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    speeds = nearest_card(torch.cuda.get_device_name(device), total)
    return {"device": "cuda", "speeds": speeds, "shared_context": True, "free_bytes": free + cached}


def _allows_tf32() -> bool:
    """Only if PyTorch would use it for both products and convolutions."""
    backends = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(backends[1], "conv"):
        return all(part.fp32_precision == "tf32" for part in (backends[0], backends[1].conv))
    return all(part.allow_tf32 for part in backends)


def place_options(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        return _of_gpu(device)
    return {"device": "cpu", "sharers": int(os.environ.get("LOCAL_WORLD_SIZE", "1"))}


@dataclass
class Planner:
    budget: Size | None
    precision: str | None
    threads: int | None
    defaults: dict[torch.device, int] = field(default_factory=dict)  # budgets, each found once
    _plans: dict[object, Plan] = field(default_factory=dict)

    def _step(self, trace: Trace, device: str) -> dict[str, Any]:
        return {
            "precision": self.precision or _autocast_precision(device),
            "threads": torch.get_num_threads() if self.threads is None else self.threads,
            "tf32": device == "cuda" and _allows_tf32(),
            "inference": evaluates(trace),
            "input_gradient": trace.network.runner.input_gradient,
        }

    def new_plan(self, trace: Trace, samples: int, place: dict[str, Any]) -> Plan:
        """It need not fit. `place` has the options that say where it runs."""
        module = trace.network.runner.module
        budget, copied = place.get("budget", self.budget), samples * _copied_bytes(trace)
        options = self._step(trace, place["device"]) | {"step": "gradients", "fixed": NOT_OURS}
        options |= {"batch": samples, "firing_rates": True, "name": type(module).__name__}
        options["spare_bytes"] = 0 if options["inference"] else bytes_to_come(module, moments=2)
        if place["device"] == "cpu":
            tables = library.sfit_model_host_bytes(trace.model._handle, device_number("cpu"))
            options["process_bytes"] = BesideArena(tables, copied / samples / trace.model.timesteps)
        elif budget not in (None, "min"):
            budget = max(_given_budget(budget) - copied, 1024)
        else:
            options["spare_bytes"] += copied
        options["spare_bytes"] += place.get("spare_bytes", 0)
        return Plan(trace.model, **place | options | {"budget": budget})

    def plan_for(self, trace: Trace, samples: int, device: torch.device) -> Plan:
        """An earlier one if its batch is as large. Raises DoesNotFit."""
        step = self._step(trace, device.type)
        key = trace.model.json, trace.network.runner.time_axis, device, *step.values()
        plan = self._plans.pop(key, None)
        if plan is not None:
            self._plans[key] = plan
        if plan is None or plan.batch < samples:
            place = place_options(device) | {"budget": self.defaults.get(device, self.budget)}
            plan = self.new_plan(trace, samples, place)
            _require_fit(plan, 0 if device.type == "cpu" else samples * _copied_bytes(trace))
            if self.budget is None:
                self.defaults.setdefault(device, plan._budget)
            self._plans[key] = plan
        if len(self._plans) > MOST_KEPT:
            del self._plans[next(iter(self._plans))]
        return plan


def _require_fit(plan: Plan, beside: int) -> None:
    """A GPU's plan does not know of the bytes that were taken off its budget."""
    try:
        plan.check()
    except DoesNotFit as refusal:
        if not beside:
            raise
        least = plan.min_peak_bytes + beside
        text = format_size(least)
        remedies = tuple(
            replace(own, value=text, setting=f"budget={text}") if own.change == "budget" else own
            for own in refusal.remedies
        )
        lines = [f"a step of batch {plan.batch} needs a budget of at least {text}. It fits with:"]
        lines += [f"  {remedy.setting}" for remedy in remedies]
        raise DoesNotFit("\n".join(lines), least, remedies, plan) from None
