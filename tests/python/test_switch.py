"""`ferrule.install()` and `ferrule exec`: which processes they reach, and what `onnxruntime` is there.

The switch changes a whole process, so each test starts its own. test_switch_fallback.py has the sessions that go to
the real ONNX Runtime.
"""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import make_model, node, run_cli
from switch_support import logged_sessions, python_without

import ferrule
from ferrule._startup import _ferrule_switch

STAGE = Path(ferrule.__file__).parents[1]
EXEC = [sys.executable, "-m", "ferrule", "exec"]
DOUBLE = """
def double():
    import numpy, onnxruntime
    session = onnxruntime.InferenceSession("model.onnx", providers=onnxruntime.get_available_providers())
    assert session.run(None, {"x": numpy.float32([1, 2])})[0].tolist() == [2, 4]
    return session
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command in a folder with model.onnx and double.py."""
    onnx.save(make_model([node("Add", "x x", "y")], {"x": (np.float32, [2])}, "y"), tmp_path / "model.onnx")
    (tmp_path / "double.py").write_text(DOUBLE)

    def run(*command, status=0, **variables):
        environment = os.environ | {"PYTHONPATH": str(STAGE)} | variables
        command = [textwrap.dedent(str(word)) for word in command]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    return python_without(tmp_path_factory.mktemp("bare"), "onnxruntime")


def test_every_kind_of_child_is_reached(run, tmp_path):
    (tmp_path / "script").write_text(f"#!{sys.executable}\nimport double\ndouble.double()\n")
    (tmp_path / "script").chmod(0o755)
    program = """
        import multiprocessing, subprocess, double, ferrule
        ferrule.install(log="sessions.log")
        double.double()
        children = [multiprocessing.get_context(way).Process(target=double.double)
                    for way in ("fork", "spawn", "forkserver")]
        for child in children:
            child.start()
        subprocess.run("./script", shell=True, check=True)
        for child in children:
            child.join()
            assert child.exitcode == 0
    """
    run(sys.executable, "-c", program)
    sessions = logged_sessions((tmp_path / "sessions.log").read_text())
    assert [each[1:] for each in sessions] == [("model.onnx", "Ferrule")] * 5
    assert len({process for process, _, _ in sessions}) == 5


def test_a_child_pays_nothing_until_it_imports_onnxruntime_and_keeps_its_sitecustomize(run, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("print('customised')")
    program = "import sys, sitecustomize; print(sitecustomize.__file__, *sys.path, *sorted(sys.modules))"
    path = f"{tmp_path / 'own'}:{STAGE}"
    plain = run(sys.executable, "-c", program, PYTHONPATH=path).stdout.split()
    twice = run(*EXEC, "--", *EXEC, "--", sys.executable, "-c", program, PYTHONPATH=path).stdout.split()
    assert plain[0] == "customised"
    assert [word for word in twice if word != "_ferrule_switch"] == ["customised", "customised", *plain]


def test_the_status_the_signals_and_the_words_are_the_commands(run):
    assert run(*EXEC, "sh", "-c", 'echo "$@"; exit 42', "sh", "-v", "--", "--a.b", status=42).stdout == "-v -- --a.b\n"
    run(*EXEC, "--", "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert run(*EXEC, "--", *ignored).stdout == run(*ignored).stdout


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--"], 2, "give a command"),
        (["--thread=2", "--", "true"], 2, "did you mean '--threads'"),
        (["--log", "no/folder", "--", "true"], 6, "cannot write to no/folder"),
        (["--", "no-such-program"], 127, "cannot run 'no-such-program'"),
    ],
)
def test_a_wrong_command_line_is_named(run, words, status, message):
    assert message in run(*EXEC, *words, status=status).stderr


def test_the_c_program_points_to_the_package():
    assert "Ferrule in place of onnxruntime" in run_cli("--help").stdout
    assert "python -m ferrule exec" in " ".join(run_cli("exec", "--", "ls", "-h", expect=7).stderr.split())


def test_options_reach_the_sessions(run):
    program = "import double; print(double.double().stats()['backends'][0])"
    done = run(*EXEC, "-v", "--backends", "reference", "--", sys.executable, "-c", program)
    assert done.stdout == "reference\n"
    assert done.stderr.endswith("]: model.onnx runs on Ferrule (reference)\n")


@pytest.mark.parametrize(("options", "message"), [({"thread": 2}, "threads"), ({"openvino": {"A": 1}}, "capitals")])
def test_wrong_options_change_nothing(options, message):
    before = dict(os.environ), list(sys.meta_path)
    with pytest.raises(ferrule.InvalidArgumentError, match=message):
        ferrule.install(**options)
    assert (dict(os.environ), sys.meta_path) == before


