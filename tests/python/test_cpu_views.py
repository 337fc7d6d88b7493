"""Chains of operators that `cpu` turns into views, against NumPy."""

import numpy as np
import pytest
from support import make_model, node, open_session


def random_shape(rng, count):
    shape = []
    while count > 1 and len(shape) < 4:
        shape.append(int(rng.choice([size for size in range(1, count + 1) if count % size == 0][:6])))
        count //= shape[-1]
    return rng.permutation([*shape, count])


def random_step(rng, x):
    """An operator, its attributes, its constant inputs and its result."""
    axis = int(rng.integers(x.ndim))
    match rng.choice(["Reshape", "Reshape", "Transpose", "Transpose", "Slice", "Expand"]):
        case "Reshape":
            shape = random_shape(rng, x.size)
            return "Reshape", {}, [shape], x.reshape(shape)
        case "Transpose":
            axes = rng.permutation(x.ndim).tolist()
            return "Transpose", {"perm": axes}, [], x.transpose(axes)
        case "Slice":
            step = int(rng.choice([-2, -1, 1, 2]))
            start = int(rng.integers(x.shape[axis]))
            result = np.take(x, np.arange(x.shape[axis])[start::step], axis)
            return "Slice", {}, [[start], [9999 * step], [axis], [step]], result
    shape = [3 if size == 1 else size for size in x.shape]
    return "Expand", {}, [shape], np.broadcast_to(x, shape)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
def test_random_chains(dtype):
    rng = np.random.default_rng(3)
    for _ in range(150):
        x = np.arange(240).astype(dtype).reshape(random_shape(rng, 240))
        nodes, weights, expected, current = [], {}, {}, x
        for i in range(6):
            op, attributes, constants, current = random_step(rng, current)
            names = {f"c{i}_{j}": np.array(constant, np.int64) for j, constant in enumerate(constants)}
            nodes.append(node(op, [f"v{i}", *names], [f"v{i + 1}"], **attributes))
            weights |= names
            if i == 5 or rng.random() < 0.2:
                expected[f"v{i + 1}"] = current
        results = open_session(make_model(nodes, {"v0": x}, list(expected), weights)).run(None, {"v0": x})
        for got, wanted in zip(results, expected.values(), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
