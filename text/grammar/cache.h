/* Compiled grammars by the content of their parts. Thread-safe. */
#ifndef TOKAMAK_TEXT_GRAMMAR_CACHE_H
#define TOKAMAK_TEXT_GRAMMAR_CACHE_H

#include "text/grammar/part.h"

struct grammar_cache;

struct grammar_cache *grammar_cache_create(struct grammar_cache_limits limits);
/* Takes nullptr. Grammars that are still referenced stay valid. */
void grammar_cache_destroy(struct grammar_cache *cache);

/* Appends all that the compilation of `root` depends on. */
void grammar_cache_write_key(const struct grammar_builder *builder, const struct grammar_part *root,
                             struct buf *key);
/* A new reference, or nullptr. */
struct grammar *grammar_cache_find(struct grammar_cache *cache, struct str key);
/* Consumes the only reference to `grammar`. Returns one to it, or to the equal grammar that another thread
 * has inserted meanwhile. */
struct grammar *grammar_cache_insert(struct grammar_cache *cache, struct str key, struct grammar *grammar);

#endif
