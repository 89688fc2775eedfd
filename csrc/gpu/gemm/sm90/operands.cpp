#include "gpu/gemm/sm90/operands.h"

#include "ops/call.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu::hopper {
namespace {

using kernels::hopper::Operand;

// Lays `operand` out densely, with padded rows. Returns the number of values in one plane.
int64_t lay_out_padded(Operand& operand) {
  // Long rows start on cache lines, so that a box touches as few as possible.
  const int64_t length = operand.is_deep ? operand.depth : operand.lines;
  operand.pitch = round_up(length, length >= 512 ? 64 : kPaddedRowUnit);
  int64_t values = operand.pitch * (operand.is_deep ? operand.lines : operand.depth);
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
                           batch_stride[0] ? to.batch_size[0] : 1, to.lines, to.depth};
  const int64_t to_strides[] = {to.batch_stride[1], to.batch_stride[0], to.is_deep ? to.pitch : 1,
                                to.is_deep ? 1 : to.pitch};
  const int64_t from_strides[] = {batch_stride[1], batch_stride[0], from.row_stride,
                                  from.column_stride};
  copy({CopyDirection::kConcat,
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
  return is_half(job.gemm.number) && has_aligned_rows(job.gemm, which, job.rows_of(which));
}

}  // namespace

Preparation::Preparation(Number number, const Queue& queue) : number_(number), queue_(queue) {
  if (number != Number::kFloat32) return;
  out_of_range_ = reinterpret_cast<uint32_t*>(allocate(sizeof(uint32_t)));
  kernels::hopper::clear_flag(out_of_range_, queue.stream);
}

Operand Preparation::operand(const GemmLaunch& gemm, GemmOperand which) {
  const Matrix lines = lines_of(gemm, which);
  const int64_t batch_stride[] = {gemm.batch_stride[0][which], gemm.batch_stride[1][which]};
  const bool is_deep = has_aligned_rows(gemm, which, lines);
  Operand operand{lines.data,
                  which == kA ? gemm.m : gemm.n,
                  gemm.k,
                  is_deep,
                  is_deep ? lines.row_stride : lines.column_stride,
                  0,
                  {gemm.batch_size[0], gemm.batch_size[1]},
                  {batch_stride[0], batch_stride[1]}};
  if (is_half(gemm.number) && (is_deep || has_aligned_rows(gemm, which, lines.transposed()))) {
    return operand;
  }
  // The copy's rows follow the source, unless they would be mostly padding.
  constexpr int64_t kShortestRow = 24;
  operand.is_deep = lines.row_stride != 1 || lines.column_stride == 1;
  if ((operand.is_deep ? operand.depth : operand.lines) < kShortestRow) {
    operand.is_deep = operand.depth >= operand.lines;
  }
  return copy_of(operand, lines);
}

Operand Preparation::rows(const GroupedGemm& job, GemmOperand which) {
  const Matrix rows = job.rows_of(which);
  Operand operand{
      rows.data, job.stored_rows(which), job.width_of(which), true, rows.row_stride, 0, {1, 1}, {}};
  if (!is_readable(job, which)) operand = copy_of(operand, rows);
  if (job.cuts_depth) {
    std::swap(operand.lines, operand.depth);
    operand.is_deep = false;
  }
  return operand;
}

void Preparation::gather_if_quicker(GroupedGemm& job) {
  const int64_t count = job.groups.rows();
  const bool saves_copying =
      !is_readable(job, job.picked) && job.stored_rows(job.picked) > 2 * count;
  if (!saves_copying && !gains_from_gathering_first(job)) return;
  const int64_t bytes = bytes_of(number_), width = job.width_of(job.picked),
                pitch = round_up(width, kPaddedRowUnit);
  const Matrix from = job.rows_of(job.picked), to{allocate(count * pitch * bytes), pitch, 1};
  GatherJob picking{from.data,
                    to.data,
                    job.picker.indices,
                    from.row_stride * bytes,
                    bytes,
                    {{width, {from.column_stride * bytes, 0, bytes}},
                     {count, {0, job.picker.stride, pitch * bytes}}}};
  simplify(picking);
  gather(picking, queue_);
  job.gemm.matrix[job.picked] = job.cuts_depth && job.picked == kA ? to.transposed() : to;
  job.picker = {};
}

Operand Preparation::copy_of(Operand operand, const Matrix& lines) {
  const int64_t batch_stride[] = {operand.batch_stride[0], operand.batch_stride[1]};
  const int64_t values = lay_out_padded(operand);
  if (is_half(number_)) {
    operand.data = allocate(2 * values);
    copy_padded(operand, lines, batch_stride, queue_);
  } else {
    note_kernel("split_planes");
    operand.data = allocate(2 * values * kFloatPlanes);
    operand.plane_stride = values;
    kernels::hopper::split_into_planes(lines, batch_stride, operand, queue_.stream);
  }
  return operand;
}

kernels::hopper::Scratch Preparation::scratch(const GemmLaunch& gemm, int splits) {
  return {splits > 1 ? allocate(partial_bytes(gemm, splits)) : nullptr, out_of_range_};
}

char* Preparation::allocate(int64_t bytes) {
  return writable(held_.emplace_back(queue_.workspace(bytes)));
}

}  // namespace gpuops::gpu::hopper
