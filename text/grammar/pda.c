/* Adding nodes, and pruning them. */
#include "text/grammar/pda.h"

#include "text/grammar/u32_list.h"
#include "text/grammar/unescaped.h"

#include <stdlib.h>

enum { MAX_INDENT = 32 };

void byte_table_fill(struct byte_table *table, uint32_t first, uint32_t last, uint32_t target)
{
    for (uint32_t byte = first; byte <= last && byte < 256; byte++)
        table->targets[byte] = target;
}

size_t byte_table_get_edges(const struct byte_table *table, struct pda_edge edges[256])
{
    size_t count = 0;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t target = table->targets[byte];
        if (target == NODE_DEAD)
            continue;
        if (byte && target == table->targets[byte - 1])
            edges[count - 1].last = byte;
        else
            edges[count++] = (struct pda_edge){byte, byte, target};
    }
    return count;
}

static uint32_t append_node(struct pda *pda)
{
    MEMORY_RESERVE(pda->nodes, pda->node_capacity, pda->node_count + 1);
    pda->nodes[pda->node_count] =
        (struct pda_node){.max_count = COUNT_UNLIMITED, .unescaped_overrun = UNESCAPED_MAX_LENGTH};
    return pda->node_count++;
}

void pda_init(struct pda *pda, struct workspace *workspace)
{
    *pda = (struct pda){.workspace = workspace};
    for (int node = NODE_DEAD; node <= NODE_RETURN; node++)
        append_node(pda);
}

void pda_deinit(struct pda *pda)
{
    free(pda->nodes);
    free(pda->edges);
}

size_t pda_get_size_bytes(const struct pda *pda)
{
    return pda->node_capacity * sizeof *pda->nodes + pda->edge_capacity * sizeof *pda->edges;
}

uint32_t pda_add_node(struct pda *pda)
{
    return workspace_charge(pda->workspace, 24) ? append_node(pda) : NODE_DEAD;
}

void pda_set_edges(struct pda *pda, uint32_t id, const struct pda_edge *edges, size_t count)
{
    if (!workspace_charge(pda->workspace, 4 * count))
        return;
    struct pda_node *node = &pda->nodes[id];
    node->first_edge = pda->edge_count;
    node->edge_count = count;
    MEMORY_RESERVE(pda->edges, pda->edge_capacity, pda->edge_count + count);
    for (size_t i = 0; i < count; i++) {
        pda->edges[pda->edge_count++] = edges[i];
        if (has_unescaped_character(edges[i].first, edges[i].last))
            node->unescaped_max_run = UNESCAPED_MAX_LENGTH;
    }
}

void pda_set_next(struct pda *pda, uint32_t node, uint32_t next)
{
    pda->nodes[node].next = next;
}

uint32_t pda_add_literal(struct pda *pda, struct str text, uint32_t next)
{
    for (size_t i = text.size; i-- > 0 && next != NODE_DEAD;) {
        struct pda_edge edge = {text.data[i], text.data[i], next};
        next = pda_add_node(pda);
        pda_set_edges(pda, next, &edge, 1);
    }
    return next;
}

uint32_t pda_add_marker(struct pda *pda, struct str text, uint32_t next)
{
    size_t first = pda->node_count;
    uint32_t start = pda_add_literal(pda, text, next);
    for (size_t node = first; node < pda->node_count; node++)
        pda->nodes[node].allows_special_tokens = true;
    return start;
}

uint32_t pda_add_branch(struct pda *pda, uint32_t a, uint32_t b)
{
    if (a == NODE_DEAD || b == NODE_DEAD)
        return a == NODE_DEAD ? b : a;
    uint32_t node = pda_add_node(pda);
    pda->nodes[node].next = a;
    pda->nodes[node].other = b;
    return node;
}

uint32_t pda_add_call(struct pda *pda, uint32_t rule, uint32_t next)
{
    if (rule == NODE_DEAD || next == NODE_DEAD)
        return NODE_DEAD;
    uint32_t node = pda_add_node(pda);
    pda->nodes[node].callee = rule;
    pda->nodes[node].next = next;
    return node;
}

