"""If, Loop and Scan, run by the runtime with partitioned bodies. ONNX Runtime gives the expected values."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import assert_close, make_graph, make_model, node, open_session, random, run_onnxruntime

import ferrule

F32 = np.float32
ANY, FLAG, COUNT = (F32, None), (np.bool_, []), (np.int64, [])
LAYOUTS = [{}, {"backends": ["reference"]}, {"exclude_ops": ["Add"]}, {"compile_mode": "frozen"}]


def loop_body(nodes, state, outputs, weights=None):
    nodes = [*nodes, node("Identity", "go", "go_on")]
    return make_graph(nodes, {"i": COUNT, "go": FLAG} | state, {"go_on": FLAG} | outputs, weights)


def check(model, feeds):
    for options in LAYOUTS:
        session = open_session(model, **options)
        for feed in feeds:
            assert_close(session.run(None, feed), run_onnxruntime(model, feed))


def if_in_loop():
    """The branches read a weight, an input and an inner value of the top graph that nothing else reads."""
    then = make_graph([node("MatMul", "v w", "p"), node("Add", "p inner", "t")], {}, {"t": (F32, [2, 40])})
    otherwise = make_graph([node("Sub", "v only_here", "e")], {}, {"e": (F32, [2, 40])})
    nodes = [
        node("Mod", "i two", "odd"),
        node("Cast", "odd", "choice", to=TensorProto.BOOL),
        node("If", "choice", "next", then_branch=then, else_branch=otherwise, name="branch"),
        node("Tanh", "next", "each"),
    ]
    body = loop_body(nodes, {"v": ANY}, {"next": ANY, "each": (F32, [2, 40])}, {"two": np.int64(2)})
    return make_model(
        [node("Neg", "x", "inner"), node("Loop", ["n", "", "x"], "last all", body=body, name="loop")],
        {"x": (F32, [2, 40]), "only_here": (F32, [40]), "n": COUNT},
        {"last": ANY, "all": ANY},
        {"w": random(40, 40) / 7},
    )


def test_if_inside_loop_reads_the_top_graph():
    check(if_in_loop(), [{"x": random(2, 40), "only_here": random(40), "n": np.array(n)} for n in (5, 0, 1, 2)])


def test_bodies_are_partitioned_and_cached():
    session = open_session(if_in_loop())
    feed = {"x": random(2, 40), "only_here": random(40), "n": np.array(50)}
    session.run(None, feed)
    report, stats = session.report(), session.stats()
    assert [each["node"] for each in report["control_flow"]] == ["loop", "branch"]
    assert {each["backend"] for each in report["segments"]} == {"cpu"}
    assert stats["compiles"] == len(report["segments"]) == 5
    assert stats["runs"] == 1 + 3 * 50
    verdict = session.verify(feed)
    assert verdict["first_difference"] is None
    assert sorted(each["runs"] for each in verdict["segments"]) == [1, 25, 25, 50, 50]
    assert {each["dry_run"] for each in session.report(dry_run=True)["segments"]} == {"passed"}


def test_placement_reaches_into_bodies():
    report = open_session(if_in_loop(), placement={"branch": "reference"}).report()
    on_reference = {op for each in report["segments"] if each["backend"] == "reference" for op in each["operators"]}
    assert on_reference == {"MatMul", "Add", "Sub"}


def test_a_loop_ends_by_its_condition_and_its_state_may_grow():
    nodes = [node("Concat", "v v", "next", axis=0), node("Size", "next", "size"), node("Less", "size limit", "go_on")]
    nodes.append(node("Neg", "i", "trip"))
    body = make_graph(nodes, {"i": COUNT, "go": FLAG, "v": ANY}, {"go_on": FLAG, "next": ANY, "trip": COUNT})
    model = make_model(
        [node("Loop", ["", "start", "x"], "y trips", body=body)],
        {"x": (F32, ["N"]), "start": FLAG, "limit": COUNT},
        {"y": ANY, "trips": (np.int64, None)},
    )
    check(model, [{"x": random(3), "start": np.array(start), "limit": np.array(20)} for start in (True, False)])


def test_each_trip_keeps_its_own_number():
    model = make_model([node("Loop", ["n", ""], "y", body=loop_body([], {}, {"i": COUNT}))], {"n": COUNT}, {"y": None})
    assert_close(open_session(model).run(None, {"n": np.array(4)}), [np.arange(4)])


def test_branches_may_differ_in_rank():
    then = make_graph([node("ReduceSum", "x", "t", keepdims=0)], {}, {"t": ANY})
    otherwise = make_graph([node("Relu", "x", "e")], {}, {"e": ANY})
    nodes = [node("If", "c", "v", then_branch=then, else_branch=otherwise), node("Add", "v v", "y")]
    model = make_model(nodes, {"x": (F32, [2, 3]), "c": FLAG}, {"y": ANY})
    check(model, [{"x": random(2, 3), "c": np.array(c)} for c in (True, False, True)])


@pytest.mark.parametrize("negates", [False, True])
@pytest.mark.parametrize("other, is_decided", [("x w2", True), ("x narrow", False), ("z w2", False)])
def test_a_branch_on_sizes_that_are_always_equal_is_inlined(other, is_decided, negates):
    then = make_graph([node("Neg", "q", "t")], {}, {"t": ANY})
    otherwise = make_graph([node("Relu", "q", "e")], {}, {"e": ANY})
    nodes = [node("MatMul", "x w1", "q"), node("MatMul", other, "k")]
    for name in "qk":
        nodes += [node("Shape", name, f"{name}_shape"), node("ReduceProd", f"{name}_shape", f"{name}_size")]
    nodes += [node("Equal", "q_size k_size", "equal"), node("Not" if negates else "Identity", "equal", "c")]
    nodes += [node("If", "c", "y", then_branch=then, else_branch=otherwise)]
    weights = {"w1": random(3, 4), "w2": random(3, 4, seed=1), "narrow": random(3, 2)}
    model = make_model(nodes, {name: (F32, [name + "_rows", 3]) for name in "xz"}, {"y": ANY}, weights)
    check(model, [{"x": random(rows, 3), "z": random(2, 3)} for rows in (2, 5)])
    assert (len(open_session(model).report()["segments"]) == 1) == is_decided


def test_sequences_and_strings_pass_through_a_loop():
    sequence = helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    nodes = [node("SequenceInsert", "list x", "longer"), node("Gather", "words i", "word")]
    body = loop_body(nodes, {"list": sequence}, {"longer": sequence, "word": (object, [])})
    model = make_model(
        [node("SequenceEmpty", [], "empty"), node("Loop", ["n", "", "empty"], "out said", body=body)],
        {"x": (F32, [2]), "words": (object, [3]), "n": COUNT},
        {"out": sequence, "said": (object, None)},
    )
    check(model, [{"x": random(2), "words": np.array(["a", "bé", ""], object), "n": np.array(3)}])


def scan_body():
    nodes = [node("Mul", "a b", "p"), node("Add", "sum p", "next"), node("Tanh", "next", "each")]
    return make_graph(nodes, dict.fromkeys(["sum", "a", "b"], (F32, [3])), dict.fromkeys(["next", "each"], (F32, [3])))


@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 1), (-1, 0)])
def test_scan_axes_and_directions(axis, backwards):
    attributes = {
        "scan_input_axes": [axis, 0],
        "scan_input_directions": [backwards, 1],
        "scan_output_axes": [axis],
        "scan_output_directions": [1 - backwards],
    }
    scan = node("Scan", "start xs ys", "last all", body=scan_body(), num_scan_inputs=2, **attributes)
    model = make_model([scan], {"start": (F32, [3]), "xs": ANY, "ys": ANY}, {"last": ANY, "all": ANY})
    check(model, [{"start": random(3), "xs": random(3, 4) if axis else random(4, 3, seed=1), "ys": random(4, 3)}])
    session = open_session(model)
    last, every = session.run(
        None, {"start": random(3), "xs": random(3, 0) if axis else random(0, 3), "ys": random(0, 3)}
    )
    assert_close(last, random(3))
    assert every.shape == ((3, 0) if axis else (0, 3))
    with pytest.raises(ferrule.Error, match="lengths 3 and 4"):
        session.run(None, {"start": random(3), "xs": random(3, 3), "ys": random(4, 3)})


def test_scan_at_opset_8_has_a_batch_and_lengths():
    scan = node("Scan", "lengths start xs ys", "last all", body=scan_body(), num_scan_inputs=2, directions=[0, 1])
    inputs = {"lengths": (np.int64, [2]), "start": (F32, [2, 3]), "xs": (F32, [2, 4, 3]), "ys": (F32, [2, 4, 3])}
    model = make_model([scan], inputs, {"last": ANY, "all": ANY}, opset=8)
    feed = {"start": random(2, 3), "xs": random(2, 4, 3), "ys": random(2, 4, 3, seed=1)}
    check(model, [feed | {"lengths": np.array(lengths)} for lengths in ([4, 4], [2, 4], [4, 1])])
    with pytest.raises(ferrule.Error, match="sequence_lens has 5"):
        open_session(model).run(None, feed | {"lengths": np.array([5, 1])})


def test_faults_name_the_node_and_the_trip():
    body = loop_body([node("Gather", "x i", "each", name="pick")], {}, {"each": ANY})
    model = make_model(
        [node("Loop", ["n", ""], "y", body=body, name="walk")], {"x": (F32, [3]), "n": COUNT}, {"y": ANY}
    )
    session = open_session(model)
    with pytest.raises(ferrule.Error, match=r"'walk' \(Loop\): trip 3: .*pick"):
        session.run(None, {"x": random(3), "n": np.array(4)})
    assert_close(session.run(None, {"x": random(3), "n": np.array(3)}), [random(3)])


def test_scan_outputs_must_keep_their_shape():
    body = loop_body([node("Concat", "v v", "next", axis=0)], {"v": ANY}, {"next": ANY, "v": ANY})
    model = make_model(
        [node("Loop", ["n", "", "x"], "y all", body=body)], {"x": ANY, "n": COUNT}, {"y": ANY, "all": ANY}
    )
    with pytest.raises(ferrule.Error, match=r"scan output 0: float32 \[1\] cannot be joined with float32 \[2\]"):
        open_session(model).run(None, {"x": random(1), "n": np.array(2)})


def test_an_endless_loop_with_an_empty_body_can_be_cancelled():
    body = loop_body([node("Identity", "v", "next")], {"v": ANY}, {"next": ANY})
    session = open_session(make_model([node("Loop", ["", "", "x"], "y", body=body)], {"x": ANY}, {"y": ANY}))
    future = session.submit(None, {"x": random(1)})
    with pytest.raises(TimeoutError):
        future.result(0.02)
    assert future.cancel()
    assert future.cancelled()


@pytest.mark.parametrize("wide", ["then_branch", "else_branch"])
def test_a_branch_with_more_outputs_than_its_if_is_refused(wide):
    branches = {name: make_graph([node("Neg", "x", "a")], {}, {"a": ANY}) for name in ("then_branch", "else_branch")}
    branches[wide] = make_graph([node("Neg", "x", "a"), node("Abs", "x", "b")], {}, {"a": ANY, "b": ANY})
    model = make_model([node("If", "c", "y", **branches)], {"c": FLAG, "x": (F32, [2])}, {"y": ANY})
    with pytest.raises(Exception, match="outputs"):
        run_onnxruntime(model, {"c": np.array(True), "x": random(2)})
    with pytest.raises(ferrule.InvalidModelError, match=f"'{wide}' has 2 outputs, but needs 1"):
        open_session(model)


@pytest.mark.parametrize("start", ["i", "at"])
def test_a_slice_that_moves_with_each_trip_needs_few_engines(start):
    """The last windows are cut short by the end of the input, or empty."""
    nodes = [
        node("Unsqueeze", f"{start} zero", "from"),
        node("Add", "from three", "to"),
        node("Slice", "x from to zero", "window"),
        node("Tanh", "window", "bent"),
        node("ReduceSum", "bent zero", "each"),
        node("Add", "at one", "next"),
    ]
    weights = {"zero": np.array([0]), "three": np.array([3]), "one": np.int64(1)}
    body = loop_body(nodes, {"at": COUNT}, {"next": COUNT, "each": ANY}, weights)
    feed = {"x": random(30, 4), "n": np.array(32), "first": np.array(0)}
    model = make_model([node("Loop", ["n", "", "first"], "last all", body=body)], feed, {"all": ANY})
    check(model, [feed])
    session = open_session(model, compile_mode="strict")
    session.run(None, feed)
    assert session.stats()["compiles"] <= 8
    assert "its start moves" in session.summary()
    assert_close(open_session(model, require_full=True).run(None, feed), run_onnxruntime(model, feed))
