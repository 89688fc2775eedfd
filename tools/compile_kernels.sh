#!/usr/bin/env bash
# Compiles every CUDA file without a GPU or a CUDA build of torch, with $NVCC or nvcc. Fails if wgmma
# instructions are serialised, or if a tensor-core kernel spills. `--sm90` compiles only those
# kernels, and `--every-card` compiles the others for each generation, not only for 8.0. Other
# arguments go to nvcc: with `-Xptxas -v`, it reports registers and spills.
set -euo pipefail
cd "$(dirname "$0")/.."
nvcc=${NVCC:-nvcc} files='*.cu' architectures=(80)
case ${1:-} in
  --sm90) files='*/sm90/*.cu' && shift ;;
  --every-card) architectures=(75 80 89 90a 100 120) && shift ;;
esac
objects=$(mktemp -d)
trap 'rm -r "$objects"' EXIT

for file in $(find csrc -path "$files"); do
  flags=$(for each in "${architectures[@]}"; do echo -n "-gencode=arch=compute_$each,code=sm_$each "; done)
  [[ $file == */sm90/* ]] && flags="-gencode=arch=compute_90a,code=sm_90a -Xptxas -warn-spills"
  # The skinny kernels spill a few registers from 10.0 on, so only 8.0 holds them to this.
  [[ $file == */gemm/sm80/* || ($file == */sm80/* && ${architectures[*]} == 80) ]] &&
    flags+="-Xptxas -warn-spills"
  # These spill a counter or an address, the first three outside their main loop. That is bounded below.
  [[ $file =~ /(sm90/dense|grouped_rows|head|quantized/sm80/product)\.cu$ ]] && flags=${flags/-warn-spills/-v}
  echo "$flags $file -o $objects/${file//\//_}.o"
done | xargs -L 1 -P "$(nproc)" "$nvcc" -std=c++17 -O3 -Icsrc -Werror all-warnings -c "$@" 2>&1 |
  tee "$objects/log"
# ptxas reports a loss of speed as information, which -Werror lets pass.
if grep -q 'Potential Performance Loss' "$objects/log"; then
  echo "ptxas serialised wgmma instructions, or ignored setmaxnreg." >&2
  exit 1
fi
if (($# == 0)) && grep -oP '\d+(?= bytes spill stores)' "$objects/log" | awk '$1 > 16' | grep -q .; then
  echo "A kernel of dense.cu, grouped_rows.cu, head.cu or quantized/sm80/product.cu spills more than 16 bytes." >&2
  exit 1
fi

if [[ $files == '*.cu' ]]; then
  # The host files of a CUDA build, as one source, as setup.py compiles them.
  torch=$("${PYTHON:-python3}" -c 'import torch; print(torch.__path__[0])')
  printf '#include "%s"\n' $(find csrc/gpu -name '*.cpp') csrc/vendor/cuda/*.cpp >"$objects/host.cpp"
  "$nvcc" -std=c++20 -I. -Icsrc -isystem "$torch/include" \
    -isystem "$torch/include/torch/csrc/api/include" -DC10_CUDA_NO_CMAKE_CONFIGURE_FILE \
    -DGPUOPS_CUDA -DGPUOPS_SM90 -c "$objects/host.cpp" -o "$objects/host.o"
fi
echo "Every file compiles with nvcc $("$nvcc" --version | grep -oP 'release \K[\d.]+')."
