"""ferrule.host, with NumPy in float64 as the host."""

import dataclasses
import gc
import itertools
import os
import pickle
from collections.abc import Callable
from random import Random

import numpy as np
import pytest
from onnx import TensorProto
from support import assert_close, make_graph, node, random

import ferrule
from ferrule.host import Graph

FLOAT, SHAPE = TensorProto.FLOAT, (4, 4)
OPTIONS = {"threads": 1, "compile_mode": "strict", "exclude_ops": "Cos"}


# ---- Random graphs ----


@dataclasses.dataclass(frozen=True)
class Kind:
    arity: int
    compute: Callable  # gives a list of results
    translate: Callable  # takes the names of the inputs and then of the outputs
    results: int = 1
    refusal: str | None = None  # part of the reason why the host must get it


def single(op, **attributes):
    return lambda *names: [node(op, names[:-1], names[-1:], **attributes)]


KINDS = {
    "add": Kind(2, lambda a, b: [a + b], single("Add")),
    "tanh": Kind(1, lambda a: [np.tanh(a)], single("Tanh")),
    "view": Kind(1, lambda a: [a.T], single("Transpose")),
    "dense": Kind(
        2,
        lambda a, b: [np.tanh(a @ b)],
        lambda a, b, y: [node("MatMul", [a, b], f"{y}/product"), node("Tanh", f"{y}/product", y)],
    ),
    "pair": Kind(
        2,
        lambda a, b: [np.minimum(a, b), np.maximum(a, b)],
        lambda a, b, low, high: [node("Min", [a, b], low), node("Max", [a, b], high)],
        results=2,
    ),
    "excluded": Kind(1, lambda a: [np.cos(a)], single("Cos"), refusal="cpu refuses its Cos: exclude_ops names it"),
    "unknown": Kind(1, lambda a: [a / 2], single("Halve", domain="local"), refusal="does not know the operator"),
    "invalid": Kind(1, lambda a: [-a], single("Add"), refusal="(Add)"),
    "untranslated": Kind(2, lambda a, b: [a - b], lambda *_: [], refusal="no translation"),
    "effect": Kind(1, lambda a: [a + 1], single("Identity"), refusal="it has an effect"),
}


@dataclasses.dataclass(eq=False)
class Step:
    kind: str
    inputs: list[str]
    outputs: list[str]

    def run(self, values):
        values.update(zip(self.outputs, KINDS[self.kind].compute(*(values[name] for name in self.inputs)), strict=True))


class Program:
    """`steps` is in an order in which it can run, and `nodes` in the shuffled one in which Ferrule hears of them."""

    def __init__(self, seed):
        dice = Random(seed)
        self.weights = {f"w{i}": random(*SHAPE, seed=seed + i) for i in (1, 2)}
        self.feed = {f"x{i}": random(*SHAPE, seed=seed + i) for i in (3, 4)}
        names, self.steps, refused_share = [*self.weights, *self.feed], [], dice.choice([0.01, 0.1, 0.3])
        odds = [refused_share if kind.refusal else 1 for kind in KINDS.values()]
        for index, kind in enumerate(dice.choices(list(KINDS), odds, k=dice.randint(1, 40))):
            inputs = [dice.choice(names[-dice.choice([2, 4, 99]) :]) for _ in range(KINDS[kind].arity)]
            self.steps.append(Step(kind, inputs, [f"v{index}_{i}" for i in range(KINDS[kind].results)]))
            names += self.steps[-1].outputs
        read = {name for step in self.steps for name in step.inputs}
        self.outputs = [name for name in names if dice.random() < (0.1 if name in read else 0.85)]
        self.effects = [step for step in self.steps if step.kind == "effect"]
        self.nodes = dice.sample(self.steps, len(self.steps))

    def describe(self):
        graph = Graph({"": 21, "local": 1})
        for name, weight in self.weights.items():
            graph.add_weight(name, FLOAT, SHAPE, weight)
        for name in [*self.feed, *(name for step in self.steps for name in step.outputs)]:
            graph.add_value(name, FLOAT, SHAPE)
        for name in self.outputs:
            graph.add_output(name)
        for turn in range(len(self.effects) + 1):
            graph.add_value(f"turn {turn}")
        for number, step in enumerate(self.nodes):
            inputs, outputs, reason = step.inputs, step.outputs, None
            if step in self.effects:
                turn, reason = self.effects.index(step), "it has an effect"
                inputs, outputs = [*inputs, f"turn {turn}"], [*outputs, f"turn {turn + 1}"]
            onnx = KINDS[step.kind].translate(*step.inputs, *step.outputs)
            added = graph.add_node(step.kind, inputs, outputs, onnx, reason=reason, repeatable=step.kind == "view")
            assert added == number
        return graph

    def is_refused(self, step):
        """An excluded operator that reads only weights is no obstacle, since it is folded while the model loads."""
        constants = set(self.weights)
        for each in self.steps:
            constants.update(each.outputs if constants.issuperset(each.inputs) else [])
        return KINDS[step.kind].refusal and not (step.kind == "excluded" and constants.issuperset(step.inputs))

    def needed(self):
        """The steps that an output depends on, or a step that Ferrule is told to leave."""
        names, steps = set(self.outputs), set()
        for step in reversed(self.steps):
            if step.kind in ("effect", "untranslated") or names.intersection(step.outputs):
                steps.add(step)
                names.update(step.inputs)
        return steps


