#!/usr/bin/env bash
# Fetches the headers of CUDA, cuBLAS and cuDNN (1 MB) and the NVRTC library (70 MB) from conda-forge into .deps, where
# CMake and the tests look for them. Ferrule builds without them, so a failure is fatal only with
# FERRULE_REQUIRE_BACKENDS=1.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=.deps/cuda
[[ -f $prefix/include/cudnn.h ]] && exit 0

fetch=(micromamba create -q -y -p "./$prefix" -c conda-forge --no-deps cuda-cudart-dev_linux-64=12.8.90
    cuda-crt-dev_linux-64=12.8.93 cuda-nvrtc-dev=12.8.93 cuda-nvrtc=12.8.93 libcublas-dev=12.8.4.1
    libcudnn-dev=9.10.2.21)
if command -v micromamba >/dev/null; then
    echo "Installing CUDA's headers into $prefix"
    "${fetch[@]}" && exit 0
fi
printf "The cuda backend needs the headers of CUDA and cuDNN. Unless your system has them, get them with:\n\n   " >&2
printf ' %q' "${fetch[@]}" >&2
printf '\n\n' >&2
[[ ${FERRULE_REQUIRE_BACKENDS:-} != 1 ]]
