/* Brings a program's tensors from their files into the device's layout. */
#ifndef TOKAMAK_KERNELS_CUDA_HOST_WEIGHTS_H
#define TOKAMAK_KERNELS_CUDA_HOST_WEIGHTS_H

#include "kernels/cuda/plan/lower.h"

/* Makes every copy that `lowered` lists, and returns when they are complete. */
[[nodiscard]] bool cuda_weights_load(const struct lowered *lowered, const struct program *program,
                                     const struct backend_options *options, struct error *error);

#endif