class Values(dict):
    """The host's values. It computes a view when it needs one, and any other value that is missing is a fault."""

    def __init__(self, program):
        super().__init__({name: each.astype(np.float64) for name, each in (program.weights | program.feed).items()})
        self.views = {step.outputs[0]: step for step in program.steps if step.kind == "view"}

    def __missing__(self, name):
        self.views[name].run(self)
        return self[name]


def run_groups(program, graph, groups):
    """Each group runs once and in order, so this fails if there is a cycle among them."""
    values, effects = Values(program), []
    for group in groups:
        if group.is_supported:
            session = graph.open(group, require_full=True, **OPTIONS)
            assert [port.name for port in session.get_inputs()] == group.inputs
            assert [port.name for port in session.get_outputs()] == group.outputs != []
            results = session.run(None, {name: values[name].astype(np.float32) for name in group.inputs})
            values.update(zip(group.outputs, results, strict=True))
            continue
        for step in (program.nodes[number] for number in group.nodes):
            step.run(values)
            effects += [step] * (step.kind == "effect")
    assert effects == program.effects
    return [np.float32(values[name]) for name in program.outputs]


@pytest.mark.parametrize("seed", range(100))
def test_groups_of_random_graphs(seed):
    program, least = Program(seed), [0, 0, 2, 4][seed % 4]
    graph, needed = program.describe(), program.needed()
    groups = graph.partition(min_group_size=least, **OPTIONS)

    assert all(one.is_supported != other.is_supported for one, other in itertools.pairwise(groups))
    placed = [program.nodes[number] for group in groups for number in group.nodes]
    assert all(placed.count(step) == 1 for step in program.steps if step.kind != "view")
    for group in groups:
        steps = [program.nodes[number] for number in group.nodes]
        assert steps
        if group.is_supported:
            assert group.reasons == [None] * len(steps)
            assert all(step in needed and not program.is_refused(step) for step in steps)
            kinds = [step.kind for step in steps if step.kind != "view"]
            assert len(kinds) >= least or "dense" in kinds or len(steps) == len(program.steps)
            continue
        for step, reason in zip(steps, group.reasons, strict=True):
            allowed = [KINDS[step.kind].refusal, least and not program.is_refused(step) and "too small"]
            assert any(words and words in reason for words in (allowed if step in needed else ["no output depends"]))

    whole = Values(program)
    for step in program.steps:
        step.run(whole)
    assert_close(run_groups(program, graph, groups), [np.float32(whole[name]) for name in program.outputs], 1e-4)


# ---- Rules ----


