"""Random neurons, as model files, and what PyTorch makes of them.

Run as `random_equations.py DEVICE SEED...`, alone or under mpirun, it compares those seeds.
"""

import ast
import json
import math
import operator
import random
import sys
from functools import cache

import numpy as np
import spikefit
import torch
import torch.nn.functional as F

PARITY, MARGIN = 2e-4, 5e-6
RATE = 1024.0  # of SGD, so that a gradient is not lost in its weight's rounding
SAMPLES = 5
# Every operator and function, on arguments for which it is finite and not too steep.
FORMS = [
    *("{} + {}", "{} - {}", "{} * tanh({})", "{} / (1.5 + cos({}))", "-{}", "atan({}) ** 2"),
    *("(abs({}) + 0.5) ** sin({})", "sin({}) ** 3", "{} % 0.7", "min({}, {})", "max({}, {})"),
    *("clamp({}, -0.5, 1)", "clamp({}, -1, abs({}))", "where({} > 0.2, {}, {})", "detach({})"),
    *("({} < {})", "({} <= 0.5)", "({} >= {})", "(floor({}) == 0)", "(ceil({}) != 1)", "sign({})"),
    *("({} > 0 and {} < 1)", "({} > 1 or not {} > 0)", "round({})", "trunc({})", "relu({})"),
    *("sqrt(abs({}) + 0.3)", "rsqrt(abs({}) + 0.5)", "exp(-abs({}))", "expm1(sin({}))", "erf({})"),
    *("log(abs({}) + 0.5)", "log1p(abs({}))", "tan(sin({}))", "cosh(atan({}))", "sinh(tanh({}))"),
    *("sigmoid({})", "softplus({})", "cos(pi * {} / 2)", "spike({} - 0.4)"),
    "gradient(tanh({}), {}, cos({}), {}, 0.5)",
]
SLOPES = ["1 / (1 + 3 * abs(u)) ** 2", "max(1 - abs(u), 0)", "abs(u) < 0.5", "exp(-u * u)", "1"]
FIRINGS = {
    "bit": ["spike(u)", "spike(u, {slope})", "gradient(u > 0, u, {slope})"],
    "ternary": ["spike(u, {slope}) - spike(-u - 1)"],
    "count": ["gradient(round(clamp(2 * u + 1, 0, 4)), u, {slope})"],
    "graded": ["gradient(floor(clamp(u + 1, 0, 3)), u, {slope}) / 4", "0.5 * spike(u)"],
    "real": ["tanh(u)", "relu(u) * spike(u)"],
}
PERS = [[], ["channel"], ["neuron"], ["step"], ["step", "channel"], ["channel", "step"]]
OF_IMAGES = [["position"], ["position", "channel"], ["row"], ["column", "channel"]]


def _expression(draw, names, depth):
    if depth == 0:
        return draw.choice(names) if draw.random() < 0.9 else f"{draw.uniform(0.1, 1):.2f}"
    form = draw.choice(FORMS)
    parts = [_expression(draw, names, draw.randrange(depth)) for _ in range(form.count("{}"))]
    return form.format(*(part if part.isidentifier() else f"({part})" for part in parts))


def _neuron(draw, is_image, has_second, recurs):
    pers = PERS + OF_IMAGES * is_image
    parameters = {
        f"p{at}": {"value": 0.5, "per": draw.choice(pers) or "layer", "learn": draw.random() < 0.8}
        for at in range(draw.randint(1, 4))
    }
    states = {name: draw.choice([0, 0, 0.25, "0.5 * x"]) for name in "vabc"[: draw.randint(1, 4)]}
    names = [*states, *parameters, "x", "x", *["y"] * has_second, "t / 8"]
    names = [name if name.isidentifier() else f"({name})" for name in names]
    layer = {"type": "neuron", "name": "cell", "state": states, "parameters": parameters}
    drive = "x + 0.5 * y" if has_second else "x"
    if recurs:
        states["s"], drive = 0, f"{drive} + r"
        window = {"type": "conv2d", "kernel_size": 3, "padding": 1} if is_image else {}
        of = draw.choice(["s", "s", "s", *(name for name in states if states[name] == 0)])
        fields = {"of": of, "type": "linear", "name": "back", "bias": draw.random() < 0.5}
        if not is_image and draw.random() < 0.4:
            fields["with_input"] = True
        layer["recurrent"] = {"r": fields | window}
    firing = draw.choice(FIRINGS[draw.choice([*FIRINGS, "bit", "bit"])])
    lines = [
        f"h = sigmoid(p0) * v + {drive} + 0.4 * ({_expression(draw, names, 3)})",
        f"u = h - 0.5 - 0.2 * tanh({_expression(draw, names, 1)})",
        f"s = {firing.format(slope=draw.choice(SLOPES))}",
        "v = " + draw.choice(["h - 0.5 * s", "h * (1 - detach(s > 0))", "where(s > 0, 0.1, h)"]),
    ]
    for name in list(states)[1 : len(states) - recurs]:
        lines.append(f"{name} = 0.6 * {name} + 0.4 * ({_expression(draw, [*names, 's', 'h'], 2)})")
    return layer | {"step": lines, "output": "s"}


