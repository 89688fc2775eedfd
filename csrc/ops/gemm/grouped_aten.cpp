#include "ops/gemm/grouped_aten.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/searchsorted.h>

#include "base/integer.h"
#include "ops/diagnostics.h"
#include "ops/operators.h"

namespace gpuops {
namespace {

// Groups cut into bands as tall as the mean group. Whatever the offsets are, there are then at most
// twice as many bands as groups, so the host knows every shape.
struct Bands {
  at::Tensor group;      // [bands]; past the last group for a spare band
  at::Tensor positions;  // [bands, height]; -1 past the end of the group

  explicit Bands(const GroupedRows& rows) {
    note_kernel("aten");
    const int64_t groups = rows.offsets.size(0), height = ceil_div(rows.count(), groups);
    const at::Tensor ends = rows.offsets.to(at::kLong);
    const auto count_to = [&](int64_t end) { return at::arange(end, ends.options()); };
    const at::Tensor starts = pick(ends, count_to(groups).sub(1));
    const at::Tensor counts = ends.sub(starts).add(height - 1).div(height, "floor");
    const at::Tensor band_ends = counts.cumsum(0);
    const at::Tensor band = count_to(groups + (rows.count() - 1) / height);
    group = at::searchsorted(band_ends, band, /*out_int32=*/false, /*right=*/true);
    const at::Tensor first =
        pick(starts.sub(band_ends.sub(counts), height), group).add(band, height);
    positions = first.unsqueeze(1).add(count_to(height));
    positions.masked_fill_(positions.ge(pick(ends, group).unsqueeze(1)), -1);
  }

  static at::Tensor pick(const at::Tensor& values, const at::Tensor& index) {
    return dispatch<Gather>(values, index, 0, 0, "pad");
  }

  at::Tensor rows_of(const GroupedRows& rows) const {
    if (!rows.index.defined()) return pick(rows.x, positions);
    const at::Tensor index =
        pick(rows.index.to(at::kLong), positions).masked_fill_(positions.lt(0), rows.x.size(0));
    return dispatch<Gather>(rows.x, index, 0, 0, rows.mode == "pad" ? "pad" : "zero");
  }
};

at::Tensor picked_rows(const GroupedRows& rows) {
  if (!rows.index.defined()) return rows.x;
  return dispatch<Gather>(rows.x, rows.index, 0, 0, rows.mode == "pad" ? "pad" : "zero");
}

at::Tensor grouped_mm(const at::Tensor& a, const at::Tensor& b, const at::Tensor& offsets) {
  note_kernel("aten"), note_kernel("grouped_mm");
  return at::_grouped_mm(a, b, offsets.to(at::kInt).contiguous());
}

}  // namespace

at::Tensor multiply_with_grouped_mm(const GroupedRows& rows, const at::Tensor& weight) {
  return grouped_mm(picked_rows(rows), weight, rows.offsets);
}

at::Tensor sum_outer_products_with_grouped_mm(const GroupedRows& rows, const at::Tensor& y,
                                              bool transpose) {
  const at::Tensor x = picked_rows(rows), &ends = rows.offsets;
  at::Tensor sums = transpose ? grouped_mm(y.mT(), x, ends) : grouped_mm(x.mT(), y, ends);
  // On 10.x it leaves the sums of an empty group unwritten.
  const at::Tensor is_empty = ends.diff(1, 0, ends.new_zeros({1})).eq(0);
  return sums.masked_fill_(is_empty.view({-1, 1, 1}), 0);
}

at::Tensor multiply_groups_in_bands(const GroupedRows& rows, const at::Tensor& weight,
                                    const at::Tensor& bias) {
  const Bands bands(rows);
  const at::Tensor left = bands.rows_of(rows), right = Bands::pick(weight, bands.group);
  const at::Tensor products =
      bias.defined() ? at::baddbmm(Bands::pick(bias, bands.group).unsqueeze(1), left, right)
                     : at::bmm(left, right);
  return dispatch<ScatterSum>(products, bands.positions, rows.count(), 0, 0, "pad");
}

at::Tensor sum_outer_products_in_bands(const GroupedRows& rows, const at::Tensor& y,
                                       bool transpose) {
  const Bands bands(rows);
  // In a half type, each band's share of a sum would be rounded. On CUDA we accept that, as PyTorch
  // does for cuBLAS's split K, because float32 would leave the tensor cores.
  const auto dtype = y.is_cuda() ? y.scalar_type() : at::toOpMathType(y.scalar_type());
  const at::Tensor left = bands.rows_of(rows).to(dtype);
  const at::Tensor right = Bands::pick(y, bands.positions).to(dtype);
  const at::Tensor products = transpose ? at::bmm(right.mT(), left) : at::bmm(left.mT(), right);
  return dispatch<ScatterSum>(products, bands.group, rows.offsets.size(0), 0, 0, "pad")
      .to(y.scalar_type());
}

}  // namespace gpuops
