"""Finds the built package and the helpers of the Python tests and benchmarks, and leaves the disk cache alone."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

os.environ["FERRULE_CACHE_DIR"] = ""
sys.path += [str(ROOT / "tests" / "python"), str(ROOT / "bench"), str(ROOT / "build" / "python")]


def pytest_configure(config):
    config.addinivalue_line("markers", "small: needs only the few small models that CI runs")
