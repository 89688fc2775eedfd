// A CopyLaunch's table as a kernel argument.
#pragma once

#include <cstring>

#include "base/word.h"
#include "kernels/common/pdl.h"
#include "kernels/launch.h"

namespace gpuops::kernels {

template <int Bytes>
struct Table {
  uint32_t count;
  uint16_t tail_at;
  CopyDirection direction;
  alignas(8) char bytes[Bytes];

  template <class Entry>
  GPUOPS_DEVICE const Entry* entries() const {
    return reinterpret_cast<const Entry*>(bytes);
  }

  template <class T>
  GPUOPS_DEVICE const T* tail(uint32_t at) const {
    return reinterpret_cast<const T*>(bytes + tail_at + at);
  }
};

// Calls visit(table) with the smallest Table that holds the launch.
template <int Bytes = kSmallTableBytes, class Visit>
void with_table(const CopyLaunch& launch, Visit&& visit) {
  if constexpr (Bytes < GPUOPS_MOST_TABLE_BYTES) {
    constexpr int kNext = Bytes == kSmallTableBytes      ? kPortableTableBytes
                          : Bytes == kPortableTableBytes ? kMiddleTableBytes
                                                         : kLargeTableBytes;
    if (launch.bytes() > Bytes) return with_table<kNext>(launch, visit);
  }
  Table<Bytes> table;
  table.count = launch.count;
  table.tail_at = static_cast<uint16_t>(launch.entries.size());
  table.direction = launch.direction;
  std::memcpy(table.bytes, launch.entries.begin(), launch.entries.size());
  std::memcpy(table.bytes + table.tail_at, launch.tail.begin(), launch.tail.size());
  visit(table);
}

// One block's part of one piece.
struct PieceBlock {
  const SeriesEntry& entry;
  const Axis32<2>* axes;
  const char* from;
  char* to;
  uint32_t block;
};

template <int Bytes>
GPUOPS_DEVICE PieceBlock find_piece(const Table<Bytes>& table) {
  const SeriesEntry* entries = table.template entries<SeriesEntry>();
  const SeriesEntry& entry = entries[last_at_most(
      table.count, blockIdx.x, [entries](uint32_t i) { return entries[i].first_block; })];
  const uint32_t block = blockIdx.x - entry.first_block;
  const uint32_t piece = entry.blocks_per_piece.divide(block);
  char* const own = table.template tail<char*>(entry.pieces_at)[piece];
  char* const whole = entry.whole + piece * entry.whole_step;
  const bool splits = table.direction == CopyDirection::kSplit;
  return {entry, table.template tail<Axis32<2>>(entry.axes_at), splits ? whole : own,
          splits ? own : whole, block - piece * entry.blocks_per_piece.divisor};
}

}  // namespace gpuops::kernels
