/* The subset construction, with lookahead.
 *
 * A state is a set of threads. A thread is a step of the program and the assertions still pending from the
 * lookaheads that it passed. An assertion is itself a state, which the rest of the text must lead to a match,
 * or must not. */
#include "text/grammar/regex.h"

#include "text/grammar/charset.h"
#include "text/grammar/regex_parse.h"

#include <stdlib.h>

enum { STATE_FAILED, STATE_MATCHED }; /* no thread; a match with no pending assertion */
enum { NO_ASSERTIONS };
constexpr uint32_t ASSERTION_FAILED = UINT32_MAX;

struct subset_construction {
    struct workspace *workspace;
    struct regex_program program;
    struct intern_table states;                /* sorted pairs (step, assertions) */
    struct intern_table assertions;            /* sorted lists of 2 * state + (1 if it must not match) */
    struct intern_table assertion_transitions; /* (assertions, code) to the assertions after it, + 2 */
    uint32_t *last_visit; /* for each step, an index into the visits of the closure in progress */
};

/* Consumes `list`. Drops the assertions that already hold; ASSERTION_FAILED if one can no longer hold. */
static uint32_t intern_assertions(struct subset_construction *construction, struct u32_list *list)
{
    size_t kept = 0;
    bool failed = false;
    for (size_t i = 0; i < list->count; i++) {
        uint32_t state = list->items[i] / 2, negative = list->items[i] % 2;
        if (state > STATE_MATCHED)
            list->items[kept++] = list->items[i];
        else
            failed |= (state == STATE_MATCHED) == negative;
    }
    list->count = kept;
    u32_list_sort_unique(list, 1);
    workspace_charge(construction->workspace, 16 + 4 * kept);
    uint32_t assertions = failed ? ASSERTION_FAILED : intern_add_list(&construction->assertions, list);
    u32_list_deinit(list);
    return assertions;
}

static void push_thread(struct u32_list *threads, uint32_t step, uint32_t assertions)
{
    if (assertions != ASSERTION_FAILED)
        u32_list_append(threads, (uint32_t[]){step, assertions}, 2);
}

/* `visits` holds triples: a step, assertions, and the earlier visit to that step. */
static bool mark_visited(struct subset_construction *construction, struct u32_list *visits, uint32_t step,
                         uint32_t assertions)
{
    uint32_t last = construction->last_visit[step];
    if (3 * (size_t)last >= visits->count || visits->items[3 * last] != step)
        last = DFA_NONE;
    for (uint32_t at = last; at != DFA_NONE; at = visits->items[3 * at + 2])
        if (!workspace_charge(construction->workspace, 1) || visits->items[3 * at + 1] == assertions)
            return false;
    construction->last_visit[step] = visits->count / 3;
    u32_list_append(visits, (uint32_t[]){step, assertions, last}, 3);
    return true;
}

/* Returns the state that is the epsilon closure of the `pending` threads, which it consumes. */
static uint32_t compute_closure(struct subset_construction *construction, struct u32_list *pending,
                                bool at_start)
{
    struct u32_list visits = {}, threads = {};
    bool matched = false;
    while (pending->count && !matched && workspace_charge(construction->workspace, 3)) {
        uint32_t assertions = pending->items[--pending->count], id = pending->items[--pending->count];
        const struct regex_step *step = &construction->program.steps[id];
        if (!mark_visited(construction, &visits, id, assertions))
            continue;
        if (step->op == REGEX_MATCHED || step->op == REGEX_CHARACTER) {
            matched = step->op == REGEX_MATCHED && assertions == NO_ASSERTIONS;
            push_thread(&threads, id, assertions);
        } else if (step->op == REGEX_FORK) {
            push_thread(pending, step->argument, assertions);
            push_thread(pending, step->next, assertions);
        } else if (step->op != REGEX_AT_START) {
            struct u32_list body = {}, lookaheads = intern_copy_words(&construction->assertions, assertions);
            push_thread(&body, step->argument, NO_ASSERTIONS);
            u32_list_push(&lookaheads, 2 * compute_closure(construction, &body, at_start) +
                                           (step->op == REGEX_NEGATIVE_LOOKAHEAD));
            push_thread(pending, step->next, intern_assertions(construction, &lookaheads));
        } else if (at_start) {
            push_thread(pending, step->next, assertions);
        }
    }
    u32_list_sort_unique(&threads, 2);
    workspace_charge(construction->workspace, 8 + threads.count);
    uint32_t state = matched ? STATE_MATCHED : intern_add_list(&construction->states, &threads);
    u32_list_deinit(&threads);
    u32_list_deinit(&visits);
    u32_list_deinit(pending);
    return state;
}

