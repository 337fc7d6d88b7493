#!/usr/bin/env bash
# Builds with ASan and UBSan in build-asan, then runs the C tests and the named Python tests against that build.
set -euo pipefail
cd "$(dirname "$0")/.."

make build-tests BUILD=build-asan CMAKE_FLAGS="-DFERRULE_WERROR=ON -DFERRULE_SANITIZE=address,undefined"
# OpenVINO opens a library with RTLD_DEEPBIND, at which ASan ends the process, so it must not be found.
unset VIRTUAL_ENV CONDA_PREFIX
export UBSAN_OPTIONS=print_stacktrace=1
ctest --test-dir build-asan --parallel "$(nproc)" --output-on-failure
(($#)) || exit 0

# Python is not built with ASan, so its runtime is preloaded, with the C++ library whose exceptions it intercepts.
# Python does not free everything at exit, so leaks are left to the C tests.
runtimes="$("${CC:-cc}" -print-file-name=libasan.so) $("${CC:-cc}" -print-file-name=libstdc++.so.6)"
LD_PRELOAD=$runtimes ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONPATH=build-asan/python \
    FERRULE_OPENVINO_LIBRARY=/dev/null ORT_DISABLE_TELEMETRY=1 \
    .venv/bin/python -m pytest --capture=sys -k 'not openvino and not cuda' "$@"
