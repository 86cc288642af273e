"""Results, gradients and statistics against the uncompiled module, over several steps."""

import itertools

import snntorch as snn
import snntorch.functional as SF
import torch
from harness import slow
from networks import STEPS, Net, Residual, SnnTorchNet, norse_net, step_net
from norse.torch import LIBoxCell
from spikingjelly.activation_based import functional, layer, neuron
from spikingjelly.activation_based.model import sew_resnet
from support import FRAMES, IMAGES, Case, labels_for
from torch import nn
from torch.nn import functional as F

BUDGETS = ("1GiB", "min")
LABELS = labels_for(5)


def in_own_precision(loss, results):
    """snnTorch makes its targets and totals in float32, which MSE's backward will not mix."""
    return loss(results.float(), LABELS).sum()


SNNTORCH_LOSSES = {
    "ce_rate": lambda r, _: in_own_precision(SF.ce_rate_loss(), r[0]),
    "ce_count": lambda r, _: in_own_precision(SF.ce_count_loss(), r[0]),
    "ce_max_membrane": lambda r, _: in_own_precision(SF.ce_max_membrane_loss(), r[1]),
    "mse_count": lambda r, _: in_own_precision(SF.mse_count_loss(0.8, 0.2), r[0]),
    "mse_membrane": lambda r, _: in_own_precision(SF.mse_membrane_loss(), r[1]),
    "mse_temporal": lambda r, _: in_own_precision(SF.mse_temporal_loss(), r[0]),
    "ce_temporal": lambda r, _: in_own_precision(SF.ce_temporal_loss(), r[0] * 1),
    "l1_rate_sparsity": lambda r, _: SF.l1_rate_sparsity(0.1)(r[0]),
}


def tet(steps, _):
    each = F.cross_entropy(steps.flatten(0, 1), LABELS.repeat(len(steps)))
    return 0.95 * each + 0.05 * F.mse_loss(steps, torch.ones_like(steps))


def norse_steps(net, frames):
    state, outputs = None, []
    for frame in frames:
        output, state = net(frame, state)
        outputs.append(output)
    return torch.stack(outputs)


