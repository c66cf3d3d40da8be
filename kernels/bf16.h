/* Conversions between FP32 and the 16-bit formats. */
#ifndef TOKAMAK_KERNELS_BF16_H
#define TOKAMAK_KERNELS_BF16_H

#include <stdint.h>
#include <string.h>

enum { BF16_NAN = 0x7fc0 };

static inline float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bf16_to_float(uint16_t value)
{
    return float_from_bits((uint32_t)value << 16);
}

/* To nearest, ties to even. */
static inline uint16_t bf16_from_float(float value)
{
    uint32_t bits = float_to_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return BF16_NAN;
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float f16_to_float(uint16_t value)
{
    uint32_t sign = (uint32_t)(value & 0x8000) << 16, magnitude = value & 0x7fff;
    if (magnitude < 0x0400) /* subnormal */
        return float_from_bits(sign | float_to_bits((float)magnitude * 0x1p-24f));
    uint32_t exponent_shift = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    return float_from_bits(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

#endif
