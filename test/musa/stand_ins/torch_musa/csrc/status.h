// What the files of the stand-in share.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/util/Exception.h>
#include <emulator.h>

namespace stand_in {

constexpr c10::DeviceType kMusa = c10::DeviceType::PrivateUse1;

inline void check(musaError_t status) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != musaErrorMemoryAllocation, "MUSA out of memory");
  TORCH_CHECK(status == musaSuccess, "MUSA error: ", musaGetErrorString(status));
}

}  // namespace stand_in
