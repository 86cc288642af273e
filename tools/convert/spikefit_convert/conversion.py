"""The conversion from end to end: arguments, trace, files and check."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import neurons
from .agreement import Agreement
from .check import MODEL, WEIGHTS, Checker
from .equations.layers import keep_diagonals
from .frames import When
from .graph import ConversionError, Fields, layers_of, tensors_of
from .network import Network, network_of, require_frames, require_supported, trace
from .parts import naming_parts
from .program import find_program, scratch_in
from .runner import Runner, takes_state
from .standins import NeedsValues
from .weights import keys_without_a_place, save_weights, unwrapped

DEFAULT_BUDGET = "1.5GiB"


@dataclass
class Conversion:
    model_path: Path
    weights_path: Path
    model: Fields
    agreement: Agreement | None  # None with check=False
    notes: list[str]  # each was also given as a warning

    def __str__(self) -> str:
        model, found = self.model, self.agreement
        summary = (
            f"{self.model_path}: {len(model['layers'])} layers, {model['timesteps']} steps, "
            f"{model['input']['encoding']} input, loss {json.dumps(model['loss'])}\n"
        )
        if found is None:
            return summary + "It was not checked against the module."
        gradients = "were not compared"
        if found.gradient_error is not None:
            gradients = f"agree to {found.gradient_error:.0e}"
        return summary + (
            f"Outputs agree to {found.output_error:.0e}, with {found.flipped} neurons flipped in "
            f"{found.spikes} spikes; gradients {gradients}."
        )


def _bytes(budget: str | int) -> int:
    """As the program reads a size: every unit is a power of 1024."""
    if isinstance(budget, int) and budget > 0:
        return budget
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(?:i?b)?|b)\s*", str(budget).lower())
    if not found or not float(found[1]):
        raise ConversionError(f'budget must be a size such as "2GiB", or bytes, not {budget!r}')
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    if count is not None and (not isinstance(count, int) or count < 1):
        raise ConversionError(f"threads must be a whole number above 0, not {count!r}")
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _require_plain(module: nn.Module) -> None:
    for key, value in module.state_dict().items():
        is_real = value.dim() and value.is_floating_point()
        if value.device.type != "cpu" or (is_real and value.dtype != torch.float32):
            raise ConversionError(
                f'"{key}" is {value.dtype} on {value.device}; convert module.cpu().float()'
            )
    require_supported(module)


def _batch_first(example: Tensor, time_axis: int | None) -> Tensor:
    require_frames(tuple(example.shape), time_axis)
    if not example.isfinite().all():
        raise ConversionError("the example is not finite")
    inputs = example.detach().cpu().float()
    inputs = inputs if time_axis is None else inputs.movedim(time_axis, 1)
    # With one sample, a trace could not tell the batch's axis from any other of size 1.
    return torch.cat([inputs, inputs.flip(-1)]) if len(inputs) == 1 else inputs


def _is_output(value: Any) -> bool:
    is_steps = isinstance(value, list) and all(isinstance(item, Tensor) for item in value)
    return isinstance(value, Tensor) or (is_steps and len(value) > 0)


def _chosen(output: int | str | None, result: Any) -> Tensor:
    """The one result that a model file's loss reads."""
    results = result if isinstance(result, tuple | dict) else (result,)
    results = results if isinstance(results, dict) else dict(enumerate(results))
    choices = [key for key, value in results.items() if _is_output(value)]
    if not choices:
        raise ConversionError("the module returns no tensor; pick one with forward=")
    if output not in choices and (output is not None or len(choices) > 1):
        raise ConversionError(
            "say which of the module's results the loss reads: "
            + " or ".join(f"output={key!r}" for key in choices)
        )
    chosen = results[choices[0] if output is None else output]
    return torch.stack(chosen) if isinstance(chosen, list) else chosen


def _trace(runner: Runner, inputs: Tensor) -> Network:
    """With the example's values only if the module looks at them."""
    with naming_parts(runner, tuple(inputs.shape)):
        try:
            return trace(runner, tuple(inputs.shape))
        except NeedsValues:
            with torch.autograd.graph.saved_tensors_hooks(_dropped, _dropped):
                return replace(network_of(runner, inputs), needs_values=True, samples=len(inputs))


