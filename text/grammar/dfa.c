/* Each construction numbers its states in order of discovery and emits them in that order. */
#include "text/grammar/dfa.h"

#include "base/utf8.h"
#include "text/grammar/intern.h"

#include <stdlib.h>
#include <string.h>

bool dfa_add_state(struct dfa_builder *builder, bool accepts)
{
    struct dfa *dfa = &builder->dfa;
    MEMORY_RESERVE(dfa->states, builder->state_capacity, dfa->state_count + 1);
    dfa->states[dfa->state_count++] = (struct dfa_state){dfa->edge_count, 0, accepts ? 0 : DFA_NONE};
    return workspace_charge(builder->workspace, 16);
}

void dfa_add_edge(struct dfa_builder *builder, uint32_t first, uint32_t last, uint32_t target)
{
    struct dfa *dfa = &builder->dfa;
    struct dfa_state *state = &dfa->states[dfa->state_count - 1];
    struct dfa_edge *previous = state->edge_count ? &dfa->edges[dfa->edge_count - 1] : nullptr;
    if (previous && previous->target == target && previous->last + 1 == first) {
        previous->last = last;
    } else if ((first < SURROGATE_FIRST || last > SURROGATE_LAST) &&
               workspace_charge(builder->workspace, 4)) {
        MEMORY_RESERVE(dfa->edges, builder->edge_capacity, dfa->edge_count + 1);
        dfa->edges[dfa->edge_count++] = (struct dfa_edge){first, last, target};
        state->edge_count++;
    }
}

static void compute_distances(struct dfa *dfa)
{
    struct predecessors predecessors;
    struct u32_list queue = {};
    predecessors_init(&predecessors, dfa->state_count);
    for (uint32_t id = 0; id < dfa->state_count; id++) {
        const struct dfa_state *state = &dfa->states[id];
        for (uint32_t i = 0; i < state->edge_count; i++)
            predecessors_add(&predecessors, id, dfa->edges[state->first_edge + i].target);
        if (state->distance == 0)
            u32_list_push(&queue, id);
    }
    for (size_t i = 0; i < queue.count; i++) {
        for (uint32_t source; predecessors_pop(&predecessors, queue.items[i], &source);) {
            if (dfa->states[source].distance == DFA_NONE) {
                dfa->states[source].distance = dfa->states[queue.items[i]].distance + 1;
                u32_list_push(&queue, source);
            }
        }
    }
    u32_list_deinit(&queue);
    predecessors_deinit(&predecessors);
}

static void copy_live_states(struct workspace *workspace, const struct dfa *from, struct dfa *to)
{
    uint32_t *new_ids = memory_alloc(from->state_count, sizeof *new_ids);
    for (size_t id = 0; id < from->state_count; id++)
        new_ids[id] = from->states[id].distance == DFA_NONE ? DFA_NONE : to->state_count++;
    to->states = workspace_alloc(workspace, to->state_count, sizeof *to->states);
    to->edges = workspace_alloc(workspace, from->edge_count, sizeof *to->edges);
    for (size_t id = 0; id < from->state_count; id++) {
        if (new_ids[id] == DFA_NONE)
            continue;
        const struct dfa_state *state = &from->states[id];
        uint32_t first_edge = to->edge_count;
        for (uint32_t i = 0; i < state->edge_count; i++) {
            struct dfa_edge edge = from->edges[state->first_edge + i];
            if ((edge.target = new_ids[edge.target]) != DFA_NONE)
                to->edges[to->edge_count++] = edge;
        }
        to->states[new_ids[id]] =
            (struct dfa_state){first_edge, to->edge_count - first_edge, state->distance};
    }
    free(new_ids);
}

const struct dfa *dfa_finish(struct dfa_builder *builder)
{
    struct dfa *dfa = workspace_alloc(builder->workspace, 1, sizeof *dfa);
    if (!builder->workspace->failed && builder->dfa.state_count) {
        compute_distances(&builder->dfa);
        if (builder->dfa.states[0].distance != DFA_NONE)
            copy_live_states(builder->workspace, &builder->dfa, dfa);
    }
    free(builder->dfa.states);
    free(builder->dfa.edges);
    return dfa;
}

