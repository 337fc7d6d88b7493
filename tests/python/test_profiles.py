"""Recording shapes, stating ranges, and carrying profiles between sessions."""

import numpy as np
import pytest
from cache_models import Dense, counts, misses_of
from decoders import FORMS, decoder
from support import assert_close, make_graph, make_model, node, open_session, random, require_backend, run_onnxruntime

import ferrule


def frozen(model, **options):
    return open_session(model, compile_mode="frozen", **options)


def ranges(session):
    """For each segment, each profile's (min, opt, max) by input."""
    return [
        [
            {name: (each["min"], each["opt"], each["max"]) for name, each in profile.items()}
            for profile in one["profiles"]
        ]
        for one in session.profiles()["segments"]
    ]


@pytest.mark.parametrize(
    ("strategy", "engines", "between"), [("range", 1, 0), ("optimal", 3, 1), ("range+optimal", 3, 0)]
)
def test_strategies(strategy, engines, between):
    dense = Dense()
    session = frozen(dense.model())
    session.build([dense.feed(rows) for rows in [9, 2, 5, 5]], strategy)
    assert session.stats()["compiles"] == engines
    assert misses_of(session, lambda: dense.check(session, 2, 5, 9)) == 0
    assert misses_of(session, lambda: dense.check(session, 7)) == between
    assert misses_of(session, lambda: dense.check(session, 1, 10)) == 2
    assert session.stats()["compiles"] == engines
    if strategy == "range":
        assert ranges(session) == [[{"x": ([2, 64], [5, 64], [9, 64])}]]


def test_recording_is_switched_on_a_live_session_and_leaves_out_failed_runs():
    inputs = {"a": (np.float32, ["m"]), "b": (np.float32, ["n"])}
    session = open_session(make_model([node("Add", "a b", "y")], inputs, "y"))
    for length, recording in [(1, False), (2, True), (9, False), (4, True), (50, False)]:
        session.record(recording)
        session.run(None, {"a": random(length), "b": random(length)})
        with pytest.raises(ferrule.InvalidArgumentError):
            session.run(None, {"a": random(70), "b": random(80)})
    session.build(strategy="range")
    assert ranges(session) == [[{"a": ([2], [2], [4]), "b": ([2], [2], [4])}]]


def growing_loop():
    """Each turn appends a row, then takes one of two branches."""
    then_branch = make_graph([node("Relu", "grown", "kept")], {}, "kept")
    else_branch = make_graph([node("Neg", "grown", "negated")], {}, "negated")
    body = make_graph(
        [
            node("Concat", "rows row", "grown", axis=0),
            node("If", "flag", "next", then_branch=then_branch, else_branch=else_branch),
            node("Identity", "go", "go_on"),
        ],
        {"turn": (np.int64, []), "go": (bool, []), "rows": (np.float32, ["n", 4])},
        "go_on next",
    )
    inputs = {"turns": (np.int64, []), "flag": (bool, []), "x": (np.float32, ["n", 4])}
    return make_model([node("Loop", ["turns", "", "x"], "y", body=body)], inputs, "y", {"row": random(1, 4)})


def test_segments_that_run_many_times_or_never():
    model, feed = growing_loop(), {"turns": np.array(5), "flag": np.array(True), "x": random(2, 4)}
    session = frozen(model)
    session.build(feed, "range")
    by_operator = {
        next(iter(segment["operators"])): [next(iter(profile.values()))[::2] for profile in profiles]
        for segment, profiles in zip(session.report()["segments"], ranges(session), strict=True)
    }
    assert by_operator == {"Concat": [([2, 4], [6, 4])], "Relu": [([3, 4], [7, 4])], "Neg": []}
    assert misses_of(session, lambda: session.run(None, feed | {"x": random(3, 4), "turns": np.array(4)})) == 0
    other = feed | {"flag": np.array(False)}
    assert misses_of(session, lambda: assert_close(session.run(None, other), run_onnxruntime(model, other))) == 5


def test_stated_ranges_reach_into_bodies():
    session = frozen(growing_loop())
    session.set_profiles({"inputs": {"x": {"min": [1, 4], "opt": [2, 4], "max": [8, 4]}}})
    session.build()
    for flag in [True, False]:
        session.run(None, {"turns": np.array(1), "flag": np.array(flag), "x": random(6, 4)})
    assert counts(session.stats(), "hits misses") == (4, 0)


def test_values_that_decide_shapes_have_ranges():
    x = random(2, 9)
    model = make_model(
        [node("Slice", "x starts ends axes", "y")],
        {"x": x, "ends": np.array([1])},
        "y",
        {"starts": np.array([0]), "axes": np.array([1])},
    )
    first, second = frozen(model), frozen(model, cache_dir="")
    first.build([{"x": x, "ends": np.array([end])} for end in [3, 2**63 - 1]], "range")
    second.set_profiles(first.profiles())
    assert second.profiles() == first.profiles()
    second.build()
    for end, misses in [(3, 0), (6, 0), (2**63 - 1, 0), (2, 1)]:
        before = second.stats()["misses"]
        assert_close(second.run(None, {"x": x, "ends": np.array([end])})[0], x[:, :end])
        assert second.stats()["misses"] - before == misses


def three_segments():
    nodes = [node("Concat", "x x", "twice", axis=0), node("Sin", "twice", "wave"), node("Transpose", "wave", "y")]
    return make_model(nodes, {"x": (np.float32, ["rows", 4])}, "y")


