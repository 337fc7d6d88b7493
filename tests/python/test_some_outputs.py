"""A run computes only what the outputs that it asks for need."""

import copy
import itertools
import logging
import threading

import numpy as np
import pytest
from cache_models import counts
from decoders import FORMS, decoder, encoder_decoder
from onnx import TensorProto, numpy_helper
from random_graphs import random_graph
from support import (
    assert_close,
    make_graph,
    make_model,
    node,
    open_onnxruntime,
    open_session,
    random,
    require_backend,
    run_cli,
)
from test_random_graphs import difference

import ferrule

W, V = random(8, 8, seed=1), random(8, 8, seed=2)
ROWS = (np.float32, ["rows", 8])


def three_heads():
    """`picked` fails on a bad index, which shows whether it was computed."""
    nodes = [
        node("MatMul", "x w", "h", name="trunk"),
        node("MatMul", "h v", "deep", name="deep"),
        node("Gather", "h at", "picked", name="pick"),
        node("Relu", "x", "cheap", name="cheap"),
    ]
    return make_model(nodes, {"x": ROWS, "at": (np.int64, [1])}, "deep picked cheap", {"w": W, "v": V})


def feed_of(rows=3, at=0):
    return {"x": random(rows, 8), "at": np.array([at])}


def expected(names, feed):
    x = feed["x"].astype(np.float64)
    answers = {"deep": lambda: x @ W @ V, "picked": lambda: (x @ W)[feed["at"]], "cheap": lambda: np.maximum(x, 0)}
    return [answers[name]() for name in names]


def check(session, names, feed):
    assert_close(session.run(names, feed), expected(names, feed))


def steps(session, feed, names):
    return {step["name"].partition("#")[0] for step in session.trace(feed, names)}


# ---- What is skipped ----


@pytest.mark.parametrize("options", [{}, {"compile_mode": "frozen"}, {"backends": ["reference"]}], ids=str)
def test_only_the_nodes_that_are_needed_run(options):
    session = open_session(three_heads(), **options)
    assert steps(session, feed_of(), ["cheap"]) == {"cheap"}
    assert steps(session, feed_of(), ["deep"]) == {"trunk", "deep"}
    assert steps(session, feed_of(), None) == {"trunk", "deep", "pick", "cheap"}
    assert steps(session, feed_of(), ["cheap"]) == {"cheap"}
    for names in itertools.permutations(["deep", "picked", "cheap"], 2):
        check(session, list(names), feed_of())


def by_callback(session, names, feed):
    done, given = threading.Event(), []
    session.run_async(names, feed, lambda outputs, _, error: (given.append((outputs, error)), done.set()), None)
    done.wait()
    if given[0][1]:
        raise ferrule.InvalidArgumentError(given[0][1])
    return given[0][0]


def by_binding(session, names, feed):
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output(names[0], ferrule.OrtValue(np.zeros_like(feed["x"])))
    for name in names[1:]:
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


WAYS = {
    "run": lambda session, names, feed: session.run(names, feed),
    "run_options": lambda session, names, feed: session.run(names, feed, ferrule.RunOptions()),
    "submit": lambda session, names, feed: session.submit(names, feed).result(),
    "run_async": by_callback,
    "binding": by_binding,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_in_skips(way):
    session, feed = open_session(three_heads()), feed_of(at=99)
    for _ in range(2):  # a run that has proved quick takes another path
        assert_close(WAYS[way](session, ["cheap", "deep"], feed), expected(["cheap", "deep"], feed))
    with pytest.raises(ferrule.InvalidArgumentError, match="99"):
        WAYS[way](session, ["cheap", "picked"], feed)


def test_the_parts_of_a_batch_skip():
    nodes = [node("MatMul", "x w", "deep", name="deep"), node("Relu", "x", "cheap", name="cheap")]
    session = open_session(make_model(nodes, {"x": ROWS}, "deep cheap", {"w": W}), batch_split=2)
    feed = {"x": random(5, 8)}
    assert [step["name"] for step in session.trace(feed, ["cheap"])] == ["cheap", "cheap"]
    check(session, ["cheap"], feed)


def test_a_generator_skips_the_outputs_that_it_has_no_use_for(tmp_path):
    made, source = encoder_decoder(merged=False), [4, 5, 6]
    spoiled = copy.deepcopy(made)
    for name, model in spoiled.files.items():
        if name.endswith(".onnx"):  # any token but 0 is a bad index
            model.graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.float32), "one_row"))
            model.graph.node.append(node("Gather", "one_row input_ids", "unused"))
            model.graph.output.extend(make_graph([], {}, {"unused": (np.float32, None)}).output)
    generator = ferrule.Generator(spoiled.save(tmp_path), threads=1)
    sequence = generator.start({"input_ids": np.array([source])})
    for tokens in ([0, 7], [0, 7, 9]):
        sequence.append(tokens[len(sequence) :])
        assert_close(sequence.logits(), made.logits(tokens, source)[-1], 2e-5)


