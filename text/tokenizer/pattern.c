/* The files' regular expressions are written for Oniguruma and run here on PCRE2. The two agree on the syntax
 * that tokenizers use; where they disagree on a character's class, the search runs on a copy of the text with
 * a substitute for that character. */
#include "text/tokenizer/pattern.h"

#include "base/memory.h"
#include "text/tokenizer/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>

enum { MAX_HEAP_KIB = 64 << 10, MAX_BACKTRACKS = 1 << 30 };

struct pattern {
    struct buf text;  /* of a fixed string */
    pcre2_code *code; /* or else this */
    pcre2_match_context *limits;
    bool jitted;
};

struct pattern *pattern_create_regex(struct str regex, struct error *error)
{
    if (str_find(regex, STR("&&[")) >= 0) {
        error_set(error, "the regular expression uses \"&&\", which is not supported");
        return nullptr;
    }
    int status = 0;
    size_t offset = 0;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)regex.data, regex.size,
                                     PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                                     &status, &offset, nullptr);
    if (!code) {
        PCRE2_UCHAR cause[128];
        pcre2_get_error_message(status, cause, sizeof cause);
        error_set(error, "invalid regular expression at byte %zu: %s", offset, (const char *)cause);
        return nullptr;
    }
    struct pattern *pattern = memory_alloc(1, sizeof *pattern);
    pattern->code = code;
    pattern->jitted = pcre2_jit_compile(code, PCRE2_JIT_COMPLETE) == 0;
    pattern->limits = pcre2_match_context_create(nullptr);
    if (pattern->limits) {
        pcre2_set_match_limit(pattern->limits, MAX_BACKTRACKS);
        pcre2_set_heap_limit(pattern->limits, MAX_HEAP_KIB);
    }
    return pattern;
}

struct pattern *pattern_create_string(struct str text, struct error *error)
{
    if (text.size == 0) {
        error_set(error, "the pattern string is missing or empty");
        return nullptr;
    }
    struct pattern *pattern = memory_alloc(1, sizeof *pattern);
    buf_append(&pattern->text, text);
    return pattern;
}

struct pattern *pattern_load(const struct json *json, struct error *error)
{
    const struct json *regex = json_get(json, "Regex");
    return json_is(regex, JSON_STRING)
               ? pattern_create_regex(regex->string, error)
               : pattern_create_string(json_get_string(json_get(json, "String")), error);
}

void pattern_destroy(struct pattern *pattern)
{
    if (!pattern)
        return;
    buf_deinit(&pattern->text);
    pcre2_code_free(pattern->code);
    pcre2_match_context_free(pattern->limits);
    free(pattern);
}

static struct str apply_substitutes(struct str text, struct buf *copy)
{
    buf_truncate(copy, 0);
    for (size_t offset = 0; offset < text.size; offset++) {
        /* Only characters of three and four bytes have one. */
        if ((uint8_t)text.data[offset] < 0xE0)
            continue;
        uint32_t code = utf8_decode(text, offset).code, substitute = unicode_get_substitute(code);
        if (substitute == code)
            continue;
        if (copy->size == 0)
            buf_append(copy, text);
        utf8_encode(substitute, copy->data + offset);
    }
    return copy->size ? buf_str(copy) : text;
}

void pattern_scan_start(struct pattern_scan *scan, const struct pattern *pattern, struct str text)
{
    scan->pattern = pattern;
    scan->subject = pattern->code ? apply_substitutes(text, &scan->substituted_text) : text;
    scan->consumed_end = scan->search_from = 0;
    scan->has_pending_match = scan->matched = scan->failed = false;
    if (pattern->code && !scan->match_data)
        scan->match_data = pcre2_match_data_create(1, nullptr);
}

static bool search_string(struct pattern_scan *scan)
{
    struct str rest = {scan->subject.data + scan->search_from, scan->subject.size - scan->search_from};
    ptrdiff_t offset = str_find(rest, buf_str(&scan->pattern->text));
    scan->match_start = scan->search_from + (size_t)offset;
    scan->match_end = scan->match_start + scan->pattern->text.size;
    return offset >= 0;
}

static bool search_regex(struct pattern_scan *scan)
{
    const struct pattern *pattern = scan->pattern;
    PCRE2_SPTR subject = (PCRE2_SPTR)scan->subject.data;
    int status = PCRE2_ERROR_JIT_STACKLIMIT;
    if (pattern->jitted && scan->match_data)
        status = pcre2_jit_match(pattern->code, subject, scan->subject.size, scan->search_from, 0,
                                 scan->match_data, pattern->limits);
    /* The interpreter backtracks on the heap. */
    if (status == PCRE2_ERROR_JIT_STACKLIMIT)
        status = pcre2_match(pattern->code, subject, scan->subject.size, scan->search_from,
                             PCRE2_NO_JIT | PCRE2_NO_UTF_CHECK, scan->match_data, pattern->limits);
    if (status < 0) {
        scan->failed = status != PCRE2_ERROR_NOMATCH;
        return false;
    }
    const size_t *bounds = pcre2_get_ovector_pointer(scan->match_data);
    scan->match_start = bounds[0];
    scan->match_end = bounds[1];
    return true;
}

static bool find_next_match(struct pattern_scan *scan)
{
    size_t size = scan->subject.size;
    while (size > 0 && scan->search_from <= size) {
        if (!(scan->pattern->code ? search_regex(scan) : search_string(scan)))
            break;
        /* An empty match right after another match does not count. */
        size_t end = scan->match_end;
        if (scan->match_start == end && scan->matched && end == scan->consumed_end) {
            scan->search_from = end + (end < size ? utf8_decode(scan->subject, end).size : 1);
            continue;
        }
        scan->search_from = end;
        scan->matched = true;
        return true;
    }
    scan->search_from = size + 1;
    return false;
}

bool pattern_scan_next(struct pattern_scan *scan, struct pattern_span *span)
{
    if (!scan->has_pending_match)
        scan->has_pending_match = find_next_match(scan);
    size_t gap_end = scan->has_pending_match ? scan->match_start : scan->subject.size;
    if (scan->consumed_end < gap_end) {
        *span = (struct pattern_span){scan->consumed_end, gap_end, false};
    } else if (scan->has_pending_match) {
        *span = (struct pattern_span){scan->match_start, scan->match_end, true};
        scan->has_pending_match = false;
    } else {
        return false;
    }
    scan->consumed_end = span->end;
    return !scan->failed;
}

void pattern_scan_deinit(struct pattern_scan *scan)
{
    buf_deinit(&scan->substituted_text);
    pcre2_match_data_free(scan->match_data);
}
