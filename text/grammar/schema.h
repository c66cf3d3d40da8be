/* Parsing JSON Schemas: each is validated once, on first use, and identified by its id from then on. */
#ifndef TOKAMAK_TEXT_GRAMMAR_SCHEMA_H
#define TOKAMAK_TEXT_GRAMMAR_SCHEMA_H

#include "base/json.h"
#include "text/grammar/dfa.h"
#include "text/grammar/intern.h"

enum {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8, /* the numbers that are not integers */
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 127,
};

struct grammar_part;

enum keyword {
    KEY_TYPE,
    KEY_ENUM,
    KEY_CONST,
    KEY_REF,
    KEY_ALL_OF,
    KEY_ANY_OF,
    KEY_ONE_OF,
    KEY_NOT,
    KEY_DISCRIMINATOR,
    KEY_MINIMUM, /* these five are in the order of enum number_rule */
    KEY_EXCLUSIVE_MINIMUM,
    KEY_MAXIMUM,
    KEY_EXCLUSIVE_MAXIMUM,
    KEY_MULTIPLE_OF,
    KEY_MIN_LENGTH,
    KEY_MAX_LENGTH,
    KEY_PATTERN,
    KEY_FORMAT,
    KEY_ITEMS,
    KEY_PREFIX_ITEMS,
    KEY_ADDITIONAL_ITEMS,
    KEY_MIN_ITEMS,
    KEY_MAX_ITEMS,
    KEY_UNIQUE_ITEMS,
    KEY_PROPERTIES,
    KEY_REQUIRED,
    KEY_ADDITIONAL_PROPERTIES,
    KEY_PATTERN_PROPERTIES,
    KEY_PROPERTY_NAMES,
    KEY_MIN_PROPERTIES,
    KEY_MAX_PROPERTIES,
    KEY_COUNT
};

/* From the most to the least. Only the first fails on a keyword. */
enum enforcement {
    ENFORCE_ALL,
    ENFORCE_SUPPORTED, /* the keywords that are valid and can be enforced */
    ENFORCE_STRUCTURE, /* of those, the ones that give types, names and listed values */
    ENFORCE_NOTHING,
};

/* What a schema has in common with its subschemas. */
struct schema_document {
    const struct json *root;          /* in which references are resolved */
    const struct grammar_part *scope; /* opaque here; see `error_scope` */
    enum enforcement enforcement;
};

struct schema {
    const struct json *source;
    struct schema_document document;
    const struct json *keywords[KEY_COUNT]; /* nullptr, or of the type that the keyword takes */
    unsigned types;                         /* allowed by `type`, `enum`, `const` and `not` */
    unsigned constrained_types;             /* the types that its other keywords restrict */
    bool is_nullable, one_of_checked;
    uint32_t scalar_content_id; /* + 1, once schemas_find_scalar_equivalent has computed it */
};

static inline bool schema_is_lenient(const struct schema *schema)
{
    return schema->document.enforcement != ENFORCE_ALL;
}

/* All zeros but for the workspace is an empty collection. */
struct schemas {
    struct workspace *workspace;
    struct schema **items; /* by id; they do not move */
    size_t capacity;
    struct intern_table ids, members;
    struct intern_table scalar_contents;    /* the serialized keywords of strings and numbers */
    struct intern_table scalar_equivalents; /* a content id and types, to the first such schema's id + 1 */
    bool has_error_path;                    /* the workspace's error already names a keyword and its path */
    const struct grammar_part *error_scope; /* of that keyword's document */
};

/* The id of `source`. Copies `document`. */
uint32_t schemas_parse(struct schemas *schemas, const struct json *source,
                       const struct schema_document *document);
/* The id of a schema that only restricts the type, to TYPE_NULL or TYPE_OBJECT. */
uint32_t schemas_add_type_schema(struct schemas *schemas, unsigned type);
/* The first id passed with these `types`, which are scalar, whose own keywords restrict them as `id`'s do. */
uint32_t schemas_find_scalar_equivalent(struct schemas *schemas, uint32_t id, unsigned types);
/* The id of what the schema's $ref names. */
uint32_t schemas_resolve_ref(struct schemas *schemas, const struct schema *schema);
/* Like json_find, in constant time. */
const struct json *schemas_find_member(struct schemas *schemas, const struct json *object, struct str key);
/* What `reference` points to in `root`, or nullptr. */
const struct json *schemas_find_reference(struct schemas *schemas, const struct json *root,
                                          struct str reference);
/* A pattern that belongs to this keyword of this schema, compiled once. */
const struct dfa *schemas_compile_pattern(struct schemas *schemas, const struct schema *schema,
                                          enum keyword keyword, struct str pattern);
/* Fails the workspace with `problem`, prefixed with the keyword and its JSON pointer. With a nullptr
 * `problem`, only adds that prefix to an existing error that lacks it. A lenient schema's `problem` is
 * ignored, and the caller continues without the keyword. */
void schemas_set_error(struct schemas *schemas, const struct schema *schema, enum keyword keyword,
                       const char *problem);
void schemas_deinit(struct schemas *schemas);

unsigned schema_get_value_type(const struct json *value);

#endif