def test_an_input_is_computed_if_a_rewrite_makes_the_output_need_it():
    """A present needs no query as written, but raised attention computes both in one node."""
    nodes = [
        node("Neg", "x", "flat", name="query"),
        node("Reshape", "flat heads", "q"),
        node("Concat", "past_k k", "present_k", axis=2),
        node("Concat", "past_v v", "present_v", axis=2),
        node("Transpose", "present_k", "keys", perm=[0, 1, 3, 2]),
        node("MatMul", "q keys", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights present_v", "y"),
    ]
    inputs = dict.fromkeys(["x", "k", "v"], (np.float32, [1, 2, 1, 8]))
    inputs |= dict.fromkeys(["past_k", "past_v"], (np.float32, [1, 2, "past", 8]))
    model = make_model(nodes, inputs, "y present_k present_v", {"heads": [1, 2, 1, 8]})
    session = open_session(model, placement={"query": "reference"})
    feed = {name: random(1, 2, 3 if "past" in name else 1, 8, seed=seed) for seed, name in enumerate(inputs)}
    assert_close(session.run(["present_k"], feed), [np.concatenate([feed["past_k"], feed["k"]], 2)])
    assert "query" in steps(session, feed, ["present_k"])


def two_segments():
    """cpu's one segment has both outputs, and only `sum` needs the segment before it."""
    nodes = [
        node("MatMul", "x w", "a", name="first"),
        node("Relu", "x", "cheap", name="cheap"),
        node("Add", "a cheap", "sum", name="add"),
    ]
    return make_model(nodes, {"x": ROWS}, "sum cheap", {"w": W}), {"placement": {"first": "reference"}}


def test_a_segment_that_feeds_only_unwanted_outputs_is_skipped():
    model, options = two_segments()
    session = open_session(model, **options)
    assert [segment["nodes"] for segment in session.report()["segments"]] == [["first"], ["cheap", "add"]]
    check(session, ["cheap"], {"x": random(3, 8)})
    stats = session.stats()["segments"]
    assert [each["runs"] for each in stats] == [0, 1]
    assert "a: not needed" in stats[1]["last_miss"]
    assert "with 1 of 2 outputs" in stats[1]["last_miss"]


@pytest.mark.parametrize("condition", [True, False])
def test_demand_goes_through_if(condition):
    def branch(op):
        nodes = [node(op, "h", "inner_deep", name="inner_deep"), node(op, "x", "inner_cheap", name="inner_cheap")]
        return make_graph(nodes, {}, dict.fromkeys(["inner_deep", "inner_cheap"], ROWS))

    nodes = [
        node("MatMul", "x w", "h", name="trunk"),
        node("If", "condition", "deep cheap", then_branch=branch("Relu"), else_branch=branch("Neg")),
    ]
    model = make_model(nodes, {"x": ROWS, "condition": (np.bool_, [])}, "deep cheap", {"w": W})
    session, oracle = open_session(model), open_onnxruntime(model)
    feed = {"x": random(3, 8), "condition": np.array(condition)}
    assert steps(session, feed, ["cheap"]) == {"inner_cheap"}
    assert steps(session, feed, ["deep"]) == {"trunk", "inner_deep"}
    for names in (["cheap"], ["deep"], None):
        assert_close(session.run(names, feed), oracle.run(names, feed))


@pytest.mark.parametrize("form", FORMS)
def test_a_decoder_gives_any_of_its_outputs_at_any_length(form):
    made = decoder(form)
    session, oracle = open_session(made.model), open_onnxruntime(made.model)
    names = [each.name for each in session.get_outputs()]
    past = oracle.run(None, made.feed([1, 2, 3]))[1:]
    for token in range(4):
        feed = made.feed([token], past)
        for some in (names[:1], names[1:2], names[2:], [names[0], names[-1]]):
            assert_close(session.run(some, feed), oracle.run(some, feed), 1e-4)
        past = oracle.run(None, feed)[1:]
        if token == 0:
            compiles = session.stats()["compiles"]
    assert session.stats()["compiles"] == compiles


@pytest.mark.parametrize("seed", range(40))
def test_random_sets_of_a_random_graph(seed):
    graph = random_graph(seed)
    model = graph.model()
    declared = {each.name for each in model.graph.output}
    more = [name for name in graph.results if name not in declared and graph.chance(0.3)]
    model.graph.output.extend(make_graph([], {}, more).output)
    names = [each.name for each in model.graph.output]
    refused = sorted({each.op_type for each in model.graph.node if graph.chance(0.15)})  # to make several segments
    mode = graph.pick("strict", "frozen")
    session = open_session(model, backends=["cpu"], exclude_ops=refused or None, compile_mode=mode)
    for _ in range(4):
        some = graph.dice.sample(names, graph.dice.randint(1, min(3, len(names))))
        for name, got in zip(some, session.run(some, graph.feed), strict=True):
            assert not difference(got, graph.values[name], graph.poison), name


# ---- Engines ----


def test_sets_share_weights_and_one_budget():
    names = [f"y{index}" for index in range(70)]
    nodes = [node("MatMul", "x w", "h"), *(node("Add", ["h", f"b{name}"], [name]) for name in names)]
    weights = {"w": W} | {f"b{name}": np.float32(index) for index, name in enumerate(names)}
    session = open_session(make_model(nodes, {"x": ROWS}, names, weights), cache_bytes="256K")
    x = random(3, 8)
    session.run(None, {"x": x})
    prepared = session.stats()["prepared_bytes"]
    for first, second in itertools.combinations(range(0, 70, 3), 2):
        assert_close(session.run([names[first], names[second]], {"x": x}), [x @ W + first, x @ W + second])
    stats = session.stats()
    assert stats["evictions"] > 0
    assert stats["bytes"] <= 256 << 10
    assert stats["prepared_bytes"] == prepared


def test_a_set_is_planned_at_once_from_the_engine_with_all_outputs():
    session = open_session(three_heads(), compile_mode="background")
    session.run(None, feed_of())
    session.wait()
    check(session, ["deep"], feed_of(at=99))
    assert counts(session.stats(), "compiles stand_in_runs hits") == (1, 1, 1)


@pytest.mark.parametrize("mode", ["frozen", "strict", "background"])
@pytest.mark.parametrize("backend", ["cpu", "reference", "openvino", "onnxruntime", "opencl"])
def test_a_built_session_never_compiles_for_fewer_outputs(backend, mode, tmp_path):
    require_backend(backend)
    options = {"backends": [backend], "require_full": True, "compile_mode": mode, "cache_dir": ""}
    built = open_session(three_heads(), **options)
    built.build([feed_of(2), feed_of(5)])
    built.save(tmp_path / "model.ferrule")
    opened = open_session(tmp_path / "model.ferrule", **options)
    opened.build()
    for session in (built, opened):
        before = counts(session.stats(), "compiles stand_in_runs")
        for names, rows in itertools.product([["cheap"], ["deep", "picked"]], [2, 3, 5]):
            check(session, names, feed_of(rows))
        session.wait()
        assert counts(session.stats(), "compiles stand_in_runs") == before


def test_a_bundle_serves_a_set_whose_input_is_not_computed(tmp_path):
    model, options = two_segments()
    built = open_session(model, **options)
    built.record()
    for rows in (2, 5):
        check(built, ["cheap"], {"x": random(rows, 8)})
    built.record(False)
    built.build()
    built.save(tmp_path / "model.ferrule")
    session = open_session(tmp_path / "model.ferrule", compile_mode="frozen")
    check(session, ["cheap"], {"x": random(4, 8)})
    assert counts(session.stats(), "compiles stand_in_runs") == (0, 0)
    assert session.stats()["segments"][0]["runs"] == 0


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
@pytest.mark.parametrize("first", [None, ["deep"]])
def test_the_disk_tier_serves_a_set(backend, first, tmp_path):
    require_backend(backend)
    options = {"backends": [backend], "require_full": True, "cache_dir": tmp_path}
    writer = open_session(three_heads(), **options)
    writer.run(first, feed_of())
    writer.wait()
    reader = open_session(three_heads(), **options)
    check(reader, ["deep"], feed_of())
    assert counts(reader.stats(), "compiles disk_hits") == (0, 1)
    check(reader, ["cheap", "picked"], feed_of())


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_a_vendor_compiles_for_the_first_set_and_then_for_all(backend, caplog):
    require_backend(backend)
    caplog.set_level(logging.INFO, "ferrule")
    session = open_session(three_heads(), backends=[backend], require_full=True, cache_dir="")
    for names in (["cheap"], ["cheap"], ["deep"], ["picked"], ["deep", "cheap"], ["cheap"]):
        check(session, names, feed_of())
    compiled = [each for each in caplog.messages if each.startswith("compiled")]
    assert ["with 1 of 3 outputs" in each for each in compiled] == [True, False]


def test_a_gpu_runs_only_the_kernels_that_are_needed():
    require_backend("opencl")
    session = open_session(three_heads(), backends=["opencl"], require_full=True, cache_dir="")
    check(session, ["cheap"], feed_of(at=99))
    assert len(session.trace(feed_of(), ["cheap"])) < len(session.trace(feed_of()))
    check(session, ["deep", "picked"], feed_of())


# ---- The option ----


def test_the_option_narrows_the_session_and_its_bundle(tmp_path):
    session = open_session(three_heads(), outputs=["cheap", "deep"])
    session.save(tmp_path / "model.ferrule")
    feed = feed_of(at=99)
    for each in (session, open_session(tmp_path / "model.ferrule")):
        assert [port.name for port in each.get_outputs()] == ["cheap", "deep"]
        assert_close(each.run(None, feed), expected(["cheap", "deep"], feed))
    check(open_session(tmp_path / "model.ferrule", outputs=["picked"]), ["picked"], feed_of())


@pytest.mark.parametrize(("names", "words"), [("cheep", "did you mean 'cheap'"), ("deep,deep", "named twice")])
def test_the_option_refuses_wrong_names(names, words):
    with pytest.raises(ferrule.InvalidArgumentError, match=f"option outputs: .*{words}"):
        open_session(three_heads(), outputs=names)


def test_a_bundle_opens_with_every_output_again(tmp_path):
    open_session(three_heads(), outputs=["cheap"]).save(tmp_path / "model.ferrule")
    check(open_session(tmp_path / "model.ferrule", outputs=[]), ["deep", "picked", "cheap"], feed_of())


def test_the_option_is_refused_where_outputs_are_not_the_users_to_choose(tmp_path, monkeypatch):
    with pytest.raises(ferrule.InvalidArgumentError, match="option outputs: a generator"):
        ferrule.Generator(encoder_decoder(merged=False).save(tmp_path), outputs=["logits"])
    graph = ferrule.host.Graph({"": 21})
    for name in "x", "a", "b":
        graph.add_value(name, TensorProto.FLOAT, [4])
    graph.add_node("both", ["x"], ["a", "b"], [node("Neg", "x", "a"), node("Relu", "x", "b")])
    graph.add_output("a")
    graph.add_output("b")
    monkeypatch.setenv("FERRULE_OUTPUTS", "b,a")  # a host takes its results by position
    with pytest.raises(ferrule.InvalidArgumentError, match="option outputs: a host"):
        graph.open(graph.partition()[0])


def test_explain_takes_the_outputs_to_consider(tmp_path):
    (tmp_path / "model.onnx").write_bytes(three_heads().SerializeToString())
    text = run_cli("explain", tmp_path / "model.onnx", "--outputs", "cheap", "--dump", "specialise").stdout
    assert "Relu" in text
    assert "MatMul" not in text
