"""A compiled module among threads, signals and other processes, and the example script."""

import contextlib
import io
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import spikefit
import torch
from harness import slow
from networks import Residual
from spikingjelly.activation_based import functional, layer, neuron
from support import FRAMES, Case, reset
from torch import nn

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]


def fashion_folder():
    script = 'source "$1/tools/lib/fashion.sh" && need_fashion >&2 && printf %s "$fashion"'
    found = subprocess.run(
        ["bash", "-c", script, "test", ROOT], stdout=subprocess.PIPE, check=False
    )
    return found.stdout.decode() if found.returncode == 0 else None


class Threads(Case):
    def test_another_thread_runs_during_a_pass_and_ctrl_c_stops_it(self):
        blocks = [(layer.Conv2d(64, 64, 3, padding=1), neuron.IFNode()) for _ in range(12)]
        module = nn.Sequential(*(part for block in blocks for part in block), layer.BatchNorm2d(64))
        functional.set_step_mode(module, "m")
        x = torch.randn(4, 8, 64, 48, 48)
        net = spikefit.compile(module, x, time_axis=0, check=False)
        workplace, finished = net._spikefit.workplace, threading.Event()

        def interrupt():
            """Only while the library holds the net, which it could not see without the GIL."""
            while not finished.wait(0.001):
                if workplace._net is not None and workplace._net._runner._busy.locked():
                    time.sleep(0.02)
                    return os.kill(os.getpid(), signal.SIGINT)
            return None

        self.addCleanup(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        thread = threading.Thread(target=interrupt)
        thread.start()
        try:
            self.assertRaises(KeyboardInterrupt, net, x)
        finally:
            finished.set()
            thread.join()
        # The norm comes last, so the pass was stopped and did not merely end.
        self.assertFalse(module[-1].running_mean.any() or module[-1].num_batches_tracked)
        self.assertTrue(net(x[:, :1]).isfinite().all())

    def test_pytorchs_threads_and_rounding_are_left_as_they_were(self):
        net, _ = self.compiled(Residual(), FRAMES, time_axis=0, threads=2)
        net(torch.randn(FRAMES)).sum().backward()
        self.assertEqual((net.plan.threads, torch.get_num_threads()), (2, 1))
        self.assertGreater(float(torch.tensor(1e-38) / 4), 0)

    def test_inference_mode_and_checkpointing(self):
        net, judge = self.compiled(Residual(), FRAMES, time_axis=0)
        with torch.inference_mode():
            x = torch.randn(FRAMES)
            self.assert_same_results(net.eval()(x), judge.eval()(x.double()))

        def checkpointed(module):
            def run(x):
                reset(module)
                return module(x)

            x = torch.randn(FRAMES, generator=torch.Generator().manual_seed(0))
            x = x.to(next(module.parameters()).dtype)
            torch.utils.checkpoint.checkpoint(run, x, use_reentrant=False).square().sum().backward()

        checkpointed(net.train())
        checkpointed(judge.train())
        self.assert_same_gradients(net, judge)


class Processes(Case):
    def test_ddp_and_zero_redundancy_under_torchrun(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", HERE / "worker.py"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=900, check=False
        )
        self.assertEqual(done.returncode, 0, done.stderr[-5000:])
        self.assertEqual(sorted(re.findall(r"rank (\d) agrees", done.stdout)), ["0", "1"])


class Example(Case):
    def accuracy(self, *flags):
        folder = fashion_folder()
        if folder is None:
            self.skipTest("Fashion-MNIST cannot be had")
        script, printed = str(ROOT / "docs/examples/fashion.py"), io.StringIO()
        with mock.patch("sys.argv", [script, folder, *flags]), contextlib.redirect_stdout(printed):
            runpy.run_path(script, run_name="__main__")
        return float(re.findall(r"accuracy ([\d.]+)%", printed.getvalue())[-1])

    def test_it_learns_from_a_few_thousand_images(self):
        self.assertGreater(self.accuracy("--limit=3000"), 70)

    @slow
    def test_an_epoch(self):
        self.assertGreater(self.accuracy(), 87)
