// Each table's bags are one job of the reduction engine.
#include "plan/tables/bags.h"

#include "cpu/cpu.h"
#include "cpu/tables/tasks.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// The entries of one table, counted from its first.
class TableBags {
 public:
  TableBags(const Bags& bags, const Table& table, int64_t number)
      : bags_(bags), table_(table), number_(number), ends_(bags.batch) {
    const int64_t first_group = number * bags.batch;
    first_ = bags.groups.start(first_group);
    for (int64_t g = first_group, start = first_, end; g < first_group + bags.batch;
         ++g, start = end) {
      end = bags.groups.end(g);
      if (!bags.groups.allows(g, start, end)) raise_bad_offset(bags.groups, g);
      ends_[g - first_group] = end - first_;
    }
  }

  int64_t first() const { return first_; }
  int64_t count() const { return ends_.back(); }

  SegmentOperands operands() const {
    const Indices ends{reinterpret_cast<const char*>(ends_.data()), count(), false,
                       IndexMode::kRaise};
    RowPicker ids = bags_.ids;
    ids.indices.data += first_ * ids.stride, ids.indices.bound = table_.count;
    SegmentOperands operands{
        bags_.dtype, {{ends, sizeof(int32_t), bags_.batch}, ids}, table_.width};
    operands.gathered[0] = table_.rows;
    operands.weights.head_width = table_.width, operands.sign = 1;
    return operands;
  }

  // The engine's error for a bad id cannot name the table.
  template <class Job>
  void run_checked(const Job& job) const {
    if (table_.width == 0) return check_ids();
    try {
      run(job);
    } catch (...) {
      check_ids();
      throw;
    }
  }

 private:
  void check_ids() const {
    for (int64_t entry = first_; entry < first_ + count(); ++entry)
      check_id(bags_.ids.indices.op, number_, bags_.ids.index_at(entry), table_.count);
  }

  const Bags& bags_;
  const Table& table_;
  const int64_t number_;
  std::vector<int32_t> ends_;
  int64_t first_;
};

template <class Job, class Work>
void for_each_table(const Job& job, Work work) {
  int64_t width = 0;
  for (int64_t f = 0; f < job.table_count; ++f) width += job.tables[f].width;
  const int64_t rows = job.groups.rows() / job.table_count + job.batch;
  // With few tables, the engine shares out each one's entries itself.
  const bool is_parallel = job.table_count >= 4 * thread_count() &&
                           rows * width * bytes_of(job.dtype) >= 2 * kBytesPerThread;
  for_each_task(job.table_count, is_parallel,
                [&](int64_t f) { work(job.tables[f], TableBags(job, job.tables[f], f)); });
}

}  // namespace

void run(const BagsJob& job) {
  note_kernel("table_bags");
  for_each_table(job, [&](const Table& table, const TableBags& bags) {
    SegmentJob sums{bags.operands(), Reduction::kSum, job.divides};
    if (const DenseRows given = job.weights.rows; given.data)
      sums.weights = {
          {given.at<char>(bags.first()), given.pitch}, job.weights.are_float32, table.width};
    sums.result = job.result + int64_t{table.column} * bytes_of(job.dtype);
    sums.result_gap = job.width - table.width;
    bags.run_checked(sums);
  });
}

void run(const BagDotsJob& job) {
  note_kernel("table_dots");
  const DType unrounded = accumulator_of(job.dtype);
  for_each_table(job, [&](const Table& table, const TableBags& bags) {
    EntryJob dots{bags.operands(), EntryValue::kDot};
    dots.own[0] = {job.gradient.data + int64_t{table.column} * bytes_of(job.dtype),
                   job.gradient.pitch};
    dots.weights.are_float32 = unrounded == DType::kFloat32;
    dots.result = job.result + bags.first() * bytes_of(unrounded);
    if (table.width == 0) std::fill_n(dots.result, bags.count() * bytes_of(unrounded), 0);
    if (bags.count() > 0) bags.run_checked(dots);
  });
}

}  // namespace gpuops::cpu
