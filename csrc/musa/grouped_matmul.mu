// mcc compiles only files named .mu.
#include "kernels/portable/grouped_matmul.cu"
