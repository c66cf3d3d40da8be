/* Prompts from a file, shuffled by the seed. With no tokenizer, a token is taken to be four bytes. */
#ifndef TOKAMAK_CLIENT_BENCH_DATASET_H
#define TOKAMAK_CLIENT_BENCH_DATASET_H

#include "client/bench.h"

struct dataset_prompt {
    struct buf text;
    uint32_t output_tokens;
};

struct dataset {
    struct dataset_prompt *prompts;
    uint32_t count, capacity;
};

/* Reads options->dataset_path into a zeroed dataset, which then holds at least one prompt. Call
 * dataset_deinit also after a failure. */
[[nodiscard]] bool dataset_load(struct dataset *dataset, const struct bench_options *options,
                                struct error *error);
void dataset_deinit(struct dataset *dataset);

#endif
