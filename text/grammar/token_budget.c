#include "text/grammar/token_budget.h"

#include "text/grammar/vocab.h"

#include <ctype.h>
#include <string.h>

void token_budget_tracker_init(struct token_budget_tracker *tracker, const struct token_budget *budget)
{
    *tracker = (struct token_budget_tracker){.budget = budget,
                                             .state = !*budget->close       ? BLOCK_PASSED
                                                      : budget->starts_open ? BLOCK_OPEN
                                                                            : BLOCK_MAY_OPEN};
}

/* The longest prefix of `marker` that ends its first `matched_size` bytes followed by `byte`. */
static size_t advance_match(const char *marker, size_t matched_size, char byte)
{
    for (size_t size = matched_size + 1; size > 0; size--)
        if (marker[size - 1] == byte && memcmp(marker, marker + matched_size + 1 - size, size - 1) == 0)
            return size;
    return 0;
}

static void accept_byte(struct token_budget_tracker *tracker, char byte)
{
    bool is_open = tracker->state == BLOCK_OPEN;
    const char *marker = is_open ? tracker->budget->close : tracker->budget->open;
    if (is_open)
        tracker->matched_size = advance_match(marker, tracker->matched_size, byte);
    else if (byte == marker[tracker->matched_size])
        tracker->matched_size++;
    else if (tracker->matched_size > 0 || !isspace((unsigned char)byte))
        tracker->state = BLOCK_PASSED;
    if (!marker[tracker->matched_size]) {
        tracker->state = is_open ? BLOCK_MAY_OPEN : BLOCK_OPEN;
        tracker->matched_size = 0;
    }
}

void token_budget_tracker_accept_token(struct token_budget_tracker *tracker, struct str token_text)
{
    bool was_open = tracker->state == BLOCK_OPEN;
    for (size_t i = 0; i < token_text.size && tracker->state != BLOCK_PASSED; i++)
        accept_byte(tracker, token_text.data[i]);
    tracker->token_count += was_open && tracker->state == BLOCK_OPEN;
}

/* Of tokens with the same text the last is taken, as an added token's id follows those of the byte tokens. */
void token_budget_tracker_restrict_mask(const struct token_budget_tracker *tracker,
                                        const struct grammar_vocab *vocab, uint32_t *mask)
{
    if (tracker->state != BLOCK_OPEN || tracker->token_count < tracker->budget->max_tokens)
        return;
    struct str rest = str_from(tracker->budget->close + tracker->matched_size);
    size_t best_size = 0;
    uint32_t best_token = 0;
    for (uint32_t token = 0; token < vocab->size; token++) {
        struct str text =
            mask[token / 32] >> token % 32 & 1 ? vocab_get_token_text(vocab, (int32_t)token) : STR("");
        if (text.size > 0 && text.size >= best_size && *text.data == *rest.data &&
            str_starts_with(rest, text)) {
            best_size = text.size;
            best_token = token;
        }
    }
    if (best_size == 0)
        return;
    memset(mask, 0, vocab->mask_words * sizeof *mask);
    mask[best_token / 32] = 1U << best_token % 32;
}
