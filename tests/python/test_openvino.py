"""The `openvino` backend: its table, its integers, its settings, and its compiled blobs."""

import logging
import os
import subprocess
import sys

import numpy as np
import pytest
from support import (
    ROOT,
    assert_close,
    make_model,
    node,
    open_session,
    random,
    require_backend,
    run_onnxruntime,
    run_whole,
    wheel_folder,
)

import ferrule

F32 = np.float32
W = random(64, 64)
MATMUL = make_model([node("MatMul", "x w", "y")], {"x": (F32, ["n", 64])}, "y", {"w": W})


@pytest.fixture(autouse=True)
def installed():
    require_backend("openvino")


def test_our_declarations_match_its_headers(tmp_path):
    """Prints the layout of our types and of the real ones, and has the compiler compare the functions and numbers."""
    source = tmp_path / "layout.c"
    source.write_text("""
        #include <stdio.h>
        #include "openvino/api.h"
        #ifdef FR_OPENVINO_HEADERS
        #define SAME(name, result, ...) result (*const checked_##name)(__VA_ARGS__) = ov_##name;
        #define NUMBERED(ours, theirs, number) _Static_assert(theirs == number, #theirs);
        #endif
        #if defined FR_OPENVINO_HEADERS && defined COMPARE
        FR_OPENVINO_FUNCTIONS(SAME)
        FR_OPENVINO_TYPES(NUMBERED)
        #endif
        #define SHOW(type, member) printf("%zu %zu\\n", sizeof(type), offsetof(type, member));
        int main(void) {
            SHOW(ov_version_t, buildNumber) SHOW(ov_available_devices_t, size) SHOW(ov_shape_t, dims)
            SHOW(ov_dimension_t, max) SHOW(ov_partial_shape_t, dims)
            printf("%zu %zu\\n", sizeof(ov_status_e), sizeof(ov_element_type_e));
        }
    """)
    ours = ["cc", "-Werror", source, *(f"-I{ROOT / folder}" for folder in ("include", "backends"))]
    theirs = [*ours, "-DFR_OPENVINO_HEADERS", "-isystem", wheel_folder("openvino") / "include"]
    subprocess.run([*theirs, "-DCOMPARE", "-fsyntax-only"], check=True)
    layouts = []
    for command in (ours, theirs):
        subprocess.run([*command, "-o", tmp_path / "layout"], check=True)
        layouts.append(subprocess.check_output([tmp_path / "layout"]))
    assert layouts[0] == layouts[1]


# ---- Integers ----

LARGE = np.array([2**53 + 1, -(2**40), 2**24 + 1])


@pytest.mark.parametrize(
    ("op", "expected"), [("Add", LARGE + LARGE[::-1]), ("Mod", LARGE % LARGE[::-1]), ("Less", LARGE[::-1] > LARGE)]
)
def test_arithmetic_on_the_callers_integers_is_left_to_another_backend(op, expected):
    feed = {"a": LARGE, "b": LARGE[::-1]}
    session = open_session(make_model([node(op, "a b", "y", name="n")], feed, "y"), backends=["openvino"])
    assert "not exact" in session.refusal("openvino", "n")
    assert_close(session.run(None, feed), [expected])


def test_integers_that_follow_from_masks_are_taken():
    nodes = [
        node("Equal", "ids pad", "padding"),
        node("Not", "padding", "real"),
        node("Cast", "real", "mask", to=7),
        node("CumSum", "mask pad", "count"),
        node("Mul", "count mask", "y"),
    ]
    ids = np.array([[5, 2**24 + 1, 1, 9, 1]])
    model = make_model(nodes, {"ids": ids}, "y", {"pad": np.int64(1)})
    assert_close(run_whole("openvino", model, {"ids": ids}), [np.array([[1, 2, 0, 3, 0]])])


def test_an_int64_that_would_be_cut_short_is_an_error():
    model = make_model([node("Concat", "x x", "y", axis=0)], {"x": LARGE}, "y")
    assert_close(run_whole("openvino", model, {"x": LARGE % 2**31}), [np.tile(LARGE % 2**31, 2)])
    with pytest.raises(ferrule.Error, match=f"'x' holds {LARGE[0]}.*32 bits"):
        run_whole("openvino", model, {"x": LARGE})


def test_the_open_end_of_a_slice_is_no_such_error():
    feed = {"x": random(5), "end": np.array([2**63 - 1])}
    model = make_model([node("Slice", "x start end", "y")], feed, "y", {"start": [2]})
    assert_close(run_whole("openvino", model, feed), [feed["x"][2:]])


def test_float64_is_left_to_another_backend():
    x = np.array([1 + 2**-40])
    session = open_session(make_model([node("Neg", "x", "y")], {"x": x}, "y"), backends=["openvino"])
    assert_close(session.run(None, {"x": x}), [-x], 0)


# ---- Constants ----


@pytest.mark.parametrize(
    ("first", "c", "second", "d", "size"),
    [
        ("Add", 1.5 * 2**23, "Sub", 1.5 * 2**23, 1),
        ("Add", 1, "Add", -1, 1e-7),
        ("Mul", 1e25, "Mul", 1e25, 1e-30),
        ("Div", 1e25, "Mul", 1e-25, 1e30),
    ],
)
def test_constants_that_it_would_fold_unsafely(first, c, second, d, size):
    feed = {"x": random(4, 64) * F32(size)}
    nodes = [node(first, "x c", "a"), node("Transpose", "a", "b"), node(second, "b d", "y", name="second")]
    model = make_model(nodes, feed, "y", {"c": F32(c), "d": F32(d)})
    session = open_session(model, backends=["openvino"], min_segment_size=1)
    assert "fold" in session.refusal("openvino", "second")
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))


