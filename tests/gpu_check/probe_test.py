"""gpu_probe on the emulator, whose cuDNN shares no code with the probe's reference."""

import subprocess
import sys
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "tools/peers")]

from gpu.measures import judge_candidates  # noqa: E402
from gpu.workplace import FIXTURES, rows_of  # noqa: E402


def probe(*words):
    return rows_of(subprocess.check_output([sys.argv[1], *words], text=True))


class Probe(unittest.TestCase):
    def test_every_kind_of_convolution_matches_the_reference(self):
        models = [FIXTURES / f"{name}.json" for name in ("conv_groups", "transposed_dense")]
        rows = probe("algorithms", "2", "fp32:any", *models)
        self.assertEqual(len({row["pass"] for row in rows if row["chosen"]}), 3)
        self.assertTrue(any("NOT_SUPPORTED" in row["status"] for row in rows))
        self.assertEqual(next(judge_candidates(rows, "fp32"))[0], "passed")

    def test_rounding_to_bf16_is_seen(self):
        rows = probe("algorithms", "2", "bf16:any", FIXTURES / "conv_groups.json")
        self.assertEqual(next(judge_candidates(rows, "bf16"))[0], "passed")
        self.assertEqual(next(judge_candidates(rows, "fp32"))[0], "FAILED")

    def test_graphs_are_counted_once_they_are_in_use(self):
        rows = probe("steps", "2", "fp32:any", FIXTURES / "transposed_dense.json", "6")
        graphs = [row["graphs"] for row in rows if "step" in row]
        self.assertEqual(graphs[0], 0)
        self.assertGreater(graphs[-1], 0)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
