"""`compile` and `plan`: a PyTorch module in the user's own loop."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from spikefit_convert import ConversionError, neurons
from spikefit_convert.pieces import return_freed_memory
from torch import Tensor, nn

from .._errors import InvalidInput
from .._plan import Plan, Size
from .calls import Call
from .check import check as check_network
from .compiled import Compiled, Engine, Options, require_usable
from .plans import Planner, bytes_to_come, place_options, precision_name
from .traces import Trace

__all__ = ["Compiled", "ConversionError", "compile", "plan"]

LEAST_FOR_CHECKING = 256 << 20  # bytes; PyTorch's own working memory is of this order
WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def _original(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise InvalidInput(f"spikefit compiles a torch.nn.Module, not a {type(module).__name__}")
    if isinstance(module, WRAPPERS):
        raise InvalidInput(f"compile the module first, and then wrap it in {type(module).__name__}")
    return vars(module).get("_orig_mod", module._modules.get("_orig_mod", module))


def _trace_example(engine: Engine, example: Any, batch: int | None) -> tuple[Trace, Tensor, int]:
    for name, count in (("batch", batch), ("timesteps", engine.traces.timesteps)):
        if count is not None and (not isinstance(count, int) or count < 1):
            raise InvalidInput(f"{name} is {count!r}; it must be a whole number above 0")
    call = Call(example if type(example) is tuple else (example,), {})
    inputs, steps = engine.traces.inputs_of(call), engine.traces.timesteps
    if engine.traces.time_axis is not None and steps not in (None, inputs.shape[1]):
        raise ConversionError(f"timesteps is {steps}, but the example has {inputs.shape[1]} steps")
    samples = batch or len(inputs)
    return engine.traces.trace_for(call, inputs, samples), inputs, samples


def compile(
    module: nn.Module,
    example: Any,
    *,
    budget: Size | None = None,
    batch: int | None = None,
    timesteps: int | None = None,
    time_axis: int | None = None,
    forward: Callable[..., Any] | None = None,
    precision: str | torch.dtype | None = None,
    threads: int | None = None,
    check: bool = True,
) -> Compiled:
    """Returns a module that computes what `module` does, on its parameters, inside `budget`.

    example    what a call takes, or a tuple of its arguments; only the tensor's shape matters
    budget     a size such as "2GiB", bytes, or "min": all that a call may take beside the
               parameters, their gradients, and its inputs and results
    batch      the samples to plan for; by default the example's
    timesteps  for a module that takes one step a call: a call then runs them all
    time_axis  0 or 1, if the input has one
    forward    called with the input in place of the module
    precision  "fp32", "bf16" or "fp16"; by default autocast chooses
    threads    on a CPU; by default as many as PyTorch has
    check      compare with the module first, piece by piece

    Raises ConversionError if spikefit cannot run the module, and DoesNotFit if not in the budget.
    """
    module = _original(module)
    options = Options(budget, timesteps, time_axis, forward, precision_name(precision), threads)
    compiled = Compiled(module, options)
    engine = compiled._spikefit
    trace, inputs, samples = _trace_example(engine, example, batch)
    chosen = engine.plan = engine.planner.plan_for(trace, samples, require_usable(trace, inputs))
    if check:
        room = max(chosen._budget, chosen.peak_bytes) + bytes_to_come(module, moments=0)
        check_network(trace.network, max(room, LEAST_FOR_CHECKING), chosen.threads)
    for note in trace.network.notes:
        warnings.warn(note, stacklevel=2)
    neurons.reset_all(module)
    return_freed_memory()
    return compiled


def plan(
    module: nn.Module,
    example: Any,
    *,
    card: str | None = None,
    ranks: int = 1,
    budget: Size | None = None,
    batch: int | None = None,
    timesteps: int | None = None,
    time_axis: int | None = None,
    forward: Callable[..., Any] | None = None,
    precision: str | torch.dtype | None = None,
    threads: int | None = None,
) -> Plan:
    """The plan that `compile` would make, on the module's device or on a `card` that is not here.

    The module and the example may be on the meta device. A plan that does not fit is returned too,
    with `fits` false. With several `ranks` it is the plan of the plain binding, in which they share
    the batch and spikefit holds the weights and runs Adam.
    """
    module = _original(module)
    options = Options(budget, timesteps, time_axis, forward, precision_name(precision), threads)
    engine = Engine(module, options)
    trace, _, samples = _trace_example(engine, example, batch)
    place = place_options(trace.network.runner.device)
    if card is not None:
        # All of a card has to hold the context too, and a budget of the user's does not.
        place = {"device": "cuda", "card": card, "shared_context": budget is not None}
    absent = (parameter for parameter in module.parameters() if card or parameter.is_meta)
    planner: Planner = engine.planner
    if ranks == 1:
        place["spare_bytes"] = sum(4 * parameter.numel() for parameter in absent)
        return planner.new_plan(trace, samples, place)
    place |= {"shared_context": False, "precision": options.precision or "fp32", "threads": threads}
    name = type(module).__name__
    return Plan(
        trace.model, budget=budget, batch=samples, ranks=ranks, step="split", name=name, **place
    )
