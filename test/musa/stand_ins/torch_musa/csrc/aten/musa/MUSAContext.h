#pragma once

#include <c10/macros/Export.h>
#include <musa_runtime_api.h>

namespace at::musa {

C10_EXPORT musaDeviceProp* getDeviceProperties(int device);

}  // namespace at::musa
