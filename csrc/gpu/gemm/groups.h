// The steps that every grouped product takes on a GPU, whichever kernel multiplies.
#pragma once

#include "gpu/queue.h"

namespace gpuops::gpu {

class GroupSchedule {
 public:
  // Queues the kernel that checks the offsets and the index, and makes the table. A dense
  // product gets an empty one.
  GroupSchedule(const GroupedGemm& job, TileShape tile, const Queue& queue,
                const Fusion& fusion = {});

  const GroupTable& table() const { return table_; }

  // Queues the sum of the partial sums, if there can be any.
  void finish() const;

 private:
  const GroupedGemm& job_;
  const Queue& queue_;
  at::Tensor workspace_;
  GroupTable table_{};
};

}  // namespace gpuops::gpu
