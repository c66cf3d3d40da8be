/* The formats that a response's content can be constrained to. */
#include "base/json.h"
#include "base/memory.h"
#include "text/grammar.h"
#include "text/output.h"

#include <stdlib.h>

bool output_request_has_format(const struct output_request *request)
{
    return request->json_object || request->regex || request->choices ||
           (request->schema && request->schema->type != JSON_NULL);
}

static struct grammar_part *add_choices(struct grammar_builder *builder, const struct json *choices)
{
    struct str *texts = memory_alloc(choices->count, sizeof *texts);
    for (size_t i = 0; i < choices->count; i++)
        texts[i] = choices->items[i].string;
    struct grammar_part *part = grammar_add_literal_set(builder, texts, choices->count);
    free(texts);
    return part;
}

struct grammar_part *output_request_add_format(const struct output_request *request,
                                               struct grammar_builder *builder)
{
    if (request->regex)
        return grammar_add_regex(builder, request->regex->string);
    if (request->choices)
        return add_choices(builder, request->choices);
    return request->json_object ? grammar_add_json_object(builder)
                                : grammar_add_json(builder, request->schema, nullptr);
}
