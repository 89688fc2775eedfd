#include <cudaTypedefs.h>

#include "kernels/gemm/sm90/tensor_map.cuh"

namespace gpuops::kernels::sm90 {
namespace {

// Asking the runtime for the driver's function spares linking the driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
  check_status(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault, &found));
#else
  check_status(
      cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, &found));
#endif
  if (found != cudaDriverEntryPointSuccess) {
    throw std::runtime_error("gpuops: the Hopper kernels need a driver for CUDA 12 or later");
  }
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// Boxes are 64 values by `box_rows`. What lies outside the tensor reads as zero and is not written.
CUtensorMap encode(const Operand& operand, int box_rows, bool is_streamed = false) {
  static const auto encoder = find_encoder();
  cuuint64_t sizes[5] = {cuuint64_t(operand.is_k_major ? operand.k : operand.lines),
                         cuuint64_t(operand.is_k_major ? operand.lines : operand.k), kBf16x3Parts,
                         cuuint64_t(operand.batch_size[0]), cuuint64_t(operand.batch_size[1])};
  cuuint64_t strides[4] = {cuuint64_t(2 * operand.pitch), cuuint64_t(2 * operand.part_stride),
                           cuuint64_t(2 * operand.batch_stride[0]),
                           cuuint64_t(2 * operand.batch_stride[1])};
  for (int d = 1; d < 5; ++d) {
    if (strides[d - 1] == 0 || sizes[d] == 1) sizes[d] = 1, strides[d - 1] = kWidestWord;
  }
  const cuuint32_t box[5] = {64, cuuint32_t(box_rows), 1, 1, 1}, steps[5] = {1, 1, 1, 1, 1};

  CUtensorMap map;
  const auto attempt = [&] {
    return encoder(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, operand.data, sizes, strides, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        is_streamed ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has not yet called the runtime, such as autograd's, has no context.
    int device = 0;
    check_status(cudaGetDevice(&device));
    check_status(cudaSetDevice(device));
    status = attempt();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("gpuops: the driver refused a tensor map of " +
                             std::to_string(sizes[1]) + " x " + std::to_string(sizes[0]) +
                             " with error " + std::to_string(status));
  }
  return map;
}

}  // namespace

MappedOperand MappedOperand::of(const Operand& operand, int box_lines, bool is_streamed) {
  return {
      encode(operand, operand.is_k_major ? box_lines : kBlockK, is_streamed && operand.is_k_major),
      operand.is_k_major,
      {operand.batch_stride[0] != 0, operand.batch_stride[1] != 0}};
}

MappedResult MappedResult::of(const GemmLaunch& gemm, int box_rows) {
  const Matrix& c = gemm.matrix[kC];
  // TMA writes whole 16-byte words, even where that passes the end of a row.
  if (!has_vector_result(gemm)) return {};
  return {encode({c.data,
                  gemm.m,
                  gemm.n,
                  true,
                  c.row_stride,
                  0,
                  {gemm.batch_size[0], gemm.batch_size[1]},
                  {gemm.batch_stride[0][kC], gemm.batch_stride[1][kC]}},
                 box_rows),
          true};
}

}  // namespace gpuops::kernels::sm90
