"""Model files with recurrence, mixed timesteps, frame norms and adaptive pools, judged by PyTorch.

Each layer is written again here in float64, on [samples, steps, ...frame].
"""

import math

import numpy as np
import spikefit
import torch
from support import Case
from torch.nn import functional

SAMPLES, STEPS, MARGIN = 3, 9, 2e-5
LEAKY = {
    "type": "neuron",
    "name": "n",
    "state": {"v": 0.25, "s": 0},
    "parameters": {"beta": {"value": 0.7, "spread": 0.2, "per": "channel", "learn": True}},
    "step": ["v = beta * v + x + r - s", "s = spike(v - 0.5)"],
    "output": "s",
    "membrane": "v",
}


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, u):
        assert u.abs().min() > MARGIN, "a membrane is too near its threshold; change the seed"
        context.save_for_backward(u)
        return (u >= 0).double()

    @staticmethod
    def backward(context, gradient):
        return gradient / (1 + (math.pi * context.saved_tensors[0]) ** 2)


def each_step(function, x):
    return function(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def leaky(w, x, feed, truncate=0):
    """LEAKY's spikes and membranes, where `feed(x, v, s)` is r."""
    v, s = torch.full_like(x[:, 0], 0.25), torch.zeros_like(x[:, 0])
    beta, steps = w["n.beta"].view(-1, *[1] * (x.dim() - 3)), []
    for t, current in enumerate(x.unbind(1)):
        if truncate and t % truncate == 0:
            v, s = v.detach(), s.detach()
        v = beta * v + current + feed(current, v, s) - s
        s = Spike.apply(v - 0.5)
        steps.append((s, v))
    spikes, membranes = (torch.stack(part, 1) for part in zip(*steps, strict=True))
    assert 0.05 < spikes.mean() < 0.95
    return spikes, membranes


def linear(w, name, x):
    return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


class Judged(Case):
    def judge(self, shape, layers, reference, encoding="sequence", **keys):
        """Compares outputs and gradients, in the fastest plan and in the smallest."""
        file = {"timesteps": STEPS, "input": {"shape": shape, "encoding": encoding}}
        model = spikefit.Model(file | {"layers": layers} | keys)
        weights = {
            t.name: torch.rand(t.shape) - 0.3 * (len(t.shape) > 1) - 0.2 for t in model.tensors
        }
        x = torch.randn(SAMPLES, *[STEPS] * (encoding == "sequence"), *shape)
        leaves = {
            key: value.double().requires_grad_() for key, value in (weights | {"x": x}).items()
        }
        theirs = reference(leaves, leaves["x"])
        theirs = theirs if isinstance(theirs, tuple) else (theirs,)
        upstream = [torch.randn(output.shape) for output in theirs]
        torch.autograd.backward(theirs, [gradient.double() for gradient in upstream])
        for budget in ("1GiB", "min"):
            options = {"batch": SAMPLES, "threads": 1, "step": "gradients", "input_gradient": True}
            net = spikefit.Net(spikefit.Plan(model, budget=budget, **options))
            for evaluate in (True, False):
                forward = net.forward(x, tensors=list(weights.values()), evaluate=evaluate)
                for ours, output in zip(forward.outputs, theirs, strict=True):
                    self.assert_near(torch.from_numpy(ours), output, f"an output in {budget}")
            ours = {key: torch.full(leaf.shape, np.nan) for key, leaf in leaves.items()}
            gradients = [ours[key] for key in weights]
            forward.backward(upstream, input_gradient=ours["x"], gradients=gradients)
            for key, leaf in leaves.items():
                self.assert_near(ours[key], leaf.grad, f"the gradient of {key} in {budget}")


class Recurrence(Judged):
    def judge_map(self, shape, keys, feed):
        neuron = LEAKY | {"recurrent": {"r": {"of": "s"} | keys}}
        self.judge(shape, [neuron], lambda w, x: leaky(w, x, lambda *now: feed(w, *now))[0])

    def test_widths_whose_tiles_are_read_in_place(self):
        """A CPU copies no run of whole chunks. At 531 a row has one such run and one other."""
        for width in (64, 531):
            self.judge_map([width], {"name": "loop"}, lambda w, _, v, s: linear(w, "loop", s))

    def test_a_linear_map_after_a_linear_layer(self):
        layers = [{"type": "linear", "name": "in", "out_features": 70}]
        layers += [LEAKY | {"recurrent": {"r": {"of": "s", "name": "loop"}}}]
        for truncate in (None, 4):

            def reference(w, x, truncate=truncate):
                return leaky(w, linear(w, "in", x), lambda _, v, s: linear(w, "loop", s), truncate)[
                    0
                ]

            self.judge([5], layers, reference, truncate=truncate)

    def test_an_input_that_is_the_same_at_every_step(self):
        def reference(w, x):
            return leaky(w, x[:, None].expand(-1, STEPS, -1), lambda _, v, s: linear(w, "n.r", s))[
                0
            ]

        self.judge([9], [LEAKY | {"recurrent": {"r": {"of": "s"}}}], reference, encoding="direct")

    def test_convolutions(self):
        self.judge_map(
            [4, 5, 3],
            {"type": "conv2d", "kernel_size": 3, "padding": "same", "bias": False},
            lambda w, _, v, s: functional.conv2d(s, w["n.r.weight"], padding=1),
        )
        self.judge_map(
            [4, 7],
            {"type": "conv1d", "kernel_size": 3, "padding": 2, "dilation": 2, "groups": 2},
            lambda w, _, v, s: functional.conv1d(s, w["n.r.weight"], w["n.r.bias"], 1, 2, 2, 2),
        )

    def test_a_map_of_the_input_too(self):
        self.judge_map(
            [6], {"with_input": True}, lambda w, x, v, s: linear(w, "n.r", torch.cat([x, s], 1))
        )

    def test_an_input_that_only_the_map_reads(self):
        def reference(w, x):
            return leaky(w, x, lambda x, v, s: linear(w, "n.r", torch.cat([x, s], 1)) - x)[0]

        neuron = LEAKY | {"step": ["v = beta * v + r - s", LEAKY["step"][1]]}
        neuron |= {"recurrent": {"r": {"of": "s", "with_input": True}}}
        self.judge([6], [neuron], reference)
        self.judge(
            [4],
            [{"type": "linear", "name": "in", "out_features": 6}, neuron],
            lambda w, x: reference(w, linear(w, "in", x)),
        )

    def test_groups_under_a_stored_shape(self):
        def feed(w, _, v, s):
            return s @ torch.block_diag(*w["blocks"].view(3, 2, 2)).T

        keys = {"groups": 3, "shape": [6, 1, 2], "weight_name": "blocks", "bias": False}
        self.judge_map([6], keys, feed)

    def test_a_diagonal_that_is_not_trained(self):
        def feed(w, _, v, s):
            weight = w["n.r.weight"]
            return s @ torch.where(torch.eye(6, dtype=torch.bool), weight.detach(), weight).T

        self.judge_map([6], {"train_diagonal": False, "bias": False}, feed)

    def test_two_maps_and_both_results(self):
        maps = {"a": {"of": "v"}, "b": {"of": "s"}}
        neuron = LEAKY | {"recurrent": maps, "step": ["r = 0.1 * a + b", *LEAKY["step"]]}

        def reference(w, x):
            return leaky(w, x, lambda _, v, s: 0.1 * linear(w, "n.a", v) + linear(w, "n.b", s))

        outputs = [{"layer": "n"}, {"layer": "n", "on": "membrane"}]
        self.judge([7], [neuron], reference, outputs=outputs)

    def test_a_wide_map_of_counts(self):
        fire = "s = spike(v - 0.5) + spike(v - 1.5)"
        neuron = LEAKY | {"step": ["v = beta * v + x + 0.1 * r - s", fire]}

        def reference(w, x):
            v, s, fired = torch.full_like(x[:, 0], 0.25), torch.zeros_like(x[:, 0]), []
            for current in x.unbind(1):
                v = w["n.beta"] * v + current + 0.1 * linear(w, "n.r", s) - s
                s = Spike.apply(v - 0.5) + Spike.apply(v - 1.5)
                fired.append(s)
            assert fired[-2].max() == 2
            return torch.stack(fired, 1)

        self.judge([275], [neuron | {"recurrent": {"r": {"of": "s"}}}], reference)

    def test_bad_maps_are_refused(self):
        for keys, words in (
            ({"of": "u"}, "one of the neuron's states"),
            (
                {"of": "s", "type": "conv2d", "kernel_size": 3},
                r"keep the neuron's shape \[2, 4, 4\]",
            ),
            ({"of": "s", "groups": 3}, "divisor"),
            ({"of": "s", "out_features": 3}, "the neuron's channels"),
            ({"of": "s", "shape": [4, 1]}, r"\[2, 2\]"),
            ({"of": "s", "baias": True}, "bias"),
        ):
            layers = [LEAKY | {"recurrent": {"r": keys}}]
            with self.refuses('recurrent map "r"', words, kind=spikefit.InvalidInput):
                spikefit.Model({"timesteps": 2, "input": {"shape": [2, 4, 4]}, "layers": layers})


class MixedSteps(Judged):
    def judge_mix(self, keys, matrix):
        def reference(w, x):
            return torch.einsum("tu,bucl->btcl", matrix(w["m.weight"]), x) + w["m.bias"].view(
                -1, 1, 1
            )

        self.judge([3, 50], [{"type": "mix_steps", "name": "m"} | keys], reference)

    def test_all_steps(self):
        self.judge_mix({}, lambda weight: weight)

    def test_a_band(self):
        self.judge_mix({"band": 3}, lambda weight: weight.tril().triu(-2))

    def test_sliding(self):
        def matrix(weight):
            return sum(torch.diag(weight[2 - age].expand(STEPS - age), -age) for age in range(3))

        self.judge_mix({"band": 3, "sliding": True}, matrix)

    def test_other_timesteps_are_refused(self):
        layers = [{"type": "mix_steps", "name": "m"}]
        model = spikefit.Model({"timesteps": 4, "input": {"shape": [2]}, "layers": layers})
        for options in ({"timesteps": 5}, {"streaming": True}):
            with self.refuses('"m"', "exactly 4 timesteps", kind=spikefit.InvalidInput):
                spikefit.Plan(model, **options)


class Frames(Judged):
    def judge_layer(self, shape, layer, function):
        def reference(w, x):
            return each_step(lambda y: function(y, w.get("f.weight"), w.get("f.bias")), x)

        self.judge(shape, [layer | {"name": "f"}], reference)

    def test_group_norm(self):
        layer = {"type": "group_norm", "num_groups": 2}
        self.judge_layer([6, 3, 4], layer, lambda x, *affine: functional.group_norm(x, 2, *affine))

    def test_layer_norms(self):
        def norm(*axes):
            return lambda x, *affine: functional.layer_norm(x, axes, *affine)

        layer = {"type": "layer_norm"}
        self.judge_layer([6, 4], layer, lambda x, *affine: norm(6)(x.mT, *affine).mT)
        self.judge_layer([5, 3, 4], layer | {"over": "frame"}, norm(5, 3, 4))
        self.judge_layer([5, 3, 4], layer | {"over": "positions", "bias": False}, norm(3, 4))
        self.judge_layer([7], layer | {"elementwise_affine": False}, norm(7))

    def test_adaptive_pools(self):
        for kind, shape, size in (
            ("adaptive_avg_pool2d", [3, 7, 2], [3, 5]),
            ("adaptive_avg_pool2d", [3, 1, 1], 7),
            ("adaptive_max_pool2d", [3, 6, 4], [2, None]),
            ("adaptive_max_pool1d", [3, 10], 4),
        ):
            pool = getattr(functional, kind)
            layer = {"type": kind, "output_size": size}
            self.judge_layer(shape, layer, lambda x, *_, pool=pool, size=size: pool(x, size))