def random_model(seed):
    """A layer with weights, perhaps a norm, the neuron, perhaps a pool, and a readout."""
    draw = random.Random(seed)
    is_image, has_second, recurs = (draw.random() < share for share in (0.6, 0.25, 0.3))
    width = draw.choice([3, 8, 11] if is_image else [7, 32, 45])
    first = {"type": "conv2d", "out_channels": width, "kernel_size": 3, "padding": 1}
    first = first if is_image else {"type": "linear", "out_features": width}
    layers = [first | {"name": "second"}] * has_second
    layers.append(first | {"name": "first", "inputs": ["input"], "bias": False})
    if draw.random() < 0.5:
        statistics = draw.choice(["per_step", "all_steps"])
        layers.append({"type": "batch_norm", "name": "norm", "statistics": statistics})
    inputs = [layers[-1]["name"], *["second"] * has_second]
    layers.append(_neuron(draw, is_image, has_second, recurs) | {"inputs": inputs})
    if is_image and draw.random() < 0.6:
        kind = draw.choice(["max_pool2d", "avg_pool2d"])
        layers.append({"type": kind, "name": "pool", "kernel_size": 2})
    layers += [{"type": "flatten", "name": "flat"}] * is_image
    layers.append({"type": "linear", "name": "last", "out_features": 3})
    shape = [2, draw.choice([2, 4]), draw.choice([4, 5])] if is_image else [6]
    encoding = draw.choice(["sequence", "sequence", "direct"])
    return {
        "format": 1,
        "timesteps": draw.choice([1, 3, 6, 9, 13]),
        "input": {"shape": shape, "encoding": encoding},
        "layers": layers,
        "optimizer": {"type": "sgd", "lr": RATE},
    }


# ---- PyTorch's side ------------------------------------------------------------------------------


class WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, *pairs):
        ctx.save_for_backward(*pairs[1::2])
        return value.clone()

    @staticmethod
    def backward(ctx, incoming):
        return None, *(own for slope in ctx.saved_tensors for own in (incoming * slope, None))


def _gradient(value, *pairs):
    return WithGradient.apply(*torch.broadcast_tensors(value.detach(), *pairs))


def _spike(u, slope=None):
    slope = 1 / (1 + (math.pi * u) ** 2) if slope is None else slope
    return _gradient((u >= 0).to(u.dtype), u, slope)


def _clamp(x, low, high):
    """PyTorch's releases differ in the gradient at the limits. A model file's passes it all."""
    return torch.where(x < low, low, torch.where(x > high, high, x))


MEANINGS = {
    "clamp": _clamp,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "Pow": operator.pow,
    "Mod": operator.mod,
    "USub": operator.neg,
    "Not": torch.logical_not,
    "Lt": torch.lt,
    "LtE": torch.le,
    "Gt": torch.gt,
    "GtE": torch.ge,
    "Eq": torch.eq,
    "NotEq": torch.ne,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "softplus": F.softplus,
    "min": torch.minimum,
    "max": torch.maximum,
    "gradient": _gradient,
    "spike": _spike,
    "where": lambda test, a, b: torch.where(test != 0, a, b),
}
# How far the arguments are from where the value or the slope jumps.
DISTANCES = {
    **dict.fromkeys(["Lt", "LtE", "Gt", "GtE", "min", "max"], lambda a, b: [a - b]),
    **dict.fromkeys(["abs", "sign", "relu", "spike"], lambda a, *_: [a]),
    **dict.fromkeys(["floor", "ceil", "trunc"], lambda a: [a - a.round()]),
    "round": lambda a: [a - a.floor() - 0.5],
    "clamp": lambda a, low, high: [a - low, a - high],
    "Mod": lambda a, b: [a / b - (a / b).round()],
}


@cache
def _parsed(text):
    return ast.parse(str(text), mode="eval").body


