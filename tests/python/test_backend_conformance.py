"""What every backend must do. A new backend adds itself to BACKENDS.

The models use only what the smallest of them takes. Each test checks that the backend under test, and no stand-in or
fallback, ran every node.
"""

import concurrent.futures
import contextlib

import numpy as np
import onnx
import pytest
from cuda_double import double_or_gpu
from support import BUILD, assert_close, make_model, node, open_session, random, require_backend

import ferrule

BACKENDS = {
    "reference": {},
    "cpu": {},
    "openvino": {},
    "onnxruntime": {},
    "opencl": {},
    "cuda": {},
    "simple": {"plugins": [BUILD / "examples" / "libsimple.so"]},
}
F32 = np.float32
W, B = random(48, 40), random(40)


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param != "cuda" and not BACKENDS[request.param]:
        require_backend(request.param)
    with double_or_gpu(monkeypatch) if request.param == "cuda" else contextlib.nullcontext():
        yield request.param


@contextlib.contextmanager
def running(backend, model, **options):
    session = open_session(model, backends=[backend], min_segment_size=1, **BACKENDS[backend], **options)
    yield session
    segments = session.report()["segments"]
    assert {(each["backend"], len(each["failures"])) for each in segments} == {(backend, 0)}
    assert session.stats()["runs"] > 0
    assert session.stats()["stand_in_runs"] == 0


def layer(shape=("rows", 48)):
    nodes = [node("MatMul", "x w", "product"), node("Add", "product b", "sum"), node("Relu", "sum", "y")]
    return make_model(nodes, {"x": (F32, shape)}, "y", {"w": W, "b": B})


def layer_answer(x):
    return [np.maximum(x.astype(np.float64) @ W + B, 0)]


def arithmetic(a, b):
    nodes = [node("Mul", "a b", "product"), node("Sub", "product a", "y")]
    return make_model(nodes, {"a": (F32, a), "b": (F32, b)}, "y")


@pytest.mark.parametrize("threads", [1, 2])
def test_shapes_change(backend, threads):
    with running(backend, layer(), threads=threads) as session:
        for seed, rows in enumerate([3, 1, 70, 3, 17, 70]):
            x = random(rows, 48, seed=seed)
            assert_close(session.run(None, {"x": x}), layer_answer(x))


def test_fixed_shapes(backend):
    with running(backend, layer((5, 48))) as session:
        for seed in range(3):
            x = random(5, 48, seed=seed)
            assert_close(session.run(None, {"x": x}), layer_answer(x))


def test_ranks_change_where_none_is_declared(backend):
    with running(backend, arithmetic(None, None)) as session:
        for shapes in [((4,), (4,)), ((2, 3, 4), (3, 1)), ((), ()), ((5, 1), (1, 6)), ((4,), (4,))]:
            a, b = (random(*shape, seed=seed) for seed, shape in enumerate(shapes))
            assert_close(session.run(None, {"a": a, "b": b}), [a * b - a])


def test_names_of_dimensions_are_not_promises(backend):
    model = make_model(
        [node("Relu", "a", "p"), node("Mul", "p b", "q"), node("Add", "b b", "r")],
        {"a": (F32, ["N", 4]), "b": (F32, ["N", 4])},
        {"q": (F32, ["N", 4]), "r": (F32, ["N", 4])},
    )
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("p", onnx.TensorProto.FLOAT, [9, 9]))
    with running(backend, model) as session:
        for rows_a, rows_b in [(3, 3), (1, 6), (6, 1)]:
            a, b = random(rows_a, 4), random(rows_b, 4, seed=1)
            assert_close(session.run(None, {"a": a, "b": b}), [np.maximum(a, 0) * b, b + b])


def test_empty_tensors(backend):
    with running(backend, layer()) as session:
        for rows in [0, 5, 0]:
            x = random(rows, 48)
            assert_close(session.run(None, {"x": x}), layer_answer(x))


def test_a_product_over_nothing_is_zero(backend):
    model = make_model([node("MatMul", "a b", "y")], {"a": (F32, [3, "k"]), "b": (F32, ["k", 2])}, "y")
    with running(backend, model) as session:
        for depth in [4, 0]:
            a, b = random(3, depth), random(depth, 2)
            assert_close(session.run(None, {"a": a, "b": b}), [a @ b])


