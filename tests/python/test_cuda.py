"""The `cuda` backend's host code, against the test double. Each test also fails on a broken rule or a leak."""

import concurrent.futures
import ctypes
import gc
import logging
import sys
from unittest import mock

import numpy as np
import pytest
from cuda_double import FOLDER, LEGACY_STREAM, ForeignTensor, borrow_with_numpy, standing_in, tensor_fields
from support import (
    CPU_ISAS,
    ROOT,
    assert_close,
    make_model,
    missing,
    node,
    open_session,
    random,
    run_cli,
    run_onnxruntime,
)

import ferrule
from ferrule import _options

F32 = np.float32
W, V, B = random(48, 40), random(40, 24), random(40)
NO_DEVICE, LAUNCH_FAILED, OUT_OF_MEMORY = 100, 719, 2
BLAS_NOT_SUPPORTED, BLAS_FAILED, DNN_NOT_SUPPORTED, DNN_FAILED, NVRTC_FAILED = 15, 13, 3000, 5000, 11


@pytest.fixture(autouse=True)
def double(monkeypatch):
    with standing_in(monkeypatch) as checked:
        yield checked


def network():
    nodes = [
        node("MatMul", "x w", "product", name="first/product"),
        node("Add", "product b", "sum", name="first/sum"),
        node("Relu", "sum", "hidden", name="first/relu"),
        node("MatMul", "hidden v", "scores", name="second/product"),
        node("Softmax", "scores", "y", name="second/softmax"),
    ]
    return make_model(nodes, {"x": (F32, ["rows", 48])}, {"y": (F32, ["rows", 24])}, {"w": W, "v": V / 50, "b": B})


def check_network(session, rows=40, seed=0):
    x = random(rows, 48, seed=seed)
    scores = np.exp(np.maximum(x.astype(np.float64) @ W + B, 0) @ (V / 50))
    assert_close(session.run(None, {"x": x}), [scores / scores.sum(1, keepdims=True)])


def on_cuda(model, device="cuda:0", **options):
    return open_session(model, device=device, require_full=True, **options)


def devices_of(session):
    return [segment["device"] for segment in session.report()["segments"]]


def folder_of(tmp_path, *libraries):
    for library in libraries:
        (tmp_path / library.name).symlink_to(library)
    return tmp_path


# ---- Devices ----


def test_listing_devices_makes_no_context(double):
    listed = [device for device in ferrule.devices() if device["backend"] == "cuda"]
    assert [device["name"] for device in listed] == ["cuda:0", "cuda:1", "cuda:2"]
    assert listed[1]["description"] == "Test double 1, sm_90, 4096 MiB"
    assert double.calls("cuDevicePrimaryCtxRetain") == 0


def test_nothing_is_loaded_until_it_is_asked_for(double):
    check_network(open_session(network()))
    assert double.calls() == 0
    check_network(on_cuda(network()))
    assert (double.calls("cublasLtCreate"), double.calls("cudnnCreate")) == (1, 0)


@pytest.mark.parametrize("ordinal", [1, 2])  # NVRTC does not know the last one's architecture, so it gets PTX
def test_a_run_from_a_fresh_thread_touches_no_other_device(double, ordinal):
    session = on_cuda(network(), f"cuda:{ordinal}")
    for seed in range(5):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(check_network, session, seed=seed).result()
    assert f"cuda:{ordinal}" in session.summary()
    del session
    assert [double.calls(device=each) > 0 for each in range(3)] == [each == ordinal for each in range(3)]
    assert (double.calls("nvrtcGetPTX") > 0) == (ordinal == 2)


def test_the_callers_own_context_stays_current(double):
    with double.context(0):
        own = double.current_context()
        check_network(on_cuda(network(), "cuda:1"))
        assert double.current_context() == own


def test_placement_over_two_devices(double):
    session = open_session(network(), placement={"first/*": "cuda:1", "second/*": "cuda:0"})
    check_network(session)
    assert devices_of(session) == ["cuda:1", "cuda:0"]
    assert [double.calls("cublasLtMatmul", device) for device in range(3)] == [1, 1, 0]
    assert all(name in session.summary() for name in ["cuda:0", "cuda:1"])