def _dropped(_: Any) -> None:
    """A trace is never differentiated, so autograd need not keep its activations."""


def _lay_out_time(
    runner: Runner, inputs: Tensor, timesteps: int | None, encoding: str | None
) -> tuple[Network, Tensor, str]:
    """Finds who loops over time. Returns the network, the inputs to check with and the encoding."""
    if encoding not in (None, "direct", "sequence", "rate"):
        raise ConversionError(f"encoding must be direct, sequence or rate, not {encoding!r}")
    network = _trace(runner, inputs)
    own = network.timesteps
    is_stepwise = runner.time_axis is None and own == 1
    if timesteps is None and is_stepwise and network.has_state:
        raise ConversionError("the module takes one step a call; say how many with timesteps=")
    if timesteps is not None and (timesteps < 1 or not (is_stepwise or timesteps == own)):
        raise ConversionError(f"timesteps is {timesteps}, but a call of the module takes {own}")
    steps = timesteps or own
    if runner.time_axis is not None:
        first = inputs[:, :1].expand_as(inputs)
        encoding = encoding or ("direct" if torch.equal(inputs, first) else "sequence")
        return network, first if encoding == "direct" else inputs, encoding
    if encoding not in (None, "direct"):
        if not is_stepwise:
            raise ConversionError(
                "the module shows one frame at every step, so its input is direct"
            )
        inputs = torch.stack([inputs.roll(step, -1) for step in range(steps)], 1)
        runner = replace(runner, has_time=True)
    if is_stepwise and (steps > 1 or runner.has_time):
        network = _trace(replace(runner, calls=steps), inputs)
    return network, inputs, encoding or "direct"


def _over_time(network: Network) -> str | None:
    """None if the module gives every step."""
    whens, every = network.results[0].layout.whens, tuple(range(network.timesteps))
    if sorted(whens, key=lambda when: when.steps) in ([When((t,)) for t in every], [When()]):
        return None
    if whens == (When(every[-1:]),):
        return "last"
    if whens in ((When(every),), (When(every, is_maximum=True),)):
        return "max" if whens[0].is_maximum else "sum"
    if len(whens) == 1 and whens[0].steps == every and whens[0].is_mean:
        return "mean"
    raise ConversionError(
        f"the output is scaled or leaves out some of the {len(every)} steps; it must be every "
        "step, the last, or their mean, sum or maximum"
    )


def _require_whole_layers_frozen(network: Network) -> None:
    for node in (node for node in network.nodes if "parameters" not in node.fields):
        parameters = [
            tensor for tensor in node.tensors.values() if isinstance(tensor, nn.Parameter)
        ]
        if len({parameter.requires_grad for parameter in parameters}) > 1:
            raise ConversionError(
                f'only some of the parameters of "{node.name}" are frozen; a model file freezes '
                "all of a layer or none"
            )


def _require_no_noise(network: Network) -> None:
    has_formulas = any(node.term for node in network.nodes)
    if network.run.effects.drew and has_formulas and not network.needs_values:
        raise ConversionError(
            "forward draws random numbers of its own, which would become constants of the model; "
            "only dropout can be drawn anew"
        )


def _model_file(network: Network, input_section: Fields, settings: Fields) -> Fields:
    _require_whole_layers_frozen(network)
    last, over_time = network.nodes[-1], _over_time(network)
    loss = {"on": "membrane" if network.results[0].node.type == "membrane" else "output"}
    loss |= {"over_time": over_time} if over_time else {}
    traced: Fields = {"format": 1, "timesteps": network.timesteps, "input": input_section}
    traced |= {"layers": layers_of(network.nodes), "loss": loss}
    model = traced | settings
    for key in traced.keys() & settings.keys():
        if not isinstance(traced[key], dict) or not isinstance(settings[key], dict):
            raise ConversionError(f'settings cannot replace "{key}", which the module decides')
        model[key] = settings[key] | traced[key]
        if clashes := [name for name, value in settings[key].items() if model[key][name] != value]:
            raise ConversionError(
                f'settings contradict the module, whose "{key}.{clashes[0]}" is '
                f"{json.dumps(model[key][clashes[0]])}"
            )
    is_classifier = len(last.shape) == 1 and last.shape[0] > 1
    model["loss"] = {"type": "cross_entropy" if is_classifier else "mse"} | model["loss"]
    model["loss"].setdefault("over_time", "mean")
    return model


