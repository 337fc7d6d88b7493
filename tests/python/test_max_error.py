"""`build(feeds, max_error=E)`. Which layers gain depends on timings, so these assert only what holds for any."""

import logging
import os
import signal
import threading

import numpy as np
import onnx
import pytest
from onnx import helper
from support import make_graph, make_model, node, open_session, random, run_cli

import ferrule

MICROSOFT = "com.microsoft"
WIDTH = 256
WEIGHTS = {f"w{i}": random(WIDTH, WIDTH, seed=i) / np.float32(WIDTH**0.5) for i in range(3)}
INPUT = {"x": (np.float32, ["rows", WIDTH])}
CHAIN = [
    node("MatMul", "x w0", "a", name="first"),
    node("Relu", "a", "b"),
    node("MatMul", "b w1", "y", name="second"),
]


def chain(*more, outputs="y", **weights):
    return make_model([*CHAIN, *more], INPUT, outputs, WEIGHTS | weights)


def exact(feed):
    return np.maximum(feed["x"].astype(np.float64) @ WEIGHTS["w0"], 0) @ WEIGHTS["w1"]


def feeds(count=8, first=0, rows=48):
    return [{"x": random(rows, WIDTH, seed=seed)} for seed in range(first, first + count)]


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def precisions(report):
    return {layer["name"]: layer["precision"] for layer in report["layers"]}


@pytest.mark.parametrize("budget", [1e-5, 1e-3, 1e-2, 0.5])
@pytest.mark.parametrize("precision", ["f32", "int8"])  # The budget takes the place of the option.
def test_the_budget_is_kept(budget, precision, tmp_path):
    session, samples = open_session(chain(), precision=precision), feeds(4, rows=4) + feeds(4)
    report = session.build(samples, max_error=budget)
    errors = [error(session.run(None, feed)[0], exact(feed)) for feed in samples]
    assert max(errors) <= budget
    assert report["error"] == pytest.approx(max(errors), abs=1e-6)
    assert report["held_back_error"] <= report["error"]
    assert report["samples"] | {"calibration": 0} == {
        "given": 8,
        "distinct": 8,
        "compared": 8,
        "unmeasured": 0,
        "held_back": 2,
        "calibration": 0,
    }
    assert report["samples"]["calibration"] in (0, 6)
    assert report["gain"] >= 1
    choices = session.choices()
    assert choices["layers"] == precisions(report)
    assert list(choices["layers"]) == ["first", "second"]
    assert choices["outcome"]["max_error"] == budget

    session.save(tmp_path / "model.ferrule")
    bundle = open_session(tmp_path / "model.ferrule")
    for feed in [*feeds(2, first=100, rows=1), *feeds(2, first=100, rows=130)]:
        assert error(bundle.run(None, feed)[0], exact(feed)) <= 1.5 * budget
    assert session.build(feeds(first=50)) is None
    assert session.choices() == choices


@pytest.mark.parametrize("precision", ["f16", "int8"])
def test_the_option_reaches_no_product_that_is_not_a_layer(precision, tmp_path):
    """QAttention is no layer, since it takes bytes, but its attention multiplies floats."""
    rng = np.random.default_rng(0)
    weights = {
        "w": rng.integers(-64, 64, (64, 3 * 128), np.int8),
        "bias": random(3 * 128),
        "scale": np.float32(0.004),
        "zero": np.uint8(128),
    }
    inputs = ["x", "w", "bias", "scale", "scale", "", "zero"]
    attention = node("QAttention", inputs, "y", domain=MICROSOFT, num_heads=2)
    model = make_model([attention], {"x": (np.uint8, [1, 384, 64])}, {"y": (np.float32, None)}, weights)
    samples = [{"x": rng.integers(0, 256, (1, 384, 64), np.uint8)} for _ in range(4)]
    (expected,) = open_session(model).run(None, samples[0])
    session = open_session(model, precision=precision)
    session.build(samples, max_error=1e-7)
    session.save(tmp_path / "model.ferrule")
    for each in (session, open_session(tmp_path / "model.ferrule")):
        np.testing.assert_array_equal(each.run(None, samples[0])[0], expected)