def test_a_batch_is_split_over_three_devices(double):
    session = open_session(network(), batch_split="cuda:0,cuda:1,cuda:2")
    check_network(session, rows=100)
    assert [double.calls("cublasLtMatmul", device) for device in range(3)] == [2, 2, 2]
    assert session.report()["batch_split"]["split_runs"] == 1
    assert all(f"cuda:{device}" in session.summary() for device in range(3))


def test_a_backends_name_is_looked_up_once(double):
    session = on_cuda(network())
    for _ in range(3):
        assert session.run(None, {"x": random(40, 48)}, output_device="cuda")[0].device == "cuda:0"
    assert double.calls("cuDeviceGetCount") == 2


def test_a_device_that_is_not_there():
    with pytest.raises(ferrule.UnavailableError, match="no device 'cuda:9'; backend 'cuda' has cuda:0, cuda:1, cuda:2"):
        on_cuda(network(), "cuda:9")


def test_a_driver_that_finds_no_device(double):
    double.fail("cuInit", NO_DEVICE)
    with pytest.raises(ferrule.UnavailableError, match=r"'cuda' is unavailable: cuInit.*NO_DEVICE.*available.* cpu"):
        on_cuda(network())


def test_asking_whether_cuda_is_installed_does_not_start_the_driver(double, monkeypatch):
    """No child of a later fork could use CUDA if it did."""
    assert _options.available_backends(["cuda", "cpu"], start_drivers=False) == {"cuda", "cpu"}
    for nothing in ["", "-1"]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", nothing)
        assert _options.available_backends(["cuda", "cpu"], start_drivers=False) == {"cpu"}
    assert double.calls("cuInit") == 0


@pytest.mark.parametrize(
    ("settings", "message"), [({"graph": False}, "no option cuda.graph, only"), ({"graphs": 7}, "not true or false")]
)
def test_a_bad_setting(settings, message):
    with pytest.raises(ferrule.Error, match=message):
        on_cuda(network(), cuda=settings)


@pytest.mark.parametrize("are_packages", [False, True])
def test_every_nvidia_folder_on_the_path_is_searched(double, monkeypatch, tmp_path, caplog, are_packages):
    for place, name in enumerate(["libcuda.so.1", "libnvrtc.so.12", "libcublasLt.so.12"]):
        nvidia = tmp_path / str(place) / "nvidia"
        (nvidia / "wheel" / "lib").mkdir(parents=True)
        folder_of(nvidia / "wheel" / "lib", FOLDER / name)
        if are_packages:
            (nvidia / "__init__.py").touch()
        monkeypatch.syspath_prepend(nvidia.parent)
    monkeypatch.delenv("FERRULE_CUDA_LIBRARY")
    monkeypatch.setattr(_options, "wheel_libraries", _options.wheel_libraries.__wrapped__)
    check_network(on_cuda(network()))
    assert (double.calls("cublasLtMatmul"), caplog.text) == (2, "")


