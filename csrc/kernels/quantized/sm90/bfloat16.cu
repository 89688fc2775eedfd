#include "kernels/quantized/sm90/packed_job.cuh"

namespace gpuops::kernels::sm90 {

template void multiply_packed<BFloat16>(const PackedLaunch& launch);

}  // namespace gpuops::kernels::sm90
