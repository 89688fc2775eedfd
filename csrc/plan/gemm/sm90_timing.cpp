#include "plan/gemm/sm90_timing.h"

#include <cmath>

namespace gpuops {
namespace {

// Several limits together: the largest, and somewhat more when others are close to it. The more
// squarings, the less.
template <int Squarings>
double soft_maximum(std::initializer_list<double> limits) {
  double sum = 0;
  for (double limit : limits) {
    for (int i = 0; i < Squarings; ++i) limit *= limit;
    sum += limit;
  }
  for (int i = 0; i < Squarings; ++i) sum = std::sqrt(sum);
  return sum;
}

// An operand that TMA cannot read is copied to aligned rows first.
bool straddles_lines(const GemmLaunch& gemm, GemmOperand which) {
  const uint64_t alignment = alignment_of(gemm, which);
  return is_half(gemm.dtypes[kA]) && alignment >= kWidestWord && alignment < 128;
}

}  // namespace

uint64_t alignment_of(const GemmLaunch& gemm, GemmOperand which) {
  const Matrix& matrix = gemm.matrix[which];
  if (matrix.row_stride != 1 && matrix.column_stride != 1) return 1;
  const uint64_t pitch = matrix.column_stride == 1 ? matrix.row_stride : matrix.column_stride;
  const uint64_t strides = pitch | gemm.batch_stride[0][which] | gemm.batch_stride[1][which];
  const uint64_t bits = address_of(matrix.data) | strides * bytes_of(gemm.dtypes[which]) | 128;
  return bits & (0 - bits);
}

double values_in(const GemmLaunch& gemm, GemmOperand which) {
  double values =
      which == kA ? double(gemm.m) * gemm.k : double(gemm.n) * (which == kB ? gemm.k : gemm.m);
  for (size_t axis = 0; axis < kBatchAxes; ++axis) {
    if (gemm.batch_stride[axis][which] != 0) values *= gemm.batch_size[axis];
  }
  return values;
}

double products_in(const GemmLaunch& gemm) {
  return double(gemm.m) * gemm.n * gemm.k * gemm.batch();
}

double least_cublas_time(const GemmLaunch& gemm, bool allows_tf32, const Chip& chip) {
  constexpr int64_t kLongK = 256;  // from here on, it may split K
  const CublasCosts& costs = chip.tuning->cublas;
  const double time = costs.launch + costs.per_k * std::min(gemm.k, kLongK);
  if (gemm.dtypes[kA] != DType::kFloat32 || allows_tf32) return time;
  return time + costs.per_float_product * products_in(gemm) +
         costs.per_float_value * (values_in(gemm, kA) + values_in(gemm, kB) + values_in(gemm, kC));
}

Sm90Timing::Sm90Timing(const GemmLaunch& gemm, Activation activation, const Chip& chip)
    : gemm_(gemm),
      activation_(activation),
      chip_(chip),
      costs_(chip.tuning->sm90),
      values_{values_in(gemm, kA), values_in(gemm, kB), 0, values_in(gemm, kC)},
      line_weight_{straddles_lines(gemm, kA) ? costs_.straddling_line : 1,
                   straddles_lines(gemm, kB) ? costs_.straddling_line : 1} {}

double Sm90Timing::step(const Sm90Plan& plan, double active_blocks, double blocks_on_sm) const {
  constexpr double kSharedLines = 1800, kMaxStages = 16;
  const bool is_float = !is_half(gemm_.dtypes[kA]);
  const double parts = is_float ? kBf16x3Parts : 1, products = is_float ? 6 : 1;
  const double rows = plan.rows(), columns = plan.columns;
  const double a_lines = std::min<double>(rows, plan.is_swapped ? gemm_.n : gemm_.m);
  const double b_lines = std::min<double>(columns, plan.is_swapped ? gemm_.m : gemm_.n);
  const auto cached = [&](double lines, GemmOperand which, double sharers) {
    return lines * line_weight_[which] * (1 + costs_.multicast_line * (sharers - 1)) / sharers;
  };
  const double from_l2 = parts * active_blocks *
                         (cached(a_lines, plan.is_swapped ? kB : kA, plan.cluster_columns) +
                          cached(b_lines, plan.is_swapped ? kA : kB, plan.cluster_rows));
  const double through_shared = products * rows / 64 * (64 + columns) + parts * (a_lines + b_lines);
  const double readers = std::min<double>(
      std::max(plan.tiles_m / plan.cluster_rows, plan.tiles_n / plan.cluster_columns),
      active_blocks / plan.splits / plan.sharers());
  const double stages =
      std::min(std::floor(kSharedLines / blocks_on_sm / (a_lines + columns)), kMaxStages);
  return soft_maximum<3>({products * rows * columns * costs_.step_per_sum,
                          costs_.shortest_step / blocks_on_sm,
                          through_shared * costs_.step_per_shared_line,
                          from_l2 * costs_.step_per_cached_line, readers * costs_.step_per_reader,
                          parts * costs_.load_latency / stages / blocks_on_sm}) +
         from_l2 * costs_.power_per_cached_line;
}

double Sm90Timing::store(const Sm90Plan& plan) const {
  const bool is_fused = !activation_.is_none();
  const double per_sum = !plan.is_swapped ? is_fused ? costs_.per_fused_sum : costs_.per_stored_sum
                         : activation_.is_gated || plan.splits > 1 ? costs_.per_staged_sum
                                                                   : costs_.per_swapped_sum;
  return costs_.per_tile +
         double(plan.rows()) * plan.columns *
             (per_sum + (is_fused && !activation_.is_gated) * costs_.per_ungated_sum);
}

double Sm90Timing::launch(const Sm90Plan& plan) const {
  const double taken = std::min(double(plan.blocks) / chip_.sm_count, 1.0);
  const double crowding = (taken > 0.5) * costs_.crowded_launch + taken * costs_.launch_on_all_sms;
  const double summing =
      plan.splits == 1 ? 0
      : plan.is_swapped
          ? costs_.cluster_sum + plan.splits * costs_.per_split_in_cluster
          : costs_.split_launch + 4 * plan.splits * values_[kC] * costs_.per_partial_byte;
  return costs_.launch + costs_.launch_per_line * (plan.rows() + plan.columns) +
         (plan.sharers() > 1) * costs_.cluster_launch + crowding + summing;
}

double Sm90Timing::of(const Sm90Plan& plan) const {
  constexpr double kFullTile = 128 * 256;
  const int64_t work = plan.tiles_m * plan.tiles_n * gemm_.batch() * plan.splits;
  const int64_t wave = blocks_in_wave(plan.cluster(), chip_);
  const double waves = ceil_div(work, wave), blocks_on_sm = ceil_div(plan.blocks, wave);
  const double idle_waves = waves - double(work) / chip_.sm_count;
  const double spared =
      idle_waves * costs_.power_of_idle_sm * plan.rows() * plan.columns / kFullTile;
  const double steps = ceil_div(ceil_div(gemm_.k, kBlockK), plan.splits), storing = store(plan);
  const double exposed = kSm90Tiles[plan.tile].shape.is_ping_pong ? costs_.ping_pong_store
                         : blocks_on_sm > 1                       ? costs_.paired_store
                                                                  : 1;
  const double computing =
      (waves - spared) * steps * step(plan, work / waves, std::min(blocks_on_sm, 2.0)) +
      (waves - 1) * storing * exposed;

  const int64_t b_readers =
      plan.is_swapped ? plan.tiles_n / plan.cluster_columns : plan.tiles_m / plan.cluster_rows;
  const double read = values_[kA] + values_[kB] * (1 + costs_.reread_byte * std::log2(b_readers));
  const double bytes = read * 2 * (is_half(gemm_.dtypes[kA]) ? 1 : kBf16x3Parts) +
                       values_[kC] * bytes_of(gemm_.dtypes[kC]) * costs_.result_byte;
  return launch(plan) + soft_maximum<2>({computing, bytes * costs_.per_memory_byte}) + storing;
}

double activation_time(const GemmLaunch& gemm, Activation activation, int sum_bytes,
                       const Chip& chip) {
  const Sm90Costs& costs = chip.tuning->sm90;
  // The sums are written, beyond a half type's two bytes, and read.
  const double bytes = (sum_bytes - 2) + sum_bytes + 2.0 / activation.halves();
  return costs.launch + bytes * values_in(gemm, kC) * costs.per_memory_byte;
}

}  // namespace gpuops
