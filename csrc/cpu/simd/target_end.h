// Ends what target_begin.h began.
#pragma once

#if defined(GPUOPS_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
