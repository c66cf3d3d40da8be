/* The rules for arrays and objects. Whitespace may follow a bracket, a comma or a colon, and precede a
 * closing bracket. */
#ifndef TOKAMAK_TEXT_GRAMMAR_CONTAINERS_H
#define TOKAMAK_TEXT_GRAMMAR_CONTAINERS_H

#include "text/grammar/value.h"

uint32_t containers_emit_array(struct translator *translator, const struct u32_list *ids);
/* members.h gives the order of the members. */
uint32_t containers_emit_object(struct translator *translator, const struct u32_list *ids);
/* Matches exactly `value`. */
uint32_t containers_emit_constant(struct pda *pda, const struct json *value, uint32_t next);

#endif
