"""A spikefit model file as a network of torch.nn modules and the peers' neurons."""

import itertools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from model_file import INPUT, NEURON_TYPES, Spec, arguments, encoding, reads_membrane
from torch import Tensor, nn

Values = dict[str, Tensor]

Norm: TypeAlias = nn.BatchNorm1d | nn.BatchNorm2d


class Stateful(nn.Module):
    """A layer called as `output, state = layer(x, state)`, with None at the first timestep.

    A neuron's state is the membrane that it compared with its threshold.
    """

    def detached(self, state: Tensor) -> Tensor:
        """Cuts the gradient's way back in time, also through whatever the layer itself keeps."""
        return state.detach()


class TorchDropout(Stateful):
    """PyTorch's dropout, with masks from PyTorch's generator."""

    def __init__(self, layer: Spec, _index: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(**arguments(layer, "mask"))
        self.per_step = layer.get("mask", "per_step") == "per_step"

    def forward(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.per_step:
            return self.dropout(x), None
        kept = self.dropout(torch.ones_like(x)) if mask is None else mask
        return x * kept, kept


class Add(nn.Module):
    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        return sum(others, first)


class Concat(nn.Module):
    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs, dim=1)


def torch_module(layer: Spec, x: Tensor) -> nn.Module:
    """The module for a layer without state, whose first input is shaped like `x`."""
    options = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in arguments(layer, "statistics").items()
    }
    norm = nn.BatchNorm2d if x.dim() == 4 else nn.BatchNorm1d
    makers: dict[str, Callable[[], nn.Module]] = {
        "conv2d": lambda: nn.Conv2d(x.shape[1], **options),
        "conv_transpose2d": lambda: nn.ConvTranspose2d(x.shape[1], **options),
        "linear": lambda: nn.Linear(x.shape[1], **options),
        "batch_norm": lambda: norm(x.shape[1], **options),
        "max_pool2d": lambda: nn.MaxPool2d(**options),
        "avg_pool2d": lambda: nn.AvgPool2d(**options),
        "global_avg_pool": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        "flatten": nn.Flatten,
        "unflatten": lambda: nn.Sequential(nn.Flatten(), nn.Unflatten(1, options["shape"])),
        "add": Add,
        "concat": Concat,
        "upsample": lambda: nn.Upsample(**options),
        "zero_pad2d": lambda: nn.ZeroPad2d(**options),
        "relu": nn.ReLU,
        "leaky_relu": lambda: nn.LeakyReLU(**options),
        "sigmoid": nn.Sigmoid,
    }
    if layer["type"] not in makers:
        raise ValueError(f"layer {layer['name']}: type {layer['type']} is not supported")
    return makers[layer["type"]]()


def make_layers(
    model: Spec, stateful: Callable[[Spec, int], nn.Module]
) -> tuple[list[nn.Module], torch.Size]:
    """A module for each layer, and the shape of one sample's output at one step."""
    layers = []
    probes = {INPUT: torch.zeros(1, *model["input"]["shape"])}
    for index, spec in enumerate(model["layers"]):
        inputs = [probes[name] for name in spec["inputs"]]
        if spec["type"] in (*NEURON_TYPES, "dropout"):
            module, y = stateful(spec, index), inputs[0]
        else:
            module = torch_module(spec, inputs[0])
            with torch.no_grad():
                y = module.eval()(*inputs)
        follows_batches = spec.get("statistics") != "running"
        layers.append(module.train(follows_batches).requires_grad_(not spec.get("frozen")))
        probes[spec["name"]] = y
    return layers, y.shape[1:]


def bernoulli(x: Tensor, _timestep: int) -> Tensor:
    return (torch.rand_like(x) < x).to(x.dtype)


def normalise_alive(norm: Norm, x: Tensor, alive: Tensor) -> Tensor:
    """The norm sees only the rows that `alive` marks. The others become 0."""
    rows = x[alive]
    if not len(rows):
        return x * 0
    if norm.training and rows.numel() == rows.shape[1]:
        # The module refuses a single value. This is its operator, without running statistics.
        y = torch.batch_norm(rows, norm.weight, norm.bias, None, None, True, 0.0, norm.eps, False)
    else:
        y = norm(rows)
    return y.new_zeros(x.shape).index_put((alive,), y)


def spans_time(layer: Spec) -> bool:
    return bool(layer.get("statistics") == "all_steps")


