// The kinds of work that every backend runs. Each is described in its family's folder.
#pragma once

#define GPUOPS_FOR_EACH_JOB(DO) \
  DO(CopyJob)                   \
  DO(GatherJob)                 \
  DO(IndexCheck)                \
  DO(SortJob)                   \
  DO(ScatterJob)                \
  DO(SegmentJob)                \
  DO(EntryJob)                  \
  DO(SoftmaxJob)                \
  DO(BagsJob)                   \
  DO(BagDotsJob)                \
  DO(TableSortJob)              \
  DO(TableSumJob)               \
  DO(CrossEntropyJob)           \
  DO(DequantizeJob)             \
  DO(Gemm)                      \
  DO(GroupedGemm)               \
  DO(ActivationJob)             \
  DO(ActivationGradientJob)     \
  DO(CombineJob)

namespace gpuops {

#define GPUOPS_DECLARE(Job) struct Job;
GPUOPS_FOR_EACH_JOB(GPUOPS_DECLARE)
#undef GPUOPS_DECLARE

}  // namespace gpuops