def test_a_missing_driver(monkeypatch, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("what a container has when the driver was not mounted")
    monkeypatch.setenv("FERRULE_CUDA_LIBRARY", str(tmp_path))
    with pytest.raises(ferrule.UnavailableError, match=r"driver is not installed \(.*libcuda.so.1.*available.* cpu"):
        on_cuda(network())
    assert "driver is not installed" in run_cli("devices").stdout


@pytest.mark.parametrize(
    ("library", "work"), [("libcublasLt.so.12", "matrix products"), ("libcudnn.so.9", "convolutions")]
)
def test_generated_kernels_do_the_work_of_a_library_that_will_not_load(monkeypatch, tmp_path, caplog, library, work):
    (tmp_path / library).write_text("damaged")
    monkeypatch.setenv("FERRULE_CUDA_LIBRARY", f"{tmp_path}:{FOLDER}")
    with caplog.at_level(logging.WARNING, "ferrule"):
        check_network(on_cuda(network()))
        check_convolution()
    assert {record.getMessage().partition(" in its own")[0] for record in caplog.records} == {f"cuda does {work}"}


# ---- Memory, streams and graphs ----


def test_weights_are_uploaded_once_and_a_new_length_compiles_nothing(double):
    session = on_cuda(network())
    check_network(session, rows=40)
    uploads, compiles = double.calls("cuMemcpyHtoDAsync"), double.calls("nvrtcCompileProgram")
    for rows in [41, 43, 39]:
        check_network(session, rows)
    assert double.calls("cuMemcpyHtoDAsync") == uploads + 3
    assert double.calls("nvrtcCompileProgram") == compiles > 0


def test_a_hot_signature_is_one_graph_launch(double):
    session = on_cuda(network())
    for seed in range(4):
        check_network(session, seed=seed)
    assert double.take_violations() == ""
    for seed in range(4, 7):
        check_network(session, seed=seed)
    assert double.calls("cuGraphLaunch") == double.calls("cuStreamSynchronize") == 3
    assert [double.calls(name) for name in ["cuLaunchKernel", "cublasLtMatmul", "cuMemAlloc"]] == [0, 0, 0]
    check_network(session, rows=900)  # which moves the arena that the graph was recorded in
    for seed in range(4):
        check_network(session, seed=seed)


@pytest.mark.parametrize("function", ["cuStreamBeginCapture_v2", "cuGraphInstantiateWithFlags"])
def test_a_graph_that_cannot_be_made_is_done_without(double, caplog, function):
    session = on_cuda(network())
    double.fail(function, OUT_OF_MEMORY, 100)
    for seed in range(5):
        check_network(session, seed=seed)
    assert (double.calls("cuGraphLaunch"), caplog.text.count("cannot record")) == (0, 1)


def test_a_capture_that_another_thread_voids_is_tried_again(double):
    session = on_cuda(network())
    double.library.double_void_next_capture()
    for seed in range(8):
        check_network(session, seed=seed)
    assert (double.calls("cuStreamBeginCapture"), double.calls("cuGraphLaunch")) == (2, 2)


def test_graphs_can_be_turned_off(double):
    session = on_cuda(network(), cuda={"graphs": False})
    for seed in range(5):
        check_network(session, seed=seed)
    assert double.calls("cuStreamBeginCapture") == 0


def test_a_compile_in_the_background_spares_the_callers_capture(double):
    session = open_session(network(), device="cuda:0", compile_mode="background")
    with double.capturing():
        check_network(session)
        session.wait()
    assert double.calls("cuMemAlloc") > 0
    check_network(session)
    assert session.stats()["stand_in_runs"] == 1


def test_runs_spare_another_threads_capture_and_frees_spare_any(double):
    with concurrent.futures.ThreadPoolExecutor(1) as thread, double.capturing():
        session = thread.submit(on_cuda, network()).result()
        for seed in range(4):
            thread.submit(check_network, session, seed=seed).result()
        del session
        gc.collect()
    assert double.calls("cuMemFree") > 0


@pytest.mark.parametrize(("flushes", "expected"), [(False, 2 * F32(1e-40)), (True, 0)])
def test_flush_subnormals_reaches_nvrtc(flushes, expected):
    (y,) = on_cuda(doubling(), flush_subnormals=flushes).run(None, {"x": np.full(3, 1e-40, F32)})
    assert y.tolist() == [expected] * 3


def test_kernels_come_from_the_disk_tier_unless_they_are_for_another_architecture(double, tmp_path):
    for device, compiles in [("cuda:0", True), ("cuda:0", False), ("cuda:1", True)]:
        before = double.calls("nvrtcCompileProgram")
        session = on_cuda(network(), device, cache_dir=tmp_path)
        check_network(session)
        session.wait()
        assert (double.calls("nvrtcCompileProgram") > before) == compiles


def test_running_out_of_memory_is_a_clear_error_and_passes(double):
    session = on_cuda(network())
    double.limit_memory(0, 200_000)
    check_network(session)
    with pytest.raises(ferrule.OutOfMemoryError, match=r"cuda:0 is out of memory: \d+ bytes are needed, and \d+ of 2"):
        check_network(session, rows=2000)
    with pytest.raises(ferrule.OutOfMemoryError, match=r"float32 tensor of shape \[100000\] on cuda:0"):
        session.to_device(np.zeros(100_000, F32), "cuda:0")
    check_network(session)


def test_idle_blocks_are_reused_and_given_back(double):
    session = on_cuda(network())
    for size in [20_000, 20_000, 20_100]:
        session.to_device(np.zeros(size, F32), "cuda:0")
    assert double.calls("cuMemAlloc") == 1
    double.limit_memory(0, 200_000)
    session.to_device(np.zeros(40_000, F32), "cuda:0")
    session.trim()
    assert double.calls("cuMemFree") == double.calls("cuMemAlloc") - 1 == 2  # one try found no room


def test_weights_that_do_not_fit_are_an_error_or_left_to_the_stand_in(double, caplog):
    double.limit_memory(0, 4000)
    with pytest.raises(ferrule.OutOfMemoryError, match="cuda:0 is out of memory"):
        check_network(on_cuda(network()))
    session = open_session(network(), device="cuda:0", compile_mode="background")
    for _ in range(3):
        check_network(session)
        session.wait()
    assert session.stats()["stand_in_runs"] == 3
    assert caplog.text.count("cuda:0 is out of memory") == 1


def test_a_kernel_that_will_not_compile_is_a_reported_fallback(double):
    double.fail("nvrtcCompileProgram", NVRTC_FAILED)
    session = open_session(network(), device="cuda:0")
    check_network(session)
    assert devices_of(session) == ["cpu"]
    assert "NVRTC failed" in session.summary()


@pytest.mark.parametrize(
    ("function", "code"),
    [
        ("cuStreamCreate", OUT_OF_MEMORY),
        ("cuMemcpyHtoDAsync_v2", LAUNCH_FAILED),
        ("cuMemcpyDtoHAsync_v2", LAUNCH_FAILED),
        ("cuModuleGetFunction", OUT_OF_MEMORY),
        ("cuLaunchKernel", LAUNCH_FAILED),
        ("cublasLtMatmulPreferenceSetAttribute", BLAS_FAILED),
        ("cublasLtMatmul", BLAS_FAILED),
        ("cudnnSetStream", DNN_FAILED),
        ("cudnnSetFilterNdDescriptor", DNN_FAILED),
        ("cudnnConvolutionBiasActivationForward", DNN_FAILED),
    ],
)
def test_a_call_that_fails_is_named_and_leaks_nothing(double, function, code):
    double.fail(function, code, 100)
    with pytest.raises(ferrule.Error, match=f"{function} failed"):
        check_convolution() if function.startswith("cudnn") else check_network(on_cuda(network()))


# ---- cuBLASLt and cuDNN. test_gpu_libraries.py checks their answers. ----


def check_convolution():
    nodes = [node("Conv", "x w b", "c", pads=[1] * 4), node("Add", "c skip", "y")]
    feed = {"x": random(1, 16, 9, 8), "skip": random(1, 32, 9, 8)}
    model = make_model(nodes, feed, "y", {"w": random(32, 16, 3, 3), "b": random(32)})
    session = on_cuda(model)
    for _ in range(4):
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))


