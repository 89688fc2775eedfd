#include "ops/out/out_tensors.h"

#include <ATen/ops/_neg_view.h>

#include <unordered_map>

#include "ops/out/overlap.h"
#include "torch_compat/tensors.h"

namespace gpuops {
namespace {

at::Tensor without_lazy_bits(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.is_conj() ? tensor.conj() : tensor;
  return plain.is_neg() ? at::_neg_view(plain) : plain;
}

// Tells where tensors lie. Meta tensors have no address, so their storages are laid end to end.
class Surveyor {
 public:
  explicit Surveyor(bool has_addresses) : has_addresses_(has_addresses) {}

  // Nothing if the tensor is empty, or its place is symbolic. A compiled graph makes the whole
  // result before it writes, so an overlap that goes unseen there does no harm.
  std::optional<Footprint> footprint_of(const at::Tensor& tensor) {
    const auto offset = tensor.sym_storage_offset().maybe_as_int();
    if (!offset) return std::nullopt;
    Footprint view{0, tensor.element_size(), {}};
    const auto sizes = tensor.sym_sizes(), strides = tensor.sym_strides();
    for (size_t d = 0; d < sizes.size(); ++d) {
      const auto size = sizes[d].maybe_as_int(), stride = strides[d].maybe_as_int();
      if (!size || !stride || *size == 0) return std::nullopt;
      if (*size > 1) view.steps.push_back({*stride * view.element_bytes, *size - 1});
    }
    if (has_addresses_) {
      view.start = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
      return view;
    }
    const auto bytes = tensor.storage().sym_nbytes().maybe_as_int();
    if (!bytes) return std::nullopt;
    const auto [place, is_new] = places_.emplace(storage_identity(tensor), end_);
    if (is_new) end_ += *bytes;
    view.start = place->second + *offset * view.element_bytes;
    return view;
  }

 private:
  const bool has_addresses_;
  std::unordered_map<const void*, int64_t> places_;
  int64_t end_ = 0;
};

}  // namespace

bool OutTensors::has_lazy_inputs() const {
  return std::any_of(inputs_.begin(), inputs_.end(),
                     [](const at::Tensor* input) { return input->is_conj() || input->is_neg(); });
}

void OutTensors::check_count(const Call& call, size_t results) const {
  TORCH_CHECK(results == out_.size(), call, "out must have a tensor for each of the ", results,
              " pieces, but has ", out_.size());
}

at::Tensor OutTensors::take(const Call& call, c10::SymIntArrayRef sizes, at::ScalarType dtype) {
  const size_t position = taken_++;
  const at::Tensor& out = out_[position];
  call.check_operand("out", out, *inputs_[0]);
  TORCH_CHECK(out.scalar_type() == dtype, call, name(position), " must have the result's dtype ",
              name_of(dtype), ", but has ", name_of(out.scalar_type()));
  const auto mismatch = [&] {
    return c10::str(call, name(position), " must have the result's shape ", sizes,
                    ", but has shape ", out.sym_sizes());
  };
  TORCH_CHECK(out.dim() == static_cast<int64_t>(sizes.size()), mismatch());
  for (int64_t d = 0; d < out.dim(); ++d) {
    TORCH_SYM_CHECK(out.sym_size(d).sym_eq(sizes[d]), mismatch());
  }
  // A clone that is still copy-on-write gets its own address now, before addresses are compared.
  if (call.has_data()) writable(out);
  if (taken_ == out_.size()) check_memory(call);
  return call.has_data() ? without_lazy_bits(out) : out;
}

void OutTensors::apply_lazy_bits() const {
  for (const at::Tensor& out : out_) {
    if (out.is_conj()) without_lazy_bits(out).conj_physical_();
    if (out.is_neg()) without_lazy_bits(out).neg_();
  }
}

std::string OutTensors::name(size_t position) const {
  return is_list_ ? c10::str("out[", position, "]") : "out";
}

void OutTensors::check_memory(const Call& call) const {
  Surveyor surveyor(call.has_data());
  std::vector<Footprint> written;
  std::vector<size_t> positions;
  for (size_t i = 0; i < out_.size(); ++i) {
    auto view = surveyor.footprint_of(out_[i]);
    if (!view) continue;
    TORCH_CHECK(!overlaps_itself(*view), call, name(i), " must not overlap itself, but has shape ",
                out_[i].sym_sizes(), " and strides ", out_[i].sym_strides());
    written.push_back(std::move(*view));
    positions.push_back(i);
  }
  if (written.size() > 1) {
    const auto pair = find_overlap(written);
    TORCH_CHECK(!pair, call, "the tensors in out must not overlap, but ",
                name(positions[pair->first]), " and ", name(positions[pair->second]), " do");
  }
  for (const at::Tensor* input : inputs_) {
    const auto read = surveyor.footprint_of(*input);
    for (size_t i = 0; read && i < written.size(); ++i) {
      TORCH_CHECK(!overlap(*read, written[i]), call, name(positions[i]),
                  " must not overlap an input, but shares memory with one of shape ",
                  input->sym_sizes());
    }
  }
}

}  // namespace gpuops
