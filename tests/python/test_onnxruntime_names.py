"""Holds our names and signatures against those of the installed ONNX Runtime. What is absent is listed, with why."""

import inspect
import subprocess
import sys

import onnxruntime
import onnxruntime.backend
import pytest
from onnxruntime.capi import onnxruntime_inference_collection as their_collection
from onnxruntime.capi import onnxruntime_pybind11_state as their_extension
from support import make_model, node, random

import ferrule
from ferrule import _compat
from ferrule.capi import onnxruntime_inference_collection as our_collection
from ferrule.capi import onnxruntime_pybind11_state as our_extension


def listed(**by_reason):
    return {name for names in by_reason.values() for name in names.split()}


ABSENT_FROM_PACKAGE = _compat.ABSENT.keys() | listed(
    leftovers_of_its_import="contextlib import_capi_exception onnxruntime_validation",
    facts_of_its_wheel="cuda_version package_name version",
    tools_that_stay_its_own="datasets quantization tools transformers",
)
ABSENT_FROM_EXTENSION = _compat.ABSENT.keys() | listed(
    its_own_kernels_and_schemas="get_all_operator_schema get_all_opkernel_def get_registered_ep_kernel_defs opkernel "
    "schemadef",
    its_quantisation_tools="pack_fp4_weights_for_cuda_moe_gemm quantize_matmul_2bits quantize_matmul_4bits "
    "quantize_matmul_8bits quantize_matmul_bnb4 quantize_qdq_matmul_2bits quantize_qdq_matmul_4bits",
    compiled_models="OrtCompiledModelCompatibility OrtDeviceEpIncompatibilityReason get_compatibility_info_from_model "
    "get_compatibility_info_from_model_bytes get_hardware_device_ep_incompatibility_details get_hardware_devices "
    "get_model_compatibility_for_ep_devices",
    sparse_tensors="SparseBlockSparseView SparseCooView SparseCsrView",
    plumbing_of_its_sessions="SessionObjectInitializer get_session_initializer",
)
ABSENT_MEMBERS = listed(
    sparse_tensors="OrtValue.as_sparse_tensor OrtValue.ort_value_from_sparse_tensor",
    compiled_models="SessionOptions.set_ep_context_data_read_func SessionOptions.clear_ep_context_data_read_func",
    streams="OrtEpDevice.create_sync_stream",
)
# Of a session. Each is bookkeeping for WebGPU, for model packages, or for opening the model again.
ABSENT_PRIVATE_NAMES = {"_captured_graph_bindings", "_from_model_package", "_read_config_from_model"}

MODEL = make_model([node("Neg", "x", "y")], {"x": random(2)}, {"y": random(2)}).SerializeToString()
CLASSES = [name for name in [*_compat.__all__, "InferenceSession"] if inspect.isclass(getattr(ferrule, name))]


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_") or name in ("__dlpack__", "__dlpack_device__")}


def test_the_version_is_the_one_that_is_followed():
    assert ferrule.get_version_string() == onnxruntime.get_version_string()


@pytest.mark.parametrize(
    ("ours", "theirs", "absent"),
    [(ferrule, onnxruntime, ABSENT_FROM_PACKAGE), (our_extension, their_extension, ABSENT_FROM_EXTENSION)],
    ids=["package", "extension"],
)
def test_a_module_has_every_name_that_is_not_listed(ours, theirs, absent):
    assert {name for name in public(theirs) if not hasattr(ours, name)} - absent == set()
    assert {name for name in absent if hasattr(ours, name)} == set()


def test_an_absent_name_says_why():
    assert _compat.ABSENT.keys() <= public(onnxruntime)
    with pytest.raises(AttributeError, match=r"SparseTensor.*only dense inputs"):
        ferrule.SparseTensor  # noqa: B018


def test_the_classes_of_the_collection_are_there():
    classes = {name for name, each in vars(their_collection).items() if inspect.isclass(each)}
    own = {name for name in classes if getattr(their_collection, name).__module__ == their_collection.__name__}
    assert own - set(dir(our_collection)) - _compat.ABSENT.keys() == set()


def test_each_class_has_every_member_that_is_not_listed():
    binding = ferrule.InferenceSession(MODEL).io_binding()._iobinding  # which passes most calls on
    pairs = [(name, getattr(ferrule, name), getattr(onnxruntime, name)) for name in CLASSES]
    pairs += [
        (name, getattr(our_extension, name), getattr(their_extension, name)) for name in ("OrtValueVector", "OrtDevice")
    ]
    absent = set()
    for name, ours, theirs in pairs:
        fields = getattr(ours, "__dataclass_fields__", {}).keys() | (
            {"name", "value"} if hasattr(ours, "__members__") else set()
        )
        ours = binding if name == "SessionIOBinding" else ours
        absent |= {f"{name}.{member}" for member in public(theirs) - fields if not hasattr(ours, member)}
    assert absent == ABSENT_MEMBERS


def test_enumerations_have_their_numbers():
    for name in CLASSES:
        for member, theirs in getattr(getattr(onnxruntime, name), "__members__", {}).items():
            ours = getattr(ferrule, name)[member]
            assert (int(ours), ours.name, str(ours)) == (int(theirs), theirs.name, str(theirs))


def test_a_call_that_suits_their_signature_suits_ours():
    functions = [(name, ferrule, onnxruntime) for name in _compat.__all__]
    for owner in CLASSES:
        ours, theirs = getattr(ferrule, owner), getattr(onnxruntime, owner)
        members = public(theirs) | ({"__init__"} if owner in ("InferenceSession", "IOBinding") else set())
        functions += [(name, ours, theirs) for name in members if hasattr(ours, name)]
    compared = 0
    for name, ours, theirs in functions:
        if not (inspect.isfunction(getattr(theirs, name)) or inspect.ismethod(getattr(theirs, name))):
            continue  # its extension's functions have no signature
        signature = inspect.signature(getattr(ours, name))
        given = [p for p in inspect.signature(getattr(theirs, name)).parameters.values() if p.kind != p.VAR_KEYWORD]
        fixed = [p for p in given if p.kind == p.POSITIONAL_ONLY or p.name == "self"]
        signature.bind(*fixed, **{p.name: p for p in given if p not in fixed})
        signature.bind(*(p for p in given if p.default is p.empty))
        in_order = signature.bind(*(p for p in given if p.kind != p.KEYWORD_ONLY)).arguments
        for key, parameter in in_order.items():
            if isinstance(parameter, inspect.Parameter) and parameter not in fixed:
                assert (key, signature.parameters[key].default) == (parameter.name, parameter.default), name
        compared += 1
    assert compared > 60


def test_a_session_has_the_private_names_that_packages_read():
    ours, theirs = ferrule.InferenceSession(MODEL), onnxruntime.InferenceSession(MODEL)
    assert {name for name in vars(theirs) if not hasattr(ours, name)} == ABSENT_PRIVATE_NAMES


def test_the_backend_has_its_functions():
    assert {name for name in public(onnxruntime.backend) if callable(getattr(onnxruntime.backend, name))} <= set(
        ferrule.backend.__all__
    )


def test_submodules_are_the_same_when_ferrule_is_put_in_its_place():
    script = f"""
import sys, ferrule
sys.modules["onnxruntime"] = ferrule
import onnxruntime.backend
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
assert InferenceSession is ferrule.InferenceSession and _pybind_state.get_device() == ferrule.get_device()
try:
    InferenceSession("no/such.onnx", stray=1)
except NoSuchFile:
    print(onnxruntime.backend.run({MODEL!r}, [[1, 2]])[0])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "[-1. -2.]\n"