def test_float32_means_float32(backend):
    x = np.full((64, 64), 1 + 2**-12, F32)
    model = make_model([node("MatMul", "x identity", "y")], {"x": x}, "y", {"identity": np.eye(64, dtype=F32)})
    with running(backend, model) as session:
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x)


@pytest.mark.parametrize("shape", [(8, 48), ("rows", 48)])
def test_outputs_belong_to_the_caller_and_inputs_are_left_alone(backend, shape):
    feeds = [random(8, 48, seed=seed) for seed in range(3)]
    with running(backend, layer(shape)) as session:
        results = [session.run(None, {"x": x}) for x in feeds]
    del session
    for seed, (x, result) in enumerate(zip(feeds, results, strict=True)):
        np.testing.assert_array_equal(x, random(8, 48, seed=seed))
        assert_close(result, layer_answer(x))


def test_an_inner_value_is_also_an_output(backend):
    x = random(6, 48)
    model = layer()
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in ["product", "sum"])
    with running(backend, model) as session:
        product = x.astype(np.float64) @ W
        assert_close(session.run(None, {"x": x}), [*layer_answer(x), product, product + B])


def test_many_threads_share_a_session(backend):
    def work(seed):
        for step in range(12):
            x = random(1 + (seed + step) % 5, 48, seed=seed)
            assert_close(session.run(None, {"x": x}), layer_answer(x))

    with running(backend, layer(), threads=2) as session, concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_requests_in_flight(backend):
    feeds = [random(rows, 48) for rows in range(1, 9)]
    with running(backend, layer()) as session:
        futures = [session.submit(None, {"x": x}) for x in feeds]
        for x, future in zip(feeds, futures, strict=True):
            assert_close(future.result(60), layer_answer(x))


def test_an_error_leaves_the_session_usable(backend):
    with running(backend, arithmetic(["n"], ["m"])) as session:
        for _ in range(2):
            with pytest.raises(ferrule.Error, match=r"(?i)broadcast|mismatch|inconsistent"):
                session.run(None, {"a": random(3), "b": random(4)})
            a, b = random(4), random(4, seed=1)
            assert_close(session.run(None, {"a": a, "b": b}), [a * b - a])


def test_shapes_inside_and_outside_a_profile(backend):
    with running(backend, layer()) as session:
        session.build([{"x": random(rows, 48)} for rows in (2, 4, 4, 8)], "range+optimal")
        for rows in [2, 4, 5, 8, 1, 30]:
            x = random(rows, 48)
            assert_close(session.run(None, {"x": x}), layer_answer(x))


def test_a_bundle(backend, tmp_path):
    with running(backend, layer()) as session:
        session.build([{"x": random(rows, 48)} for rows in (2, 8)], "range")
        session.save(tmp_path / "layer.ferrule")
    with running(backend, tmp_path / "layer.ferrule") as session:
        for rows in [5, 20]:
            x = random(rows, 48)
            assert_close(session.run(None, {"x": x}), layer_answer(x))


def test_external_data_above_4_gib(backend, tmp_path):
    offset = 2**32 + 4096
    with open(tmp_path / "weights.bin", "wb") as file:
        file.seek(offset)
        file.write(W.tobytes())
    model = layer()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin", offset, W.nbytes)
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    x = random(3, 48)
    with running(backend, tmp_path / "model.onnx") as session:
        assert_close(session.run(None, {"x": x}), layer_answer(x))


@pytest.mark.parametrize("inputs", [[], ["x"], ["x", ""]], ids=str)
def test_a_node_older_than_its_operator_is_refused_whatever_inputs_it_lacks(backend, inputs):
    first_opsets = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            first_opsets[schema.name] = min(schema.since_version, first_opsets.get(schema.name, schema.since_version))
    if backend == "onnxruntime":  # it has forms of its own from before the standard's
        first_opsets.update(MeanVarianceNormalization=1, ThresholdedRelu=1)
    for op, first in first_opsets.items():
        for opset in {0, first - 1}:
            model = make_model([onnx.helper.make_node(op, inputs, ["y"])], {"x": (F32, [1, 4, 1])}, "y", opset=opset)
            with pytest.raises((ferrule.UnsupportedError, ferrule.InvalidModelError), match=op):
                open_session(model, backends=[backend], **BACKENDS[backend])
