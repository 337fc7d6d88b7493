#!/usr/bin/env bash
# Fetches ONNX Runtime's C headers from conda-forge into .deps, where CMake looks for them. Only tests use them, to
# check our own declarations, so a failure is fatal only with FERRULE_REQUIRE_BACKENDS=1.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=.deps/onnxruntime
[[ -d $prefix/include/onnxruntime ]] && exit 0

fetch=(micromamba create -q -y -p "./$prefix" -c conda-forge --no-deps 'onnxruntime-cpp=1.24.2=*cpu*')
if command -v micromamba >/dev/null; then
    echo "Installing ONNX Runtime's headers into $prefix"
    "${fetch[@]}" && exit 0
fi
printf "Some tests need ONNX Runtime's headers. Unless your system has them, get them with:\n\n   " >&2
printf ' %q' "${fetch[@]}" >&2
printf '\n\n' >&2
[[ ${FERRULE_REQUIRE_BACKENDS:-} != 1 ]]
