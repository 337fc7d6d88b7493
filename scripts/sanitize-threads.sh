#!/usr/bin/env bash
# Builds with ThreadSanitizer in build-tsan, and runs the C tests that use threads.
set -euo pipefail
cd "$(dirname "$0")/.."

tests=(test_admission test_threads test_pool test_requests test_cache_policy test_cache_storage test_generator)
scripts/system-packages.sh build test
cmake -S . -B build-tsan -G Ninja --log-level=WARNING -DFERRULE_SANITIZE=thread -DFERRULE_BUILD_TESTS=ON \
    -DFERRULE_BUILD_PYTHON=OFF
cmake --build build-tsan --parallel "$(nproc)" --target "${tests[@]}"

# ThreadSanitizer cannot start under the widest address randomisation.
launch=()
setarch -R true 2>/dev/null && launch=(setarch -R)
for test in "${tests[@]}"; do
    FERRULE_CACHE_DIR= TSAN_OPTIONS="halt_on_error=1 die_after_fork=0 allocator_may_return_null=1" "${launch[@]}" "build-tsan/$test"
done
