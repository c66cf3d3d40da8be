/* Where a traced step's time went, by kind of op. */
#ifndef TOKAMAK_BENCH_GPU_SUMMARY_H
#define TOKAMAK_BENCH_GPU_SUMMARY_H

#include "kernels/cuda/plan/trace.h"

/* An op lasts from when the last SM ended the op before until the last SM ends it. Each mark is given as the
 * first, mean and last SM's, in microseconds from that start, averaged over the layers. */
void summary_print_trace(const struct trace *trace);

#endif
