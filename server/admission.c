/* Tenants are stored in an unsorted array: a linear search of thousands takes a few microseconds. */
#include "server/admission.h"

#include <stdlib.h>

#include "base/memory.h"

enum { MAX_TENANT_PENDING = 1024 };

void admission_deinit(struct admission *admission)
{
    free(admission->tenants);
}

/* Returns the tenant's index, or tenant_count if it has no load. */
static size_t find_tenant(const struct admission *admission, uint64_t tenant)
{
    size_t i = 0;
    while (i < admission->tenant_count && admission->tenants[i].tenant != tenant)
        i++;
    return i;
}

void admission_add_load(struct admission *admission, const uint64_t *tenant, int64_t load_delta)
{
    admission->load += (uint64_t)load_delta;
    if (!tenant || !load_delta)
        return;
    size_t i = find_tenant(admission, *tenant);
    if (i == admission->tenant_count) {
        MEMORY_RESERVE(admission->tenants, admission->tenant_capacity, i + 1);
        admission->tenants[admission->tenant_count++] = (struct tenant_load){.tenant = *tenant};
    }
    admission->tenants[i].load += (uint64_t)load_delta;
    if (!admission->tenants[i].load)
        admission->tenants[i] = admission->tenants[--admission->tenant_count];
}

static uint64_t get_max_tenant_load(const struct admission *admission)
{
    uint64_t max_load = 0;
    for (size_t i = 0; i < admission->tenant_count; i++)
        if (admission->tenants[i].load > max_load)
            max_load = admission->tenants[i].load;
    return max_load;
}

enum admission_decision admission_check_load(const struct admission *admission, const uint64_t *tenant)
{
    uint64_t limit = admission->limit;
    if (admission->load < limit)
        return ADMISSION_GRANTED;
    uint64_t max_tenant_load = get_max_tenant_load(admission);
    if (2 * max_tenant_load <= admission->load ||
        admission->load >= (max_tenant_load > limit ? max_tenant_load : limit) + limit)
        return ADMISSION_REJECTED;
    if (!tenant)
        return admission->tenant_pending_count < MAX_TENANT_PENDING ? ADMISSION_DEPENDS_ON_TENANT
                                                                    : ADMISSION_REJECTED;
    size_t i = find_tenant(admission, *tenant);
    uint64_t tenant_load = i < admission->tenant_count ? admission->tenants[i].load : 0;
    return tenant_load + 1 < max_tenant_load ? ADMISSION_GRANTED : ADMISSION_REJECTED;
}