def chain(*ops):
    """v0 -> v1 -> ..., of which the last is the output."""
    graph = Graph({"": 21})
    graph.add_value("v0", FLOAT, SHAPE)
    for i, op in enumerate(ops):
        graph.add_value(f"v{i + 1}", FLOAT, SHAPE)
        inputs = [f"v{i}"] * (2 if op == "MatMul" else 1)
        graph.add_node(f"{op} {i}", inputs, [f"v{i + 1}"], [node(op, inputs, [f"v{i + 1}"])])
    graph.add_output(f"v{len(ops)}")
    return graph


def taken(graph, **options):
    return [group.nodes for group in graph.partition(**options) if group.is_supported]


def test_each_partition_starts_afresh():
    graph = chain("Sin", "Cos", "Sin")
    assert taken(graph, exclude_ops="Cos") == [[0], [2]]
    assert taken(graph, exclude_ops="Sin") == [[1]]
    assert taken(graph) == taken(graph, backends=["reference"]) == [[0, 1, 2]]


def test_small_groups_go_to_the_host_unless_they_are_heavy_or_whole():
    graph = chain("Sin", "Cos", "MatMul", "Cos", "Sin", "Sin")
    assert taken(graph, exclude_ops="Cos", min_group_size=2) == [[2], [4, 5]]
    assert taken(graph, exclude_ops="Cos", min_group_size=2, min_segment_size=1) == [[0], [2], [4, 5]]
    assert taken(graph, min_group_size=99) == [[0, 1, 2, 3, 4, 5]]
    assert taken(chain("Sin"), min_group_size=99) == [[0]]


def test_require_full_leaves_what_the_first_backend_refuses():
    groups = chain("Sin", "Cos", "Sin").partition(exclude_ops="Cos", require_full=True)
    assert [group.is_supported for group in groups] == [True, False, True]
    assert "Cos 1' (Cos): exclude_ops names it" in groups[1].reasons[0]


def test_a_control_edge_separates_nodes_that_could_share_a_group():
    graph = Graph({"": 21})
    for name in "xab":
        graph.add_value(name, FLOAT, SHAPE)
    for name in "before", "after":
        graph.add_value(name)
    graph.add_node("second", ["x", "after"], ["b"], [node("Neg", "x", "b")])
    graph.add_node("barrier", ["before"], ["after"], reason="it is a barrier")
    graph.add_node("first", ["x"], ["a", "before"], [node("Abs", "x", "a")])
    graph.add_output("a")
    graph.add_output("b")
    found = [(group.nodes, group.inputs, group.outputs) for group in graph.partition()]
    assert found == [([2], ["x"], ["a"]), ([1], [], []), ([0], ["x"], ["b"])]


def test_a_derived_weight_joins_its_first_reader_even_if_the_host_reads_it_later():
    graph = chain("Sin", "Cos")
    graph.add_weight("w", FLOAT, SHAPE, random(*SHAPE))
    for name in "derived", "product", "y":
        graph.add_value(name, FLOAT, SHAPE)
    graph.add_node("derive", ["w"], ["derived"], [node("Neg", "w", "derived")])
    graph.add_node("dense", ["v2", "derived"], ["product"], [node("MatMul", "v2 derived", "product")])
    graph.add_node("foreign", ["product", "derived"], ["y"])
    assert taken(graph, exclude_ops="Cos") == [[0], [2, 3]]


def test_a_node_refused_inside_a_body_costs_the_node_that_owns_the_body():
    like = {"r": (np.float32, SHAPE)}
    branches = {
        f"{side}_branch": make_graph([node(op, "x", "r")], {}, like) for side, op in [("then", "Sin"), ("else", "Cos")]
    }
    graph = Graph({"": 21})
    for name, dtype, shape in ("c", TensorProto.BOOL, ()), ("x", FLOAT, SHAPE), ("y", FLOAT, SHAPE):
        graph.add_value(name, dtype, shape)
    graph.add_node("choice", ["c", "x"], ["y"], [node("If", "c", "y", **branches)])
    graph.add_output("y")
    assert graph.partition(exclude_ops="Cos")[0].reasons == ["cpu refuses its Cos: exclude_ops names it"]
    (group,) = graph.partition()
    assert_close(graph.open(group).run(None, {"c": np.array(False), "x": random(*SHAPE)}), [np.cos(random(*SHAPE))])


