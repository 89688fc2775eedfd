// One step of Adagrad or SparseAdam, for all tables at once.
#include "ops/operators.h"
#include "ops/tables/summed_tables.h"

namespace gpuops {
namespace {

RowRule parse_rule(const Call& call, Text name) {
  TORCH_CHECK(name == "adagrad" || name == "rowwise" || name == "adam", call,
              "rule must be 'adagrad', 'rowwise' or 'adam', not '", name, "'");
  return name == "adam"      ? RowRule::kAdam
         : name == "rowwise" ? RowRule::kRowwiseAdagrad
                             : RowRule::kAdagrad;
}

void check_written(const Call& call, const char* name, Input tensor, Input table,
                   bool is_one_per_row) {
  call.check_operand(name, tensor, table);
  check_shape(call, name, tensor, table.sym_sizes().slice(0, is_one_per_row ? 1 : table.dim()));
  const at::ScalarType dtype = is_one_per_row ? accumulator_dtype(table) : table.scalar_type();
  TORCH_CHECK(tensor.scalar_type() == dtype && tensor.is_contiguous(), call, name,
              " must be contiguous and ", name_of(dtype), ", but is ",
              name_of(tensor.scalar_type()), " with strides ", tensor.sym_strides());
}

}  // namespace

void UpdateRows::run(const Call& own, at::TensorList tables, at::TensorList states,
                     at::TensorList ids, at::TensorList gradients, Text rule_name,
                     at::ArrayRef<double> rates, double epsilon, double beta1, double beta2,
                     bool maximize) {
  const Call call{"optim", own.backend};
  const RowRule rule = parse_rule(call, rule_name);
  const size_t count = tables.size(), per_table = rule == RowRule::kAdam ? 2 : 1;
  check_table_count(call, count);
  TORCH_CHECK(states.size() == per_table * count && ids.size() == count &&
                  gradients.size() == count && rates.size() == count,
              call, "each table needs its states, ids, gradient and rate");
  c10::SymInt rows = 0, entries = 0;
  for (size_t f = 0; f < count; ++f) {
    const at::Tensor& table = tables[f];
    check_rows(call, "each table", table, tables[0]);
    check_written(call, "each table", table, table, false);
    for (size_t s = 0; s < per_table; ++s)
      check_written(call, "a table's state", states[s * count + f], table,
                    rule == RowRule::kRowwiseAdagrad);
    check_rows(call, "a gradient", gradients[f], table);
    call.check_operand("ids", ids[f], table);
    TORCH_CHECK(ids[f].scalar_type() == at::kLong, call, "ids must be int64, not ",
                name_of(ids[f].scalar_type()));
    check_shape(call, "a gradient", gradients[f], with_rows(ids[f].sym_numel(), table));
    check_bound_not_zero(call, {ids[f], IndexMode::kStrict, 0, 0}, table.sym_size(0));
    rows += table.sym_size(0), entries += ids[f].sym_numel();
  }
  check_row_count(call, rows);
  check_counts(call, 0, 0, entries);
  if (!call.has_data() || entries == 0) return;

  SummedTables summed(call, tables[0]);
  Tensors held;
  for (size_t f = 0; f < count; ++f) {
    const at::Tensor terms = with_dense_rows(gradients[f]), list = ids[f].contiguous();
    held.insert(held.end(), {terms, list});
    SummedTable& table =
        summed.add(dense_rows(terms), list.numel(), tables[f].size(0), row_width(terms));
    table.ids = list.const_data_ptr<int64_t>();
    table.target = writable(tables[f]), table.rate = rates[f];
    for (size_t s = 0; s < per_table; ++s) table.states[s] = writable(states[s * count + f]);
  }
  RowPicker no_ids{};
  no_ids.indices.op = OpName::of(call.op);
  summed.sort(entries.expect_int(), {}, no_ids);
  summed.sum({rule, maximize ? -1.0 : 1.0, epsilon, {beta1, beta2}});
}

}  // namespace gpuops