const struct dfa_edge *dfa_find_edge(const struct dfa *dfa, uint32_t state, uint32_t code)
{
    if (state >= dfa->state_count)
        return nullptr;
    const struct dfa_edge *edges = dfa->edges + dfa->states[state].first_edge;
    uint32_t low = 0, high = dfa->states[state].edge_count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (edges[middle].last < code)
            low = middle + 1;
        else
            high = middle;
    }
    return low < dfa->states[state].edge_count ? &edges[low] : nullptr;
}

uint32_t dfa_get_next_state(const struct dfa *dfa, uint32_t state, uint32_t code)
{
    const struct dfa_edge *edge = dfa_find_edge(dfa, state, code);
    return edge && edge->first <= code ? edge->target : DFA_NONE;
}

static bool is_accepting(const struct dfa *dfa, uint32_t state)
{
    return state < dfa->state_count && dfa->states[state].distance == 0;
}

bool dfa_is_match(const struct dfa *dfa, struct str text)
{
    uint32_t state = 0;
    for (size_t offset = 0; offset < text.size && state != DFA_NONE;) {
        struct utf8_char character = utf8_decode(text, offset);
        state = dfa_get_next_state(dfa, state, character.code);
        offset += character.size;
    }
    return is_accepting(dfa, state);
}

bool dfa_is_universal(const struct dfa *dfa)
{
    return dfa->state_count == 1 && dfa->edge_count == 1 && dfa->edges[0].first == 0 &&
           dfa->edges[0].last == CODE_MAX;
}

const struct dfa *dfa_build_length_range(struct workspace *workspace, uint32_t min_length,
                                         uint32_t max_length)
{
    struct dfa_builder builder = {.workspace = workspace};
    uint32_t last = max_length == DFA_NONE ? min_length : max_length;
    for (uint32_t length = 0; length <= last && dfa_add_state(&builder, length >= min_length); length++)
        if (length < max_length)
            dfa_add_edge(&builder, 0, CODE_MAX, length < last ? length + 1 : length);
    return dfa_finish(&builder);
}