def _model_text(model: Fields) -> str:
    """A line for each layer."""
    sections = {key: json.dumps(value) for key, value in model.items()}
    layers = ",\n".join(f"    {json.dumps(layer)}" for layer in model["layers"])
    sections["layers"] = f"[\n{layers}\n  ]"
    lines = ",\n".join(f"  {json.dumps(key)}: {text}" for key, text in sections.items())
    return f"{{\n{lines}\n}}\n"


def convert(
    module: nn.Module,
    example: Tensor,
    folder: str | os.PathLike[str],
    *,
    timesteps: int | None = None,
    time_axis: int | None = None,
    encoding: str | None = None,
    output: int | str | None = None,
    forward: Callable[..., Any] | None = None,
    settings: Fields | None = None,
    overwrite: bool = False,
    spikefit: str | os.PathLike[str] | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    check: bool = True,
) -> Conversion:
    """Writes model.json and weights.safetensors in `folder`, once they agree with the module.

    example    what one call of the module takes: a small batch of real data is best
    timesteps  for a module that takes one step a call
    time_axis  0 or 1, if the example has one
    encoding   "direct", "sequence" or "rate"; by default "sequence" if the example's steps differ
    output     which of the module's results the loss reads, if it returns several
    forward    called with the input in place of the module, if that needs more arguments
    settings   more of the model file, such as {"optimizer": {"lr": 1e-4}}
    spikefit   the program to check with; by default $SPIKEFIT, or the one on the PATH
    budget     the memory that the check may take beside the module; by default 1.5GiB
    threads    for PyTorch and the program
    check      False writes the files without running them

    Raises ConversionError, and writes no file, if the module cannot be expressed or the check
    fails. The module's neurons are left reset; nothing else in it changes.
    """
    folder = Path(folder)
    for name in (MODEL, WEIGHTS):
        if (folder / name).exists() and not overwrite:
            raise ConversionError(f"{folder / name} exists; replace it with overwrite=True")
    program = find_program(spikefit) if check else ""
    room = _bytes(DEFAULT_BUDGET if budget is None else budget)
    module = unwrapped(module)
    _require_plain(module)
    inputs = _batch_first(example, time_axis)
    runner = Runner(module, forward or module, time_axis, has_time=time_axis is not None)
    runner = replace(runner, training=True, scales_results=False, choose=partial(_chosen, output))
    runner.takes_state = takes_state(runner.forward)
    neurons.reset_all(module)
    with _threads(threads):
        network, inputs, encoding = _lay_out_time(runner, inputs, timesteps, encoding)
    _require_no_noise(network)
    input_section = {"shape": list(network.input.shape), "encoding": encoding}
    keep_diagonals(network.nodes)
    model = _model_file(network, input_section, settings or {})
    tensors = tensors_of(network.nodes)
    if unused := sorted(module.state_dict().keys() - tensors.keys() - keys_without_a_place(module)):
        network.notes.append(f"the output does not depend on {', '.join(unused)}: left out")

    agreement = None
    with _threads(threads), scratch_in(folder) as scratch:
        if check:
            checker = Checker(
                program, scratch, network, model, inputs, _over_time(network), threads
            )
            agreement = checker.check(room)
        (scratch.path / MODEL).write_text(_model_text(model), encoding="utf-8")
        save_weights(tensors, scratch.path / WEIGHTS, _model_text(model))
        for name in (WEIGHTS, MODEL):
            (scratch.path / name).replace(folder / name)
    for note in network.notes:
        warnings.warn(note, stacklevel=2)
    return Conversion(folder / MODEL, folder / WEIGHTS, model, agreement, network.notes)
