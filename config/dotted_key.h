/* vLLM's --NAME.a.b VALUE, which means --NAME '{"a": {"b": VALUE}}'. For config/ only. */
#ifndef TOKAMAK_CONFIG_DOTTED_KEY_H
#define TOKAMAK_CONFIG_DOTTED_KEY_H

#include "base/error.h"
#include "base/str.h"

/* `object` holds the text of a JSON object, or is empty. Objects are merged recursively, lists are
 * concatenated, and any other value of `update` replaces the old one. */
[[nodiscard]] bool dotted_key_merge(struct buf *object, struct str update, struct error *error);
/* Merges one value at `key_path` ("a.b"). The value is JSON, True or False, a number such as 32K, or else a
 * string. After a path that ends in + it is a comma-separated list of strings. */
[[nodiscard]] bool dotted_key_assign(struct buf *object, struct str key_path, struct str value,
                                     struct error *error);

#endif
