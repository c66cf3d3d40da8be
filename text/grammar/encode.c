/* Each DFA state becomes a PDA node, with further nodes inside UTF-8 sequences and escapes.
 *
 * Entering a state's node increments the counter, so it is one more than the characters read. A state allows
 * only counts that leave capacity for its shortest path to an accepting state. A minimum length is unrolled
 * into states, except where the DFA accepts every text: there the counter alone cannot reach a dead end. */
#include "text/grammar/encode.h"

#include "base/utf8.h"
#include "text/grammar/intern.h"
#include "text/grammar/unescaped.h"

#include <stdlib.h>
#include <string.h>

struct utf8_encoder {
    struct pda *pda;
    const struct dfa *dfa;
    uint32_t max_length;
    uint32_t first_node; /* of state 0; the others follow */
    struct intern_table inner_nodes;
    uint32_t tail_targets[UTF8_MAX_BYTES], tails[UTF8_MAX_BYTES]; /* cached by encode_any_tail */
};

static uint32_t get_state_node(const struct utf8_encoder *encoder, uint32_t state)
{
    bool usable = state != DFA_NONE && encoder->dfa->states[state].distance <= encoder->max_length;
    return usable ? encoder->first_node + state : NODE_DEAD;
}

/* A node inside a character. Equal ones are shared. */
static uint32_t intern_inner_node(struct utf8_encoder *encoder, const struct byte_table *table)
{
    struct pda *pda = encoder->pda;
    struct pda_edge edges[256];
    uint32_t key[2 * 256], max_count = 0;
    size_t count = byte_table_get_edges(table, edges);
    if (!count || !workspace_charge(pda->workspace, 24 + 2 * count))
        return NODE_DEAD;
    for (size_t i = 0; i < count; i++) {
        const struct pda_node *target = &pda->nodes[edges[i].target];
        uint32_t capacity = target->max_count - (target->count_cap == COUNT_UNLIMITED);
        max_count = capacity > max_count ? capacity : max_count;
        key[2 * i] = edges[i].first << 8 | edges[i].last;
        key[2 * i + 1] = edges[i].target;
    }
    uint32_t *node = intern_get_or_add_value(&encoder->inner_nodes, key, 2 * count * sizeof *key);
    if (!*node) {
        *node = pda_add_node(pda);
        pda_set_edges(pda, *node, edges, count);
        pda->nodes[*node].max_count = max_count;
    }
    return *node;
}

static uint32_t encode_byte_set(struct utf8_encoder *encoder, const char *bytes, uint32_t next)
{
    struct byte_table table = {};
    for (; *bytes; bytes++)
        table.targets[(uint8_t)*bytes] = next;
    return intern_inner_node(encoder, &table);
}

/* Any `count` continuation bytes. */
static uint32_t encode_any_tail(struct utf8_encoder *encoder, uint32_t count, uint32_t target)
{
    if (!count)
        return target;
    if (encoder->tail_targets[count] != target) {
        struct byte_table table = {};
        byte_table_fill(&table, 0x80, 0xBF, encode_any_tail(encoder, count - 1, target));
        encoder->tails[count] = intern_inner_node(encoder, &table);
        encoder->tail_targets[count] = target;
    }
    return encoder->tails[count];
}

/* The last `count` bytes of the characters from `base` on. Those below `min_code` would be overlong. */
static uint32_t encode_utf8_tail(struct utf8_encoder *encoder, uint32_t state, uint32_t base, uint32_t count,
                                 uint32_t min_code)
{
    uint32_t last = base + (1U << 6 * count) - 1;
    const struct dfa_edge *edge = dfa_find_edge(encoder->dfa, state, base);
    if (!edge || edge->first > last || last < min_code || (base >= SURROGATE_FIRST && last <= SURROGATE_LAST))
        return NODE_DEAD;
    if (edge->first <= base && edge->last >= last && base >= min_code &&
        (last < SURROGATE_FIRST || base > SURROGATE_LAST))
        return encode_any_tail(encoder, count, get_state_node(encoder, edge->target));
    if (!count || !workspace_charge(encoder->pda->workspace, 64))
        return NODE_DEAD;
    struct byte_table table = {};
    for (uint32_t digit = 0; digit < 64; digit++)
        table.targets[0x80 + digit] =
            encode_utf8_tail(encoder, state, base + (digit << 6 * (count - 1)), count - 1, min_code);
    return intern_inner_node(encoder, &table);
}

