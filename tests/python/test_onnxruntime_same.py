"""Each snippet runs on ONNX Runtime and on Ferrule. It gives the same result, or an error of the same class."""

import json
import os
import pickle
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, parser

import ferrule

pytestmark = pytest.mark.usefixtures("in_own_folder")

X = np.arange(6, dtype=np.float32).reshape(2, 3)
NEG = "(float[N,3] x) => (float[N,3] y) {y = Neg(x)}"
ADD = "(float[N,3] x) => (float[N,3] y) <float[3] w = {1, 2, 3}> {y = Add(x, w)}"
DEFAULT = "(float[N,3] x, float[3] w) => (float[N,3] y) <float[3] w = {1, 2, 3}> {y = Add(x, w)}"
UNUSED = "(float[N,3] x, int64[N,2] u, string[1] t, seq(float[]) s) => (float[N,3] y) {y = Neg(x)}"
BRANCHES = """(bool c, float[N,3] x, float[N,3] u) => (float[N,3] y) {
    y = If(c) <then_branch = t() => (float[N,3] a) {a = Neg(x)}, else_branch = e() => (float[N,3] b) {b = Abs(u)}>}"""
TWICE = "(float[N,3] x) => (float[A,B] y) {y = Concat<axis=0>(x, x)}"
RANDOM = "(float[N,3] x) => (float[N,3] y, float[N,3] z) {y = RandomNormalLike(x) z = RandomNormalLike(x)}"


def proto(text):
    return parser.parse_model('<ir_version: 10, opset_import: ["": 21, "other": 1]> graph ' + text)


def written(data, name="model.onnx"):
    Path(name).write_bytes(data)
    return name


class Program:
    """Short forms of what the snippets do with a package, `ort`."""

    def __init__(self, ort):
        self.ort, self.Value, self._kept = ort, ort.OrtValue, []

    def options(self, *calls, **fields):
        options = self.ort.SessionOptions()
        for name, value in ({"intra_op_num_threads": 1, "log_severity_level": 4} | fields).items():
            setattr(options, name, value)
        for name, *arguments in calls:
            getattr(options, name)(*arguments)
        return options

    def open(self, model, *calls, **keywords):
        model = proto(model) if isinstance(model, str) and "=>" in model else model
        model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return self.ort.InferenceSession(model, self.options(*calls), **keywords)

    def run(self, model, *calls, **feed):
        return self.open(model, *calls).run(None, feed)

    def ports(self, model, *calls):
        session = self.open(model, *calls)
        return [(port.name, port.type, port.shape) for port in session.get_inputs() + session.get_outputs()]

    def value(self, array):
        self._kept.append(self.Value.ortvalue_from_numpy(np.array(array)))  # options do not keep it alive
        return self._kept[-1]

    def bound(self, model, *calls):
        session = self.open(model)
        binding = session.io_binding()
        for name, *arguments in calls:
            getattr(binding, name)(*arguments)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()


def untyped(text):
    model = proto(text)
    for output in model.graph.output:
        output.ClearField("type")
    return model


def denoted(text):
    model = proto(text)
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return model


