"""The installed C package, used from outside the checkout by the examples."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from decoders import decoder
from support import BUILD, ROOT, assert_close, make_model, node, random, require_backend, wheel_folder

DIGITS = ROOT / "examples" / "digits"


def call(*command, **keywords):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place and then moved, so that nothing can depend on the first."""
    folder = tmp_path_factory.mktemp("install")
    call("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "prefix")


@pytest.fixture(scope="module")
def plugins(prefix):
    folder = prefix.parent / "plugins"
    call("cmake", "-S", ROOT / "examples" / "plugin", "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", folder)
    return folder


def explain_and_run(prefix, folder, model, feed, *options):
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "in.npz", **feed)
    cli = prefix / "bin" / "ferrule"
    report = json.loads(call(cli, "explain", "model.onnx", "--json", *options, cwd=folder))
    call(cli, "run", "model.onnx", "-i", "in.npz", "-o", "out.npz", "--compile-mode", "strict", *options, cwd=folder)
    return report, np.load(folder / "out.npz")["y"]


def test_the_installed_tool_reads_the_sample_digit(prefix, tmp_path):
    cli = prefix / "bin" / "ferrule"
    call(cli, "run", DIGITS / "digits.onnx", "-i", DIGITS / "seven.png", "-o", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["probabilities"][0, 7] > 0.99


def test_each_public_header_is_installed_and_compiles_alone(prefix):
    for header in (ROOT / "include" / "ferrule").iterdir():
        call("cc", "-std=c11", "-Wall", "-Werror", "-fsyntax-only", prefix / "include" / "ferrule" / header.name)


def test_the_installed_plugin_for_onnxruntime_finds_the_installed_library(prefix):
    require_backend("onnxruntime")  # it is built from the same headers
    (plugin,) = prefix.glob("lib*/**/libferrule_ort.so")
    assert f"libferrule.so.0 => {plugin.parent}/" in call("ldd", plugin)


@pytest.mark.parametrize("static", [False, True])
def test_the_c_example_builds_with_pkg_config(prefix, tmp_path, static):
    (library,) = prefix.glob("lib*/**/libferrule.a")
    environment = os.environ | {"PKG_CONFIG_PATH": str(library.parent / "pkgconfig")}
    flags = call("pkg-config", "--cflags", "--libs", *["--static"] * static, "ferrule", env=environment).split()
    if static:
        flags[flags.index("-lferrule")] = library
    else:
        flags.append(f"-Wl,-rpath,{library.parent}")
    call("cc", DIGITS / "classify.c", *flags, "-o", tmp_path / "classify")
    assert call(tmp_path / "classify", DIGITS / "digits.onnx").startswith("It is a 3,")


def test_the_static_library_links_through_the_cmake_package(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(user C)\nfind_package(ferrule REQUIRED)\n"
        f'add_executable(classify "{DIGITS}/classify.c")\ntarget_link_libraries(classify ferrule::static)\n'
    )
    call("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", tmp_path / "build")
    assert call(tmp_path / "build" / "classify", DIGITS / "digits.onnx").startswith("It is a 3,")


def test_the_example_of_generation_continues_a_prompt(prefix, tmp_path):
    call("cmake", "-S", ROOT / "examples" / "generate", "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", tmp_path / "build")
    model = decoder("genai")
    greedy, sampled = call(tmp_path / "build" / "continue_tokens", model.save(tmp_path / "model"), 5, 6, 7).splitlines()
    assert greedy.split()[:9] == ["greedy:", *map(str, model.greedy([5, 6, 7], 8))]
    assert sampled.startswith("sampled:")


def test_a_plugin_backend_takes_its_part_of_a_model(prefix, plugins, tmp_path):
    x, w = random(4, 32), random(32, 8)
    nodes = [node("MatMul", "x w", "p", name="product"), node("Tanh", "p", "y", name="tanh")]
    options = "--plugins", plugins / "libsimple.so", "--backends", "simple", "--min-segment-size", 1
    report, y = explain_and_run(prefix, tmp_path, make_model(nodes, {"x": x}, "y", {"w": w}), {"x": x}, *options)
    assert [(each["backend"], each["nodes"]) for each in report["segments"]] == [
        ("simple", ["product"]),
        ("reference", ["tanh"]),
    ]
    assert_close(y, np.tanh(x.astype(np.float64) @ w))


def test_a_plugin_overrides_a_built_in_converter(prefix, plugins, tmp_path, monkeypatch):
    require_backend("openvino")
    monkeypatch.setenv("FERRULE_OPENVINO_LIBRARY", str(wheel_folder("openvino") / "libs"))
    x = np.arange(-3, 3)
    model = make_model([node("Mul", "x x", "y")], {"x": x}, "y")
    options = "--backends", "openvino", "--min-segment-size", 1
    for plugin, backend in [((), "reference"), (("--plugins", plugins / "libsmall_integers.so"), "openvino")]:
        report, y = explain_and_run(prefix, tmp_path, model, {"x": x}, *options, *plugin)
        assert [each["backend"] for each in report["segments"]] == [backend]
        assert_close(y, x * x)


VENDOR_PLUGIN = """
    #include <ferrule/backend.h>
    extern const ferrule_backend BACKEND;
    ferrule_status *ferrule_plugin_init(ferrule_runtime *runtime) {
        static ferrule_backend renamed;
        renamed = BACKEND;
        renamed.name = "outside";
        return ferrule_runtime_add_backend(runtime, &renamed);
    }
"""


@pytest.mark.parametrize("vendor", ["openvino", "onnxruntime"])
def test_a_vendor_backend_builds_and_runs_as_a_plugin(prefix, tmp_path, monkeypatch, vendor):
    """Its sources are copied out of the checkout, so they can reach only the installed headers and library."""
    require_backend(vendor)
    for folder in ("vendor", vendor):
        shutil.copytree(ROOT / "backends" / folder, tmp_path / folder)
    (tmp_path / "plugin.c").write_text(VENDOR_PLUGIN)
    (library,) = prefix.glob("lib*/**/libferrule.so")
    flags = ["-std=c11", "-D_GNU_SOURCE", "-Werror", "-fPIC", "-shared", "-Wl,--no-undefined", f"-I{prefix}/include"]
    sources = [f"-DBACKEND=fr_{vendor}_backend", *tmp_path.rglob("*.c")]
    call("cc", *flags, *sources, library, "-lm", "-ldl", "-pthread", "-o", tmp_path / "libvendor.so")

    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    x, w = random(4, 64), random(64, 32)
    model = make_model([node("MatMul", "x w", "p"), node("Tanh", "p", "y")], {"x": (x.dtype, ["n", 64])}, "y", {"w": w})
    options = "--plugins", tmp_path / "libvendor.so", "--backends", "outside", "--require-full"
    report, y = explain_and_run(prefix, tmp_path, model, {"x": x}, *options)
    assert [each["device"] for each in report["segments"]] == ["outside:CPU"]
    assert_close(y, np.tanh(x.astype(np.float64) @ w))
