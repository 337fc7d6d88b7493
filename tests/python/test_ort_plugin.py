"""Stock ONNX Runtime with the plug-in gives the answers that it gives alone."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from plugin_host import NAME, groups, open_hosted, plugin_devices
from random_graphs import random_graph
from support import assert_close, make_graph, make_model, node, open_session, random, run_onnxruntime, value_info
from test_random_graphs import assert_same

import ferrule

ROWS = (np.float32, ["rows", 96])


def layers(seed=0):
    """Two of its weights are too large to be written into the model that Ferrule is handed."""
    nodes = [
        node("MatMul", "x first", "a"),
        node("Add", "a bias", "b"),
        node("Tanh", "b", "c"),
        node("MatMul", "c second", "y"),
    ]
    weights = {"first": random(96, 1000) / 10, "bias": random(1000), "second": random(1000, 96, seed=seed)}
    return make_model(nodes, {"x": ROWS}, {"y": ROWS}, weights)


def check(model, *feeds, **options):
    """Gives the groups that Ferrule took."""
    session = open_hosted(model, **options)
    for feed in feeds:
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    return groups(session)


@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize("compile_mode", ["strict", "background"])
def test_a_supported_model_is_one_group_for_every_shape(optimise, compile_mode):
    feeds = [{"x": random(rows, 96)} for rows in (3, 1, 0, 40, 3, 3)]
    (group,) = check(layers(), *feeds, optimise=optimise, compile_mode=compile_mode)
    assert "Tanh" in group and "MatMul" in group


def test_runs_may_overlap():
    session, feeds = open_hosted(layers(), threads=2), [{"x": random(1 + i % 5, 96, seed=i)} for i in range(20)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    assert session.get_providers() == [NAME, "CPUExecutionProvider"]
    for feed, outputs in zip(feeds, results, strict=True):
        assert_close(outputs, run_onnxruntime(layers(), feed))


def test_results_are_written_into_bound_outputs():
    session, x, y = open_hosted(layers()), random(2, 96), np.zeros((2, 96), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_close([y], run_onnxruntime(layers(), {"x": x}))
    binding.bind_output("y", "cpu", 0, np.float32, (1, 96), y.ctypes.data)
    with pytest.raises(RuntimeError, match=r"(?i)shape"):
        session.run_with_iobinding(binding)


def test_beside_nodes_of_the_host_it_works_on_the_hosts_threads_unless_given_its_own():
    script = """
from pathlib import Path
from plugin_host import host_settings, open_hosted
from support import assert_close, random, run_onnxruntime
from test_ort_plugin import layers
feed = {"x": random(300, 96)}
for host_threads, threads in (1, None), (3, None), (3, 2):
    settings = host_settings()
    settings.intra_op_num_threads = host_threads
    session = open_hosted(layers(), settings=settings, exclude_ops="Tanh", threads=threads)
    assert_close(session.run(None, feed), run_onnxruntime(layers(), feed))
    print("ferrule-compute\\n" in [name.read_text() for name in Path("/proc/self/task").glob("*/comm")])
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert result.stdout.split() == ["False", "False", "True"], result.stderr


# ---- What is left to the host ----


@pytest.mark.parametrize(
    "refused",
    [
        node("Inverse", "a", "b", domain="com.microsoft"),
        node("Hardmax", "a", "b", name="excluded"),
        node("ReverseSequence", "a lengths", "b"),
    ],
    ids=["unknown", "excluded", "only in reference"],
)
def test_no_group_surrounds_a_refused_node(refused):
    nodes = [node("MatMul", "x w", "a"), refused, node("Mul", "a b", "c"), node("MatMul", "c w", "y")]
    x = random(4, 4)
    model = make_model(nodes, {"x": x}, {"y": x}, {"w": random(4, 4, seed=1), "lengths": np.arange(1, 5)})
    assert check(model, {"x": x}, exclude_ops="Hardmax") == [["MatMul"], ["MatMul", "Mul"]]


def test_nodes_that_keep_ferrule_from_opening_the_model_are_found_among_many():
    nodes = [node("Cos" if i in (3, 7) else "Sin", f"v{i}", f"v{i + 1}") for i in range(12)]
    model = make_model(nodes, {"v0": ROWS}, {"v12": ROWS})
    taken = check(model, {"v0": random(2, 96)}, exclude_ops="Cos", require_full=True)
    assert taken == [["Sin"] * 3, ["Sin"] * 3, ["Sin"] * 4]


