#!/usr/bin/env bash
# Tests the CPU kernels, and the portable GPU kernels on the emulated card, under AddressSanitizer
# and UndefinedBehaviorSanitizer. Needs g++. Arguments go to pytest, in place of the default `test`.
set -euo pipefail
cd "$(dirname "$0")/.."

flags="-O1 -g1 -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all"
flags+=" -fno-sanitize-undefined-trap-on-error -D_GLIBCXX_ASSERTIONS"
torch_version=$(python -c 'import torch; print(torch.__version__)')
folder=$PWD/build/sanitized-$(cksum <<<"$torch_version $flags" | cut -d' ' -f1)

# The flags must come last, to override those of setup.py.
mkdir -p "$folder"
printf '#!/bin/sh\nexec g++ "$@" %s\n' "$flags" >"$folder/c++"
chmod +x "$folder/c++"
export CXX=$folder/c++ CUDA_HOME=$folder/no-cuda CUDA_VISIBLE_DEVICES=
export GPUOPS_EMULATOR_FOLDER=$folder/emulator PYTHONPATH=$folder/site

echo "Building in $folder"
rm -rf "$folder/site"
if ! python setup.py build --build-base "$folder" --build-lib "$folder/site" >"$folder/log" 2>&1; then
  cat "$folder/log"
  exit 1
fi
python test/musa -c ''

# ASan must come first, and must find the C++ runtime there to intercept exceptions.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export LD_PRELOAD
# Python never frees everything, and some tests ask for more memory than exists.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
# A report ends the process, so pytest must not hold it back. The emulator's own tests make faults
# on purpose, Inductor would compile with these flags, and ASan keeps freed memory for a while.
# It also slows the import, and the emulated card's package would hide the build for another torch.
left_out='cuda or inductor or does_not_grow or importing_is_quick or another_torch'
python test/musa -m pytest --capture=sys -k "not ($left_out)" \
  --ignore test/musa/test_emulator.py "${@:-test}"
