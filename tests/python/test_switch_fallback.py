"""Under `ferrule.install()`, what needs the installed ONNX Runtime gets it.

The switch changes a whole process, so this file runs itself, in one process under `ferrule exec`.
"""

import gc
import os
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper
from support import make_graph, make_model, node
from switch_support import logged_sessions

import ferrule

X = np.float32([[1, 2, 3, 4]])
W = np.arange(16, dtype=np.float32).reshape(4, 4) / 8
PRODUCT = make_model([node("MatMul", "x w", "y")], {"x": X}, {"y": X}, {"w": W}).SerializeToString()


def test_under_the_switch(tmp_path):
    path = os.pathsep.join(str(each) for each in (Path(ferrule.__file__).parents[1], Path(__file__).parent))
    command = [sys.executable, "-m", "ferrule", "exec", "--", sys.executable, "-m", "pytest", __file__, "-q"]
    command += ["-o", "python_functions=switched_*", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def fall_back(reason, *arguments, kind=None, **keywords):
    with pytest.warns(RuntimeWarning, match=f"runs on ONNX Runtime, not on Ferrule: .*{reason}") as caught:
        session = (kind or ort.InferenceSession)(*arguments, **keywords)
    assert [each.filename for each in caught] == [__file__]
    assert session.runtime == "onnxruntime" and isinstance(session, ort.InferenceSession)
    return session


def writing(path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return options


@pytest.fixture
def ort_file(tmp_path):
    fall_back("optimized_model_filepath", PRODUCT, writing(tmp_path / "model.ort"))
    return tmp_path / "model.ort"


def switched_session_is_described_and_logged(ort_file, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_SWITCH_LOG", str(tmp_path / "log"))
    session, ours = fall_back("", ort_file), ort.InferenceSession(PRODUCT)
    logged = [each[1:] for each in logged_sessions((tmp_path / "log").read_text())]
    assert logged == [(str(ort_file), "ONNX Runtime"), (f"a model of {len(PRODUCT)} bytes", "Ferrule")]
    assert (session.get_inputs(), session.get_outputs()) == (ours.get_inputs(), ours.get_outputs())
    assert isinstance(session.get_modelmeta(), ort.ModelMetadata)
    assert isinstance(session.get_session_options(), ort.SessionOptions)
    assert session._model_path == str(ort_file) and session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(AttributeError, match="runs on ONNX Runtime"):
        session.stats()


def switched_values_and_bindings_are_translated(ort_file):
    session, value = fall_back("", ort_file), ort.OrtValue.ortvalue_from_numpy(X)
    np.testing.assert_allclose(session.run(None, {"x": value}, run_options=ort.RunOptions())[0], X @ W)
    (result,) = session.run_with_ort_values(["y"], {"x": value})
    assert isinstance(result, ort.OrtValue)
    np.testing.assert_allclose(result.numpy(), X @ W)
    for binding in session.io_binding(), ort.IOBinding(session):
        place = np.zeros_like(X)
        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(2 * X))
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(place))
        gc.collect()
        session.run_with_iobinding(binding)
        assert isinstance(binding, ort.IOBinding) and isinstance(binding.get_outputs()[0], ort.OrtValue)
        np.testing.assert_allclose([place, binding.copy_outputs_to_cpu()[0]], [2 * X @ W] * 2)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": X.T})


def switched_options_are_translated(tmp_path):
    options, done, results = writing(tmp_path / "out.onnx"), threading.Event(), []
    options.intra_op_num_threads = 2
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(-W))
    session = fall_back("", PRODUCT, options)
    gc.collect()
    session.run_async(None, {"x": X}, lambda outputs, *_: (results.extend(outputs), done.set()), None, ort.RunOptions())
    assert done.wait(60)
    np.testing.assert_allclose(results[0], -X @ W)