class Interpreter:
    """Python's own parser reads the equations, and autograd differentiates them."""

    def __init__(self, layer, measures=False):
        self.layer, self.measures, self.margin = layer, measures, math.inf

    def _value(self, node, names):
        dtype = names["x"].dtype
        if isinstance(node, ast.Constant | ast.Name):
            found = node.value if isinstance(node, ast.Constant) else names[node.id]
            return found if torch.is_tensor(found) else torch.tensor(found, dtype=dtype)
        if isinstance(node, ast.Call):
            op, parts = node.func.id, node.args
        else:
            op = type(node.ops[0] if isinstance(node, ast.Compare) else node.op).__name__
            parts = [own for own in ast.iter_child_nodes(node) if isinstance(own, ast.expr)]
        args = [self._value(part, names) for part in parts]
        for distance in DISTANCES[op](*args) if self.measures and op in DISTANCES else ():
            sizes = distance.detach().abs()  # an exact tie is one in float32 too
            self.margin = min(self.margin, float(sizes.masked_fill(sizes == 0, 1).min()))
        return (MEANINGS.get(op) or getattr(torch, op))(*args).to(dtype)

    def _parameter(self, tensor, per, frame, step):
        axes = {"channel": [0], "position": [1, 2], "row": [1], "column": [2], "layer": []}
        axes |= {"neuron": list(range(len(frame))), "step": [-1]}
        order = [at for word in ([per] if isinstance(per, str) else per) for at in axes[word]]
        sizes = [-1 if at < 0 else frame[at] for at in order]
        table = tensor.reshape(sizes).permute(sorted(range(len(order)), key=order.__getitem__))
        table = table[step] if -1 in order else table
        return table.reshape([n if at in order else 1 for at, n in enumerate(frame)])

    def run(self, tensors, inputs):
        """Each of `inputs` is [steps, samples, ...]."""
        layer, outputs, frame = self.layer, [], inputs[0].shape[2:]
        names = {"pi": math.pi}
        for step in range(len(inputs[0])):
            names |= {"t": step} | {key: own[step] for key, own in zip("xy", inputs, strict=False)}
            for key, fields in layer["parameters"].items():
                names[key] = self._parameter(tensors[f"cell.{key}"], fields["per"], frame, step)
            for key, start in layer["state"].items() if step == 0 else ():
                names[key] = self._value(_parsed(start), names).expand_as(names["x"])
            for key, fields in layer.get("recurrent", {}).items():
                read = [names["x"]] * fields.get("with_input", False) + [names[fields["of"]]]
                names[key] = _weighted(fields, tensors, torch.cat(read, 1))
            for line in layer["step"]:
                key, text = line.split(" = ", 1)
                names[key] = self._value(_parsed(text), names)
            outputs.append(self._value(_parsed(layer["output"]), names))
        return torch.stack(outputs)


def _weighted(layer, tensors, x):
    weight, bias = (tensors.get(f"{layer['name']}.{role}") for role in ("weight", "bias"))
    return F.linear(x, weight, bias) if weight.dim() == 2 else F.conv2d(x, weight, bias, padding=1)


def _plain_layer(layer, tensors, x):
    if layer["type"] == "batch_norm":
        parts = x if layer["statistics"] == "per_step" else [x.flatten(0, 1)]
        affine = tensors["norm.weight"], tensors["norm.bias"]
        return torch.cat([F.batch_norm(own, None, None, *affine, True) for own in parts]).view_as(x)
    rows = x.flatten(0, 1)
    if layer["type"] in ("linear", "conv2d"):
        rows = _weighted(layer, tensors, rows)
    else:
        rows = rows.flatten(1) if layer["type"] == "flatten" else getattr(F, layer["type"])(rows, 2)
    return rows.unflatten(0, x.shape[:2])


def in_pytorch(model, data, dtype):
    """The outputs and every gradient, and the least distance from a jump."""
    tensors = {key: torch.tensor(own, dtype=dtype, requires_grad=True) for key, own in data.items()}
    x, is_direct = tensors["input"], model["input"]["encoding"] == "direct"
    x = x.expand(model["timesteps"], *x.shape) if is_direct else x.transpose(0, 1)
    values, margin = {"input": x}, math.inf
    for layer in model["layers"]:
        inputs = [values[name] for name in layer["inputs"]] if "inputs" in layer else [x]
        if layer["type"] == "neuron":
            interpreter = Interpreter(layer, measures=dtype == torch.float64)
            x, margin = interpreter.run(tensors, inputs), interpreter.margin
        else:
            x = _plain_layer(layer, tensors, *inputs)
        values[layer["name"]] = x
    given, outputs = tensors.pop("output").detach(), x.transpose(0, 1)
    found = torch.autograd.grad(outputs, list(tensors.values()), given, materialize_grads=True)
    results = dict(zip(tensors, found, strict=True)) | {"output": outputs.detach()}
    return {key: own.detach().double().numpy() for key, own in results.items()}, margin


