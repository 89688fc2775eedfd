// Written by tools/tuning. tuning.h names the values.
#pragma once

#include "plan/gemm/tuning.h"

namespace gpuops {

inline constexpr GemmTuning kH100Tuning{
    132,
    {2.02e-05, 0.138, 0.000409, 1.15e-05, 1.79, 0.748, 0.045, 2.02e-05, 1.53, 3.54e-07, 1.01, 1.01,
     1.49, 0.00325, 0.155, 0.439, 0.168, 1.5, 6.72e-07},
    {{{1.22, 0.65, 0.61, 0.49},
      {1.5, 0.82, 0.84, 0.6},
      {2.32, 0.7, 0.71, 0.92},
      {5.05, 0.96, 0.95, 4.3}},
     1.45,
     5e-7},
    {2.5, 0.017, 3.5e-8, 1.2e-6}};

}  // namespace gpuops
