/* The order of an object's members, whatever their syntax. Required members keep their order. Each optional
 * one may come once, before, between or after them. Undeclared ones may come once the required ones have, so
 * that a model which does not know the required names is led to them. */
#ifndef TOKAMAK_TEXT_GRAMMAR_MEMBERS_H
#define TOKAMAK_TEXT_GRAMMAR_MEMBERS_H

#include "text/grammar/pda.h"

/* Each callback takes the node that follows and returns its start node. */
struct member_list {
    void *context;
    size_t count;
    uint32_t max_extra_count; /* of members that are not required, or COUNT_UNLIMITED */
    bool (*is_required)(void *context, size_t index);
    uint32_t (*emit_member)(void *context, size_t index, uint32_t next);
    uint32_t (*emit_undeclared_member)(void *context, uint32_t next); /* may be nullptr */
    uint32_t (*emit_separator)(void *context, uint32_t next);
};

/* One or more members, then `next`. Uses the counter and the member set of the rule that it is part of. */
uint32_t members_emit(struct pda *pda, const struct member_list *list, uint32_t next);

#endif
