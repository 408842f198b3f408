"""The directories that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests" / "stored"
