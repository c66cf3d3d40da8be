/* The builder only records parts; grammar/compile.c turns them into a PDA. */
#include "text/grammar.h"

#include "base/memory.h"
#include "text/grammar/cache.h"
#include "text/grammar/compile.h"
#include "text/grammar/compiled.h"
#include "text/grammar/vocab.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct grammar_builder *grammar_builder_create(const struct grammar_vocab *vocab)
{
    struct grammar_builder *builder = memory_alloc(1, sizeof *builder);
    builder->vocab = vocab;
    return builder;
}

void grammar_builder_destroy(struct grammar_builder *builder)
{
    for (size_t i = 0; i < builder->part_count; i++)
        free(builder->parts[i]);
    free(builder->parts);
    free(builder);
}

/* Copies `text` to `*storage`, with a NUL after it, and advances `*storage`. */
static struct str copy_text(char **storage, struct str text)
{
    struct str copy = {*storage, text.size};
    if (text.size)
        memcpy(*storage, text.data, text.size);
    *storage += text.size + 1;
    return copy;
}

/* Copies what `prototype` borrows. With nullptr `children`, the caller sets them. */
static struct grammar_part *add_part(struct grammar_builder *builder, struct grammar_part prototype,
                                     struct grammar_part *const *children, size_t count)
{
    size_t children_bytes = count * sizeof(struct grammar_part *);
    struct grammar_part *part =
        memory_alloc(1, sizeof *part + children_bytes + prototype.text.size + prototype.field.size + 2);
    char *storage = (char *)(part + 1) + children_bytes;
    *part = prototype;
    part->index = builder->part_count;
    part->children = (struct grammar_part **)(part + 1);
    part->child_count = count;
    part->text = copy_text(&storage, prototype.text);
    part->field = copy_text(&storage, prototype.field);
    for (size_t i = 0; children && i < count; i++)
        part->children[i] = children[i];
    if (builder->part_count == builder->part_capacity) {
        builder->part_capacity = 2 * builder->part_capacity + 16;
        builder->parts = memory_resize(builder->parts, builder->part_capacity, sizeof(struct grammar_part *));
    }
    return builder->parts[builder->part_count++] = part;
}

#define PART(...) ((struct grammar_part){__VA_ARGS__})

struct grammar_part *grammar_add_literal(struct grammar_builder *builder, struct str text)
{
    return add_part(builder, PART(.kind = PART_LITERAL, .text = text), nullptr, 0);
}

struct grammar_part *grammar_add_whitespace(struct grammar_builder *builder)
{
    return add_part(builder, PART(.kind = PART_WHITESPACE), nullptr, 0);
}

struct grammar_part *grammar_add_json(struct grammar_builder *builder, const struct json *schema,
                                      const struct json *root)
{
    return add_part(builder, PART(.kind = PART_JSON, .schema = schema, .root = root), nullptr, 0);
}

struct grammar_part *grammar_add_json_object(struct grammar_builder *builder)
{
    return add_part(builder, PART(.kind = PART_JSON_OBJECT), nullptr, 0);
}

struct grammar_part *grammar_add_json_arguments(struct grammar_builder *builder, const struct json *schema)
{
    return add_part(builder, PART(.kind = PART_JSON_OBJECT, .schema = schema), nullptr, 0);
}

struct grammar_part *grammar_add_json_unquoted(struct grammar_builder *builder, const struct json *schema,
                                               const struct json *root, struct str delimiter)
{
    return add_part(builder,
                    PART(.kind = PART_JSON_UNQUOTED, .text = delimiter, .schema = schema, .root = root),
                    nullptr, 0);
}

struct grammar_part *grammar_add_unquoted_string(struct grammar_builder *builder, const struct json *schema,
                                                 const struct json *root, struct str delimiter)
{
    struct grammar_part *part = grammar_add_json_unquoted(builder, schema, root, delimiter);
    part->is_string_only = true;
    return part;
}

void grammar_set_token_budget(struct grammar_builder *builder, struct grammar_token_budget budget)
{
    struct token_budget *copy = &builder->token_budget;
    *copy = (struct token_budget){.starts_open = budget.starts_open, .max_tokens = budget.max_tokens};
    (void)snprintf(copy->open, sizeof copy->open, "%.*s", STR_ARG(budget.open));
    (void)snprintf(copy->close, sizeof copy->close, "%.*s", STR_ARG(budget.close));
}

struct grammar_part *grammar_add_regex(struct grammar_builder *builder, struct str pattern)
{
    return add_part(builder, PART(.kind = PART_REGEX, .text = pattern), nullptr, 0);
}

struct grammar_part *grammar_add_literal_set(struct grammar_builder *builder, const struct str *texts,
                                             size_t count)
{
    struct grammar_part *set = add_part(builder, PART(.kind = PART_LITERAL_SET), nullptr, count);
    for (size_t i = 0; i < count; i++)
        set->children[i] = grammar_add_literal(builder, texts[i]);
    return set;
}

