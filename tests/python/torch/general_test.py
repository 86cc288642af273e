"""The general pieces as people write them, beyond what the random graphs do."""

import math
import random
import tempfile

import spikefit
import torch
from harness import slow
from networks import STEPS, Net
from spikefit_convert import convert, load_trained
from spikingjelly.activation_based import layer, neuron
from support import Case, reset
from torch import nn
from torch.nn import functional as F


def with_tensors(body, **tensors):
    net = Net(body, **{key: part for key, part in tensors.items() if isinstance(part, nn.Module)})
    for key, value in tensors.items():
        if not isinstance(value, nn.Module):
            setattr(net, key, value)
    return net


def learned(*shape):
    return nn.Parameter(torch.randn(shape))


def layers_of(net):
    return [own.type for own in net.plan.source.layers]


def moved(draw, x):
    """One random move of the axes after the first."""
    axis, other = (draw.randrange(1, x.dim()) for _ in range(2))
    size, ahead = x.shape[axis], (slice(None),) * axis
    divisor = draw.choice([n for n in range(1, size + 1) if size % n == 0])
    start = draw.randrange(size)
    moves = [
        lambda: x.transpose(axis, other),
        lambda: x.movedim(axis, other),
        lambda: x.unflatten(axis, (divisor, -1)),
        lambda: x.flatten(min(axis, other), max(axis, other)),
        lambda: x.transpose(axis, other).reshape(x.shape),
        lambda: x.chunk(divisor, axis)[-1],
        lambda: x.narrow(axis, start, draw.randint(1, size - start)),
        lambda: x[(*ahead, slice(divisor - 1, None, divisor))],
        lambda: x.unsqueeze(axis).expand(*x.shape[:axis], 2, *x.shape[axis:]),
        lambda: torch.cat([x, x.tanh()], axis),
        lambda: torch.stack([x.sin(), x], axis),
        lambda: x.sum(axis, keepdim=True) + x.mean(other, keepdim=True),
    ]
    return draw.choice(moves)()


def timm_drop_path(x, keep=0.6):
    return x * x.new_empty((len(x), 1)).bernoulli_(keep).div_(keep)


def older_drop_path(x, keep=0.6):
    return x.div(keep) * (keep + torch.rand((len(x), 1), dtype=x.dtype, device=x.device)).floor_()


def compared_drop_path(x, keep=0.6):
    return (torch.rand(len(x), 1) < keep).float() * x / keep


def like_drop_path(x, keep=0.6):
    return x * (torch.rand_like(x[:, :1]) > 1 - keep) / keep


