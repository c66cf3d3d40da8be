/* FP8 E4M3 and the rules by which both back ends quantise to it. A real value is its quantised value times a
 * scale.
 *
 *   weights   as the checkpoint has them, or one FP32 scale for each row (of the rank's own columns)
 *   inputs    of an FP8 matmul: one FP32 scale for each token and FP8_BLOCK columns
 *   KV        one BF16 scale for each token and head's key, after its norm and RoPE, and one for its value
 */
#ifndef TOKAMAK_KERNELS_FP8_H
#define TOKAMAK_KERNELS_FP8_H

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define FP8_FUNCTION static inline __host__ __device__
#else
#define FP8_FUNCTION static inline
#endif

enum { FP8_BLOCK = 128, FP8_MAX = 448, FP8_NAN = 0x7f };

/* The scale for values whose largest magnitude is `amax`. It is never 0, and NaN stays NaN. */
FP8_FUNCTION float fp8_compute_scale(float amax)
{
    return (amax < 0x1p-60f ? 0x1p-60f : amax) * (1.0f / (float)FP8_MAX);
}

FP8_FUNCTION float fp8_to_float(uint8_t quantized)
{
    uint32_t magnitude = quantized & 0x7fu,
             bits = magnitude == FP8_NAN ? 0x7fc00000u : (magnitude + 960) << 20;
    float value;
    memcpy(&value, &bits, sizeof value);
    value = magnitude < 8 ? (float)magnitude * 0x1p-9f : value;
    return quantized & 0x80 ? -value : value;
}

/* Rounds to nearest, ties to even. Values beyond FP8_MAX saturate, as in the GPU's own conversion. */
FP8_FUNCTION uint8_t fp8_from_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t sign = bits >> 24 & 0x80;
    float magnitude = sign ? -value : value;
    bits &= 0x7fffffffu;
    if (bits > 0x7f800000u)
        return FP8_NAN;
    if (magnitude >= (float)FP8_MAX)
        return (uint8_t)(sign | (FP8_NAN - 1));
    if (magnitude >= 0x1p-6f)
        return (uint8_t)(sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - 960));
    /* At 2^14 one FP32 ULP is the smallest FP8 subnormal. */
    magnitude += 0x1p14f;
    memcpy(&bits, &magnitude, sizeof bits);
    return (uint8_t)(sign | (bits & 15));
}

#endif