static uint32_t advance_state(struct subset_construction *construction, uint32_t state, uint32_t code);

static uint32_t advance_assertions(struct subset_construction *construction, uint32_t assertions,
                                   uint32_t code)
{
    if (assertions == NO_ASSERTIONS)
        return NO_ASSERTIONS;
    uint32_t transition = intern_add(&construction->assertion_transitions, (uint32_t[]){assertions, code},
                                     2 * sizeof(uint32_t));
    if (!construction->assertion_transitions.entries[transition].value) {
        struct u32_list lookaheads = intern_copy_words(&construction->assertions, assertions);
        for (size_t i = 0; i < lookaheads.count; i++)
            lookaheads.items[i] =
                2 * advance_state(construction, lookaheads.items[i] / 2, code) + lookaheads.items[i] % 2;
        uint32_t advanced = intern_assertions(construction, &lookaheads);
        construction->assertion_transitions.entries[transition].value = advanced + 2;
    }
    return construction->assertion_transitions.entries[transition].value - 2;
}

static uint32_t advance_state(struct subset_construction *construction, uint32_t state, uint32_t code)
{
    struct u32_list pending = {};
    size_t count;
    intern_get_words(&construction->states, state, &count);
    for (size_t i = 0; i < count && workspace_charge(construction->workspace, 1); i += 2) {
        const uint32_t *thread = intern_get_words(&construction->states, state, &count) + i;
        const struct regex_step *step = &construction->program.steps[thread[0]];
        size_t set_count = 0;
        const uint32_t *set = intern_get_words(&construction->program.sets, step->argument, &set_count);
        if (step->op == REGEX_MATCHED || charset_has_code(set, set_count, code))
            push_thread(&pending, step->next, advance_assertions(construction, thread[1], code));
    }
    return compute_closure(construction, &pending, false);
}

/* Whether the text may end here. */
static bool is_accepting_state(struct subset_construction *construction, uint32_t state)
{
    size_t count, lookahead_count;
    const uint32_t *threads = intern_get_words(&construction->states, state, &count);
    for (size_t i = 0; i < count && threads[i] == 0 && workspace_charge(construction->workspace, 1); i += 2) {
        const uint32_t *lookaheads =
            intern_get_words(&construction->assertions, threads[i + 1], &lookahead_count);
        size_t satisfied_count = 0;
        while (satisfied_count < lookahead_count &&
               is_accepting_state(construction, lookaheads[satisfied_count] / 2) !=
                   lookaheads[satisfied_count] % 2)
            satisfied_count++;
        if (satisfied_count == lookahead_count)
            return true;
    }
    return false;
}

/* Partitions the code points into ranges that no set splits, and gives each range the index of the first
 * range in its equivalence class (a member of the same sets). */
