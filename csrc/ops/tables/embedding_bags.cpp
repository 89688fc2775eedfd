// embedding_bags and its gradients.
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/ne.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/tensor.h>

#include "ops/operators.h"
#include "ops/tables/summed_tables.h"
#include "plan/tables/bags.h"
#include "torch_compat/sparse.h"

namespace gpuops {
namespace {

// The checked arguments that the three operators share. `like` has the tables' dtype and device.
class BagLists {
 public:
  BagLists(const Call& call, size_t tables, Input like, Input offsets, Input index, Text reduce)
      : is_mean(reduce == "mean"), call_(call), like_(like), offsets_(offsets), index_(index) {
    TORCH_CHECK(is_mean || reduce == "sum", call, "reduce must be 'sum' or 'mean', not '", reduce,
                "'");
    check_list(call, "index", index, like);
    check_list(call, "offsets", offsets, like);
    entries().check(call, like);
    const c10::SymInt groups = offsets.sym_size(0), count = static_cast<int64_t>(tables);
    TORCH_SYM_CHECK((groups % count).sym_eq(0), call, "offsets must hold one end for each of ",
                    count, " tables and each sample, but has ", groups,
                    ". If they start from 0, as FBGEMM's do, pass offsets[1:]");
    batch = groups / count;
  }

  Bags bags() const {
    const auto picker = [&](Input list, int64_t bound) -> RowPicker {
      return {Indexing{list, IndexMode::kStrict, 0, 0}.indices(call_, bound),
              list.stride(0) * list.element_size()};
    };
    const RowPicker ends = picker(offsets_, index_.size(0));
    return {*dtype_of(like_.scalar_type()),
            {ends.indices, ends.stride, offsets_.size(0), false},
            picker(index_, 0),
            static_cast<uint32_t>(batch.expect_int())};
  }

  // Each entry's group. It also checks the offsets.
  at::Tensor groups() const {
    const at::Tensor groups = temporary(call_, index_.sizes(), at::kInt, like_.device());
    const at::Tensor one_column = temporary(call_, {0}, like_.scalar_type(), like_.device());
    SegmentWork(call_, entries(), one_column).compute(EntryValue::kGroup, groups);
    return groups;
  }

  // What each entry is multiplied by, unrounded, if by anything.
  at::Tensor factors(Input groups, Input weights) const {
    const at::ScalarType dtype = accumulator_dtype(like_);
    if (!is_mean) return weights.defined() ? weights.to(dtype).contiguous() : weights;
    const at::Tensor scales =
        Gather::run(call_, reciprocal_counts(call_, entries(), dtype), groups, 0, 0, "pad");
    return weights.defined() ? scales.mul_(weights) : scales;
  }

  const bool is_mean;
  c10::SymInt batch;

 private:
  Segments entries() const {
    return {offsets_, {}, {}, IndexMode::kStrict, index_.sym_size(0), false};
  }

  const Call& call_;
  const at::Tensor &like_, &offsets_, &index_;
};

// Returns their total width.
c10::SymInt check_table_sizes(const Call& call, c10::SymIntArrayRef rows,
                              c10::SymIntArrayRef widths) {
  c10::SymInt all_rows = 0, width = 0;
  for (size_t f = 0; f < rows.size(); ++f) all_rows += rows[f], width += widths[f];
  check_row_count(call, all_rows);
  TORCH_CHECK(width.maybe_as_int().value_or(0) < kRowWidthBound, call,
              "the widths must add up to under 2^28, but add up to ", width);
  return width;
}

c10::SymInt check_tables(const Call& call, at::TensorList tables) {
  check_table_count(call, tables.size());
  std::vector<c10::SymInt> rows, widths;
  for (size_t f = 0; f < tables.size(); ++f) {
    check_rows(call, "each table", tables[f], tables[0]);
    TORCH_CHECK(tables[f].dim() == 2, call, "each table must be [rows, width], but table ", f,
                " has shape ", tables[f].sym_sizes());
    rows.push_back(tables[f].sym_size(0)), widths.push_back(tables[f].sym_size(1));
  }
  return check_table_sizes(call, rows, widths);
}

void check_entry_weights(const Call& call, Input weights, Input like, Input index) {
  if (!weights.defined()) return;
  call.check_operand("weights", weights, like);
  check_shape(call, "weights", weights, index.sym_sizes(), "[ids]");
  TORCH_CHECK(weights.dtype() == like.dtype() || weights.dtype() == at::kFloat, call,
              "weights must be float32 or have the tables' dtype, ", name_of(like.scalar_type()),
              ", but are ", name_of(weights.scalar_type()));
}

struct DenseTables {
  Tensors held;
  std::vector<Table> tables;

