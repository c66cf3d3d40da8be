// Which tokens and features a thread holds, so that each epilogue is written once for every layout of
// accumulators.
//
// A span is WIDTH adjacent features of one token, shared by LANES adjacent lanes. Each lane holds RUNS runs
// of RUN features, and several spans at once so that their latencies overlap.
//
//                              LANES  RUN  RUNS    lane 0 holds features
//   GEMV, one or two row tiles     4    2  1, 2    0 1 | 8 9
//   wgmma, tokens on the M side    4    2    16    0 1 | 8 9 | 16 17 | ...
//   a row from memory             32    4     1    0 1 2 3
//
// Features past the end of a matrix hold zeros.
#pragma once

#include "kernels/cuda/format/e4m3.cuh"
#include "kernels/cuda/runtime/block.cuh"

template <uint32_t LANE_COUNT, uint32_t RUN_SIZE, uint32_t RUN_COUNT, uint32_t SPAN_COUNT = 1>
struct fragment {
    static constexpr uint32_t LANES = LANE_COUNT, RUN = RUN_SIZE, RUNS = RUN_COUNT, SPANS = SPAN_COUNT;
    static constexpr uint32_t COUNT = RUN * RUNS, WIDTH = LANES * COUNT;
    static_assert((LANES == 4 && RUN == 2) || (RUN == 4 && RUNS == 1));

    float values[SPANS][COUNT];
    uint32_t tokens[SPANS], first_features[SPANS];
    bool is_valid[SPANS]; // whether the span is stored
    uint32_t lane;        // among the LANES

    METHOD void set_span(uint32_t span, uint32_t token, uint32_t first_feature, bool valid)
    {
        tokens[span] = token;
        first_features[span] = first_feature;
        is_valid[span] = valid;
    }

    METHOD void set_vector(uint32_t span, float4 vector)
    {
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++)
            values[span][i] = get_element(vector, i);
    }

    METHOD float4 get_vector(uint32_t span) const
    {
        static_assert(COUNT == 4);
        return {values[span][0], values[span][1], values[span][2], values[span][3]};
    }

    // Of value i, from the span's first feature.
    METHOD uint32_t get_offset(uint32_t i) const
    {
        return i / RUN * LANES * RUN + lane * RUN + i % RUN;
    }

    // Whether to store at `offset` in rows of `width`, a multiple of 64.
    METHOD bool is_stored(uint32_t span, uint32_t offset, uint32_t width) const
    {
        return is_valid[span] && (WIDTH < 64 || first_features[span] + (offset & ~63u) < width);
    }

    // The value of the feature 8 away from value i's: see layout_get_paired_row.
    METHOD float get_partner(uint32_t span, uint32_t i) const
    {
        if constexpr (RUN == 2)
            return values[span][i ^ 2];
        else
            return __shfl_xor_sync(ALL_LANES, values[span][i], 2);
    }

    METHOD float reduce_sum_of_squares(uint32_t span) const
    {
        float sums[2] = {};
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++)
            sums[i % 2] = fmaf(values[span][i], values[span][i], sums[i % 2]);
        return reduce_sum<LANES>(sums[0] + sums[1]);
    }

    METHOD float reduce_amax(uint32_t span) const
    {
        float amaxes[2] = {};
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++)
            amaxes[i % 2] = fmaxf(amaxes[i % 2], fabsf(values[span][i]));
        float amax = fmaxf(amaxes[0], amaxes[1]);
        if constexpr (LANES == 32)
            return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(amax)));
        else
            return reduce_max<LANES>(amax);
    }

    // These three call `store(offset, vector)` with the widest vectors that the lanes can put together.

    template <class Store> METHOD void pack_as_floats(uint32_t span, Store store) const
    {
        if constexpr (RUN == 4)
            store(get_offset(0), get_vector(span));
        else
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i += 2)
                store(get_offset(i), float2{values[span][i], values[span][i + 1]});
    }

    template <class Store> METHOD void pack_as_bf16(uint32_t span, Store store) const
    {
        auto get_pair = [&](uint32_t i) { return pack_bf16(values[span][i], values[span][i + 1]); };
        if constexpr (RUN == 4) {
            store(get_offset(0), uint2{get_pair(0), get_pair(2)});
        } else if constexpr (RUNS % 4 == 0) {
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i += 8)
                store(4 * i + 8 * lane,
                      transpose_quad({get_pair(i), get_pair(i + 2), get_pair(i + 4), get_pair(i + 6)}));
        } else {
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i += 2)
                store(get_offset(i), get_pair(i));
        }
    }

    template <class Store> METHOD void pack_as_fp8(uint32_t span, float inverse_scale, Store store) const
    {
        auto get_four = [&](uint32_t i) { return quantize_e4m3(&values[span][i], inverse_scale); };
        if constexpr (RUN == 4) {
            store(get_offset(0), get_four(0));
        } else {
            static_assert(RUNS % 8 == 0);
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i += 16) {
                uint4 v = transpose_quad({get_four(i), get_four(i + 4), get_four(i + 8), get_four(i + 12)});
                store(4 * i + 16 * lane, uint4{__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410),
                                               __byte_perm(v.x, v.y, 0x7632), __byte_perm(v.z, v.w, 0x7632)});
            }
        }
    }
};

// Zeros, with no span set.
template <class Fragment> DEVICE Fragment make_fragment()
{
    Fragment x = {};
    x.lane = thread_id() % Fragment::LANES;
    return x;
}

template <class Vector> DEVICE void store_vector(void *to, Vector vector)
{
    *(Vector *)to = vector;
}

// Into row-major floats, whose rows are padded to whole spans.
template <class Fragment> DEVICE void store_float_rows(const Fragment &x, float *rows, uint32_t stride)
{
#pragma unroll
    for (uint32_t span = 0; span < Fragment::SPANS; span++)
        x.pack_as_floats(span, [&](uint32_t offset, auto vector) {
            if (x.is_valid[span])
                store_vector(rows + ((size_t)x.tokens[span] * stride + x.first_features[span]) + offset,
                             vector);
        });
}

// Into row-major BF16.
template <class Fragment> DEVICE void store_bf16_rows(const Fragment &x, void *rows, uint32_t width)
{
#pragma unroll
    for (uint32_t span = 0; span < Fragment::SPANS; span++) {
        uint16_t *to = (uint16_t *)rows + ((size_t)x.tokens[span] * width + x.first_features[span]);
        x.pack_as_bf16(span, [&](uint32_t offset, auto vector) {
            if (x.is_stored(span, offset, width))
                store_vector(to + offset, vector);
        });
    }
}
