#include "tests/gpu/emulator/mma.h"

#include <math.h>
#include <string.h>

#include <array>
#include <bit>

#include "kernels/fp8.h"
#include "tests/gpu/emulator/threads.h"

namespace emulator
{

constexpr uint32_t WARP_ROWS = 16, BF16_DEPTH = 16, FP8_DEPTH = 128, MAX_WIDTH = 256;

using left_matrix = float[WARP_ROWS][FP8_DEPTH];
using right_matrix = float[FP8_DEPTH][MAX_WIDTH];

static float unpack_bf16(uint32_t pair, uint32_t index)
{
    return std::bit_cast<float>(pair >> 16 * index << 16);
}

static void unpack_left_fragment(left_matrix &a, uint32_t lane, const uint32_t *registers)
{
    for (uint32_t i = 0; i < 8; i++)
        a[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] = unpack_bf16(registers[i / 2], i % 2);
}

struct mma_operands {
    float *accum;
    const uint32_t *a, *b;
};

// In doubles, as FP8 operands arrive as BF16 subnormals, which slow a host's floats.
static void run_mma(void *const *arguments)
{
    auto lanes = (const mma_operands *const *)arguments;
    left_matrix a;
    double b[BF16_DEPTH][8];
    for (uint32_t lane = 0; lane < WARP_LANES; lane++) {
        unpack_left_fragment(a, lane, lanes[lane]->a);
        for (uint32_t i = 0; i < 4; i++)
            b[i / 2 * 8 + lane % 4 * 2 + i % 2][lane / 4] = unpack_bf16(lanes[lane]->b[i / 2], i % 2);
    }
    for (uint32_t row = 0; row < WARP_ROWS; row++) {
        double sums[8] = {};
        for (uint32_t k = 0; k < BF16_DEPTH; k++)
            for (uint32_t col = 0; col < 8; col++)
                sums[col] += a[row][k] * b[k][col];
        for (uint32_t col = 0; col < 8; col++) {
            float &accum = lanes[row % 8 * 4 + col / 2]->accum[row / 8 * 2 + col % 2];
            accum += (float)sums[col];
            if (isnan(accum)) // the only NaN that a GPU's arithmetic makes
                accum = std::bit_cast<float>(0x7fffffff);
        }
    }
}

void multiply_fragments(float *accum, const uint32_t (&a)[4], const uint32_t (&b)[2])
{
    mma_operands operands = {accum, a, b};
    run_collective(&operands, run_mma);
}

static uint32_t get_descriptor_field(uint64_t descriptor, uint32_t shift)
{
    return (uint32_t)(descriptor >> shift & 0x3fff) * 16;
}

// The 16 bytes from `offset_bytes` in a row.
static const uint8_t *get_operand_vector(uint64_t descriptor, uint32_t row, uint32_t offset_bytes)
{
    uint32_t address = get_descriptor_field(descriptor, 0) + row / 8 * get_descriptor_field(descriptor, 32) +
                       row % 8 * 128 + offset_bytes / 128 * get_descriptor_field(descriptor, 16) +
                       offset_bytes % 128;
    uint32_t rank_bits = get_shared_address(*emulated_shared_memory) >> CLUSTER_RANK_SHIFT
                                                                            << CLUSTER_RANK_SHIFT;
    return (const uint8_t *)resolve_shared_address(rank_bits | (address ^ (address / 128 % 8 * 16)), 16, 16);
}

static void load_operand_row(uint64_t descriptor, uint32_t row, uint32_t count, bool is_fp8, float *values,
                             size_t stride)
{
    static const auto fp8_values = [] {
        std::array<float, 256> table;
        for (uint32_t code = 0; code < table.size(); code++)
            table[code] = code % 128 == 127 ? NAN : fp8_to_float((uint8_t)code);
        return table;
    }();
    for (uint32_t first = 0; first < count; first += is_fp8 ? 16 : 8) {
        const uint8_t *vector = get_operand_vector(descriptor, row, is_fp8 ? first : 2 * first);
        for (uint32_t i = 0; i < (is_fp8 ? 16 : 8); i++)
            values[(first + i) * stride] =
                is_fp8 ? fp8_values[vector[i]] : unpack_bf16(((const uint16_t *)vector)[i], 0);
    }
}

static void load_wgmma_operands(const wgmma_operands *const *lanes, left_matrix &a, right_matrix &b)
{
    const wgmma_operands &op = *lanes[0];
    uint32_t depth = op.is_fp8 ? FP8_DEPTH : BF16_DEPTH, first_row = threadIdx.x / WARP_LANES % 4 * WARP_ROWS;
    for (uint32_t lane = 0; lane < WARP_LANES; lane++) {
        require(lanes[lane]->a_descriptor == op.a_descriptor && lanes[lane]->b_descriptor == op.b_descriptor,
                "a warp's wgmma descriptors must agree");
        if (op.a_registers)
            unpack_left_fragment(a, lane, lanes[lane]->a_registers);
    }
    for (uint32_t row = 0; !op.a_registers && row < WARP_ROWS; row++)
        load_operand_row(op.a_descriptor, first_row + row, depth, op.is_fp8, a[row], 1);
    for (uint32_t k = 0; op.is_b_transposed && k < depth; k++)
        load_operand_row(op.b_descriptor, k, op.width, op.is_fp8, b[k], 1);
    for (uint32_t col = 0; !op.is_b_transposed && col < op.width; col++)
        load_operand_row(op.b_descriptor, col, depth, op.is_fp8, &b[0][col], MAX_WIDTH);
}

static void run_wgmma(void *const *arguments)
{
    auto lanes = (const wgmma_operands *const *)arguments;
    const wgmma_operands op = *lanes[0];
    static left_matrix a;
    static right_matrix b;
    load_wgmma_operands(lanes, a, b);
    for (uint32_t row = 0; row < WARP_ROWS; row++) {
        float sums[MAX_WIDTH] = {};
        for (uint32_t k = 0; k < (op.is_fp8 ? FP8_DEPTH : BF16_DEPTH); k++)
            for (size_t col = 0; col < op.width; col++)
                sums[col] += a[row][k] * b[k][col];
        for (uint32_t quad_lane = 0; quad_lane < 4; quad_lane++) {
            float *accum = lanes[row % 8 * 4 + quad_lane]->accum + row / 8 * 2;
            for (size_t j = 0; j < op.width / 8; j++)
                for (size_t e = 0; e < 2; e++)
                    accum[4 * j + e] =
                        (op.accumulates ? accum[4 * j + e] : 0) + sums[8 * j + 2 * quad_lane + e];
        }
    }
}

void multiply_warpgroup_tile(wgmma_operands operands)
{
    run_collective(&operands, run_wgmma);
}

struct matrix_move {
    uint32_t row_address, *registers;
    bool is_store;
};

static void run_matrix_move(void *const *arguments)
{
    auto lanes = (const matrix_move *const *)arguments;
    for (uint32_t lane = 0; lane < WARP_LANES; lane++) {
        char *row = resolve_shared_address(lanes[lane]->row_address, 16, 16);
        for (size_t col = 0; col < 8; col++) {
            char *element = (char *)&lanes[4 * col + lane % 8 / 2]->registers[lane / 8] + lane % 2 * 2;
            if (lanes[0]->is_store)
                memcpy(row + 2 * col, element, 2);
            else
                memcpy(element, row + 2 * col, 2);
        }
    }
}

void move_transposed_matrices(uint32_t row_address, uint32_t *registers, bool is_store)
{
    matrix_move move = {row_address, registers, is_store};
    run_collective(&move, run_matrix_move);
}

} // namespace emulator
