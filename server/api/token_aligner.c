#include "server/api/token_aligner.h"

#include <stdlib.h>

#include "base/memory.h"

void token_aligner_deinit(struct token_aligner *aligner)
{
    buf_deinit(&aligner->text);
    free(aligner->end_offsets);
    *aligner = (struct token_aligner){};
}

void token_aligner_push_token(struct token_aligner *aligner, struct str decoded)
{
    buf_append(&aligner->text, decoded);
    MEMORY_RESERVE(aligner->end_offsets, aligner->token_capacity, aligner->token_count + 1);
    aligner->end_offsets[aligner->token_count++] = (uint32_t)aligner->text.size;
}

/* After a gap the content is the most recent text, so the last occurrence is the right one. The gap may hold
 * earlier ones. Returns the size of the text if there is none. */
static size_t find_content(const struct token_aligner *aligner, struct str content, bool is_contiguous)
{
    struct str rest = str_slice(buf_str(&aligner->text), aligner->matched_bytes, aligner->text.size);
    if (is_contiguous && str_starts_with(rest, content))
        return aligner->matched_bytes;
    for (; rest.size >= content.size; rest.size--)
        if (str_ends_with(rest, content))
            return aligner->matched_bytes + rest.size - content.size;
    return aligner->text.size;
}

struct token_range token_aligner_match_text(struct token_aligner *aligner, struct str content,
                                            bool is_contiguous)
{
    size_t offset = find_content(aligner, content, is_contiguous);
    aligner->matched_bytes = offset < aligner->text.size ? offset + content.size : offset;
    const uint32_t *end_offsets = aligner->end_offsets;
    uint32_t begin = aligner->matched_token;
    while (begin + 1 < aligner->token_count && end_offsets[begin] <= offset)
        begin++;
    uint32_t last = begin;
    while (last + 1 < aligner->token_count && end_offsets[last] < aligner->matched_bytes)
        last++;
    /* Preceding tokens without text hold the first bytes of a character. */
    while (begin && end_offsets[begin - 1] == (begin > 1 ? end_offsets[begin - 2] : 0))
        begin--;
    aligner->matched_token = last;
    return (struct token_range){begin, last + 1};
}
