"""`ferrule.install()` puts this folder first in PYTHONPATH, so that each Python that starts later runs this file."""

import os
import sys

import _ferrule_switch  # type: ignore[import-not-found]


def _run_the_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, so the user's or the system's is imported from here."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = this


_ferrule_switch.start()
if __name__ == "sitecustomize":
    _run_the_hidden_sitecustomize()
