"""What the tests of `ferrule exec` share."""

import os
import re
import sysconfig
import venv
from pathlib import Path


def python_without(folder, *prefixes):
    """Makes a virtual environment with links to this one's packages, less those whose names start so."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(prefixes):
            os.symlink(entry, packages / entry.name)
    return folder / "bin" / "python"


def logged_sessions(text):
    """The (process, model, runtime) of each line of `--log` or `--verbose`."""
    return re.findall(r"^ferrule\[(\d+)\]: (.*) runs on (Ferrule|ONNX Runtime)\b", text, re.MULTILINE)
