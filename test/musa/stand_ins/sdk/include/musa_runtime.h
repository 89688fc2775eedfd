#pragma once

#include "musa_runtime_api.h"

#if defined(__CUDA__)
#include "language_for_clang.h"
#else
#include "language_for_host.h"
#endif
