#include "text/output/samples.h"

#include "text/template.h"

#include <ctype.h>
#include <string.h>

#define USER_TEXT "probequestion"
#define PROPERTY(key, type) "\"" key "\": {\"description\": \"A value.\", \"type\": \"" type "\"}"
#define TOOL(name)                                                                                       \
    "{\"type\": \"function\", \"function\": {\"name\": \"" name "\", \"description\": \"A function.\", " \
    "\"parameters\": {\"type\": \"object\", \"properties\": {" PROPERTY(                                 \
        SAMPLE_STRING_KEY,                                                                               \
        "string") ", " PROPERTY(SAMPLE_NUMBER_KEY,                                                       \
                                "integer") ", " PROPERTY(SAMPLE_LAST_KEY,                                \
                                                         "string") ", \"" SAMPLE_LIST_KEY                \
                                                                   "\": {\"description\": \"A list.\", " \
                                                                   "\"type\": \"array\", \"items\": "    \
                                                                   "{\"type\": \"object\"}}}, "          \
                                                                   "\"required\": [\"" SAMPLE_STRING_KEY \
                                                                   "\"]}}}"

struct conversation_probe {
    const char *content; /* nullptr: none */
    bool has_reasoning, has_next_turn;
    int call_count;
};

static const struct conversation_probe PROBES[SAMPLE_COUNT] = {
    [SAMPLE_PAST_CONTENT] = {SAMPLE_CONTENT, .has_next_turn = true},
    [SAMPLE_PAST_THINK_BLOCK] = {"<think>" SAMPLE_REASONING "</think>" SAMPLE_CONTENT, .has_next_turn = true},
    [SAMPLE_LAST_CONTENT] = {.content = SAMPLE_CONTENT},
    [SAMPLE_REASONING_AND_CONTENT] = {SAMPLE_CONTENT, .has_reasoning = true},
    [SAMPLE_REASONING_AND_CALL] = {.has_reasoning = true, .call_count = 1},
    [SAMPLE_CONTENT_AND_CALL] = {SAMPLE_CONTENT, .call_count = 1},
    [SAMPLE_ONE_CALL] = {.call_count = 1},
    [SAMPLE_TWO_CALLS] = {.call_count = 2},
};

static void write_call(struct buf *out, int index, enum call_id_style id_style)
{
    const char *name = index ? SAMPLE_SECOND_NAME : SAMPLE_FIRST_NAME;
    json_write_comma(out);
    if (id_style == CALL_ID_NAMED)
        buf_printf(out, "{\"id\": \"functions.%s:%d\"", name, index);
    else
        buf_printf(out, "{\"id\": \"%s\"", index ? SAMPLE_SECOND_ID : SAMPLE_FIRST_ID);
    buf_printf(out, ", \"type\": \"function\", \"function\": {\"name\": \"%s\", \"arguments\": ", name);
    json_write_string(out, STR(SAMPLE_ARGUMENTS));
    buf_append(out, STR("}}"));
}

static void write_messages(struct buf *out, enum sample_kind kind, enum call_id_style id_style,
                           bool requires_reasoning)
{
    const struct conversation_probe *probe = &PROBES[kind];
    buf_append(out, STR("[{\"role\": \"user\", \"content\": \"" USER_TEXT "\"}"));
    if (kind >= SAMPLE_PAST_CONTENT) {
        buf_append(out, STR(", {\"role\": \"assistant\", \"tool_calls\": ["));
        for (int i = 0; i < probe->call_count; i++)
            write_call(out, i, id_style);
        buf_push(out, ']');
        if (probe->content)
            buf_printf(out, ", \"content\": \"%s\"", probe->content);
        if (probe->has_reasoning || requires_reasoning)
            buf_printf(out, ", \"reasoning\": \"%s\"", probe->has_reasoning ? SAMPLE_REASONING : "");
        buf_push(out, '}');
    }
    buf_append(out, probe->has_next_turn ? STR(", {\"role\": \"user\", \"content\": \"?\"}]") : STR("]"));
}

