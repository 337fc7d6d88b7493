"""Starts the command-line tool that the package carries."""

import os
import signal
import sys
from pathlib import Path

from ._options import wheel_libraries


def main() -> None:
    program = Path(__file__).parent / "bin" / "ferrule"
    libraries = {f"FERRULE_{backend.upper()}_LIBRARY": folder for backend, folder in wheel_libraries().items()}
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the program would inherit
    os.execve(program, ["ferrule", *sys.argv[1:]], libraries | dict(os.environ))


if __name__ == "__main__":
    main()
