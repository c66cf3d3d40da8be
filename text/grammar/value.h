/* JSON values as PDA rules.
 *
 * A value is a choice of calls, one for each case and type. Each rule is declared once and emitted later,
 * from a queue, so schemas may be recursive and nest to any depth. */
#ifndef TOKAMAK_TEXT_GRAMMAR_VALUE_H
#define TOKAMAK_TEXT_GRAMMAR_VALUE_H

#include "text/grammar/cases.h"
#include "text/grammar/pda.h"

struct translator {
    struct pda *pda;
    struct schemas schemas;
    struct intern_table rules;      /* a kind, types and schema ids, to the rule's first node */
    struct intern_table delimiters; /* of unquoted strings */
    size_t emitted_rule_count;
};

void translator_init(struct translator *translator, struct pda *pda);
/* Emits the rules that have been called. */
void translator_finish(struct translator *translator);
void translator_deinit(struct translator *translator);

/* A value of one of `types` that satisfies `constraints`. */
uint32_t translator_emit_value(struct translator *translator, const struct u32_list *constraints,
                               unsigned types, uint32_t next);
/* A value and then `delimiter`, with a string written without quotes or escapes. */
uint32_t translator_emit_unquoted_value(struct translator *translator, const struct u32_list *constraints,
                                        struct str delimiter, bool is_string_only, uint32_t next);

#endif
