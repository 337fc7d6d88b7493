"""What the `openvino` and `onnxruntime` backends have in common, and the two together."""

import itertools
import json
import os
import re
import signal
import sys
import time

import decoders
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_cases import load_suite
from onnxruntime.capi import onnxruntime_pybind11_state
from support import (
    ROOT,
    assert_close,
    make_model,
    node,
    open_session,
    random,
    require_backend,
    run_cli,
    run_onnxruntime,
    run_whole,
    value_info,
)
from test_onnx_suite import FAILURES, assert_same

import ferrule

F32 = np.float32
RELU = make_model([node("Relu", "x", "y")], {"x": (F32, ["n"])}, "y")

# Random outputs, and Fourier transforms whose stored zeros are held to a tolerance that only float64 meets.
NOT_COMPARABLE = ("test_training_dropout", "test_dft", "test_stft")
# These ask for a relative bound on an output that is near 0 because terms near 1 cancel, or for the very float16 that
# NumPy gives. Both runtimes are right to within the rounding of those terms.
WITHIN_ROUNDING = ("test_logsoftmax_small_log", "test_sce_small_loss", "test_geglu", "test_attention_4d_causal_fp16")
# A runtime ignores, misreads or crashes on something in each of these, so the sample always has them.
PITFALLS = (
    "test_attention_23_fullymasked_qk",
    "test_attention_bidirectional_window",
    "test_averagepool_1d_dilations_same",
    "test_cast_FLOAT_to_INT4",
    "test_celu_float16",
    "test_constant_pad_negative_pads",
    "test_logsoftmax_axis_1_expanded_ver29",
    "test_maxunpool_export_4d",
    "test_mod_float32_mixed_sign_fmod_0",
    "test_reduce_max_empty_set_bool",
    "test_spacetodepth_crd_mode",
)


@pytest.fixture(params=["openvino", "onnxruntime"])
def vendor(request):
    require_backend(request.param)
    return request.param


def test_one_model_over_three_backends():
    require_backend("openvino")
    require_backend("onnxruntime")
    nodes = [
        node("Conv", "x k", "features", name="conv", pads=[1, 1, 1, 1]),
        node("Relu", "features", "active", name="relu"),
        node("Flatten", "active", "flat", name="flatten"),
        node("Trilu", "flat", "upper", name="foreign", domain="com.microsoft"),
        node("MatMul", "upper w", "logits", name="head"),
        node("Softmax", "logits", "y", name="head_softmax"),
    ]
    weights = {"k": random(16, 8, 3, 3), "w": random(16 * 16 * 16, 10) / 400}
    model = make_model(nodes, {"x": (F32, ["n", 8, 16, 16])}, "y", weights)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("upper", onnx.TensorProto.FLOAT, None))
    session = open_session(model, backends=["openvino", "cpu", "onnxruntime"], placement={"head*": "cpu"})
    for batch in (2, 5):
        feed = {"x": random(batch, 8, 16, 16)}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert [(each["device"], each["nodes"]) for each in session.report()["segments"]] == [
        ("openvino:CPU", ["conv", "relu", "flatten"]),
        ("onnxruntime:CPU", ["foreign"]),
        ("cpu", ["head", "head_softmax"]),
    ]
    assert session.stats()["stand_in_runs"] == 0
    summary = session.summary()
    for words in ["openvino:CPU", "onnxruntime:CPU", "no converter for com.microsoft.Trilu"]:
        assert words in summary


def test_every_operator_that_it_names_exists(vendor):
    """Operators are strings on the public interface, so the compiler would let a misspelt one pass."""
    schemas = [*onnx.defs.get_all_schemas(), *onnxruntime_pybind11_state.get_all_operator_schema()]
    real = {(schema.domain, schema.name) for schema in schemas}
    rows = [row for row in ferrule.operators(backends=[vendor]) if row["backend"] == vendor]
    declared = {(row["domain"], row["op"]) for row in rows if row["op"] != "*"}
    assert len(declared) > 100
    assert not declared - real

    # The checks name operators too. Any string there whose words are all capitalised is such a list.
    source = "".join(path.read_text() for path in (ROOT / "backends" / vendor).glob("con[sv]*.c"))
    lists = re.findall(r'"((?:[A-Z]\w*\b ?)+)"', source)
    named = set(" ".join(lists).split()) - {"CRD", "SAME"}  # values of attributes
    assert named >= {op for _, op in declared}
    assert not named - {op for _, op in real}


