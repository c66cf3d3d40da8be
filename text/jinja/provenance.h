/* Taint tracking: which bytes of a run's strings are trusted, that is, written by the template and not by the
 * request.
 *
 * The state is shadow memory, one bit for each address, so a slice of a string needs no bookkeeping and
 * comparisons never see it. A byte is untrusted unless it was marked, or copied from a trusted byte by
 * text_append or jinja_concat. A run never reuses its memory, so bits are never cleared. */
#ifndef TOKAMAK_TEXT_JINJA_PROVENANCE_H
#define TOKAMAK_TEXT_JINJA_PROVENANCE_H

#include "text/jinja/run.h"

/* Returns `s`, whose memory must stay allocated and unchanged until the run ends. */
struct str provenance_mark_trusted(struct jinja *run, struct str s);
/* Records that `source` was copied to `destination`. */
void provenance_copy(struct jinja *run, const char *destination, struct str source);
bool provenance_is_trusted(const struct jinja *run, const char *address);
/* Appends a bit for each byte of `s`, least significant first, which is set if the byte is trusted. */
void provenance_write_mask(const struct jinja *run, struct str s, struct buf *mask);

#endif
