"""What the build says on a machine that lacks something."""

import os
import shutil
import tempfile
import unittest
from pathlib import Path

from support import ROOT, run


class Building(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def with_program(self, name, script):
        """The environment in which `name` is this script."""
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)
        return {"PATH": f"{self.folder}:{os.environ['PATH']}"}

    def hiding(self, *modules):
        real = shutil.which("pkg-config")
        script = (
            f'case "$*" in {"|".join(f"*{m}*" for m in modules)}) exit 1;; esac; exec {real} "$@"'
        )
        return self.with_program("pkg-config", script) | {"PKG_CONFIG": f"{self.folder}/pkg-config"}

    def test_every_missing_library_is_named_with_its_packages(self):
        without_cmake = {"CMAKE": shutil.which("false")}
        environment = self.hiding("jansson", "libpng") | without_cmake
        done = run("meson", "setup", self.folder / "build", ROOT, **environment)
        self.assertNotEqual(done.returncode, 0)
        self.assertIn("needs Jansson, libpng, which this machine lacks", done.stdout)
        self.assertIn("sudo apt install libjansson-dev libpng-dev\n", done.stdout)

    def test_a_build_without_mpi_does_not_ask_for_it(self):
        environment = self.hiding("ompi")
        self.with_program(
            "meson", 'case $1 in --version) echo 1.0;; *) echo "meson $*"; exit 9;; esac'
        )
        (self.folder / "tools").mkdir()
        shutil.copy(ROOT / "tools/build", self.folder / "tools")
        shutil.copytree(ROOT / "tools/lib", self.folder / "tools/lib")
        environment |= {"SPIKEFIT_SETUP": "none", "SPIKEFIT_ENV_DIR": f"{self.folder}/env"}
        build = self.folder / "tools/build", "--cuda", "none"
        self.assertIn("missing or too old: libopenmpi-dev", run(*build, **environment).stderr)
        self.assertRegex(
            run(*build, "-Dmpi=disabled", **environment).stderr, "meson setup .*mpi=dis"
        )

    def test_macos_is_refused_in_words(self):
        done = run(ROOT / "tools/build", **self.with_program("uname", "echo Darwin"))
        self.assertEqual(done.returncode, 1)
        self.assertIn("runs only on Linux, and this is Darwin", done.stderr)
