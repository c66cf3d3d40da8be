/* The inner loops for any CPU: the compiler maps four lanes to SSE2, NEON or scalars. */
#define SIMD_TABLE simd_portable
#define SIMD_NAME "portable"
#define SIMD_TARGET
#define SIMD_SUPPORTED true
#define SIMD_LANES 4
#define SIMD_FMA(a, b, c) ((a) * (b) + (c))

#include "kernels/cpu/simd_loops.h"
