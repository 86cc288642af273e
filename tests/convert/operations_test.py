"""PyTorch's own operations, the converter's arguments, and that its check can fail."""

import random
from typing import Any
from unittest import mock

import snntorch as snn
import torch
from spikefit_convert import ConversionError, conversion, convert, load_trained
from support import STEPS, Case, Net
from torch import Tensor, nn
from torch.nn import functional as F


def leaky() -> nn.Module:
    return snn.Leaky(0.6, threshold=0.1, init_hidden=True)


def spiking_net() -> nn.Module:
    return nn.Sequential(
        nn.Linear(6, 30), nn.BatchNorm1d(30), leaky(), nn.Dropout(0.1), nn.Linear(30, 3)
    )


def random_block(draw: random.Random) -> nn.Module:
    """From [4, 6, 6] to the same."""

    def conv() -> nn.Module:
        size, groups = draw.choice([1, 2, 3, (1, 3)]), draw.choice([1, 2, 4])
        return nn.Conv2d(4, 4, size, padding="same", dilation=draw.choice([1, 2]), groups=groups)

    blocks = [
        lambda: Net(lambda s, x: s.a(x).add_(x), a=nn.Sequential(conv(), nn.Sigmoid(), leaky())),
        lambda: Net(lambda s, x: s.b(torch.cat([x, s.a(x)], 1)), a=conv(), b=nn.Conv2d(8, 4, 1)),
        lambda: nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 3, 2, 1, 1)),
        lambda: nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Upsample(6, mode="bilinear"), conv()),
        lambda: nn.Sequential(nn.AvgPool2d(3, 2, 1), nn.Upsample(scale_factor=2), nn.Sigmoid()),
        lambda: nn.Sequential(nn.ZeroPad2d((2, 0, 1, 1)), nn.Conv2d(4, 4, 3), nn.ReLU(True)),
        lambda: Net(lambda s, x: s.a(x.flatten(1)).view_as(x), a=nn.Linear(144, 144)),
        lambda: nn.Sequential(conv(), nn.BatchNorm2d(4, 1e-3, 0.3), nn.LeakyReLU(0.2)),
    ]
    return draw.choice(blocks)()


