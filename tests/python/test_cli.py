"""The commands of the command-line tool, as a user sees them."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import CLI, ROOT, assert_close, make_model, node, random, run_cli, run_onnxruntime

import ferrule

COMMANDS = ["run", "bench", "inspect", "explain", "verify", "build", "devices", "ops", "cache"]
WEIGHT = random(64, 48)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [node("MatMul", "features w", "y", name="product"), node("Softmax", "y", "scores", name="softmax")]
    model = make_model(nodes, {"features": (np.float32, ["batch", 64])}, "scores", {"w": WEIGHT})
    onnx.save(model, "model.onnx")
    np.savez("in.npz", features=random(2, 64))
    return model


def run_json(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


def run_on_terminal(*arguments, **environment):
    reader, writer = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
    output = b""
    with subprocess.Popen([CLI, *arguments], stdout=writer, stderr=writer, env=environment):
        os.close(writer)
        with contextlib.suppress(OSError):  # which is how a terminal reports its end
            while chunk := os.read(reader, 65536):
                output += chunk
    os.close(reader)
    return output.decode()


# ---- The command line itself ----


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_and_the_manual_has_every_flag(command):
    text = run_cli(command, "--help").stdout
    assert text == run_cli("help", command).stdout
    assert f"ferrule {command}" in text and f"  {command} " in run_cli("--help").stdout
    assert max(map(len, text.splitlines())) <= 100
    manual = (ROOT / "docs" / "cli.md").read_text()
    own_flags = re.findall(r"^  (?:-\w,|   ) (--[\w-]+)", text.partition("\nOptions")[0], re.MULTILINE)
    assert own_flags and [flag for flag in own_flags if flag not in manual] == []


def test_version_through_the_package():
    result = subprocess.run([sys.executable, "-m", "ferrule", "--version"], capture_output=True, text=True, check=True)
    assert result.stdout == f"ferrule {ferrule.__version__}\n"


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("rnu model.onnx", 2, "did you mean 'run'"),
        ("model.onnx", 2, "did you mean 'ferrule run model.onnx'"),
        ("run", 2, "ferrule run MODEL"),
        ("run model.onnx in.npz", 2, "needs -i"),
        ("run model.onnx --treads 2", 2, "did you mean '--threads'"),
        ("run model.onnx --threads", 2, "--threads needs a value"),
        ("run model.onnx --compile-mode lazzy", 2, "did you mean 'lazy'"),
        ("run model.onnx --top many", 2, "--top takes a number"),
        ("run model.onnx --shape features=1x-3", 2, "1x-3"),
        ("bench model.onnx --runs 0", 2, "--runs is at least 1"),
        ("build model.onnx --range features=1x64:2x64", 2, "MIN:OPT:MAX"),
        ("build model.onnx --range batch=1x2:2x2:4x2", 2, "is a dimension"),
        ("build model.onnx --range bach=1:2:4", 3, "did you mean 'batch'"),
        ("cache claer", 2, "did you mean 'clear'"),
        ("run model.onnx -i featurs=in.npz", 3, "did you mean 'features'"),
        ("run model.onnx --shape bach=2", 3, "did you mean 'batch'"),
        ("run model.onnx --shape 1x63", 3, "[1, 63]"),
        ("inspect in.npz", 4, "in.npz"),
        ("ops Covn", 5, "Covn"),
        ("run absent.onnx", 6, "absent.onnx"),
        ("run model.onnx -i absent.npy", 6, "absent.npy"),
        ("run model.onnx --device openvino --openvino.library /absent", 7, "/absent"),
        ("run model.onnx --shape 99999999999999x64", 8, "features"),
    ],
)
def test_each_kind_of_error_has_its_exit_code(line, code, message):
    result = run_cli(*line.split(), expect=code)
    assert result.stdout == "" and result.stderr.startswith("error: ") and message in result.stderr


def test_a_failed_write_to_standard_output_is_an_error():
    with open("/dev/full", "w") as full:
        assert subprocess.run([CLI, "inspect", "model.onnx"], stdout=full, stderr=subprocess.DEVNULL).returncode == 6


def test_colour_is_only_for_terminals():
    assert "\033[" in run_on_terminal("inspect", "model.onnx")
    assert "\033" not in run_on_terminal("inspect", "model.onnx", NO_COLOR="1")
    assert "\033" not in run_on_terminal("inspect", "model.onnx", TERM="dumb")
    assert "\033" not in run_cli("inspect", "model.onnx").stdout


def test_control_characters_in_a_model_are_escaped():
    name = "a\033]0;b\a\r\x9b\x7f\u202ec"
    model = make_model([node("Relu", [name], [name + "y"], name=name)], {name: (np.float32, [name])}, [name + "y"])
    model.producer_name = model.doc_string = model.graph.name = name
    onnx.save(model, "odd.onnx")
    lines = ["run", "inspect", "inspect --json", "explain --exclude-ops Relu", "explain --json", "verify", "build -vv"]
    for line in [*lines, "bench -n 1", "run --shape 1x1", "run -i in.npz"]:
        result = subprocess.run([CLI, *line.split(), "odd.onnx"], capture_output=True)
        text = (result.stdout + result.stderr).decode()
        assert text and not set(text) & set("\033\a\r\x9b\x7f\u202e"), line
    assert run_json("inspect", "odd.onnx")["inputs"][0]["name"] == name


# ---- Commands ----


def test_run_shows_the_top_values_and_saves_all(model):
    text = run_cli("run", "model.onnx", "-i", "in.npz", "-o", "out.npz", "--top", "3", "--segments").stdout
    (expected,) = run_onnxruntime(model, {"features": random(2, 64)})
    assert_close(np.load("out.npz")["scores"], expected)
    shown = re.findall(r"^    \[(\d+), (\d+)\] +(\S+)", text, re.MULTILINE)
    assert [48 * int(row) + int(column) for row, column, _ in shown] == list(np.argsort(-expected, axis=None)[:3])
    assert float(shown[0][2]) == pytest.approx(expected.max(), 1e-4)
    assert re.search(r"segment_0 +cpu +2 nodes", text) and "[2, 48]" in text and re.search(r"Ran in [\d.]+ .?s", text)


def test_the_digits_example_sees_a_seven():
    folder = ROOT / "examples" / "digits"
    text = run_cli("run", folder / "digits.onnx", "-i", folder / "seven.png", "--top", "1").stdout
    assert "\n    [0, 7] " in text


def test_generated_inputs():
    inputs = {"x": (np.float32, ["n", "m"]), "ids": (np.int64, ["n", 50]), "mask": (np.bool_, ["n", None])}
    onnx.save(make_model([], inputs, inputs), "echo.onnx")

    def generated(*flags):
        run_cli("run", "echo.onnx", "-o", "out.npz", *flags)
        return dict(np.load("out.npz"))

    first = generated("--shape", "x=4x2500", "--fill", "mask=true")
    assert abs(first["x"].mean()) < 0.05 and abs(first["x"].std() - 1) < 0.05
    assert first["ids"].shape == (4, 50) and set(first["ids"].flat) == {0, 1}
    assert first["mask"].tolist() == [[True]] * 4
    assert np.array_equal(generated("--shape", "n=4", "--shape", "m=2500")["x"], first["x"])
    assert not np.array_equal(generated("--shape", "x=[4, 2500]", "--seed", "1")["x"], first["x"])
    assert "dimension 'n' is taken to be 1" in run_cli("run", "echo.onnx").stderr
    assert "int64, which has no 0.5" in run_cli("run", "echo.onnx", "--fill", "ids=0.5", expect=3).stderr


def test_inspect():
    facts = run_json("inspect", "model.onnx")
    assert facts["inputs"] == [{"name": "features", "type": "tensor(float)", "shape": ["batch", 64]}]
    assert (facts["operators"], facts["weight_bytes"]) == ({"MatMul": 1, "Softmax": 1}, WEIGHT.nbytes)
    text = run_cli("inspect", "model.onnx").stdout
    assert "features  float32  [batch, 64]" in text and "12.0 KiB in 1 tensor" in text


def test_explain_gives_the_sessions_report():
    session = ferrule.InferenceSession("model.onnx", exclude_ops=["Softmax"])
    assert run_json("explain", "model.onnx", "--exclude-ops", "Softmax") == session.report()
    assert run_cli("explain", "model.onnx", "--exclude-ops=Softmax", "--dry-run").stdout == session.summary(
        dry_run=True
    )
    run_cli("explain", "model.onnx", "--exclude-ops=Softmax", "--require-full", expect=5)
    run_cli("explain", "model.onnx", "--exclude-ops=Softmax", "--require-full", "--no-require-full")


def test_verify():
    assert "agrees" in run_cli("verify", "model.onnx", "-i", "in.npz").stdout
    assert run_json("verify", "model.onnx", "-i", "in.npz")["first_difference"] is None
    rounding_differs = run_cli("verify", "model.onnx", "--shape", "batch=64", "--tolerance", "0", expect=1)
    assert "segment_0 is the first that differs" in rounding_differs.stdout


def test_bench():
    result = run_json("bench", "model.onnx", "-i", "in.npz", "--runs", "20", "--threads", "1", "--trace", "trace.json")
    latency = result["latency_ms"]
    assert (result["runs"], result["stand_in_runs"], result["inputs"]) == (20, 0, {"features": [2, 64]})
    assert 0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["max"]
    assert latency["p99"] is None
    product = max(result["steps"], key=lambda step: step["flops"])
    assert product["flops"] == 2 * 2 * WEIGHT.size
    assert product["gflops"] == pytest.approx(product["flops"] / product["ms"] / 1e6)
    assert product["share_of_limit"] >= product["gflops"] / result["machine"]["gflops"] * 0.999
    assert sum(kind["ms"] for kind in result["kinds"]) == pytest.approx(sum(step["ms"] for step in result["steps"]))
    with open("trace.json") as file:
        events = [event for event in json.load(file)["traceEvents"] if event["ph"] == "X"]
    assert [event["args"]["step"] for event in events] == [step["name"] for step in result["steps"]]
    assert all(event["ts"] >= 0 and event["dur"] > 0 for event in events)
    text = run_cli("bench", "model.onnx", "--seconds", "0.01", "--steps", "all", "--threads", "1").stdout
    assert all(word in text for word in ("p50", "GFLOP/s", "of limit", "By kind of step"))


@pytest.mark.parametrize(("runs", "shown"), [(2, []), (10, ["p90"]), (99, ["p90"]), (100, ["p90", "p99"])])
def test_bench_shows_only_the_percentiles_that_it_has_runs_for(runs, shown):
    text = run_cli("bench", "model.onnx", "--runs", str(runs), "--threads", "1").stdout
    assert [name for name in ("p90", "p99") if name in text] == shown


def test_build_makes_a_bundle_and_profiles_for_another(model):
    np.savez("other.npz", features=random(5, 64))
    flags = ["--strategy", "optimal", "-o", "model.ferrule", "--save-profiles", "first.json"]
    assert "2 engines" in run_cli("build", "model.onnx", "in.npz", "other.npz", *flags).stdout
    run_cli("run", "model.ferrule", "-i", "other.npz", "-o", "out.npz")
    assert_close([np.load("out.npz")["scores"]], run_onnxruntime(model, {"features": random(5, 64)}))
    assert "2 engines" in run_cli("build", "model.onnx", "--profiles", "first.json").stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_stated_ranges(encoding, tmp_path):
    ranges = {"inputs": {"features": {"min": [1, 64], "opt": [2, 64], "max": [9, 64]}}}
    (tmp_path / "ranges.json").write_text(json.dumps(ranges, indent=1), encoding, newline="\r\n")
    run_cli("build", "model.onnx", "--profiles", "ranges.json", "--save-profiles", "a.json")
    run_cli("build", "model.onnx", "--range", "features=1x64:2x64:9x64", "--save-profiles", "b.json")
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()
    (tmp_path / "ranges.json").write_text('{\n "inputs": nothing}', encoding)
    assert "line 2, column 12" in run_cli("build", "model.onnx", "--profiles", "ranges.json", expect=3).stderr


@pytest.mark.parametrize(
    ("ranges", "batch"),
    [
        ("batch=1:2:8 length=4:16:64", [1, 2, 8]),
        ("ids=1x4:2x16:8x64 width=3:3:3", [1, 2, 8]),
        ("length=4:16:64", [1] * 3),
    ],
)
def test_ranges_of_dimensions(ranges, batch, tmp_path):
    shape = np.float32, ["batch", "length"]
    inputs = {"ids": shape, "mask": shape, "extra": (np.float32, ["width", 5])}
    onnx.save(make_model([node("Mul", "ids mask", "y"), node("Neg", "extra", "z")], inputs, "y z"), "named.onnx")
    flags = [word for each in ranges.split() for word in ("--range", each)]
    result = run_cli("build", "named.onnx", *flags, "--save-profiles", "named.json")
    assert ("'batch' is taken to be 1" in result.stderr) == (batch == [1] * 3)
    lengths = dict(zip(["min", "opt", "max"], zip(batch, [4, 16, 64], strict=True), strict=True))
    width = 3 if "width" in ranges else 1
    stated = {"ids": lengths, "mask": lengths, "extra": dict.fromkeys(lengths, (width, 5))}
    (tmp_path / "stated.json").write_text(json.dumps({"inputs": stated}))
    run_cli("build", "named.onnx", "--profiles", "stated.json", "--save-profiles", "expected.json")
    assert (tmp_path / "named.json").read_text() == (tmp_path / "expected.json").read_text()


def test_broken_utf16_is_refused(tmp_path):
    (tmp_path / "ranges.json").write_bytes('{"inputs": {"\ud800x": {}}}'.encode("utf-16", "surrogatepass"))
    assert "not text in UTF-8 or UTF-16" in run_cli("build", "model.onnx", "--profiles", "ranges.json", expect=3).stderr


def test_devices():
    assert re.search(r"cpu +available", run_cli("devices").stdout)
    assert re.search(r"openvino +unavailable .*/absent", run_cli("devices", "--openvino.library=/absent").stdout)
    assert "reference" in [device["name"] for device in run_json("devices")]


def test_ops():
    rows = ferrule.operators(backends=["cpu", "reference"])
    assert run_json("ops", "conv", "--backends", "cpu,reference") == sorted(
        (row for row in rows if row["op"] == "Conv"), key=lambda row: (row["backend"], row["min_opset"] or 0)
    )
    assert re.search(r"Conv +cpu .*float32", run_cli("ops", "Conv", "--backends", "cpu").stdout)
    lines = run_cli("ops", "--markdown", "--backends", "reference").stdout.splitlines()
    assert lines[:2] == ["| Operator | reference |", "|---|---|"] and "| Gelu | 20+ |" in lines


def test_cache_lists_and_clears_only_its_own_files(cache_dir):
    weights = {"w": random(512, 1024)}
    onnx.save(make_model([node("MatMul", "x w", "y")], {"x": random(4, 512)}, "y", weights), "large.onnx")
    run_cli("build", "large.onnx")
    (cache_dir / "notes.txt").write_text("mine")
    listing = run_json("cache")
    assert listing["directory"] == str(cache_dir) and listing["entries"][0]["name"] in run_cli("cache").stdout
    assert "Removed" in run_cli("cache", "clear").stdout
    assert run_json("cache", "list")["entries"] == [] and (cache_dir / "notes.txt").exists()
    assert "off" in run_cli("cache", "--cache-dir", "").stdout
