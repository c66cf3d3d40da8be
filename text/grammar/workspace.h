/* One compilation's work budget, its allocations, and its first error.
 *
 * The error is sticky: after it every step returns immediately with an empty result, so callers may ignore
 * results and check only in loop conditions. */
#ifndef TOKAMAK_TEXT_GRAMMAR_WORKSPACE_H
#define TOKAMAK_TEXT_GRAMMAR_WORKSPACE_H

#include "base/error.h"
#include "text/grammar/intern.h"

#include <stddef.h>

/* All zeros is a fresh workspace. */
struct workspace {
    size_t used_units;
    size_t extra_units; /* added to the budget */
    size_t trial_limit; /* on `used_units` during a trial, else 0 */
    bool failed;
    bool is_exhausted; /* the failure is the budget's */
    struct error error;
    void **owned;
    size_t owned_count, owned_capacity;
    struct intern_table patterns; /* compiled by regex_compile: a mode and a pattern */
    const void **pattern_dfas;    /* by id in `patterns`; nullptr after a failure */
    size_t pattern_capacity;
};

/* Charges `units` to the budget; a unit is about 10 ns or 4 bytes. False once the compilation has failed. */
bool workspace_charge(struct workspace *workspace, size_t units);
/* Returns false. Only the first message is kept. */
bool workspace_fail(struct workspace *workspace, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* A trial is work that may fail without failing the compilation, within a fraction of the budget. It must
 * leave no state behind but allocations. Trials do not nest. Beginning one is false, and needs no end, if the
 * compilation has failed; ending one is whether it succeeded. */
[[nodiscard]] bool workspace_begin_trial(struct workspace *workspace);
[[nodiscard]] bool workspace_end_trial(struct workspace *workspace);
/* Zeroed memory that is charged to the budget, and lives as long as the workspace. Never nullptr. */
void *workspace_alloc(struct workspace *workspace, size_t count, size_t item_bytes)
    __attribute__((returns_nonnull));
void workspace_deinit(struct workspace *workspace);

#endif
