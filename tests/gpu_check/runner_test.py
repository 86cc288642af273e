"""tools/gpu-check's runner, on shell commands and a pretend GoogleTest program."""

import contextlib
import io
import math
import os
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import unittest
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path[:0] = [str(ROOT / "tools"), str(ROOT / "tools/peers")]
os.environ["PATH"] = f"{HERE / 'stand_ins'}:{os.environ['PATH']}"

from gpu import pack, preparation, suites  # noqa: E402
from gpu.archive import Archive  # noqa: E402
from gpu.report import Check, Report, Stage  # noqa: E402
from gpu.runner import Runner  # noqa: E402
from gpu.workplace import Workplace  # noqa: E402

# A test's name says what it does. As on a card, a failure spoils the rest of its process.
PRETEND_TESTS = r"""
verdict='      OK'
for name in $(echo "${3#*=}" | tr : ' '); do
    echo "[ RUN      ] $name"
    case $name in
    *.crashes) kill -SEGV $$ ;;
    *.hangs) sleep 60 ;;
    *.fails) verdict=' FAILED ' ;;
    *.skips*) echo "[  SKIPPED ] $name (0 ms)" && continue ;;
    esac
    echo "[ $verdict ] $name (0 ms)"
done
[ "$verdict" = '      OK' ] && exit "${STATUS:-0}"
"""


