/* The file that a download writes before it is published: BLOB.HOST-THREAD.incomplete. It has exactly one
 * writer, because flock excludes nobody on Lustre and on some NFS mounts. */
#ifndef TOKAMAK_CLIENT_HUB_PARTIAL_H
#define TOKAMAK_CLIENT_HUB_PARTIAL_H

#include <stdint.h>

#include "base/error.h"
#include "base/str.h"

struct partial_file {
    const char *blob_path; /* borrowed */
    struct buf path;
    int descriptor;
    uint64_t size_bytes;
    int write_errno; /* of the first failed write, or 0 */
};

/* Starts with the bytes of the blob's largest other partial file, if there is one. Call partial_close also
 * after a failure. */
[[nodiscard]] bool partial_open(struct partial_file *partial, const char *blob_path, struct error *error);
/* These two set write_errno on failure. */
bool partial_append(struct partial_file *partial, struct str bytes);
bool partial_truncate(struct partial_file *partial);
/* Renames the file to blob_path, and removes the blob's other partial files. */
[[nodiscard]] bool partial_publish(struct partial_file *partial, struct error *error);
/* Keeps an unpublished file for a later download to resume, unless it is empty. */
void partial_close(struct partial_file *partial);

#endif