@pytest.mark.parametrize("precision", ["f32", "int8"])
@pytest.mark.parametrize("key_width", [WIDTH, WIDTH // 2])
def test_the_error_is_that_of_the_layers_as_they_are_fused(key_width, precision):
    """Attention's three projections may be merged in int8, and then round differently."""
    nodes = [node("MatMul", f"x w{i}", f"p{i}") for i in range(3)]
    nodes += [node("Reshape", f"p{i} heads", f"y{i}") for i in range(3)]
    unequal = {name: w * np.exp(random(WIDTH, 1, seed=i)) for i, (name, w) in enumerate(WEIGHTS.items())}
    narrow = {name: unequal[name][:, :key_width].copy() for name in ("w1", "w2")}
    model = make_model(nodes, INPUT, "y0 y1 y2", unequal | narrow | {"heads": np.array([-1, 4, WIDTH // 8])})
    session, plain = open_session(model, precision=precision), open_session(model)
    report = session.build(feeds(), max_error=0.5)
    errors = [max(map(error, session.run(None, feed), plain.run(None, feed))) for feed in feeds()]
    assert report["error"] == pytest.approx(max(errors), abs=1e-6)


def test_a_tiny_budget_gives_float32_and_says_so(capsys):
    session, feed = open_session(chain(), precision="int8"), feeds(1)[0]
    report = session.build(feeds(), max_error=1e-7, progress=True)
    assert (set(precisions(report).values()), report["error"], report["gain"]) == ({"f32"}, 0, 1)
    assert "every layer stays in float32, because" in capsys.readouterr().err
    np.testing.assert_array_equal(session.run(None, feed)[0], open_session(chain()).run(None, feed)[0])


def test_the_layers_of_a_float16_model_are_chosen_too():
    weights = {name: array.astype(np.float16) for name, array in WEIGHTS.items()}
    model = make_model(CHAIN, {"x": (np.float16, ["rows", WIDTH])}, "y", weights)
    session, samples = open_session(model, precision="int8"), [{"x": feed["x"].astype(np.float16)} for feed in feeds()]
    assert list(precisions(session.build(samples, max_error=2e-3))) == ["first", "second"]
    assert error(session.run(None, samples[0])[0].astype(float), exact(samples[0])) <= 3e-3


def test_a_layer_whose_output_cancels_stays_precise():
    """The second output is the small difference of two large products."""
    twin = WEIGHTS["w2"] + 1e-4 * WEIGHTS["w0"]
    branch = [
        node("MatMul", "x w2", "p", name="plus"),
        node("Neg", "x", "minus_x"),
        node("MatMul", "minus_x twin", "q", name="minus"),
        node("Add", "p q", "z"),
    ]
    model = chain(*branch, outputs="y z", twin=twin)
    session, plain = open_session(model), open_session(model)
    chosen = precisions(session.build(feeds(), max_error=0.05))
    assert chosen["plus"] == chosen["minus"] == "f32"
    feed = feeds(1, first=100)[0]
    for got, expected in zip(session.run(None, feed), plain.run(None, feed), strict=True):
        assert error(got, expected) <= 0.075


def test_layers_whose_error_cannot_be_seen_stay_in_float32():
    def branch(name):
        return make_graph([node("MatMul", "x w2", name, name=name)], {}, {name: (np.float32, None)})

    more = [
        node("MatMul", "y w2", "scores", name="head"),
        node("ArgMax", "scores", "label", axis=1),
        node("ReduceSumSquare", "x", "size", keepdims=0),
        node("Greater", "size zero", "is_usual"),
        node("If", "is_usual", "z", then_branch=branch("taken"), else_branch=branch("never_taken")),
    ]
    session = open_session(chain(*more, outputs="y label z", zero=np.float32(0)))
    report = session.build(feeds(), max_error=0.5)
    chosen = precisions(report)
    assert chosen["head"] == chosen["never_taken"] == "f32"
    assert "taken" in chosen
    labels = [(session.run(["label"], feed)[0][:, 0], (exact(feed) @ WEIGHTS["w2"]).argmax(1)) for feed in feeds()]
    changed = np.mean([got != expected for got, expected in labels])
    assert report["outputs"][1] == {"name": "label", "error": None, "changed": pytest.approx(changed, abs=0.003)}
    assert session.stats()["runs"] >= 8  # A model of several segments is run to record them.


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_the_fill_of_a_mask_does_not_use_up_the_budget(fill):
    keeps = np.arange(WIDTH) % 2 == 0
    model = chain(node("Where", "keeps y fill", "z"), outputs="z", keeps=keeps, fill=np.float32(fill))
    session, feed = open_session(model), feeds(1)[0]
    session.build(feeds(), max_error=1e-3)
    assert error(session.run(None, feed)[0][:, keeps], exact(feed)[:, keeps]) <= 1e-3


def test_a_sequence_is_compared_and_a_constant_output_is_no_obstacle():
    more = [node("SplitToSequence", "y", "rows"), node("Sub", "x x", "zeros")]
    rows = helper.make_sequence_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    session, feed = open_session(chain(*more, outputs={"rows": rows, "zeros": None})), feeds(1)[0]
    session.build(feeds(), max_error=1e-3)
    assert error(np.concatenate(session.run(None, feed)[0]), exact(feed)) <= 1e-3


def test_feeds_may_come_from_a_generator_that_reuses_its_buffer():
    def generate():
        buffer = np.empty((48, WIDTH), np.float32)
        for feed in feeds(5) + feeds(2):
            buffer[...] = feed["x"]
            yield {"x": buffer}
        yield {"x": np.full((3, WIDTH), np.nan, np.float32)}

    session, plain = open_session(chain()), open_session(chain())
    counts = session.build(generate(), max_error=1e-2)["samples"]
    assert (counts["given"], counts["distinct"], counts["compared"]) == (8, 6, 5)
    plain.build(generate())
    assert session.profiles() == plain.profiles()
    assert session.stats()["compiles"] == 2


def test_the_samples_that_are_kept_are_bounded():
    session = open_session(chain())
    samples = [*({"x": np.float32(i) + random(1, WIDTH)} for i in range(1100)), *feeds(1, rows=2)]
    counts = session.build(samples, max_error=1e-2)["samples"]
    assert (counts["given"], counts["distinct"], counts["unmeasured"]) == (1101, 1024, 77)
    assert session.profiles()["inputs"][-1]["x"]["max"] == [2, WIDTH]


def test_a_model_with_no_layers_has_nothing_to_choose(capsys):
    session = open_session(make_model([node("Relu", "x", "y")], INPUT, "y"))
    report = session.build(feeds(), max_error=1e-2, progress=True)
    assert (report["layers"], report["error"], report["gain"]) == ([], 0, 1)
    assert "nothing to choose" in capsys.readouterr().err


# ---- Refusals ----


def state(session):
    return session.choices(), session.profiles(), session.stats()["runs"]


ARGUMENT, UNSUPPORTED = ferrule.InvalidArgumentError, ferrule.UnsupportedError
THRESHOLDS = [node("Greater", "y zero", "above"), node("NonZero", "above", "z")]
REFUSALS = {
    "no samples": (chain(), [], ARGUMENT, "too few samples: got 0,"),
    "three samples": (chain(), feeds(3), ARGUMENT, "too few samples: got 3, and at least 4"),
    "repeats": (chain(), feeds(2) * 8, ARGUMENT, "got 2 apart from repeats"),
    "integers": (chain(node("ArgMax", "y", "z"), outputs="z"), feeds(), UNSUPPORTED, "no float output"),
    "random": (
        chain(node("RandomNormalLike", "y", "noise", name="dice"), node("Add", "y noise", "z"), outputs="z"),
        feeds(),
        UNSUPPORTED,
        "'dice' .RandomNormalLike. draws random numbers",
    ),
    "NaN": (chain(node("Sqrt", "y", "z"), outputs="y z"), feeds(), ARGUMENT, "'z' .* has a NaN for 8 of the 8"),
    "zeros": (chain(node("Sub", "y y", "z"), outputs="y z"), feeds(), ARGUMENT, "'z' .* is all zeros"),
    "shapes": (
        chain(*THRESHOLDS, outputs="y z", zero=np.float32(0)),
        feeds(16),
        UNSUPPORTED,
        "'z' .* shape changes",
    ),
    "a bad feed": (chain(), [*feeds(), {"x": random(2, 3)}], ARGUMENT, "input 'x'"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_search_that_cannot_be_made_says_why_and_changes_nothing(case):
    model, samples, kind, words = REFUSALS[case]
    session = open_session(model)
    before = state(session)
    with pytest.raises(kind, match=words):
        session.build(samples, max_error=1e-2)
    session.build()
    assert state(session) == before


@pytest.mark.parametrize("budget", [0, -1e-3, float("nan"), float("inf"), "0.01", True])
def test_a_bad_budget_is_refused_before_any_feed_is_read(budget):
    samples = iter(feeds())
    with pytest.raises(ARGUMENT, match="max_error"):
        open_session(chain()).build(samples, max_error=budget)
    assert len(list(samples)) == 8


def test_an_exception_from_the_feeds_changes_nothing():
    def generate():
        yield from feeds()
        raise OSError("no more files")

    session = open_session(chain())
    before = state(session)
    with pytest.raises(OSError, match="no more files"):
        session.build(generate(), max_error=1e-2)
    session.build()
    assert state(session) == before


def test_a_device_with_no_precision_for_each_layer_is_refused():
    with pytest.raises(UNSUPPORTED, match="the layers run on reference"):
        open_session(chain(), backends=["reference"]).build(feeds(), max_error=1e-2)


def test_a_sample_that_fails_is_named():
    model = make_model([node("Gather", "w2 ids", "x"), *CHAIN], {"ids": (np.int64, [1])}, "y", WEIGHTS)
    with pytest.raises(ARGUMENT, match=r"sample 3: .*999"):
        open_session(model).build([{"ids": np.array([i])} for i in (1, 2, 999, 4, 5)], max_error=1e-2)


# ---- Progress ----


def test_progress_counts_to_100_and_then_counts_engines(capsys, caplog):
    calls = []
    with caplog.at_level(logging.WARNING):
        open_session(chain()).build(feeds(), max_error=1e-2, progress=lambda *call: calls.append(call))
    percents = [done for done, total, _ in calls if total == 100]
    assert percents == sorted(percents)
    assert (percents[0], percents[-1], percents.count(100)) == (0, 100, 1)
    assert calls[-1][:2] == (1, 1)
    assert not capsys.readouterr().err + caplog.text


@pytest.mark.parametrize("percent", [0, 30, 100])
@pytest.mark.parametrize("how", ["exception", "ctrl-c"])
def test_an_interrupted_search_leaves_the_session_as_it_was(how, percent):
    def interrupt(done, _total, _what):
        if done >= percent and how == "exception":
            raise KeyboardInterrupt
        if done >= percent:
            os.kill(os.getpid(), signal.SIGINT)

    session, feed = open_session(chain(), precision="f16"), feeds(1)[0]
    (expected,), before = session.run(None, feed), state(session)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            session.build(feeds(), max_error=0.5, progress=interrupt)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert state(session) == before
    np.testing.assert_array_equal(session.run(None, feed)[0], expected)


def test_other_threads_run_the_session_meanwhile():
    session, feed, errors, done = open_session(chain()), feeds(1)[0], [], threading.Event()

    def serve():
        while not done.wait(0.001):
            errors.append(error(session.run(None, feed)[0], exact(feed)))

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        session.build(feeds(), max_error=1e-3)
        errors.append(error(session.run(None, feed)[0], exact(feed)))
    finally:
        done.set()
        thread.join()
    assert max(errors) <= 1e-3


# ---- The command ----


def test_the_command_ends_with_the_table(tmp_path):
    model = chain()
    model.graph.node[0].name = "first\x1b[2J\n"
    onnx.save(model, tmp_path / "model.onnx")
    files = [tmp_path / f"{i}.npz" for i in range(8)]
    for file, feed in zip(files, feeds(), strict=True):
        np.savez(file, **feed)
    command = ["build", tmp_path / "model.onnx", "-o", tmp_path / "model.ferrule"]

    for samples, budget, code, words in [
        (files[:3], "1e-2", 3, "too few samples"),
        ([], "1e-2", 3, "too few samples"),
        (files, "0", 2, "above 0"),
        (files, "1%", 2, "takes a number"),
    ]:
        assert words in run_cli(*command, *samples, "--max-error", budget, expect=code).stderr
    assert not (tmp_path / "model.ferrule").exists()

    result = run_cli(*command, *files, "--max-error", "1e-2")
    assert "measuring the layers' errors" in result.stderr
    bundle = open_session(tmp_path / "model.ferrule")
    first, second = bundle.choices()["layers"].values()
    title, *rows = (line.split()[:3] for line in result.stdout.splitlines()[:3])
    assert title == ["Layer", "Operator", "Precision"]
    assert rows == [[r"first\u001b[2J\n", "MatMul", first], ["second", "MatMul", second]]
    assert "on 8 samples" in result.stdout
    assert "Gain:" in result.stdout
    assert error(bundle.run(None, feeds(1)[0])[0], exact(feeds(1)[0])) <= 1e-2