class Network(nn.Module):
    """Maps a batch to what the loss reads, [samples, timesteps, ...output].

    It runs a timestep at a time, as a snnTorch user would write it. Only an `all_steps` norm waits
    for every timestep, so those cut the layers into stretches.
    """

    def __init__(
        self,
        model: Spec,
        neuron: Callable[[Spec], Stateful],
        dropout: Callable[[Spec, int], Stateful] = TorchDropout,
        encode: Callable[[Tensor, int], Tensor] = bernoulli,
    ) -> None:
        super().__init__()
        self.model, self.encode = model, encode
        self.specs: list[Spec] = model["layers"]
        self.last_reader = {name: i for i, spec in enumerate(self.specs) for name in spec["inputs"]}
        layers, self.output_shape = make_layers(
            model, lambda spec, i: dropout(spec, i) if spec["type"] == "dropout" else neuron(spec)
        )
        self.layers = nn.ModuleList(layers)
        # This many layers run once for all timesteps. For timing: it changes running statistics.
        self.hoisted = 0
        # While samples of different lengths run: the rows whose sequence has not ended.
        self.alive: Tensor | None = None
        # An attribute, so that torch.compile can wrap one timestep rather than unroll them all.
        self.run_stretch: Callable[[list[int], Values, Values], tuple[Values, Values]]
        self.run_stretch = self._run_stretch

    def weights(self) -> Values:
        """The state dict under the keys of spikefit's weights files. It aliases the network."""
        weights = {}
        for spec, layer in zip(self.specs, self.layers, strict=True):
            statistics = [item for item in layer.named_buffers() if item[0].startswith("running_")]
            for key, tensor in [*layer.named_parameters(), *statistics]:
                weights[f"{spec['name']}.{key.split('.')[-1]}"] = tensor.detach()
        return weights

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        own = self.weights()
        if {k: v.shape for k, v in own.items()} != {k: v.shape for k, v in weights.items()}:
            raise ValueError("the weights' names or shapes are not the model's")
        for name, tensor in own.items():
            tensor.copy_(weights[name])

    def _take_inputs(self, index: int, values: Values) -> list[Tensor]:
        """Drops what no later layer reads, so that only autograd decides what stays in memory."""
        names = self.specs[index]["inputs"]
        inputs = [values[name] for name in names]
        for name in names:
            if self.last_reader[name] == index:
                values.pop(name, None)
        return inputs

    def _apply_stateless(self, layer: nn.Module, *inputs: Tensor) -> Tensor:
        if self.alive is not None and isinstance(layer, Norm):
            return normalise_alive(layer, inputs[0], self.alive)
        return layer(*inputs)

    def _run_stretch(
        self, indices: list[int], values: Values, states: Values
    ) -> tuple[Values, Values]:
        values, states = dict(values), dict(states)
        for index in indices:
            name, layer = self.specs[index]["name"], self.layers[index]
            inputs = self._take_inputs(index, values)
            if isinstance(layer, Stateful):
                values[name], states[name] = layer(inputs[0], states.get(name))
            else:
                values[name] = self._apply_stateless(layer, *inputs)
        return values, states

    def _run_at_once(self, indices: list[int], steps: list[Values], alive: Tensor | None) -> None:
        self.alive = None if alive is None else alive.flatten()
        for index in indices:
            joined = torch.cat([self._take_inputs(index, values)[0] for values in steps])
            outputs = self._apply_stateless(self.layers[index], joined).chunk(len(steps))
            for values, y in zip(steps, outputs, strict=True):
                values[self.specs[index]["name"]] = y

    def _truncate(self, states: Values) -> None:
        for spec, layer in zip(self.specs, self.layers, strict=True):
            if spec["type"] in NEURON_TYPES and spec["name"] in states:
                states[spec["name"]] = layer.detached(states[spec["name"]])

    def _run_in_turn(self, indices: list[int], steps: list[Values], alive: Tensor | None) -> None:
        window, last = self.model.get("truncate"), self.specs[indices[-1]]
        states: Values = {}
        for t, values in enumerate(steps):
            self.alive = None if alive is None else alive[t]
            if window and t % window == 0:
                self._truncate(states)
            steps[t], states = self.run_stretch(indices, values, states)
            if reads_membrane(self.model, last):
                steps[t][last["name"]] = states[last["name"]]

    def _first_values(self, x: Tensor, alive: Tensor | None) -> list[Values]:
        time = range(self.model["timesteps"])
        if encoding(self.model) == "rate":
            return [{INPUT: self.encode(x, t)} for t in time]
        if encoding(self.model) == "direct":
            values, _ = self._run_stretch(list(range(self.hoisted)), {INPUT: x}, {})
            return [dict(values) for _ in time]
        if alive is not None:
            x = x.index_put((~alive.T,), x.new_zeros(()))
        return [{INPUT: frame} for frame in x.unbind(1)]

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Past a sample's length the result means nothing, and no other sample depends on it."""
        alive = None if lengths is None else torch.arange(x.shape[1])[:, None] < lengths
        steps = self._first_values(x, alive)
        layers = range(self.hoisted, len(self.specs))
        for at_once, group in itertools.groupby(layers, lambda i: spans_time(self.specs[i])):
            (self._run_at_once if at_once else self._run_in_turn)(list(group), steps, alive)
        return torch.stack([values[self.specs[-1]["name"]] for values in steps], dim=1)
