// mcc compiles only files named .mu.
#include "kernels/portable/copy_runs.cu"
