#include "text/output/marker.h"

#include <ctype.h>
#include <string.h>

/* Bounds the text that one match can examine, and so the text that a parser withholds. */
enum { MAX_RUN_BYTES = 128 };

static bool is_in_placeholder(char placeholder, char byte)
{
    if (placeholder == *MARKER_INDEX)
        return isdigit((unsigned char)byte);
    if (placeholder == *MARKER_ID)
        return isalnum((unsigned char)byte) || byte == '_' || byte == '-';
    return is_json_whitespace(byte);
}

static size_t skip_run(char placeholder, struct str text, size_t offset)
{
    size_t limit = offset + MAX_RUN_BYTES;
    while (offset < text.size && offset < limit && is_in_placeholder(placeholder, text.data[offset]))
        offset++;
    return offset;
}

struct match marker_match_literal(struct str literal, struct str text)
{
    if (str_starts_with(text, literal))
        return (struct match){MATCH_FULL, literal.size};
    return (struct match){str_starts_with(literal, text) ? MATCH_PARTIAL : MATCH_NONE, 0};
}

static struct match match_from(const char *marker, struct str text, size_t offset, size_t tag_end,
                               struct str name)
{
    bool allows_space = offset == tag_end;
    for (; *marker; marker++) {
        if (is_json_whitespace(*marker) || *marker == *MARKER_OPTIONAL_END) {
            allows_space = true;
            continue;
        }
        if (*marker == *MARKER_OPTIONAL_BEGIN) {
            struct match with_group =
                match_from(marker + 1, text, skip_run(' ', text, offset), tag_end, name);
            if (with_group.status != MATCH_NONE)
                return with_group;
            marker = strchr(marker, *MARKER_OPTIONAL_END) - 1;
            continue;
        }
        if (allows_space || strchr("<[]{},", *marker))
            offset = skip_run(' ', text, offset);
        if (*marker == *MARKER_ID || *marker == *MARKER_INDEX) {
            offset = skip_run(*marker, text, offset);
            if (offset == text.size)
                return (struct match){MATCH_PARTIAL, tag_end};
        } else {
            struct match part = marker_match_literal(*marker == *MARKER_NAME ? name : (struct str){marker, 1},
                                                     str_slice(text, offset, text.size));
            if (part.status != MATCH_FULL)
                return (struct match){part.status, tag_end};
            offset += part.size;
        }
        allows_space = *marker == '>' || *marker == ']';
        tag_end = allows_space ? offset : tag_end;
    }
    return (struct match){MATCH_FULL, offset};
}

struct match marker_match(const char *marker, struct str text, struct str name)
{
    return match_from(marker, text, 0, 0, name);
}

static const char *skip_blank(const char *marker)
{
    while (is_json_whitespace(*marker) || *marker == *MARKER_OPTIONAL_BEGIN)
        marker = *marker == *MARKER_OPTIONAL_BEGIN ? strchr(marker, *MARKER_OPTIONAL_END) + 1 : marker + 1;
    return marker;
}

bool marker_is_blank(const char *marker)
{
    return !*skip_blank(marker);
}

struct str marker_get_leading_space(const char *marker)
{
    return (struct str){marker, strspn(marker, " \n\t\r")};
}

struct str marker_get_trailing_space(const char *marker)
{
    size_t size = strlen(marker), start = size;
    while (start > 0 && is_json_whitespace(marker[start - 1]))
        start--;
    return (struct str){marker + start, size - start};
}

struct str marker_get_first_literal(const char *marker)
{
    marker = skip_blank(marker);
    size_t size = 0;
    while ((unsigned char)marker[size] > ' ' && size < MAX_TAG_BYTES)
        size++;
    size_t tag_size = tag_get_compound_size((struct str){marker, size});
    return (struct str){marker, tag_size ? tag_size : size};
}

size_t tag_get_size(struct str text)
{
    bool is_angled = str_starts_with(text, STR("<"));
    if (!is_angled && !str_starts_with(text, STR("[")))
        return 0;
    for (size_t i = 1; i < text.size && i < MAX_TAG_BYTES; i++) {
        unsigned char byte = text.data[i];
        if (byte == (is_angled ? '>' : ']'))
            return i > 1 ? i + 1 : 0;
        if (is_angled ? byte == '<' || byte == '\n' : !isupper(byte) && !strchr("_/ ", byte))
            return 0;
    }
    return 0;
}

size_t tag_get_compound_size(struct str text)
{
    size_t size = tag_get_size(text), end = size;
    while (size > 0 && end < text.size && islower((unsigned char)text.data[end]))
        end++;
    struct str rest = str_slice(text, end, text.size);
    bool is_compound = end > size && str_starts_with(text, STR("<|")) && str_starts_with(rest, STR("<|")) &&
                       tag_get_size(rest) > 0;
    return is_compound ? end + tag_get_size(rest) : size;
}

void marker_expand(const char *marker, struct str name, struct buf *out)
{
    for (; *marker; marker++)
        buf_append(out, *marker == *MARKER_NAME ? name : (struct str){marker, 1});
}
