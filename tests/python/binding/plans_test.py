import json
import pickle
import unittest

import numpy as np
import spikefit
from spikefit import _files
from support import SMALL, run, small_plan

FASHION = spikefit.Model("fashion")


def memplan(*flags):
    return run(_files.program("memplan"), "fashion", *flags).stdout


class Plans(unittest.TestCase):
    def test_its_attributes_are_memplans_json(self):
        plan = spikefit.Plan(FASHION, card="v100-32gb", budget="4GiB", batch=512, ranks=2)
        flags = "--card", "v100-32gb", "--budget", "4GiB", "--batch", "512", "--ranks", "2"
        printed = json.loads(memplan(*flags, "--json"))
        # The command also counts its own process's memory on the host, and has flags to suggest.
        for key in printed.keys() - {"command", "assumed", "host_peak_bytes", "stages", "threads"}:
            rounded = isinstance(printed[key], float)
            compare = self.assertAlmostEqual if rounded else self.assertEqual
            compare(getattr(plan, key), printed[key], msg=key)
        self.assertLessEqual(printed.keys(), set(dir(plan)))
        self.assertEqual(str(plan).splitlines()[0], memplan(*flags).splitlines()[0])
        self.assertIn("Memory at the peak", str(plan))
        self.assertTrue(plan.to_dict(schedule=True)["ops"])
        self.assertFalse(hasattr(plan, "peak_byte"))

    def test_a_budget_is_a_size_or_bytes_or_min(self):
        for budget in ["32MiB", "32 mb", 2**25, float(2**25), np.int64(2**25)]:
            self.assertEqual(small_plan(budget=budget).budget_bytes, 2**25)
        least = spikefit.Plan(FASHION, budget="min", batch=64)
        self.assertEqual(least.peak_bytes, least.min_peak_bytes)
        self.assertLess(least.peak_bytes, least.replace(budget="1GiB").peak_bytes)

    def test_the_default_budget_leaves_what_is_asked(self):
        whole = small_plan(budget=None, free_bytes="8GiB").budget_bytes
        less = small_plan(budget=None, free_bytes="8GiB", spare_bytes="2GiB")
        self.assertTrue(6 * 2**30 < whole <= 8 * 2**30)
        self.assertTrue(4 * 2**30 < less.budget_bytes <= 6 * 2**30)
        self.assertIn(f"budget={spikefit.format_size(less.budget_bytes)}", str(less))

    def test_the_largest_batch_fits_and_the_next_does_not(self):
        plan = spikefit.Plan(FASHION, budget="8MiB", batch="max", threads=1)
        self.assertTrue(plan.fits and plan.batch == plan.max_batch > 1)
        self.assertFalse(plan.replace(batch=plan.batch + 1).fits)

    def test_what_does_not_fit_says_what_would(self):
        plan = spikefit.Plan(FASHION, budget="8MiB", batch=4096, threads=1, fixed=["ranks"])
        self.assertFalse(plan.fits)
        with self.assertRaises(spikefit.DoesNotFit) as caught:
            spikefit.Net(plan)
        error = pickle.loads(pickle.dumps(caught.exception))
        self.assertTrue(plan.replace(budget=error.min_budget).fits)
        self.assertFalse(plan.replace(budget=error.min_budget - 1).fits)
        changes = {remedy.change: remedy for remedy in error.remedies}
        self.assertNotIn("ranks", changes)
        self.assertTrue(plan.replace(batch=int(changes["batch"].value)).fits)
        self.assertIn(changes["batch"].setting, str(error))
        self.assertIs(caught.exception.plan, plan)

    def test_the_callers_memory_may_depend_on_the_step(self):
        plan = small_plan(batch="max", process_bytes=lambda batch, steps: batch * steps * 2**20)
        self.assertEqual((plan.batch, plan.reserve_bytes), (10, 30 * 2**20))
        self.assertRaises(ZeroDivisionError, small_plan, process_bytes=lambda *_: 1 // 0)

    def test_it_can_be_pickled(self):
        plan = small_plan(precision="bf16")
        self.assertEqual(pickle.loads(pickle.dumps(plan)).to_dict(), plan.to_dict())

    def test_mistakes_are_named(self):
        for options, words in [
            ({"budget": 2}, "in bytes"),
            ({"budget": 1.5}, "in bytes"),
            ({"budget": "lots"}, "lots"),
            ({"budget": True}, "give a size"),
            ({"batch": 0}, "batch is 0"),
            ({"batch": -1}, "batch"),
            ({"batch": 2**64 + 3}, "out of range"),
            ({"batch": 2.5}, "batch cannot be 2.5"),
            ({"threads": "max"}, "must be a number"),
            ({"precision": "half"}, "fp32, bf16, fp16"),
            ({"zero": 4}, "auto, 0, 1, 2, 3"),
            ({"card": "v99"}, "v99"),
        ]:
            with self.subTest(options), self.assertRaisesRegex(spikefit.InvalidInput, words):
                small_plan(**options)
        with self.assertRaisesRegex(spikefit.InvalidInput, "spikefit.Model"):
            spikefit.Plan(SMALL)


class Machine(unittest.TestCase):
    def test_devices_and_cards_are_described(self):
        cpu = spikefit.describe_device("cpu")
        self.assertTrue(
            cpu.usable and cpu.count >= 1 and 0 < cpu.available_bytes <= cpu.total_bytes
        )
        gpu = spikefit.describe_device("cuda")
        self.assertEqual(gpu.usable, gpu.problem == "")
        self.assertIn("v100-32gb", [card.name for card in spikefit.cards()])
        self.assertEqual(spikefit.nearest_card("Tesla V100-SXM2-32GB", 32 * 2**30), "v100-32gb")
        self.assertEqual(spikefit.parse_size("1.5GiB"), 3 * 2**29)
