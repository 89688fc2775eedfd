// Written by tools/tune.py, from 1198 shapes on an NVIDIA H100 80GB HBM3.
// tuning.h names the values.
#include "plan/gemm/tuning.h"

namespace gpuops {

// clang-format off
const GemmTuning kH100Tuning{
    132,
    {1.97e-05, 0.119, 0.000304, 1.08e-05, 0.0013, 1.35, 4.44e-07, 0.14, 1.22, 0.528,
     0.512, 2.02e-05, 2.86e-05, 0.000168, 3.1e-05, 3.69e-05, 0.576, 0.0508, 3.61e-07, 0.842,
     0.175, 1.15, 0.00246, 0.0935, 0.345, 0.244, 0.665, 0.106, 1.09, 5.19e-07},
    {{{0.744, 0.801, 0.624, 0.457},
      {1.12, 0.862, 0.794, 0.439},
      {1.73, 0.771, 0.669, 0.966},
      {4.06, 1.05, 0.803, 3.74}},
     1.62, 8.02e-07},
    {2.01, 0.00655, 4.35e-08, 1.55e-06}};
// clang-format on

}  // namespace gpuops
