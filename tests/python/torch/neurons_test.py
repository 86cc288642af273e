"""Any neuron under spikefit.compile: the libraries' classes, and those that papers write."""

import json
import sys
import warnings
from pathlib import Path

import snntorch as snn
import spikefit
import torch
import written_neurons as written
from harness import slow
from networks import STEPS
from spikingjelly.activation_based import layer, neuron
from support import FRAMES, IMAGES, Case
from torch import nn
from written_neurons import Around

sys.path.append(str(Path(__file__).resolve().parents[3] / "tools/peers"))

import neuron_classes
import neuron_table


def step_by_step(cell, x):
    getattr(cell, "clear", list)()
    return torch.stack([cell(now) for now in x])


def passing_the_state(cell, x):
    membrane, spikes = torch.zeros_like(x[0]), []
    for now in x:
        membrane, spike = cell(now, membrane)
        spikes.append(spike)
    return torch.stack(spikes)


def layers_of(net):
    return {own["name"]: own for own in json.loads(net.plan.source.json)["layers"]}


class Written(Case):
    def trains(self, module, kind, shape=FRAMES):
        net, judge = self.compiled(module, shape, time_axis=0, check=True)
        self.assertEqual(layers_of(net)["cell"]["type"], kind)
        self.train(net, judge, shape, steps=2)
        return net

    def test_a_step_that_equals_a_built_in_neuron_becomes_one(self):
        self.trains(Around(written.Looped()), "leaky")
        self.trains(Around(written.Passed(), passing_the_state), "leaky")

    def test_one_that_differs_only_far_from_its_threshold_does_not(self):
        class Floored(neuron.SimpleLIFNode):
            def neuronal_charge(self, x):
                super().neuronal_charge(x)
                self.v = torch.where(self.v > -50, self.v, -50)

        net, judge = self.compiled(Around(Floored(2.0, True, step_mode="m")), FRAMES, time_axis=0)
        self.assertEqual(layers_of(net)["cell"]["type"], "neuron")
        self.step(net, judge, torch.randn(FRAMES))

    def test_states_in_attributes_with_parameters_for_each_channel(self):
        net = self.trains(Around(written.Adaptive(4), step_by_step), "neuron")
        self.assertIn("cell", net.firing_rates)

    def test_constants_for_each_step(self):
        self.trains(Around(written.Scheduled(STEPS, 4)), "neuron")

    def test_a_step_that_changes_late_in_a_long_sequence(self):
        class Tiring(nn.Module):
            def clear(self):
                self.membrane, self.steps = 0, 0

            def advance(self, x):
                self.membrane = 0.5 * self.membrane + x * (0.75 if self.steps < 18 else 0.25)
                self.steps += 1
                return written.fire(self.membrane)

        class AllAtOnce(Tiring):
            def forward(self, x):
                self.clear()
                return torch.stack([self.advance(now) for now in x])

        class OneByOne(Tiring):
            forward = Tiring.advance

        shape = (20, *FRAMES[1:])
        self.step(*self.compiled(Around(AllAtOnce()), shape, time_axis=0), torch.randn(shape))
        with self.refuses('"cell"', "step 18 is unlike"):
            self.compiled(Around(OneByOne(), step_by_step), shape, time_axis=0)

    def test_integer_spikes_with_the_samples_first(self):
        module = Around(written.Integer(), lambda cell, x: cell(x.transpose(0, 1)).transpose(0, 1))
        self.trains(module, "neuron")

    def test_neurons_that_are_only_lines_in_a_loop(self):
        net, judge = self.compiled(written.Inline(5), IMAGES, check=True)
        kinds = [own["type"] for name, own in layers_of(net).items() if name.endswith(".neuron")]
        self.assertEqual(kinds, ["leaky", "neuron", "neuron"])
        self.train(net, judge, IMAGES, steps=2)

    def test_a_state_that_would_be_carried_into_a_call_is_refused(self):
        module = Around(written.Adaptive(4), lambda cell, x: torch.stack([cell(now) for now in x]))
        net, x = self.compiled(module, FRAMES, time_axis=0)[0], torch.randn(FRAMES)
        first = net(x)
        with self.refuses('"cell" has not been reset'):
            net(x)
        net.cell.clear()
        self.assertTrue(torch.equal(net(x), first))

    def test_a_changed_setting_takes_effect_in_its_own_neuron_alone(self):
        cells = [snn.Alpha(0.9, 0.5, 0.2, init_hidden=True) for _ in range(2)]
        module = nn.Sequential(nn.Linear(6, 9), cells[0], nn.Linear(9, 9), cells[1])
        net = self.compiled(module, (5, 6), timesteps=STEPS)[0]
        cells[1].threshold.fill_(0.375)
        net(torch.randn(5, 6))
        self.assertEqual(["0.375" in str(layers_of(net)[name]) for name in "13"], [False, True])

    def test_what_is_no_neuron_is_refused_with_the_reason(self):
        class Clipped(written.Rectangle):
            @staticmethod
            def backward(_, incoming):
                return incoming.clamp(-1, 1)

        class Stepping(nn.Module):
            def __init__(self, step):
                super().__init__()
                self.step = step

            def forward(self, x):
                membranes = [torch.zeros_like(x[0])]
                for t, now in enumerate(x):
                    membranes.append(self.step(t, membranes[-1] + written.fire(now)))
                return torch.stack(membranes[1:])

        for step, why in [
            (lambda _, v: Clipped.apply(v), "not the incoming gradient times a slope"),
            (lambda _, v: v - v.mean(1, keepdim=True), "calls mean"),
            (lambda _, v: v.roll(1, 1), "mixes neurons"),
            (lambda t, v: v.sin() if t % 2 else v.cos(), "the same at every step"),
            (lambda _, v: v + torch.randn_like(v), "random numbers"),
        ]:
            with self.subTest(why), self.refuses('"cell"', why):
                spikefit.compile(Around(Stepping(step)), torch.empty(FRAMES), time_axis=0)


