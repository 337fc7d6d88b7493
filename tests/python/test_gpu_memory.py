"""Tensors in device memory, through the runtime: on `opencl`, and on `cuda`'s test double or, in gpu-check, a GPU."""

import numpy as np
import onnx
import pytest
from cuda_double import ON_REAL_GPU, double_or_gpu
from support import assert_close, make_graph, make_model, node, open_session, random, require_backend, run_onnxruntime

import ferrule

F32 = np.float32


@pytest.fixture
def double(monkeypatch):
    with double_or_gpu(monkeypatch) as checked:
        yield checked


@pytest.fixture(params=["cuda"] if ON_REAL_GPU else ["cuda", "opencl"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("double")
    else:
        require_backend(request.param)
    return f"{request.param}:0"


def open_on(device, model, **options):
    return open_session(model, device=device, min_segment_size=1, **options)


def two_outputs():
    return make_model([node("Add", "x x", "sum"), node("Mul", "x x", "square")], {"x": (F32, None)}, "sum square")


@pytest.mark.parametrize("shape", [(3, 5), (), (0, 4)])
def test_tensors_in_and_out(device, shape):
    session, x = open_on(device, two_outputs()), random(*shape)
    tensor = session.to_device(x, device)
    assert (tensor.device, tensor.dtype, tensor.shape) == (device, F32, shape)
    total, square = session.run(None, {"x": tensor}, output_device={"sum": device})
    assert isinstance(total, ferrule.DeviceTensor)
    assert_close([total.numpy(), square], [x + x, x * x])
    (again,) = session.submit(["square"], {"x": total}, output_device=device).result(60)
    del session
    assert_close([np.asarray(again), tensor.numpy()], [4 * x * x, x])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_backend_that_knows_only_host_memory_gets_copies(device, backend):
    x = random(3, 5)
    tensor = open_on(device, two_outputs()).to_device(x, device)
    outputs = open_on(backend, two_outputs()).run(None, {"x": tensor}, output_device=device)
    assert [y.device for y in outputs] == [device, device]
    assert_close([y.numpy() for y in outputs], [x + x, x * x])


def test_a_stand_in_and_verify_take_device_tensors(device):
    session, x = open_on(device, two_outputs(), compile_mode="background"), random(3, 5)
    feed = {"x": session.to_device(x, device)}
    for _ in range(3):
        assert_close([y.numpy() for y in session.run(None, feed, output_device=device)], [x + x, x * x])
        session.wait()
    assert 0 < session.stats()["stand_in_runs"] < 3
    assert session.verify(feed)["first_difference"] is None


def test_an_output_that_is_an_input_is_a_copy(device):
    session, x = open_on(device, make_model([node("Neg", "x", "y")], {"x": (F32, [4])}, "x y")), random(4)
    feed = {"x": session.to_device(x, device)}
    assert_close(session.run(None, feed), [x, -x])
    assert_close([y.numpy() for y in session.run(None, feed, output_device=device)], [x, -x])


def test_a_device_with_no_memory_of_its_own_gives_arrays(device):
    session, x = open_on(device, two_outputs()), random(3)
    assert_close(session.to_device(session.to_device(x, device), "cpu"), x)
    assert_close(session.run(None, {"x": x}, output_device="cpu"), [x + x, x * x])


def test_what_cannot_be_on_a_device(device):
    session = open_session(make_model([node("SequenceConstruct", "x", "y")], {"x": (F32, [2])}, "y"))
    x = random(2)
    assert_close(session.run(None, {"x": session.to_device(x, device)})[0], [x])
    with pytest.raises(ferrule.InvalidArgumentError, match=f"output 'y': only a tensor of numbers can be on {device}"):
        session.run(None, {"x": x}, output_device=device)
    with pytest.raises(ferrule.InvalidArgumentError, match="only a tensor of numbers"):
        session.to_device(np.array(["text"]), device)
    with pytest.raises(ferrule.InvalidArgumentError, match="no output 'z'"):
        session.run(None, {"x": x}, output_device={"z": device})
    with pytest.raises(ferrule.UnavailableError, match=f"no device '{device}99'"):
        session.to_device(x, f"{device}99")


def check_with_inputs_on(device, model, feed, **options):
    session = open_on(device, model, **options)
    expected = run_onnxruntime(model, feed)
    assert_close(session.run(None, feed), expected)
    feed = {name: session.to_device(array, device) for name, array in feed.items()}
    assert_close(session.run(None, feed), expected)
    assert_close([y.numpy() for y in session.run(None, feed, output_device=device)], expected)
    assert device in {segment["device"] for segment in session.report()["segments"]}
    return session, feed


def test_an_input_that_decides_a_shape(device):
    feed = {"x": random(4, 6), "shape": np.array([3, 8])}
    check_with_inputs_on(device, make_model([node("Reshape", "x shape", "r"), node("Neg", "r", "y")], feed, "y"), feed)


def test_an_optional_input(device):
    optional = onnx.helper.make_optional_type_proto(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [3]))
    model = make_model([node("OptionalGetElement", "x", "item"), node("Neg", "item", "y")], {"x": optional}, "y")
    check_with_inputs_on(device, model, {"x": random(3)})


def loop_model(gathered):
    vector = (F32, [6])
    nodes = [node("Mul", "state factor", "next"), node("Neg", "state", "seen"), node("Identity", "going", "still")]
    inputs = {"trip": (np.int64, []), "going": (bool, []), "state": vector}
    body = make_graph(nodes[:: 1 if gathered else 2], inputs, {"still": (bool, []), "next": vector} | gathered)
    outputs = ["last", "all"][: 1 + len(gathered)]
    nodes = [node("Neg", "x", "start"), node("Loop", "trips go start", outputs, body=body), node("Neg", "last", "y")]
    feed = {"x": random(6), "factor": random(6, seed=1), "trips": np.array(5), "go": np.array(True)}
    return make_model(nodes, feed, ["y", *outputs[1:]]), feed


def test_a_loop(device):
    check_with_inputs_on(device, *loop_model({"seen": (F32, [6])}))


@pytest.mark.parametrize("condition", [True, False])
def test_an_if(device, condition):
    branches = {
        "then_branch": make_graph([node("Neg", "x", "a")], {}, {"a": (F32, [6])}),
        "else_branch": make_graph([node("Identity", "x", "b")], {}, {"b": (F32, [6])}),
    }
    feed = {"x": random(6), "condition": np.array(condition)}
    model = make_model([node("If", "condition", "chosen", **branches), node("Neg", "chosen", "y")], feed, "y chosen")
    check_with_inputs_on(device, model, feed)


@pytest.mark.parametrize("opset", [8, 21])
def test_a_scan(device, opset):
    vector, batch = (F32, [6]), [2] if opset == 8 else []
    nodes = [node("Mul", "state item", "next"), node("Neg", "next", "seen")]
    body = make_graph(nodes, {"state": vector, "item": vector}, {"next": vector, "seen": vector})
    feed = {"start": random(*batch, 6), "items": random(*batch, 4, 6)}
    scan = node("Scan", [""] * len(batch) + list(feed), "last all", body=body, num_scan_inputs=1)
    check_with_inputs_on(device, make_model([scan], feed, "last all", opset=opset), feed)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_batch_on_the_device_is_split(device, axis):
    model = make_model([node("Neg", "x", "y")], {"x": (F32, ["a", "b"])}, "y x")
    axes = dict.fromkeys("xy", axis)
    session, _ = check_with_inputs_on(device, model, {"x": random(9, 7)}, batch_split=4, batch_axes=axes)
    assert session.report()["batch_split"]["split_runs"] == 3


@pytest.mark.skipif(ON_REAL_GPU, reason="only the double counts copies")
def test_values_stay_on_the_device_between_its_segments_and_trips(double):
    session, feed = check_with_inputs_on("cuda:0", *loop_model({}))
    assert len(session.report()["segments"]) == 3
    assert double.take_violations() == ""
    session.run(None, feed | {"trips": np.array(5), "go": np.array(True)}, output_device="cuda:0")
    assert double.calls("cuLaunchKernel") == 7
    assert double.calls("cuMemcpyHtoDAsync") == double.calls("cuMemcpyDtoHAsync") == 0


@pytest.mark.skipif(not ON_REAL_GPU, reason="PyTorch needs a real GPU")
def test_pytorch_lends_and_borrows():
    import torch

    session = open_on("cuda:0", two_outputs())
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(2048, 2048, device="cuda:0")
        x = (x @ x)[1:]  # which is still being computed when it is lent
        total, square = map(torch.from_dlpack, session.run(None, {"x": x}, output_device="cuda:0"))
        assert torch.equal(total, x + x)
        assert torch.equal(square, x * x)
