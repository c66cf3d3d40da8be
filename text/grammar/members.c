/* Required members are unrolled, so that pruning sees them. The optional ones are one rule, called at each
 * position between those, which shares the caller's member set. The counter is the number of members written
 * that are not required. Limits are tested before the separator that would commit to one more member. */
#include "text/grammar/members.h"

struct optional_members {
    uint32_t rule;  /* one member that is not in the set */
    uint32_t guard; /* passes if there is such a member; its `next` is unset */
};

static struct optional_members emit_optional_members(struct pda *pda, const struct member_list *list)
{
    uint32_t count = 0;
    for (size_t i = 0; i < list->count; i++)
        count += !list->is_required(list->context, i);
    struct optional_members optional = {};
    if (!count || !list->max_extra_count)
        return optional;
    optional.guard = pda_add_member_operation(pda, MEMBER_REQUIRE_ANY_ABSENT, count, NODE_DEAD);
    for (uint32_t bit = 0; bit < count; bit++)
        pda_add_member_operation(pda, MEMBER_REQUIRE_ABSENT, bit, NODE_DEAD);
    for (size_t i = 0, bit = 0; i < list->count && !pda->workspace->failed; i++) {
        if (list->is_required(list->context, i))
            continue;
        uint32_t insert = pda_add_member_operation(pda, MEMBER_INSERT, bit, NODE_RETURN);
        uint32_t test = optional.guard + 1 + bit++;
        pda_set_next(pda, test, list->emit_member(list->context, i, insert));
        optional.rule = pda_add_branch(pda, optional.rule, test);
    }
    return optional;
}

static uint32_t emit_optional_call(struct pda *pda, const struct member_list *list, uint32_t rule,
                                   uint32_t next)
{
    uint32_t call = pda_add_call(pda, rule, next);
    if (call == NODE_DEAD)
        return NODE_DEAD;
    pda->nodes[call].member_operation = MEMBER_SHARE_WITH_CALLEE;
    return pda_add_count_limit(pda, true, list->max_extra_count, call);
}

/* Makes `loop` the position after the last required member. Returns the start of a member there. */
static uint32_t emit_trailing_members(struct pda *pda, const struct member_list *list,
                                      struct optional_members optional, uint32_t loop, uint32_t next)
{
    uint32_t declared = emit_optional_call(pda, list, optional.rule, loop), undeclared = NODE_DEAD;
    if (list->emit_undeclared_member && list->max_extra_count)
        undeclared = pda_add_count_limit(pda, true, list->max_extra_count,
                                         list->emit_undeclared_member(list->context, loop));
    if (optional.guard)
        pda_set_next(pda, optional.guard, list->emit_separator(list->context, declared));
    uint32_t more = pda_add_branch(pda, optional.guard,
                                   undeclared ? list->emit_separator(list->context, undeclared) : NODE_DEAD);
    if (more && list->max_extra_count != COUNT_UNLIMITED)
        more = pda_add_count_limit(pda, false, list->max_extra_count - 1, more);
    pda_set_next(pda, loop, pda_add_branch(pda, next, more));
    return pda_add_branch(pda, declared, undeclared);
}

uint32_t members_emit(struct pda *pda, const struct member_list *list, uint32_t next)
{
    struct optional_members optional = emit_optional_members(pda, list);
    uint32_t after_member = pda_add_node(pda);
    uint32_t member = emit_trailing_members(pda, list, optional, after_member, next);
    for (size_t i = list->count; i-- > 0 && !pda->workspace->failed;) {
        if (!list->is_required(list->context, i))
            continue;
        uint32_t required = list->emit_member(list->context, i, after_member);
        after_member = pda_add_node(pda);
        member = pda_add_branch(pda, required, emit_optional_call(pda, list, optional.rule, after_member));
        pda_set_next(pda, after_member, list->emit_separator(list->context, member));
    }
    return member;
}
