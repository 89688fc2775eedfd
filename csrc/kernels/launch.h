// The portable kernels as host code sees them. Each function queues work on `stream` and returns.
#pragma once

#include "plan/copy/table.h"
#include "plan/gemm/grouped_launch.h"
#include "plan/gemm/simt.h"
#include "plan/index/gather_launch.h"
#include "plan/index/sort.h"
#include "plan/loss/cross_entropy.h"
#include "plan/moe/moe.h"
#include "plan/quantized/skinny.h"
#include "plan/reduce/scatter_launch.h"
#include "plan/reduce/segment_launch.h"
#include "plan/tables/launch.h"

#ifndef GPUOPS_CUDA
#define GPUOPS_CUDA 0
#endif
#ifndef GPUOPS_SM90
#define GPUOPS_SM90 0
#endif

namespace gpuops::kernels {

using Stream = void*;

// Whether this build has the kernels in the folders named cuda and sm80, and in those named sm90.
constexpr bool kHasCudaTwins = GPUOPS_CUDA, kHasSm90 = GPUOPS_SM90;

void copy_runs(const CopyLaunch& launch, Stream stream);
void copy_transposed(const CopyLaunch& launch, Stream stream);
void copy_interleave(const CopyLaunch& launch, Stream stream);

void gather(const GatherLaunch& launch, Stream stream);
void gather_pipelined(const GatherLaunch& launch, Stream stream);
void sort_positions(const SortJob& job, const SortPlan& plan, char* workspace, Stream stream);
void check_indices(const Indices& indices, int64_t count, int64_t stride, Stream stream);

void scatter_in_fixed_point(const ScatterLayout& layout, const FixedPlan& plan, char* workspace,
                            Stream stream);

// The workspace is null unless the plan combines.
void scatter_by_filter(const ScatterLayout& layout, const FilterPlan& plan, char* workspace,
                       Stream stream);

// A position's key is its result row, or -1 if it has none.
void make_scatter_keys(const ScatterLayout& layout, int32_t* keys, Stream stream);
void scatter_sorted(const ScatterLayout& layout, const SortedPlan& plan,
                    const SortedPositions& sorted, char* workspace, Stream stream);

// If the plan is cut first, this comes before any of the next three.
void cut_merge_path(const Groups& groups, const SegmentPlan& plan, char* workspace, Stream stream);
void reduce_segments(const SegmentJob& job, const SegmentPlan& plan, char* workspace,
                     Stream stream);
void compute_entries(const EntryJob& job, const SegmentPlan& plan, char* workspace, Stream stream);
void normalise_segments(const SoftmaxJob& job, const SegmentPlan& plan, char* workspace,
                        Stream stream);

void sum_bags(const BagsJob& job, Stream stream);
void dot_bags(const BagDotsJob& job, Stream stream);
// Copies the tables' descriptions to the device, where the next two expect them.
void stage_tables(const TableEntries& entries, SummedTable* staged, Stream stream);
// In the entries' own order, with -1 for one that is left out.
void make_table_keys(const TableSortJob& job, int32_t* keys, Stream stream);
void sum_table_rows(const TableSumJob& job, const TableSumPlan& plan, char* workspace,
                    Stream stream);

void cross_entropy(const CrossEntropyJob& job, Stream stream);
void dequantize(const DequantizeJob& job, Stream stream);

// `partials` is null without splits.
void multiply_simt(const GemmLaunch& gemm, const SimtPlan& plan, char* partials, const Chip& chip,
                   Stream stream);
// If that word of device memory is set, computes again each float32 result that is NaN.
void repair_product(const GemmLaunch& gemm, const uint32_t* needs_repair, const Chip& chip,
                    Stream stream);
// Sums the splits in a fixed order, adds the bias and rounds.
void sum_partials(const GemmLaunch& gemm, const char* partials, int splits, Stream stream);

// Also checks the offsets and the index, and clears the spare rows.
void make_group_table(const GroupedGemm& job, const GroupTable& table, const SpareRows& spare,
                      const Chip& chip, Stream stream);
void multiply_groups_simt(const GroupedGemm& job, const GroupTable& table, const Chip& chip,
                          Stream stream);
void repair_groups(const GroupedGemm& job, const GroupTable& table, const uint32_t* needs_repair,
                   const Chip& chip, Stream stream);
void sum_group_partials(const GroupedGemm& job, const GroupTable& table, const Chip& chip,
                        Stream stream);

void activate(const ActivationJob& job, Stream stream);
void differentiate_activation(const ActivationGradientJob& job, Stream stream);

void combine(const CombineJob& job, Stream stream);

// The rest is only where kHasCudaTwins.

// A dense product has no table.
void multiply_packed(const GroupedGemm& job, const GroupTable& table, const PackedMatrices& weights,
                     const SkinnyPlan& plan, Stream stream);
// `leading_step` is how much of the end of K an invariant job sums first.
void decode_experts(const DecodeJob& job, int leading_step, const Chip& chip, Stream stream);

}  // namespace gpuops::kernels
