"""Finds the neuron classes and surrogates of the three libraries, and puts each in a network."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import snntorch
import snntorch.surrogate
import torch
from spikingjelly.activation_based import neuron, surrogate
from torch import Tensor, nn

# Norse 1.1 decorates its functions with what PyTorch has since dropped.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

import norse.torch as norse
from norse.torch.functional import izhikevich
from norse.torch.functional.threshold import threshold
from norse.torch.module.snn import SNN, SNNRecurrent

STEPS, INPUTS, WIDTH, CLASSES = 8, 5, 6, 3
LARGEST_STORED_GAIN = 16  # in larger weights, float32 would round away too much of an update


@dataclass(frozen=True)
class Entry:
    library: str
    name: str
    make: Callable[[], nn.Module]


def _table(scale: float = 1.0) -> Any:
    halves = scale * 0.5 ** torch.arange(3.0)
    return neuron.FewSpikeTable(halves, halves, halves)


def _flexible_core(x: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    charged = 0.7 * v + x
    spikes = surrogate.atan.apply(charged - 1, 2.0)
    return spikes, charged - spikes


# Whichever of a constructor's arguments have no default are taken from here.
REQUIRED: dict[str, Any] = {
    **dict.fromkeys(("input_size", "hidden_size", "in_features", "out_features"), WIDTH),
    **dict.fromkeys(("channels", "in_channels", "out_channels", "num_node", "in_dim"), WIDTH),
    "alpha": 0.9,
    "beta": 0.8,
    "tau": 2.0,
    "decay_input": True,
    "T": STEPS,
    "k": 3,
    "act_dim": 2,
    "dec_pop_dim": WIDTH // 2,
    "kernel_size": 3,
    "q_threshold": 0.5,
    "level": 4,
    "d_value": 2,
    "d_key": 3,
    "num_spiking_neurons": WIDTH,
    "act": torch.relu,
    "threshold_related": True,
    "spiking_method": izhikevich.tonic_spiking,
    "table": _table(),
    "outlier_table": _table(3),
    "split_threshold": 1.5,
    "tables": [_table(), _table(2)],
    "gate_thresholds": [1.0],
    "core": _flexible_core,
    "num_states": 1,
}
# Without these a class cannot be made or run, or shows little of what it can do.
OPTIONS: dict[str, dict[str, Any]] = {
    "DeltaLeaky": {"beta": 0.8, "init_hidden": True},
    "AssociativeLeaky": {"use_q_projection": False},
    "Lapicque": {"beta": 0.8},
    "RLeaky": {"linear_features": WIDTH},
    "RSynaptic": {"linear_features": WIDTH},
    "GatedLIFNode": {"inplane": WIDTH},
    "IzhikevichNode": {"a": 0.1, "b": 0.2},
    "MaskedPSN": {"lambda_init": 1.0},
    "MPBNLIFNode": {"out_features": WIDTH},
    **{f"DSR{kind}Node": {"T": STEPS} for kind in ("IF", "LIF")},
    **{
        f"Noisy{kind}Node": {"is_training": False, "T": STEPS}
        for kind in ("CUBALIF", "ILCCUBALIF", "NonSpikingIF")
    },
}
ON_IMAGES = {"GatedLIFNode", "SConv2dLSTM"}
FOR_INFERENCE = {"STBIFNode"}  # it refuses an input that needs a gradient
ON_SEQUENCES = {"StateLeaky", "LinearLeaky", "AssociativeLeaky", "LeakyParallel"}


def _made(kind: type) -> nn.Module:
    given = list(inspect.signature(kind).parameters.values())
    required = [p.name for p in given if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return kind(**{name: REQUIRED[name] for name in required} | OPTIONS.get(kind.__name__, {}))


def _modules_in(package: Any) -> Iterator[Any]:
    for name, value in sorted(vars(package).items()):
        if inspect.isclass(value) and issubclass(value, nn.Module) and name == value.__name__:
            yield value


def _is_norses_neuron(kind: type[nn.Module]) -> bool:
    """It has parameters of its dynamics, and takes an input and perhaps a state."""
    state = inspect.signature(kind.forward).parameters.get("state")
    has_dynamics = not {"p", "spiking_method"}.isdisjoint(inspect.signature(kind).parameters)
    return has_dynamics and state is not None and state.default is None


def neuron_classes() -> list[Entry]:
    """What each library exports, less abstract bases, containers, encoders and whole networks."""
    found = {
        "snnTorch": [k for k in _modules_in(snntorch) if "_neurons" in k.__module__],
        "SpikingJelly": [k for k in _modules_in(neuron) if "Base" not in k.__name__],
        "Norse": list(filter(_is_norses_neuron, _modules_in(norse))),
    }
    return [
        Entry(library, kind.__name__, partial(_made, kind))
        for library, kinds in found.items()
        for kind in kinds
        if kind.forward is not nn.Module.forward
    ]


def _with_snntorchs(kind: Any) -> nn.Module:
    arguments = {"slope": 5.0, "alpha": 2.0, "threshold": 1.0, "beta": 1.0, "B": -0.3}
    arguments |= {"mean": 0.0, "variance": 0.2}
    takes = list(inspect.signature(kind.forward).parameters)[2:]
    own = [arguments.get(name, lambda u, grad, _: grad * torch.exp(-u * u)) for name in takes]
    return snntorch.Leaky(0.8, spike_grad=lambda u: kind.apply(u, *own))


def _with_spikingjellys(kind: type) -> nn.Module:
    function = kind(4) if "max_spike_count" in inspect.signature(kind).parameters else kind()
    return neuron.LIFNode(v_reset=None, surrogate_function=function, step_mode="m")


def _with_norses(method: str) -> nn.Module:
    return norse.LIFCell(norse.LIFParameters(method=method, alpha=torch.tensor(2.0)))


def surrogates() -> list[Entry]:
    """Each in its library's plainest neuron."""
    functions = (own for own in vars(snntorch.surrogate).values() if inspect.isclass(own))
    modules = (own for own in _modules_in(surrogate) if "Base" not in own.__name__)
    source = inspect.getsource(threshold)
    methods = [line.split('"')[1] for line in source.splitlines() if "method ==" in line]
    return [
        *(Entry("snnTorch", k.__name__, partial(_with_snntorchs, k)) for k in functions),
        *(Entry("SpikingJelly", k.__name__, partial(_with_spikingjellys, k)) for k in modules),
        *(Entry("Norse", f'"{method}"', partial(_with_norses, method)) for method in methods),
    ]


