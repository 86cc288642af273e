"""A trace for `compile`: a module as a model, and what a call must do beside running that."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from spikefit_convert import ConversionError, neurons
from spikefit_convert.effects import holder_of
from spikefit_convert.graph import Fields, Node, Shape, layers_of, tensors_of
from spikefit_convert.network import Network, Slot, require_supported, trace
from spikefit_convert.parts import naming_parts
from spikefit_convert.results import Layout, Result
from spikefit_convert.runner import Runner
from spikefit_convert.unavailable import Unavailable, unavailable
from spikefit_convert.values import leaves_in, map_leaves, tensors_in
from torch import Tensor, nn

from .._errors import InvalidInput, Unsupported
from .._model import Model
from .settings import PLAIN, Values

RETURNED_STATE = (
    "this is a neuron's state, which a compiled module does not keep: its neurons start afresh at "
    "every call. To run several steps of a module that takes one, compile it with timesteps="
)


class Outputs:
    """What is asked of the library, and how the module's results are made from it."""

    def __init__(self, results: list[Result], timesteps: int) -> None:
        self.entries: list[Fields] = []  # of a model's "outputs"
        self.copied_values = 0  # for one sample, in outputs that are not results as they lie
        self._sources: list[tuple[int, Layout]] = []
        for result in results:
            over_time, layout = result.layout.reduced_early(timesteps)
            self._sources.append((self.add(result.node, over_time), layout))
        for at, entry in enumerate(self.entries):
            steps = timesteps if entry["over_time"] == "each" else 1
            users = [n for n, (place, _) in enumerate(self._sources) if place == at]
            if not all(self._sources[n][1].is_view(steps) for n in users):
                self.copied_values += steps * math.prod(results[users[0]].node.shape)

    def add(self, node: Node, over_time: str = "each") -> int:
        entry = {"layer": node.name, "over_time": over_time}
        entry |= {"on": "membrane"} if node.type == "membrane" else {}
        if entry not in self.entries:
            self.entries.append(entry)
        return self.entries.index(entry)

    def results(self, outputs: list[Tensor]) -> list[Tensor]:
        stepped = [
            output if entry["over_time"] == "each" else output[:, None]
            for output, entry in zip(outputs, self.entries, strict=True)
        ]
        apart = [output.unbind(1) for output in stepped]
        return [layout.arrange(stepped[at], apart[at]) for at, layout in self._sources]


def model_of(
    layers: list[Fields], frame: Shape, has_time: bool, timesteps: int, outputs: Outputs
) -> Model:
    section = {"shape": list(frame), "encoding": "sequence" if has_time else "direct"}
    fields = {"timesteps": timesteps, "input": section, "layers": layers}
    try:
        return Model(fields | {"outputs": outputs.entries})
    except (InvalidInput, Unsupported) as problem:
        raise ConversionError(f"spikefit cannot run the module: {problem}") from None


def _whole_or_step_by_step(runner: Runner, shape: Shape) -> Network:
    """A module that takes one step can fail in any way when it is given a whole sequence."""
    try:
        return trace(runner, shape)
    except Exception as as_whole:
        try:
            return trace(replace(runner, calls=shape[1]), shape)
        except Exception as by_step:
            takes_all = any(
                getattr(part, "step_mode", "") == "m" for part in runner.module.modules()
            )
            raise (as_whole if takes_all else by_step) from None


def _in_steps(runner: Runner, shape: Shape, timesteps: int) -> Network:
    """With `timesteps`, a module may take one step a call, or loop over as many itself."""
    if runner.has_time:
        return _whole_or_step_by_step(runner, shape)
    network = trace(runner, shape)
    if network.timesteps == 1:
        return trace(replace(runner, calls=timesteps), shape)
    if network.timesteps != timesteps:
        raise ConversionError(
            f"timesteps is {timesteps}, but a call of the module takes {network.timesteps}"
        )
    return network


def _require_float32(module: nn.Module) -> None:
    for key, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise ConversionError(
                f'"{key}" is {parameter.dtype}, and must be float32; call .float() on the module. '
                "For 16 bits, use autocast or precision="
            )


def _path(network: Network, module: nn.Module, key: str) -> str:
    return f"{network.run.tracer.names[module]}.{key}".lstrip(".")


