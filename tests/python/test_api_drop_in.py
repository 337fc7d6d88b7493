"""Code written for onnxruntime gets the same from ferrule."""

import logging
import queue
import subprocess
import sys
import threading

import cuda_double
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from support import assert_close, make_model, node, random, require_backend, value_info

import ferrule

FEED = {"x": random(2, 3, 4)}


def model():
    result = make_model(
        [node("Add", "x bias", "y"), node("ArgMax", "y", "best", axis=2)],
        {"x": (np.float32, ["batch", None, 4])},
        {"y": (np.float32, ["batch", None, 4]), "best": (np.int64, ["batch", None, 1])},
        {"bias": random(4)},
    )
    result.graph.input.append(value_info("bias", random(4)))
    result.producer_name, result.doc_string, result.domain, result.model_version = "test", "A model", "org.example", 7
    result.graph.doc_string = "A graph"
    helper.set_model_props(result, {"character": "a\né\n字"})
    return result.SerializeToString()


def application(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = 2, 1, 4
    options.enable_cpu_mem_arena = False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    ort.set_default_logger_verbosity(0)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    session = ort.InferenceSession(model(), sess_options=options, providers=providers, disabled_optimizers=[])
    session.set_providers(["CPUExecutionProvider"])
    session.disable_fallback()
    ports = [session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()]
    names = "producer_name graph_name graph_description domain description version custom_metadata_map"
    done = queue.Queue()
    session.run_async(["y"], FEED, lambda *arguments: done.put(arguments), "mine")
    later, user_data, error = done.get(timeout=60)
    facts = {
        "ports": [[(port.name, port.type, port.shape) for port in each] for each in ports],
        "metadata": [getattr(session.get_modelmeta(), name) for name in names.split()],
        "providers": session.get_providers(),
        "threads": session.get_session_options().intra_op_num_threads,
        "callback": (user_data, error),
    }
    overridden = session.run(None, FEED | {"bias": np.float32([1, 2, 3, 4])}, ort.RunOptions())
    return facts, session.run(None, FEED) + overridden + later


def binding_application(ort):
    session, x = ort.InferenceSession(model()), FEED["x"].copy()
    value, y = ort.OrtValue.ortvalue_from_numpy(x), np.zeros_like(x)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("best")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    outputs = [*binding.copy_outputs_to_cpu(), y.copy()]
    value.update_inplace(-x)
    session.run_with_iobinding(binding)
    outputs += [each.numpy().copy() for each in binding.get_outputs()]

    place = ort.OrtValue.ortvalue_from_shape_and_type([1, 3, 4], np.float32)
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.FLOAT, [1, 3, 4], value.data_ptr())
    binding.bind_ortvalue_output("y", place)
    session.run_with_iobinding(binding, ort.RunOptions())
    values = [place, *session.run_with_ort_values(None, {"x": value})]
    facts = [(v.shape(), v.data_type(), v.device_name(), v.is_tensor(), v.tensor_size_in_bytes()) for v in values]
    return facts, outputs + [each.numpy().copy() for each in values] + session.run(None, {"x": value})


@pytest.mark.parametrize("application", [application, binding_application])
def test_an_application_sees_no_difference(application):
    (facts, outputs), (expected_facts, expected_outputs) = application(ferrule), application(onnxruntime)
    assert facts == expected_facts
    assert_close(outputs, expected_outputs)


def test_a_wrong_binding_is_an_error():
    session = ferrule.InferenceSession(model())
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEED["x"])
    with pytest.raises(ferrule.InvalidArgumentError, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", ferrule.OrtValue.ortvalue_from_shape_and_type([5, 2, 3, 4], np.float32))
    with pytest.raises(ferrule.InvalidArgumentError, match=r"output 'y' is float32 \[2, 3, 4\], but the tensor"):
        session.run_with_iobinding(binding)
    with pytest.raises(ferrule.InvalidArgumentError, match="null"):
        binding.bind_input("x", "cpu", 0, np.float32, [1, 3, 4], 0)
    with pytest.raises(ferrule.UnsupportedError, match="output_device"):
        binding.bind_input("x", "cuda", 0, np.float32, [1, 3, 4], 4096)


def test_run_async_reports_an_error_as_text():
    session = ferrule.InferenceSession(
        make_model([node("Gather", "w i", "y")], {"i": (np.int64, [])}, "y", {"w": random(3)})
    )
    done = queue.Queue()
    session.run_async(None, {"i": 5}, lambda *arguments: done.put(arguments), None)
    outputs, _, error = done.get(timeout=60)
    assert outputs == [] and "5" in error


def test_the_thread_count_is_passed_on_and_a_keyword_beats_it():
    options = ferrule.SessionOptions(intra_op_num_threads=10**6)
    with pytest.raises(ferrule.InvalidArgumentError, match="threads"):
        ferrule.InferenceSession(model(), options)
    assert ferrule.InferenceSession(model(), options, threads=1).get_session_options() is options


def test_what_cannot_be_honoured_gets_a_warning():
    with pytest.warns(UserWarning, match="DmlExecutionProvider") as caught:
        session = ferrule.InferenceSession(model(), None, ["DmlExecutionProvider", "CPUExecutionProvider"], [{}, {}])
    assert caught[0].filename == __file__
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="optimized_model_filepath"):
        ferrule.InferenceSession(model(), ferrule.SessionOptions(optimized_model_filepath="optimized.onnx"))
    with pytest.raises(AttributeError):
        ferrule.SessionOptions().intra_op_threads = 1


