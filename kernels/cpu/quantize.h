/* The rules of kernels/fp8.h for values that are stored as FP8. Each call returns the scale, which is NaN if
 * any of the values is. */
#ifndef TOKAMAK_KERNELS_CPU_QUANTIZE_H
#define TOKAMAK_KERNELS_CPU_QUANTIZE_H

#include "kernels/bf16.h"
#include "kernels/fp8.h"

/* Magnitudes order as their bits do, with NaN above all. */
static inline float quantize_compute_scale(const float *values, size_t count)
{
    uint32_t amax_bits = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t magnitude = float_to_bits(values[i]) & 0x7fffffff;
        amax_bits = magnitude > amax_bits ? magnitude : amax_bits;
    }
    return fp8_compute_scale(float_from_bits(amax_bits));
}

static inline float quantize_weights(uint8_t *quantized, const float *row, size_t cols)
{
    float scale = quantize_compute_scale(row, cols);
    for (size_t i = 0; i < cols; i++)
        quantized[i] = fp8_from_float(row[i] / scale);
    return scale;
}

/* A key or a value. The scale is BF16. */
static inline uint16_t quantize_head(uint8_t *quantized, const float *head, size_t head_dim)
{
    uint16_t scale = bf16_from_float(quantize_compute_scale(head, head_dim));
    float inverse = 1 / bf16_to_float(scale);
    for (size_t i = 0; i < head_dim; i++)
        quantized[i] = fp8_from_float(head[i] * inverse);
    return scale;
}

#endif