def test_the_usual_scaling_of_an_image_is_taken():
    feed = {"x": 255 * abs(random(4, 64))}
    nodes = [node("Div", "x range", "a"), node("Sub", "a mean", "b"), node("Div", "b deviation", "y")]
    model = make_model(nodes, feed, "y", {"range": F32(255), "mean": F32(0.45), "deviation": F32(0.22)})
    assert_close(run_whole("openvino", model, feed), run_onnxruntime(model, feed))


def test_subnormal_weights_are_taken_only_if_they_may_be_flushed():
    x, w = random(4, 200) * F32(1e20), np.zeros((200, 64), F32)
    w[-1, -1] = -1e-40
    model = make_model([node("MatMul", "x w", "y", name="matmul")], {"x": x}, "y", {"w": w})
    session = open_session(model, backends=["openvino"])
    assert "flush_subnormals" in session.refusal("openvino", "matmul")
    assert_close(session.run(None, {"x": x}), [x.astype(np.float64) @ w])
    assert run_whole("openvino", model, {"x": x}, flush_subnormals=True)[0].shape == (4, 64)


# ---- Settings ----


def has_bfloat16():
    with open("/proc/cpuinfo") as file:
        return "avx512_bf16" in file.read()


@pytest.mark.parametrize(
    "lowered", [{"precision": "bf16"}, {"precision": "int8"}, {"openvino": {"INFERENCE_PRECISION_HINT": "bf16"}}]
)
def test_precision_can_be_lowered(lowered):
    x = random(8, 64)
    (y,) = run_whole("openvino", MATMUL, {"x": x}, **lowered)
    assert_close(y, x @ W, 2e-2)
    if has_bfloat16():
        assert not np.allclose(y, x @ W, atol=1e-3)


def test_large_weights_need_no_temporary_folder_and_leave_nothing_in_one(tmp_path, monkeypatch):
    table, rows = random(5000, 1024), np.array([4999, 3])
    model = make_model([node("Gather", "table rows", "y")], {"rows": rows}, "y", {"table": table})
    for folder in (tmp_path, tmp_path / "absent"):
        monkeypatch.setenv("TMPDIR", str(folder))
        assert_close(run_whole("openvino", model, {"rows": rows}), [table[rows]], 0)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("has_disk_tier", [False, True])
def test_large_weights_reach_the_disk_only_with_the_disk_tier(tmp_path, monkeypatch, cache_dir, has_disk_tier):
    table, rows = random(5000, 1024), np.array([4999, 3])
    model = make_model([node("Gather", "table rows", "y")], {"rows": rows}, "y", {"table": table})
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    os.utime(tmp_path, ns=(0, 0))
    got = run_whole("openvino", model, {"rows": rows}, cache_dir=cache_dir if has_disk_tier else "")
    assert_close(got, [table[rows]], 0)
    assert (tmp_path.stat().st_mtime_ns > 0) == has_disk_tier


# ---- Blobs and ranges ----


def test_a_second_session_loads_the_compiled_blob():
    for compiles, disk_hits in [(1, 0), (0, 1)]:
        session = open_session(MATMUL, backends=["openvino"])
        for rows in (3, 9):
            assert_close(session.run(None, {"x": random(rows, 64)}), [random(rows, 64) @ W])
        session.wait()
        assert (session.stats()["compiles"], session.stats()["disk_hits"]) == (compiles, disk_hits)


def test_a_range_becomes_bounded_dimensions(caplog):
    """The log line is read back from OpenVINO's compiled model."""
    caplog.set_level(logging.DEBUG, "ferrule")
    session = open_session(MATMUL, backends=["openvino"])
    session.set_profiles({"inputs": {"x": {"min": [2, 64], "opt": [4, 64], "max": [16, 64]}}})
    session.build()
    assert_close(session.run(None, {"x": random(7, 64)}), [random(7, 64) @ W])
    assert "openvino: 'x' may be from [2, 64] to [16, 64]" in caplog.messages
    assert session.stats()["compiles"] == 1


def test_a_bundle_holds_the_blob(tmp_path):
    session = open_session(MATMUL, backends=["openvino"], cache_dir="")
    session.build([{"x": random(rows, 64)} for rows in (2, 16)], "range")
    session.save(tmp_path / "matmul.ferrule")
    session = open_session(tmp_path / "matmul.ferrule", cache_dir="", compile_mode="frozen")
    assert_close(session.run(None, {"x": random(7, 64)}), [random(7, 64) @ W])
    assert [each["backend"] for each in session.report()["segments"]] == ["openvino"]
    assert (session.stats()["compiles"], session.stats()["stand_in_runs"]) == (0, 0)


def test_signals_are_handled_after_sessions_close_in_the_order_that_they_opened():
    script = """if True:
        import ferrule, signal, sys
        model = sys.stdin.buffer.read()
        first, second = (ferrule.InferenceSession(model, backends=["openvino"], require_full=True) for _ in range(2))
        del first, second
        signal.signal(signal.SIGINT, lambda *_: print("heard"))
        signal.raise_signal(signal.SIGINT)"""
    result = subprocess.run([sys.executable, "-c", script], input=MATMUL.SerializeToString(), capture_output=True)
    assert (result.returncode, result.stdout) == (0, b"heard\n"), result.stderr
