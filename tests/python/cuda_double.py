"""The test double of NVIDIA's driver and libraries (tests/doubles/cuda), and tensors in its memory."""

import contextlib
import ctypes
import gc
import os
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np
from support import BUILD, missing

FOLDER = BUILD / "cuda_double"
ON_REAL_GPU = os.environ.get("FERRULE_TEST_GPU") == "cuda"
ANY_DEVICE = -1
LEGACY_STREAM = c_void_p(1)
NON_BLOCKING, GLOBAL_CAPTURE = 1, 0


class Double:
    def __init__(self):
        self.library = ctypes.CDLL(FOLDER / "libcuda_double.so")
        self.library.double_violations.restype = ctypes.c_char_p
        self.library.double_resolve.restype = c_void_p

    def calls(self, function="", device=ANY_DEVICE):
        return self.library.double_calls(function.encode(), device)

    def live(self, kind=""):
        return self.library.double_live(kind.encode())

    def fail(self, function, code, count=1):
        self.library.double_fail(function.encode(), code, count)

    def limit_memory(self, device, size):
        self.library.double_limit_memory(device, c_size_t(size))

    def take_violations(self):
        violations = self.library.double_violations().decode()
        self.library.double_reset()
        return violations

    def host_address(self, address, size, device):
        return self.library.double_resolve(c_uint64(address), c_size_t(size), device)

    def current_context(self):
        context = c_void_p()
        self.library.cuCtxGetCurrent(byref(context))
        return context.value

    @contextlib.contextmanager
    def context(self, ordinal):
        """Makes the device current, as another library in the process would."""
        device, context = ctypes.c_int(), c_void_p()
        assert self.library.cuInit(0) == self.library.cuDeviceGet(byref(device), ordinal) == 0
        assert self.library.cuDevicePrimaryCtxRetain(byref(context), device) == 0
        assert self.library.cuCtxPushCurrent_v2(context) == 0
        try:
            yield
        finally:
            self.library.cuCtxPopCurrent_v2(byref(context))

    @contextlib.contextmanager
    def capturing(self):
        """Captures a stream of this thread in global mode, as torch.cuda.graph does. Fails if the capture is voided."""
        stream, graph = c_void_p(), c_void_p()
        with self.context(0):
            assert self.library.cuStreamCreate(byref(stream), NON_BLOCKING) == 0
            assert self.library.cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE) == 0
            try:
                yield
            finally:
                voided = self.library.cuStreamEndCapture(stream, byref(graph))
                if not voided:
                    self.library.cuGraphDestroy(graph)
                self.library.cuStreamDestroy_v2(stream)
        assert not voided, "the capture was voided"

    def run_kernel(self, source, options, words, result):
        """Compiles a kernel of one pointer and one struct, and runs one thread of it."""
        library, program, module, function = self.library, c_void_p(), c_void_p(), c_void_p()
        size, address, options = c_size_t(), c_uint64(), [b"--gpu-architecture=sm_80", *options]
        library.nvrtcCreateProgram(byref(program), source, b"kernel.cu", 0, None, None)
        assert library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)) == 0
        library.nvrtcGetCUBINSize(program, byref(size))
        library.nvrtcGetCUBIN(program, image := ctypes.create_string_buffer(size.value))
        library.nvrtcDestroyProgram(byref(program))
        with self.context(0):
            library.cuModuleLoadData(byref(module), image)
            library.cuModuleGetFunction(byref(function), module, b"fused")
            library.cuMemAlloc_v2(byref(address), c_size_t(result.nbytes))
            parameters = (c_void_p * 2)(ctypes.addressof(address), words.ctypes.data)
            library.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, LEGACY_STREAM, parameters, None)
            library.cuMemcpyDtoHAsync_v2(c_void_p(result.ctypes.data), address, c_size_t(result.nbytes), LEGACY_STREAM)
            library.cuStreamSynchronize(LEGACY_STREAM)
            library.cuMemFree_v2(address)
            library.cuModuleUnload(module)

    def write_later(self, tensor, array):
        """Borrows a DeviceTensor, and queues a write to it on the default stream. The array must outlive that."""
        capsule = tensor.__dlpack__(stream=1)
        address, source = c_uint64(tensor_fields(capsule)[0].value), c_void_p(array.ctypes.data)
        with self.context(tensor.__dlpack_device__()[1]):
            assert self.library.cuMemcpyHtoDAsync_v2(address, source, c_size_t(array.nbytes), LEGACY_STREAM) == 0