def test_a_bias_is_in_the_products_epilogue(double):
    model = make_model([node("Gemm", "x w b", "y")], {"x": random(9, 48)}, "y", {"w": W, "b": B})
    assert_close(on_cuda(model).run(None, {"x": random(9, 48)}), [random(9, 48) @ W + B])
    assert (double.calls("cublasLtMatmul"), double.calls("cuLaunchKernel")) == (1, 0)


def test_a_product_that_cublaslt_has_no_algorithm_for(double):
    double.fail("cublasLtMatmulAlgoGetHeuristic", BLAS_NOT_SUPPORTED, 100)
    check_network(on_cuda(network()))
    assert double.calls("cublasLtMatmul") == 0


def test_a_convolution_with_its_epilogue_is_one_call_and_never_winograds(double):
    check_convolution()
    assert double.calls("cudnnConvolutionBiasActivationForward") == 4  # one for each run
    assert double.calls("cuLaunchKernel") == double.calls("cudnnAddTensor") == 0
    assert double.calls("Winograd") == 0


def test_an_epilogue_that_cudnn_refuses_is_done_in_steps(double):
    double.fail("cudnnConvolutionBiasActivationForward", DNN_NOT_SUPPORTED, 100)
    check_convolution()
    assert double.calls("cudnnConvolutionBiasActivationForward") == 1


@pytest.mark.parametrize(
    ("precision", "bits"), [("f32", [23, 23]), ("tf32", [10, 10]), ("bf16", [7, 10]), ("int8", [7, 10])]
)
def test_precision_reaches_the_libraries(precision, bits):
    identity = np.eye(32, dtype=F32)
    nodes = [node("MatMul", "x w", "product"), node("Conv", "x k", "convolved")]
    x = np.full((1, 32, 8, 32), 1 + 2**-6 + 2**-9 + 2**-12, F32)
    kernel = np.pad(identity[:, :, None, None], [(0, 0), (0, 0), (0, 1), (0, 1)])
    model = make_model(nodes, {"x": x}, "product convolved", {"w": identity, "k": kernel})
    outputs = on_cuda(model, precision=precision).run(None, {"x": x})
    assert [set(y.flat) for y in outputs] == [{F32(np.round(np.float64(x.flat[0]) * 2**n) / 2**n)} for n in bits]


