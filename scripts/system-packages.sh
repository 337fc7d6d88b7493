#!/usr/bin/env bash
# Installs the Debian packages that the named groups (build, python, test, arm, fuzz, lint) lack, or prints the command that does.
set -euo pipefail

missing=()

# need PACKAGE PROBE...: the package is missing unless the probe succeeds, wherever it was installed from.
need() {
    local package=$1
    shift
    "$@" >/dev/null 2>&1 || missing+=("$package")
}

has_header() {
    echo "#include <$1>" | "${CC:-cc}" -E -x c -
}

has_library() {
    /sbin/ldconfig -p | grep -F "$1"
}

has_libfuzzer() {
    compgen -G "$(clang -print-resource-dir)/lib/*/libclang_rt.fuzzer*.a"
}

has_python_headers() {
    python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
}

for group in "$@"; do
    case $group in
    build)
        need gcc command -v "${CC:-cc}"
        need libc6-dev has_header stdio.h
        need make command -v make
        need cmake command -v cmake
        need ninja-build command -v ninja
        need pkg-config command -v pkg-config
        need libcjson-dev pkg-config --exists libcjson
        need libxxhash-dev has_header xxhash.h
        need libpcre2-dev pkg-config --exists libpcre2-8
        need libzip-dev pkg-config --exists libzip
        need libpng-dev pkg-config --exists libpng
        need libjpeg-dev pkg-config --exists libjpeg
        need libexif-dev pkg-config --exists libexif
        need opencl-c-headers has_header CL/cl.h
        ;;
    python)
        need python3-dev has_python_headers
        need python3-venv python3 -c 'import ensurepip'
        ;;
    test)
        need g++ command -v c++
        need libcmocka-dev pkg-config --exists cmocka
        need chromium command -v chromium
        need iproute2 command -v ip
        need ocl-icd-libopencl1 has_library libOpenCL.so.1
        need pocl-opencl-icd test -f /etc/OpenCL/vendors/pocl.icd
        need libclblast1 has_library libclblast.so.1
        ;;
    arm)
        need gcc-aarch64-linux-gnu command -v aarch64-linux-gnu-gcc
        need libc6-dev-arm64-cross test -f /usr/aarch64-linux-gnu/include/stdio.h
        need qemu-user command -v qemu-aarch64
        ;;
    fuzz)
        need clang command -v clang
        need libclang-rt-dev has_libfuzzer
        need g++ command -v c++
        need llvm compgen -G '/usr/bin/llvm-symbolizer*'
        ;;
    lint)
        need clang-format command -v clang-format
        need clang-tidy command -v clang-tidy
        ;;
    *)
        echo "$0: there is no group named '$group'" >&2
        exit 2
        ;;
    esac
done
((${#missing[@]})) || exit 0

install=(apt-get install -y --no-install-recommends "${missing[@]}")
if ! command -v apt-get >/dev/null; then
    echo "Install your system's equivalents of these Debian packages, then try again: ${missing[*]}" >&2
    exit 1
elif ((EUID == 0)); then
    as_root=()
elif sudo -n true 2>/dev/null; then
    as_root=(sudo -n)
else
    printf 'Some packages are missing. Run this, then try again:\n\n    sudo apt-get update && sudo %s\n\n' "${install[*]}" >&2
    exit 1
fi
echo "Installing ${missing[*]}"
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive "${install[@]}" -qq
