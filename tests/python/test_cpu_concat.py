"""Concats that grow share one buffer on `cpu`."""

import numpy as np
import pytest
from cpu_support import guarded
from support import assert_close, make_model, node, open_session, random, run_onnxruntime


def dense_block(layers, nested):
    rng = np.random.default_rng(0)
    nodes, weights, parts = [node("Conv", "x w0", "f0")], {"w0": random(8, 3, 1, 1)}, ["f0"]
    joined = "f0"
    for i in range(1, layers + 1):
        weights[f"w{i}"] = rng.standard_normal((4, 4 + 4 * i, 1, 1), np.float32) / (4 + 4 * i)
        parts.append(f"f{i}")
        nodes.append(node("Conv", [joined, f"w{i}"], f"f{i}"))
        nodes.append(node("Concat", [joined, f"f{i}"] if nested else parts, f"c{i}", axis=1))
        joined = f"c{i}"
    return [*nodes, node("GlobalAveragePool", joined, "y")], weights


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("layers", "most_copies"), [(5, 0), (70, 70)])
def test_a_dense_block_copies_nothing_again(layers, most_copies, nested):
    nodes, weights = dense_block(layers, nested)
    feed = {"x": random(2, 3, 5, 6)}
    model = make_model(nodes, feed, "y", weights)
    session = open_session(model)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed), 1e-5)
    assert sum(step["name"].startswith("Concat") for step in session.trace(feed)) <= most_copies


@pytest.mark.parametrize("seed", range(60))
def test_random_nests_of_concats(seed):
    rng = np.random.default_rng(seed)
    feed, main = {"x": random(2, 4, 3, 4)}, int(rng.choice([1, 1, 3, 2]))
    shapes, nodes, weights, last = {"x": feed["x"].shape}, [], {}, ["x"]
    for i in range(14):
        source, name = str(rng.choice(list(shapes)[-4:])), f"v{i}"
        shape = list(shapes[source])
        if rng.random() < 0.45:
            op = str(rng.choice(["Conv", "Tanh"]))
            weights[f"w{i}"] = rng.standard_normal((shape[1], shape[1], 1, 1), np.float32) / shape[1]
            nodes.append(node(op, [source, f"w{i}"][: 1 + (op == "Conv")], name))
        else:
            axis = main if rng.random() < 0.85 else int(rng.integers(4))
            parts = [*(last if rng.random() < 0.5 else [source]), *map(str, rng.choice(list(shapes)[-5:], 2))]
            rest = {each: np.delete(shapes[each], axis).tolist() for each in parts}
            last = parts = [each for each in parts if rest[each] == rest[parts[0]] and shapes[each][axis] < 60]
            if not parts:
                last = ["x"]
                continue
            shape = list(shapes[parts[0]])
            shape[axis] = sum(shapes[each][axis] for each in parts)
            nodes.append(node("Concat", parts, name, axis=axis - 4 * int(rng.integers(2))))
        shapes[name] = tuple(shape)
    read = {name for each in nodes for name in each.input}
    outputs = [name for name in list(shapes)[1:] if name not in read or rng.random() < 0.1]
    model = make_model(nodes, feed, outputs, {name: weights[name] for name in read & set(weights)})
    assert_close(open_session(model).run(None, guarded(feed)), run_onnxruntime(model, feed), 1e-5)