class Parity(Case):
    def test_each_loss_of_snntorch(self):
        for budget in BUDGETS:
            net, judge = self.compiled(SnnTorchNet(), IMAGES, budget=budget, check=True)
            start = {key: value.clone() for key, value in net.state_dict().items()}
            for name, loss in SNNTORCH_LOSSES.items():
                with self.subTest(name, budget=budget):
                    net.load_state_dict(start)
                    judge.load_state_dict(start)
                    self.train(net, judge, IMAGES, loss)

    def test_spikingjelly_with_tet(self):
        for budget in BUDGETS:
            net, judge = self.compiled(Residual(), FRAMES, time_axis=0, budget=budget, check=True)
            self.assertEqual(net.plan.forward_passes > 1, budget == "min")
            self.train(net, judge, FRAMES, tet)

    def test_norse_a_step_a_call_on_a_sequence(self):
        for budget in BUDGETS:
            module = norse_net()
            options = {"time_axis": 0, "timesteps": STEPS, "budget": budget, "check": True}
            net, judge = self.compiled(module, FRAMES, **options)
            first = Net(lambda s, x: s.net(x)[0], net=net)
            self.train(first, Net(lambda s, x: norse_steps(s.net, x), net=judge), FRAMES, tet)

    def test_a_relu_that_the_cell_applies(self):
        """After a norm, after a leaky integrator, and after a norm whose own value is wanted."""

        def forward(s, frames):
            state, outputs = None, []
            for frame in frames:
                membrane, state = s.leak(s.conv(s.first(frame)), state)
                normal = s.norm(membrane.relu())
                outputs.append(torch.cat([normal, normal.relu()], 1))
            return torch.stack(outputs)

        for budget in BUDGETS:
            first = nn.Sequential(nn.Conv2d(2, 19, 3, bias=False), nn.BatchNorm2d(19), nn.ReLU())
            parts = {"conv": nn.Conv2d(19, 16, 1), "leak": LIBoxCell(), "norm": nn.BatchNorm2d(16)}
            module = Net(forward, first=first, **parts)
            self.train(*self.compiled(module, FRAMES, time_axis=0, budget=budget), FRAMES)

    def test_a_rate_regulariser(self):
        for budget in BUDGETS:
            net, judge = self.compiled(Residual(), FRAMES, time_axis=0, budget=budget)
            judge.firing_rates = {}
            for name in ("stem.2", "block.2"):

                def record(_, __, spikes, name=name, judge=judge):
                    judge.firing_rates[name] = spikes.mean()

                judge.get_submodule(name).register_forward_hook(record)

            def loss(steps, net):
                rates = net.firing_rates
                self.assertEqual(list(rates), ["stem.2", "block.2"])
                return tet(steps, net) + 5 * sum((rate - 0.5) ** 2 for rate in rates.values())

            self.train(net, judge, FRAMES, loss)
            self.step(net, judge, torch.randn(FRAMES), lambda _, net: net.firing_rates["stem.2"])
            self.assertIsNone(net.block[0].weight.grad)

    def test_a_step_module_runs_all_steps_and_stacks(self):
        net, judge = self.compiled(step_net(), (5, 6), timesteps=STEPS, check=True)
        self.train(net, judge, (5, 6), run=lambda net, x: torch.stack([net(x) for _ in range(4)]))
        self.assertEqual(net[1].num_batches_tracked, 3 * STEPS)

    def test_a_norm_that_runs_once_before_the_loop(self):
        def body(net, x):
            return net.fc(net.lif(net.stem(x)[None].repeat(STEPS, 1, 1))).mean(0)

        stem = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9))
        module = Net(body, stem=stem, lif=neuron.IFNode(step_mode="m"), fc=nn.Linear(9, 3))
        self.train(*self.compiled(module, (5, 6), check=True), (5, 6))

    def test_results_of_every_form(self):
        def body(net, x):
            mem, spikes, membranes = net.lif.init_leaky(), [], []
            current = net.fc(x)
            for _ in range(STEPS):
                spike, mem = net.lif(current, mem)
                spikes.append(spike)
                membranes.append(mem)
            stacked = torch.stack(membranes)
            return {
                "list": spikes,
                "nested": (torch.stack(spikes, 1), [sum(spikes) / STEPS, mem], None, "label"),
                "reduced": [stacked.max(0).values, stacked[1:3].sum(0), 0.5 * stacked.flip(0)],
                "joined": torch.cat(spikes),
                "current": current.view(-1, 2, 4),
            }

        module = Net(body, fc=nn.Linear(6, 8), lif=snn.Leaky(0.7, 0.3))
        for budget in BUDGETS:
            net, judge = self.compiled(module, (5, 6), budget=budget, check=True)
            self.train(net, judge, (5, 6))
            self.step(net, judge, torch.randn(1, 6))
            net.zero_grad()
        self.assertEqual(net(torch.randn(3, 6))["nested"][2:], (None, "label"))

    @slow
    def test_every_loss_on_every_library_with_threads_and_frozen_parts(self):
        def both(results):
            """The losses read spikes and membranes, and these networks give one tensor."""
            return results, results

        libraries = [
            (Residual, {"time_axis": 0}, None),
            (lambda: Net(norse_lifted, net=norse_net()), {"time_axis": 0}, None),
        ]
        names = [name for name in SNNTORCH_LOSSES if "temporal" not in name]
        for (make, options, run), budget, name in itertools.product(libraries, BUDGETS, names):
            with self.subTest(name, budget=budget):
                torch.manual_seed(1)
                module = make()
                next(module.parameters()).requires_grad_(name != "ce_count")
                net, judge = self.compiled(module, FRAMES, budget=budget, threads=2, **options)
                loss = SNNTORCH_LOSSES[name]
                self.train(net, judge, FRAMES, lambda r, n, loss=loss: loss(both(r), n), run, 5)

    @slow
    def test_spikingjellys_own_resnet_passes_the_check_in_pieces(self):
        module = sew_resnet.sew_resnet18(cnf="ADD", spiking_neuron=neuron.IFNode, num_classes=4)
        functional.set_step_mode(module, "m")
        net, _ = self.compiled(module, (2, 4, 3, 64, 64), time_axis=0, check=True)
        net(torch.randn(2, 4, 3, 64, 64)).mean().backward()
        self.assertTrue(all(parameter.grad.any() for parameter in net.parameters()))

    def test_a_batch_first_sequence_with_dropout_in_eval_mode(self):
        def body(net, x):
            return net.chain(x.transpose(0, 1)).transpose(0, 1)

        chain = nn.Sequential(layer.Linear(6, 9), neuron.LIFNode(), layer.Dropout(0.5).eval())
        functional.set_step_mode(chain, "m")
        net, judge = self.compiled(Net(body, chain=chain), (5, STEPS, 6), time_axis=1, check=True)
        self.step(net, judge, 6 * torch.randn(5, STEPS, 6))


def norse_lifted(net, frames):
    return norse_steps(net.net, frames)
