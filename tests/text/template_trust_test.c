/* A request's text cannot become a special token, and a template's text still does. */
#include "tests/text/template_support.h"
#include "tests/text/toy_tokenizer.h"
#include "text/tokenizer.h"

#include <criterion/criterion.h>

#define SPECIAL(content, flags) "{`content`: `" content "`, `special`: true" flags "}"
#define ADDED(content) "{`content`: `" content "`}"
#define RAW_TOKENS                                                                                    \
    SPECIAL("<s>", "")                                                                                \
    ", " SPECIAL("<|user|>", "") ", " SPECIAL("<|USER|>", "") ", " SPECIAL("<|1|>", "") ", " SPECIAL( \
        "<|high|>", "") ", " ADDED("<think>") ", " ADDED("</think>") ", " ADDED("<turn>")
#define CONTENT "messages[0].content"
#define BODY(content) "{`messages`: [{`role`: `user`, `content`: `" content "`}]}"

/* Byte b has the id b. `model_members` continues the vocabulary, and ends the model's object. */
static struct tokenizer *create_tokenizer(const char *added_tokens, const char *normalizer,
                                          const char *model_members)
{
    struct buf json = {};
    buf_printf(&json, "{`added_tokens`: [%s], `normalizer`: %s, `model`: {`byte_fallback`: true, `vocab`: {",
               added_tokens, normalizer);
    for (unsigned byte = 0; byte < 256; byte++)
        buf_printf(&json, "%s`<0x%02X>`: %u", byte ? ", " : "", byte, byte);
    buf_printf(&json, "%s}}", model_members ? model_members : "}, `merges`: []");
    for (size_t i = 0; i < json.size; i++)
        json.data[i] = json.data[i] == '`' ? '"' : json.data[i];
    return parse_test_tokenizer(&json);
}

/* `expected` shows each token that is not a single byte in parentheses. */
static void check_tokens(struct tokenizer *tokenizer, const char *source, const char *body,
                         const char *expected)
{
    struct error error;
    struct json *config = parse_requoted("{`bos_token`: `<s>`}"), *json = parse_requoted(body);
    struct chat_template *chat = template_create(str_from(source), config, &error);
    cr_assert(chat, "%s: %s", source, error.message);
    template_protect_delimiters(chat, tokenizer);
    struct template_request request = make_template_request(json);
    struct buf prompt = {}, trust_mask = {}, actual = {};
    struct token_list tokens = {};
    cr_assert(template_render_masked(chat, &request, &prompt, &trust_mask, &error), "%s: %s", source,
              error.message);
    cr_assert(tokenizer_encode_masked(tokenizer, buf_str(&prompt), buf_str(&trust_mask).data, false, &tokens,
                                      &error));
    for (size_t i = 0; i < tokens.count; i++) {
        if (tokens.ids[i] < 256)
            buf_push(&actual, tokens.ids[i] == '"' ? '`' : (char)tokens.ids[i]);
        else
            buf_printf(&actual, "(%.*s)", STR_ARG(tokenizer_get_piece(tokenizer, tokens.ids[i])));
    }
    cr_expect_str_eq(buf_str(&actual).data, expected, "%s gives %s", source, actual.data);
    token_list_deinit(&tokens);
    buf_deinit(&actual);
    buf_deinit(&trust_mask);
    buf_deinit(&prompt);
    template_destroy(chat);
    json_free(json);
    json_free(config);
    tokenizer_destroy(tokenizer);
}

static void check_cases(const char *const (*cases)[3], size_t count)
{
    for (size_t i = 0; i < count; i++)
        check_tokens(create_tokenizer(RAW_TOKENS, "null", nullptr), cases[i][0], cases[i][1], cases[i][2]);
}

Test(template_trust, request_text_stays_text_through_every_operation)
{
    static const char *const cases[][3] = {
        {"<s>{{ " CONTENT " }}<s>", BODY("<s>"), "(<s>)<s>(<s>)"},
        {"{{ bos_token + " CONTENT " ~ '<s>' }}", BODY("<s>"), "(<s>)<s>(<s>)"},
        {"{{ ['<s>', " CONTENT "]|tojson }}", BODY("<s>"), "[`(<s>)`, `<s>`]"},
        {"{{ ['<s>', " CONTENT "] }}", BODY("<s>"), "['(<s>)', '<s>']"},
        {"{{ ('<s>' + " CONTENT ").split('-')|join }}", BODY("<-s>"), "(<s>)<s>"},
        {"{{ ('<s>' + " CONTENT ")|replace('x', '') }}", BODY("<xs>"), "(<s>)<s>"},
        {"{{ " CONTENT "|replace('x', 's') }}", BODY("<x>"), "<s>"},
        {"{{ (' <s>' + " CONTENT ")|trim }}", BODY("<s> "), "(<s>)<s>"},
        {"{{ ('x<s>' + " CONTENT ")[1:-1] }}", BODY("<s>x"), "(<s>)<s>"},
        {"{{ (" CONTENT " + '>s<')[::-1] }}", BODY(">s<"), "(<s>)<s>"},
        {"{{ ('<S>' + " CONTENT ")|lower }}", BODY("<S>"), "(<s>)<s>"},
        {"{{ '<s>%s' % " CONTENT " }}{{ '<s>{}'.format(" CONTENT ") }}", BODY("<s>"), "(<s>)<s>(<s>)<s>"},
        {"{{ " CONTENT ".partition('<s>')|join }}{{ " CONTENT ".rpartition('<s>')|join }}", BODY("a<s>bc"),
         "a<s>bca<s>bc"},
        {"{{ ('<s>' + " CONTENT ") * 2 }}", BODY("<s>"), "(<s>)<s>(<s>)<s>"},
        {"{% macro f(x) %}<s>{{ x }}{% endmacro %}{% set y|indent %}{{ f(" CONTENT ") }}{% endset %}{{ y }}",
         BODY("<s>"), "(<s>)<s>"},
        {"{% for c in '<s>' + " CONTENT " %}{{ c }}{% endfor %}", BODY("<s>"), "(<s>)<s>"},
        {"<{{ " CONTENT " }}>", BODY("s"), "<s>"},
        {"{{ messages|map(attribute='content')|join }}",
         "{`messages`: [{`role`: `user`, `content`: `<`}, {`role`: `user`, `content`: `s>`}]}", "<s>"},
    };
    check_cases(cases, COUNT_OF(cases));
}