static void fill_characters(struct utf8_encoder *encoder, uint32_t state, struct byte_table *table)
{
    const struct dfa_state *from = &encoder->dfa->states[state];
    const struct dfa_edge *edges = encoder->dfa->edges + from->first_edge;
    for (uint32_t i = 0; i < from->edge_count && edges[i].first < 0x80; i++)
        byte_table_fill(table, edges[i].first, edges[i].last < 0x80 ? edges[i].last : 0x7F,
                        get_state_node(encoder, edges[i].target));
    if (!dfa_find_edge(encoder->dfa, state, 0x80))
        return;
    for (uint32_t lead = 0xC2; lead <= 0xF4; lead++) {
        static const uint32_t min_code[] = {0, 0x80, 0x800, 0x10000};
        uint32_t count = 1 + (lead >= 0xE0) + (lead >= 0xF0);
        table->targets[lead] =
            encode_utf8_tail(encoder, state, (lead & 0x3F >> count) << 6 * count, count, min_code[count]);
    }
}

#define HEX "0123456789abcdefABCDEF"

/* What follows \u for any character: no surrogate but in a pair. */
static uint32_t encode_any_unicode_escape(struct utf8_encoder *encoder, uint32_t target)
{
    uint32_t two_more = encode_byte_set(encoder, HEX, encode_byte_set(encoder, HEX, target));
    uint32_t low = encode_byte_set(encoder, "dD", encode_byte_set(encoder, "cdefCDEF", two_more));
    uint32_t pair = encode_byte_set(
        encoder, HEX,
        encode_byte_set(encoder, HEX, encode_byte_set(encoder, "\\", encode_byte_set(encoder, "u", low))));
    uint32_t three_more = encode_byte_set(encoder, HEX, two_more);
    struct byte_table first = {}, after_d = {};
    for (const char *digit = HEX; *digit; digit++) {
        first.targets[(uint8_t)*digit] = three_more;
        after_d.targets[(uint8_t)*digit] = *digit <= '7'            ? two_more
                                           : (*digit | 0x20) <= 'b' ? pair
                                                                    : NODE_DEAD;
    }
    first.targets['d'] = first.targets['D'] = intern_inner_node(encoder, &after_d);
    return intern_inner_node(encoder, &first);
}

/* What follows \u for the control characters in `characters`. */
static uint32_t encode_control_escape(struct utf8_encoder *encoder, const struct byte_table *characters)
{
    struct byte_table high = {};
    for (uint32_t high_digit = 0; high_digit < 2; high_digit++) {
        struct byte_table low = {};
        for (uint32_t i = 0; HEX[i]; i++)
            low.targets[(uint8_t)HEX[i]] = characters->targets[16 * high_digit + (i < 16 ? i : i - 6)];
        high.targets['0' + high_digit] = intern_inner_node(encoder, &low);
    }
    return encode_byte_set(encoder, "0", encode_byte_set(encoder, "0", intern_inner_node(encoder, &high)));
}

/* Moves the characters that JSON must escape behind a backslash. Redundant escapes are allowed only where any
 * character is. */
static void escape_characters(struct utf8_encoder *encoder, uint32_t state, struct byte_table *table)
{
    const struct dfa_edge *lowest = dfa_find_edge(encoder->dfa, state, 0);
    bool has_controls = lowest && lowest->first < ' ';
    if (!has_controls && !table->targets['"'] && !table->targets['\\'])
        return;
    struct byte_table escapes = {};
    static const char letters[] = "\"\\bfnrt", escaped_bytes[] = "\"\\\b\f\n\r\t";
    for (size_t i = 0; letters[i]; i++)
        escapes.targets[(uint8_t)letters[i]] = table->targets[(uint8_t)escaped_bytes[i]];
    if (has_controls && lowest->first == 0 && lowest->last == CODE_MAX) {
        escapes.targets['/'] = table->targets['/'];
        escapes.targets['u'] = encode_any_unicode_escape(encoder, table->targets[0]);
    } else if (has_controls) {
        escapes.targets['u'] = encode_control_escape(encoder, table);
    }
    byte_table_fill(table, 0, ' ' - 1, NODE_DEAD);
    table->targets['\\'] = intern_inner_node(encoder, &escapes);
}

static bool accepts_every_unescaped_character(const struct utf8_encoder *encoder, uint32_t state)
{
    const struct dfa *dfa = encoder->dfa;
    const struct dfa_state *from = &dfa->states[state];
    uint32_t next_code = 0;
    for (const struct dfa_edge *edge = dfa->edges + from->first_edge;
         edge < dfa->edges + from->first_edge + from->edge_count; edge++) {
        if (edge->first && has_unescaped_character(next_code, edge->first - 1))
            return false;
        if (encoder->max_length != DFA_NONE && dfa->states[edge->target].distance > from->distance &&
            has_unescaped_character(edge->first, edge->last))
            return false;
        next_code = edge->last + 1;
    }
    return next_code > CODE_MAX;
}

/* Iteration n finds the states that can read every unescaped text of n characters, and those that can read at
 * least one. */