def distances(ours, theirs):
    """The parity measure, tensor by tensor."""
    scales = {key: np.linalg.norm(own) + 1e-3 * math.sqrt(own.size) for key, own in theirs.items()}
    return {
        key: np.nan_to_num(np.linalg.norm(own - theirs[key]) / scales[key], nan=math.inf)
        for key, own in ours.items()
    }


def _draw_data(model, described, draw):
    steps, shape = model["timesteps"], model["input"]["shape"]
    time = [steps] * (model["input"]["encoding"] == "sequence")
    data = {"input": draw.normal(0, 1, (SAMPLES, *time, *shape))}
    data["output"] = draw.normal(0, 1 / (SAMPLES * steps), (SAMPLES, steps, 3))
    for tensor in described.tensors:
        if ".running_" not in tensor.name:
            is_matrix = tensor.name.endswith(".weight") and len(tensor.shape) > 1
            spread = math.prod(tensor.shape[1:]) ** -0.5 if is_matrix else 0.3
            centre = 0 if is_matrix or tensor.name.endswith(".bias") else 0.7
            data[tensor.name] = draw.normal(centre, spread, tensor.shape)
    return {key: np.asarray(own, np.float32) for key, own in data.items()}


def random_case(seed):
    """A model, data and PyTorch's results, drawn again until float32 can be expected to agree."""
    for attempt in range(100):
        model = random_model(seed + 1_000_000 * (attempt // 10))
        data = _draw_data(model, spikefit.Model(model), np.random.default_rng([seed, attempt]))
        exact, margin = in_pytorch(model, data, torch.float64)
        if margin > MARGIN and np.abs(exact["first.weight"]).max() > 1e-3:
            rounded, _ = in_pytorch(model, data, torch.float32)
            if max(distances(rounded, exact).values()) < PARITY / 8:
                return model, data, exact
    raise AssertionError(f"seed {seed} gives no case that keeps its margin")


# ---- spikefit's side -----------------------------------------------------------------------------


def choices_of(plan):
    keys = ("name", "choice", "tile_samples", "chunk_steps")
    return tuple(tuple(block[key] for key in keys) for block in plan.blocks)


def plans_for(model, **options):
    """The roomiest, the smallest, and those between that differ from them."""
    options = {"batch": SAMPLES, "threads": 1, "step": "split", "input_gradient": True} | options
    roomy = spikefit.Plan(spikefit.Model(model), budget="4GiB", **options)
    least = roomy.replace(budget="min")
    spare = roomy.peak_bytes - least.peak_bytes
    between = [roomy.replace(budget=least.peak_bytes + spare * n // 6) for n in range(1, 6)]
    return list({choices_of(plan): plan for plan in [roomy, *between, least]}.values())


def in_spikefit(plan, data):
    """This rank's share of the samples, and its results."""
    size, rank = (plan.world.size, plan.world.rank) if plan.world else (1, 0)
    own = np.array_split(np.arange(SAMPLES), size)[rank]
    with spikefit.Net(plan, seed=1) as net:
        for key in data.keys() - {"input", "output"}:
            net.write(key, data[key])
        forward = net.forward(data["input"][own])
        results = {"output": forward.outputs[0].copy(), "input": np.empty_like(data["input"][own])}
        forward.backward([data["output"][own]], input_gradient=results["input"])
        for tensor in (tensor for tensor in net.model.tensors if tensor.trained):
            results[tensor.name] = (data[tensor.name] - net.read(tensor.name).astype(float)) / RATE
    return own, results


def compare(seed, **options):
    """Raises AssertionError with the model file. Returns the plans that it tried."""
    model, data, exact = random_case(seed)
    plans = plans_for(model, **options)
    for plan in plans:
        own, ours = in_spikefit(plan, data)
        found = distances(ours, exact | {key: exact[key][own] for key in ("input", "output")})
        if wrong := {key: f"{value:.2g}" for key, value in found.items() if value > PARITY}:
            raise AssertionError(f"seed {seed}: {wrong}\n{choices_of(plan)}\n{json.dumps(model)}")
    return plans


def main(device, *seeds):
    torch.set_num_threads(1)
    with spikefit.World() as world:
        for seed in map(int, seeds):
            ranks = {"world": world, "zero": seed % 4} if world.size > 1 else {}
            compare(seed, device=device, **ranks)
            print("agrees:", seed, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
