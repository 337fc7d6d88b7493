"""The `opencl` backend's devices and settings. conftest.py has PoCL offer two devices."""

import ctypes
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from cache_models import Dense
from support import BUILD, assert_close, make_model, missing, node, open_session, random, require_backend

import ferrule

DENSE = Dense(48)
W = random(48, 48) / 7


@pytest.fixture
def two_devices():
    require_backend("opencl")
    if "opencl:1" not in [device["name"] for device in ferrule.devices()]:
        missing("OpenCL has only one device")


def run_script(script, tmp_path, **environment):
    """In a new process, which has `dense.onnx` and its `feed`."""
    require_backend("opencl")
    DENSE.save(tmp_path / "dense.onnx")
    start = "import os, ferrule, numpy as np\nfeed = {'x': np.ones((4, 48), np.float32)}\n"
    command = [sys.executable, "-c", start + textwrap.dedent(script)]
    result = subprocess.run(
        command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def layers():
    nodes = []
    for part, source, result in [("first", "x", "a"), ("second", "a", "b"), ("third", "b", "y")]:
        nodes.append(node("MatMul", [source, "w"], f"{result}_product", name=f"/{part}/MatMul"))
        nodes.append(node("LeakyRelu", f"{result}_product", result, alpha=0.1, name=f"/{part}/LeakyRelu"))
    return make_model(nodes, {"x": (np.float32, ["batch", 48])}, "y", {"w": W})


def check_layers(session, rows):
    y = x = random(rows, 48)
    for _ in range(3):
        y = np.maximum(y @ W.astype(np.float64), 0.1 * y @ W)
    assert_close(session.run(None, {"x": x}), [y])
    assert session.stats()["stand_in_runs"] == 0


def test_placement_over_two_devices(two_devices):
    session = open_session(layers(), device="opencl:1", placement={"/second/*": "opencl:0"}, require_full=True)
    check_layers(session, 9)
    assert [segment["device"] for segment in session.report()["segments"]] == ["opencl:1", "opencl:0", "opencl:1"]
    assert "opencl:0" in session.summary()
    assert "opencl:1" in session.summary()


def test_a_batch_is_split_over_two_devices(two_devices):
    session = open_session(layers(), batch_split="opencl:0,opencl:1")
    check_layers(session, 9)
    report = session.report()
    assert report["batch_split"]["split_runs"] == 1
    assert {each["device"] for each in report["segments"] if each["engines"]} == {"opencl:0", "opencl:1"}


def test_a_device_that_is_not_there(two_devices):
    with pytest.raises(ferrule.Error, match=r"opencl:99.*opencl:0.*opencl:1"):
        open_session(DENSE.model(), device="opencl:99")


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("library", "/no/such/libOpenCL.so", "cannot load its library: /no/such"),
        ("clblast", "/no/such/libclblast.so", "cannot load CLBlast: /no/such"),
        ("group_size", "48", "not a power of two from 16"),
        ("group", "16", "no option opencl.group, only"),
    ],
)
def test_a_bad_setting(setting, value, message):
    require_backend("opencl")
    with pytest.raises(ferrule.Error, match=message):
        open_session(DENSE.model(), device="opencl", **{f"opencl.{setting}": value})


def test_a_device_without_subnormal_numbers_needs_leave_to_flush_them(tmp_path):
    (tmp_path / "loader.c").write_text("""
        #define CL_TARGET_OPENCL_VERSION 120
        #include <CL/cl.h>
        #include <dlfcn.h>
        cl_int clGetDeviceInfo(cl_device_id id, cl_device_info name, size_t size, void *value, size_t *written) {
            __typeof__(clGetDeviceInfo) *real = dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), "clGetDeviceInfo");
            cl_int code = real(id, name, size, value, written);
            if (name == CL_DEVICE_SINGLE_FP_CONFIG) *(cl_device_fp_config *)value &= ~CL_FP_DENORM;
            return code;
        }""")
    require_backend("opencl")
    command = ["cc", "-shared", "-fPIC", "loader.c", "-o", "loader.so", "-Wl,--no-as-needed", "-l:libOpenCL.so.1"]
    subprocess.run(command, cwd=tmp_path, check=True)
    options = {"device": "opencl", "opencl.library": tmp_path / "loader.so", "require_full": True}
    with pytest.raises(ferrule.Error, match="subnormal numbers as zero; set flush_subnormals"):
        open_session(layers(), **options)
    check_layers(open_session(layers(), flush_subnormals=True, **options), 9)


def test_no_driver(tmp_path):
    script = """
        try:
            ferrule.InferenceSession("dense.onnx", device="opencl")
        except ferrule.UnavailableError as error:
            print(error)
        ferrule.InferenceSession("dense.onnx").run(None, feed)"""
    (tmp_path / "vendors").mkdir()
    assert "no OpenCL driver is installed" in run_script(script, tmp_path, OCL_ICD_VENDORS=str(tmp_path / "vendors"))