def test_a_missing_library_is_named_beside_what_there_is(vendor, tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    for library in [tmp_path / "absent.so", tmp_path / "text.so", tmp_path]:
        with pytest.raises(ferrule.UnavailableError, match=rf"'{vendor}'.*{library}.*available devices.*reference"):
            open_session(RELU, backends=[vendor], **{vendor: {"library": library}})
        (row,) = [each for each in ferrule.devices(**{vendor: {"library": library}}) if each["backend"] == vendor]
        assert not row["available"]
        assert str(library) in row["reason"]


def test_another_library_is_refused(vendor):
    with pytest.raises(ferrule.UnavailableError, match="its library has no function"):
        open_session(RELU, backends=[vendor], **{vendor: {"library": "libm.so.6"}})


def test_a_missing_device_is_named_beside_what_there_is(vendor):
    with pytest.raises(ferrule.UnavailableError, match=rf"no device '{vendor}:9'.*{vendor}:CPU"):
        open_session(RELU, device=f"{vendor}:9")


def test_the_tool_finds_the_wheel_in_a_virtual_environment(vendor):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_LIBRARY")}
    devices = json.loads(run_cli("devices", "--json", env=environment | {"VIRTUAL_ENV": sys.prefix}).stdout)
    assert any(each["name"] == f"{vendor}:CPU" and each["available"] for each in devices)


def test_an_unknown_setting_is_an_error(vendor):
    with pytest.raises(ferrule.Error, match="NO_SUCH_THING"):
        open_session(RELU, backends=[vendor], **{vendor: {"NO_SUCH_THING": 1}})


def test_one_engine_serves_every_shape_with_its_shape_arithmetic(vendor):
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "rows"),
        node("Gather", "shape one", "columns"),
        node("Div", "columns two", "half"),
        node("Mul", "rows two", "double"),
        node("Concat", "double half", "target", axis=0),
        node("Reshape", "x target", "folded"),
        node("Softmax", "folded", "y"),
    ]
    weights = {"zero": [0], "one": [1], "two": [2]}
    model = make_model(nodes, {"x": (F32, ["n", "m"])}, "y", weights)
    session = open_session(model, backends=[vendor], require_full=True)
    for shape in [(2, 4), (7, 10), (1, 2)]:
        feed = {"x": random(*shape)}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats()["compiles"] == 1


def rows_kept_by_masks(count):
    """Each input of the last segment is declared to have 2 rows, but has as many as its mask keeps."""
    kept = [f"kept{i}" for i in range(count)]
    nodes = [node("Compress", f"x keep{i}", kept[i], axis=0) for i in range(count)]
    nodes += [node("Concat", kept, "all", axis=0), node("MatMul", "all w", "y")]
    x, w = random(6, 32), random(32, 64)
    model = make_model(nodes, {"x": x} | {f"keep{i}": (bool, [6]) for i in range(count)}, "y", {"w": w})
    model.graph.value_info.extend(value_info(name, (F32, [2, 32])) for name in kept)

    def feed(rows):
        return {"x": x} | {f"keep{i}": np.arange(6) < each for i, each in enumerate(rows)}

    def check(session, rows):
        assert_close(session.run(None, feed(rows)), [np.concatenate([x[:each] for each in rows]).astype(float) @ w])

    return model, feed, check


def test_inputs_that_break_a_hint_get_an_engine_that_is_counted_and_stored(vendor):
    model, _, check = rows_kept_by_masks(1)
    # ONNX Runtime's sessions cannot be saved. The wide one that the first request gets then serves the others too.
    second_session = (0, 2) if vendor == "openvino" else (1, 0)
    for counts, expected in [([2, 5, 3, 2], (2, 0)), ([4, 2, 1], second_session)]:
        session = open_session(model, backends=[vendor], exclude_ops=["Compress"], min_segment_size=1)
        for count in counts:
            check(session, [count])
        session.wait()
        stats = session.stats()["segments"][-1]
        assert (stats["compiles"], stats["disk_hits"]) == expected


@pytest.mark.parametrize("cache_bytes", [1, 1 << 30])
def test_broken_hints_cost_one_engine_each_in_any_combination(vendor, cache_bytes):
    model, _, check = rows_kept_by_masks(3)
    session = open_session(
        model, backends=[vendor], exclude_ops=["Compress"], min_segment_size=1, cache_bytes=cache_bytes
    )
    for rows in 2 * list(itertools.product([2, 5], repeat=3)):
        check(session, rows)
        session.wait()
    stats = session.stats()["segments"][-1]
    assert (stats["compiles"], stats["disk_hits"]) == (4, 0)


def test_a_frozen_session_without_a_stand_in_serves_inputs_that_break_a_hint(vendor, tmp_path):
    model, feed, check = rows_kept_by_masks(1)
    options = {"cache_dir": "", "compile_mode": "frozen"}
    session = open_session(model, backends=[vendor], exclude_ops=["Compress"], min_segment_size=1, **options)
    session.build([feed([2])])
    session.save(tmp_path / "model.ferrule")
    check(session, [5])
    if vendor == "openvino":  # ONNX Runtime's sessions cannot be saved
        check(open_session(tmp_path / "model.ferrule", **options), [5])