def test_what_would_change_an_answer_is_refused():
    bias = np.float32([1, 2, 3, 4])
    options, run_options = ferrule.SessionOptions(), ferrule.RunOptions()
    options.register_custom_ops_library("libcustom.so")
    with pytest.raises(ferrule.UnsupportedError, match="plug-in"):
        ferrule.InferenceSession(model(), options)
    with pytest.raises(ferrule.UnsupportedError, match="libother"):
        ferrule.register_execution_provider_library("other", "libother.so")
    session = ferrule.InferenceSession(model())
    session.run(None, FEED, run_options)
    run_options.add_active_adapter(None)
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_output("y")
    for run in session.run, session.submit, lambda *_: session.run_with_iobinding(binding, run_options):
        with pytest.raises(ferrule.UnsupportedError, match="LoRA"):
            run(None, FEED, run_options)
    theirs, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(bias)
    theirs.add_initializer("bias", value)
    with pytest.raises(ferrule.InvalidArgumentError, match=r"takes ferrule\.SessionOptions"):
        ferrule.InferenceSession(model(), theirs)


def test_deterministic_compute_gives_the_same_bits_from_the_first_run():
    feed = {"x": random(1, 32, 32, 32)}
    conv = make_model([node("Conv", "x w", "y", pads=[1] * 4)], feed, "y", {"w": random(32, 32, 3, 3)})
    session = ferrule.InferenceSession(conv, ferrule.SessionOptions(use_deterministic_compute=True))
    first = session.run(None, feed)[0]
    session.wait()
    assert np.array_equal(first, session.run(None, feed)[0]) and session.stats()["stand_in_runs"] == 0


def test_denormals_can_be_asked_to_be_zero():
    feed, options = {"x": np.full((8, 8), 1e-40, np.float32)}, ferrule.SessionOptions()
    product = make_model([node("MatMul", "x w", "y")], feed, "y", {"w": np.eye(8, dtype=np.float32)})
    assert ferrule.InferenceSession(product, options).run(None, feed)[0].all()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    assert not ferrule.InferenceSession(product, options).run(None, feed)[0].any()


def test_a_value_for_a_gpu_is_a_copy():
    x = np.float32([1, 2])
    shared, copied = (ferrule.OrtValue.ortvalue_from_numpy(x, device, 0) for device in ("cpu", "cuda"))
    x[0] = 3
    assert (shared.numpy()[0], copied.numpy()[0]) == (3, 1)


def test_listing_providers_does_not_start_the_cuda_driver(monkeypatch):
    with cuda_double.standing_in(monkeypatch) as double:
        before = double.calls("cuInit")
        assert "CUDAExecutionProvider" in ferrule.get_available_providers() and ferrule.get_device() == "GPU"
        assert double.calls("cuInit") == before


def test_listing_providers_does_not_load_openvino():
    require_backend("openvino")
    code = "import ferrule; print(ferrule.get_available_providers(), 'libopenvino' in open('/proc/self/maps').read())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("VINOExecutionProvider'] False\n")


def test_the_openvino_provider_is_the_openvino_backend():
    require_backend("openvino")
    assert ferrule.get_available_providers()[-2:] == ["CPUExecutionProvider", "OpenVINOExecutionProvider"]
    session = ferrule.InferenceSession(model(), providers=["OpenVINOExecutionProvider"])
    assert session.get_providers() == ["OpenVINOExecutionProvider", "CPUExecutionProvider"]
    session.set_providers(["OpenVINOExecutionProvider"])
    for providers in ["CPUExecutionProvider"], ["OpenVINOExecutionProvider", "CPUExecutionProvider"]:
        session.set_providers(providers)
        assert session.get_providers() == providers
        assert_close(session.run(None, FEED), onnxruntime.InferenceSession(model()).run(None, FEED))
        assert ("openvino" in session.stats()["backends"][0]) == (len(providers) == 2)


