/* Drafts that miss, for any sequence that does not generate token 0. The real lookup still runs, so that
 * bench/speculation.py measures its cost. */
#include <string.h>

#include "scheduler/ngram.h"
#include "tests/faults/faults.h"

DECLARE_WRAPPER(ngram_make_drafter);

static uint32_t propose_missing_drafts(void *state, const int32_t *tokens, uint32_t count, int32_t *drafts,
                                       uint32_t limit)
{
    real_ngram_make_drafter(1, 1).drafter.propose(state, tokens, count, drafts, limit);
    memset(drafts, 0, limit * sizeof *drafts);
    return limit;
}

struct ngram_drafter wrap_ngram_make_drafter(uint32_t min_length, uint32_t max_length)
{
    struct ngram_drafter ngram = real_ngram_make_drafter(min_length, max_length);
    if (injected_faults.missing_drafts)
        ngram.drafter.propose = propose_missing_drafts;
    return ngram;
}
