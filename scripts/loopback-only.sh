#!/usr/bin/env bash
# Runs a command in a network namespace that has only the loopback interface, where the system allows one.
set -euo pipefail

isolated=(unshare --map-root-user --net)
"${isolated[@]}" true 2>/dev/null || exec "$@"
PATH=$PATH:/usr/sbin exec "${isolated[@]}" bash -c 'ip link set lo up && exec "$@"' - "$@"
