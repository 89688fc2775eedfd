#!/usr/bin/env bash
# Builds the package and runs the tests. Arguments go to pytest: try `-k gather`, or `--long`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare pytest expecttest hypothesis
cd "$root"
exec "$python" -m pytest "$@"