class OfTheLibraries(Case):
    def test_a_few_classes_in_a_pytorch_loop(self):
        names = {"Alpha", "ILIFNode", "GatedLIFNode", "PSN", "LIFRefracCell", "LSNNRecurrent"}
        for entry in (own for own in neuron_classes.neuron_classes() if own.name in names):
            with self.subTest(entry.name):
                self.assertLessEqual(neuron_table.parity(entry), neuron_table.PARITY)
            names.remove(entry.name)
        self.assertEqual(names, set())

    def test_values_for_each_neuron_keep_the_built_in_layer(self):
        options = {"threshold": torch.rand(4, 1, 1), "learn_beta": True, "init_hidden": True}
        module = Around(snn.Leaky(torch.rand(4, 4, 4), **options), step_by_step)
        net, judge = self.compiled(module, FRAMES, time_axis=0)
        self.assertEqual(layers_of(net)["cell"]["type"], "leaky")
        self.train(net, judge, FRAMES, steps=2)
        cell = neuron.ParametricLIFNode(v_threshold=0.3, step_mode="m")
        cell.w = nn.Parameter(torch.randn(4, 1, 1))
        net, judge = self.compiled(Around(cell), FRAMES, time_axis=0)
        self.assertEqual(layers_of(net)["cell"]["type"], "plif")
        self.train(net, judge, FRAMES, steps=2)

    def test_a_class_that_loops_over_fewer_steps_than_a_probe_has(self):
        module, shape = Around(neuron.GatedLIFNode(4, inplane=4)), (4, *FRAMES[1:])
        self.step(*self.compiled(module, shape, time_axis=0), torch.randn(shape))

    def test_recurrent_containers_and_convolutions(self):
        inner = [neuron.LIFNode(v_threshold=0.2) for _ in range(2)]
        for cell in [
            layer.LinearRecurrentContainer(inner[0], 8, 8, step_mode="m"),
            layer.ElementWiseRecurrentContainer(inner[1], lambda y, x: x - y, step_mode="m"),
        ]:
            module, shape = nn.Sequential(nn.Linear(6, 8), cell, nn.Linear(8, 3)), (STEPS, 5, 6)
            self.train(*self.compiled(module, shape, time_axis=0), shape, steps=2)
        cell = snn.RLeaky(0.5, conv2d_channels=4, kernel_size=3, init_hidden=True)
        self.train(*self.compiled(Around(cell, step_by_step), FRAMES, time_axis=0), FRAMES, steps=2)

    @slow
    def test_the_table_in_the_docs_is_true(self):
        warnings.simplefilter("ignore")
        written_tables = neuron_table.PAGE.read_text("utf-8").partition(neuron_table.MARK)[2]
        self.maxDiff = None
        self.assertEqual(neuron_table.tables(), written_tables)