def external(text=ADD, folder="data"):
    """The model's bytes. Its weights are in `folder`/weights.bin."""
    os.makedirs(folder, exist_ok=True)
    model = proto(text)
    for weight in model.graph.initializer:
        weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), weight.name))
    Path(folder, "weights.bin").unlink(missing_ok=True)
    onnx.save(model, f"{folder}/model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    return Path(folder, "model.onnx").read_bytes()


def facts(value):
    kinds = value.is_tensor(), value.is_tensor_sequence(), value.is_sparse_tensor(), value.has_value()
    return (
        value.data_type(),
        value.element_type(),
        kinds,
        value.is_tensor() and (value.shape(), value.tensor_size_in_bytes()),
    )


def plain(thing):
    if isinstance(thing, np.ndarray):
        return str(thing.dtype), thing.tolist()
    return [plain(each) for each in thing] if isinstance(thing, list | tuple) else thing


def cast_from(code):
    return f"({TensorProto.DataType.Name(code).lower()}[N] x) => (float[N] y) {{y = Cast<to=1>(x)}}"


def updated(value, data):
    value.update_inplace(data)
    return value.numpy()


def shared_through_dlpack(p):
    array = X.copy()
    value = p.Value.from_dlpack(array)
    value.update_inplace(-X)
    array[0, 0] = 7
    again = p.Value.from_dlpack(value.__dlpack__())
    return array, np.from_dlpack(value), again.data_ptr() == array.ctypes.data, value.__dlpack_device__()


def bfloat16_without_numpy(p):
    bits, out = np.uint16([0x3F80, 0xC000]), np.zeros(2, np.uint16)
    x, y = (p.Value.ortvalue_from_numpy_with_onnx_type(each, TensorProto.BFLOAT16) for each in (bits, out))
    session = p.open("(bfloat16[N] x) => (bfloat16[N] y) {y = Identity(x)}")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", p.Value.from_dlpack(x))
    binding.bind_ortvalue_output("y", y)
    bits[0] = 0x4040
    session.run_with_iobinding(binding)
    first = out.copy()
    binding.bind_input("x", "cpu", 0, TensorProto.BFLOAT16, [2], bits.ctypes.data)
    x.update_inplace(np.uint16([1, 2]))
    session.run_with_iobinding(binding)
    return first, out, facts(binding.get_outputs()[0])


def packed_int4(p):
    x = p.Value.ortvalue_from_numpy_with_onnx_type(np.uint8([0xF1, 0x82, 0x07, 0, 0]), TensorProto.INT4)
    return p.run("(int4[5] x) => (float[5] y) <float s = {1}> {y = DequantizeLinear(x, s)}", x=x), facts(x)


def with_vectors(p):
    extension, session, x = p.ort.capi._pybind_state, p.open(ADD), p.value(X)
    feeds, fetches = extension.OrtValueVector(), extension.OrtValueVector()
    feeds.push_back(x._get_c_value())
    device = extension.OrtDevice(extension.OrtDevice.cpu(), extension.OrtDevice.default_memory(), 0)
    session.run_with_ortvaluevector(p.ort.RunOptions(), ["x"], feeds, ["y"], fetches, [device])
    return len(fetches), fetches.element_type_at(0), fetches[0].numpy().copy()


def with_the_inner_binding(p):
    session, y = p.open(ADD), np.zeros_like(X)
    binding, device = session.io_binding(), p.ort.OrtDevice.make("cpu", 0)._get_c_device()
    binding._iobinding.bind_input("x", device, np.float32, X.shape, X.ctypes.data)
    binding._iobinding.bind_output("y", device, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    return y, len(binding.get_outputs_as_ortvaluevector())


def unbound_outputs(p):
    binding = p.open(NEG).io_binding()
    binding.bind_output("y")
    return [each.has_value() for each in binding.get_outputs()]


def copied(p):
    source, target = p.value(X), p.Value.ortvalue_from_shape_and_type([2, 3], np.float32)
    target.update_inplace(source)
    return target.numpy().copy()


def memory_of_outputs(p):
    session = p.open(NEG)
    return [(each.name, int(each.mem_type), each.device_id) for each in session.get_output_memory_infos()]


def node_args(p):
    session = p.open(NEG)
    port = session.get_inputs()[0]
    port.shape[0] = 5
    return {port: 1}[session.get_inputs()[0]], port in set(session.get_outputs()), port.shape, str(port)


def private_names(p):
    session = p.open(Path(written(proto(NEG).SerializeToString())), providers=["CPUExecutionProvider"])
    session.disable_fallback()
    names = "_model_path _model_bytes _providers _provider_options _enable_fallback _fallback_providers"
    threads = session._sess_options.intra_op_num_threads
    return [getattr(session, name) for name in names.split()], threads, session._inputs_meta[0].name


def seeded(p):
    def draws(seed):
        p.ort.set_seed(seed)
        session = p.open(RANDOM)
        return np.stack(session.run(None, {"x": X}) + session.run(None, {"x": X}))

    first = draws(1)
    return np.array_equal(first, draws(1)), np.array_equal(first, draws(2)), len(np.unique(first, axis=0))


def profiled(p):
    session = p.ort.InferenceSession(
        proto(ADD).SerializeToString(), p.options(enable_profiling=True, profile_file_prefix="pre")
    )
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    for run_options in None, None, p.ort.RunOptions():
        session.run(None, {"x": X}, run_options)
    name = session.end_profiling()
    session.run(None, {"x": X})
    events = json.loads(Path(name).read_text())
    steps = [each for each in events if each["cat"] == "Node" and each["name"].endswith("_kernel_time")]
    return (
        (name[:6], len(name), session.end_profiling(), session.get_profiling_start_time_ns() > 0),
        [sum(each["name"] == kind for each in events) for kind in ("session_initialization", "model_run")],
        [({key: type(value) for key, value in each.items()}, each["args"]["provider"]) for each in steps],
    )


def chosen_by_device(p):
    devices = [each for each in p.ort.get_ep_devices() if each.ep_name == "CPUExecutionProvider"]
    options = p.options(("add_provider_for_devices", devices, {}))
    session = p.ort.InferenceSession(proto(NEG).SerializeToString(), options)
    return options.has_providers(), p.options().has_providers(), int(devices[0].device.type), session.get_providers()


def assignment(p):
    session = p.open(ADD, ("add_session_config_entry", "session.record_ep_graph_assignment_info", "1"))
    parts = session.get_provider_graph_assignment_info()
    return [(part.ep_name, [node.op_type for node in part.get_nodes()]) for part in parts]


def terminated(p):
    run_options, session = p.ort.RunOptions(), p.open(NEG)
    session.run(None, {"x": X}, run_options)
    run_options.terminate = True
    session.run(None, {"x": X}, run_options)


BY_NAME, BY_DENOTATION = "add_free_dimension_override_by_name", "add_free_dimension_override_by_denotation"
FOLDER = "add_session_config_entry", "session.model_external_initializers_file_folder_path"
IN_MEMORY = "add_external_initializers_from_files_in_memory"
TENS = np.float32([10, 20, 30])

RESULTS = {
    "stray keywords": lambda p: p.open(NEG, provider="CPU", use_gpu=True, enable_fallback=0).get_providers(),
    "None for no input": lambda p: p.run(NEG, x=X, other=None),
    "None for a default": lambda p: p.run(DEFAULT, x=X, w=None),
    "None for an untaken branch": lambda p: p.run(BRANCHES, c=np.array(True), x=X, u=None),
    "None for unused inputs": lambda p: p.run(UNUSED, x=X, u=None, t=None, s=None),
    "a list": lambda p: p.run(NEG, x=[[1, 2.5, True]]),
    "a list of arrays": lambda p: p.run(NEG, x=list(X.astype(np.float64))),
    "dimension by name": lambda p: p.ports(TWICE, (BY_NAME, "N", 2)),
    "dimension of an output": lambda p: p.ports(TWICE, (BY_NAME, "A", 2), (BY_NAME, "none", 1)),
    "dimension of zero": lambda p: p.ports(NEG, (BY_NAME, "N", 0)),
    "dimension by denotation": lambda p: p.ports(denoted(TWICE), (BY_DENOTATION, "data_batch", 4)),
    "fixed dimension runs": lambda p: p.run(TWICE, (BY_NAME, "N", 2), x=X),
    "initializer": lambda p: p.run(ADD, ("add_initializer", "w", p.value(TENS)), x=X),
    "initializer that is a default": lambda p: p.run(DEFAULT, ("add_initializer", "w", p.value(TENS)), x=X),
    "fed initializer": lambda p: p.run(DEFAULT, ("add_initializer", "w", p.value(TENS)), x=X, w=-TENS),
    "initializer of another model": lambda p: p.run(ADD, ("add_initializer", "v", p.value(TENS)), x=X),
    "initializer that is a node": lambda p: p.run(
        "(float[N,3] x) => (float[N,3] y) {w = Constant<value = float[3] {1, 2, 3}>() y = Add(x, w)}",
        ("add_initializer", "w", p.value(TENS)),
        x=X,
    ),
    "external initializer": lambda p: p.run(external(), ("add_external_initializers", ["w"], [p.value(TENS)]), x=X),
    "data in memory": lambda p: p.run(external(), (IN_MEMORY, ["weights.bin"], [TENS], [12]), x=X),
    "data in a folder": lambda p: p.run(external(), (*FOLDER, "data"), x=X),
    "data in another folder": lambda p: (
        external(ADD.replace("1, 2", "7, 8"), "other")
        and external()
        and p.run("data/model.onnx", (*FOLDER, "other"), x=X)
    ),
    "outputs with no type": lambda p: p.ports(
        untyped(
            "(float[N,3] x) => (float a, float b, float c, float d, float e, float f) <int64[1] k = {1}> "
            "{a = Concat<axis=0>(x, x) b = Shape(x) c = NonZero(x) d = Transpose(x) e = SplitToSequence(x) "
            "f = ReduceSum(x, k)}"
        )
    ),
    "a slice may be cut short": lambda p: p.ports(
        untyped(
            "(float[N,M] x) => (float y) <int64[1] a = {0}, int64[1] b = {9}, int64[1] c = {1}> {y = Slice(x, a, b, c)}"
        )
    ),
    **{
        f"the first {count} of what is found": lambda p, count=count: p.ports(
            untyped(
                f"(float[9] x) => (float y) <int64[1] a = {{0}}, int64[1] b = {{{count}}}, int64[1] c = {{1}}> "
                "{found = NonZero(x) y = Slice(found, a, b, c)}"
            )
        )
        for count in (1, 100, 1000)
    },
    "a pooled image": lambda p: p.ports(
        untyped("(float[N,2,H,8] x) => (float y) {y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)}")
    ),
    **{
        f"output declared {shape}": lambda p, shape=shape: p.ports(f"(float[N,3] x) => (float{shape} y) {{y = Neg(x)}}")
        for shape in ["[A,B]", "[?,?]", "[]", "[1,3]", "[N,4]", "[6]"]
    },
    "metadata is a copy": lambda p: (
        (s := p.open(NEG)).get_modelmeta().custom_metadata_map.update(a=1),
        s.get_modelmeta().custom_metadata_map,
    ),
    "node args": node_args,
    "private names": private_names,
    "values of each type": lambda p: [
        facts(p.Value.ortvalue_from_shape_and_type([3, 1], code))
        for code in [*range(1, 8), *range(9, 14), *range(16, 23)]
    ],
    "a sequence": lambda p: facts(
        p.open(untyped("(float[N,3] x) => (float y) {y = SplitToSequence(x)}")).run_with_ort_values(
            None, {"x": p.value(X)}
        )[0]
    ),
    "a value of the session": lambda p: facts(p.open(NEG).create_ortvalue_from_shape_and_type([2], np.int8, "cpu")),
    "update with another shape": lambda p: updated(p.value(X), -X.ravel()),
    "update with strides": lambda p: updated(p.value(X), np.ascontiguousarray(-X.T).T),
    "update with a value": copied,
    "float8 as bits": lambda p: p.run(
        cast_from(TensorProto.FLOAT8E4M3FN),
        x=p.Value.ortvalue_from_numpy_with_onnx_type(np.uint8([0x38, 0xC0]), TensorProto.FLOAT8E4M3FN),
    ),
    "bfloat16 as bits": bfloat16_without_numpy,
    "packed int4": packed_int4,
    "dlpack": shared_through_dlpack,
    "dlpack of bool": lambda p: facts(p.Value.from_dlpack(np.array([True]))),
    "vectors": with_vectors,
    "inner binding": with_the_inner_binding,
    "unbound outputs": unbound_outputs,
    "devices": lambda p: [
        (each.device_type(), each.device_id(), each.device_vendor_id(), each.device_mem_type())
        for each in (p.ort.OrtDevice.make(name, 1) for name in ("cpu", "cuda", "dml", "cann", "npu"))
    ],
    "memory": memory_of_outputs,
    "provider by device": chosen_by_device,
    "assignment": assignment,
    "seed": seeded,
    "profile": profiled,
    "no profile": lambda p: (
        (s := p.open(NEG)).end_profiling(),
        s.get_profiling_start_time_ns(),
        s.get_tuning_results(),
    ),
}

# These are errors in `ferrule` itself, and pass only where it stands for onnxruntime.
LENIENT_RESULTS = {
    "fractions for integers": lambda p: p.run(cast_from(TensorProto.INT64), x=[1.5, -2.5]),
    "numbers for booleans": lambda p: p.run(cast_from(TensorProto.BOOL), x=[2, 0]),
    "objects for strings": lambda p: p.run(
        "(string[N] x) => (string[N] y) {y = Identity(x)}", x=np.array([1, None, np.nan, "a"], object)
    ),
    "provider options that are not a list": lambda p: p.open(
        NEG, providers=["CPUExecutionProvider"], provider_options={"device_id": 0}
    ).get_providers(),
    "the model's bytes": lambda p: p.open(NEG)._model_bytes,
}

MISTAKES = {
    "no file": lambda p: p.open("no/such.onnx"),
    "a folder": lambda p: p.open("."),
    "text": lambda p: p.open(written(b"hello, world")),
    "a web page": lambda p: p.open(b"<!DOCTYPE html><html></html>"),
    "an empty file": lambda p: p.open(written(b"")),
    "a short file": lambda p: p.open(written(proto(NEG).SerializeToString()[:30])),
    "a number for a model": lambda p: p.open(3),
    "no data file": lambda p: p.open(written(external())),
    "a number for options": lambda p: p.ort.InferenceSession(b"", 3),
    "unknown operator": lambda p: p.open(NEG.replace("Neg", "Nope")),
    "unknown domain": lambda p: p.open(NEG.replace("Neg", "other.Nope")),
    "unknown attribute": lambda p: p.open(NEG.replace("Neg", "Neg<a=1>")),
    "unknown value": lambda p: p.open(NEG.replace("Neg(x)", "Neg(z)")),
    "a cycle": lambda p: p.open(NEG.replace("Neg(x)", "Neg(z) z = Neg(y)")),
    "mixed types": lambda p: p.open("(float[3] x, int64[3] z) => (float[3] y) {y = Add(x, z)}"),
    "a forbidden type": lambda p: p.open(NEG.replace("float", "bool")),
    "cancelled loading": lambda p: p.open(NEG, ("set_load_cancellation_flag", True)),
    "a missing input": lambda p: p.run(NEG),
    "a missing unused input": lambda p: p.run(UNUSED, x=X),
    "an unknown input": lambda p: p.run(NEG, x=X, z=X),
    "an unknown output": lambda p: p.open(NEG).run(["z"], {"x": X}),
    "one name for outputs": lambda p: p.open(NEG).run("y", {"x": X}),
    "a list for a feed": lambda p: p.open(NEG).run(None, [X]),
    "a number for run options": lambda p: p.open(NEG).run(None, {"x": X}, 3),
    "None for a taken branch": lambda p: p.run(BRANCHES, c=np.array(False), x=X, u=None),
    "None for a condition": lambda p: p.run(BRANCHES, c=None, x=X, u=X),
    "None for an input": lambda p: p.run(NEG, x=None),
    "wrong type": lambda p: p.run(NEG, x=X.astype(np.float64)),
    "wrong rank": lambda p: p.run(NEG, x=X[0]),
    "wrong size": lambda p: p.run(NEG, x=X.T),
    "a ragged list": lambda p: p.run(NEG, x=[[1, 2, 3], [1]]),
    "a dict for a tensor": lambda p: p.run(NEG, x={}),
    "a bad index": lambda p: p.run("(float[N] x, int64[K] i) => (float[K] y) {y = Gather(x, i)}", x=X[0], i=[7]),
    "a bad shape": lambda p: p.run("(float[N] x, int64[K] i) => (float[] y) {y = Reshape(x, i)}", x=X[0], i=[7]),
    "no broadcast": lambda p: p.run("(float[N] x, float[K] z) => (float[] y) {y = Add(x, z)}", x=X[0], z=X[:, 0]),
    "terminate": terminated,
    "no session entry": lambda p: p.options().get_session_config_entry("a"),
    "no run entry": lambda p: p.ort.RunOptions().get_run_config_entry("a"),
    "no such field": lambda p: p.options(threads=1),
    "a bad severity": lambda p: p.ort.set_default_logger_severity(9),
    "against a fixed dimension": lambda p: p.run(NEG, (BY_NAME, "N", 5), x=X),
    "a denotation against a size": lambda p: p.open(denoted(NEG.replace("N,", "2,")), (BY_DENOTATION, "DATA_BATCH", 4)),
    "an initializer twice": lambda p: p.options(*[("add_initializer", "w", p.value(TENS))] * 2),
    "no such initializer": lambda p: p.open(ADD, ("add_external_initializers", ["v"], [p.value(TENS)])),
    "fewer values than names": lambda p: p.options(("add_external_initializers", ["v", "w"], [p.value(TENS)])),
    "another data file": lambda p: p.open(external(), (IN_MEMORY, ["other.bin"], [TENS], [12])),
    "binding an unknown input": lambda p: p.bound(NEG, ("bind_cpu_input", "z", X)),
    "binding no output": lambda p: p.bound(NEG, ("bind_cpu_input", "x", X)),
    "binding no input": lambda p: p.bound(NEG, ("bind_output", "y")),
    "binding an unknown output": lambda p: p.bound(NEG, ("bind_cpu_input", "x", X), ("bind_output", "z")),
    "binding too little": lambda p: p.bound(
        NEG, ("bind_cpu_input", "x", X), ("bind_ortvalue_output", "y", p.value(X[:1]))
    ),
    "binding only an address": lambda p: p.bound(NEG, ("bind_output", "y", "cpu", 0, None, None, 8)),
    "binding on no device": lambda p: p.bound(NEG, ("bind_output", "y", "abacus")),
    "update with fewer": lambda p: updated(p.value(X), X[0]),
    "update with a list": lambda p: updated(p.value(X), X.tolist()),
    "bits of another size": lambda p: p.Value.ortvalue_from_numpy_with_onnx_type(np.uint8([1]), TensorProto.BFLOAT16),
    "a value of strings": lambda p: p.Value.ortvalue_from_shape_and_type([1], TensorProto.STRING),
    "dlpack with strides": lambda p: p.Value.from_dlpack(X.T),
    "dlpack of a list": lambda p: p.Value.from_dlpack([1]),
}


@pytest.fixture(autouse=True)
def no_lasting_seed(monkeypatch):
    monkeypatch.setattr(ferrule._compat.environment.settings, "seed", None)


@pytest.mark.parametrize("name", RESULTS)
def test_the_result_is_the_same(name):
    assert plain(RESULTS[name](Program(ferrule))) == plain(RESULTS[name](Program(onnxruntime)))


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
@pytest.mark.parametrize("name", LENIENT_RESULTS)
def test_the_result_is_the_same_in_its_place(name, monkeypatch):
    expected = plain(LENIENT_RESULTS[name](Program(onnxruntime)))
    monkeypatch.setitem(sys.modules, "onnxruntime", ferrule)
    assert plain(LENIENT_RESULTS[name](Program(ferrule))) == expected


@pytest.mark.parametrize("name", MISTAKES)
def test_the_same_class_catches_a_mistake(name, monkeypatch):
    with pytest.raises(Exception) as theirs:
        MISTAKES[name](Program(onnxruntime))
    is_its_own = theirs.type.__module__.startswith("onnxruntime")
    expected = getattr(ferrule.capi.onnxruntime_pybind11_state, theirs.typename) if is_its_own else theirs.type
    monkeypatch.setitem(sys.modules, "onnxruntime", ferrule)
    with pytest.raises(expected) as ours:
        MISTAKES[name](Program(ferrule))
    assert isinstance(ours.value, ferrule.Error) or name == "no such field"
    twin = pickle.loads(pickle.dumps(ours.value))
    assert (type(twin), twin.args) == (ours.type, ours.value.args)


def test_a_handler_for_one_mistake_does_not_catch_the_others():
    status = ferrule.capi.onnxruntime_pybind11_state
    classes = [status.NoSuchFile, status.InvalidProtobuf, status.InvalidArgument, status.Fail, status.EPFail]
    for name, expected in zip(["no file", "text", "wrong type", "terminate"], classes, strict=False):
        with pytest.raises(ferrule.Error) as caught:
            MISTAKES[name](Program(ferrule))
        assert [each for each in classes if isinstance(caught.value, each)] == [expected]


def test_an_unknown_keyword_is_an_error_if_it_may_be_meant_for_ferrule():
    model = proto(NEG)
    for keywords in {"use_gpu": True}, {"thread": 2, "providers": ["CPUExecutionProvider"]}:
        with pytest.raises(ferrule.InvalidArgumentError, match="unknown option"):
            ferrule.InferenceSession(model, **keywords)
    assert ferrule.InferenceSession(model, provider=["CPUExecutionProvider"], use_gpu=True).get_inputs()


def test_onnxruntimes_tool_reads_a_profile():
    from onnxruntime.transformers import profile_result_processor as tool

    session = ferrule.InferenceSession(proto(ADD), ferrule.SessionOptions(enable_profiling=True))
    session.submit(None, {"x": X}).result()
    session.run(None, {"x": X})
    del session  # which writes the file
    (path,) = Path().glob("onnxruntime_profile_*.json")
    events = tool.load_profile_json(path)
    assert any("Add" in line and "CPU" in line for line in tool.parse_node_results(events))
    assert any("CPU" in line for line in tool.group_node_results(events))


def test_types_that_numpy_lacks_are_those_of_ml_dtypes():
    for dtype, code in (ml_dtypes.bfloat16, TensorProto.BFLOAT16), (ml_dtypes.int4, TensorProto.INT4):
        numbers, value = np.array([1, -2, 3], dtype), ferrule.OrtValue.ortvalue_from_shape_and_type([3], code)
        kind = TensorProto.DataType.Name(code).lower()
        session = ferrule.InferenceSession(proto(f"({kind}[3] x) => ({kind}[3] y) {{y = Identity(x)}}"))
        binding = session.io_binding()
        binding.bind_cpu_input("x", numbers)
        binding.bind_ortvalue_output("y", value)
        session.run_with_iobinding(binding)
        assert plain(value.numpy()) == plain(numbers)
        assert plain(updated(value, numbers[::-1])) == plain(numbers[::-1])
