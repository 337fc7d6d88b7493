#!/usr/bin/env bash
# Cross-builds the cpu backend for 64-bit Arm in build-arm, and compares its kernels with reference under qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/system-packages.sh build arm
cmake -S tests/arm -B build-arm -G Ninja --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc
cmake --build build-arm --parallel "$(nproc)"
qemu-aarch64 -L /usr/aarch64-linux-gnu build-arm/compare