# ---- The real libraries, as far as they go without a GPU ----


@pytest.mark.parametrize("ordinal", [0, 1, 2])
def test_the_real_nvrtc_makes_code_for_the_device(double, monkeypatch, tmp_path, ordinal):
    nvrtc = ROOT / ".deps" / "cuda" / "lib" / "libnvrtc.so.12"
    if not nvrtc.exists():
        missing("NVRTC is not in .deps; run scripts/cuda-headers.sh")
    folder = folder_of(tmp_path, FOLDER / "libcuda.so.1", FOLDER / "libcublasLt.so.12")
    monkeypatch.setenv("FERRULE_CUDA_LIBRARY", f"{folder}:{nvrtc.parents[1]}")
    (segment,) = on_cuda(network(), f"cuda:{ordinal}").report(dry_run=True)["segments"]
    assert (segment["device"], segment["failures"]) == (f"cuda:{ordinal}", [])
    assert double.calls("cuModuleLoadData", ordinal) > 0 == double.calls("nvrtcCompileProgram")


# ---- DLPack ----


class OldForeignTensor(ForeignTensor):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream=stream)


def doubling(dtype=F32):
    return make_model([node("Add", "x x", "y")], {"x": (dtype, None)}, "y")


@pytest.mark.parametrize("kind", [ForeignTensor, OldForeignTensor])
def test_another_librarys_tensor_is_read_on_the_device(double, kind):
    x = random(5, 7)
    session = on_cuda(doubling(), "cuda:1")
    tensor = kind(double, x, 1, skew=4)
    (y,) = session.run(None, {"x": tensor}, output_device="cuda:1")
    assert (double.calls("cuMemcpyHtoDAsync"), double.calls("cuMemcpyDtoHAsync")) == (1, 0)  # the first filled it
    np.testing.assert_array_equal(y.numpy(), x + x)
    assert sys.getrefcount(tensor) == 2
    assert double.calls(device=0) == 0


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_session_elsewhere_gets_a_copy(double, device):
    x = random(5, 7)
    future = open_session(doubling(), device=device).submit(None, {"x": ForeignTensor(double, x, 1)})
    np.testing.assert_array_equal(future.result(60)[0], x + x)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint16", "int64", "bool", "complex64"])
def test_a_tensor_is_lent_and_outlives_its_session(double, dtype, max_version):
    x = (random(2, 3, 4) * 5).astype(np.int8).astype(dtype)
    session = open_session(doubling())
    tensor = session.to_device(ForeignTensor(double, x, 0), "cuda:1")
    tensor.__dlpack__(max_version=max_version)  # a loan that nobody takes up
    view = borrow_with_numpy(double, tensor, max_version)
    del session, tensor
    gc.collect()
    np.testing.assert_array_equal(view, x, strict=True)


def test_lent_memory_is_not_reused_before_the_borrowers_work_is_over(double):
    session = open_session(doubling())
    tensor = session.to_device(np.zeros(4, F32), "cuda:0")
    address = ctypes.c_uint64(tensor_fields(capsule := tensor.__dlpack__())[0].value)
    seen = np.ones(4, F32)
    with double.context(0):
        double.library.cuMemcpyDtoHAsync_v2(
            ctypes.c_void_p(seen.ctypes.data), address, ctypes.c_size_t(16), LEGACY_STREAM
        )
    del tensor, capsule
    session.to_device(np.full(4, 7, F32), "cuda:0")
    assert double.calls("cuMemAlloc") == 1
    assert seen.tolist() == [0] * 4


