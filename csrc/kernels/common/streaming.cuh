// Accesses to data that is used once, and so should not push a product's operands out of L2.
#pragma once

#include "base/word.h"
#include "kernels/common/vendor.h"

namespace gpuops::kernels {

template <class Values>
GPUOPS_DEVICE BitsOf<Values> load_once(const void* from) {
#if !defined(__MUSACC__)
  if constexpr (sizeof(Values) == sizeof(uint4))
    return bit_cast<Word16>(__ldcs(static_cast<const uint4*>(from)));
#endif
  return *static_cast<const BitsOf<Values>*>(from);
}

template <class Values>
GPUOPS_DEVICE void store_once(void* to, const Values& values) {
#if !defined(__MUSACC__)
  if constexpr (sizeof(Values) == sizeof(uint4))
    return __stcs(static_cast<uint4*>(to), bit_cast<uint4>(values));
#endif
  *static_cast<Values*>(to) = values;
}

}  // namespace gpuops::kernels
