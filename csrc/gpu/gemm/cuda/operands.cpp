#include "gpu/gemm/cuda/operands.h"

#include "kernels/gemm/sm90/launch.h"
#include "ops/call.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {
namespace {

// Lays `operand` out densely, with padded rows. Returns the number of values in one part.
int64_t lay_out_padded(Operand& operand) {
  // Long rows start on cache lines, so that a box touches as few as possible.
  const int64_t length = operand.is_k_major ? operand.k : operand.lines;
  operand.pitch = round_up(length, length >= 512 ? 64 : kPaddedRowUnit);
  int64_t values = operand.pitch * (operand.is_k_major ? operand.lines : operand.k);
  for (size_t axis = 0; axis < kBatchAxes; ++axis) {
    if (operand.batch_stride[axis] == 0) continue;
    operand.batch_stride[axis] = values;
    values *= operand.batch_size[axis];
  }
  return values;
}

void copy_padded(const Operand& to, const Matrix& from, const int64_t (&batch_stride)[kBatchAxes],
                 const Queue& queue) {
  const int64_t sizes[] = {batch_stride[1] ? to.batch_size[1] : 1,
                           batch_stride[0] ? to.batch_size[0] : 1, to.lines, to.k};
  const int64_t to_strides[] = {to.batch_stride[1], to.batch_stride[0],
                                to.is_k_major ? to.pitch : 1, to.is_k_major ? 1 : to.pitch};
  const int64_t from_strides[] = {batch_stride[1], batch_stride[0], from.row_stride,
                                  from.column_stride};
  run(CopyJob{CopyDirection::kConcat,
              2,
              to.data,
              sizes,
              to_strides,
              4,
              0,
              {{from.data, sizes[0], from_strides, 4}}},
      queue);
}

bool is_readable(const GroupedGemm& job, GemmOperand which) {
  return is_half(job.gemm.dtypes[kA]) && has_aligned_rows(job.gemm, which, job.rows_of(which));
}

}  // namespace

uint32_t* Preparation::repair_flag() {
  if (dtype_ != DType::kFloat32) return nullptr;
  auto* const flag = reinterpret_cast<uint32_t*>(allocate(sizeof(uint32_t)));
  if constexpr (kernels::kHasSm90) kernels::sm90::clear_flag(flag, queue_.stream);
  return flag;
}

Operand Preparation::operand(const GemmLaunch& gemm, GemmOperand which) {
  const Matrix lines = lines_of(gemm, which);
  const int64_t batch_stride[] = {gemm.batch_stride[0][which], gemm.batch_stride[1][which]};
  const bool is_k_major = is_read_k_major(gemm, which);
  Operand operand{lines.data,
                  which == kA ? gemm.m : gemm.n,
                  gemm.k,
                  is_k_major,
                  is_k_major ? lines.row_stride : lines.column_stride,
                  0,
                  {gemm.batch_size[0], gemm.batch_size[1]},
                  {batch_stride[0], batch_stride[1]}};
  const bool is_in_place = is_half(gemm.dtypes[kA]) &&
                           has_aligned_rows(gemm, which, is_k_major ? lines : lines.transposed());
  return is_in_place ? operand : copy_of(operand, lines);
}

Operand Preparation::rows(const GroupedGemm& job, GemmOperand which) {
  const Matrix rows = job.rows_of(which);
  Operand operand{
      rows.data, job.stored_rows(which), job.width_of(which), true, rows.row_stride, 0, {1, 1}, {}};
  if (!is_readable(job, which)) operand = copy_of(operand, rows);
  if (job.groups_along_k) {
    std::swap(operand.lines, operand.k);
    operand.is_k_major = false;
  }
  return operand;
}

void Preparation::gather_if_quicker(GroupedGemm& job) {
  const bool saves_copying =
      !is_readable(job, job.picked) && job.stored_rows(job.picked) > 2 * job.groups.rows();
  const bool frees_tma = queue_.chip.family == GemmFamily::kSm90 && gains_from_gathering_first(job);
  if (saves_copying || frees_tma) gather(job);
}

void Preparation::gather(GroupedGemm& job) {
  const int64_t count = job.groups.rows(), bytes = bytes_of(dtype_),
                width = job.width_of(job.picked), pitch = round_up(width, kPaddedRowUnit);
  const Matrix from = job.rows_of(job.picked), to{allocate(count * pitch * bytes), pitch, 1};
  GatherJob picking{from.data,
                    to.data,
                    job.picker.indices,
                    from.row_stride * bytes,
                    bytes,
                    {{width, {from.column_stride * bytes, 0, bytes}},
                     {count, {0, job.picker.stride, pitch * bytes}}}};
  simplify(picking);
  run(picking, queue_);
  job.gemm.matrix[job.picked] = job.groups_along_k && job.picked == kA ? to.transposed() : to;
  job.picker = {};
}

Operand Preparation::copy_of(Operand operand, const Matrix& lines) {
  const int64_t batch_stride[] = {operand.batch_stride[0], operand.batch_stride[1]};
  const int64_t values = lay_out_padded(operand);
  if (is_half(dtype_)) {
    operand.data = allocate(2 * values);
    copy_padded(operand, lines, batch_stride, queue_);
  } else if constexpr (kernels::kHasSm90) {
    note_kernel("split_bf16x3");
    operand.data = allocate(2 * values * kBf16x3Parts);
    operand.part_stride = values;
    kernels::sm90::split_bf16x3(lines, batch_stride, operand, queue_.stream);
  }
  return operand;
}

char* Preparation::partials(const GemmLaunch& gemm, int splits) {
  return splits > 1 ? allocate(partial_bytes(gemm, splits)) : nullptr;
}

char* Preparation::allocate(int64_t bytes) {
  return writable(held_.emplace_back(queue_.workspace(bytes)));
}

}  // namespace gpuops::gpu