def test_a_rank_past_the_limit_stays_with_the_host():
    nodes = [node("MatMul", "x w", "a"), node("Add", "a deep", "b"), node("Neg", "b", "y")]
    model = make_model(nodes, {"x": ROWS}, "y", {"w": random(96, 2), "deep": random(*[1] * 13)})
    assert check(model, {"x": random(2, 96)}) == [["MatMul"]]


def test_a_reason_is_logged_for_each_node_that_is_left(capfd):
    x = random(4, 4)
    nodes = [node("Inverse", "x", "a", domain="com.microsoft", name="odd"), node("Relu", "a", "b", name="alone")]
    nodes.append(node("ReverseSequence", "b lengths", "y", name="two\nlines\x1b[2J"))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 1
    options.add_provider_for_devices(plugin_devices(), {})
    model = make_model(nodes, {"x": x}, {"y": x}, {"lengths": np.arange(1, 5)})
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    log = capfd.readouterr().err
    assert "'odd' (Inverse) is left to ONNX Runtime: Ferrule does not know the operator" in log
    assert "'alone' (Relu) is left to ONNX Runtime: its group would be too small" in log
    assert r"'two\nlines\u001b[2J' (ReverseSequence) is left to ONNX Runtime" in log


def test_cheap_nodes_between_refused_ones_are_left_too():
    nodes = [node(("Sin", "Cos")[i % 2], f"v{i}", f"v{i + 1}") for i in range(30)]
    model, feed = make_model(nodes, {"v0": ROWS}, {"v30": ROWS}), {"v0": random(2, 96)}
    assert check(model, feed, exclude_ops="Cos") == []
    assert check(model, feed, exclude_ops="Cos", min_segment_size=1) == [["Sin"]] * 15


def test_strings_and_sequences_stay_with_the_host():
    nodes = [
        node("Cast", "text", "x", to=TensorProto.FLOAT),
        node("MatMul", "x w", "a"),
        node("SplitToSequence", "a", "rows"),
        node("ConcatFromSequence", "rows", "b", axis=1),
        node("MatMul", "b w", "y"),
    ]
    text = np.array([["1", "2.5"]], object)
    model = make_model(nodes, {"text": text}, {"y": (np.float32, None)}, {"w": random(2, 2)})
    assert check(model, {"text": text}) == [["MatMul"], ["MatMul"]]


def test_shapes_may_depend_on_data():
    nodes = [
        node("NonZero", "mask", "hits"),
        node("Squeeze", "hits zero", "rows"),
        node("Gather", "w rows", "a"),
        node("Tanh", "a", "y"),
        node("Shape", "y", "count", end=1),
        node("Mul", "count more", "size"),
        node("Expand", "one size", "ones"),
    ]
    weights = {"w": random(5, 96), "zero": [0], "one": np.float32(1)}
    model = make_model(nodes, {"mask": (bool, [5]), "more": (np.int64, [1])}, "y ones", weights)
    feeds = [{"mask": np.arange(5) < hits, "more": np.array([more])} for hits, more in [(0, 1), (5, 1), (5, 2), (0, 3)]]
    (group,) = check(model, *feeds)
    assert "Expand" in group


def test_a_stale_shape_at_a_border_is_only_a_hint():
    nodes = [node("Inverse", "x", "a", domain="com.microsoft"), node("MatMul", "a a", "y")]
    model = make_model(nodes, {"x": (np.float32, None)}, {"y": (np.float32, None)})
    model.graph.value_info.append(value_info("a", (np.float32, [2, 2])))
    assert check(model, {"x": random(2, 2)}, {"x": random(3, 4, 4)}) == [["MatMul"]]