int compare_texts(const void *left, const void *right)
{
    const struct str *a = left, *b = right;
    int order = memcmp(a->data, b->data, a->size < b->size ? a->size : b->size);
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

const struct dfa *dfa_build_word_set(struct workspace *workspace, struct str *words, size_t count)
{
    struct dfa_builder builder = {.workspace = workspace};
    if (!count || !workspace_charge(workspace, 32 * count))
        return dfa_finish(&builder);
    qsort(words, count, sizeof *words, compare_texts);
    struct u32_list spans =
        {}; /* for each state: the words [from, to) that share their first `offset` bytes */
    u32_list_append(&spans, (uint32_t[]){0, count, 0}, 3);
    for (size_t i = 0; i < spans.count; i += 3) {
        uint32_t from = spans.items[i], to = spans.items[i + 1], offset = spans.items[i + 2];
        if (!dfa_add_state(&builder, words[from].size == offset) || !workspace_charge(workspace, to - from))
            break;
        while (from < to && words[from].size == offset)
            from++;
        for (uint32_t end = from; from < to; from = end) {
            struct utf8_char character = utf8_decode(words[from], offset);
            while (end < to && utf8_decode(words[end], offset).code == character.code)
                end++;
            dfa_add_edge(&builder, character.code, character.code, spans.count / 3);
            u32_list_append(&spans, (uint32_t[]){from, end, offset + character.size}, 3);
        }
    }
    u32_list_deinit(&spans);
    return dfa_finish(&builder);
}

/* How much of `codes` has been matched when `code` follows the first `matched` of them. */
static uint32_t get_next_match_length(const uint32_t *codes, uint32_t matched, uint32_t code)
{
    for (uint32_t length = matched + 1; length > 0; length--)
        if (codes[length - 1] == code &&
            memcmp(codes, codes + matched + 1 - length, (length - 1) * sizeof *codes) == 0)
            return length;
    return 0;
}

/* Whether a text that ends in `matched` of the codes could be followed by them all with no earlier match. */
static bool can_precede_delimiter(const uint32_t *codes, size_t count, uint32_t matched)
{
    for (size_t i = 0; i + 1 < count; i++)
        if ((matched = get_next_match_length(codes, matched, codes[i])) == count)
            return false;
    return true;
}

static const struct dfa *build_search_dfa(struct workspace *workspace, const uint32_t *codes, size_t count,
                                          bool includes_delimiter)
{
    struct dfa_builder builder = {.workspace = workspace};
    struct u32_list alphabet = {};
    u32_list_append(&alphabet, codes, count);
    u32_list_sort_unique(&alphabet, 1);
    for (uint32_t matched = 0; matched < count && workspace_charge(workspace, count * count); matched++) {
        dfa_add_state(&builder, !includes_delimiter && can_precede_delimiter(codes, count, matched));
        uint32_t next_code = 0;
        for (size_t i = 0; i < alphabet.count; i++) {
            uint32_t code = alphabet.items[i];
            if (next_code < code)
                dfa_add_edge(&builder, next_code, code - 1, 0);
            dfa_add_edge(&builder, code, code, get_next_match_length(codes, matched, code));
            next_code = code + 1;
        }
        if (next_code <= CODE_MAX)
            dfa_add_edge(&builder, next_code, CODE_MAX, 0);
    }
    dfa_add_state(&builder, includes_delimiter);
    u32_list_deinit(&alphabet);
    return dfa_finish(&builder);
}

const struct dfa *dfa_build_until(struct workspace *workspace, const uint32_t *codes, size_t count)
{
    return build_search_dfa(workspace, codes, count, true);
}

const struct dfa *dfa_build_before(struct workspace *workspace, struct str delimiter)
{
    struct u32_list codes = {};
    for (size_t offset = 0; offset < delimiter.size; offset += utf8_decode(delimiter, offset).size)
        u32_list_push(&codes, utf8_decode(delimiter, offset).code);
    const struct dfa *dfa = build_search_dfa(workspace, codes.items, codes.count, false);
    u32_list_deinit(&codes);
    return dfa;
}

/* Returns the target state for `code`. Lowers `last` so that every code up to it has the same target. */
static uint32_t get_range_target(const struct dfa *dfa, uint32_t state, uint32_t code, uint32_t *last)
{
    const struct dfa_edge *edge = dfa_find_edge(dfa, state, code);
    if (!edge)
        return DFA_NONE;
    uint32_t end = edge->first <= code ? edge->last : edge->first - 1;
    if (end < *last)
        *last = end;
    return edge->first <= code ? edge->target : DFA_NONE;
}

const struct dfa *dfa_combine(struct workspace *workspace, const struct dfa *a, const struct dfa *b,
                              enum dfa_operation operation)
{
    if (operation == DFA_INTERSECTION && (dfa_is_universal(a) || dfa_is_universal(b)))
        return dfa_is_universal(a) ? b : a;
    if (operation != DFA_INTERSECTION && !b->state_count)
        return a;
    struct dfa_builder builder = {.workspace = workspace};
    struct intern_table pairs = {};
    intern_add(&pairs, (uint32_t[]){0, 0}, 2 * sizeof(uint32_t));
    for (uint32_t id = 0; id < pairs.count; id++) {
        size_t width;
        const uint32_t *pair = intern_get_words(&pairs, id, &width);
        uint32_t in_a = pair[0], in_b = pair[1];
        bool accepted = operation == DFA_UNION ? is_accepting(a, in_a) || is_accepting(b, in_b)
                                               : is_accepting(a, in_a) &&
                                                     is_accepting(b, in_b) == (operation == DFA_INTERSECTION);
        if (!dfa_add_state(&builder, accepted))
            break;
        for (uint32_t code = 0, last; code <= CODE_MAX && workspace_charge(workspace, 6); code = last + 1) {
            last = CODE_MAX;
            uint32_t next[] = {get_range_target(a, in_a, code, &last),
                               get_range_target(b, in_b, code, &last)};
            bool has_a = next[0] != DFA_NONE, has_b = next[1] != DFA_NONE;
            if (operation == DFA_UNION ? has_a || has_b : has_a && (has_b || operation == DFA_DIFFERENCE))
                dfa_add_edge(&builder, code, last, intern_add(&pairs, next, sizeof next));
        }
    }
    intern_deinit(&pairs);
    return dfa_finish(&builder);
}