class Operations(Case):
    def test_random_networks_agree(self) -> None:
        for seed in range(10):
            with self.subTest(seed=seed):
                draw = random.Random(seed)
                net = nn.Sequential(*(random_block(draw) for _ in range(4)))
                encoding = draw.choice(["direct", "sequence", "rate"])
                self.convert(net, torch.randn(3, 4, 6, 6), timesteps=3, encoding=encoding)

    def test_a_shared_pool_a_mean_over_space_and_a_frozen_layer(self) -> None:
        net = Net(
            lambda s, x: s.fc(s.pool(F.relu(s.conv(s.pool(x)))).mean((2, 3))),
            conv=nn.Conv2d(1, 4, 3).requires_grad_(False),
            pool=nn.MaxPool2d(2),
            fc=nn.Linear(4, 2),
        )
        self.convert(nn.DataParallel(net), torch.randn(2, 1, 12, 12))
        self.assertEqual(list(self.layers), ["pool", "conv", "relu", "pool_2", "mean", "fc"])
        self.assertTrue(self.layers["conv"]["frozen"])

    def test_work_before_the_loop_and_beside_the_output(self) -> None:
        def body(net: nn.Module, x: Tensor) -> Tensor:
            current = F.dropout(net.norm(net.fc(x)), 0.5, net.training)
            record = torch.zeros(STEPS, *current.shape)
            for step in range(STEPS):
                record[step] = net.lif(current)
            net.logged = net.spare(record).tanh().mean()
            return record[-1]

        parts = {"fc": nn.Linear(6, 9), "norm": nn.BatchNorm1d(9), "lif": leaky()}
        net = Net(body, **parts, spare=nn.Linear(9, 1))
        result = self.convert(net, torch.randn(5, 6))
        self.assertEqual(result.model["loss"]["over_time"], "last")
        self.assertEqual(self.layers["dropout"]["mask"], "per_sequence")
        self.assertEqual(self.layers["norm"]["statistics"], "once")
        self.assertIn("spare.bias, spare.weight", " ".join(result.notes))
        self.assertRaises(ConversionError, load_trained, net, result.weights_path)
        load_trained(net, result.weights_path, partial=True)

    def test_operations_without_a_layer_are_named(self) -> None:
        def in_place_through_a_view(x: Tensor) -> Tensor:
            x = x + x
            x.flatten(1).relu_()
            return x

        for part, why in [
            (nn.InstanceNorm2d(4), '"1" (InstanceNorm2d), in instance_norm'),
            (nn.MaxPool2d(2, ceil_mode=True), "ceil_mode"),
            (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), "reflect padding"),
            (nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)), "computed or borrowed"),
            (nn.BatchNorm2d(4, affine=False), "without affine"),
            (nn.BatchNorm2d(4, momentum=None), "cumulative"),
            (torch.no_grad()(torch.relu), "stops or replaces the gradient"),
            (lambda x: x + torch.randn_like(x), "in add: it uses random numbers"),
            (lambda x: x + torch.randn(x.shape), "random numbers that are not a dropout mask"),
            (lambda x: x * torch.rand(4, 1, 1).lt(0.5), "one mask serves several samples"),
            (lambda x: F.relu(x * random.random()), "draws random numbers of its own"),
            (lambda x: x + x.flip(0), "mixes samples"),
            (lambda x: x - x.mean(0), "a reduction over samples"),
            (lambda x: x.flatten(1) @ x.flatten(1).T, "mixes samples"),
            (lambda x: x @ torch.eye(5), "a product with a stored matrix"),
            (lambda x: x.flatten(1)[:, torch.arange(100) * 7 % 100 ^ 1].flip(1), "irregularly"),
            (lambda x: x[..., ::2], "uneven parts"),
            (in_place_through_a_view, "through a view"),
        ]:
            with self.subTest(why):
                module = part if isinstance(part, nn.Module) else Net(lambda _, x, f=part: f(x))
                self.refuses(
                    nn.Sequential(nn.Conv2d(1, 4, 1), module), torch.randn(2, 1, 5, 5), why
                )

    def test_arithmetic_with_a_layers_own_tensor_is_refused(self) -> None:
        module = Net(lambda net, x: net.fc(x) * net.fc.bias, fc=nn.Linear(6, 4))
        self.refuses(module, torch.randn(2, 6), '"fc.bias", which belongs to the linear layer "fc"')

    def test_the_check_catches_any_wrong_setting(self) -> None:
        layers_of = conversion.layers_of
        for index, wrong, why in [
            (2, {"beta": 0.5}, 'first differs from the module at "2"'),
            (2, {"reset_mechanism": "zero"}, 'first differs from the module at "2"'),
            (2, {"surrogate": {"type": "atan", "alpha": 2.1}}, "in a step of training"),
            (1, {"statistics": "all_steps"}, "in a step of training"),
            (1, {"momentum": 0.11}, "1.running_"),
            (0, {"frozen": True}, '"0.weight"'),
            (3, {"type": "sigmoid", "p": None, "mask": None}, "outputs differ"),
        ]:

            def spoiled(nodes: Any, index: int = index, wrong: Any = wrong) -> Any:
                layers = layers_of(nodes)
                layers[index] = {k: v for k, v in (layers[index] | wrong).items() if v is not None}
                return layers

            with self.subTest(wrong), mock.patch.object(conversion, "layers_of", spoiled):
                self.refuses(spiking_net(), torch.randn(4, 6), why, timesteps=STEPS)

    def test_the_check_catches_what_a_trace_cannot_see(self) -> None:
        hooked = spiking_net()
        hooked[0].weight.register_hook(lambda gradient: 2 * gradient)
        self.refuses(hooked, torch.randn(4, 6), '"0.weight"', timesteps=STEPS)
        two_faced = Net(lambda s, x: s.fc(x if s.training else -x), fc=nn.Linear(6, 2))
        self.refuses(two_faced, torch.randn(4, 6), "in eval mode")

    def test_the_module_and_earlier_files_are_left_alone(self) -> None:
        net, inputs = spiking_net().eval(), torch.randn(4, 6)
        before = {key: value.clone() for key, value in net.state_dict().items()}
        generator = torch.get_rng_state()
        self.convert(net, inputs, timesteps=STEPS)
        torch.testing.assert_close(dict(net.state_dict()), before, rtol=0, atol=0)
        self.assertTrue(torch.equal(torch.get_rng_state(), generator))
        self.assertFalse(any(part.training or "forward" in vars(part) for part in net.modules()))
        self.assertTrue(all(parameter.grad is None for parameter in net.parameters()))
        with self.assertRaisesRegex(ConversionError, "overwrite=True"):
            convert(net, inputs, self.folder, timesteps=STEPS)
        names = sorted(path.name for path in self.folder.iterdir())
        self.assertEqual(names, ["model.json", "weights.safetensors"])

    def test_mistaken_arguments(self) -> None:
        net, inputs = spiking_net(), torch.randn(4, 6)
        self.refuses(net, inputs, "timesteps=")
        self.refuses(net, inputs[0], "an axis for the samples", timesteps=STEPS)
        self.refuses(net, inputs, "encoding must be", timesteps=STEPS, encoding="latency")
        self.refuses(net, inputs, "was not found", timesteps=STEPS, spikefit=self.folder / "none")
        for settings, why in [
            ({"loss": {"on": "membrane"}}, "contradict"),
            ({"optimizer": {"rl": 1}}, 'unknown key "rl"'),
        ]:
            self.refuses(net, inputs, why, timesteps=STEPS, settings=settings)
        self.refuses(spiking_net().double(), inputs, "module.cpu().float()", timesteps=STEPS)
