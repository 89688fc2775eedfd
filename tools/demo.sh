#!/usr/bin/env bash
# Builds the package, trains a small language model on TEXT_FILE, and times the operators, an
# unmodified model, and the layers for recommenders and language models.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
text=${1:-$root/README.md}
if (($# > 1)) || [[ ! -f $text ]]; then
  echo "usage: tools/demo.sh [TEXT_FILE]${1:+, where TEXT_FILE is one existing file}" >&2
  exit 2
fi
prepare
"$python" "$root/examples/byte_model.py" "$text"

show() {
  printf '\n%s\n' "$1"
  "$python" "$root/tools/benchmark.py" --brief "${@:2}"
}
show "Operators, beside PyTorch's fastest way:" "split rgb" "concat transposed" "vstack 4096" \
  "gather 16 wide" "scatter graph" "matmul bert bias"
show "An unmodified model after accelerate(), beside itself as it was:" --suite unmodified recommender
show "A recommender's step with 26 sparse tables:" --suite tables "one call"
show "A language model's head and loss, with its prompts masked:" --suite loss "half ignored"
show "One token against a 4-bit weight, beside the fastest plain or 4-bit peer:" \
  --suite quantized "int4 1 row"
