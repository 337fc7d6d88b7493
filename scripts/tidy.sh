#!/usr/bin/env bash
# Usage: tidy.sh BUILD JOBS
# Runs clang-tidy on every C file that the build compiles, and shows only the findings.
set -euo pipefail

build=$1
jobs=$2
echo "clang-tidy -p $build"
sed -n 's/^ *"file": "\(.*\.c\)",\?$/\1/p' "$build/compile_commands.json" | sort -u |
    xargs -d '\n' -n 4 -P "$jobs" clang-tidy --quiet -p "$build" --extra-arg=-Wno-unknown-warning-option 2>&1 |
    sed '/^[0-9]* warnings\? generated\.$/d'
