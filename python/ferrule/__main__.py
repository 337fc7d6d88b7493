"""Starts the command-line tool that the package carries. `ferrule generate` alone is written in Python."""

import os
import signal
import sys
from pathlib import Path

from ._options import wheel_libraries


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the program would inherit
    words = ["generate", "--help"] if sys.argv[1:3] == ["help", "generate"] else sys.argv[1:]
    if words[:1] == ["generate"]:
        from . import _generate_command

        return _generate_command.main(words[1:])
    program = Path(__file__).parent / "bin" / "ferrule"
    libraries = {f"FERRULE_{backend.upper()}_LIBRARY": folder for backend, folder in wheel_libraries().items()}
    os.execve(program, ["ferrule", *words], libraries | dict(os.environ))


if __name__ == "__main__":
    main()