def test_only_openvino_needs_an_engine_for_each_rank(vendor):
    session = open_session(make_model([node("Neg", "x", "y")], {"x": (F32, None)}, "y"), backends=[vendor])
    for shape in [(3,), (2, 4), (5,), (7, 1)]:
        assert_close(session.run(None, {"x": random(*shape)}), [-random(*shape)], 0)
    assert session.stats()["compiles"] == (2 if vendor == "openvino" else 1)


def test_a_segment_after_data_dependent_shapes(vendor):
    nodes = [
        node("Compress", "x keep", "kept", axis=0),
        node("MatMul", "kept w", "product"),
        node("Relu", "product", "y"),
    ]
    model = make_model(nodes, {"x": (F32, [6, 32]), "keep": (bool, [6])}, "y", {"w": random(32, 64)})
    session = open_session(model, backends=[vendor], exclude_ops=["Compress"], min_segment_size=1)
    for count in [0, 5, 0, 1]:
        feed = {"x": random(6, 32), "keep": np.arange(6) < count}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert [each["backend"] for each in session.report()["segments"]] == ["reference", vendor]


@pytest.mark.parametrize("shape", [[4], ["n"]])
def test_outputs_that_the_vendor_finds_to_be_an_input_or_each_other(vendor, shape):
    nodes = [node("Max", "x", "same"), node("Neg", "x", "y"), node("Sum", "y", "twin"), node("Mul", "x one", "also")]
    model = make_model(nodes, {"x": (F32, shape)}, "same y twin also", {"one": F32(1)})
    session = open_session(model, backends=[vendor], require_full=True)
    for x in (random(4), random(4, seed=1)):
        assert_close(session.run(None, {"x": x}), [x, -x, -x, x], 0)


def test_a_size_of_one_is_expanded_to_nothing(vendor):
    nodes = [node("Neg", "x", "n"), node("Expand", "n shape", "e"), node("Neg", "e", "y")]
    model = make_model(nodes, {"x": random(2, 1, 3)}, "y", {"shape": [2, 0, 3]})
    (y,) = open_session(model, backends=[vendor], min_segment_size=1).run(None, {"x": random(2, 1, 3)})
    assert y.shape == (2, 0, 3)


@pytest.mark.parametrize("form", ["genai", "plain"])
def test_a_decoder_reads_a_prompt_and_then_single_tokens(vendor, form):
    decoder, tokens = decoders.decoder(form, layers=1), [5, 9, 33, 4, 71, 20]
    session, past, logits = open_session(decoder.model, backends=[vendor, "cpu"]), None, []
    for piece in np.split(tokens, [3, 4, 5]):
        step_logits, *past = session.run(None, decoder.feed(piece, past))
        logits.append(step_logits[0])
    assert_close(np.concatenate(logits), decoder.logits(tokens), 1e-4)
    segments = session.report()["segments"]
    assert segments[-1]["backend"] == vendor and len(segments) <= 4
    assert not any(segment["failures"] for segment in segments)


def test_large_weights(vendor):
    table, rows = random(5000, 1024), np.array([4999, 0, 77])
    model = make_model([node("Gather", "table rows", "y")], {"rows": rows}, "y", {"table": table})
    assert_close(run_whole(vendor, model, {"rows": rows}), [table[rows]], 0)


def test_nodes_may_share_a_name(vendor):
    x = random(5)
    model = make_model([node("Neg", "x", "n", name="same"), node("Abs", "n", "y", name="same")], {"x": x}, "y")
    assert_close(run_whole(vendor, model, {"x": x}), [abs(x)])


@pytest.mark.parametrize("opset", [11, 13, 17, 21])
def test_expanded_nodes_are_written_at_the_models_opset(vendor, opset):
    """Ferrule expands SkipLayerNormalization to nodes of the newest opset, and Softmax changed its meaning at 13."""
    nodes = [
        node("Softmax", "x", "soft", axis=1, name="softmax"),
        node("SkipLayerNormalization", "soft x scale", "y", domain="com.microsoft"),
    ]
    feed = {"x": random(2, 3, 8)}
    model = make_model(nodes, feed, {"y": feed["x"]}, {"scale": random(8)}, opset=opset)
    session = open_session(model, backends=[vendor], min_segment_size=1)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    segments = session.report()["segments"]
    assert (segments[0]["backend"], segments[0]["nodes"][0]) == (vendor, "softmax")
    assert not any(each["failures"] for each in segments)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_child_of_a_fork_runs_and_closes(vendor):
    feed = {"x": random(1 << 18)}
    session = open_session(RELU, backends=[vendor], require_full=True, threads=2, cache_dir="")
    session.run(None, feed)
    child = os.fork()
    if not child:
        right = False
        try:
            signal.alarm(60)
            right = np.array_equal(session.run(None, feed)[0], np.maximum(feed["x"], 0))
            del session
        finally:
            os._exit(not right)
    assert os.waitpid(child, 0)[1] == 0
    assert_close(session.run(None, feed), [np.maximum(feed["x"], 0)])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_each_descendant_has_onnxruntime_workers_of_its_own():
    """Those of its parent may have held a lock at the fork."""
    require_backend("onnxruntime")
    feed, weights = {"x": random(64, 64)}, {"w": random(64, 64, seed=1)}
    model = make_model([node("MatMul", "x w", "y")], feed, "y", weights)
    session = open_session(model, backends=["onnxruntime"], require_full=True, threads=8, cache_dir="")

    def run_and_fork(generations):
        assert_close(session.run(None, feed), [feed["x"].astype(np.float64) @ weights["w"]])
        assert len(os.listdir("/proc/self/task")) >= 8
        if not generations:
            return
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            return
        try:
            signal.alarm(60)
            run_and_fork(generations - 1)
            os._exit(0)
        finally:
            os._exit(1)

    run_and_fork(2)


