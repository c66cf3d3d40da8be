/* Enforces a grammar_token_budget. A PDA reads bytes, so it cannot count tokens: this follows the generated
 * text beside it, and narrows its mask once the budget is spent. */
#ifndef TOKAMAK_TEXT_GRAMMAR_TOKEN_BUDGET_H
#define TOKAMAK_TEXT_GRAMMAR_TOKEN_BUDGET_H

#include "text/grammar.h"

/* A grammar_token_budget that owns its markers. All zeros is no budget. */
struct token_budget {
    char open[GRAMMAR_MAX_DELIMITER_BYTES + 1], close[GRAMMAR_MAX_DELIMITER_BYTES + 1];
    bool starts_open;
    uint32_t max_tokens;
};

enum block_state { BLOCK_MAY_OPEN, BLOCK_OPEN, BLOCK_PASSED };

struct token_budget_tracker {
    const struct token_budget *budget;
    enum block_state state;
    size_t matched_size; /* of the marker that leaves `state` */
    uint32_t token_count;
};

void token_budget_tracker_init(struct token_budget_tracker *tracker, const struct token_budget *budget);
void token_budget_tracker_accept_token(struct token_budget_tracker *tracker, struct str token_text);
/* If the budget is spent, leaves in `mask` only the longest token that continues the closing marker. */
void token_budget_tracker_restrict_mask(const struct token_budget_tracker *tracker,
                                        const struct grammar_vocab *vocab, uint32_t *mask);

#endif
