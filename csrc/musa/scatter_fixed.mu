// mcc compiles only files named .mu.
#include "kernels/portable/scatter_fixed.cu"