static bool render_sample(struct samples *samples, const struct chat_template *chat, enum sample_kind kind,
                          enum call_id_style id_style, bool requires_reasoning)
{
    struct error error;
    struct buf text = {};
    write_messages(&text, kind, id_style, requires_reasoning);
    struct json *messages = json_parse(buf_str(&text), nullptr, &error);
    struct template_request request = {
        .messages = messages,
        .tools = kind == SAMPLE_PROMPT_NO_TOOLS ? nullptr : samples->tools,
        .thinking_mode = kind == SAMPLE_PROMPT_NO_THINKING ? THINKING_DISABLED : THINKING_ENABLED,
        .add_generation_prompt = kind < SAMPLE_PAST_CONTENT,
        .now = 1,
    };
    bool rendered = template_render(chat, &request, &samples->prompts[kind], &error);
    struct str turn = sample_get_after(buf_str(&samples->prompts[kind]), USER_TEXT);
    samples->turns[kind] = rendered && turn.data ? turn : STR("");
    json_free(messages);
    buf_deinit(&text);
    return rendered;
}

/* The probes' own words and a role are not part of a tag. */
size_t sample_get_tag_size(struct str text)
{
    size_t size = tag_get_size(text);
    struct str rest = str_slice(text, size, text.size);
    return str_starts_with(rest, STR("probe")) || str_starts_with(rest, STR("assistant"))
               ? size
               : tag_get_compound_size(text);
}

static bool is_boundary(struct str text, size_t offset)
{
    if (offset == 0 || offset == text.size)
        return true;
    if ((text.data[offset] & 0xC0) == 0x80 ||
        (isalnum((unsigned char)text.data[offset - 1]) && isalnum((unsigned char)text.data[offset])))
        return false;
    for (size_t start = offset > MAX_TAG_BYTES ? offset - MAX_TAG_BYTES : 0; start < offset; start++)
        if (start + sample_get_tag_size(str_slice(text, start, text.size)) > offset)
            return false;
    return true;
}

/* Like sample_get_common_prefix, for templates whose branches indent the same tags differently. */
static size_t get_header_size(struct str text, struct str header)
{
    size_t size = 0;
    for (size_t i = 0, j = 0; i < text.size && j < header.size;) {
        if (is_json_whitespace(text.data[i]))
            i++;
        else if (is_json_whitespace(header.data[j]))
            j++;
        else if (text.data[i++] != header.data[j++])
            break;
        else if (text.data[i - 1] == '>' && is_boundary(text, i))
            size = i;
    }
    size_t exact_size = sample_get_common_prefix(text, header);
    return size > exact_size ? size : exact_size;
}

/* The header is what a past turn has in common with the generation prompt. Where the prompt has further
 * instructions in between, they have the header's last tags in common too. */
static struct str find_header(struct str prompt, struct str past_turn)
{
    struct str prefix = sample_get_before(past_turn, SAMPLE_CONTENT);
    if (!prefix.data)
        return prompt;
    size_t size = get_header_size(prefix, prompt);
    for (size_t end = prefix.size; end > size && size < prompt.size; end--)
        if (prefix.data[end - 1] == '>' && str_ends_with(str_trim(prompt), str_slice(prefix, size, end)))
            return str_slice(prefix, 0, end);
    return str_slice(prefix, 0, size);
}

void samples_init(struct samples *samples, const struct chat_template *chat, enum call_id_style id_style)
{
    struct error error;
    *samples = (struct samples){
        .tools =
            json_parse(STR("[" TOOL(SAMPLE_FIRST_NAME) ", " TOOL(SAMPLE_SECOND_NAME) "]"), nullptr, &error)};
    for (enum sample_kind kind = 0; kind < SAMPLE_COUNT; kind++)
        if (!render_sample(samples, chat, kind, id_style, false))
            (void)render_sample(samples, chat, kind, id_style, true);
    samples->header = find_header(samples->turns[SAMPLE_PROMPT], samples->turns[SAMPLE_PAST_CONTENT]);
    for (struct str *turn = samples->turns; turn < samples->turns + SAMPLE_COUNT; turn++)
        *turn = str_slice(*turn, get_header_size(*turn, samples->header), turn->size);
}