def test_running_out_of_memory_is_a_clear_error_and_passes():
    require_backend("opencl")
    names = [f"y{i}" for i in range(200)]
    nodes = [node("Expand", "x shape", "wide"), *(node("Add", ["wide", f"{name}_term"], name) for name in names)]
    terms = {f"{name}_term": np.float32(i) for i, name in enumerate(names)}
    model = make_model(nodes, {"x": random(1), "shape": np.array([1])}, names, terms)
    session = open_session(model, device="opencl", require_full=True)
    x = random(1)
    with pytest.raises(ferrule.OutOfMemoryError, match=r"opencl:0 is out of memory: \d{13} bytes"):
        session.run(None, {"x": x, "shape": np.array([2 * 10**9])})
    assert_close(session.run(None, {"x": x, "shape": np.array([3])}), [(x + term).repeat(3) for term in terms.values()])


def test_the_child_of_a_fork_gets_an_error_and_can_close(tmp_path):
    script = """
        session = ferrule.InferenceSession("dense.onnx", device="opencl", require_full=True, cache_dir="")
        before = session.run(None, feed)
        if not (child := os.fork()):
            reopen = lambda: ferrule.InferenceSession("dense.onnx", device="opencl")
            for attempt in (lambda: session.run(None, feed), reopen):
                try:
                    attempt()
                except ferrule.UnavailableError as error:
                    print(error, flush=True)
            del session
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert np.array_equal(session.run(None, feed), before)"""
    assert run_script(script, tmp_path).count("before a fork") == 2


def test_threads_launch_one_kernel_over_ever_larger_grids(tmp_path):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        session = ferrule.InferenceSession("dense.onnx", device="opencl", require_full=True, compile_mode="strict")
        (expected,) = ferrule.InferenceSession("dense.onnx", backends=["reference"]).run(None, feed)
        def is_right(rows):
            (got,) = session.run(None, {"x": np.ones((rows, 48), np.float32)})
            return np.allclose(got, expected[0], atol=1e-4)
        with ThreadPoolExecutor(6) as threads:
            print(all(threads.map(is_right, range(16, 4096, 16))))"""
    assert run_script(script, tmp_path) == "True\n"


def test_a_run_is_ordered_on_a_lent_queue():
    """The queue is held up by an event until after the run has begun, and only then writes the input."""
    require_backend("opencl")
    cl, library = ctypes.CDLL("libOpenCL.so.1"), ctypes.CDLL(BUILD / "libferrule.so")

    class Handle(ctypes.c_void_p):
        """Unlike its base, it is not turned into an int when a function returns it."""

    def call(name, *arguments):
        function = getattr(cl if name.startswith("cl") else library, name)
        function.restype = Handle
        return function(*arguments)

    def made(name, *arguments):
        result = Handle()
        assert not call(name, *arguments, ctypes.byref(result))
        return result

    x, y, size = random(6), np.zeros(6, np.float32), ctypes.c_size_t
    model = make_model([node("Neg", "x", "y")], {"x": x}, "y").SerializeToString()
    options = made("ferrule_options_create")
    for setting in [(b"device", b"opencl"), (b"require_full", b"true"), (b"compile_mode", b"strict")]:
        assert not call("ferrule_options_set", options, *setting)
    session = made("ferrule_session_open_memory", None, model, size(len(model)), options)
    request = made("ferrule_request_create", session)
    float32, dims = 1, (ctypes.c_int64 * 1)(6)
    tensors = [made("ferrule_device_tensor_create", session, b"opencl", float32, dims, size(1)) for _ in "xy"]
    source, target = (call("ferrule_tensor_device_memory", tensor) for tensor in tensors)
    assert not call("ferrule_request_set_input", request, b"x", tensors[0])
    assert not call("ferrule_request_set_output", request, b"y", tensors[1])
    context, device, mem_context, context_devices = Handle(), Handle(), 0x1106, 0x1081
    assert not cl.clGetMemObjectInfo(source, mem_context, size(8), ctypes.byref(context), None)
    assert not cl.clGetContextInfo(context, context_devices, size(8), ctypes.byref(device), None)
    queue = call("clCreateCommandQueue", context, device, ctypes.c_uint64(0), None)

    assert not call("ferrule_request_run", request)  # compiles, so that the next run is quick
    assert not call("ferrule_request_set_stream", request, b"opencl", None)
    refusal = call("ferrule_request_run", request)
    assert b"must be a command queue" in ctypes.string_at(call("ferrule_status_message", refusal))
    call("ferrule_status_free", refusal)

    # On PoCL a launch waits for its queue, so there the gate has to open while the run is still in progress.
    gate = call("clCreateUserEvent", context, None)
    whole = (0, size(0), size(x.nbytes))
    assert not cl.clEnqueueWriteBuffer(queue, source, *whole, Handle(x.ctypes.data), 1, ctypes.byref(gate), None)
    assert not call("ferrule_request_set_stream", request, b"opencl", queue)
    opener = threading.Timer(0.2, cl.clSetUserEventStatus, (gate, 0))
    opener.start()
    assert not call("ferrule_request_run", request)
    assert not cl.clEnqueueReadBuffer(queue, target, *whole, Handle(y.ctypes.data), 0, None, None)
    assert not cl.clFinish(queue)
    opener.join()
    np.testing.assert_array_equal(y, -x)

    call("ferrule_request_release", request)
    for tensor in tensors:
        call("ferrule_value_release", tensor)
    call("ferrule_session_release", session)
    call("ferrule_options_free", options)
    cl.clReleaseEvent(gate)
    cl.clReleaseCommandQueue(queue)
