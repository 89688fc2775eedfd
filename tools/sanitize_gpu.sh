#!/usr/bin/env bash
# Runs every CUDA kernel under compute-sanitizer. Arguments name its tools; the default is all four.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not on PATH" >&2; exit 1; }
prepare pytest expecttest hypothesis
cd "$root"
"$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch sees no GPU")'

# Without the caching allocator, each tensor's ends are the ends of an allocation.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
checks=("$@") runs=()
((${#checks[@]})) || checks=(memcheck racecheck initcheck synccheck)
mkdir -p build
for check in "${checks[@]}"; do
  # initcheck must also see PyTorch's kernels, which write the inputs. It does not see the writes of
  # TMA, so it would take a result that is read back for unwritten, as a layer reads its own. It
  # takes a shorter cp.async for one of 16 bytes, which would reach into a copy's padding.
  # Stream-K waits on flags that nothing has written yet.
  tests="not musa"
  [[ $check == initcheck ]] && tests+=" and not (sm90_layers or sm80_padded or sm90_stream_k)"
  # racecheck does not see that bar.arrive hands shared memory from one warp to the next: it
  # reports the same hazard on a kernel that does nothing else.
  [[ $check == racecheck ]] && tests+=" and not decoding_in_order"
  [[ $check == initcheck ]] && ours=(--check-api-memory-access no) || ours=(--kernel-name kns=gpuops)
  # The quantised tiles overflow the table of barriers that synccheck makes by itself.
  [[ $check == synccheck ]] && ours+=(--num-cuda-barriers 1024)
  compute-sanitizer --tool "$check" "${ours[@]}" --error-exitcode 1 --print-limit 20 --show-backtrace device \
    "$python" -m pytest -q -p no:cacheprovider test/kernels/test_every_kernel.py -k "$tests" \
    >"build/$check.log" 2>&1 &
  runs+=($!)
done

status=0
for i in "${!checks[@]}"; do
  wait "${runs[i]}" || status=1
  echo "${checks[i]}: $(tail -n 2 "build/${checks[i]}.log" | tr '\n' ' ')(build/${checks[i]}.log)"
done
exit $status
