#include "ops/quantized/weight.h"

#include <ATen/ops/empty.h>

#include "ops/operators.h"

namespace gpuops {
namespace {

Format parse_format(const Call& call, Text name) {
  TORCH_CHECK(name == "none" || name == "fp8" || name == "int4" || name == "mxfp4", call,
              "format must be 'fp8', 'int4' or 'mxfp4', not '", name, "'");
  return name == "none"   ? Format::kNone
         : name == "fp8"  ? Format::kFp8
         : name == "int4" ? Format::kInt4
                          : Format::kMxfp4;
}

bool is_e8m0(at::ScalarType dtype) { return dtype == at::kByte || dtype == at::kFloat8_e8m0fnu; }

bool are_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return TORCH_GUARD_OR_FALSE(a.sym_eq(b));
}

bool scales_fit(Format format, const c10::SymInt& n, const c10::SymInt& k, Input scales) {
  const c10::SymInt rows = scales.sym_size(-2), columns = scales.sym_size(-1);
  if (format == Format::kFp8) {
    const auto blocks = [](const c10::SymInt& length) {
      return (length + (kFp8Block - 1)) / kFp8Block;
    };
    return (are_equal(columns, 1) && (are_equal(rows, 1) || are_equal(rows, n))) ||
           (are_equal(rows, blocks(n)) && are_equal(columns, blocks(k)));
  }
  if (!are_equal(rows, n)) return false;
  if (format == Format::kMxfp4 || are_equal(columns, 0) || are_equal(k, 0))
    return are_equal(columns * kScaleUnit, k);
  return are_equal(k % (columns * kScaleUnit), 0);
}

// As [stack, rows, columns].
at::Tensor with_one_stack(Input matrices) {
  return matrices.dim() > 3 ? matrices.flatten(0, -3) : matrices;
}

}  // namespace

Weight::Weight(const Call& call, const char* name, Input values, OptionalInput maybe_scales,
               Text format, at::ScalarType dtype)
    : matrices(values), format_(parse_format(call, format)) {
  const at::Tensor scales = or_absent(maybe_scales);
  TORCH_CHECK(scales.defined() == is_packed(), call, name,
              scales.defined() ? " has scales" : " has no scales", ", but the format is '", format,
              "'");
  if (!is_packed()) return;
  call.check_operand(name, values, values);
  call.check_operand("scales", scales, values);
  const bool is_fp8 = format_ == Format::kFp8, is_mxfp4 = format_ == Format::kMxfp4;
  const at::ScalarType stored = is_fp8 ? at::kFloat8_e4m3fn : at::kByte,
                       scale_dtype = scales.scalar_type();
  TORCH_CHECK(values.scalar_type() == stored, call, name, " must be ", name_of(stored),
              " in format '", format, "', not ", name_of(values.scalar_type()));
  const bool is_floating = (c10::isFloatingType(scale_dtype) && dtype_of(scale_dtype)) ||
                           scale_dtype == at::kFloat8_e8m0fnu;
  TORCH_CHECK(is_mxfp4 ? is_e8m0(scale_dtype) : is_floating, call, "scales must be ",
              is_mxfp4 ? "uint8" : "floating", " in format '", format, "', not ",
              name_of(scale_dtype));

  const auto mismatch = [&] {
    return c10::str(
        call, "in format '", format, "', ", name,
        is_fp8 ? " must be [N, K], with scales [1, 1], [N, 1] or one for each block of 128 x 128"
        : is_mxfp4 ? " must be [N, K/2], with scales [N, K/32]"
                   : " must be [N, K/2], with scales [N, K/g] for a multiple g of 32",
        ", but they have shapes ", values.sym_sizes(), " and ", scales.sym_sizes());
  };
  TORCH_CHECK(values.dim() >= 2 && scales.dim() == values.dim(), mismatch());
  Shape shape(values.sym_sizes());
  shape.back() *= is_fp8 ? 1 : 2;
  for (int64_t d = 0; d < values.dim() - 2; ++d)
    TORCH_SYM_CHECK(shape[d].sym_eq(scales.sym_size(d)), mismatch());
  TORCH_CHECK(scales_fit(format_, shape.end()[-2], shape.back(), scales), mismatch());
  // A weight that was left on the CPU is only refused later, so the backend may be another
  // device's.
  const at::Tensor one = values.is_cpu()
                             ? at::empty({}, values.options().dtype(dtype))
                             : Call{call.op, call.backend}.result({}, dtype, values.device());
  matrices = one.expand_symint(shape);
  if (!call.has_data()) return;
  // As bytes, since a backend may not copy the 8-bit floating types.
  const bool is_strided = values.stride(-1) != 1 || values.dim() > 3;
  values_ = is_strided ? with_one_stack(values.view(at::kByte).contiguous()) : values;
  scales_ = with_one_stack(scale_dtype == at::kDouble ? scales.to(at::kFloat) : scales);
}

PackedMatrices Weight::packed() const {
  const int64_t rows = matrices.size(-2), columns = matrices.size(-1),
                scale_bytes = scales_.element_size();
  const auto along_stack = [](Input each) { return each.dim() == 3 ? each.stride(0) : 0; };
  const int64_t scale_rows = scales_.size(-2), scale_columns = scales_.size(-1);
  const at::ScalarType dtype = scales_.scalar_type();
  return {format_,
          is_e8m0(dtype)        ? ScaleType::kE8m0
          : dtype == at::kHalf  ? ScaleType::kFloat16
          : dtype == at::kFloat ? ScaleType::kFloat32
                                : ScaleType::kBFloat16,
          rows,
          columns,
          readable(values_),
          readable(scales_),
          {along_stack(values_), values_.stride(-2)},
          {along_stack(scales_) * scale_bytes, scales_.stride(-2) * scale_bytes,
           scales_.stride(-1) * scale_bytes},
          scale_rows == rows ? 1
          : scale_rows == 1  ? larger(rows, 1)
                             : kFp8Block,
          scale_columns <= 1        ? round_up(larger(columns, 1), kFp8Block)
          : format_ == Format::kFp8 ? kFp8Block
                                    : columns / scale_columns};
}

at::Tensor Weight::expanded(const Call& call, int64_t dim, int64_t first, int64_t count) const {
  at::DimVector shape(matrices.sizes());
  shape.end()[dim] = count;
  at::Tensor result = temporary(call, shape, matrices.scalar_type(), matrices.device());
  if (result.numel() == 0) return result;
  const PackedWindow window{0,
                            values_.dim() == 3 ? values_.size(0) : 1,
                            dim == -2 ? first : 0,
                            shape.end()[-2],
                            dim == -1 ? first : 0,
                            shape.back()};
  call.kernels().run(
      DequantizeJob{packed(), window, *dtype_of(result.scalar_type()), writable(result)},
      result.device());
  return result;
}

at::Tensor Dequantize::run(const Call& call, Input values, Input scales, Text format,
                           at::ScalarType dtype) {
  TORCH_CHECK(c10::isFloatingType(dtype) && dtype_of(dtype), call,
              "dtype must be float16, bfloat16, float32 or float64, not ", name_of(dtype));
  const Weight weight(call, "values", values, scales, format, dtype);
  return call.has_data() ? weight.expanded(call)
                         : call.result(weight.matrices.sym_sizes(), dtype, values.device());
}

}  // namespace gpuops