def test_unused_nodes_and_odd_outputs():
    nodes = [
        node("MatMul", "x w", "a"),
        node("Identity", "a", "same"),
        node("Identity", "x", "input"),
        node("Neg", "w", "constant"),
        node("ReverseSequence", "a lengths", "left"),
        node("MatMul", "w w", "unused"),
        node("Mul", "unused left", "also_unused"),
    ]
    x = random(4, 4)
    model = make_model(
        nodes, {"x": x}, "a same input constant left", {"w": random(4, 4, seed=1), "lengths": np.arange(1, 5)}
    )
    assert check(model, {"x": x}) == [["Identity", "Identity", "MatMul", "Neg"]]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_cut_at_random_operators(seed):
    graph = random_graph(seed)
    if not all(each.size and np.isfinite(each).all() for each in graph.values.values()):
        graph = random_graph(0)  # ONNX Runtime drops NaN, and refuses some empty cases
    model = graph.model()
    ops = sorted({each.op_type for each in model.graph.node})
    excluded = np.random.default_rng(seed).choice(ops, 1 + len(ops) // 5)
    options = {"exclude_ops": ",".join(excluded), "min_segment_size": 1}
    session = open_hosted(model, entries={"session.x64quantprecision": "1"}, **options)
    assert_same(graph, model, session.run(None, graph.feed), "the plug-in")
    assert groups(session)


# ---- Control flow and functions ----


@pytest.mark.parametrize("optimise", [False, True])
def test_bodies_are_claimed_and_read_outer_values(optimise):
    like = (np.float32, [2, 96])
    then = make_graph([node("MatMul", "carried w", "t"), node("Add", "t inner", "u")], {}, {"u": like})
    other = make_graph([node("MatMul", "x w", "e"), node("Mul", "e own", "f")], {}, {"f": like}, {"own": random(96)})
    body = make_graph(
        [
            node("Less", "trip two", "early"),
            node("If", "early", "next", then_branch=then, else_branch=other),
            node("Identity", "going", "still"),
        ],
        {"trip": (np.int64, []), "going": (bool, []), "carried": like},
        {"still": (bool, []), "next": like},
    )
    nodes = [node("MatMul", "x w", "inner"), node("Loop", ["trips", "", "x"], "y", body=body)]
    weights = {"w": random(96, 96) / 10, "two": np.int64(2)}
    model = make_model(nodes, {"x": like, "trips": (np.int64, [])}, {"y": like}, weights)
    feeds = [{"x": random(2, 96), "trips": np.array(trips)} for trips in (0, 2, 3)]
    assert sum("MatMul" in group or "Gemm" in group for group in check(model, *feeds, optimise=optimise)) == 3


def test_a_local_function_is_claimed_once_the_host_has_inlined_it():
    model = make_model([node("Square", "x", "y", domain="local")], {"x": random(4, 4)}, {"y": random(4, 4)})
    body = [node("MatMul", "a a", "b")]
    model.functions.append(helper.make_function("local", "Square", ["a"], ["b"], body, [helper.make_opsetid("", 21)]))
    assert check(model, {"x": random(4, 4)}) == [["MatMul"]]


# ---- Weights ----


def test_a_quantised_weight_joins_the_group_that_reads_it():
    nodes = [
        node("DequantizeLinear", "packed scale", "w"),
        node("MatMul", "x x", "a"),
        node("Inverse", "a", "b", domain="com.microsoft"),
        node("MatMul", "b w", "y"),
    ]
    x = random(3, 3)
    model = make_model(nodes, {"x": x}, "y", {"scale": np.float32(0.5)})
    model.graph.initializer.append(
        helper.make_tensor("packed", TensorProto.INT4, [3, 11001], np.arange(33003) % 15 - 7)
    )
    assert check(model, {"x": x}) == [["DequantizeLinear", "MatMul"], ["MatMul"]]


def test_a_weight_that_is_also_an_input_can_be_fed():
    model = layers()
    model.graph.input.append(value_info("bias", random(1000)))
    feed = {"x": random(2, 96)}
    assert len(check(model, feed, feed | {"bias": random(1000, seed=5)})) == 1


def open_files():
    return [os.readlink(entry) for entry in list(Path("/proc/self/fd").iterdir()) if entry.is_symlink()]


@pytest.mark.parametrize("one_file", [True, False])
def test_external_weights_are_read_where_they_are(tmp_path, monkeypatch, one_file):
    (tmp_path / "a földer").mkdir()
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.chdir(tmp_path)
    onnx.save(layers(), "a földer/model.onnx", save_as_external_data=True, all_tensors_to_one_file=one_file)
    session, feed = open_hosted("a földer/model.onnx"), {"x": random(2, 96)}
    assert not [name for name in open_files() if name.startswith(str(tmp_path / "temporary"))]
    monkeypatch.chdir("/")
    assert_close(session.run(None, feed), run_onnxruntime(layers(), feed))


def test_external_weights_past_4_gib(tmp_path):
    model = layers()
    weight = model.graph.initializer[0]
    with open(tmp_path / "sparse.bin", "wb") as file:
        file.seek(offset := (1 << 32) + 4096)
        file.write(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, "sparse.bin", offset, len(weight.raw_data))
    weight.ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    feed = {"x": random(2, 96)}
    assert_close(open_hosted(tmp_path / "model.onnx", cache_dir="").run(None, feed), run_onnxruntime(layers(), feed))


def test_external_weights_of_a_model_in_memory(tmp_path):
    onnx.save(layers(), tmp_path / "model.onnx", save_as_external_data=True)
    entries = {"session.model_external_initializers_file_folder_path": str(tmp_path)}
    session, feed = open_hosted((tmp_path / "model.onnx").read_bytes(), entries=entries), {"x": random(2, 96)}
    assert_close(session.run(None, feed), run_onnxruntime(layers(), feed))


@pytest.mark.parametrize(("folder", "names_cache"), [(".", False), (".", True), ("missing", True)])
def test_copied_weights_reach_a_disk_only_with_cache_dir_and_leave_no_file(tmp_path, monkeypatch, folder, names_cache):
    monkeypatch.setenv("TMPDIR", str(tmp_path / folder))
    if not names_cache:
        monkeypatch.delenv("FERRULE_CACHE_DIR")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    held = str(tmp_path) if names_cache and folder == "." else "/memfd:ferrule"
    session, feed = open_hosted(layers()), {"x": random(2, 96)}
    assert sum(name.startswith(held) for name in open_files()) == 1 and not list(tmp_path.iterdir())
    assert_close(session.run(None, feed), run_onnxruntime(layers(), feed))
    del session
    assert not any(name.startswith(held) for name in open_files())


def test_only_equal_models_have_equal_keys_in_the_disk_cache(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    sessions = [open_hosted(layers(seed), cache_dir=folder) for seed, folder in zip((0, 0, 1), folders, strict=True)]
    for session in sessions:
        session.run(None, {"x": random(2, 96)})
    deadline = time.monotonic() + 60
    while not all(keys := [{path.name for path in folder.glob("*.index")} for folder in folders]):
        assert time.monotonic() < deadline, "nothing was written"
        time.sleep(0.05)
    assert keys[0] == keys[1] != keys[2]


# ---- Errors and life ----


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, "did you mean 'threads'"),
        ({"device": "cpu:9"}, "there is no device 'cpu:9'"),
        ({"placement": "a=cpu"}, "does not take the option placement"),
        ({"outputs": "y"}, "does not take the option outputs"),
        ({"entries": {"ep.context_enable": "1"}}, "no EPContext model"),
    ],
)
def test_a_wrong_option_is_an_error(options, message):
    with pytest.raises(Exception, match=message):
        open_hosted(layers(), **options)


