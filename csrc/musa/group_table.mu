// mcc compiles only files named .mu.
#include "kernels/portable/group_table.cu"
