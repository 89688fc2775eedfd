// The emulated device as PyTorch's core sees it: an allocator, a guard and hooks.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "aten/musa/MUSAContext.h"
#include "core/MUSAStream.h"
#include "status.h"

namespace stand_in {
namespace {

thread_local int current_streams[emulator::kDevices];

c10::Device current_device() {
  int index;
  check(musaGetDevice(&index));
  return {kMusa, static_cast<c10::DeviceIndex>(index)};
}

c10::Device or_current(c10::Device device) {
  TORCH_CHECK(device.index() < emulator::kDevices, "MUSA error: no such device");
  return device.has_index() ? device : current_device();
}

struct Allocator final : c10::Allocator {
  static void release(void* pointer) { musaFree(pointer); }

  c10::DataPtr allocate(size_t bytes) override {
    void* pointer;
    check(musaMalloc(&pointer, bytes));
    return {pointer, pointer, release, current_device()};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};

// Work is done when its launch returns, so events have nothing to wait for.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return kMusa; }
  c10::DeviceIndex deviceCount() const noexcept override { return emulator::kDevices; }
  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override { check(musaSetDevice(or_current(device).index())); }
  void uncheckedSetDevice(Device device) const noexcept override { musaSetDevice(device.index()); }

  Device exchangeDevice(Device device) const override {
    const Device earlier = current_device();
    setDevice(device);
    return earlier;
  }

  Stream getStream(Device device) const override {
    device = or_current(device);
    return Stream(Stream::UNSAFE, device, current_streams[device.index()]);
  }

  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, or_current(device));
  }

  Stream getNewStream(Device device, int) const override {
    const c10::DeviceGuard guard(or_current(device));
    musaStream_t stream;
    check(musaStreamCreate(&stream));
    return Stream(Stream::UNSAFE, current_device(), stream->number);
  }

  Stream exchangeStream(Stream stream) const override {
    const Stream earlier = getStream(stream.device());
    current_streams[earlier.device_index()] = static_cast<int>(stream.id());
    return earlier;
  }

  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { check(musaDeviceSynchronize()); }
  void synchronizeStream(const Stream&) const override { check(musaDeviceSynchronize()); }
  void synchronizeDevice(c10::DeviceIndex) const override { check(musaDeviceSynchronize()); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

const bool is_registered = [] {
  c10::SetAllocator(kMusa, new Allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

}  // namespace
}  // namespace stand_in

c10::musa::MUSAStream c10::musa::getCurrentMUSAStream(DeviceIndex index) {
  const Stream stream = stand_in::Guard().getStream({stand_in::kMusa, index});
  return MUSAStream(emulator::stream_of(stream.device_index(), static_cast<int>(stream.id())));
}

musaDeviceProp* at::musa::getDeviceProperties(int device) {
  thread_local musaDeviceProp properties;
  stand_in::check(musaGetDeviceProperties(&properties, device));
  return &properties;
}
