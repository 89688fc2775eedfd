#!/usr/bin/env bash
# Compiles every CUDA file without a GPU or a CUDA build of torch. Arguments go to nvcc: with
# `-Xptxas -v`, it reports registers and spills.
set -euo pipefail
cd "$(dirname "$0")/.."
objects=$(mktemp -d)
trap 'rm -r "$objects"' EXIT

for file in $(find csrc -name '*.cu'); do
  [[ $file == */hopper/* ]] && chip=90a || chip=80
  echo "-gencode=arch=compute_$chip,code=sm_$chip $file -o $objects/${file//\//_}.o"
done | xargs -L 1 -P "$(nproc)" nvcc -std=c++17 -O3 -Icsrc -Werror all-warnings -c "$@"

# The host files that only a CUDA build has, as one source, as setup.py compiles them.
torch=$("${PYTHON:-python3}" -c 'import torch; print(torch.__path__[0])')
printf '#include "%s"\n' csrc/gpu/hopper/*.cpp csrc/cuda/*.cpp >"$objects/host.cpp"
nvcc -std=c++20 -I. -Icsrc -isystem "$torch/include" -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE \
  -c "$objects/host.cpp" -o "$objects/host.o"
echo "Every CUDA file compiles."
