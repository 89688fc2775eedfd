// mcc compiles only files named .mu.
#include "kernels/portable/gather.cu"
