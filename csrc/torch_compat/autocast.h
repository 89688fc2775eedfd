#pragma once

#include <ATen/autocast_mode.h>

namespace gpuops {

// While it lives, autocast is off for the device, and cast() gives the region's dtype.
class AutocastRegion {
 public:
  explicit AutocastRegion(at::DeviceType device)
      : guard_(at::autocast::get_autocast_dispatch_key_from_device_type(device)), device_(device) {}

  at::ScalarType dtype() const { return at::autocast::get_autocast_dtype(device_); }

  // Passes on all but floating-point tensors as they are, and casts a weight once for a region.
  template <class Argument>
  auto cast(const Argument& argument) const {
    return at::autocast::cached_cast(dtype(), argument, device_);
  }

 private:
  const c10::impl::ExcludeDispatchKeyGuard guard_;
  const at::DeviceType device_;
};

}  // namespace gpuops
