"""tools/gpu-check and tools/gpu-pack. docs/gpu-check.md describes them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
