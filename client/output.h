/* Write errors of standard output, which stdio defers. Main thread only. */
#ifndef TOKAMAK_CLIENT_OUTPUT_H
#define TOKAMAK_CLIENT_OUTPUT_H

#include "base/error.h"

/* fflush(stdout) that records the first write error. */
void output_flush(void);
/* Flushes, and fails if any write to standard output has failed. */
[[nodiscard]] bool output_check(struct error *error);

#endif
