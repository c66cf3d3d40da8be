/* Serializes values into lookup keys: different values never give the same bytes, even in sequence. JSON text
 * would not do, as it writes an infinite number as null. */
#ifndef TOKAMAK_TEXT_GRAMMAR_KEY_H
#define TOKAMAK_TEXT_GRAMMAR_KEY_H

#include "base/json.h"

void key_append_integer(struct buf *key, uint64_t value);
void key_append_text(struct buf *key, struct str text);
/* `value` may be nullptr. */
void key_append_json(struct buf *key, const struct json *value);

#endif