@contextlib.contextmanager
def standing_in(monkeypatch):
    """Has `cuda` use the double. At the end no rule may have been broken, and nothing may be left undestroyed."""
    if not FOLDER.is_dir():
        missing("the double of CUDA was not built, for want of CUDA's headers")
    monkeypatch.setenv("FERRULE_CUDA_LIBRARY", str(FOLDER))
    double = Double()
    double.take_violations()
    before = double.live()
    yield double
    deadline = time.monotonic() + 30  # another thread lets go of a submitted run, just after its future is done
    while double.live() > before and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.001)
    assert double.current_context() is None
    assert double.take_violations() == ""
    assert double.live() <= before


def double_or_gpu(monkeypatch):
    """As `standing_in`, except in gpu-check, where `cuda` is real and this gives None."""
    return contextlib.nullcontext() if ON_REAL_GPU else standing_in(monkeypatch)


def tensor_fields(capsule):
    """The `data` pointer, and the kind and number of the device, in a capsule of either version of DLPack."""
    get_name, get_pointer = ctypes.pythonapi["PyCapsule_GetName"], ctypes.pythonapi["PyCapsule_GetPointer"]
    get_name.restype, get_pointer.restype = ctypes.c_char_p, c_void_p
    name = get_name(ctypes.py_object(capsule))
    start = get_pointer(ctypes.py_object(capsule), name) + (32 if name == b"dltensor_versioned" else 0)
    return c_uint64.from_address(start), (ctypes.c_int32 * 2).from_address(start + 8)


class ForeignTensor:
    """Another library's tensor. Its capsules are NumPy's, turned to point at the double's memory, where the elements
    arrive only when the default stream is waited for."""

    def __init__(self, double, array, ordinal, skew=0):
        self.double, self.array, self.ordinal, self.base = double, array, ordinal, c_uint64()
        with double.context(ordinal):
            assert double.library.cuMemAlloc_v2(byref(self.base), c_size_t(array.nbytes + skew + 1)) == 0
            self.address = self.base.value + skew
            self.elements = np.ascontiguousarray(array)
            source = c_void_p(self.elements.ctypes.data)
            double.library.cuMemcpyHtoDAsync_v2(c_uint64(self.address), source, c_size_t(array.nbytes), LEGACY_STREAM)

    def __del__(self):
        with self.double.context(self.ordinal):
            self.double.library.cuStreamSynchronize(LEGACY_STREAM)
            self.double.library.cuMemFree_v2(self.base)

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream, max_version=None):
        assert stream == 1
        # The capsule keeps its array alive, and this one keeps the tensor alive.
        holder = self.array.view(Holder)
        holder.tensor = self
        capsule = holder.__dlpack__(max_version=max_version)
        data, device = tensor_fields(capsule)
        data.value, device[:] = self.address, self.__dlpack_device__()
        return capsule


class Holder(np.ndarray):
    pass


def borrow_with_numpy(double, tensor, max_version):
    """Has NumPy take over a DeviceTensor's capsule, turned to point at where the host sees the double's memory."""
    capsule = tensor.__dlpack__(stream=1, max_version=max_version)
    data, device = tensor_fields(capsule)
    assert tuple(device) == tensor.__dlpack_device__()
    data.value = double.host_address(data.value, int(np.prod(tensor.shape)) * tensor.dtype.itemsize, device[1])
    device[:] = 1, 0

    class Lender:
        def __dlpack__(self, **_):
            return capsule

    return np.from_dlpack(Lender())