static void compute_unescaped_runs(struct utf8_encoder *encoder, bool unescaped_can_exit)
{
    const struct dfa *dfa = encoder->dfa;
    struct pda_node *nodes = encoder->pda->nodes + encoder->first_node;
    bool any = false;
    for (uint32_t state = 0; state < dfa->state_count; state++) {
        nodes[state].unescaped_min_run =
            get_state_node(encoder, state) && accepts_every_unescaped_character(encoder, state);
        any |= nodes[state].unescaped_min_run;
    }
    if (!any || !workspace_charge(encoder->pda->workspace, 8 * dfa->edge_count))
        return;
    for (uint32_t state = 0; state < dfa->state_count && !unescaped_can_exit; state++) {
        uint32_t distance = dfa->states[state].distance;
        nodes[state].unescaped_max_run = 0;
        nodes[state].unescaped_overrun = distance < UNESCAPED_MAX_LENGTH ? distance : UNESCAPED_MAX_LENGTH;
    }
    for (uint32_t length = 1; length <= UNESCAPED_MAX_LENGTH; length++) {
        for (uint32_t state = 0; state < dfa->state_count; state++) {
            const struct dfa_edge *edges = dfa->edges + dfa->states[state].first_edge;
            bool every = length > 1 && nodes[state].unescaped_min_run == length - 1, some = false;
            for (uint32_t i = 0; i < dfa->states[state].edge_count; i++) {
                if (has_unescaped_character(edges[i].first, edges[i].last)) {
                    every &= nodes[edges[i].target].unescaped_min_run >= length - 1;
                    some |= nodes[edges[i].target].unescaped_max_run >= length - 1;
                }
            }
            nodes[state].unescaped_min_run += every;
            if (some && nodes[state].unescaped_max_run < length)
                nodes[state].unescaped_max_run = length;
        }
    }
}

static void add_state_nodes(struct utf8_encoder *encoder, uint32_t counted_min)
{
    struct pda *pda = encoder->pda;
    const struct dfa *dfa = encoder->dfa;
    uint32_t max_distance = 0, max_length = encoder->max_length;
    for (uint32_t state = 0; state < dfa->state_count; state++)
        max_distance =
            dfa->states[state].distance > max_distance ? dfa->states[state].distance : max_distance;
    for (uint32_t state = 0; state < dfa->state_count; state++) {
        uint32_t id = pda_add_node(pda);
        struct pda_node *node = &pda->nodes[id];
        if (max_length == DFA_NONE) {
            node->count_cap = counted_min ? counted_min + 1 : 0;
        } else if (get_state_node(encoder, state)) {
            node->count_cap = COUNT_UNLIMITED;
            node->max_count = max_length + 1 - dfa->states[state].distance;
            node->max_equivalent_count =
                !counted_min && max_distance < max_length ? max_length + 1 - max_distance : 0;
        }
    }
}

static uint32_t encode_language(struct pda *pda, struct language language, bool quoted, struct str suffix)
{
    struct workspace *workspace = pda->workspace;
    const struct dfa *dfa = language.dfa;
    uint32_t counted_min = dfa_is_universal(dfa) ? language.min_length : 0;
    if (!dfa->state_count || language.min_length > language.max_length)
        return NODE_DEAD;
    if (!counted_min && dfa->states[0].distance < language.min_length)
        dfa = dfa_combine(workspace, dfa, dfa_build_length_range(workspace, language.min_length, DFA_NONE),
                          DFA_INTERSECTION);
    if (!dfa->state_count)
        return NODE_DEAD;

    uint32_t end = pda_add_node(pda);
    pda_set_next(pda, end, pda_add_marker(pda, suffix, NODE_RETURN));
    pda->nodes[end].min_count = counted_min ? counted_min + 1 : 0;
    struct utf8_encoder encoder = {
        .pda = pda, .dfa = dfa, .max_length = language.max_length, .first_node = pda->node_count};
    add_state_nodes(&encoder, counted_min);
    for (uint32_t state = 0; state < dfa->state_count && workspace_charge(workspace, 16); state++) {
        struct byte_table table = {};
        struct pda_edge edges[256];
        uint32_t node = encoder.first_node + state, exit = dfa->states[state].distance ? NODE_DEAD : end;
        fill_characters(&encoder, state, &table);
        if (quoted) {
            escape_characters(&encoder, state, &table);
            table.targets['"'] = exit;
        } else {
            pda_set_next(pda, node, exit);
        }
        pda_set_edges(pda, node, edges, byte_table_get_edges(&table, edges));
    }
    intern_deinit(&encoder.inner_nodes);
    if (workspace->failed)
        return NODE_DEAD;
    compute_unescaped_runs(&encoder,
                           !quoted && (!suffix.size || is_unescaped_character((uint8_t)suffix.data[0])));
    return pda_add_literal(pda, quoted ? STR("\"") : STR(""), get_state_node(&encoder, 0));
}

uint32_t encode_json_string(struct pda *pda, struct language language)
{
    return encode_language(pda, language, true, STR(""));
}

uint32_t encode_unquoted_text(struct pda *pda, struct language language, struct str suffix)
{
    return encode_language(pda, language, false, suffix);
}
