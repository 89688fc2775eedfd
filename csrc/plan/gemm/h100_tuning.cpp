// Written by tools/tune.py, from 1200 shapes on an NVIDIA H100 80GB HBM3.
// tuning.h names the values.
#include "plan/gemm/tuning.h"

namespace gpuops {

// clang-format off
const GemmTuning kH100Tuning{
    132,
    {1.71e-05, 0.139, 0.000608, 1.12e-05, 1.87, 0.798, 0.153,
     3.31e-05, 1.35, 3.63e-07, 1.07, 0.971, 1.21,
     0.00322, 0.444, 0.316, 0.0637, 1.43, 6.66e-07},
    {{{0.744, 0.801, 0.624, 0.457},
      {1.12, 0.862, 0.794, 0.44},
      {1.73, 0.771, 0.669, 0.966},
      {4.06, 1.05, 0.804, 3.74}},
     1.62, 8e-07},
    {2.01, 0.00652, 4.2e-08, 1.58e-06}};
// clang-format on

}  // namespace gpuops
