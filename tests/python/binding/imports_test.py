"""What importing loads, and living in one process with PyTorch."""

import re
import unittest
from importlib.util import find_spec

import spikefit
from support import ROOT, run_python

TRAIN = """
import numpy, spikefit
net = spikefit.Net(spikefit.Plan(spikefit.Model("fashion"), budget="64MiB", threads=2))
images = numpy.random.default_rng(0).random((8, 1, 28, 28), numpy.float32)
print([net.train(images, range(8)).loss for _ in range(2)])
"""
USE_PYTORCH = """
import torch
torch.set_num_threads(2)
assert torch.nn.functional.conv2d(torch.ones(8, 8, 64, 64), torch.ones(8, 8, 3, 3)).mean() == 72
"""
COUNT = """
import os
print("threads", len(os.listdir("/proc/self/task")))
"""
TRAIN_ON_TENSORS = "print(net.train(torch.from_numpy(images), torch.arange(8)).loss)"


class Imports(unittest.TestCase):
    def test_pytorch_is_left_alone(self):
        done = run_python(
            TRAIN + "from spikefit import *\nimport sys\nassert 'torch' not in sys.modules"
        )
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_without_pytorch_compile_says_so(self):
        done = run_python("import sys, spikefit\nsys.modules['torch'] = None\nspikefit.compile")
        self.assertIn("spikefit.compile needs PyTorch", done.stderr)

    def test_the_version_is_the_projects(self):
        version = re.search(r"  version: '(.*)'", (ROOT / "meson.build").read_text())[1]
        self.assertEqual(spikefit.__version__, version)

    @unittest.skipUnless(find_spec("torch"), "PyTorch is not installed")
    def test_either_may_come_first_and_they_share_one_team_of_threads(self):
        printed = []
        for first, second in [(USE_PYTORCH, TRAIN), (TRAIN, USE_PYTORCH)]:
            done = run_python("import numpy" + first + COUNT + second + COUNT + TRAIN_ON_TENSORS)
            self.assertEqual(done.returncode, 0, done.stderr)
            printed.append(done.stdout.splitlines())
        (pytorch_alone, *ours_second), (losses, _, *ours_first) = printed
        self.assertEqual(ours_second, [losses, *ours_first])
        # A second runtime would have started a thread of its own.
        self.assertEqual(ours_second[1], pytorch_alone)