def _require_no_effects(network: Network, counters: set[str]) -> None:
    """A compiled module does not run `forward`, so that must do nothing but compute results."""
    effects = network.run.effects
    changed = [key for key in network.run.tracer.standins.writes if key not in counters]
    changed += [_path(network, *attribute) for attribute in effects.grown]
    for module, key in effects.assigned:
        is_saved = key in module._buffers and key not in module._non_persistent_buffers_set
        if (is_saved and key not in neurons.own_states(module)) or key in module._parameters:
            changed.append(_path(network, module, key))
    if changed:
        raise ConversionError(
            f"forward changes {', '.join(changed)}, which a compiled module would not do, since it "
            "computes only what leads to the results. Do that outside forward"
        )
    if hooked := list(dict.fromkeys(network.run.tracer.hooked)):
        raise ConversionError(
            "\n  ".join(["a hook inside forward would never be called:", *hooked])
        )
    if effects.drew:
        raise ConversionError(
            "forward draws random numbers of its own, which a trace would repeat at every call; "
            "only dropout can be drawn anew. Draw them outside forward"
        )
    for leaf in leaves_in(network.structure):
        if not isinstance(leaf, (Slot, *PLAIN)):
            raise ConversionError(
                f"the module returns a {type(leaf).__name__}; results must be tensors or plain "
                "values, in tuples, lists, dicts or data classes. Pick them with forward="
            )


@dataclass
class Carried:
    """A neuron that goes on from where the last call left it, unless it has been reset."""

    name: str
    module: nn.Module

    def require_reset(self) -> None:
        if not all(map(neurons.is_at_start, self.module.modules())):
            reset = neurons.RESETS.get(neurons.library(self.module) or "", "its reset")
            raise ConversionError(
                f'"{self.name}" has not been reset since it last ran, so it would carry its state '
                f"into this call, but a compiled module's neurons start afresh. Call {reset} "
                "between calls. If each call is meant to be one step, compile with timesteps=T and "
                "call once for all T"
            )


class Trace:
    def __init__(self, runner: Runner, shape: Shape, timesteps: int | None) -> None:
        require_supported(runner.module)
        _require_float32(runner.module)
        with naming_parts(runner, shape):
            network = _in_steps(runner, shape, timesteps) if timesteps else trace(runner, shape)
        tracer = network.run.tracer
        self.network = network
        self.outputs = Outputs(network.results, network.timesteps)
        layers, frame = layers_of(network.nodes), network.input.shape
        self.model = model_of(layers, frame, runner.has_time, network.timesteps, self.outputs)
        by_key = tensors_of(network.nodes)
        self.tensors = [by_key[tensor.name] for tensor in self.model.tensors]
        self.filters = {
            id(tensor)
            for node in network.nodes
            for role, tensor in node.tensors.items()
            if role.endswith(".weight") or (role == "weight" and "kernel_size" in node.fields)
        }
        self._constant_statistics = {
            id(tensor)
            for node in network.nodes
            for role, tensor in node.tensors.items()
            if role.startswith("running_") and node.fields["statistics"] == "running"
        }
        self.has_dropout = any(n.type == "dropout" and n.fields["p"] for n in network.nodes)
        self.has_statistics = any(
            node.fields.get("statistics", "running") != "running" for node in network.nodes
        )
        counters = {f"{node.name}.num_batches_tracked" for node in network.nodes}
        _require_no_effects(network, counters)
        self._counts = [
            (runner.module.get_buffer(key), count) for key, count in tracer.standins.writes.items()
        ]
        bound = set(map(id, self.tensors))
        self.values = Values([t for key, t in tracer.standins.reads.items() if key not in bound])
        self._carried = [
            Carried(tracer.names[life.module], life.module)
            for life in tracer.lives
            if life.carries and network.runner.calls is None
        ]
        self._like = torch.empty(0, device=runner.device)
        self._withheld = self._assigned_attributes()

    def _assigned_attributes(self) -> list[tuple[nn.Module, str, Tensor]]:
        """Those that a call would set, each with what stands there in the value's place."""
        found = []
        for (module, key), value in self.network.run.effects.assigned.items():
            if neurons.library(module):
                is_lost = any(tensor.is_meta for tensor in tensors_in(value))
            else:
                before = holder_of(module, key).get(key, Unavailable)
                is_lost = not (isinstance(value, PLAIN) and isinstance(before, PLAIN))
                is_lost = is_lost or value != before
            if is_lost:
                why = (
                    f'"{_path(self.network, module, key)}" has no value after a call of a compiled '
                    "module, which keeps nothing from one call to the next. To read it, make it "
                    "one of the module's results; to run the module itself, reset it first"
                )
                found.append((module, key, unavailable(why, self._like)))
        return found

    def tensors_to_differentiate(self) -> list[Tensor]:
        """A norm in eval mode gets copies of its statistics, which a later call might move."""
        return [t.clone() if id(t) in self._constant_statistics else t for t in self.tensors]

    def call(self, run: Callable[[], list[Tensor]]) -> Any:
        """`run` gives the model's outputs. Returns what the module would."""
        for neuron in self._carried:
            neuron.require_reset()
        results = self.outputs.results(run())
        for counter, count in self._counts:
            counter.add_(count)
        for module, key, marker in self._withheld:
            holder_of(module, key)[key] = marker

        def filled(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            if leaf.result is None:
                return unavailable(RETURNED_STATE, self._like)
            return results[leaf.result]

        return map_leaves(filled, self.network.structure)