  explicit DenseTables(at::TensorList given) {
    uint32_t column = 0;
    for (const at::Tensor& table : given) {
      held.push_back(with_dense_rows(table));
      tables.push_back(
          {dense_rows(held.back()), uint32_t(table.size(0)), uint32_t(table.size(1)), column});
      column += table.size(1);
    }
  }
};

at::Tensor sparse_rows(Input ids, Input values, const c10::SymInt& rows) {
  return at::_sparse_coo_tensor_unsafe_symint(ids, values, {rows, values.sym_size(1)},
                                              values.options().layout(at::kSparse), true);
}

// How many runs start before each table, and in all. The host waits for this, once.
at::Tensor count_runs(const SummedTables& summed, Input runs) {
  std::vector<int32_t> first_keys;
  for (const SummedTable& table : summed.tables) first_keys.push_back(table.first_key);
  first_keys.push_back(summed.key_count());
  const at::Tensor bounds =
      at::tensor(first_keys, at::kInt).to(runs.device(), /*non_blocking=*/true);
  return runs.index_select(0, at::searchsorted(summed.keys, bounds)).cpu();
}

Tensors sum_compactly(const Call& call, SummedTables& summed, c10::SymIntArrayRef rows, Input like,
                      Input factors) {
  // Item p is the number of runs that start before sorted position p.
  const at::Tensor runs = summed.keys.new_ones({summed.keys.size(0) + 1});
  at::Tensor later = runs.slice(0, 2);
  runs.select(0, 0).zero_();
  at::ne_out(later, summed.keys.slice(0, 1), summed.keys.slice(0, 0, -1));
  runs.cumsum_(0, at::kInt);
  const at::Tensor first_runs = count_runs(summed, runs);
  const int32_t* const first = first_runs.const_data_ptr<int32_t>();
  Tensors results;
  for (size_t f = 0; f < summed.tables.size(); ++f) {
    SummedTable& table = summed.tables[f];
    const int64_t count = first[f + 1] - first[f];
    const at::Tensor ids = temporary(call, {1, count}, at::kLong, like.device());
    const at::Tensor values =
        temporary(call, {count, table.width}, like.scalar_type(), like.device());
    table.target = writable(values), table.first_run = first[f];
    table.distinct_ids = ids.mutable_data_ptr<int64_t>();
    results.push_back(bare_sparse_rows(ids, values, rows[f].expect_int()));
  }
  summed.sum({RowRule::kStoreCompact}, factors, runs.const_data_ptr<int32_t>() + 1);
  return results;
}

}  // namespace

at::Tensor EmbeddingBags::run(const Call& call, at::TensorList tables, Input offsets, Input index,
                              OptionalInput weights, Text reduce, bool) {
  const c10::SymInt width = check_tables(call, tables);
  const at::Tensor& like = tables[0];
  const BagLists lists(call, tables.size(), like, offsets, index, reduce);
  check_entry_weights(call, or_absent(weights), like, index);
  at::Tensor result = call.result({lists.batch, width}, like.scalar_type(), like.device());
  if (!call.has_data() || result.size(0) == 0) return result;

  const DenseTables dense(tables);
  const at::Tensor factors = with_dense_rows(or_absent(weights));
  call.kernels().run(BagsJob{lists.bags(),
                             dense.tables.data(),
                             int64_t(tables.size()),
                             result.size(1),
                             {dense_rows(factors), weights && weights->dtype() == at::kFloat},
                             lists.is_mean,
                             writable(result)},
                     like.device());
  return result;
}

Tensors EmbeddingBagsBackward::run(const Call& own, Input gradient, c10::SymIntArrayRef rows,
                                   c10::SymIntArrayRef widths, Input offsets, Input index,
                                   OptionalInput weights, Text reduce, bool sparse) {
  const Call call{"embedding_bags", own.backend};
  check_table_count(call, rows.size());
  TORCH_CHECK(widths.size() == rows.size(), own, "rows and widths must be equally many");
  for (size_t f = 0; f < rows.size(); ++f)
    TORCH_SYM_CHECK(rows[f].sym_ge(0).sym_and(widths[f].sym_ge(0)), own, "a size is negative");
  check_rows(call, "gradient", gradient, gradient);
  const BagLists lists(call, rows.size(), gradient, offsets, index, reduce);
  check_shape(call, "gradient", gradient, {lists.batch, check_table_sizes(call, rows, widths)});
  check_entry_weights(call, or_absent(weights), gradient, index);

  const bool has_terms = call.has_data() && index.size(0) > 0;
  const auto make = [&](c10::SymInt count, size_t f) {
    return call.result({count, widths[f]}, gradient.scalar_type(), gradient.device());
  };
  Tensors results;
  for (size_t f = 0; f < rows.size() && !(sparse && has_terms); ++f) {
    results.push_back(
        sparse ? sparse_rows(call.result({1, 0}, at::kLong, gradient.device()), make(0, f), rows[f])
               : make(rows[f], f));
  }
  if (call.has_data() && !sparse) at::_foreach_zero_(results);
  if (!has_terms) return results;

  const at::Tensor terms = with_dense_rows(gradient), groups = lists.groups();
  SummedTables summed(call, gradient);
  DenseRows columns = dense_rows(terms);
  for (size_t f = 0; f < rows.size(); ++f) {
    SummedTable& table =
        summed.add(columns, gradient.size(0), rows[f].expect_int(), widths[f].expect_int());
    if (!sparse) table.target = writable(results[f]);
    columns.data += table.width * gradient.element_size();
  }
  summed.sort(index.size(0), groups, lists.bags().ids);
  const at::Tensor factors = lists.factors(groups, or_absent(weights));
  if (sparse) return sum_compactly(call, summed, rows, gradient, factors);
  summed.sum({RowRule::kStore}, factors);
  return results;
}

at::Tensor EmbeddingBagsDot::run(const Call& own, Input gradient, at::TensorList tables,
                                 Input offsets, Input index, Text reduce) {
  const Call call{"embedding_bags", own.backend};
  const c10::SymInt width = check_tables(call, tables);
  check_rows(call, "gradient", gradient, tables[0]);
  const BagLists lists(call, tables.size(), gradient, offsets, index, reduce);
  check_shape(call, "gradient", gradient, {lists.batch, width});
  at::Tensor result =
      call.result(index.sym_sizes(), accumulator_dtype(gradient), gradient.device());
  if (!call.has_data() || result.numel() == 0) return result;

  const DenseTables dense(tables);
  const at::Tensor terms = with_dense_rows(gradient), groups = lists.groups();
  call.kernels().run(
      BagDotsJob{lists.bags(), dense.tables.data(), int64_t(tables.size()),
                 groups.const_data_ptr<int32_t>(), dense_rows(terms), writable(result)},
      gradient.device());
  return lists.is_mean ? result.mul_(lists.factors(groups, {})) : result;
}

}  // namespace gpuops