@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 1e-3), ("int8", 3e-2)])
def test_a_lower_precision_reaches_the_groups(precision, tolerance):
    x, w = random(64, 256), random(256, 256)
    model = make_model([node("MatMul", "x w", "y")], {"x": x}, {"y": (np.float32, [64, 256])}, {"w": w})
    (y,) = open_hosted(model, precision=precision).run(None, {"x": x})
    assert_close(y, x.astype(np.float64) @ w, tolerance)
    np.testing.assert_array_equal(y, open_session(model, precision=precision).run(None, {"x": x})[0])


def test_a_failed_run_says_why_and_leaves_the_session_usable():
    model = make_model([node("Gather", "w i", "y", name="pick")], {"i": (np.int64, [1])}, "y", {"w": random(3)})
    session = open_hosted(model)
    with pytest.raises(Exception, match=r"Ferrule: .*77"):
        session.run(None, {"i": np.array([77])})
    assert_close(session.run(None, {"i": np.array([1])}), [random(3)[1:2]])


def test_a_host_without_the_python_package_may_unload_the_plugin(tmp_path):
    plugin_devices()
    onnx.save(layers(), tmp_path / "model.onnx")
    script = f"""
import numpy, onnxruntime
for _ in range(2):
    onnxruntime.register_execution_provider_library("any name", {ferrule.ort.get_library_path()!r})
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices([d for d in onnxruntime.get_ep_devices() if d.ep_name == {NAME!r}], {{}})
    session = onnxruntime.InferenceSession("model.onnx", options)
    for _ in range(3):
        print(session.get_providers()[0], session.run(None, {{"x": numpy.ones((64, 96), "f")}})[0].shape)
    del session, options
    onnxruntime.unregister_execution_provider_library("any name")
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, f"{NAME} (64, 96)\n" * 6), result.stderr
