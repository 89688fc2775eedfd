#pragma once

// Marks what the MUSA library, which is built apart, takes from the main one.
#define GPUOPS_EXPORT __attribute__((visibility("default")))
