/* Admission control for --max-num-queued-reqs. Load is counted in choices.
 *
 * The scheduler is fair only among admitted requests. So when one tenant holds most of a full queue, other
 * tenants are still admitted, each to a lower load than that tenant's, up to `limit` additional choices. */
#ifndef TOKAMAK_SERVER_ADMISSION_H
#define TOKAMAK_SERVER_ADMISSION_H

#include <stddef.h>
#include <stdint.h>

struct tenant_load {
    uint64_t tenant, load;
};

/* Zero-initialize and set `limit`. Event loop only. */
struct admission {
    uint64_t limit, load;
    uint32_t tenant_pending_count; /* requests being parsed only to identify their tenant */
    struct tenant_load *tenants;   /* those that have any load, in no order */
    size_t tenant_count, tenant_capacity;
};

enum admission_decision { ADMISSION_GRANTED, ADMISSION_REJECTED, ADMISSION_DEPENDS_ON_TENANT };

void admission_deinit(struct admission *admission);

/* In both functions `tenant` is nullptr while unknown. Remove load with the same `tenant` that added it. */
enum admission_decision admission_check_load(const struct admission *admission, const uint64_t *tenant);
void admission_add_load(struct admission *admission, const uint64_t *tenant, int64_t load_delta);

#endif
