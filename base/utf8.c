/* An invalid sequence is the longest prefix of a valid sequence, or else one byte: Unicode's "maximal
 * subpart". */
#include "base/utf8.h"

struct utf8_char utf8_decode(struct str s, size_t offset)
{
    const uint8_t *bytes = (const uint8_t *)s.data + offset;
    uint8_t lead = bytes[0];
    if (lead < 0x80)
        return (struct utf8_char){lead, 1, UTF8_OK};
    if (lead < 0xC2 || lead > 0xF4)
        return (struct utf8_char){UTF8_REPLACEMENT, 1, UTF8_INVALID};

    uint8_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The second byte's range excludes overlong forms, surrogates and codes beyond U+10FFFF. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    uint32_t code = lead & (0x7FU >> size);
    for (uint8_t i = 1; i < size; i++) {
        if (offset + i == s.size)
            return (struct utf8_char){UTF8_REPLACEMENT, i, UTF8_INCOMPLETE};
        if (bytes[i] < low || bytes[i] > high)
            return (struct utf8_char){UTF8_REPLACEMENT, i, UTF8_INVALID};
        code = code << 6 | (bytes[i] & 0x3FU);
        low = 0x80;
        high = 0xBF;
    }
    return (struct utf8_char){code, size, UTF8_OK};
}

size_t utf8_encode(uint32_t code, char out[UTF8_MAX_BYTES])
{
    if (code < 0x80) {
        out[0] = (char)code;
        return 1;
    }
    if (code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF))
        code = UTF8_REPLACEMENT;
    size_t size = code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i > 0; i--, code >>= 6)
        out[i] = (char)(0x80 | (code & 0x3F));
    out[0] = (char)((0xFF00U >> size | code) & 0xFF);
    return size;
}

void utf8_append(struct buf *out, uint32_t code)
{
    char bytes[UTF8_MAX_BYTES];
    buf_append(out, (struct str){bytes, utf8_encode(code, bytes)});
}

void utf8_append_repaired(struct buf *out, struct str s)
{
    for (;;) {
        size_t valid = utf8_get_valid_prefix_size(s);
        buf_append(out, str_slice(s, 0, valid));
        if (valid == s.size)
            return;
        utf8_append(out, UTF8_REPLACEMENT);
        s = str_slice(s, valid + utf8_decode(s, valid).size, s.size);
    }
}

size_t utf8_get_valid_prefix_size(struct str s)
{
    size_t offset = 0;
    while (offset < s.size) {
        struct utf8_char next = utf8_decode(s, offset);
        if (next.status != UTF8_OK)
            break;
        offset += next.size;
    }
    return offset;
}

bool utf8_is_valid(struct str s)
{
    return utf8_get_valid_prefix_size(s) == s.size;
}

size_t utf8_get_incomplete_tail_size(struct str s)
{
    for (size_t tail = 1; tail < UTF8_MAX_BYTES && tail <= s.size; tail++)
        if (utf8_decode(s, s.size - tail).status == UTF8_INCOMPLETE)
            return tail;
    return 0;
}

size_t utf8_count_chars(struct str s)
{
    size_t count = 0;
    for (size_t offset = 0; offset < s.size; offset += utf8_decode(s, offset).size)
        count++;
    return count;
}

struct str utf8_truncate(struct str s, size_t max_bytes)
{
    if (s.size <= max_bytes)
        return s;
    return str_slice(s, 0, max_bytes - utf8_get_incomplete_tail_size(str_slice(s, 0, max_bytes)));
}

struct str utf8_strip_bom(struct str s)
{
    return str_starts_with(s, STR("\xEF\xBB\xBF")) ? str_slice(s, 3, s.size) : s;
}
