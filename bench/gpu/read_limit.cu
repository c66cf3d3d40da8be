// Prints how many GB/s a kernel that does nothing else reads from the GPU's memory, then the GPU's name.
#include <stdint.h>
#include <stdio.h>

constexpr size_t BUFFER_BYTES = 16ull << 30;
constexpr uint32_t THREADS = 256, LOADS = 8, ITERATIONS = 10;

// The store never happens, but the compiler cannot know.
static __global__ void read_all(uint4 *words)
{
    uint32_t seen = 0;
#pragma unroll
    for (uint32_t i = 0; i < LOADS; i++) {
        uint4 word = __ldcs(&words[((size_t)blockIdx.x * LOADS + i) * THREADS + threadIdx.x]);
        seen |= word.x | word.y | word.z | word.w;
    }
    if (seen == 0)
        words[0].x = 1;
}

int main()
{
    uint4 *words = nullptr;
    cudaDeviceProp properties;
    cudaEvent_t start, stop;
    float best_ms = 1e9f, ms = 0;
    cudaGetDeviceProperties(&properties, 0);
    cudaEventCreate(&start);
    cudaEventCreate(&stop);
    if (cudaMalloc(&words, BUFFER_BYTES) == cudaSuccess &&
        cudaMemset(words, 0x5a, BUFFER_BYTES) == cudaSuccess)
        for (uint32_t iteration = 0; iteration < ITERATIONS; iteration++) {
            cudaEventRecord(start);
            read_all<<<BUFFER_BYTES / sizeof *words / LOADS / THREADS, THREADS>>>(words);
            cudaEventRecord(stop);
            cudaEventSynchronize(stop);
            cudaEventElapsedTime(&ms, start, stop);
            best_ms = ms < best_ms ? ms : best_ms;
        }
    if (cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
        fprintf(stderr, "cannot measure the GPU's memory: %s\n", cudaGetErrorString(status));
        return 1;
    }
    printf("%.0f %s\n", BUFFER_BYTES / 1e6 / best_ms, properties.name);
    return 0;
}
