/* What a normalizer or pre-tokenizer looks for: a fixed string or a regular expression. */
#ifndef TOKAMAK_TEXT_TOKENIZER_PATTERN_H
#define TOKAMAK_TEXT_TOKENIZER_PATTERN_H

#include "base/json.h"

/* Immutable; any thread may search with it. */
struct pattern;

[[nodiscard]] struct pattern *pattern_create_regex(struct str regex, struct error *error);
[[nodiscard]] struct pattern *pattern_create_string(struct str text, struct error *error);
/* From {"String": ...} or {"Regex": ...}. */
[[nodiscard]] struct pattern *pattern_load(const struct json *json, struct error *error);
/* Accepts nullptr. */
void pattern_destroy(struct pattern *pattern);

/* Splits a text into matches and the spans between them. All zeros to start; it may be used for any number
 * of texts in turn. */
struct pattern_scan {
    const struct pattern *pattern;
    struct str subject;
    struct buf substituted_text;
    void *match_data;
    size_t consumed_end, search_from;
    size_t match_start, match_end; /* of a match that is found but not yet returned */
    bool has_pending_match, matched;
    /* The regular expression exceeded a PCRE2 limit, so the scan ended early. */
    bool failed;
};

struct pattern_span {
    size_t start, end;
    bool is_match;
};

/* `text` is UTF-8 and must stay valid during the scan. */
void pattern_scan_start(struct pattern_scan *scan, const struct pattern *pattern, struct str text);
/* The next span, or false at the end. Only a match can be empty. */
bool pattern_scan_next(struct pattern_scan *scan, struct pattern_span *span);
void pattern_scan_deinit(struct pattern_scan *scan);

#endif