def test_the_cuda_provider_is_the_cuda_backend_if_there_is_a_gpu():
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    if any(each["backend"] == "cuda" and each["available"] for each in ferrule.devices()):
        session = ferrule.InferenceSession(model(), providers=providers)
        assert (session.report()["backends"][0], ferrule.get_device()) == ("cuda:0", "GPU")
        assert session.get_providers() == ferrule.get_available_providers()[:2]
    else:
        with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
            session = ferrule.InferenceSession(model(), providers=providers)
        assert (session.get_providers(), ferrule.get_device()) == (["CPUExecutionProvider"], "CPU")
    assert_close(session.run(None, FEED), onnxruntime.InferenceSession(model()).run(None, FEED))


def test_terminate_stops_a_long_run_whose_inputs_are_as_small_as_a_quick_ones():
    steps = [node("ConstantOfShape", "size", "p0")]
    steps += [node("MatMul", f"p{i} p0", f"p{i + 1}") for i in range(2000)]
    chain = make_model(steps, {"size": (np.int64, [2])}, "p2000")
    session, options = ferrule.InferenceSession(chain, threads=1), ferrule.RunOptions()
    for _ in range(3):
        session.run(None, {"size": [1, 1]}, options)
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ferrule.CancelledError):
        session.run(None, {"size": [600, 600]}, options)


def test_a_log_callback_gets_the_lines_until_it_is_taken_back():
    lines, newer = [], onnx.load_from_string(model())
    newer.ir_version = 99
    for callback in lambda *line: lines.append(line), None:
        ferrule.set_default_logger_callback(callback)
        ferrule.InferenceSession(newer)
    logging.getLogger("ferrule").setLevel(logging.NOTSET)
    ((severity, _, _, _, message),) = lines
    assert severity == 2 and "IR version 99" in message


def test_the_global_thread_count_is_for_sessions_without_their_own(monkeypatch):
    monkeypatch.setattr(ferrule._compat.environment.settings, "threads", 0)
    ferrule.set_global_thread_pool_sizes(10**6, 1)
    ferrule.InferenceSession(model(), ferrule.SessionOptions())
    with pytest.raises(ferrule.InvalidArgumentError, match="threads"):
        ferrule.InferenceSession(model(), ferrule.SessionOptions(use_per_session_threads=False))


def test_a_program_that_registers_the_plug_in_gets_its_options():
    def devices():
        return [each for each in ferrule.get_ep_devices() if each.ep_name == ferrule.ort.get_ep_name()]

    ferrule.register_execution_provider_library("ferrule", ferrule.ort.get_library_path())
    options = ferrule.SessionOptions()
    options.add_provider_for_devices(devices(), {"backends": "reference"})
    ferrule.unregister_execution_provider_library("ferrule")
    assert ferrule.InferenceSession(model(), options).stats()["backends"] == ["reference"] and not devices()


def test_a_delegate_chooses_among_the_devices():
    options, offered = ferrule.SessionOptions(), []
    options.set_provider_selection_policy_delegate(lambda devices, *_: offered.extend(devices) or devices[:1])
    assert ferrule.InferenceSession(model(), options).get_providers() == [offered[0].ep_name]


def test_tensors_are_copied_in_pairs():
    sources = [ferrule.OrtValue.ortvalue_from_numpy(random(2, seed=seed)) for seed in range(2)]
    targets = [ferrule.OrtValue.ortvalue_from_shape_and_type([2], np.float32) for _ in sources]
    ferrule.copy_tensors(sources, targets)
    assert_close([each.numpy() for each in targets], [random(2, seed=seed) for seed in range(2)], 0)


@pytest.mark.parametrize(
    ("selection", "dtype", "shapes"),
    [
        (node("Unique", "x", "y z"), np.float32, [[None], [None]]),
        (node("Unique", "x", "y z", axis=-1), np.float32, [[4, None], [None]]),
        (node("Compress", "x keep", "y"), np.float32, [[None]]),
        (node("Compress", "x keep", "y", axis=0), np.float32, [[None, 3]]),
        (node("StringSplit", "x", "y z"), object, [[4, 3, None], [4, 3]]),
    ],
)
def test_outputs_whose_sizes_depend_on_data_have_a_rank(selection, dtype, shapes):
    inputs = {"x": (dtype, [4, 3]), "keep": (np.bool_, [None])}
    session = ferrule.InferenceSession(make_model([selection], inputs, " ".join(selection.output)))
    assert [port.shape for port in session.get_outputs()] == shapes