class Network(nn.Module):
    """A neuron between two linear layers. It takes and gives [steps, samples, features]."""

    def __init__(self, cell: nn.Module, gain: float = 1.0) -> None:
        super().__init__()
        self.frame = (WIDTH, 2, 2) if type(cell).__name__ in ON_IMAGES else (WIDTH,)
        size = torch.Size(self.frame).numel()
        self.first, self.cell, self.last = nn.Linear(INPUTS, size), cell, nn.Linear(size, CLASSES)
        stored = min(gain, LARGEST_STORED_GAIN)
        self.factor = gain / stored
        with torch.no_grad():
            self.first.weight.mul_(stored)
            self.first.bias.mul_(stored).add_(0.3 * stored)
        self.first.requires_grad_(type(cell).__name__ not in FOR_INFERENCE)

    def fire(self, inputs: Tensor) -> Tensor:
        cell, currents = self.cell, (self.first(inputs) * self.factor).unflatten(2, self.frame)
        for name in ("reset", "reset_mem"):
            if callable(getattr(cell, name, None)):
                getattr(cell, name)()
        takes_all = isinstance(cell, SNN | SNNRecurrent) or type(cell).__name__ in ON_SEQUENCES
        if takes_all or getattr(cell, "step_mode", "s") == "m" or _is_multi_step(cell):
            result = cell(currents)
            return torch.stack(result) if isinstance(result, list) else _first(result)
        state: list[Any] = []
        outputs = []
        for current in currents:
            result = cell(current, *state)
            state = [result[1]] if "state" in inspect.signature(cell.forward).parameters else []
            outputs.append(_first(result))
        return torch.stack(outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.last(self.fire(inputs).flatten(2))


def _is_multi_step(cell: nn.Module) -> bool:
    return getattr(cell, "supported_step_mode", tuple)() == ("m",)


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]