def test_inner_profiles_follow_from_the_inputs():
    session = frozen(three_segments(), exclude_ops=["Sin"])
    session.set_profiles({"inputs": {"x": {"min": [1, 4], "opt": [3, 4], "max": [8, 4]}}})
    assert ranges(session)[2] == [{"wave": ([2, 4], [6, 4], [16, 4])}]
    calls = []
    session.build(progress=lambda done, total, what: calls.append((done, total)))
    assert calls == [(0, 3), (1, 3), (2, 3), (3, 3)]
    for rows in range(1, 9):
        x = random(rows, 4)
        assert_close(session.run(None, {"x": x})[0], np.sin(np.concatenate([x, x]).astype(np.float64)).T)
    assert session.stats()["misses"] == 0


def test_profiles_carry_over_to_another_partition():
    whole, split = frozen(three_segments()), frozen(three_segments(), exclude_ops=["Sin"])
    whole.build([{"x": random(rows, 4)} for rows in [2, 5]], "range")
    split.set_profiles(whole.profiles())
    assert ranges(split)[2] == [{"wave": ([4, 4], [4, 4], [10, 4])}]


@pytest.mark.parametrize("form", FORMS)
def test_a_recorded_range_carries_over_though_its_ends_are_no_inputs_of_a_decoder(form):
    model, feeds, expected = decoder(form, layers=1), [], []
    for tokens in [[1, 2, 3], [4], [5]]:
        feeds.append(model.feed(tokens, expected[-1][1:] if expected else None))
        expected.append(run_onnxruntime(model.model, feeds[-1]))
    split, whole = frozen(model.model, exclude_ops=["Sigmoid"]), frozen(model.model)
    split.build(feeds, "range")
    whole.set_profiles(split.profiles())
    whole.build()
    assert_close([whole.run(None, feed) for feed in feeds], expected, 2e-5)
    assert whole.stats()["misses"] == 0


def test_stated_ranges_follow_the_branch_that_shapes_choose():
    def table(rows):
        nodes = [node("Identity", f"table{rows}", f"chosen{rows}")]
        return make_graph(nodes, {}, {f"chosen{rows}": (np.float32, None)})

    nodes = [
        node("Size", "x", "size"),
        node("Greater", "size limit", "is_long"),
        node("If", "is_long", "table", then_branch=table(9), else_branch=table(2)),
        node("Concat", "x table", "y", axis=0),
    ]
    weights = {"limit": np.array(8), "table9": random(9, 4), "table2": random(2, 4)}
    session = frozen(make_model(nodes, {"x": (np.float32, ["rows", 4])}, "y", weights))
    session.set_profiles({"inputs": {"x": {"min": [1, 4], "max": [5, 4]}}})
    assert ranges(session)[-1] == [{"x": ([1, 4], [5, 4], [5, 4]), "table": ([2, 4], [9, 4], [9, 4])}]


def test_a_built_range_is_in_the_disk_tier():
    dense = Dense()
    stated = {"inputs": {"x": {"min": [1, 64], "max": [9, 64]}}}
    first, second = frozen(dense.model()), frozen(dense.model())
    first.set_profiles(stated)
    first.build()
    first.wait()
    second.set_profiles(stated)
    dense.check(second, 4, 5)
    assert counts(second.stats()) == (0, 1, 0)


def test_openvino_serves_a_range_with_one_engine():
    require_backend("openvino")
    dense = Dense()
    session = frozen(dense.model(), backends=["openvino"], min_segment_size=1)
    session.set_profiles({"inputs": {"x": {"min": [1, 64], "opt": [4, 64], "max": [9, 64]}}})
    session.build()
    dense.check(session, 1, 4, 9)
    assert counts(session.stats(), "compiles hits") == (1, 3)


@pytest.mark.parametrize(
    ("profiles", "words"),
    [
        ("{", "not JSON"),
        ("[]", "JSON object"),
        ({}, "expected"),
        ({"version": 2}, "version 1"),
        ({"inputs": {}}, "input 'x': it is dynamic"),
        ({"inputs": {"y": {}}}, "no input 'y'; it has 'x'"),
        ({"inputs": {"x": {"min": [1, 64]}}}, "must be a shape"),
        ({"inputs": {"x": {"min": [-1, 64], "max": [1, 64]}}}, "must be a shape"),
        ({"inputs": {"x": {"min": [5, 64], "max": [1, 64]}}}, "in that order"),
        ({"inputs": {"x": {"min": [1, 3], "max": [2, 3]}}}, r"declares \[\?, 64\]"),
        ({"segments": []}, "not this session's"),
    ],
)
def test_wrong_profiles_change_nothing(profiles, words):
    dense = Dense()
    session = frozen(dense.model())
    session.build(dense.feed(2))
    before = session.profiles()
    with pytest.raises(ferrule.Error, match=words):
        session.set_profiles(profiles)
    assert session.profiles() == before


@pytest.mark.parametrize(("split", "part"), [(4, ([1, 64], [2, 64], [3, 64])), ("reference,cpu", None)])
def test_a_stated_range_covers_the_parts_of_split_batches(split, part):
    dense = Dense()
    session = frozen(dense.model(), batch_split=split, backends=["reference", "cpu"] if part is None else ["cpu"])
    session.set_profiles({"inputs": {"x": {"min": [4, 64], "opt": [8, 64], "max": [9, 64]}}})
    session.build()
    assert misses_of(session, lambda: dense.check(session, 4, 7, 9)) == 0
    assert session.report()["batch_split"]["split_runs"] == 3
    if part:
        assert ranges(session) == [[{"x": part}]]
