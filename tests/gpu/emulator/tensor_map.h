// What the emulator keeps in a CUtensorMap: three dimensions of 32-bit words, of which a box spans the first.
#pragma once

#include <stdint.h>

struct emulated_tensor_map {
    const char *base;
    uint64_t sizes[2], stride_bytes[2]; // of the outer dimensions
    uint32_t run_bytes, run_count;      // of a box
};