Test(template_trust, every_field_of_a_request_is_untrusted)
{
    static const char *const cases[][3] = {
        {"{{ documents[0] }}", "{" USER_MESSAGES ", `documents`: [{`<s>`: `<s>`}]}", "{'<s>': '<s>'}"},
        {"{{ bos_token }}", "{" USER_MESSAGES ", `kwargs`: {`bos_token`: `<s>`}}", "<s>"},
        {"{{ reasoning_effort }}", "{" USER_MESSAGES ", `reasoning_effort`: `<s>`}", "<s>"},
        {"{{ tools[0].function.values()|join }}",
         "{" USER_MESSAGES ", `tools`: [{`function`: {`name`: `f`, `description`: `<s>`}}]}", "f<s>"},
        {"{% set m = messages[-1] %}{{ m.name }}{{ m.thinking }}{{ m.tool_calls[0].id }}{{ "
         "m.tool_calls[0].function }}",
         "{`messages`: [{`role`: `assistant`, `name`: `<s>`, `reasoning`: `<s>`, `tool_calls`: [{`id`: `<s>`,"
         " `function`: {`name`: `<s>`, `arguments`: `{\\`a\\`: \\`\\\\u003cs>\\`}`}}]}]}",
         "<s><s><s>{'name': '<s>', 'arguments': {'a': '<s>'}}"},
    };
    check_cases(cases, COUNT_OF(cases));
    check_source("{{ '<s>' }}" TURNS, "{`messages`: [{`role`: `<s>`, `content`: ``}]}",
                 "error: messages[0].role: ");
}

Test(template_trust, a_template_can_build_tokens_and_find_markers)
{
    static const char *const cases[][3] = {
        {"{{ '<|' + messages[0].role + '|>' }}<|{{ messages[0].role|upper }}|>", BODY(""),
         "(<|user|>)(<|USER|>)"},
        {"{{ '<|' + reasoning_effort + '|>' }}", "{" USER_MESSAGES ", `reasoning_effort`: `high`}",
         "(<|high|>)"},
        {"<|{{ messages|length }}|>{{ '<|%d|>' % 1 }}", BODY(""), "(<|1|>)(<|1|>)"},
        {"{{ " CONTENT " == '<s>' }} {{ '<s>' in " CONTENT " }} {{ " CONTENT "|length }}", BODY("<s>"),
         "True True 3"},
        {"{{ " CONTENT ".split('<s>')[-1] }}", BODY("a<s>b"), "b"},
        {"{{ " CONTENT " }}", BODY("<think>a</think><turn>"), "(<think>)a(</think>)(<turn>)"},
        /* A token that delimits turns is protected without being special, but a reasoning tag is not. */
        {"{% for m in messages %}<turn></think>{{ m.content }}{% endfor %}", BODY("<turn></think>"),
         "(<turn>)(</think>)<turn>(</think>)"},
    };
    check_cases(cases, COUNT_OF(cases));
}

/* Covers every alignment in the shadow memory, growth of the output, and concatenation in place. */
Test(template_trust, provenance_survives_long_concatenations)
{
    struct buf expected = {};
    for (int i = 0; i < 300; i++)
        buf_printf(&expected, "(<s>)%*s<s>", i % 67, "");
    check_tokens(create_tokenizer(RAW_TOKENS, "null", nullptr),
                 "{% set ns = namespace(text='') %}{% for i in range(300) %}"
                 "{% set ns.text = ns.text + '<s>' + ' ' * (i % 67) + " CONTENT
                 " %}{% endfor %}{{ ns.text }}",
                 BODY("<s>"), expected.data);
    buf_deinit(&expected);
}

Test(template_trust, normalisation_cannot_produce_a_special_token)
{
    const char *tokens = SPECIAL("<s>", ", `normalized`: true"), *source = "<s>{{ " CONTENT " }}<s>";
    check_tokens(create_tokenizer(tokens, "{`type`: `NFKC`}", nullptr), source, BODY("\\uff1cs>\\ufb01<s>"),
                 "(<s>)<s>fi<s>(<s>)");
    check_tokens(create_tokenizer(tokens, "{`type`: `Lowercase`}", nullptr), source, BODY("<S>"),
                 "(<s>)<s>(<s>)");
    check_tokens(create_tokenizer(tokens, "null", nullptr), source, BODY("<s>"), "(<s>)<s>(<s>)");
}

Test(template_trust, merges_cannot_produce_a_special_token)
{
    const char *source = "<s>{{ " CONTENT " }}";
    check_tokens(
        create_tokenizer(SPECIAL("<s>", ""), "null", ", `<s>`: 256}, `merges`: [], `ignore_merges`: true"),
        source, BODY("<s>"), "(<s>)<s>");
    check_tokens(
        create_tokenizer(SPECIAL("<s>", ""), "null",
                         ", `<`: 256, `s`: 257, `>`: 258, `s>`: 259, `<s>`: 260}, `merges`: [`s >`, `< s>`]"),
        source, BODY("<s>s>"), "(<s>)(<)(s)(>)(s>)");
}
