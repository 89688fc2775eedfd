// Consecutive pieces of a share, whose rows and weights are looked up at once.
#pragma once

#include "cpu/reduce/entry_reader.h"

namespace gpuops::cpu {
namespace {

constexpr int64_t kMaxEntriesAhead = 24;

struct Piece {
  int32_t group;
  uint16_t start, end;  // in the batch's entries
};

// The next batch's part of a list. It loads while this batch's rows are added.
struct Upcoming {
  uint64_t address;
  int64_t stride;

  GPUOPS_INLINE void prefetch(int64_t entry) const {
    __builtin_prefetch(reinterpret_cast<const char*>(address + entry * stride));
  }
};

// Either whole groups, or one piece of a long group.
class PieceBatch {
 public:
  static constexpr int kMaxPieces = 512;
  int count, entries;
  int64_t partial;  // the number of a long group's piece, or -1
  Piece pieces[kMaxPieces];
  int32_t rows[kPieceEntries + kMaxEntriesAhead];

  PieceBatch(const Entries& all, const SegmentShare& share)
      : all_(all), share_end_(share.end), group_(share.first_group) {
    const int64_t start = all.groups.start(group_), end = all.groups.end(group_);
    next_entry_ = start + round_up(larger(share.begin - group_ - start, 0), kPieceEntries);
    if (next_entry_ > start && next_entry_ >= end) ++group_, next_entry_ = end;
  }

  // Takes the next pieces. False at the end of the share.
  bool advance() {
    if (group_ >= all_.groups.count || next_entry_ + group_ >= share_end_) return false;
    first_entry_ = next_entry_;
    const int64_t start = all_.groups.start(group_), end = all_.groups.end(group_);
    if (end - start > kPieceEntries) {
      take_piece(start, end);
    } else {
      all_.groups.ends.is_int64 ? take_groups<int64_t>() : take_groups<int32_t>();
    }
    entries = pieces[count - 1].end, next_entry_ += entries;
    find_rows_and_weight_rows();
    return true;
  }

  Upcoming next_rows() const { return upcoming(all_.rows.indices.data, all_.rows.stride); }
  Upcoming next_weight_rows() const {
    return upcoming(all_.weight_rows.indices.data, all_.weight_rows.stride);
  }
  Upcoming next_weights(DenseRows stored) const { return upcoming(stored.data, stored.pitch); }

  template <class Weight, class Acc>
  void find_weights(Acc* weights, const DenseRows stored, int64_t head, Acc sign) const {
    const int end = entries;
    if (has_weight_rows_) {
#pragma GCC unroll 4
      for (int e = 0; e < end; ++e)
        weights[e] = sign * widen(*stored.at<Weight>(weight_rows_[e], head));
    } else if (stored.pitch == sizeof(Weight)) {
      const Weight* const first = stored.at<Weight>(first_entry_, head);
      for (int e = 0; e < end; ++e) weights[e] = sign * widen(first[e]);
    } else {
      for (int e = 0; e < end; ++e)
        weights[e] = sign * widen(*stored.at<Weight>(first_entry_ + e, head));
    }
  }

 private:
  Upcoming upcoming(const char* list, int64_t stride) const {
    // A prefetch of address 0 would walk the page table every time.
    if (!list) return {address_of(this), 0};
    return {address_of(list) + next_entry_ * stride, stride};
  }

  void take_piece(int64_t start, int64_t end) {
    const int64_t length = smaller(end - first_entry_, kPieceEntries);
    count = 1, partial = partial_number(start, first_entry_);
    pieces[0] = {static_cast<int32_t>(group_), 0, static_cast<uint16_t>(length)};
    group_ += first_entry_ + length == end;
  }

  template <class Offset>
  void take_groups() {
    const int64_t first = first_entry_, stride = all_.groups.stride, limit = share_end_ - first;
    const char* const ends = all_.groups.ends.data;
    const int64_t last = smaller(all_.groups.count, group_ + kMaxPieces);
    int64_t g = group_;
    Piece* piece = pieces;
    for (int64_t start = 0, end; g < last && start + g < limit; ++g, start = end) {
      end = *reinterpret_cast<const Offset*>(ends + g * stride) - first;
      if (end > kPieceEntries) break;
      *piece++ = {static_cast<int32_t>(g), static_cast<uint16_t>(start),
                  static_cast<uint16_t>(end)};
    }
    count = piece - pieces, partial = -1, group_ = g;
  }

  void find_rows_and_weight_rows() {
    const int64_t known = smaller(entries + kMaxEntriesAhead, all_.in_groups() - first_entry_);
    bool is_whole = find_rows(rows, all_.rows, first_entry_, known);
    std::fill(rows + known, rows + entries + kMaxEntriesAhead, 0);
    has_weight_rows_ = all_.weight_rows.has_index() || !is_whole;
    if (has_weight_rows_)
      is_whole &= find_rows(weight_rows_, all_.weight_rows, first_entry_, entries);
    if (!is_whole) return drop_entries_without_rows();
    has_weight_rows_ = has_weight_rows_ && !are_weight_rows_in_order();
  }

  // They are when a graph's edges were given sorted.
  bool are_weight_rows_in_order() const {
    int32_t differences = 0;
    for (int32_t e = 0, first = first_entry_, end = entries; e < end; ++e)
      differences |= weight_rows_[e] ^ (first + e);
    return differences == 0;
  }

  void drop_entries_without_rows() {
    uint16_t kept_before[kPieceEntries + 1], kept = 0;
    for (int e = 0, end = entries; e < end; ++e) {
      const int32_t row = rows[e], weight_row = weight_rows_[e];
      kept_before[e] = kept, rows[kept] = row, weight_rows_[kept] = weight_row;
      kept += (row | weight_row) >= 0;
    }
    kept_before[entries] = kept, entries = kept;
    for (Piece* piece = pieces; piece < pieces + count; ++piece)
      piece->start = kept_before[piece->start], piece->end = kept_before[piece->end];
  }

  const Entries all_;
  const int64_t share_end_;
  int64_t group_, first_entry_, next_entry_;
  bool has_weight_rows_;  // or else they are the entries' own numbers
  int32_t weight_rows_[kPieceEntries];
};

}  // namespace
}  // namespace gpuops::cpu
