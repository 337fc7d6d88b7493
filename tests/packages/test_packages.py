"""What scripts/wheel.sh left in dist/, installed in new environments and used from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
C_LIBRARY = re.compile(r"/(ld-linux[^/]*|lib(c|m|dl|rt|pthread))\.so")
RUN_DIGITS = """
import ferrule, numpy
image = numpy.zeros((1, 1, 8, 8), "f")
image[0, 0, :, 3:5] = 1
print(ferrule.__file__, ferrule.InferenceSession("digits.onnx").run(["probabilities"], {"image": image})[0].argmax())
"""


class Environment:
    """A virtual environment, and a folder to work in that has the sample model."""

    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "venv"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "FERRULE_"))}
        self.variables = inherited | {"XDG_CACHE_HOME": str(folder / "cache"), "ORT_DISABLE_TELEMETRY": "1"}
        self.variables["PATH"] = f"{self.prefix}/bin{os.pathsep}{os.environ['PATH']}"
        shutil.copytree(ROOT / "examples" / "digits", folder, dirs_exist_ok=True)
        self.run(sys.executable, "-m", "venv", "--without-pip", self.prefix)

    def run(self, *command):
        done = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *arguments):
        self.run(sys.executable, "-m", "pip", "--python", self.prefix, "install", "--no-compile", *arguments)

    @property
    def package(self):
        (folder,) = self.prefix.glob("lib/python*/site-packages/ferrule")
        return folder

    def check_digits(self):
        assert self.run("python", "-c", RUN_DIGITS).split() == [str(self.package / "__init__.py"), "1"]
        self.run("ferrule", "run", "digits.onnx", "-i", "seven.png", "-o", "out.npz")
        assert self.run("python", "-c", "import numpy; print(numpy.load('out.npz')['probabilities'].argmax())") == "7\n"


def built(pattern):
    files = list((ROOT / "dist").glob(pattern))
    assert len(files) == 1, "run scripts/wheel.sh first"
    return files[0]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.install(built("ferrule-*-abi3-manylinux*.whl"))
    environment.check_digits()
    return environment


@pytest.fixture(scope="module")
def full(bare):
    bare.install("-r", HERE / "requirements.txt")
    return bare


def test_the_wheel_needs_only_the_c_library(bare):
    binaries = [each for name in ("*.so", "bin/ferrule", "lib/libferrule*") for each in bare.package.glob(name)]
    loaded = {Path(path).resolve() for each in binaries for path in re.findall(r"=> (\S+)", bare.run("ldd", each))}
    assert loaded >= {*bare.package.glob("lib/*")} - {bare.package / "lib" / "libferrule_ort.so"}
    assert bare.package / "lib" / "libferrule.so.0" in loaded
    assert [path for path in loaded if bare.package not in path.parents and not C_LIBRARY.search(str(path))] == []


def test_the_switch_reaches_a_python_that_ignores_pythonpath(bare):
    program = RUN_DIGITS.replace("ferrule.__file__, ferrule.", "onnxruntime.").replace("ferrule", "onnxruntime")
    assert bare.run("ferrule", "exec", "--log", "sessions.log", "--", "python", "-I", "-c", program) == "1\n"
    assert "digits.onnx runs on Ferrule (cpu)" in (bare.folder / "sessions.log").read_text()


def test_a_c_program_builds_against_the_wheel(bare):
    include, lib = bare.package / "include", bare.package / "lib"
    bare.run("cc", "classify.c", f"-I{include}", lib / "libferrule.so.0", f"-Wl,-rpath,{lib}", "-o", "classify")
    assert bare.run("./classify", "digits.onnx").startswith("It is a 3,")


def test_a_type_checker_sees_the_wheels_types(bare):
    program = 'import ferrule\nreveal_type(ferrule.InferenceSession("m").run(None, {}))'
    output = bare.run(sys.executable, "-m", "mypy", "--python-executable", bare.prefix / "bin/python", "-c", program)
    assert re.search(r'Revealed type is "(builtins\.)?list\[Any\]"', output)


def test_the_wheel_has_the_plugin_and_the_onnxruntime_backend(full):
    script = """
import ferrule, numpy, onnxruntime
onnxruntime.register_execution_provider_library("ferrule", ferrule.ort.get_library_path())
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == ferrule.ort.get_ep_name()]
options.add_provider_for_devices(devices, {})
feed = {"image": numpy.random.default_rng(0).random((3, 1, 8, 8), "f")}
expected = onnxruntime.InferenceSession("digits.onnx").run(None, feed)
hosted = onnxruntime.InferenceSession("digits.onnx", options, enable_fallback=False)
for session in hosted, ferrule.InferenceSession("digits.onnx", backends=["onnxruntime"], require_full=True):
    numpy.testing.assert_allclose(session.run(None, feed), expected, atol=1e-5)
print(hosted.get_providers()[0])
"""
    assert full.run("python", "-c", script) == "FerruleExecutionProvider\n"


def test_generating_needs_only_its_extra(tmp_path):
    """The tests' own Python makes the model, and asks ONNX Runtime what it should say.

    The user gets the newest tokenizers, whose interface is not that of the one in requirements-dev.txt.
    """
    user, wheel = Environment(tmp_path), built("ferrule-*-abi3-manylinux*.whl")
    user.install(wheel)
    make = """
import pathlib, tiny_text
model = tiny_text.save_model(pathlib.Path("tiny"))
print(ascii(tiny_text.text_of(model.greedy([1, *tiny_text.tokens_of("H")], 8))))
"""
    expected = user.run("env", f"PYTHONPATH={ROOT / 'tests/python'}:{user.package.parent}", sys.executable, "-c", make)
    command = ["ferrule", "generate", "tiny", "--raw", "--prompt", "H", "--max-tokens", "8", "--ignore-stop"]
    with pytest.raises(AssertionError, match=r"pip install 'ferrule\[generate\]'"):
        user.run(*command)
    user.install(f"{wheel}[generate]")
    assert user.run(*command) == user.run("python", "-c", f"import ferrule; print(ferrule.text.printable({expected}))")


def test_magika_and_rapidocr_run_unchanged(full):
    lines = ["The ferry leaves at seven", "Rain again in 2031"]
    ours, theirs = (
        json.loads(full.run("python", HERE / "applications.py", runtime, *lines).splitlines()[-1])
        for runtime in ("ferrule", "onnxruntime")
    )
    for package, expected in ("magika", ["python", "json", "zip"]), ("rapidocr", lines):
        (texts, scores), (their_texts, their_scores) = (zip(*each[package], strict=True) for each in (ours, theirs))
        assert list(texts) == list(their_texts) == expected
        assert scores == pytest.approx(their_scores, abs=1e-3)
    assert len(ours["runs"]) == 4 and all(ours["runs"])
    assert theirs["loaded_onnxruntime"] and not ours["loaded_onnxruntime"]


def test_pip_installs_from_a_git_url(tmp_path):
    """The repository is made from the sdist, so that it has changes that are not committed yet."""
    with tarfile.open(built("ferrule-*.tar.gz")) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    (source / "PKG-INFO").unlink()
    environment = Environment(tmp_path / "user")
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"
    for command in ["init"], ["add", "--all"], ["commit", "--message", "Source"]:
        environment.run(*git, *command)
    # Unoptimised, which compiles sooner.
    environment.install(f"git+{source.as_uri()}", "--config-settings", "cmake.build-type=None")
    environment.check_digits()
    assert (environment.package / "lib" / "libferrule_ort.so").exists()
