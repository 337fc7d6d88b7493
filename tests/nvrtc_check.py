"""Compiles each kernel in a folder that `dump_kernels` filled with the real NVRTC, for sm_80 and sm_90."""

import argparse
import concurrent.futures
import ctypes
import os
import sys
from pathlib import Path

ARCHITECTURES = ["sm_80", "sm_90"]
LIBRARY = Path(__file__).parents[1] / ".deps" / "cuda" / "lib" / "libnvrtc.so.12"


def complaint(path, architecture):
    """NVRTC's log if it refuses the kernel, or if the cubin lacks the entry; else None."""
    nvrtc, program, size = ctypes.CDLL(LIBRARY), ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), path.read_bytes(), os.fsencode(path), 0, None, None) == 0
    options = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false", b"--ftz=false"]  # as `cuda` passes
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    what = "ProgramLog" if failed else "CUBIN"
    assert nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size)) == 0
    content = ctypes.create_string_buffer(size.value)
    assert nvrtc[f"nvrtcGet{what}"](program, content) == 0
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        return f"{architecture}: {content.value.decode()}"
    return None if b".text.fused\0" in content.raw else f"{architecture}: {path} has no kernel named fused"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args().folder.glob("*.cl"))
    if not paths:
        sys.exit("there are no kernels in that folder")
    jobs = [(path, architecture) for path in paths for architecture in ARCHITECTURES]
    with concurrent.futures.ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        complaints = [each for each in pool.map(complaint, *zip(*jobs, strict=True), chunksize=8) if each]
    print(*complaints[:10], sep="\n")
    print(f"{len(paths)} kernels for {' and '.join(ARCHITECTURES)}: {len(complaints)} failures")
    sys.exit(bool(complaints))


if __name__ == "__main__":
    main()
