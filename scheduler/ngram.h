/* Prompt lookup: finds a sequence's last n-gram earlier in that sequence, and proposes the tokens that
 * followed it. */
#ifndef TOKAMAK_SCHEDULER_NGRAM_H
#define TOKAMAK_SCHEDULER_NGRAM_H

#include "scheduler/drafter.h"

struct ngram_drafter {
    struct drafter drafter;
    uint32_t min_length, max_length; /* tokens that must match; the longest match wins, then the latest */
};

struct ngram_drafter ngram_make_drafter(uint32_t min_length, uint32_t max_length);

#endif
