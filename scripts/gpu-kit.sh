#!/usr/bin/env bash
# Usage: gpu-kit.sh pack BUILD | gpu-kit.sh is-fresh BUILD
# Packs what `make gpu-check` needs of a build into BUILD/gpu-kit, with no link or path that ties it to this machine;
# or succeeds if that folder was packed from these very sources.
set -euo pipefail
cd "$(dirname "$0")/.."

build=$2
kit=$build/gpu-kit

digest() {
    find include src backends python -type f ! -name '*.pyc' -print0 | LC_ALL=C sort -z | xargs -0 cat | sha256sum
}

if [[ $1 == is-fresh ]]; then
    [[ -f $kit/digest && $(<"$kit/digest") == "$(digest)" ]]
    exit
fi

if [[ ! -d $build/cuda_double ]]; then
    echo "This build has no cuda backend. Run scripts/cuda-headers.sh, then try again." >&2
    exit 1
fi
rm -rf "$kit"
mkdir -p "$kit/lib" "$kit/python/ferrule/bin" "$kit/cuda_double"
cp -L "$build"/python/ferrule/*.{py,so} "$kit/python/ferrule"
cp -L "$build/ferrule" "$kit/python/ferrule/bin"
cp -P "$build"/cuda_double/lib* "$kit/cuda_double"
cp -L "$build/libferrule.so.0" "$kit/lib"
# The other machine may lack these. Its own zlib and OpenSSL are left to serve, since its Python links them too.
ldd "$build/ferrule" | awk '/lib(cjson|pcre2|zip|png|jpeg|exif)/ { print $3 }' | xargs cp -L -t "$kit/lib"
cases=$(.venv/bin/python tests/python/onnx_cases.py)
tar -czf "$kit/onnx-cases.tar.gz" -C "${cases%/*}" "${cases##*/}"
digest >"$kit/digest"
echo "Packed $kit ($(du -sh "$kit" | cut -f1)). Copy it, with the sources, to the machine that has the GPU."
