"""Converting within a budget: the trace keeps nothing, and the check goes piece by piece."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import snntorch as snn
import torch
from snntorch import surrogate
from spikefit_convert import conversion, convert, pieces
from spikingjelly.activation_based import layer, neuron
from support import STEPS, Case, Net
from torch import nn

MIB = 1 << 20


def leaky(**options):
    return snn.Leaky(0.6, threshold=0.3, init_hidden=True, **options)


def blocks():
    skip = Net(lambda s, x: s.a(x).add_(x), a=nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), leaky()))
    first = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), leaky()
    return nn.Sequential(*first, skip, nn.Conv2d(4, 4, 3), leaky(), nn.Flatten(), nn.Linear(64, 3))


def python(script, *arguments):
    return subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE)


class Pieces(Case):
    def cut_everywhere(self):
        self.enterContext(mock.patch.object(pieces, "FEW_VALUES", 0))
        return self.enterContext(contextlib.redirect_stderr(io.StringIO()))

    def test_each_piece_is_checked_and_named(self):
        progress = self.cut_everywhere()
        self.convert(blocks(), torch.randn(3, 1, 8, 8), timesteps=STEPS, threads=1)
        self.assertIn('piece 2 of 4, "3.a.0" to "3.add"', progress.getvalue())

    def test_a_wrong_setting_is_caught_in_any_piece(self):
        self.cut_everywhere()
        layers_of = conversion.layers_of
        for name, wrong, why in [
            ("3.a.1", {"beta": 0.5}, 'differs from the module at "3.a.1"'),
            ("3.add", {"inputs": ["2", "3.a.1", "2"]}, "outputs differ"),
            ("5", {"surrogate": {"type": "atan", "alpha": 2.1}}, 'most in "4.'),
            ("7", {"frozen": True}, 'most in "7.'),
        ]:

            def spoiled(nodes, name=name, wrong=wrong):
                return [own | wrong if own["name"] == name else own for own in layers_of(nodes)]

            with self.subTest(name), mock.patch.object(conversion, "layers_of", spoiled):
                self.refuses(blocks(), torch.randn(3, 1, 8, 8), why, timesteps=STEPS)

    def test_what_does_not_fit_the_budget_is_reported_as_not_compared(self):
        with contextlib.redirect_stderr(io.StringIO()):
            result = convert(
                blocks(), torch.randn(3, 1, 8, 8), self.folder, timesteps=4, budget="25K"
            )
        self.assertIsNone(result.agreement.gradient_error)
        self.assertRegex(" ".join(result.notes), 'gradients of "0" to "2" were not compared')
        self.refuses(blocks(), torch.randn(3, 1, 8, 8), "budget must be", timesteps=4, budget="2")

    def test_without_the_check_nothing_is_computed_and_no_program_is_needed(self):
        """These activations would take 150 GiB."""
        parts = layer.Conv2d(1, 2048, 1, step_mode="m"), neuron.LIFNode(step_mode="m")
        net = Net(
            lambda s, x: s.a(x[None].repeat(9, 1, 1, 1, 1)).unbind()[-1], a=nn.Sequential(*parts)
        )
        result = convert(
            net, torch.randn(1, 1, 1024, 1024), self.folder, check=False, spikefit="none"
        )
        self.assertEqual((result.agreement, result.model["timesteps"]), (None, 9))
        self.assertIn("not checked", str(result))

    def test_a_deep_network_converts_in_the_memory_of_a_piece(self):
        """Trained in PyTorch, its two samples would keep 1.1 GiB."""
        script = """if True:
            import resource, sys, torch, snntorch as snn
            from spikefit_convert import convert
            from torch import nn

            def peak_after(depth, size):
                net = nn.Sequential()
                for _ in range(depth):
                    net.extend([nn.Conv2d(8, 8, 1), snn.Leaky(0.5, init_hidden=True)])
                example = torch.randn(2, 8, size, size)
                found = convert(net, example, sys.argv[1], timesteps=8, threads=1, overwrite=True)
                assert found.agreement.gradient_error is not None
                return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

            print(-peak_after(1, 4) + peak_after(16, 256))"""
        self.assertLess(int(python(script, self.folder).communicate()[0]), 512 * MIB)

    def test_a_module_that_looks_at_values_is_run_on_the_example(self):
        def body(net, x):
            net.rate = net.fc(x).mean().item()
            return net.fc(x) if x.isfinite().all() else x

        result = self.convert(Net(body, fc=nn.Linear(6, 2)), torch.randn(3, 6))
        self.assertIn("one path was kept", result.notes[0])

    def test_a_dict_and_parts_in_eval_mode(self):
        chain = nn.Sequential(
            nn.Linear(6, 9), nn.BatchNorm1d(9).eval(), nn.Dropout().eval(), leaky()
        )
        net = Net(lambda s, x: {"spikes": s.chain(x), "input": x}, chain=chain)
        self.refuses(net, torch.randn(4, 6), "output='spikes' or output='input'", timesteps=STEPS)
        self.convert(net, torch.randn(4, 6), timesteps=STEPS, output="spikes")
        self.assertEqual(list(self.layers), ["chain.0", "chain.1", "chain.3"])
        self.assertEqual(self.layers["chain.1"]["statistics"], "running")
        chain[0].bias.requires_grad_(False)
        self.refuses(net, torch.randn(4, 6), "only some", timesteps=STEPS, output="spikes")

    def test_a_sigmoid_surrogate_that_overflows_is_still_compared(self):
        net = nn.Sequential(nn.Linear(6, 30), leaky(spike_grad=surrogate.sigmoid()))
        example = 4 * torch.randn(8, 6)
        net(example).sum().backward()
        self.assertTrue(net[0].weight.grad.isnan().any())
        self.assertIn("gives NaN", self.convert(net, example, timesteps=STEPS).notes[0])

    def test_an_snntorch_before_0_8_is_refused_with_the_layer_that_matches(self):
        old = leaky()
        del old.reset_delay, old.state_function
        words = "before 0.8", '"type": "lif", "tau": 1 / (1 - beta)'
        self.refuses(
            nn.Sequential(nn.Linear(6, 3), old), torch.randn(3, 6), *words, timesteps=STEPS
        )

    def test_inside_a_launched_process(self):
        slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1"}
        slurm |= {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}
        for launch in (slurm, {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}):
            with mock.patch.dict(os.environ, launch):
                self.convert(blocks(), torch.randn(3, 1, 8, 8), timesteps=STEPS)

    def test_a_killed_conversion_leaves_nothing_and_older_leftovers_go(self):
        (self.folder / ".convert-abcd1234").mkdir()
        script = """if True:
            import sys, time, torch
            from spikefit_convert import check, convert

            check.Checker.check = lambda *_: print(flush=True) or time.sleep(600)
            convert(torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.randn(2, 2), sys.argv[1])"""
        with python(script, self.folder) as child:
            child.stdout.readline()
            during = [path.name for path in self.folder.iterdir()]
            child.send_signal(signal.SIGKILL)
        self.assertEqual(len(during), 1)
        self.assertNotIn(".convert-abcd1234", during)
        deadline = time.monotonic() + 60
        while any(self.folder.iterdir()) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assertEqual(list(self.folder.iterdir()), [])