@pytest.mark.parametrize("reader", ["cuda:0", "cuda:1", "cpu", "numpy", "to_device", "split"])
def test_a_borrowers_write_comes_before_every_later_read(double, reader):
    model = make_model([node("Neg", "x", "y")], {"x": (F32, ["n", 4])}, "y")
    options = {"batch_split": "cuda:0,cuda:1"} if reader == "split" else {"device": "cuda:0"}
    session = open_session(model, **({"device": reader} if reader.startswith("c") else options))
    tensor = session.to_device(np.zeros((64, 4), F32), "cuda:0")
    for seed in range(4):
        double.write_later(tensor, new := random(64, 4, seed=seed))
        if reader in ("numpy", "to_device"):
            seen = (tensor if reader == "numpy" else session.to_device(tensor, "cuda:0")).numpy()
        else:
            seen = -session.run(None, {"x": tensor})[0]
        np.testing.assert_array_equal(seen, new)


def test_the_default_stream_is_made_to_wait_for_pytorchs_current_one(monkeypatch):
    torch = mock.Mock()
    monkeypatch.setitem(sys.modules, "torch", torch)
    session = on_cuda(doubling())
    tensor = session.to_device(random(4), "cuda:0")
    session.run(None, {"x": tensor})
    torch.cuda.default_stream.assert_not_called()
    tensor.__dlpack__(stream=7)
    session.run(None, {"x": tensor})
    torch.cuda.default_stream("cuda:0").wait_stream.assert_called_once_with(torch.cuda.current_stream("cuda:0"))


def test_a_run_on_the_callers_tensors_cannot_slip_past_its_capture(double):
    session = on_cuda(doubling())
    tensor = ForeignTensor(double, random(4), 0)
    with pytest.raises(AssertionError, match="voided"), double.capturing(), pytest.raises(ferrule.Error):
        session.run(None, {"x": tensor})
    assert "cuStreamSynchronize" in double.take_violations()


def test_tensors_that_cannot_be_borrowed(double):
    session = on_cuda(doubling())
    with pytest.raises(ferrule.InvalidArgumentError, match=r"input 'x'.*not contiguous"):
        session.run(None, {"x": ForeignTensor(double, random(3, 4).T, 0)})
    with pytest.raises(ferrule.InvalidArgumentError, match=r"input 'x' has the wrong type.*got int32 \[3\]"):
        session.run(None, {"x": ForeignTensor(double, np.zeros(3, np.int32), 0)})
    tensor = ForeignTensor(double, random(3), 0)
    for claimed, complaint in [((2, 1), "not memory of cuda:1"), ((10, 0), "only CUDA's memory")]:
        tensor.__dlpack_device__ = lambda claimed=claimed: claimed
        with pytest.raises(ferrule.InvalidArgumentError, match=complaint):
            session.run(None, {"x": tensor})


# ---- The double itself ----


def test_the_double_notices_broken_rules(double):
    library, address = double.library, ctypes.c_uint64()
    assert library.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(8)) != 0
    assert "device != ANY_DEVICE" in double.take_violations()
    with double.context(0):
        assert library.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(8)) == 0
        for size, device, complaint in [(9, 0, "overrun"), (8, 1, "used in the context of device 1")]:
            assert double.host_address(address.value, size, device) is None
            assert complaint in double.take_violations()
        library.cuMemcpyHtoDAsync_v2(address, b"12345678", ctypes.c_size_t(8), LEGACY_STREAM)
        library.cuMemFree_v2(address)
        library.cuStreamSynchronize(LEGACY_STREAM)
    assert "has been freed" in double.take_violations()


def test_the_double_voids_a_capture_that_another_thread_allocates_during(double):
    def allocate():
        with double.context(0):
            return double.library.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(8))

    with (
        concurrent.futures.ThreadPoolExecutor(1) as thread,
        pytest.raises(AssertionError, match="voided"),
        double.capturing(),
    ):
        thread.submit(allocate).result()
    assert "spares_captures" in double.take_violations()


@pytest.mark.parametrize(("options", "fuses"), [([], True), ([b"--fmad=false"], False)])
def test_the_double_fuses_multiply_and_add_as_nvrtc_does(double, options, fuses):
    if CPU_ISAS == ["portable"]:
        missing("this processor has no fused multiply-add")
    source = b"""struct terms { float a, b, c; };
        extern "C" __global__ void fused(float *y, const terms t) { *y = t.a * t.b + t.c; }"""
    terms, y = F32([1 + 2**-12, 1 + 2**-12, -1]), np.zeros(1, F32)
    double.run_kernel(source, options, terms, y)
    assert y[0] == 2**-11 + fuses * 2**-24
