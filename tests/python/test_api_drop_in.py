"""Code written for onnxruntime gets the same from ferrule."""

import queue

import numpy as np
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
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    session = ort.InferenceSession(model(), sess_options=options, providers=providers)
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
        "device": ort.get_device(),
        "callback": (user_data, error),
    }
    overridden = session.run(None, FEED | {"bias": np.float32([1, 2, 3, 4])}, ort.RunOptions())
    return facts, session.run(None, FEED) + overridden + later


def test_an_application_sees_no_difference():
    (facts, outputs), (expected_facts, expected_outputs) = application(ferrule), application(onnxruntime)
    assert facts == expected_facts
    assert_close(outputs, expected_outputs)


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
    with pytest.warns(UserWarning, match="CUDAExecutionProvider") as caught:
        session = ferrule.InferenceSession(model(), None, ["CUDAExecutionProvider", "CPUExecutionProvider"], [{}, {}])
    assert caught[0].filename == __file__
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="enable_profiling"):
        ferrule.InferenceSession(model(), ferrule.SessionOptions(enable_profiling=True))
    with pytest.raises(AttributeError):
        ferrule.SessionOptions().intra_op_threads = 1


def test_the_openvino_provider_is_the_openvino_backend():
    require_backend("openvino")
    assert ferrule.get_available_providers() == ["CPUExecutionProvider", "OpenVINOExecutionProvider"]
    session = ferrule.InferenceSession(model(), providers=["OpenVINOExecutionProvider"])
    assert session.get_providers() == ["OpenVINOExecutionProvider", "CPUExecutionProvider"]