def test_only_an_exact_shape_binds_a_run():
    graph = Graph({"": 21})
    graph.add_value("hinted", FLOAT, [2])
    graph.add_value("exact", FLOAT, [-1, 3], exact=True)
    graph.add_value("y", FLOAT)
    graph.add_node("sum", ["hinted", "exact"], ["y"], [node("Add", "hinted exact", "y")])
    graph.add_output("y")
    session = graph.open()
    assert_close(session.run(None, {"hinted": random(3), "exact": random(5, 3)}), [random(3) + random(5, 3)])
    with pytest.raises(ferrule.InvalidArgumentError, match="exact"):
        session.run(None, {"hinted": random(2), "exact": random(5, 2)})


@pytest.mark.parametrize("columns", [2, 40_000], ids=["in the model", "in a file"])
def test_weights_may_come_after_partitioning_and_sessions_outlive_them(columns):
    graph, x, weight = Graph({"": 21}), random(1, 3), random(3, columns)
    graph.add_value("x", FLOAT, [1, 3])
    graph.add_value("y", FLOAT)
    graph.add_weight("w", FLOAT, weight.shape)
    graph.add_node("dense", ["x", "w"], ["y"], [node("MatMul", "x w", "y")])
    graph.add_output("y")
    (group,) = graph.partition()
    with pytest.raises(ferrule.InvalidArgumentError, match="the weight 'w' has no elements"):
        graph.open(group)
    graph.add_weight("w", FLOAT, weight.shape, lent := weight.copy())
    session = graph.open(group)
    lent[:] = 0
    del graph
    for each in session, pickle.loads(pickle.dumps(session)):
        assert_close(each.run(None, {"x": x}), [np.float32(np.float64(x) @ weight)])


# ---- Bad descriptions ----


def open_after(change):
    def act(graph):
        group = graph.partition()[0]
        change(graph)
        graph.open(group)

    return act