static void find_equivalence_classes(struct subset_construction *construction, struct u32_list *starts,
                                     struct u32_list *representatives)
{
    const struct intern_table *sets = &construction->program.sets;
    for (size_t i = 0; i < sets->words.count; i++)
        u32_list_push(starts, sets->words.items[i] + i % 2);
    u32_list_sort_unique(starts, 1);
    struct intern_table signatures = {};
    struct u32_list signature = {};
    for (uint32_t range = 0;
         range + 1 < starts->count && workspace_charge(construction->workspace, 2 * sets->count); range++) {
        signature.count = 0;
        for (uint32_t id = 0; id < sets->count; id++) {
            size_t count;
            const uint32_t *set = intern_get_words(sets, id, &count);
            if (charset_has_code(set, count, starts->items[range]))
                u32_list_push(&signature, id);
        }
        uint32_t *first =
            intern_get_or_add_value(&signatures, signature.items, signature.count * sizeof(uint32_t));
        if (!*first)
            *first = range + 1;
        u32_list_push(representatives, *first - 1);
    }
    u32_list_deinit(&signature);
    intern_deinit(&signatures);
}

static void determinise(struct subset_construction *construction, struct dfa_builder *builder)
{
    struct u32_list starts = {}, representatives = {}, pending = {}, order = {};
    find_equivalence_classes(construction, &starts, &representatives);
    uint32_t *targets = memory_alloc(representatives.count, sizeof *targets);
    push_thread(&pending, construction->program.start, NO_ASSERTIONS);
    u32_list_push(&order, compute_closure(construction, &pending, true));
    construction->states.entries[order.items[0]].value = 1; /* a state's index in `order`, + 1 */
    for (size_t i = 0; i < order.count && workspace_charge(construction->workspace, representatives.count);
         i++) {
        dfa_add_state(builder, is_accepting_state(construction, order.items[i]));
        for (size_t range = 0; range < representatives.count; range++) {
            if (representatives.items[range] == range)
                targets[range] = advance_state(construction, order.items[i], starts.items[range]);
            uint32_t target = targets[representatives.items[range]];
            uint32_t *order_index = &construction->states.entries[target].value;
            if (!*order_index) {
                u32_list_push(&order, target);
                *order_index = order.count;
            }
            dfa_add_edge(builder, starts.items[range], starts.items[range + 1] - 1, *order_index - 1);
        }
    }
    free(targets);
    u32_list_deinit(&order);
    u32_list_deinit(&representatives);
    u32_list_deinit(&starts);
}

static const struct dfa *build_dfa(struct workspace *workspace, struct str pattern, enum regex_mode mode)
{
    struct subset_construction construction = {.workspace = workspace};
    struct dfa_builder builder = {.workspace = workspace};
    if (regex_parse(workspace, pattern, mode, &construction.program)) {
        construction.last_visit = memory_alloc(construction.program.count, sizeof *construction.last_visit);
        intern_add(&construction.assertions, "", 0);
        intern_add(&construction.states, "", 0);
        intern_add(&construction.states, (uint32_t[]){0, NO_ASSERTIONS}, 2 * sizeof(uint32_t));
        determinise(&construction, &builder);
    }
    free(construction.last_visit);
    intern_deinit(&construction.assertion_transitions);
    intern_deinit(&construction.assertions);
    intern_deinit(&construction.states);
    regex_program_deinit(&construction.program);
    return dfa_finish(&builder);
}

const struct dfa *regex_compile(struct workspace *workspace, struct str pattern, enum regex_mode mode)
{
    static const struct dfa empty;
    if (!workspace_charge(workspace, 4 + pattern.size / 4))
        return &empty;
    struct buf key = {};
    buf_push(&key, (char)mode);
    buf_append(&key, pattern);
    size_t previous_count = workspace->patterns.count;
    uint32_t id = intern_add(&workspace->patterns, key.data, key.size);
    buf_deinit(&key);
    if (id < previous_count && workspace->pattern_dfas[id])
        return workspace->pattern_dfas[id];
    MEMORY_RESERVE(workspace->pattern_dfas, workspace->pattern_capacity, workspace->patterns.count);
    const struct dfa *dfa = build_dfa(workspace, pattern, mode);
    workspace->pattern_dfas[id] = workspace->failed ? nullptr : dfa;
    return dfa;
}
