/* A compiled grammar: a nondeterministic pushdown automaton (PDA) over bytes.
 *
 * A rule is the nodes from a start node to NODE_RETURN. It reads a byte before it calls itself, even
 * indirectly. Each call has one counter, from 0, for a string's length or a container's size, and one member
 * set, at first empty, of the optional members written. Code that tests either must ensure that every
 * configuration that passes can still reach the rule's end.
 *
 * A PDA is built backwards: a function takes the node that follows and returns its own start node. NODE_DEAD
 * matches nothing, and is what every function returns after a failure. */
#ifndef TOKAMAK_TEXT_GRAMMAR_PDA_H
#define TOKAMAK_TEXT_GRAMMAR_PDA_H

#include "base/str.h"
#include "text/grammar/workspace.h"

#include <stdint.h>

enum { NODE_DEAD, NODE_RETURN };
constexpr uint32_t COUNT_UNLIMITED = UINT32_MAX;

struct pda_edge {
    uint8_t first, last;
    uint32_t target;
};

enum member_operation : uint8_t {
    MEMBER_NO_OPERATION,
    MEMBER_INSERT,         /* adds member `member_operand` */
    MEMBER_REQUIRE_ABSENT, /* fails if the set has member `member_operand` */
    /* Fails if the set has `member_operand` members. That many MEMBER_REQUIRE_ABSENT nodes directly follow
     * this one, and pruning subtracts the dead ones. */
    MEMBER_REQUIRE_ANY_ABSENT,
    MEMBER_SHARE_WITH_CALLEE, /* the callee starts with the set, and returns it */
};

struct pda_node {
    /* Epsilon transitions. With a `callee`, `next` is the node that the called rule returns to. */
    uint32_t next, other, callee;
    union {
        uint32_t first_edge;     /* in ascending order */
        uint32_t member_operand; /* a node with a member operation has no edges */
    };
    uint16_t edge_count;
    bool allows_special_tokens;             /* its bytes may come from a special token */
    enum member_operation member_operation; /* applied on entering */

    /* Entering adds 1 to a counter below `count_cap`, and then fails if it is outside the limits. */
    uint32_t count_cap, min_count, max_count;

    /* The remaining fields only speed up masks. The counter's capacity is `max_count` minus the count. */
    uint32_t max_equivalent_count; /* if not 0: counts from 1 up to this one have the same transitions */
    uint8_t unescaped_min_run; /* any unescaped text this long may follow, within the counter's capacity */
    uint8_t unescaped_max_run; /* the longest unescaped text that can follow */
    uint8_t unescaped_overrun; /* the most by which such a text can exceed the counter's capacity */
};

struct pda {
    struct workspace *workspace; /* while it is built */
    struct pda_node *nodes;
    struct pda_edge *edges;
    size_t node_count, node_capacity, edge_count, edge_capacity;
    uint32_t whitespace; /* a rule, created on first use */
};

/* The target node of each byte. */
struct byte_table {
    uint32_t targets[256];
};

void byte_table_fill(struct byte_table *table, uint32_t first, uint32_t last, uint32_t target);
/* Writes the table's edges and returns their count. */
size_t byte_table_get_edges(const struct byte_table *table, struct pda_edge edges[256]);

void pda_init(struct pda *pda, struct workspace *workspace);
void pda_deinit(struct pda *pda);
size_t pda_get_size_bytes(const struct pda *pda);

/* Adds a node with no transitions. Invalidates pointers into `nodes`. */
uint32_t pda_add_node(struct pda *pda);
void pda_set_edges(struct pda *pda, uint32_t id, const struct pda_edge *edges, size_t count);
void pda_set_next(struct pda *pda, uint32_t node, uint32_t next);
uint32_t pda_add_literal(struct pda *pda, struct str text, uint32_t next);
/* A literal that special tokens may be part of. */
uint32_t pda_add_marker(struct pda *pda, struct str text, uint32_t next);
uint32_t pda_add_branch(struct pda *pda, uint32_t a, uint32_t b);
uint32_t pda_add_call(struct pda *pda, uint32_t rule, uint32_t next);
/* Continues to `next` only if the count is at most `max_count`, after adding 1 to it if `increments`. */
uint32_t pda_add_count_limit(struct pda *pda, bool increments, uint32_t max_count, uint32_t next);
uint32_t pda_add_member_operation(struct pda *pda, enum member_operation operation, uint32_t operand,
                                  uint32_t next);
/* Optional whitespace: a space, or a newline and its indentation. */
uint32_t pda_add_whitespace(struct pda *pda, uint32_t next);

/* Removes every transition that cannot reach its rule's end, so that a matcher never enters a dead end.
 * Nothing can be added afterwards. */
void pda_prune(struct pda *pda);
/* After pruning: whether any text matches from this node. */
bool pda_is_live(const struct pda *pda, uint32_t id);

#endif
