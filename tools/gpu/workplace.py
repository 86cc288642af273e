"""What the checks work with: the card, the programs, the models and the sizes."""

import json
import os
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import machine

from gpu import ROOT
from gpu.runner import Runner, UnavailableError

Row = dict[str, Any]

AMPERE = 80
FIXTURES = ROOT / "tests/parity/fixtures"
# A rehearsal's small relatives of installed models. The VGG-16's is a narrowed copy.
RELATIVES = {"sew-resnet34": "mini_sew_resnet", "video-autoencoder": "transposed_dense"}


def rows_of(output: str) -> list[Row]:
    """The lines that are whole JSON objects."""
    return [json.loads(line) for line in output.splitlines() if line[:1] + line[-1:] == "{}"]


def gib(size: float) -> str:
    return f"{size / (1 << 30):.2f} GiB"


def find_tool(name: str) -> str | None:
    homes = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    folders = [os.environ["PATH"], *(f"{home}/bin" for home in homes)]
    return shutil.which(name, path=os.pathsep.join(folders))


@dataclass
class Workplace:
    runner: Runner = field(init=False)
    pack: Path = field(init=False)
    scratch: Path = field(init=False)
    capability: int = field(init=False)
    python: str = sys.executable
    rehearsal: bool = False
    _pytorch_works: bool = False

    def program(self, name: str) -> Path:
        return self.pack / ("emulated" if self.rehearsal else "bin") / name

    def require_pytorch(self) -> None:
        """Its recent releases have no code for older cards and drivers."""
        if self._pytorch_works:
            return
        device = "cpu" if self.rehearsal else "cuda"
        script = f"import torch; torch.ones(1, device='{device}').exp().item()"
        trial = self.runner.attempt([self.python, "-c", script])
        if trial.status != 0 and not trial.late:
            remedy = "set SPIKEFIT_PYTHON to a Python whose PyTorch can"
            raise UnavailableError(f"PyTorch cannot use this card ({trial.complaint()}); {remedy}")
        trial.require_success()
        self._pytorch_works = True

    def size(self, on_card: int, in_rehearsal: int) -> int:
        return in_rehearsal if self.rehearsal else on_card

    @property
    def batch(self) -> int:
        return self.size(8, 2)

    @property
    def roomy_budget(self) -> str:
        """12 GiB, or what a smaller card can give."""
        return f"{min(12, int(machine.ask_card('memory.total')) // 1024 - 1)}GiB"

    @property
    def halves(self) -> list[str]:
        """The card's precisions of 16 bits. The targets are for the first."""
        return ["bf16", "fp16"] if self.capability >= AMPERE else ["fp16"]

    @property
    def precisions(self) -> list[str]:
        return [*self.halves, "fp32"]

    def model(self, name: str) -> Path:
        if not self.rehearsal:
            return ROOT / "tools/models" / f"{name}.json"
        return self.narrowed_vgg16() if name == "vgg16" else FIXTURES / f"{RELATIVES[name]}.json"

    def installed_models(self) -> list[Path]:
        """The VGG-16 comes first. Its copy with 3 billion weights would not fit most cards."""
        names = [path.stem for path in sorted((ROOT / "tools/models").glob("*.json"))]
        others = [name for name in names if not name.startswith("vgg16")]
        return [self.model(name) for name in ["vgg16", *(RELATIVES if self.rehearsal else others)]]

    def narrowed_vgg16(self) -> Path:
        model = json.loads((ROOT / "tools/models/vgg16.json").read_text())
        model["timesteps"], model["input"]["shape"] = 2, [3, 32, 32]
        for layer in model["layers"]:
            for key in {"out_channels", "out_features"} & set(layer):
                layer[key] = min(layer[key], 8 if layer[key] < 512 else 16)
        path = self.scratch / "narrowed-vgg16.json"
        path.write_text(json.dumps(model))
        return path
