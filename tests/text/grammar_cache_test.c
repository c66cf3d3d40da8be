/* Sharing compiled grammars between requests and threads. */
#include "base/json.h"
#include "tests/support/grammar_walk.h"
#include "tests/text/toy_tokenizer.h"

#include <criterion/criterion.h>
#include <pthread.h>

enum { LARGE_BYTES = 1 << 30 };

static struct tokenizer *tokenizer;
static struct walker walker;

static void set_up(void)
{
    tokenizer = toy_tokenizer_create();
    walker_init(&walker, tokenizer);
}

static void tear_down(void)
{
    walker_deinit(&walker);
    tokenizer_destroy(tokenizer);
}

TestSuite(grammar_cache, .init = set_up, .fini = tear_down);

static struct grammar *compile_schema(const char *text, bool is_lenient)
{
    struct error error;
    struct json *schema = json_parse(str_from(text), nullptr, &error);
    struct grammar_builder *builder = grammar_builder_create(walker.vocab);
    struct grammar_part *value = grammar_add_json(builder, schema, nullptr);
    struct grammar *grammar = grammar_compile(
        builder, grammar_add_scope(builder, value, (struct grammar_scope){.is_lenient = is_lenient}), &error);
    json_free(schema);
    return grammar;
}

Test(grammar_cache, only_equal_schemas_share_a_grammar)
{
    grammar_vocab_enable_cache(walker.vocab, (struct grammar_cache_limits){.used_bytes = LARGE_BYTES});
    struct grammar *grammars[] = {
        compile_schema("{\"enum\":[1,1e999]}", false),
        compile_schema("{\"enum\":[1,null]}", false),
        compile_schema("{ \"enum\": [1, null] }", false),
        compile_schema("{\"uniqueItems\":true}", true),
    };
    cr_assert_neq(grammars[0], grammars[1]);
    cr_assert_eq(grammars[1], grammars[2]);
    cr_assert_not_null(grammars[3]);
    cr_assert_null(compile_schema("{\"uniqueItems\":true}", false));
    for (size_t i = 0; i < sizeof grammars / sizeof *grammars; i++)
        grammar_release(grammars[i]);
}

/* Between 48,000 and 60,000 bytes, by its 1,000 literal bytes. */
static struct grammar *compile_literal(char letter)
{
    struct error error;
    struct grammar_builder *builder = grammar_builder_create(walker.vocab);
    return grammar_compile(
        builder,
        grammar_add_repeat(builder, grammar_add_literal(builder, (struct str){&letter, 1}), 1000, 1000),
        &error);
}

Test(grammar_cache, grammars_in_use_are_bounded_unless_small)
{
    grammar_vocab_enable_cache(walker.vocab, (struct grammar_cache_limits){.used_bytes = 120000,
                                                                           .small_grammar_bytes = 20000,
                                                                           .idle_bytes = LARGE_BYTES});
    struct grammar *grammars[] = {compile_literal('a'), compile_literal('b'), compile_literal('c'),
                                  compile_literal('a'), compile_schema("{\"const\":1}", false)};
    for (size_t i = 0; i < sizeof grammars / sizeof *grammars; i++) {
        cr_assert_eq(grammar_is_over_budget(grammars[i]), i == 2, "grammar %zu", i);
        grammar_release(grammars[i]);
    }
    struct grammar *retried = compile_literal('c');
    cr_assert_not(grammar_is_over_budget(retried));
    grammar_release(retried);
}

/* With no budget for new grammars, a grammar is within budget only if it is still cached. */
Test(grammar_cache, the_least_recently_used_idle_grammar_is_evicted)
{
    grammar_vocab_enable_cache(walker.vocab,
                               (struct grammar_cache_limits){.used_bytes = 60000, .idle_bytes = 120000});
    for (const char *letter = "abac"; *letter; letter++)
        grammar_release(compile_literal(*letter));
    struct grammar *held = compile_literal('d');
    for (const char *letter = "abc"; *letter; letter++) {
        struct grammar *grammar = compile_literal(*letter);
        cr_assert_eq(grammar_is_over_budget(grammar), *letter == 'b', "%c", *letter);
        grammar_release(grammar);
    }
    grammar_release(held);
}

static void *compile_and_match(void *result)
{
    struct grammar *grammar =
        compile_schema("{\"properties\":{\"a\":{},\"b\":{\"format\":\"date\"}}}", false);
    struct grammar_matcher *matcher = grammar_matcher_create(grammar);
    uint32_t mask[64];
    bool is_accepted = walker.vocab_size <= 8 * sizeof mask;
    for (const char *byte = "{\"b\":\"2024-02-29\",\"a\":1}"; *byte && is_accepted; byte++) {
        grammar_matcher_fill_mask(matcher, mask);
        is_accepted = grammar_matcher_accept_token(matcher, *byte);
    }
    *(struct grammar **)result = is_accepted ? grammar : nullptr;
    grammar_matcher_destroy(matcher);
    return nullptr;
}

Test(grammar_cache, threads_share_one_grammar)
{
    enum { THREAD_COUNT = 4 };
    grammar_vocab_enable_cache(walker.vocab, (struct grammar_cache_limits){.used_bytes = LARGE_BYTES});
    pthread_t threads[THREAD_COUNT];
    struct grammar *grammars[THREAD_COUNT];
    for (size_t i = 0; i < THREAD_COUNT; i++)
        cr_assert_eq(pthread_create(&threads[i], nullptr, compile_and_match, (void *)&grammars[i]), 0);
    for (size_t i = 0; i < THREAD_COUNT; i++) {
        pthread_join(threads[i], nullptr);
        cr_assert(grammars[i] && grammars[i] == grammars[0]);
    }
    for (size_t i = 0; i < THREAD_COUNT; i++)
        grammar_release(grammars[i]);
}
