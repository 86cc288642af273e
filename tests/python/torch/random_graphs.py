"""Seeded random branching networks, written in plain PyTorch.

Every value is [steps, samples, channels], with one or two axes of positions after that, or none. A
piece takes such a value and gives another, and may read any earlier one.
"""

import math
import random

import torch
from spikingjelly.activation_based import layer, neuron, surrogate
from torch import nn
from torch.nn import functional as F

CLASSES = 3
WIDTHS = (4, 6, 8, 12, 18, 36, 68)  # around the widths of a vector and of a word of bits
PIECES = []


def piece(function):
    PIECES.append(function)
    return function


def per_step(function, x):
    return function(x.flatten(0, 1)).unflatten(0, x.shape[:2])


class Learned(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.value = nn.Parameter(1 + 0.3 * torch.randn(shape))


class Pass:
    """One call of a network. The same seed makes the same choices, and the first call the parts."""

    def __init__(self, net, x):
        self.net, self.values, self.loose, self.dropped = net, [x], [], []
        self.random = random.Random(net.seed)
        self._parts = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def part(self, kind, *args, **kwargs):
        if self._parts == len(self.net.parts):
            self.net.parts.append(kind(*args, **kwargs))
        self._parts += 1
        return self.net.parts[self._parts - 1]

    def learned(self, *shape):
        return self.part(Learned, shape).value

    def earlier(self):
        value = self.random.choice(self.values)
        self.loose = [other for other in self.loose if other is not value]
        return value

    def fire(self, x):
        if not self.net.spikes:
            return torch.tanh(x)
        kind = self.pick(neuron.LIFNode, neuron.IFNode, neuron.ParametricLIFNode)
        options = {"v_reset": self.pick(0.0, None), "detach_reset": self.pick(True, False)}
        options |= {"v_threshold": self.pick(0.137, 0.291), "step_mode": "m"}
        return self.part(kind, surrogate_function=surrogate.ATan(), **options)(x)

    def project(self, x, width):
        return self.part(nn.Linear, x.shape[2], width)(x.movedim(2, -1)).movedim(-1, 2)

    def like(self, x):
        """An earlier value, brought to the shape of `x`."""
        other = self.earlier()
        if other.shape[3:] != x.shape[3:]:
            pool = self.pick(F.adaptive_avg_pool1d, F.adaptive_max_pool1d)
            other = per_step(lambda y: pool(y, math.prod(x.shape[3:])), tokens(other))
            other = other.reshape(*other.shape[:3], *x.shape[3:])
        return other if other.shape == x.shape else self.project(other, x.shape[2])

    def heads(self, x):
        return self.pick(*(count for count in (1, 2, 3, 4) if x.shape[2] % count == 0))


def tokens(x):
    return x.flatten(3) if x.dim() > 3 else x[..., None]


def image(x):
    length = math.prod(x.shape[3:])
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    return x if x.dim() == 5 else x.reshape(*x.shape[:3], rows, -1)


def by_head(x, heads):
    """[steps, samples, heads, tokens, channels]"""
    return tokens(x).mT.unflatten(-1, (heads, -1)).permute(0, 1, 3, 2, 4)


def of_heads(x):
    return x.transpose(2, 3).flatten(3).mT


# ---- Layers ------------------------------------------------------------------------------------


@piece
def convolution(p, x):
    is_1d, size, width = p.pick(True, False), p.pick(1, 1, 3), p.pick(*WIDTHS)
    x = tokens(x) if is_1d else image(x)
    groups = p.pick(1, math.gcd(width, x.shape[2]))
    kind = nn.Conv1d if is_1d else nn.Conv2d
    x = per_step(p.part(kind, x.shape[2], width, size, p.pick(1, 1, 2), size // 2, 1, groups), x)
    return p.fire(batch_norm(p, x)) if p.pick(True, False) else x


@piece
def stem(p, x):
    """An overlapping pool, before or after its neuron."""
    x = image(x)
    x = batch_norm(p, per_step(p.part(nn.Conv2d, x.shape[2], p.pick(*WIDTHS), 3, 1, 1), x))
    pool = p.part(layer.MaxPool2d, 3, 2, 1, step_mode="m")
    return p.fire(pool(x)) if p.pick(True, False) else pool(p.fire(x))


@piece
def linear(p, x):
    if x.dim() > 3 and p.pick(True, False, False):
        return p.part(nn.Linear, x.shape[-1], p.pick(2, 5))(x)  # mixes positions
    return p.project(x, p.pick(*WIDTHS))


@piece
def shared_weights(p, x):
    twice = p.pick(nn.Linear, nn.Conv1d)
    if twice is nn.Linear:
        fc = p.part(twice, x.shape[2], x.shape[2])
        return fc(p.fire(fc(x.movedim(2, -1)))).movedim(-1, 2)
    conv = p.part(twice, x.shape[2], x.shape[2], 3, padding=1)
    return per_step(conv, tokens(p.fire(x))) + per_step(conv, tokens(p.like(x)))


@piece
def spikes(p, x):
    return p.fire(x)


@piece
def batch_norm(p, x):
    kind = p.pick("all steps", "each step", "tebn")
    if kind == "tebn":
        norm = p.part(layer.TemporalEffectiveBatchNorm1d, len(x), x.shape[2])
        return norm(tokens(x)).reshape(x.shape)
    norm = p.part(nn.BatchNorm2d if x.dim() == 5 else nn.BatchNorm1d, x.shape[2])
    return per_step(norm, x) if kind == "all steps" else torch.stack([norm(step) for step in x])


@piece
def frame_norm(p, x):
    kind, affine = p.pick("group", "channels", "frame", "positions"), p.pick(True, False)
    if kind == "group":
        return per_step(p.part(nn.GroupNorm, p.heads(x), x.shape[2], 0.01, affine), x)
    if kind == "channels":
        return p.part(nn.LayerNorm, x.shape[2], 0.01, affine)(x.movedim(2, -1)).movedim(-1, 2)
    axes = x.shape[2:] if kind == "frame" or x.dim() == 3 else x.shape[3:]
    return p.part(nn.LayerNorm, axes, 0.01, affine)(x)


@piece
def pool(p, x):
    kind = p.pick("max", "avg")
    if p.pick(True, False):
        return per_step(lambda y: getattr(F, f"{kind}_pool1d")(y, 3, 2, 1), tokens(x))
    size = p.pick(1, 2, (3, 5))
    return per_step(lambda y: getattr(F, f"adaptive_{kind}_pool2d")(y, size), image(x))


@piece
def dropout(p, x):
    """Of a value that is never 0, so that the result shows its mask to the judge."""
    kind, x = p.pick("element", "channel", "sample", "sequence"), image(x).sigmoid()
    if p.net.masks is None:
        return x
    sizes = {"element": x.shape, "channel": x.shape[:3], "sample": x.shape[:2]}
    shape = [*sizes.get(kind, (1, x.shape[1])), 1, 1, 1][:5]
    if p.net.masks:
        drawn = p.net.masks[len(p.dropped)] != 0
        x = x * drawn[tuple(slice(size) for size in shape)] / 0.75
    elif kind in ("element", "channel"):
        x = per_step(lambda y: (F.dropout if kind == "element" else F.dropout2d)(y, 0.25), x)
    else:
        x = x * x.new_empty(shape).bernoulli_(0.75).div_(0.75)
    p.dropped.append(x)
    return x


# ---- Arithmetic --------------------------------------------------------------------------------


@piece
def activation(p, x):
    functions = F.gelu, F.silu, torch.tanh, F.softplus, F.mish, F.elu, F.hardswish, F.relu
    others = lambda y: y * 0.5, lambda y: 1 - y, lambda y: y / (1 + y * y), lambda y: y.softmax(2)
    return p.pick(*functions, *others)(x)


@piece
def of_two(p, x):
    other = p.like(x)
    return p.pick(
        lambda: x + other,
        lambda: x * other,
        lambda: x - 0.25 * other,
        lambda: p.fire(x) * p.fire(other),
        lambda: p.fire(x) * (1 - p.fire(other)),
        lambda: p.fire(x) + p.fire(other),
        lambda: torch.lerp(x, other, other.sigmoid()),
        lambda: x + (other - x).detach(),
    )()


@piece
def with_a_tensor(p, x):
    shape = [p.pick(size, 1) for size in x.shape]
    shape[1] = 1
    if p.pick(True, False, False):  # stored with the channels last
        x = x + p.learned(*tokens(x).mT.shape[2:]).mT.reshape(x.shape[2:])
    elif p.pick(True, False, False):
        x = x * torch.linspace(0.5, 1.5, math.prod(shape[2:])).view(shape[2:])
    learned = p.learned(math.prod(shape)).view(shape)
    return p.pick(lambda: x * learned, lambda: x + learned, lambda: x * learned.sigmoid())()


@piece
def gate(p, x):
    axes = p.random.sample(range(2, x.dim()), p.random.randint(1, x.dim() - 2))
    summary = p.pick(
        lambda: x.sum(axes, keepdim=True) / 8,
        lambda: x.mean(axes, keepdim=True),
        lambda: x.amax(axes, keepdim=True),
        lambda: x.max(axes[0], keepdim=True).values,
    )()
    return p.like(x) * p.pick(torch.sigmoid, p.fire)(summary)


# ---- Moves -------------------------------------------------------------------------------------


@piece
def cut_and_join(p, x):
    axis = p.random.randrange(2, x.dim())
    if x.shape[axis] < 2:
        return torch.cat([x, p.like(x)], axis)
    first, second = x.tensor_split([p.random.randrange(1, x.shape[axis])], axis)
    return p.pick(
        lambda: second,
        lambda: torch.cat([second, p.fire(first)], axis),
        lambda: torch.cat([p.like(x), first], axis),
    )()


@piece
def reorder(p, x):
    return p.pick(
        lambda: tokens(x).mT,
        lambda: image(x).mT,
        lambda: x.flatten(2),
        lambda: x.unflatten(2, (p.heads(x), -1)).transpose(2, 3).flatten(2, 3),
        lambda: tokens(x).mT.reshape(x.shape),
        lambda: image(x).roll(1, -1),
    )()


@piece
def class_token(p, x):
    token = p.learned(1, 1, 1, x.shape[2]).expand(*x.shape[:2], -1, -1)
    return torch.cat([token, tokens(x).mT], 2).mT


# ---- Attention ---------------------------------------------------------------------------------


@piece
def attention(p, x):
    width, act = p.pick(*WIDTHS), p.pick(p.fire, p.fire, torch.tanh)
    x = act(batch_norm(p, p.project(x, 3 * width)))
    heads = p.heads(x[:, :, :width])
    q, k, v = (by_head(part, heads) for part in x.chunk(3, 2))
    mixed = p.pick(
        lambda: q @ (k.mT @ v) * 0.125,
        lambda: (q @ k.mT * 0.125) @ v,
        lambda: torch.einsum("...nm,...md->...dn", (q @ k.mT / 4).softmax(-1), v).mT,
        lambda: k * p.fire(q.sum(-1, keepdim=True) / 8),
        lambda: q * p.fire((k * v).sum(-2, keepdim=True) / 8),
    )()
    return of_heads(p.fire(mixed))


@piece
def product(p, x):
    x, heads = tokens(x), p.heads(x)
    a, b = (by_head(value, heads).flatten(0, 2) for value in (x, p.like(x)))
    result = torch.bmm(a.mT, b) if p.pick(True, False) else torch.bmm(a, b.mT)
    return result.reshape(*x.shape[:2], -1, result.shape[-1]) / 8


class RandomGraph(nn.Module):
    """Returns each step's scores, and then the output of each dropout.

    `masks` is None for no dropout, empty to draw it, or earlier results whose zeros it copies.
    """

    def __init__(self, seed, *, spikes=True, masks=None):
        super().__init__()
        self.seed, self.spikes, self.masks = seed, spikes, masks
        self.parts, self.names = nn.ModuleList(), []
        draw = random.Random(seed)
        frame = draw.choice([(3, 5, 6), (2, 4, 4), (6, 9), (10,)])
        self.shape = (draw.choice([2, 3, 5]), draw.choice([3, 4]), *frame)
        torch.manual_seed(seed)
        with torch.no_grad():
            self.names = self._run(torch.randn(self.shape))[1]

    def _run(self, x):
        p, names = Pass(self, x), []
        p.values = [p.project(x, p.pick(*WIDTHS))]
        # Each piece in turn is the first, so that a few seeds meet them all.
        for number in range(p.pick(3, 4, 6)):
            chosen = p.pick(*PIECES) if number else PIECES[self.seed % len(PIECES)]
            source = p.earlier() if p.pick(True, False, False) else p.values[-1]
            p.loose = [other for other in p.loose if other is not source]
            value = chosen(p, source)
            if value[0, 0].numel() > 1500 or value.shape[2] < 2:
                value = p.project(value, 4)
            p.values.append(value)
            p.loose.append(value)
            names.append(chosen.__name__)
        scores = sum(p.project(value.flatten(2), CLASSES) for value in p.loose)
        return (scores, *p.dropped), names

    def forward(self, x):
        return self._run(x)[0]
