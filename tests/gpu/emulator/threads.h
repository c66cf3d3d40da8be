// A grid's threads, as coroutines on one host thread. A warp runs until all its lanes wait or yield, and
// warps take turns in an order that changes from round to round.
#pragma once

#include <stdint.h>
#include <vector_types.h>

#include <functional>

// Of the running thread.
extern uint3 threadIdx, blockIdx, gridDim, blockDim;
extern thread_local char (*emulated_shared_memory)[];

namespace emulator
{

constexpr uint32_t WARP_LANES = 32;

struct grid_shape {
    uint32_t block_count, thread_count, cluster_size;
    bool is_cooperative; // otherwise the blocks run one after another
};

void run_grid(grid_shape shape, const std::function<void()> &body);
// After a trap no grid runs, as on a GPU.
[[noreturn]] void trap();
bool has_trapped();

// Lets other warps run. Whatever a thread can spin on must call this.
void yield();
// Waits for the warp, and returns every lane's value.
const uint64_t *exchange(uint64_t value);
// Waits for the warp, whose last lane calls `run` with every lane's argument.
void run_collective(void *argument, void (*run)(void *const *arguments));
void sync_barrier(uint32_t id, uint32_t thread_count);
void sync_cluster();

// A shared address is an offset, with the block's rank in its cluster in the top byte.
constexpr uint32_t CLUSTER_RANK_SHIFT = 24;
uint32_t get_shared_address(const void *pointer);
// Aborts if the range is outside shared memory or misaligned.
char *resolve_shared_address(uint32_t address, uint32_t size_bytes, uint32_t alignment);

// Aborts with the running thread's index unless `condition` holds.
void require(bool condition, const char *requirement);

} // namespace emulator
