"""SpikingJelly's networks, in both step modes."""

import torch
from safetensors.torch import load_file
from spikingjelly.activation_based import functional, layer, neuron, surrogate
from spikingjelly.activation_based.model import sew_resnet
from support import STEPS, Case, Net, settle_norms
from torch import Tensor, nn


def sew_resnet18(cnf: str = "ADD") -> nn.Module:
    net = sew_resnet.sew_resnet18(
        cnf=cnf,
        spiking_neuron=neuron.IFNode,
        surrogate_function=surrogate.ATan(),
        detach_reset=True,
        num_classes=10,
    )
    functional.set_step_mode(net, "m")
    return net


def repeated(images: Tensor) -> Tensor:
    return images.expand(STEPS, *images.shape)


def run_all_steps(net: nn.Module, images: Tensor) -> Tensor:
    functional.reset_net(net)
    return net(repeated(images)).transpose(0, 1)


def small_net(mode: str) -> nn.Module:
    net = nn.Sequential(
        layer.Conv2d(2, 6, 3, padding=1),
        layer.BatchNorm2d(6),
        neuron.ParametricLIFNode(init_tau=3.0, v_threshold=0.2, v_reset=None),
        layer.MaxPool2d(2),
        layer.Flatten(),
        layer.Dropout(0.25),
        layer.Linear(54, 20),
        neuron.LIFNode(1.5, False, 0.3, -0.1, surrogate.ATan(3.0), detach_reset=True),
        layer.VotingLayer(5),
    )
    functional.set_step_mode(net, mode)
    return net


class SpikingJelly(Case):
    def test_sew_resnet18_converts_trains_and_loads_back(self) -> None:
        net, images = sew_resnet18(), torch.randn(4, 3, 32, 32)
        settle_norms(net, lambda: run_all_steps(net, images))
        result = self.convert(net, repeated(images), time_axis=0)
        self.assertEqual(result.model["input"]["encoding"], "direct")
        self.assertEqual(sum(found["type"] == "add" for found in self.layers.values()), 8)
        self.round_trip(result, net, sew_resnet18(), run_all_steps, images)
        trained = load_file(self.folder / "run/model.safetensors")
        sew_resnet18().load_state_dict(trained, strict=True)

    def test_the_step_mode_decides_the_statistics(self) -> None:
        self.convert(small_net("s"), torch.randn(3, 2, 6, 6), timesteps=STEPS)
        single = self.layers
        result = self.convert(small_net("m"), torch.randn(STEPS, 3, 2, 6, 6), time_axis=0)
        self.assertEqual(result.model["input"]["encoding"], "sequence")
        self.assertEqual(single["1"]["statistics"], "per_step")
        self.assertEqual(self.layers, single | {"1": single["1"] | {"statistics": "all_steps"}})
        self.assertEqual(single["5"]["mask"], "per_sequence")
        self.assertEqual(single["2"]["surrogate"], {"type": "sigmoid", "slope": 4})

    def test_a_class_that_repeats_its_input_and_takes_the_mean(self) -> None:
        net = Net(lambda s, x: s.net(x[None].repeat(3, 1, 1, 1, 1)).mean(0), net=small_net("m"))
        model = self.convert(net, torch.randn(1, 2, 6, 6)).model
        self.assertEqual((model["timesteps"], model["loss"]["over_time"]), (3, "mean"))

    def test_containers_and_batch_first_sequences(self) -> None:
        net = Net(
            lambda s, x: s.fc(s.b(s.a(x.transpose(0, 1))).mean(0)),
            a=layer.SeqToANNContainer(nn.Linear(5, 9), nn.BatchNorm1d(9), nn.ReLU()),
            b=layer.MultiStepContainer(nn.BatchNorm1d(9), neuron.IFNode(0.5), nn.Dropout(0.1)),
            fc=nn.Linear(9, 3),
        )
        self.convert(net, torch.randn(STEPS, STEPS, 5), time_axis=1)
        self.assertEqual(self.layers["a.1"]["statistics"], "all_steps")
        self.assertEqual(self.layers["b.0"]["statistics"], "per_step")
        self.assertEqual(self.layers["b.2"]["mask"], "per_step")

    def test_surrogates_are_known_by_their_gradient(self) -> None:
        for given, expected in [
            (surrogate.PiecewiseQuadratic(2.0), {"type": "triangle", "width": 0.5}),
            (surrogate.Rect(0.5), {"type": "rectangle", "width": 2}),
            (surrogate.SoftSign(2.0), {"type": "fast_sigmoid", "slope": 2}),
        ]:
            net = nn.Sequential(nn.Linear(5, 9), neuron.IFNode(surrogate_function=given))
            self.convert(net, torch.randn(3, 5), timesteps=STEPS)
            self.assertEqual(self.layers["1"]["surrogate"], expected)

    def test_neurons_without_equations_are_all_named(self) -> None:
        net = nn.Sequential(
            nn.Linear(5, 5),
            neuron.MPBNLIFNode(out_features=5),
            neuron.QIFNode(),
            neuron.IFNode(surrogate_function=surrogate.PoissonPass()),
        )
        words = ['"1" (MPBNLIFNode): its step calls', '"3" (IFNode): it draws random numbers']
        self.refuses(net, torch.randn(3, 5), *words, timesteps=STEPS)

    def test_refusals(self) -> None:
        flat = torch.randn(STEPS, 3, 5)
        single = nn.Sequential(nn.Linear(5, 5), neuron.IFNode())
        self.refuses(single, flat, "takes one step's samples", time_axis=0)
        multi = nn.Sequential(nn.Linear(5, 5), neuron.IFNode(step_mode="m"))
        self.refuses(multi, flat[0], "time_axis")
        self.refuses(Net(lambda s, x: s.net(x.flip(0)), net=multi), flat, "that step", time_axis=0)
        reads_v = Net(lambda s, x: [s.net(x), s.net[1].v][1], net=single)
        self.refuses(reads_v, flat[0], "its state is read", timesteps=STEPS)