def cancel_powers(session, size):
    options = ferrule.RunOptions()
    future = session.submit(None, {"x0": np.eye(size, dtype=F32)}, options)
    time.sleep(0.1)
    options.terminate = True
    return future.exception(60)


def powers(vendor, count, shape):
    nodes = [node("MatMul", f"x{i} x{i}", f"x{i + 1}") for i in range(count)]
    model = make_model(nodes, {"x0": (F32, shape)}, f"x{count}")
    session = open_session(model, backends=[vendor], require_full=True, cache_dir="")
    if shape[0] != "n":  # compiled ahead, so that it is the run that gets cancelled
        session.set_profiles({"inputs": {"x0": {"min": shape, "opt": shape, "max": shape}}})
        session.build()
    return session


def test_a_run_is_cancelled_inside_the_vendors_library(vendor):
    """Left alone it would take many minutes."""
    assert isinstance(cancel_powers(powers(vendor, 300, [3000, 3000]), 3000), ferrule.CancelledError)


def test_answers_are_right_after_a_cancelled_run(vendor):
    session, small = powers(vendor, 20, ["n", "n"]), np.eye(2, dtype=F32)
    assert_close(session.run(None, {"x0": small}), [small])
    cancel_powers(session, 600)
    assert_close(session.run(None, {"x0": small}), [small])


def test_answers_are_right_after_a_run_that_failed_part_of_the_way(vendor):
    nodes = [node("MatMul", "x w", "product"), node("Softmax", "product", "soft"), node("Reshape", "soft shape", "y")]
    model = make_model(nodes, {"x": (F32, ["n", 8]), "shape": (np.int64, [2])}, "y soft", {"w": random(8, 8)})
    session = open_session(model, backends=[vendor], require_full=True)
    good = {"x": random(2, 8), "shape": np.array([4, 4])}
    for _ in range(2):
        assert_close(session.run(None, good), run_onnxruntime(model, good))
        with pytest.raises(ferrule.Error, match=r"(?i)reshape"):
            session.run(None, good | {"x": random(5, 8)})


def assert_within_rounding(got, expected):
    for one, other in zip(got, expected, strict=True):
        rounding = 16 * float(ml_dtypes.finfo(other.dtype).eps) if other.itemsize > 2 else 2e-3
        np.testing.assert_allclose(one.astype(np.float64), other.astype(np.float64), rounding, rounding)


def test_onnxs_own_cases(vendor):
    """What the backend takes, it must answer rightly. This is a sample; FERRULE_ALL_CASES=1 runs them all."""
    cases = [case for case in load_suite("node") if not case[0].name.startswith(NOT_COMPARABLE)]
    if os.environ.get("FERRULE_ALL_CASES") != "1":
        cases = [case for case in cases if len(case[1].graph.node) == 1][::9] + load_suite("node", PITFALLS)
    taken, wrong = 0, []
    for case, model, inputs, expected in cases:
        if case.name in FAILURES:
            continue
        try:
            session = open_session(model, backends=[vendor], min_segment_size=1, cache_dir="")
            if any(each["backend"] == vendor for each in session.report()["segments"]):
                got = session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})
                if case.name.startswith(WITHIN_ROUNDING):
                    assert_within_rounding(got, expected)
                else:
                    assert_same(got, expected, case)
                segments = session.report()["segments"]
                is_one_node = len(model.graph.node) == sum(len(each["nodes"]) for each in segments) == 1
                assert not (is_one_node and segments[0]["failures"]), "it took the node, and then could not build it"
                taken += 1
        except (ferrule.Error, AssertionError) as error:
            wrong.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not wrong, "\n".join(wrong)
    assert taken > len(cases) / 3
