#pragma once

#include <c10/core/Device.h>
#include <musa_runtime_api.h>

namespace c10::musa {

class MUSAStream {
 public:
  explicit MUSAStream(musaStream_t stream) : stream_(stream) {}
  musaStream_t stream() const { return stream_; }

 private:
  musaStream_t stream_;
};

C10_EXPORT MUSAStream getCurrentMUSAStream(DeviceIndex device = -1);

}  // namespace c10::musa