class Layouts(Case):
    def follows_moves(self, seeds):
        for seed in seeds:

            def body(net, x, seed=seed):
                draw, x = random.Random(seed), net.conv(x)
                for _ in range(4):
                    x = moved(draw, x)
                return x.tanh()

            with self.subTest(seed=seed):
                pair = self.compiled(Net(body, conv=nn.Conv2d(2, 6, 1)), (3, 2, 4, 6))
                self.step(*pair, torch.randn(3, 2, 4, 6))

    def test_random_moves(self):
        self.follows_moves(range(12))

    @slow
    def test_many_random_moves(self):
        self.follows_moves(range(100, 400))

    def test_data_moves_only_where_it_must(self):
        def channels_last(net, x):
            return net.conv(F.gelu(net.fc(net.conv(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2))

        def along_the_width(net, x):
            return net.fc(net.conv(x)).sum(-1)

        for body, expected in [
            (channels_last, ["conv2d", "linear", "elementwise", "conv2d"]),
            (along_the_width, ["conv2d", "permute", "linear", "reduce"]),
        ]:
            module = Net(body, conv=nn.Conv2d(4, 4, 1), fc=nn.Linear(4, 4))
            net, judge = self.compiled(module, (3, 4, 5, 4))
            self.step(net, judge, torch.randn(3, 4, 5, 4))
            self.assertEqual(layers_of(net)[:4], expected)

    def test_a_wide_attention_is_traced_without_its_activations(self):
        """The origins of every element would take 100 GiB."""

        def body(net, x):
            q, k, v = net.qkv(x.mT).unflatten(-1, (3, 8, -1)).permute(2, 0, 3, 1, 4)
            return (q @ (k.mT @ v)).transpose(1, 2).flatten(2).mean(1)

        with tempfile.TemporaryDirectory() as folder:
            net = Net(body, qkv=nn.Linear(1, 3 * 1024))
            model = convert(net, torch.zeros(2, 1, 600_000), folder, check=False).model
        self.assertEqual([own["heads"] for own in model["layers"] if "heads" in own], [8, 8])


class Arithmetic(Case):
    def test_a_chain_is_one_layer(self):
        def body(net, x):
            y = F.silu(net.a(x)) * net.gain.exp() - 0.5 * net.b(x)
            return torch.where(y > 0, y, y.abs().sqrt().clamp(0.2, 0.9)) / 3 + 1

        module = with_tensors(body, a=nn.Linear(5, 7), b=nn.Linear(5, 7), gain=learned(7))
        net, judge = self.compiled(module, (4, 5), check=True)
        self.assertEqual(layers_of(net), ["linear", "linear", "elementwise"])
        self.train(net, judge, (4, 5))

    def test_a_clamp_at_its_limits_has_this_pytorchs_gradient(self):
        def body(net, x):
            x = net.fc(x)
            whole = x.detach().round() + (x - x.detach())  # often exactly at a limit
            limits = torch.tensor(-1.0), net.top
            forms = whole.clamp(0, 1), whole.clamp(max=1), whole.clamp_min(0), whole.clamp(*limits)
            return torch.cat(forms, 1)

        module = with_tensors(body, fc=nn.Linear(5, 7), top=nn.Parameter(torch.ones(7)))
        self.step(*self.compiled(module, (9, 5)), 2 * torch.randn(9, 5))

    def test_a_roll_before_flattening_many_rows(self):
        for axis in (-1, -2):
            parts = {"conv": nn.Conv2d(2, 70, 1), "fc": nn.Linear(70 * 12, 3)}
            module = Net(lambda s, x, at=axis: s.fc(s.conv(x).roll(1, at).flatten(1)), **parts)
            self.step(*self.compiled(module, (2, 2, 3, 4)), torch.randn(2, 2, 3, 4))

    def test_functions_that_are_written_with_others(self):
        def body(net, x):
            x = net.prelu(net.conv(x)).mT
            heads = net.rms(x).unflatten(-1, (2, 3)).transpose(1, 2)
            mixed = F.scaled_dot_product_attention(heads * net.heads, heads, heads)
            y = F.glu(mixed.transpose(1, 2).flatten(2)).log_softmax(-1)
            return y.std(1), torch.max(y, x[..., :3]).amin(2)

        parts = {"conv": nn.Conv1d(3, 6, 2, padding="same"), "prelu": nn.PReLU(6)}
        module = with_tensors(body, **parts, rms=nn.RMSNorm(6, 1e-3), heads=learned(2, 1, 1))
        self.train(*self.compiled(module, (4, 3, 5), check=True), (4, 3, 5))

    def test_a_tensor_for_each_step_in_a_loop_and_a_sum_before_the_head(self):
        def body(net, x):
            current = net.fc(x)
            return net.head(sum(net.lif(current * net.gains[t]) for t in range(STEPS)))

        parts = {"fc": nn.Linear(5, 7), "lif": neuron.IFNode(0.3), "head": nn.Linear(7, 3)}
        module = with_tensors(body, **parts, gains=learned(STEPS, 7))
        self.train(*self.compiled(module, (4, 5), check=True), (4, 5))
        module.gains = learned(STEPS + 1, 7)
        with self.refuses('only a part of "gains"'):
            spikefit.compile(module, torch.empty(4, 5))

    def test_buffers_and_constants_take_effect_and_load_back(self):
        def body(net, x):
            return (net.fc(x) - net.mean) * net.table * net.factor + torch.arange(7) / 7

        module = with_tensors(body, fc=nn.Linear(5, 7), table=torch.randn(7), factor=2.0)
        module.register_buffer("mean", torch.randn(7))
        net, judge = self.compiled(module, (4, 5), check=True)
        for change in (lambda m: m.mean.add_(1), lambda m: m.table.mul_(2)):
            change(net), change(judge)
            self.step(net, judge, torch.randn(4, 5))
        with tempfile.TemporaryDirectory() as folder:
            files = convert(module, torch.randn(4, 5), folder)
            self.assertEqual(files.notes, [])
            load_trained(module, files.weights_path)

    def test_a_parameter_that_is_copied_into_a_tensor_is_not_taken_for_a_constant(self):
        def body(net, x):
            gains = torch.ones(5)
            gains[:2].copy_(net.gain)
            return x * (2 * gains)

        for differentiates in (True, False):
            with torch.set_grad_enabled(differentiates), self.refuses("from a trained parameter"):
                spikefit.compile(with_tensors(body, gain=learned(2)), torch.empty(4, 5))

    def test_tied_weights_convert_and_load_back(self):
        module = nn.Sequential(nn.Linear(5, 5, False), nn.Tanh(), nn.Linear(5, 5, False))
        module[2].weight = module[0].weight
        self.train(*self.compiled(module, (4, 5)), (4, 5))
        with tempfile.TemporaryDirectory() as folder:
            files = convert(module, torch.randn(4, 5), folder)
            self.assertEqual(files.model["layers"][2]["weights_of"], "0")
            load_trained(module, files.weights_path)

    def test_one_parameter_along_two_axes(self):
        def body(net, x):
            return net.fc(x) * net.p + net.p[:, None]

        module = with_tensors(body, fc=nn.Linear(4, 4), p=learned(4))
        self.train(*self.compiled(module, (3, 4, 4)), (3, 4, 4))

    def test_a_factor_for_each_step_stored_with_five_axes(self):
        def body(net, x):
            return net.lif(net.norm(net.conv(x)).expand(STEPS, -1, -1, -1, -1) * net.p)

        parts = {"conv": nn.Conv2d(2, 3, 1), "norm": nn.BatchNorm2d(3)}
        lif = neuron.IFNode(0.3, step_mode="m")
        module = with_tensors(body, **parts, lif=lif, p=learned(STEPS, 1, 1, 1, 1))
        self.train(*self.compiled(module, (4, 2, 2, 2)), (4, 2, 2, 2))

    def test_what_may_not_follow_a_mean_over_time(self):
        def body(net, x):
            return net.lif(net.fc(x).expand(STEPS, -1, -1)).mean(0).tanh()

        module = Net(body, fc=nn.Linear(5, 7), lif=neuron.IFNode(step_mode="m"))
        with self.refuses("in tanh", "only linear layers may follow"):
            spikefit.compile(module, torch.empty(4, 5))

    def test_a_function_that_asserts_its_shapes_is_refused_by_name(self):
        mha = nn.MultiheadAttention(6, 2, batch_first=True)
        module = Net(lambda s, x: s.mha(x, x, x)[0], mha=mha)
        with self.refuses('"mha"', "no layer"):
            spikefit.compile(module, torch.empty(3, 4, 6))


class Masks(Case):
    def test_drop_path_however_it_is_written(self):
        for drop in (timm_drop_path, older_drop_path, compared_drop_path, like_drop_path):
            with self.subTest(drop.__name__):
                module = Net(lambda s, x, drop=drop: drop(s.fc(x).exp()), fc=nn.Linear(2, 3))
                x = torch.randn(400, 2)
                before = torch.get_rng_state()
                net = spikefit.compile(module, x)
                self.assertTrue(torch.equal(torch.get_rng_state(), before))
                factors = (net(x) / module.fc(x).exp()).detach()
                kept = factors[:, :1] != 0
                torch.testing.assert_close(factors, (kept / 0.6).expand(-1, 3))
                self.assertLess(abs(kept.float().mean() - 0.6), 4 * math.sqrt(0.24 / 400))
                self.assertFalse(torch.equal(net(x), net(x)))

    def test_a_bernoulli_mask_without_a_chance_is_fair(self):
        module = Net(lambda _, x: x.exp() * torch.ones(len(x), 1).bernoulli_())
        x = torch.randn(400, 2)
        kept = spikefit.compile(module, x)(x) != 0
        self.assertLess(abs(kept.float().mean() - 0.5), 4 * math.sqrt(0.25 / 400))

    def test_a_mask_that_is_changed_through_a_view_is_refused(self):
        for change in (
            lambda mask: mask.bernoulli_(0.5).view(-1).mul_(3),
            lambda mask: mask.bernoulli_(0.5).__setitem__(0, 1),
            lambda mask: mask.view(-1).bernoulli_(0.5),
        ):

            def body(_, x, change=change):
                mask = torch.ones(len(x), 1)
                change(mask)
                return x.exp() * mask

            with self.refuses("not a dropout mask"):
                spikefit.compile(Net(body), torch.empty(4, 2))

    def test_spikingjellys_dropout2d_keeps_a_mask_of_channels(self):
        drop = layer.Dropout2d(0.5, "m")
        net = spikefit.compile(
            nn.Sequential(nn.Sigmoid(), drop), torch.empty(3, 8, 6, 2, 2), time_axis=0
        )
        reset(net)
        kept = net(torch.randn(3, 8, 6, 2, 2)) != 0
        self.assertTrue(torch.equal(kept, kept[:1, :, :, :1, :1].expand_as(kept)))
        self.assertTrue((kept != kept[:, :, :1]).any() and (kept != kept[:, :1]).any())
