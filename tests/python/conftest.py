"""Every test runs against the built package, with no settings or cache from the user's environment."""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path

import pytest

os.environ["CI"] = "true"  # switches OpenVINO's usage reporting off
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["FERRULE_VERIFY_PASSES"] = "1"  # checks the graph after each stage of the pipeline
os.environ.setdefault("POCL_DEVICES", "pthread pthread")  # two OpenCL devices

# The vendors' libraries cannot run under AddressSanitizer. With glibc scribbling on memory as it is allocated and
# freed, here and in child processes, reading either kind at least gives a wrong answer every time.
M_PERTURB, SCRIBBLE = -6, 0xC1
ctypes.CDLL(None).mallopt(M_PERTURB, SCRIBBLE)
os.environ["MALLOC_PERTURB_"] = str(SCRIBBLE)

# The package on PYTHONPATH, or the installed one, or else the one in build/; in child processes too.
sys.path.append(str(Path(__file__).parents[2] / "build" / "python"))
if (spec := importlib.util.find_spec("ferrule")) and spec.origin:
    folders = [str(Path(spec.origin).absolute().parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


@pytest.fixture(autouse=True, scope="session")
def session_cache_dir(tmp_path_factory):
    """Keeps fixtures of a wider scope than one test away from the user's disk cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRULE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_dir(session_cache_dir, monkeypatch, request, tmp_path_factory):
    """This test's own disk cache: a folder that does not exist until something is written to it."""
    folder = tmp_path_factory.getbasetemp() / "caches" / f"{hash(request.node.nodeid):x}"
    folder.parent.mkdir(exist_ok=True)
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
