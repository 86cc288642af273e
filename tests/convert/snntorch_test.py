"""snnTorch's networks, with hidden and with explicit state."""

from typing import Any

import snntorch as snn
import torch
from snntorch import surrogate, utils
from spikefit_convert import ConversionError, load_trained
from support import STEPS, Case, Net, settle_norms
from torch import Tensor, nn


class VGG(nn.Module):
    """VGG-11 at a quarter of its width, which loops over time itself."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels = 3
        for width in (16, 0, 32, 0, 64, 64, 0, 128, 128, 0, 128, 128, 0):
            if width:
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width)]
                layers += [snn.Leaky(beta=0.5, init_hidden=True)]
                channels = width
            else:
                layers += [nn.MaxPool2d(2)]
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Sequential(
            nn.Dropout(0.2),
            nn.Linear(channels, 10),
            snn.Leaky(beta=0.9, learn_beta=True, init_hidden=True, output=True),
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        utils.reset(self.features)
        utils.reset(self.classifier)
        spikes, membranes = [], []
        for _ in range(STEPS):
            spike, membrane = self.classifier(self.features(x).view(x.size(0), -1))
            spikes.append(spike)
            membranes.append(membrane)
        return torch.stack(spikes), torch.stack(membranes)


class Explicit(nn.Module):
    def __init__(self, between_steps: Any = lambda mem: mem) -> None:
        super().__init__()
        self.between_steps = between_steps
        self.fc1, self.fc2 = nn.Linear(12, 16), nn.Linear(16, 3)
        self.lif1 = snn.Synaptic(0.6, 0.8, 0.5, surrogate.fast_sigmoid(10), learn_alpha=True)
        self.lif2 = snn.Leaky(0.7, 0.1, surrogate.sigmoid(5), reset_mechanism="zero")

    def forward(self, x: Tensor, steps: int = STEPS) -> Tensor:
        syn1, mem1 = self.lif1.init_synaptic()
        mem2 = self.lif2.init_leaky()
        current = self.fc1(x.flatten(1))
        total = torch.zeros(len(x), 3)
        for _ in range(steps):
            spikes, syn1, mem1 = self.lif1(current, syn1, mem1)
            spikes, mem2 = self.lif2(self.fc2(spikes), mem=self.between_steps(mem2))
            total += spikes
        return total / steps


def one_layer(cell: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(5, 8), cell)


class SnnTorch(Case):
    def test_vgg_converts_trains_and_loads_back(self) -> None:
        net, images = VGG(), torch.randn(4, 3, 32, 32)
        settle_norms(net, lambda: net(images))
        self.refuses(net, images, "output=0 or output=1")
        result = self.convert(net, images, output=1, settings={"loss": {"over_time": "each"}})
        loss = {"type": "cross_entropy", "on": "membrane", "over_time": "each"}
        self.assertEqual((result.model["timesteps"], result.model["loss"]), (STEPS, loss))
        self.assertEqual(self.layers["features.1"]["statistics"], "per_step")
        self.round_trip(result, net, VGG(), lambda net, x: net(x)[1].transpose(0, 1), images)

    def test_explicit_state_and_a_running_total(self) -> None:
        net = Explicit()
        model = self.convert(net, torch.randn(5, 1, 3, 4), forward=lambda x: net(x, 6)).model
        self.assertEqual((model["timesteps"], model["loss"]["over_time"]), (6, "mean"))
        self.assertEqual(self.layers["lif1"]["surrogate"], {"type": "fast_sigmoid", "slope": 10})
        self.assertEqual(self.layers["lif2"]["reset_mechanism"], "zero")

    def test_a_state_that_is_touched_between_steps_is_refused(self) -> None:
        for touch in (Tensor.detach, Tensor.detach_, torch.zeros_like, lambda mem: mem * 0.9):
            self.refuses(Explicit(touch), torch.randn(5, 12), '"lif2" (Leaky): its state is reset')
        noise = torch.rand(5, 3)
        self.refuses(Explicit(lambda _: noise), torch.randn(5, 12), "it is not passed back")

    def test_every_reset_with_a_learned_threshold(self) -> None:
        for reset in ("subtract", "zero", "none"):
            for delay in (True, False):
                with self.subTest(reset=reset, delay=delay):
                    options = {"reset_mechanism": reset, "reset_delay": delay, "init_hidden": True}
                    cell = snn.Leaky(0.9, torch.tensor([0.4]), learn_threshold=True, **options)
                    net = one_layer(cell)
                    result = self.convert(net, torch.randn(4, 5), timesteps=6, encoding="sequence")
                    load_trained(net, result.weights_path)

    def test_other_settings_and_subclasses_convert_and_load_back(self) -> None:
        changed = snn.Leaky(0.5, 0.3, reset_delay=False)
        changed.reset_mechanism = "zero"  # which snnTorch only half follows
        for at, (cell, kind) in enumerate(
            [
                (snn.Leaky(torch.rand(8), 0.3), "leaky"),
                (snn.Leaky(torch.full((8,), 0.5), 0.3, learn_beta=True), "leaky"),
                (snn.Leaky(0.5, 0.3, graded_spikes_factor=1.7), "neuron"),
                (snn.Leaky(0.5, 0.3, learn_graded_spikes_factor=True), "neuron"),
                (type("Own", (snn.Leaky,), {"fire": lambda _, mem: mem.tanh()})(0.5), "neuron"),
                (changed, "leaky"),
            ]
        ):
            with self.subTest(at):
                net = one_layer(cell)
                result = self.convert(net, torch.randn(4, 5), timesteps=STEPS, output=0)
                self.assertEqual(self.layers["1"]["type"], kind)
                load_trained(net, result.weights_path)

    def test_settings_without_a_layer_are_refused(self) -> None:
        for cell, why in [
            (snn.Leaky(0.5, inhibition=True), "calls argmax, which is not elementwise"),
            (snn.Leaky(0.5, surrogate_disable=True), "no gradient"),
            (snn.Leaky(0.5, spike_grad=lambda u: torch.bernoulli(u.sigmoid())), "random numbers"),
        ]:
            with self.subTest(why):
                self.refuses(one_layer(cell), torch.randn(4, 5), why, timesteps=STEPS, output=0)

    def test_loading_back_lists_what_does_not_fit(self) -> None:
        weights = self.convert(Explicit(), torch.randn(5, 12)).weights_path
        other = Explicit()
        other.fc1, other.fc2, other.fc3 = nn.Linear(7, 16), nn.Identity(), nn.Linear(1, 1, False)
        before = other.fc1.bias.clone()
        listed = "fc3.weight; surplus: fc2.bias, fc2.weight; misshapen: fc1.weight"
        with self.assertRaisesRegex(ConversionError, listed):
            load_trained(other, weights)
        self.assertTrue(torch.equal(other.fc1.bias, before))

    def test_weights_from_torch_save_load_and_are_checked(self) -> None:
        net, inputs = Explicit(), torch.randn(5, 12)
        net.half().float()
        result = self.convert(net, inputs)
        expected = self.predict(result.model_path, result.weights_path, inputs)
        saved = self.folder / "saved.pt"
        state = nn.DataParallel(net).state_dict()
        torch.save({k: v.half() if v.dim() else v for k, v in state.items()}, saved)
        flags = ["--data", self.folder / "inputs.safetensors", "--out", self.folder / "out.csv"]
        self.assertTrue(torch.equal(self.predict(result.model_path, saved, inputs), expected))
        flags += ["--set", "layers.lif2.beta=0.5"]
        refused = self.spikefit("predict", result.model_path, "--weights", saved, *flags)
        self.assertEqual(refused.returncode, 2)
        self.assertIn('"module.lif2.beta" has 0.7', refused.stderr)

    def test_a_neuron_that_serves_two_inputs_is_refused(self) -> None:
        parts = {name: nn.Linear(5, 5) for name in ("a", "b")}
        twice = Net(
            lambda s, x: s.lif(s.b(s.lif(s.a(x)))), lif=snn.Leaky(0.5, init_hidden=True), **parts
        )
        self.refuses(twice, torch.randn(3, 5), '"lif" (Leaky)', timesteps=STEPS)

    def test_a_module_that_feeds_its_neurons_spikes_back_is_one_layer(self) -> None:
        def loop(net: nn.Module, x: Tensor) -> Tensor:
            spikes, membrane = [torch.zeros_like(x[0])], net.lif.init_leaky()
            for now in x:
                spike, membrane = net.lif(now + net.back(spikes[-1]), membrane)
                spikes.append(spike)
            return torch.stack(spikes[1:])

        block = Net(loop, back=nn.Linear(8, 8), lif=snn.Leaky(0.5, 0.3))
        self.convert(one_layer(block), torch.randn(STEPS, 3, 5), time_axis=0)
        self.assertEqual(self.layers["1"]["recurrent"]["r"]["name"], "1.back")