void samples_deinit(struct samples *samples)
{
    json_free(samples->tools);
    for (size_t i = 0; i < SAMPLE_COUNT; i++)
        buf_deinit(&samples->prompts[i]);
}

struct str sample_get_before(struct str text, const char *word)
{
    ptrdiff_t offset = text.data ? str_find(text, str_from(word)) : -1;
    return offset < 0 ? (struct str){} : str_slice(text, 0, (size_t)offset);
}

struct str sample_get_after(struct str text, const char *word)
{
    struct str before = sample_get_before(text, word);
    return before.data ? str_slice(text, before.size + strlen(word), text.size) : before;
}

size_t sample_get_common_prefix(struct str text, struct str other)
{
    size_t size = 0;
    while (size < text.size && size < other.size && text.data[size] == other.data[size])
        size++;
    while (size < other.size && !is_boundary(text, size))
        size--;
    return size;
}

size_t sample_get_common_suffix(struct str text, struct str other)
{
    size_t size = 0;
    while (size < text.size && size < other.size &&
           text.data[text.size - size - 1] == other.data[other.size - size - 1])
        size++;
    while (!is_boundary(text, text.size - size))
        size--;
    return size;
}

struct str sample_get_first_tag(struct str text)
{
    text = str_trim(text);
    return (struct str){text.data, sample_get_tag_size(text)};
}

struct str sample_get_last_tag(struct str text)
{
    text = str_trim(text);
    for (size_t size = text.size < MAX_TAG_BYTES ? text.size : MAX_TAG_BYTES; size > 0; size--) {
        struct str suffix = str_slice(text, text.size - size, text.size);
        if (sample_get_tag_size(suffix) == size)
            return suffix;
    }
    return STR("");
}

/* The index of one of two calls, counted from 0 or from 1. */
static bool is_call_index(struct str text, size_t offset)
{
    return text.data[offset] >= '0' && text.data[offset] <= '2' &&
           (offset == 0 || !isalnum((unsigned char)text.data[offset - 1])) &&
           (offset + 1 == text.size || !isalnum((unsigned char)text.data[offset + 1]));
}

const char *sample_make_marker(struct output_format *format, struct str text, const char *name)
{
    struct buf marker = {};
    for (size_t offset = 0; offset < text.size; offset++) {
        struct str rest = str_slice(text, offset, text.size);
        if (name && str_starts_with(rest, str_from(name))) {
            buf_push(&marker, *MARKER_NAME);
            offset += strlen(name) - 1;
        } else if (str_starts_with(rest, STR(SAMPLE_FIRST_ID)) ||
                   str_starts_with(rest, STR(SAMPLE_SECOND_ID))) {
            buf_push(&marker, *MARKER_ID);
            offset += strlen(SAMPLE_FIRST_ID) - 1;
        } else if (is_call_index(text, offset)) {
            buf_push(&marker, *MARKER_INDEX);
        } else if ((unsigned char)*rest.data > *MARKER_OPTIONAL_END) {
            buf_push(&marker, *rest.data);
        }
    }
    const char *copy = output_format_copy_string(format, buf_str(&marker));
    buf_deinit(&marker);
    return copy;
}

/* Content that starts with a tag ends with one, before the tags that end the turn. */
struct str samples_get_turn_end(const struct samples *samples)
{
    struct str turn = samples->turns[SAMPLE_LAST_CONTENT], end = sample_get_after(turn, SAMPLE_CONTENT);
    if (!end.data)
        return STR("");
    struct str first = sample_get_first_tag(end);
    struct str rest = str_slice(end, (size_t)(first.data - end.data) + first.size, end.size);
    bool is_wrapped = sample_get_first_tag(turn).size > 0 && sample_get_first_tag(rest).size > 0;
    return is_wrapped ? rest : end;
}

const char *samples_make_closing_marker(const struct samples *samples, struct output_format *format,
                                        struct str text)
{
    const char *close = sample_make_marker(format, text, nullptr);
    struct str tag = sample_get_first_tag(samples_get_turn_end(samples));
    if (tag.size == tag_get_size(tag))
        return close;
    return output_format_print_marker(format, "%s" MARKER_OPTIONAL("%s"), close,
                                      sample_make_marker(format, tag, nullptr));
}