def switched_terminate_stops_a_run(tmp_path):
    flag, count = (np.bool_, []), (np.int64, [])
    body = make_graph([node("Identity", "go", "on")], {"i": count, "go": flag, "v": X}, {"on": flag, "v": X})
    loop = make_model([node("Loop", ["", "go", "x"], "y", body=body)], {"go": flag, "x": X}, {"y": X})
    session, options = fall_back("", loop.SerializeToString(), writing(tmp_path / "out.onnx")), ort.RunOptions()
    threading.Thread(target=lambda: (time.sleep(0.05), setattr(options, "terminate", True))).start()
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
        session.run(None, {"go": np.array(True), "x": X}, options)


def switched_subclass_keeps_its_methods(ort_file):
    class Negated(ort.InferenceSession):
        def __init__(self, model):
            self.sign = -1
            super().__init__(model, providers=["CPUExecutionProvider"])
            self.name = self.get_inputs()[0].name

        def run(self, x):
            return self.sign * super().run(None, {self.name: x})[0]

    for session in Negated(PRODUCT), fall_back("", ort_file, kind=Negated):
        assert isinstance(session, Negated)
        np.testing.assert_allclose(session.run(X), -X @ W)


def switched_sparse_input():
    graph = helper.make_graph(
        [node("SparseToDenseMatMul", "a b", "y", domain="com.microsoft")],
        "sparse",
        [helper.make_sparse_tensor_value_info("a", TensorProto.FLOAT, [1, 4])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 4])],
        [onnx.numpy_helper.from_array(W, "b")],
    )
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    session = fall_back("", helper.make_model(graph, opset_imports=imports, ir_version=8).SerializeToString())
    values, indices = np.float32([2]), np.array([[0, 3]])
    sparse = ort.SparseTensor.sparse_coo_from_numpy(np.array([1, 4]), values, indices, ort.OrtDevice.make("cpu", 0))
    value = ort.OrtValue.ort_value_from_sparse_tensor(sparse)
    np.testing.assert_allclose(session.run_with_ort_values(["y"], {"a": value})[0].numpy(), 2 * W[3:])


def switched_adapter_moves_the_session(tmp_path):
    model = make_model([node("MatMul", "x w", "y")], {"x": X, "w": W}, {"y": X}, {"w": W})
    file, adapter, options = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    file.set_parameters({"w": ort.OrtValue.ortvalue_from_numpy(-W)})
    file.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    options.add_active_adapter(adapter)
    session = ort.InferenceSession(model.SerializeToString())
    assert session.runtime == "ferrule"
    with pytest.warns(RuntimeWarning, match="LoRA") as caught:
        results = [session.run(None, {"x": X}, each)[0] for each in (options, options, None)]
    assert len(caught) == 1
    np.testing.assert_allclose(results, [-X @ W, -X @ W, X @ W])


def switched_session_does_not_move_to_another_file(tmp_path):
    from ferrule._switch import real

    (path := tmp_path / "model.onnx").write_bytes(PRODUCT)
    first, second = ort.InferenceSession(path), ort.InferenceSession(path)
    binding = first.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    with pytest.warns(RuntimeWarning, match="RunOptions are of ONNX Runtime's own class"):
        first.run_with_iobinding(binding, real.package.RunOptions())
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], X @ W)
    path.write_bytes(make_model([node("Neg", "x", "y")], {"x": X}, {"y": X}).SerializeToString())
    with pytest.raises(ferrule.UnsupportedError):
        second.run(None, {"x": X}, real.package.RunOptions())
    np.testing.assert_allclose(second.run(None, {"x": X})[0], X @ W)


def switched_binding_that_ferrule_refuses_moves_the_session():
    """An address of packed integers stands for one on a GPU, which Ferrule does not bind either."""
    from ferrule._switch import real

    nodes = [node("DequantizeLinear", "q scale", "y")]
    model = make_model(nodes, {"q": helper.make_tensor_type_proto(TensorProto.UINT4, [2]), "scale": (X.dtype, [])}, "y")
    session, packed, place = ort.InferenceSession(model.SerializeToString()), np.uint8([0x53]), np.float32([0, 0])
    binding, scale = session.io_binding(), real.package.OrtValue.ortvalue_from_numpy(np.array(2, np.float32))
    assert isinstance(scale, ort.OrtValue)
    binding.bind_ortvalue_input("scale", scale)
    binding.bind_output("y", "cpu", 0, np.float32, [2], place.ctypes.data)
    assert session.runtime == "ferrule"
    with pytest.warns(RuntimeWarning, match="cannot be bound"):
        binding.bind_input("q", "cpu", 0, TensorProto.UINT4, [2], packed.ctypes.data)
    session.run_with_iobinding(binding)
    assert place.tolist() == [6, 10]


