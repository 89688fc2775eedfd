#!/usr/bin/env bash
# Builds the package, trains a small language model on TEXT_FILE, and times the operators and an
# unmodified model.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
text=${1:-$root/README.md}
if (($# > 1)) || [[ ! -f $text ]]; then
  echo "usage: tools/demo.sh [TEXT_FILE]${1:+, where TEXT_FILE is one existing file}" >&2
  exit 2
fi
prepare
"$python" "$root/examples/byte_model.py" "$text"
echo
"$python" "$root/tools/benchmark.py" --brief "split rgb" "concat transposed" "vstack 4096" \
  "gather 16 wide" "scatter graph" "matmul bert bias"
echo
echo "An unmodified model after accelerate(), beside itself as it was:"
"$python" "$root/tools/benchmark.py" --brief --suite unmodified recommender
