/* Each section of tokenizer.json is null, one component with a "type", or a "Sequence" of them. */
#ifndef TOKAMAK_TEXT_TOKENIZER_COMPONENT_H
#define TOKAMAK_TEXT_TOKENIZER_COMPONENT_H

#include "base/json.h"

enum { COMPONENT_MAX = 32 };

struct component_list {
    const struct json *items[COMPONENT_MAX];
    size_t count;
};

/* Appends the section's components in order. A Sequence lists its own under `sequence_key`. */
[[nodiscard]] bool component_flatten(const struct json *section, const char *sequence_key,
                                     struct component_list *list, struct error *error);
bool component_has_type(const struct json *component, const char *type);
/* For error messages. */
const char *component_get_type(const struct json *component);
bool component_get_flag(const struct json *component, const char *key, bool default_value);

/* Metaspace is both a pre-tokenizer and a decoder. */
enum metaspace_prefix { METASPACE_NEVER, METASPACE_FIRST, METASPACE_ALWAYS };

[[nodiscard]] bool component_parse_metaspace(const struct json *component, struct str *replacement,
                                             enum metaspace_prefix *prefix, struct error *error);
/* Appends `text` with each `old`, which is not empty, replaced. */
void component_replace_all(struct str text, struct str old, struct str replacement, struct buf *out);

#endif
