"""Finds the built package and the Python tests' helpers, and leaves the user's disk cache alone."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

os.environ["FERRULE_CACHE_DIR"] = ""
sys.path += [str(ROOT / "tests" / "python"), str(ROOT / "build" / "python")]
