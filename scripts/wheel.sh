#!/usr/bin/env bash
# Builds the sdist in dist/, and the wheel from that. auditwheel copies the libraries that it links into ferrule/lib,
# under names that cannot clash with the system's, and gives it the oldest manylinux tag that fits.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/system-packages.sh build python
scripts/python-packages.sh .venv scripts/wheel-requirements.txt

# The sdist is built elsewhere, so it is told where CUDA's headers are.
scripts/cuda-headers.sh
[[ -d .deps/cuda ]] && export CUDA_HOME=$PWD/.deps/cuda

built=$(mktemp -d)
trap 'rm -rf "$built"' EXIT
.venv/bin/python -m build --quiet --outdir "$built"
mkdir -p dist
rm -f dist/ferrule-*
PATH=$PWD/.venv/bin:$PATH auditwheel repair --lib-sdir /lib --wheel-dir dist "$built"/*.whl
mv "$built"/*.tar.gz dist
ls dist/ferrule-*
