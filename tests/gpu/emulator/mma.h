// The tensor cores. Each function is collective over a warp, and has its result at once.
#pragma once

#include <stdint.h>

namespace emulator
{

// m16n8k16 of BF16.
void multiply_fragments(float *accum, const uint32_t (&a)[4], const uint32_t (&b)[2]);

// A warp's 16 rows of a wgmma, with operands in the 128-byte swizzle.
struct wgmma_operands {
    float *accum;
    const uint32_t *a_registers; // or nullptr, with a_descriptor
    uint64_t a_descriptor, b_descriptor;
    uint32_t width;
    bool accumulates, is_b_transposed;
    bool is_fp8; // and of 128 columns
};

void multiply_warpgroup_tile(wgmma_operands operands);

// Four matrices of 8 x 8 16-bit values, of which each lane names a row.
void move_transposed_matrices(uint32_t row_address, uint32_t *registers, bool is_store);

} // namespace emulator
