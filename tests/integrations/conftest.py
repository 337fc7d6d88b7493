"""Finds the built package and the helpers of the Python tests, in child processes too."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

os.environ |= {"CI": "true", "ORT_DISABLE_TELEMETRY": "1", "FERRULE_CACHE_DIR": ""}
os.environ.setdefault("PYTHONPATH", str(ROOT / "build" / "python"))
sys.path += [str(ROOT / "tests" / "python"), str(ROOT / "build" / "python")]
