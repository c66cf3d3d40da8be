/* The trie's first level is a table, so text without added tokens costs one lookup a byte. */
#include "text/tokenizer/added.h"

#include "base/memory.h"
#include "text/tokenizer/unicode.h"

#include <stdlib.h>

/* Node 0 is unused, so that 0 means none. */
struct added_node {
    uint32_t child, sibling;
    uint8_t byte;
    struct added_token token; /* with TOKEN_NONE where no token ends */
};

/* Node 0 stands for the root. */
static uint32_t find_child(const struct added_set *set, uint32_t node, uint8_t byte)
{
    if (node == 0)
        return set->first_nodes[byte];
    uint32_t child = set->nodes[node].child;
    while (child && set->nodes[child].byte != byte)
        child = set->nodes[child].sibling;
    return child;
}

void added_set_put(struct added_set *set, struct str content, struct added_token token)
{
    MEMORY_RESERVE(set->nodes, set->node_capacity, set->node_count + content.size + 1);
    uint32_t node = 0;
    for (size_t i = 0; i < content.size; i++) {
        uint8_t byte = (uint8_t)content.data[i];
        uint32_t child = find_child(set, node, byte);
        if (!child) {
            child = (uint32_t)++set->node_count;
            uint32_t *link = node ? &set->nodes[node].child : &set->first_nodes[byte];
            set->nodes[child] = (struct added_node){.sibling = *link, .byte = byte, .token.id = TOKEN_NONE};
            *link = child;
        }
        node = child;
    }
    set->nodes[node].token = token;
}

/* The longest added token that starts at `start` and passes the filter, or nullptr. */
static const struct added_token *find_longest_match(const struct added_scan *scan, size_t start, size_t *end)
{
    const struct added_token *token = nullptr;
    uint32_t node = 0;
    for (size_t offset = start;
         offset < scan->text.size && (node = find_child(scan->set, node, (uint8_t)scan->text.data[offset]));
         offset++) {
        const struct added_token *candidate = &scan->set->nodes[node].token;
        if (candidate->id != TOKEN_NONE &&
            (!scan->filter || scan->filter(scan->filter_context, candidate->id, start, offset + 1))) {
            token = candidate;
            *end = offset + 1;
        }
    }
    return token;
}

int32_t added_set_find(const struct added_set *set, struct str content)
{
    size_t end = 0;
    const struct added_token *token =
        find_longest_match(&(struct added_scan){.set = set, .text = content}, 0, &end);
    return token && end == content.size ? token->id : TOKEN_NONE;
}

void added_set_deinit(struct added_set *set)
{
    free(set->nodes);
}

static bool is_single_word(struct str text, size_t start, size_t end)
{
    return (start == 0 || !unicode_is_word(unicode_decode_previous(text, start).code)) &&
           (end == text.size || !unicode_is_word(utf8_decode(text, end).code));
}

struct added_match added_scan_next(struct added_scan *scan)
{
    struct str text = scan->text;
    size_t consumed_end = scan->consumed_end;
    while (scan->set->node_count && scan->search_from < text.size) {
        size_t token_start = scan->search_from, start = token_start, end = start + 1;
        const struct added_token *token = find_longest_match(scan, start, &end);
        /* As in the library, the search resumes at the end of the match, even inside white space that rstrip
         * consumed. */
        scan->search_from = end;
        if (!token || (token->single_word && !is_single_word(text, start, end)))
            continue;
        if (token->lstrip)
            start =
                start < consumed_end ? consumed_end : unicode_skip_spaces_backward(text, start, consumed_end);
        if (token->rstrip)
            end = scan->spaces_end =
                unicode_skip_spaces(text, end > scan->spaces_end ? end : scan->spaces_end);
        if (start >= end)
            continue;
        scan->consumed_end = end;
        return (struct added_match){consumed_end, start > consumed_end ? start : consumed_end, token->id,
                                    token_start};
    }
    return (struct added_match){consumed_end, text.size, TOKEN_NONE, text.size};
}
