/* Helpers of the GPU tests. Each fails the test on an error. */
#ifndef TOKAMAK_TESTS_GPU_FIXTURE_H
#define TOKAMAK_TESTS_GPU_FIXTURE_H

#include <criterion/criterion.h>

#include "kernels/cuda/host/backend.h"

#define CONFIG_TAIL "\"rms_norm_eps\": 1e-5, \"rope_theta\": 1e4, \"max_position_embeddings\": 8192}"

struct backend *fixture_create_gpu_backend(const struct program *program, struct backend_options options);
struct backend *fixture_create_cpu_backend(const struct program *program, struct backend_options options);
void fixture_submit_step(struct backend *backend, const struct step *step);
struct backend_result fixture_collect_result(struct backend *backend);
/* `default_count`, unless the environment has a number under `name`. */
uint32_t fixture_get_env_count(const char *name, uint32_t default_count);

#endif
