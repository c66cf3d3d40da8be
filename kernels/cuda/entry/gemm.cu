// The GEMM entry point of one row of variants.h, which the Makefile names as VARIANT.
#include "kernels/cuda/entry/gemm.cuh"

DEFINE_ENTRY(gemm, VARIANT)
