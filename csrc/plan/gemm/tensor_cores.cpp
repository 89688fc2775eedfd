#include "plan/gemm/tensor_cores.h"

namespace gpuops {
namespace {

// Below this K, plain float32 sums are more exact than tensor cores, which round towards zero.
constexpr int64_t kMinBf16x3K = 128;

// Padding can make a narrow row several times as long.
bool padding_fits_workspace(const GroupedGemm& job) {
  const GemmLaunch& gemm = job.gemm;
  const int bytes = bytes_of(gemm.dtypes[kA]),
            copied_bytes = is_half(gemm.dtypes[kA]) ? 2 : 2 * kBf16x3Parts;
  double spare = gemm.is_invariant ? 0 : 8e6;
  for (const GemmOperand which : {kA, kB}) {
    if (which == kB && !job.groups_along_k) continue;
    const int64_t width = job.width_of(which);
    spare += double(job.stored_rows(which)) *
             (2 * bytes * width - copied_bytes * round_up(width, kPaddedRowUnit));
  }
  return spare >= 0;
}

}  // namespace

bool has_aligned_rows(const GemmLaunch& gemm, GemmOperand which, const Matrix& matrix) {
  const uint64_t strides =
      matrix.row_stride | gemm.batch_stride[0][which] | gemm.batch_stride[1][which];
  return matrix.column_stride == 1 && matrix.row_stride > 0 &&
         widest_word(address_of(matrix.data) | strides * bytes_of(gemm.dtypes[which])) ==
             kWidestWord;
}

bool is_read_k_major(const GemmLaunch& gemm, GemmOperand which) {
  const Matrix lines = lines_of(gemm, which);
  if (is_half(gemm.dtypes[kA])) {
    if (has_aligned_rows(gemm, which, lines)) return true;
    if (has_aligned_rows(gemm, which, lines.transposed())) return false;
  }
  // A copy's rows follow the source, unless they would be mostly padding.
  constexpr int64_t kMinRow = 24;
  const int64_t count = which == kA ? gemm.m : gemm.n;
  const bool follows_k = lines.row_stride != 1 || lines.column_stride == 1;
  return (follows_k ? gemm.k : count) < kMinRow ? gemm.k >= count : follows_k;
}

bool has_vector_result(const GemmLaunch& gemm) {
  return is_half(gemm.dtypes[kC]) && gemm.n % kPaddedRowUnit == 0 &&
         has_aligned_rows(gemm, kC, gemm.matrix[kC]);
}

bool has_row_bias(const GemmLaunch& gemm) {
  const Matrix& bias = gemm.matrix[kBias];
  const uint64_t bits =
      address_of(bias.data) | 2 * (gemm.batch_stride[0][kBias] | gemm.batch_stride[1][kBias]);
  return !bias.data || (bias.row_stride == 0 && bias.column_stride == 1 && bits % 4 == 0);
}

bool suits_tensor_cores(const GemmLaunch& gemm) {
  // Coordinates and tile numbers are 32-bit.
  constexpr int64_t kMaxSide = kInt32Bound - 1024;
  const bool fits = std::max({gemm.m, gemm.n, gemm.k}) < kMaxSide &&
                    ceil_div(gemm.m, 64) * ceil_div(gemm.n, 32) * gemm.batch() < kInt32Bound / 2;
  // Padding an operand with both sides this short would more than double it.
  const bool is_mostly_padding = gemm.k < 4 && (std::min(gemm.m, gemm.n) < 4 || gemm.is_invariant);
  return fits && gemm.k > 0 && !is_mostly_padding &&
         (is_half(gemm.dtypes[kA]) ||
          (gemm.dtypes[kA] == DType::kFloat32 && gemm.k >= kMinBf16x3K));
}

bool suits_tensor_cores(const GroupedGemm& job) {
  GemmLaunch one_group = job.gemm;
  if (job.groups_along_k) {
    one_group.k = ceil_div(one_group.k, job.groups.count);
  } else {
    one_group.m += 64 * job.groups.count;
    one_group.batch_size[0] = 1;
  }
  // The threads that gather keep a row's number, and the length of a row in bytes, in 32 bits.
  constexpr int64_t kMaxRow = kInt32Bound / 4;
  const auto fits = [&](GemmOperand which) {
    return std::max(job.rows_of(which).row_stride, job.width_of(which)) < kMaxRow;
  };
  const int64_t stored = job.stored_rows(job.picked);
  return suits_tensor_cores(one_group) && fits(kA) && fits(kB) && stored > 0 &&
         stored < kInt32Bound && padding_fits_workspace(job);
}

bool repays_bf16x3_split(const GroupedGemm& job) {
  // Most groups then fit one SIMT tile, whose products take as long as the split alone.
  constexpr int64_t kMaxShortGroup = 32;
  // Fewer weights are split within a launch's time.
  constexpr double kMaxCheapWeights = 4 << 20;
  return job.gemm.dtypes[kA] != DType::kFloat32 || job.groups_along_k || job.gemm.is_invariant ||
         job.groups.rows() > kMaxShortGroup * job.groups.count ||
         double(job.gemm.n) * job.gemm.k * job.groups.count <= kMaxCheapWeights;
}

std::optional<GemmOperand> Slabs::shared() const {
  if (side == &GemmLaunch::k) return {};
  return side == &GemmLaunch::m ? kB : kA;
}

GemmLaunch Slabs::at(const GemmLaunch& gemm, int64_t first, char* spare) const {
  GemmLaunch slab = gemm;
  slab.*side = smaller(length, gemm.*side - first);
  const auto skip = [&](GemmOperand which, bool rows) {
    Matrix& matrix = slab.matrix[which];
    if (matrix.data)
      matrix.data += first * (rows ? matrix.row_stride : matrix.column_stride) * sizeof(float);
  };
  if (const std::optional<GemmOperand> whole = shared()) {
    for (const GemmOperand which : {*whole == kA ? kB : kA, kBias, kC}) skip(which, *whole == kB);
    return slab;
  }
  skip(kA, false), skip(kB, true);
  const Matrix sums[] = {gemm.matrix[kC], {spare, gemm.n, 1}};
  const int64_t later = (gemm.k - first - 1) / length;
  slab.matrix[kC] = sums[later % 2];
  if (first > 0) slab.matrix[kBias] = sums[1 - later % 2];
  return slab;
}

std::optional<Slabs> plan_slabs(const GemmLaunch& gemm, const Chip& chip) {
  constexpr int64_t kPartBytes = 2 * kBf16x3Parts, kTileSide = 128;
  constexpr int64_t kUncutBytes = 64 << 20, kSlabBytes = 128 << 20;
  // With these, a slab's launches cost it 2%, and a pass over c or the shared operand 5 to 7%.
  constexpr int64_t kSlabProducts = 30'000'000'000, kMinK = 2048, kMinLines = 1024;
  if (gemm.dtypes[kA] != DType::kFloat32 || gemm.batch() > 1) return {};
  const int64_t longer = larger(gemm.m, gemm.n), shorter = smaller(gemm.m, gemm.n);
  if (gemm.k > longer && !gemm.is_invariant) {
    const int64_t count = gemm.k / larger(kSlabBytes / (kPartBytes * (gemm.m + gemm.n)), kMinK);
    if (count > 1) return Slabs{&GemmLaunch::k, round_up(ceil_div(gemm.k, count), kTileSide)};
  }
  if (longer * gemm.k <= kUncutBytes / kPartBytes) return {};
  const int64_t across = ceil_div(shorter, kTileSide);
  const int64_t lines =
      std::min(kSlabProducts / (shorter * gemm.k), kSlabBytes / (kPartBytes * gemm.k));
  const int64_t least = larger(larger(lines, kMinLines) / kTileSide, chip.sm_count / across);
  // Of the lengths near that, the one whose tiles best fill their last wave.
  const auto fill = [&](int64_t down) {
    return double(down * across) / round_up(down * across, chip.sm_count);
  };
  int64_t best = least;
  for (int64_t down = least; down <= least + smaller(least / 3, chip.sm_count); ++down) {
    if (fill(down) > fill(best)) best = down;
  }
  if (longer < 2 * best * kTileSide) return {};
  return Slabs{gemm.m >= gemm.n ? &GemmLaunch::m : &GemmLaunch::n, best * kTileSide};
}

bool suits_fusion(const GemmLaunch& gemm, const Fusion& fusion) {
  // Results move as vectors.
  const uint64_t addresses =
      address_of(gemm.matrix[kC].data) | address_of(fusion.gradient.preactivation);
  return is_half(gemm.dtypes[kA]) &&
         widest_word(addresses | 2 * fusion.width(gemm.n)) == kWidestWord && has_row_bias(gemm);
}

bool suits_grouped_mm(const GroupedGemm& job, const Chip& chip) {
  // One block of threads sets up its groups.
  constexpr int64_t kMaxGroups = 1023;
  const GemmLaunch& gemm = job.gemm;
  const auto is_dense = [&](GemmOperand which, const Matrix& rows, int64_t width) {
    return has_aligned_rows(gemm, which, rows) && rows.row_stride >= width &&
           width % kPaddedRowUnit == 0;
  };
  const auto are_dense_rows = [&](GemmOperand which) {
    return is_dense(which, job.rows_of(which), job.width_of(which));
  };
  const Matrix& b = gemm.matrix[kB];
  const bool takes_b = job.groups_along_k
                           ? are_dense_rows(kB)
                           : gemm.n % kPaddedRowUnit == 0 && gemm.batch_stride[0][kB] > 0 &&
                                 (is_dense(kB, b, gemm.n) || is_dense(kB, b.transposed(), gemm.k));
  return (chip.generation == 9 || chip.generation == 10) && gemm.dtypes[kA] == DType::kBFloat16 &&
         !gemm.matrix[kBias].data && job.groups.count <= kMaxGroups && suits_tensor_cores(job) &&
         are_dense_rows(kA) && takes_b;
}

}  // namespace gpuops