def is_running(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class InFolder(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        (self.folder / "logs").mkdir()
        self.runner = Runner(self.folder / "logs")


class Stages(InFolder):
    def setUp(self):
        super().setUp()
        self.archive = Archive(self.folder, {"sources": ROOT})

    def check(self, script, seconds=30):
        def run():
            yield "passed", self.runner.run(["sh", "-c", script]).strip()

        return Check("script", seconds, run)

    def run_checks(self, *checks, end=math.inf, rehearsal=False):
        report = Report(self.runner, self.archive, rehearsal, 1, end)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = report.run({"stage": Stage("", checks)})
        return status, printed.getvalue()

    def archived(self, name):
        with tarfile.open(self.archive.path) as archive:
            self.assertEqual({(entry.uid, entry.uname) for entry in archive}, {(0, "")})
            return archive.extractfile(f"{self.archive.name}/{name}").read().decode()

    def assert_ends(self, process):
        deadline = time.monotonic() + 10
        while is_running(process) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.assertFalse(is_running(process))

    def test_a_pass_is_printed_and_archived(self):
        status, printed = self.run_checks(self.check("echo $((6 * 7))"))
        self.assertEqual(status, 0)
        self.assertRegex(printed, "passed +script: 42")
        self.assertRegex(self.archived("summary.txt"), "passed +script: 42")
        self.assertIn("\n42\n[status 0", self.archived("stage.log"))

    def test_no_failure_costs_a_later_check(self):
        def confused():
            yield "measured", "a figure"
            raise KeyError("seconds")

        silent = Check("silent", 1, lambda: iter([]))
        checks = self.check("kill -SEGV $$"), Check("confused", 1, confused), silent
        status, printed = self.run_checks(*checks, self.check("echo later"))
        self.assertEqual(status, 1)
        self.assertRegex(
            printed, "(?s)FAILED +script: signal 11.*a figure.*KeyError.*nothing.*later"
        )
        self.assertIn("Traceback", self.archived("checker.log"))

    def test_a_limit_ends_a_command_with_its_children(self):
        hangs = self.check(f"sleep 60 & echo $! | tee {self.folder}/child; wait", seconds=1)
        status, printed = self.run_checks(hangs, self.check("echo later"))
        child = (self.folder / "child").read_text()
        self.assertEqual(status, 1)
        self.assertRegex(printed, "(?s)OUT OF TIME.*passed +script: later")
        self.assertIn(f"\n{child}[status -9", self.archived("stage.log"))
        self.assert_ends(int(child))

    def test_nothing_starts_after_the_whole_limit(self):
        status, printed = self.run_checks(self.check(f"touch {self.folder}/ran"), end=0)
        self.assertEqual((status, (self.folder / "ran").exists()), (1, False))
        self.assertIn("OUT OF TIME", printed)

    def test_ctrl_c_ends_the_command_and_leaves_the_archive(self):
        self.addCleanup(
            signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self.runner.stop)
        )
        interrupts = self.check(f"echo $$ | tee {self.folder}/child; kill -INT $PPID; sleep 60")
        status, _ = self.run_checks(self.check("echo before"), interrupts, self.check("echo later"))
        child = (self.folder / "child").read_text()
        self.assertEqual(status, 130)
        self.assertRegex(self.archived("summary.txt"), "(?s)before.*STOPPED")
        self.assertIn(f"\n{child}[status -9", self.archived("stage.log"))
        self.assertNotIn("later", self.archived("stage.log"))
        self.assert_ends(int(child))

    def test_the_archive_is_there_before_the_end(self):
        looks = self.check(f"tar -xzOf {self.archive.path} {self.archive.name}/summary.txt")
        _, printed = self.run_checks(self.check("echo early"), looks)
        self.assertEqual(printed.count("early"), 2)

    def test_switches_pass_and_the_wait_for_the_card_is_below_the_limit(self):
        shows = self.check("echo $SPIKEFIT_GPU_GRAPHS $SPIKEFIT_GPU_TIMEOUT")
        for wait, expected in [("600", "script: 0 10\n"), ("2", "script: 0 2\n")]:
            with mock.patch.dict(os.environ, SPIKEFIT_GPU_GRAPHS="0", SPIKEFIT_GPU_TIMEOUT=wait):
                self.assertIn(expected, self.run_checks(shows)[1])

    def test_a_rehearsal_judges_no_target_but_can_fail(self):
        for verdict, expected in [("MISSED", 0), ("FAILED", 1)]:
            check = Check("it", 1, lambda verdict=verdict: iter([(verdict, "")]))
            self.assertEqual(self.run_checks(check, rehearsal=True)[0], expected)
            self.assertEqual(self.run_checks(check)[0], 1)

    def test_the_archive_names_no_user_or_machine(self):
        card = "GPU-01234567-89ab-cdef-0123-456789abcdef"
        with (
            mock.patch.dict(os.environ, HOME="/home/ada", USER="ada"),
            mock.patch.object(socket, "gethostname", lambda: "engine.example.org"),
        ):
            self.archive = Archive(self.folder, {"sources": "/home/ada/work"})
        said = (
            f"/home/ada/work/x /home/ada/y /scratch/ada/z engine:7 10.1.2.3<80> {card} adam 9.1.0"
        )
        self.run_checks(self.check(f"echo '{said}'"))
        kept = "<sources>/x <home>/y /scratch/<user>/z <host>:7 <address><80> <card> adam 9.1.0"
        self.assertIn(kept, self.archived("summary.txt"))
        self.assertNotRegex(self.archived("stage.log"), r"\bada\b|engine")


class Commands(InFolder):
    def test_enough_ends_a_command_in_time(self):
        mark = self.folder / "mark"
        finished = self.runner.attempt(["sh", "-c", f"touch {mark}; sleep 60"], mark.exists)
        self.assertEqual((finished.status, finished.late), (-signal.SIGKILL, False))

    def test_the_card_is_watched_while_a_command_runs(self):
        readings, seen = iter([100, 900]), threading.Event()

        def ask_card(_fields):
            used = next(readings, None) or seen.set() or 300
            return f"{used}, 0, 0, 0, 0"

        with mock.patch("machine.ask_card", ask_card), self.runner.watching_card():
            finished = self.runner.attempt(["sleep", "60"], seen.is_set)
        self.assertEqual(finished.card_bytes, 800 << 20)
        self.assertIn(",900,", (self.folder / "logs/card.csv").read_text())


class Suites(InFolder):
    def judged(self, *names, may_skip=False, **variables):
        command = ["sh", "-c", PRETEND_TESTS, "tests"]
        outcomes = suites.run_tests(self.runner, command, names, **variables)
        return list(suites.judge(names, outcomes, may_skip))

    def test_a_failure_or_a_crash_spoils_no_other_test(self):
        lines = self.judged("A.one", "A.fails", "A.two", "A.crashes", "A.three")
        self.assertEqual(lines[0], ("FAILED", "3 of 5 passed, 0 skipped"))
        self.assertEqual([text.split(":")[0] for _, text in lines[1:]], ["A.fails", "A.crashes"])

    def test_a_hang_is_named(self):
        self.runner.start("tests", "tests", 1)
        ((verdict, text),) = self.judged("A.one", "A.hangs", "A.two")
        self.assertEqual(verdict, "OUT OF TIME")
        self.assertIn("A.hangs did not finish", text)

    def test_a_sanitizer_that_objects_at_the_end_fails_it(self):
        self.assertEqual(self.judged("A.one")[0][0], "passed")
        self.assertEqual(self.judged("A.one", STATUS="99")[0][0], "FAILED")

    def test_only_bf16_may_be_skipped_and_only_without_it(self):
        self.assertEqual(self.judged("A.one", "A.skips_bf16", may_skip=True)[0][0], "passed")
        self.assertEqual(self.judged("A.one", "A.skips_bf16")[0][0], "FAILED")
        self.assertEqual(self.judged("A.one", "A.skips", may_skip=True)[0][0], "FAILED")
        self.assertEqual(self.judged()[0][0], "FAILED")


class Packs(InFolder):
    def test_which_cards_a_pack_suits(self):
        target = pack.Target(13, [80, 90], emulator=False)
        self.assertEqual([c for c in (70, 75, 86, 90, 120) if target.suits(c, 580)], [86, 90, 120])
        self.assertFalse(target.suits(90, 570))

    def test_a_brought_pack_that_will_not_do_is_refused_with_the_remedy(self):
        place = Workplace()
        place.capability = 70
        brought = pack.Manifest(pack.Target(13, [90], emulator=False), "", "", "", "")
        with (
            mock.patch.object(pack.Manifest, "read", lambda: brought),
            mock.patch.object(preparation, "BUILD", self.folder),
        ):
            with self.assertRaisesRegex(SystemExit, "gpu-pack --cuda 12 --architectures 70'"):
                preparation.find_pack(place, 580, build=False)
            place.capability = 90
            self.assertIs(preparation.find_pack(place, 580, build=False), brought)

    def test_nvidias_libraries_come_from_a_place_for_the_same_cuda(self):
        places = {
            "old": ["libcublas.so.12", "libcudnn.so.9"],
            "toolkit": ["libcublas.so.13", "libz.so.1"],
            "wheels": ["libcublas.so.13", "libcudnn.so.9", "libcudnn_ops.so.9"],
        }
        for place, names in places.items():
            (self.folder / place).mkdir()
            for name in names:
                (self.folder / place / name).write_text(place)
        pack.link_nvidia_libraries(self.folder / "links", 13, [[self.folder / p] for p in places])
        found = {path.name: path.read_text() for path in (self.folder / "links").iterdir()}
        cudnn = dict.fromkeys(places["wheels"][1:], "wheels")
        self.assertEqual(found, {"libcublas.so.13": "toolkit"} | cudnn)


class CommandLine(unittest.TestCase):
    def run_it(self, *words):
        command = [ROOT / "tools/gpu-check", *words]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def test_the_list_and_the_manual_have_the_same_stages(self):
        manual = (ROOT / "docs/gpu-check.md").read_text()
        stages = [line.split()[0] for line in self.run_it("--list").stdout.splitlines()]
        self.assertEqual(stages[0], "first")
        self.assertEqual([name for name in stages if f"| `{name}` |" not in manual], [])

    def test_a_wrong_stage_is_refused_with_the_right_ones(self):
        done = self.run_it("frist")
        self.assertEqual(done.returncode, 2)
        self.assertIn("no stage 'frist'; the stages are first,", done.stderr)


if __name__ == "__main__":
    unittest.main()