struct grammar_part *grammar_add_text_until(struct grammar_builder *builder, struct str delimiter)
{
    return add_part(builder, PART(.kind = PART_TEXT_UNTIL, .text = delimiter), nullptr, 0);
}

struct grammar_part *grammar_add_text_without(struct grammar_builder *builder, struct str forbidden)
{
    return add_part(builder, PART(.kind = PART_TEXT_WITHOUT, .text = forbidden), nullptr, 0);
}

struct grammar_part *grammar_add_triggered_text(struct grammar_builder *builder, struct str trigger,
                                                struct grammar_part *then, uint32_t max_count)
{
    return add_part(builder, PART(.kind = PART_TRIGGERED, .text = trigger, .max_count = max_count), &then, 1);
}

struct grammar_part *grammar_add_sequence(struct grammar_builder *builder, struct grammar_part *const *parts,
                                          size_t count)
{
    return add_part(builder, PART(.kind = PART_SEQUENCE), parts, count);
}

struct grammar_part *grammar_add_choice(struct grammar_builder *builder, struct grammar_part *const *parts,
                                        size_t count)
{
    return add_part(builder, PART(.kind = PART_CHOICE), parts, count);
}

struct grammar_part *grammar_add_repeat(struct grammar_builder *builder, struct grammar_part *part,
                                        uint32_t min_count, uint32_t max_count)
{
    return add_part(builder, PART(.kind = PART_REPEAT, .min_count = min_count, .max_count = max_count), &part,
                    1);
}

struct grammar_part *grammar_add_members(struct grammar_builder *builder, struct grammar_part *const *members,
                                         const bool *is_required, size_t count,
                                         struct grammar_part *separator)
{
    struct grammar_part *part = add_part(
        builder, PART(.kind = PART_MEMBERS, .text = {(const char *)is_required, count}), nullptr, count + 1);
    for (size_t i = 0; i <= count; i++)
        part->children[i] = i < count ? members[i] : separator;
    return part;
}

struct grammar_part *grammar_add_scope(struct grammar_builder *builder, struct grammar_part *part,
                                       struct grammar_scope scope)
{
    return add_part(builder,
                    PART(.kind = PART_SCOPE, .text = scope.label, .is_lenient = scope.is_lenient,
                         .field = str_from(scope.field ? scope.field : "")),
                    &part, 1);
}

static struct grammar *create_grammar(const struct grammar_builder *builder, const struct grammar_part *root,
                                      struct error *error)
{
    struct grammar *grammar = memory_alloc(1, sizeof *grammar);
    *grammar = (struct grammar){.ref_count = 1, .vocab = builder->vocab};
    if (compile_parts(builder, root, &grammar->pda, &grammar->start, error))
        return grammar;
    free(grammar);
    return nullptr;
}

struct grammar *grammar_compile(struct grammar_builder *builder, struct grammar_part *root,
                                struct error *error)
{
    struct grammar_cache *cache = builder->vocab->cache;
    struct grammar *grammar = nullptr;
    struct buf key = {};
    if (cache) {
        grammar_cache_write_key(builder, root, &key);
        grammar = grammar_cache_find(cache, buf_str(&key));
    }
    if (!grammar) {
        grammar = create_grammar(builder, root, error);
        if (grammar)
            grammar->token_budget = builder->token_budget;
        if (grammar && cache)
            grammar = grammar_cache_insert(cache, buf_str(&key), grammar);
    }
    buf_deinit(&key);
    grammar_builder_destroy(builder);
    return grammar;
}

bool grammar_is_over_budget(const struct grammar *grammar)
{
    return grammar->is_over_budget;
}

struct grammar *grammar_create_token_set(const struct grammar_vocab *vocab, const int32_t *tokens,
                                         size_t count)
{
    struct error error;
    struct grammar_builder *builder = grammar_builder_create(vocab);
    /* It bypasses the cache, whose keys do not include the set. */
    struct grammar *grammar = create_grammar(builder, grammar_add_text_without(builder, STR("")), &error);
    grammar_builder_destroy(builder);
    assert(grammar);
    grammar->token_set = memory_alloc(vocab->mask_words, sizeof *grammar->token_set);
    for (size_t i = 0; i < count; i++)
        grammar->token_set[tokens[i] / 32] |= 1U << tokens[i] % 32;
    return grammar;
}

struct grammar *grammar_retain(struct grammar *grammar)
{
    atomic_fetch_add(&grammar->ref_count, 1);
    return grammar;
}

void grammar_release(struct grammar *grammar)
{
    if (!grammar || atomic_fetch_sub(&grammar->ref_count, 1) > 1)
        return;
    pda_deinit(&grammar->pda);
    free(grammar->token_set);
    free(grammar);
}
