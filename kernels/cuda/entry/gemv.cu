// The GEMV entry point of one row of variants.h, which the Makefile names as VARIANT.
#include "kernels/cuda/entry/gemv.cuh"

DEFINE_ENTRY(gemv, VARIANT)
