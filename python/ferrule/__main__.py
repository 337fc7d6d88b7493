"""Starts the command-line tool that the package carries. `generate` and `exec` alone are written in Python."""

import importlib
import os
import signal
import sys
from pathlib import Path

from ._options import wheel_libraries

_IN_PYTHON = ("generate", "exec")


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the program would inherit
    words = sys.argv[1:]
    if words[:1] == ["help"] and words[1:2] and words[1] in _IN_PYTHON:
        words = [words[1], "--help"]
    if words and words[0] in _IN_PYTHON:
        importlib.import_module(f"ferrule._{words[0]}_command").main(words[1:])
        return
    program = Path(__file__).parent / "bin" / "ferrule"
    libraries = {f"FERRULE_{backend.upper()}_LIBRARY": folder for backend, folder in wheel_libraries().items()}
    os.execve(program, ["ferrule", *words], libraries | dict(os.environ))


if __name__ == "__main__":
    main()
