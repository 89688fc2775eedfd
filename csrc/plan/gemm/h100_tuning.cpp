// Written by tools/tune.py, from 1320 shapes on an NVIDIA H100 80GB HBM3.
// tuning.h names the values.
#include "plan/gemm/tuning.h"

namespace gpuops {

// clang-format off
const GemmTuning kH100Tuning{
    132,
    {1.68e-05, 0.135, 0.000609, 1.16e-05, 1.82, 0.824, 0.136,
     3.34e-05, 1.37, 3.67e-07, 1.07, 1.01, 1.21,
     0.00333, 0.445, 0.335, 0.076, 1.43, 6.54e-07},
    {{{0.744, 0.801, 0.624, 0.457},
      {1.12, 0.862, 0.794, 0.439},
      {1.73, 0.771, 0.669, 0.966},
      {4.06, 1.05, 0.803, 3.74}},
     1.62, 8.02e-07},
    {2.01, 0.00655, 4.35e-08, 1.55e-06}};
// clang-format on

}  // namespace gpuops