def test_install_after_the_import_and_again(run, tmp_path):
    (tmp_path / "early.py").write_text("from onnxruntime import InferenceSession")
    program = """
        import os, sys, early, double, ferrule, onnxruntime
        before = double.double()
        ferrule.install()
        state = dict(os.environ), list(sys.meta_path), onnxruntime.InferenceSession
        ferrule.install()
        assert (dict(os.environ), sys.meta_path, onnxruntime.InferenceSession) == state
        assert double.double().runtime == "ferrule"
        assert before.get_providers()[-1] == "CPUExecutionProvider" and before.io_binding()
        for prefix in "onnxruntime ", "onnxruntime":  # the package alone, then with its submodules
            for name in [name for name in sys.modules if f"{name} ".startswith(prefix)]:
                del sys.modules[name]
            assert double.double().runtime == "ferrule"
    """
    assert run(sys.executable, "-c", program).stderr.count("early imported onnxruntime's InferenceSession before") == 1


def test_install_after_putting_ferrule_there_by_hand(run):
    program = """
        import sys, double, ferrule
        sys.modules["onnxruntime"] = ferrule
        import onnxruntime.capi._pybind_state
        assert type(double.double()) is ferrule.InferenceSession
        ferrule.install()
        import onnxruntime
        assert double.double().runtime == "ferrule" and onnxruntime.__version__ != ferrule.__version__
    """
    run(sys.executable, "-c", program)


@pytest.mark.parametrize("is_installed", [True, False])
def test_the_module_has_what_packages_look_for(run, bare_python, is_installed):
    program = """
        import importlib.metadata, importlib.util, pickle, sys
        assert importlib.util.find_spec("onnxruntime").origin and "ferrule" not in sys.modules
        sys.modules["torch"] = None  # the real tools import it if they find it, which takes seconds
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile, SessionOptions
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime.capi import _pybind_state
        from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic
        from onnxruntime.quantization.registry import QDQRegistry
        from onnxruntime import SparseTensor
        import double, ferrule, numpy, onnxruntime, onnxruntime.backend, pytest

        assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__ == onnxruntime.get_version_string()
        assert [each.name for each in importlib.metadata.distributions()].count("onnxruntime") == 1
        assert onnxruntime.__ferrule_version__ == ferrule.__version__
        assert (InferenceSession, SessionOptions) == (onnxruntime.InferenceSession, onnxruntime.SessionOptions)
        assert onnxruntime.capi._pybind_state is _pybind_state
        for module in onnxruntime, _pybind_state:
            assert [name for name in module.get_available_providers() if "CUDA" not in name] == ["CPUExecutionProvider"]
        with pytest.warns(UserWarning, match="DmlExecutionProvider") as warned:
            InferenceSession("model.onnx", providers=["DmlExecutionProvider", "CPUExecutionProvider"])
        assert [each.filename for each in warned] == ["<string>"]
        assert QuantType["QUInt8"].value == 1
        session = double.double()
        assert isinstance(session, InferenceSession) and isinstance(session.io_binding(), onnxruntime.IOBinding)
        assert pickle.loads(pickle.dumps(session)).runtime == "ferrule"
        with pytest.raises(InvalidArgument) as caught:
            session.run(None, {"x": numpy.float32([1, 2, 3])})
        assert isinstance(caught.value, ferrule.InvalidArgumentError)
        with pytest.raises(NoSuchFile) as caught:
            InferenceSession("missing.onnx")
        assert isinstance(caught.value, ferrule.FileError)
        print(onnxruntime.__version__)
    """
    python = sys.executable if is_installed else bare_python
    done = run(*EXEC, "--", python, "-W", "error::RuntimeWarning", "-c", program)
    assert done.stdout.split() == [_ferrule_switch.VERSION]


def test_without_onnxruntime_what_needs_it_says_so(run, bare_python):
    program = """
        import importlib.metadata, ferrule, numpy, onnxruntime, pytest, sys
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers import optimizer
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        from onnxruntime.transformers.onnx_model import OnnxModel
        for tool in quantize_dynamic, optimizer.optimize_model, OnnxModel, OnnxModel.save, onnxruntime.SparseTensor:
            with pytest.raises(ferrule.UnavailableError, match="pip install onnxruntime"):
                tool("model.onnx")
        names = [f"tensor({name})" for name in ("float", "double", "float16", "int64", "bool")]
        assert "".join(numpy.dtype(TypeHelper.ort_type_to_numpy_type(name)).char for name in names) == "fdel?"
        with pytest.raises(ImportError):
            import onnxruntime.training
        assert not list(importlib.metadata.distributions(name="onnxruntime", path=list(sys.path))), "as pip asks"
    """
    run(*EXEC, "--", bare_python, "-c", program)


def test_a_python_without_ferrule_borrows_it_or_says_that_it_cannot(run, tmp_path):
    launcher = [*EXEC, "-v", "--", "env", f"PYTHONPATH={STAGE / 'ferrule/_startup'}", sys.executable, "-c"]
    assert "runs on Ferrule" in run(*launcher, "import double; double.double()").stderr
    broken = "import sys, double; sys.modules['ferrule._native'] = None; double.double()"
    (warning,) = run(*launcher, broken).stderr.splitlines()
    assert "cannot import Ferrule" in warning and "run on ONNX Runtime" in warning
