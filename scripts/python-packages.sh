#!/usr/bin/env bash
# Usage: python-packages.sh VENV REQUIREMENTS
# Makes the virtual environment if need be, and installs the requirements unless it already has that very list.
set -euo pipefail

venv=$1
requirements=$2
installed=$venv/installed/${requirements//\//-}
cmp -s "$requirements" "$installed" && exit 0

echo "Installing $requirements into $venv"
if ! { [[ -x $venv/bin/pip ]] || python3 -m venv "$venv"; } || ! "$venv/bin/pip" install -q --no-compile -r "$requirements"; then
    printf 'That failed. With Python 3.11 or later and a package index in reach, run this, then try again:\n\n' >&2
    printf '    python3 -m venv %s && %s/bin/pip install -r %s\n\n' "$venv" "$venv" "$requirements" >&2
    exit 1
fi
mkdir -p "$venv/installed"
cp "$requirements" "$installed"