def switched_provider_that_only_onnxruntime_has(monkeypatch):
    from ferrule._switch import real

    with warnings.catch_warnings(action="error"):
        assert ort.InferenceSession(PRODUCT, providers=real.package.get_available_providers()).runtime == "ferrule"
    with pytest.warns(UserWarning, match="is skipped"):
        assert ort.InferenceSession(PRODUCT, providers=["TensorrtExecutionProvider"]).runtime == "ferrule"
    # This build has no other provider that could stand for a GPU's.
    monkeypatch.setattr(real, "available_providers", real.package.get_available_providers)
    providers = ["AzureExecutionProvider", "CPUExecutionProvider"]
    assert fall_back("no backend for Azure", PRODUCT, providers=providers).get_providers() == providers
    session = ort.InferenceSession(PRODUCT)
    with pytest.warns(RuntimeWarning, match="no backend for Azure"):
        session.set_providers(providers)
    assert session.get_providers() == providers


def switched_errors_do_not_fall_back(ort_file, monkeypatch):
    state, options = ort.capi.onnxruntime_pybind11_state, ort.SessionOptions()
    options.register_custom_ops_library("no-such-library.so")
    with warnings.catch_warnings(action="error"):
        with pytest.raises(state.InvalidProtobuf):
            ort.InferenceSession(b"<html></html>")
        with pytest.raises(state.Fail, match="no-such-library"):
            ort.InferenceSession(PRODUCT, options)
        monkeypatch.setenv("FERRULE_SWITCH_FALLBACK", "0")
        with pytest.raises(ferrule.Error):
            ort.InferenceSession(ort_file)
        monkeypatch.setenv("FERRULE_SWITCH_FALLBACK", "1")
        monkeypatch.setenv("FERRULE_THREADS", "many")
        with pytest.raises(ferrule.InvalidArgumentError, match="FERRULE_THREADS"):
            ort.InferenceSession(PRODUCT)


def switched_tools_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)  # the tools import it if they find it, which takes seconds
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.tools.convert_onnx_models_to_ort import convert_onnx_models_to_ort

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": X}, {"x": -X}])

        def get_next(self):
            return next(self.feeds, None)

    (source := tmp_path / "model.onnx").write_bytes(PRODUCT)
    quantization.quantize_dynamic(source, tmp_path / "dynamic.onnx")
    quantization.quantize_static(source, tmp_path / "static.onnx", Samples())
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16)
    quantiser.process()
    quantiser.model.save_model_to_file(tmp_path / "int4.onnx")
    for name in "dynamic", "static", "int4":
        session = ort.InferenceSession(tmp_path / f"{name}.onnx")
        assert session.runtime == "ferrule"
        np.testing.assert_allclose(session.run(None, {"x": X})[0], X @ W, rtol=0.05)
    with pytest.warns(RuntimeWarning, match="optimized_model_filepath"):
        convert_onnx_models_to_ort(
            source, optimization_styles=[ort.tools.convert_onnx_models_to_ort.OptimizationStyle.Fixed]
        )
    assert (tmp_path / "model.ort").exists()


def switched_backend_and_plugin_find_the_real_library(tmp_path):
    session = ferrule.InferenceSession(PRODUCT, backends=["onnxruntime"], require_full=True)
    np.testing.assert_allclose(session.run(None, {"x": X})[0], X @ W)
    ort.register_execution_provider_library("ferrule", ferrule.ort.get_library_path())
    options = ort.SessionOptions()
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == ferrule.ort.get_ep_name()], {})
    session = ort.InferenceSession(PRODUCT, options)
    assert session.runtime == "ferrule"
    np.testing.assert_allclose(session.run(None, {"x": X})[0], X @ W)
