// Prints the plan for each line of its input, for test_planners.py. Addresses are never read.
#include <iostream>
#include <string>

#include "plan/copy/table.h"
#include "plan/gemm/grouped_launch.h"
#include "plan/gemm/simt.h"
#include "plan/gemm/sm80.h"
#include "plan/gemm/sm90_choice.h"
#include "plan/index/gather_launch.h"
#include "plan/quantized/product.h"
#include "plan/quantized/stream_k.h"
#include "plan/reduce/scatter_launch.h"

using namespace gpuops;

namespace {

const Chip kH100 = describe_cuda_chip(90, 132, 227 << 10, {13000, 90, true});
const Chip kH20 = describe_cuda_chip(90, 78, 227 << 10, {13000, 90, true});
static_assert(max_cuda_table_bytes(12000) < 4096, "R525 drivers refuse more");
char* const kAligned = reinterpret_cast<char*>(1 << 20);

int64_t next() {
  int64_t value = 0;
  std::cin >> value;
  return value;
}

template <class Value>
void show(const char* name, Value value) {
  std::cout << name << '=' << value << ' ';
}

// table bytes, element bytes, rows, pieces, narrowest and widest piece
void plan_concat() {
  const int64_t table = next(), bytes = next(), rows = next(), count = next();
  const int64_t narrowest = next(), widest = next();
  std::vector<Offsets<2>> strides(count);
  int64_t sizes[] = {rows, 0}, whole_strides[] = {0, 1};
  CopyJob job{CopyDirection::kConcat, bytes, kAligned, sizes, whole_strides, 2, 1, {}};
  for (int64_t i = 0; i < count; ++i) {
    strides[i] = {narrowest + i % (widest - narrowest + 1), 1};
    whole_strides[0] = sizes[1] += strides[i][0];
    job.pieces.push_back({kAligned, strides[i][0], strides[i].data(), 2});
  }
  int launches = 0, interleaved = 0, largest = 0;
  for_each_copy_launch(job, {132, static_cast<int>(table)}, [&](const CopyLaunch& launch) {
    ++launches, interleaved += launch.kernel == CopyKernel::kInterleave;
    largest = std::max(largest, launch.bytes());
  });
  show("launches", launches), show("interleaved", interleaved), show("largest_table", largest);
}

// row bytes, rows, indices
void plan_gather() {
  const int64_t row = next(), bound = next(), count = next();
  int64_t launches = 0, bytes = 0, word = 0;
  const GatherJob job{kAligned, kAligned, {kAligned, bound}, row, row, {{count, {0, 8, row}}}};
  for_each_gather_launch(job, kH100, [&](const GatherLaunch& launch) {
    ++launches, word = launch.cut.word;
    bytes += int64_t{launch.shares} / launch.axes[0].size.divisor * launch.run;
  });
  show("launches", launches), show("word", word), show("bytes", bytes);
}

// indices, width, size; in bfloat16
void plan_scatter() {
  const int64_t count = next(), width = next(), size = next();
  const ScatterLayout layout = lay_out({DType::kBFloat16,
                                        kAligned,
                                        kAligned,
                                        {kAligned, size},
                                        1,
                                        {{count, {2 * width, 8}}},
                                        {},
                                        {{width, {2}}}});
  const FilterPlan filter = plan_filter(layout, kH100);
  const FixedPlan fixed = plan_fixed_point(layout, filter, kH100);
  show("filters", filter.blocks > 0), show("combines", filter.combines),
      show("fixed", fixed.bins > 0);
  // Sorting itself takes 24 bytes an index, and 4 a row.
  const std::optional<SegmentJob> segments = as_segments(layout, {}, kH100);
  const int64_t sorted = 24 * count + 4 * size +
                         (segments ? plan_segments(*segments, kH100).workspace_bytes
                                   : plan_sorted(layout).workspace_bytes);
  show("workspace", fixed.bins      ? fixed.workspace_bytes
                    : filter.blocks ? filter.workspace_bytes
                                    : sorted);
}

// element bytes, m, n, k; with b transposed
GemmLaunch read_product() {
  const int64_t bytes = next(), m = next(), n = next(), k = next();
  const DType dtype = bytes == 2   ? DType::kBFloat16
                      : bytes == 4 ? DType::kFloat32
                                   : DType::kFloat64;
  return {GemmDTypes::all(dtype),
          m,
          n,
          k,
          {{kAligned, k, 1}, {kAligned, 1, k}, {}, {kAligned, n, 1}},
          {1, 1}};
}

void plan_matmul() {
  const GemmLaunch gemm = read_product();
  const Sm90Choice choice = choose_sm90_kernel(gemm, {}, false, kH100);
  show("gemv", choice.kernel == GemmKernel::kGemv),
      show("simt", choice.kernel == GemmKernel::kSimt);
  show("tensor_cores", suits_tensor_cores(gemm)), show("beats_cublas", choice.offer.beats_library);
  show("beats_cublas_on_h20", choose_sm90_kernel(gemm, {}, false, kH20).offer.beats_library);
  const SimtPlan simt = plan_simt(gemm, kH100);
  show("simt_splits", simt.splits), show("simt_k", simt.k_per_split);
  if (!suits_tensor_cores(gemm)) return;
  const Sm90Plan plan = *plan_sm90(gemm, {}, kH100);
  show("rows", plan.rows()), show("columns", plan.columns),
      show("tiles", plan.tiles_m * plan.tiles_n);
  show("cluster", plan.cluster()), show("splits", plan.splits), show("blocks", plan.blocks);
}

// a product with an fp8 weight. It walks stream-K's pieces as the blocks would, one after another.
void plan_quantized() {
  const GemmLaunch gemm = read_product();
  const PackedMatrices weight{Format::kFp8, ScaleType::kFloat32, gemm.n, gemm.k, kAligned,
                              kAligned,     {0, gemm.k},         {},     1,      gemm.k};
  const auto [kernel, tiling, skinny] = plan_packed(gemm, {weight, true}, kH100);
  const int64_t blocks = kernel == PackedKernel::kTiles ? tiling.sharing_blocks : 0;
  show("blocks", blocks);
  if (!blocks) return;
  const int64_t rows = kSm90Tiles[tiling.tile].shape.rows, turns = ceil_div(gemm.k, kTurnK);
  struct Progress {
    int64_t turns, blocks;
  };
  std::vector<Progress> tiles(ceil_div(gemm.n, rows) * ceil_div(gemm.m, tiling.tokens));
  const StreamK stream_k = StreamK::of(tiles.size(), turns, blocks);
  int64_t faults = 0, least = kInt32Bound, most = 0;
  for (int block = 0; block < blocks; ++block) {
    int64_t own_turns = 0;
    for (uint32_t round = 0; round < stream_k.rounds(block); ++round) {
      const TilePiece piece = stream_k.piece(block, round);
      Progress& tile = tiles.at(piece.tile);
      faults += piece.turns == 0 || piece.first_turn != tile.turns;
      tile.turns += piece.turns, own_turns += piece.turns;
      faults += piece.givers != (tile.turns < turns ? kGives : tile.blocks);
      faults += piece.givers == kGives && round != stream_k.whole_rounds;
      faults += piece.givers > 0 && round + 1 != stream_k.rounds(block);
      ++tile.blocks;
    }
    least = smaller(least, own_turns), most = larger(most, own_turns);
  }
  for (const Progress& tile : tiles) faults += tile.turns != turns;
  show("faults", faults), show("spread", most - least);
  show("workspace", 4 * blocks * rows * tiling.tokens);
}

// a product whose K is cut, and the number of groups
void plan_outer() {
  GroupedGemm job{read_product(), true};
  job.groups = {{kAligned, job.gemm.k}, 8, next()};
  const GroupPlan plan = plan_groups(job, {128, 128}, kH100);
  show("part_rows", plan.part_rows), show("workspace", plan.partial_bytes);
}

// a card, the capability that it was built for, a product, and the number of its groups
void plan_on_card() {
  const int capability = next(), sm_count = next(), shared = next(), built_for = next();
  const Chip chip =
      describe_cuda_chip(capability, sm_count, shared << 10, {13000, built_for, built_for == 90});
  GroupedGemm job{read_product()};
  job.groups = {{kAligned, job.gemm.m}, 8, next()};
  job.gemm.batch_stride[0][kB] = job.gemm.n * job.gemm.k;
  show("family", int(chip.family)), show("measured", chip.is_measured);
  show("grouped_mm", suits_grouped_mm(job, chip));
  if (!suits_tensor_cores(job.gemm)) return;
  const Sm80Plan plan = plan_sm80(job.gemm, chip);
  const Sm80Tile dense = kSm80Tiles[plan.tile], grouped = kSm80Tiles[choose_sm80_tile(job, chip)];
  show("splits", plan.splits), show("k_per_split", plan.k_per_split);
  show("shared", std::max(dense.shared_bytes(), grouped.shared_bytes()));
  show("grouped_rows", grouped.shape.rows), show("grouped_columns", grouped.shape.columns);
  show("sm90_blocks", plan_sm90(job.gemm, {}, chip)->blocks);
}

}  // namespace

int main() {
  for (std::string kind; std::cin >> kind; std::cout << std::endl) {
    (kind == "concat"    ? plan_concat
     : kind == "gather"  ? plan_gather
     : kind == "scatter" ? plan_scatter
     : kind == "matmul"  ? plan_matmul
     : kind == "packed"  ? plan_quantized
     : kind == "card"    ? plan_on_card
                         : plan_outer)();
  }
}
