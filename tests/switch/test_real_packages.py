"""Real packages run unchanged under `ferrule exec`, with ONNX Runtime installed and without it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from switch_support import logged_sessions

import ferrule

PROGRAMS = Path(__file__).with_name("programs.py")
# No usage reports, online checks or installs. The models are on the disk by the time that a program starts.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
}


def case(program, sessions, tolerance, *, processes=1, small=False, export=None):
    """`sessions` is how many the program opens, and `tolerance` the absolute one for its floats."""
    marks = [pytest.mark.small] if small else []
    return pytest.param(program, sessions, tolerance, processes, export, id=program, marks=marks)


CASES = [
    case("fastembed", 1, 1e-5),
    case("fastembed_parallel", 3, 1e-5, processes=3, small=True),
    case("piper", 1, 1e-3, small=True),
    case("faster_whisper_vad", 1, 1e-4, small=True),
    case("nudenet", 1, 1e-4, small=True),
    case("sentence_transformers", 1, 1e-5),
    case("optimum_encoder", 2, 1e-4),
    case("optimum_decoder", 2, 0, export="distilgpt2"),
    case("optimum_translation", 4, 0, export="t5-small"),
    case("ultralytics", 1, 1e-2),
    case("magika", 1, 1e-4),
    case("rapidocr", 3, 1e-3),
]


@pytest.mark.parametrize(("program", "sessions", "tolerance", "processes", "export"), CASES)
def test_a_package_gives_onnxruntimes_answers(
    program, sessions, tolerance, processes, export, request, inputs, python_without_onnxruntime, tmp_path
):
    packages = request.getfixturevalue("small_packages" if request.node.get_closest_marker("small") else "all_packages")
    if export:
        import generators

        os.symlink(generators.optimum(export), inputs / export)
    path = os.pathsep.join(map(str, [*packages, Path(ferrule.__file__).parents[1]]))
    own = {"PYTHONPATH": path, "FERRULE_CACHE_DIR": "", "YOLO_CONFIG_DIR": str(tmp_path)}

    def answers(*launcher):
        command = [*launcher, PROGRAMS, program, tmp_path / "answers.npz"]
        done = subprocess.run(command, cwd=inputs, env=os.environ | OFFLINE | own, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return dict(np.load(tmp_path / "answers.npz"))

    expected = answers(sys.executable)
    for index, python in enumerate([sys.executable, python_without_onnxruntime]):
        log = tmp_path / f"sessions-{index}.log"
        actual = answers(python, "-m", "ferrule", "exec", "--log", log, "--", python)
        opened = logged_sessions(log.read_text())
        assert [runtime for _, _, runtime in opened] == ["Ferrule"] * sessions
        assert "onnxruntime)" not in log.read_text(), "no node may go to the backend of that name"
        assert len({process for process, _, _ in opened}) == processes
        assert actual.keys() == expected.keys()
        for name, array in expected.items():
            if array.dtype.kind == "f":
                np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(actual[name], array, name, strict=True)