uint32_t pda_add_count_limit(struct pda *pda, bool increments, uint32_t max_count, uint32_t next)
{
    if (max_count == COUNT_UNLIMITED || next == NODE_DEAD)
        return next;
    uint32_t node = pda_add_node(pda);
    pda->nodes[node].next = next;
    pda->nodes[node].count_cap = increments ? COUNT_UNLIMITED : 0;
    pda->nodes[node].max_count = max_count;
    return node;
}

uint32_t pda_add_member_operation(struct pda *pda, enum member_operation operation, uint32_t operand,
                                  uint32_t next)
{
    uint32_t node = pda_add_node(pda);
    pda->nodes[node].next = next;
    pda->nodes[node].member_operation = operation;
    pda->nodes[node].member_operand = operand;
    return node;
}

uint32_t pda_add_whitespace(struct pda *pda, uint32_t next)
{
    if (pda->whitespace == NODE_DEAD) {
        uint32_t indent = NODE_RETURN;
        for (int i = 0; i < MAX_INDENT; i++) {
            struct pda_edge edges[] = {{'\t', '\t', indent}, {' ', ' ', indent}};
            indent = pda_add_node(pda);
            pda_set_edges(pda, indent, edges, 2);
            pda_set_next(pda, indent, NODE_RETURN);
        }
        pda->whitespace = pda_add_node(pda);
        pda_set_edges(pda, pda->whitespace,
                      (struct pda_edge[]){{'\n', '\n', indent}, {' ', ' ', NODE_RETURN}}, 2);
    }
    return pda_add_branch(pda, next, pda_add_call(pda, pda->whitespace, next));
}

static bool *find_live_nodes(const struct pda *pda)
{
    struct predecessors predecessors;
    predecessors_init(&predecessors, pda->node_count);
    for (uint32_t id = NODE_RETURN + 1; id < pda->node_count; id++) {
        const struct pda_node *node = &pda->nodes[id];
        uint32_t successors[] = {node->next, node->other, node->callee};
        for (size_t i = 0; i < 3; i++)
            if (successors[i] != NODE_DEAD)
                predecessors_add(&predecessors, id, successors[i]);
        for (size_t i = 0; i < node->edge_count; i++)
            predecessors_add(&predecessors, id, pda->edges[node->first_edge + i].target);
    }
    bool *live = memory_alloc(pda->node_count, sizeof *live);
    struct u32_list found = {};
    live[NODE_RETURN] = true;
    u32_list_push(&found, NODE_RETURN);
    for (size_t i = 0; i < found.count; i++) {
        for (uint32_t source; predecessors_pop(&predecessors, found.items[i], &source);) {
            const struct pda_node *node = &pda->nodes[source];
            if (!live[source] && (!node->callee || (live[node->callee] && live[node->next]))) {
                live[source] = true;
                u32_list_push(&found, source);
            }
        }
    }
    u32_list_deinit(&found);
    predecessors_deinit(&predecessors);
    return live;
}

void pda_prune(struct pda *pda)
{
    bool *live = find_live_nodes(pda);
    for (uint32_t id = 0; id < pda->node_count; id++) {
        struct pda_node *node = &pda->nodes[id];
        if (!live[id])
            *node = (struct pda_node){};
        node->next = live[node->next] ? node->next : NODE_DEAD;
        node->other = live[node->other] ? node->other : NODE_DEAD;
        if (node->member_operation == MEMBER_REQUIRE_ANY_ABSENT)
            for (uint32_t test = id + node->member_operand; test > id; test--)
                node->member_operand -= !live[test];
        uint32_t kept = 0;
        for (size_t i = node->first_edge; i < node->first_edge + node->edge_count; i++)
            if (live[pda->edges[i].target])
                pda->edges[node->first_edge + kept++] = pda->edges[i];
        node->edge_count = kept;
    }
    free(live);
    pda->node_capacity = pda->node_count;
    pda->nodes = memory_resize(pda->nodes, pda->node_capacity, sizeof *pda->nodes);
    pda->edge_capacity = pda->edge_count + 1;
    pda->edges = memory_resize(pda->edges, pda->edge_capacity, sizeof *pda->edges);
}

bool pda_is_live(const struct pda *pda, uint32_t id)
{
    const struct pda_node *node = &pda->nodes[id];
    return id == NODE_RETURN || node->next || node->other || node->edge_count;
}
