#!/usr/bin/env bash
# Usage: fuzz.sh RUNS|SECONDSs [NAME...]
# Builds the fuzzers in build-fuzz, under ASan and UBSan, and runs each on its seeds and then for that many mutations,
# or seconds. What they learn is kept in build-fuzz/corpus, and an input that fails is written to build-fuzz/found.
set -euo pipefail
cd "$(dirname "$0")/.."

budget=${1:?how long: a number of runs, or of seconds followed by s}
shift
(($#)) || set -- onnx run arrays bundle cache
build=build-fuzz

scripts/system-packages.sh build fuzz
cmake -S . -B $build -G Ninja --log-level=WARNING -DCMAKE_C_COMPILER=clang -DFERRULE_FUZZ=ON \
    -DFERRULE_SANITIZE=address,undefined -DFERRULE_BUILD_PYTHON=OFF
cmake --build $build --target fuzzers --parallel "$(nproc)"
if [[ ! -d $build/seeds ]]; then
    [[ -f build/test_base ]] || make build-tests
    PYTHONPATH=build/python ORT_DISABLE_TELEMETRY=1 .venv/bin/python tests/fuzz/seeds.py $build/seeds
fi

export ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=512:quarantine_size_mb=64
export UBSAN_OPTIONS=print_stacktrace=1
for name in "$@"; do
    seeds=$build/seeds/$name
    mkdir -p "$build/corpus/$name" $build/found
    if [[ $budget == *s ]]; then
        limit=("-max_total_time=${budget%s}")
    else
        limit=(-seed=1 "-runs=$((budget + $(find "$seeds" -type f | wc -l)))")
    fi
    echo "fuzzing $name"
    FUZZ_SEEDS=$seeds "$build/fuzz_$name" "${limit[@]}" -timeout=60 -rss_limit_mb=4096 -malloc_limit_mb=1000000 \
        "-artifact_prefix=$build/found/$name-" "$build/corpus/$name" "$seeds" >"$build/$name.log" 2>&1 ||
        { tail -n 60 "$build/$name.log"; exit 1; }
    tail -n 2 "$build/$name.log"
done