MISTAKES = {
    "'nothing' has not been declared": lambda g: g.add_node("n", ["nothing"], ["spare"]),
    "'nowhere' has not been declared": lambda g: g.add_output("nowhere"),
    "node 'n': node 'Sin 0' writes 'v1' too": lambda g: g.add_node("n", [], ["spare", "v1"]),
    "node 'n': it writes the weight 'w'": lambda g: g.add_node("n", [], ["spare", "w"]),
    "its reason is empty": lambda g: g.add_node("n", [], ["spare"], reason=""),
    "needs a graph, a name and a type": lambda g: g.add_value("", FLOAT),
    "value 'q': 99 is not an element type": lambda g: g.add_value("q", 99),
    "one of its sizes is -2": lambda g: g.add_value("q", FLOAT, [-2]),
    "declared with another element type": lambda g: g.add_value("v0", TensorProto.INT8),
    "weight 'v1': node 'Sin 0' writes it": lambda g: g.add_weight("v1", FLOAT, SHAPE),
    "needs all of its sizes": lambda g: g.add_weight("q", FLOAT, [-1]),
    "needs a type of numbers": lambda g: g.add_weight("q", TensorProto.STRING, [1]),
    "too many elements": lambda g: g.add_weight("q", FLOAT, [1 << 39] * 2),
    "it has 12 bytes, but its type and shape need 16": lambda g: g.add_weight("w", FLOAT, [4], random(3)),
    "it has 5 bytes, but .* need 3": lambda g: g.add_weight("q", TensorProto.INT4, [5], np.zeros(5, np.uint8)),
    "its data is int32": lambda g: g.add_weight("w", FLOAT, [4], np.zeros(4, np.int32)),
    "did you mean 'threads'": lambda g: g.partition(thraeds=1),
    "unknown operator 'Coz'": lambda g: g.partition(exclude_ops="Coz"),
    "placement names the nodes of one session": lambda g: g.partition(placement={"Sin*": "cpu"}),
    "cannot be negative": lambda g: g.partition(min_group_size=-1),
    "group 1 is left to the host": lambda g: g.open(g.partition(exclude_ops="Cos")[1]),
    "not one of those that this graph's last": open_after(Graph.partition),
    "partition it after its last change": open_after(lambda g: g.add_output("v1")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_a_clear_error_and_spoils_nothing(message):
    graph, x = chain("Sin", "Cos"), random(*SHAPE)
    graph.add_value("spare", FLOAT)
    graph.add_weight("w", FLOAT, [4], random(4))
    with pytest.raises(ferrule.InvalidArgumentError, match=message):
        MISTAKES[message](graph)
    assert graph.add_node("later", ["v2", "w"], ["spare"], [node("Add", "v2 w", "spare")]) == 2
    graph.add_output("spare")
    (group,) = graph.partition()
    assert_close(graph.open(group).run(["spare"], {"v0": x}), [np.cos(np.sin(x)) + random(4)])


def test_a_cycle_is_an_error():
    graph = chain("Sin", "Cos")
    graph.add_node("back", ["v2"], ["v0"], [node("Neg", "v2", "v0")])
    for call in graph.partition, graph.open:
        with pytest.raises(ferrule.InvalidModelError, match="a cycle"):
            call()


def test_a_translation_needs_an_opset():
    graph = Graph({})
    graph.add_value("y", FLOAT)
    graph.add_node("n", [], ["y"], [node("Constant", [], "y", value_float=1.0)])
    with pytest.raises(ferrule.InvalidArgumentError, match="no opset"):
        graph.partition()
    with pytest.raises(ferrule.InvalidArgumentError, match="an opset needs"):
        Graph({"": 0})


@pytest.mark.parametrize(("reason", "message"), [("it prints", "keeps node 'n': it prints"), (None, "no translation")])
def test_all_nodes_cannot_be_opened_if_one_is_the_hosts(reason, message):
    graph = chain("Sin")
    graph.add_node("n", ["v1"], [], reason=reason)
    with pytest.raises(ferrule.InvalidArgumentError, match=message):
        graph.open()


class Bytes(bytes):
    def SerializeToString(self):
        return bytes(self)


@pytest.mark.parametrize(
    ("onnx", "words"),
    [
        (node("Neg", "stranger", "bad"), "stranger"),
        (node("Neg", "v1", "elsewhere"), "bad"),
        (node("Neg", "v1", "bad", domain="never.imported"), ""),
        (Bytes(b"\xff" * 11), ""),
        (Bytes(node("Neg", "v1", "bad").SerializeToString()[:-2]), ""),
    ],
    ids=["unknown input", "missing output", "no opset", "not protobuf", "cut short"],
)
def test_a_bad_translation_costs_only_its_node(onnx, words):
    graph = chain("Sin")
    for name in "bad", "y":
        graph.add_value(name, FLOAT, SHAPE)
    graph.add_node("bad", ["v1"], ["bad"], [onnx])
    graph.add_node("good", ["bad"], ["y"], [node("Neg", "bad", "y")])
    graph.add_output("y")
    groups = graph.partition()
    assert [(group.is_supported, group.nodes) for group in groups] == [(True, [0]), (False, [1]), (True, [2])]
    assert groups[1].reasons[0] and words in groups[1].reasons[0]


def test_no_file_stays_open():
    gc.collect()
    before, graph = os.listdir("/proc/self/fd"), chain("Sin")
    graph.add_weight("w", FLOAT, [300, 300], random(300, 300))
    graph.add_value("y", FLOAT)
    graph.add_node("odd", ["w"], ["y"], [node("Add", "w", "y")])
    graph.add_output("y")
    assert taken(graph) == [[0]]
    with pytest.raises(ferrule.InvalidModelError, match="Add"):
        graph.open()
    assert set(os.listdir("/proc/self/fd")) <= set(before)
