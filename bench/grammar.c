/* The time to compile typical schemas, and to compute each mask while a document is generated under them.
 *
 *     grammar DIRECTORY
 *
 * Every run recompiles and uses a new matcher, as a request does, so nothing is cached between
 * runs. Times are the thread's CPU time. */
#include "base/clock.h"
#include "base/json.h"
#include "base/memory.h"
#include "tests/support/grammar_walk.h"

#include <stdio.h>
#include <stdlib.h>

enum { RUN_COUNT = 21 };

#define JSON(...) #__VA_ARGS__

// clang-format off
static const struct {
    const char *name, *schema, *document;
} CASES[] = {
    {"any object", JSON({"type": "object"}),
     JSON({"city": "São Paulo", "population": 11451999, "districts": ["Moema", "Lapa"], "coast": false,
           "about": {"summary": "The largest city in Brazil, and its financial centre.", "area": 1521.11}})},
    {"steps of reasoning",
     JSON({"type": "object", "additionalProperties": false, "required": ["steps", "answer"],
           "properties": {"steps": {"type": "array", "items": {"$ref": "#/$defs/Step"}},
                          "answer": {"type": "string"}},
           "$defs": {"Step": {"type": "object", "additionalProperties": false, "required": ["why", "result"],
                              "properties": {"why": {"type": "string"}, "result": {"type": "string"}}}}}),
     JSON({"steps": [{"why": "Subtract 7 from both sides of the equation.", "result": "8x = -30"},
                     {"why": "Divide both sides by 8 and simplify.", "result": "x = -15/4"}],
           "answer": "x = -3.75"})},
    {"lengths and bounds",
     JSON({"type": "object", "required": ["title", "summary", "stars", "score", "mood", "tags"],
           "properties": {"title": {"type": "string", "minLength": 3, "maxLength": 40},
                          "summary": {"type": "string", "maxLength": 500},
                          "stars": {"type": "integer", "minimum": 1, "maximum": 5},
                          "score": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
                          "mood": {"enum": ["positive", "neutral", "negative"]},
                          "tags": {"type": "array", "maxItems": 5,
                                   "items": {"type": "string", "maxLength": 20}}}}),
     JSON({"title": "A kettle that whistles in tune",
           "summary": "It boils a litre in three minutes, pours without dripping, and looks good on the stove.",
           "stars": 4, "score": 0.83, "mood": "positive", "tags": ["kitchen", "steel", "good value"]})},
    {"formats and patterns",
     JSON({"type": "object", "required": ["id", "name", "email", "site", "phone", "joined"],
           "properties": {"id": {"type": "string", "format": "uuid"},
                          "name": {"type": "string", "pattern": "^[A-Za-z ]{1,50}$"},
                          "email": {"type": "string", "format": "email"},
                          "site": {"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083},
                          "phone": {"type": "string", "pattern": "^[+][0-9]{7,15}$"},
                          "joined": {"type": "string", "format": "date-time"}}}),
     JSON({"id": "123e4567-e89b-12d3-a456-426614174000", "name": "Example Trading Company",
           "email": "sales.team@example.com", "site": "https://www.example.com/about/history?lang=en",
           "phone": "+15555550100", "joined": "2024-02-29T09:30:00Z"})},
    {"optional members",
     JSON({"type": "object", "required": ["query"],
           "properties": {"query": {"type": "string"}, "path": {"type": "string"}, "glob": {"type": "string"},
                          "mode": {"enum": ["content", "files", "count"]}, "before": {"type": "integer"},
                          "after": {"type": "integer"}, "ignore_case": {"type": "boolean"},
                          "multiline": {"type": "boolean"}, "limit": {"type": "integer"},
                          "offset": {"type": "integer"}}}),
     JSON({"query": "static void", "path": "server/api", "mode": "content", "after": 3, "ignore_case": true,
           "limit": 50})},
    {"recursive union",
     JSON({"anyOf": [{"type": "object", "required": ["tag", "children"],
                      "properties": {"tag": {"enum": ["div", "ul", "li"]},
                                     "children": {"type": "array", "items": {"$ref": "#"}}}},
                     {"type": "object", "required": ["tag", "text"],
                      "properties": {"tag": {"const": "p"}, "text": {"type": "string"}}}]}),
     JSON({"tag": "div", "children": [{"tag": "p", "text": "Things to buy"}, {"tag": "ul", "children": [
           {"tag": "li", "children": [{"tag": "p", "text": "Two loaves of bread"}]},
           {"tag": "li", "children": [{"tag": "p", "text": "A dozen eggs"}]}]}]})},
};
// clang-format on

struct times {
    double *seconds;
    size_t count, capacity;
};

static void record_elapsed(struct times *times, double start)
{
    double seconds = clock_get_thread_cpu_seconds() - start;
    MEMORY_RESERVE(times->seconds, times->capacity, times->count + 1);
    times->seconds[times->count++] = seconds;
}

static int compare_seconds(const void *left, const void *right)
{
    const double *a = left, *b = right;
    return (*a > *b) - (*a < *b);
}

static double get_quantile(struct times *times, double fraction)
{
    if (!times->count)
        return 0;
    qsort(times->seconds, times->count, sizeof *times->seconds, compare_seconds);
    return times->seconds[(size_t)(fraction * (double)(times->count - 1))];
}

static bool run_once(const struct walker *walker, const struct json *schema, const struct token_list *tokens,
                     struct times *compiles, struct times *masks, struct error *error)
{
    double start = clock_get_thread_cpu_seconds();
    struct grammar_builder *builder = grammar_builder_create(walker->vocab);
    /* A SentencePiece tokenizer starts the document with a space. */
    struct grammar *grammar = grammar_compile(builder,
                                              GRAMMAR_SEQUENCE(builder, grammar_add_whitespace(builder),
                                                               grammar_add_json(builder, schema, nullptr)),
                                              error);
    if (!grammar)
        return false;
    record_elapsed(compiles, start);
    struct grammar_matcher *matcher = grammar_matcher_create(grammar);
    bool ok = true;
    for (size_t i = 0; i < tokens->count && ok; i++) {
        start = clock_get_thread_cpu_seconds();
        grammar_matcher_fill_mask(matcher, walker->mask);
        ok = walker_is_token_allowed(walker, tokens->ids[i]) &&
             grammar_matcher_accept_token(matcher, tokens->ids[i]);
        record_elapsed(masks, start);
    }
    grammar_matcher_destroy(matcher);
    grammar_release(grammar);
    return ok || error_set(error, "the grammar rejected its document");
}

static bool measure_case(const struct walker *walker, size_t index, struct error *error)
{
    struct json *schema = json_parse(str_from(CASES[index].schema), nullptr, error);
    struct token_list tokens = {};
    struct times compiles = {}, masks = {};
    bool ok =
        schema && tokenizer_encode(walker->tokenizer, str_from(CASES[index].document), false, &tokens, error);
    for (int i = 0; i < RUN_COUNT && ok; i++)
        ok = run_once(walker, schema, &tokens, &compiles, &masks, error);
    if (ok)
        printf("%-22s %10.2f %10.1f %10.1f %10.1f\n", CASES[index].name, 1e3 * get_quantile(&compiles, 0.5),
               1e6 * get_quantile(&masks, 0.5), 1e6 * get_quantile(&masks, 0.9),
               1e6 * get_quantile(&masks, 0.99));
    free(compiles.seconds);
    free(masks.seconds);
    token_list_deinit(&tokens);
    json_free(schema);
    return ok;
}

int main(int argc, char **argv)
{
    struct error error = {.message = "usage: grammar DIRECTORY"};
    struct tokenizer *tokenizer = argc == 2 ? tokenizer_load(argv[1], &error) : nullptr;
    bool ok = tokenizer != nullptr;
    if (ok) {
        struct walker walker;
        double start = clock_get_thread_cpu_seconds();
        walker_init(&walker, tokenizer);
        printf("%u tokens, indexed in %.0f ms\n", tokenizer_get_vocab_size(tokenizer),
               1e3 * (clock_get_thread_cpu_seconds() - start));
        printf("%-22s %10s %10s %10s %10s\n", "schema", "compile ms", "mask us", "p90", "p99");
        for (size_t i = 0; i < sizeof CASES / sizeof *CASES && ok; i++)
            ok = measure_case(&walker, i, &error);
        walker_deinit(&walker);
    }
    if (!ok)
        (void)fprintf(stderr, "%s\n", error.message);
    tokenizer_destroy(tokenizer);
    return !ok;
}
