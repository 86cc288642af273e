import json
import os
import re
import sys
import tempfile
import unittest
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import rank_program
import spikefit
from harness import ONE_MACHINE, slow
from spikefit._library import describe, library
from support import ROOT, assert_same, run, run_python

HAS_MPI = describe(library.sfit_world_describe, "sfit_world_info", None).built
EXAMPLE = ROOT / "docs/examples/own_loss.py"


def on_three_ranks(*words):
    mpirun = os.environ.get("SPIKEFIT_MPIRUN") or "mpirun"
    flags = ["-n", "3", "--oversubscribe", "--bind-to", "none"]
    return run(mpirun, *flags, sys.executable, *words, **ONE_MACHINE)


def losses_in(done):
    assert done.returncode == 0, done.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


class Alone(unittest.TestCase):
    def test_a_process_without_a_launcher_is_a_world_of_one(self):
        with spikefit.World() as world:
            self.assertEqual((world.rank, world.size, world.local_size), (0, 1, 1))
            self.assertEqual(world.gather([1.5, 2]).tolist(), [[1.5, 2]])
        self.assertRaisesRegex(spikefit.InvalidInput, "left", world.gather, 1)

    def test_the_example_learns(self):
        losses = losses_in(run(sys.executable, EXAMPLE))
        self.assertLess(max(losses[-5:]), losses[0] / 3)

    @unittest.skipIf(HAS_MPI, "this build has MPI")
    def test_a_build_without_mpi_says_how_to_get_one(self):
        launched = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0", "PMIX_RANK": "0"}
        done = run_python("import spikefit; spikefit.World()", **launched)
        self.assertRegex(done.stderr, "Unsupported: .*-Dmpi=enabled")


@unittest.skipUnless(HAS_MPI, "this build has no MPI")
class ThreeRanks(unittest.TestCase):
    def test_every_stage_trains_as_one_rank_does(self):
        with spikefit.World() as world:
            losses, values, _ = rank_program.train(world, "auto")
        with tempfile.TemporaryDirectory() as folder:
            done = on_three_ranks(rank_program.__file__, "train_at_every_stage", folder)
            self.assertEqual(done.returncode, 0, done.stderr)
            kinds = []
            for zero, rank in np.ndindex(4, 3):
                facts = json.loads(Path(folder, f"{zero}-{rank}.json").read_text())
                self.assertEqual(facts["zero"], zero)
                np.testing.assert_allclose(facts["losses"], losses, atol=1e-5)
                with np.load(Path(folder, f"{zero}-{rank}.npz")) as saved:
                    assert_same(dict(saved), values, 1e-5)
                kinds.append(facts["kinds"])
        self.assertLess(kinds[-1]["optimizer"], kinds[0]["optimizer"])

    def test_the_example_gives_the_same_losses(self):
        three = losses_in(on_three_ranks(EXAMPLE, "--zero", "3"))
        np.testing.assert_allclose(
            three[:3], losses_in(run(sys.executable, EXAMPLE))[:3], atol=2e-4
        )
        self.assertLess(max(three[-5:]), three[0] / 3)

    def test_one_ranks_exception_ends_them_all(self):
        done = on_three_ranks(rank_program.__file__, "fail")
        self.assertNotEqual(done.returncode, 0)
        self.assertIn("the loader's own mistake", done.stderr)

    def test_ranks_that_gather_different_shapes_are_told(self):
        done = on_three_ranks(rank_program.__file__, "differ")
        self.assertNotEqual(done.returncode, 0)
        self.assertRegex(done.stderr, "shape of what is gathered")

    @slow
    def test_a_hang_ends_the_job(self):
        done = on_three_ranks(rank_program.__file__, "hang")
        self.assertNotEqual(done.returncode, 0)
        self.assertRegex(done.stdout, "caught: .*rank 1")
        self.assertIn("ending this rank", done.stderr)

    @slow
    @unittest.skipUnless(find_spec("mpi4py"), "mpi4py is not installed")
    def test_the_ranks_of_an_mpi4py_communicator_can_join(self):
        done = on_three_ranks(rank_program.__file__, "join_a_communicator")
        self.assertEqual(done.returncode, 0, done.stderr)
