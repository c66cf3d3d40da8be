/* Another partial file is renamed only if its writer has provably exited. Otherwise it is copied, since its
 * writer may be running on another host. */
#include "client/hub/partial.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/file.h"

#define SUFFIX ".incomplete"

/* ABANDONED_AFTER_SECONDS exceeds a download's longest pause, which is for Retry-After. */
enum { ABANDONED_AFTER_SECONDS = 900, MAX_BOOT_ID_BYTES = 64, COPY_CHUNK_BYTES = 64 << 20 };

/* Identifies the scope of thread ids: one PID namespace during one boot of one host. */
static uint64_t compute_host_id(void)
{
    struct buf identity = {};
    struct error ignored;
    struct stat pid_namespace;
    char host_name[HOST_NAME_MAX + 1] = "";
    gethostname(host_name, sizeof host_name - 1);
    if (file_read("/proc/sys/kernel/random/boot_id", MAX_BOOT_ID_BYTES, &identity, &ignored) &&
        stat("/proc/self/ns/pid", &pid_namespace) == 0)
        buf_printf(&identity, "%s %ju", host_name, (uintmax_t)pid_namespace.st_ino);
    else
        buf_printf(&identity, "%s %" PRIu64, host_name, clock_get_ns());
    uint64_t id = XXH64(identity.data, identity.size, 0);
    buf_deinit(&identity);
    return id;
}

static bool has_writer_exited(const struct partial_file *partial, const char *path)
{
    size_t prefix_size = (size_t)(strrchr(partial->path.data, '-') - partial->path.data) + 1;
    if (strncmp(path, partial->path.data, prefix_size) != 0)
        return false;
    pid_t thread_id = (pid_t)strtol(path + prefix_size, nullptr, 10);
    return thread_id > 0 && kill(thread_id, 0) != 0 && errno == ESRCH;
}

typedef void visit_function(const struct partial_file *partial, const char *path, const struct stat *status,
                            void *context);

/* Visits the blob's other partial files, including the BLOB.incomplete of other clients. */
static void visit_other_files(const struct partial_file *partial, visit_function *visit, void *context)
{
    const char *hash = strrchr(partial->blob_path, '/') + 1;
    char *directory_path = str_copy((struct str){partial->blob_path, (size_t)(hash - partial->blob_path)});
    DIR *directory = opendir(directory_path);
    for (const struct dirent *entry; directory && (entry = readdir(directory));) {
        struct str name = str_from(entry->d_name);
        if (!str_starts_with(name, str_from(hash)) || !str_ends_with(name, STR(SUFFIX)))
            continue;
        char *path = file_join_path(directory_path, entry->d_name);
        struct stat status;
        if (strcmp(path, partial->path.data) != 0 && stat(path, &status) == 0 && S_ISREG(status.st_mode))
            visit(partial, path, &status, context);
        free(path);
    }
    if (directory)
        closedir(directory);
    free(directory_path);
}

struct resume_source {
    char *path;
    off_t size_bytes;
};

static void select_if_larger(const struct partial_file *partial, const char *path, const struct stat *status,
                             void *context)
{
    (void)partial;
    struct resume_source *source = context;
    if (status->st_size <= source->size_bytes)
        return;
    free(source->path);
    *source = (struct resume_source){str_copy(str_from(path)), status->st_size};
}

static void remove_if_abandoned(const struct partial_file *partial, const char *path,
                                const struct stat *status, void *context)
{
    (void)context;
    if (has_writer_exited(partial, path) || time(nullptr) - status->st_mtime > ABANDONED_AFTER_SECONDS)
        unlink(path);
}

static void remove_file(const struct partial_file *partial, const char *path, const struct stat *status,
                        void *context)
{
    (void)partial, (void)status, (void)context;
    unlink(path);
}

/* Any prefix can be resumed, so an error only ends the copy. */
static void copy_file(const char *source_path, int descriptor)
{
    int source = open(source_path, O_RDONLY | O_CLOEXEC);
    if (source < 0)
        return;
    while (sendfile(descriptor, source, nullptr, COPY_CHUNK_BYTES) > 0) {
    }
    close(source);
}

bool partial_open(struct partial_file *partial, const char *blob_path, struct error *error)
{
    *partial = (struct partial_file){.blob_path = blob_path};
    buf_printf(&partial->path, "%s.%016" PRIx64 "-%d" SUFFIX, blob_path, compute_host_id(), gettid());
    struct resume_source source = {};
    visit_other_files(partial, select_if_larger, &source);
    bool is_adopted = source.path && has_writer_exited(partial, source.path) &&
                      rename(source.path, partial->path.data) == 0;
    partial->descriptor = open(partial->path.data, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    bool ok = partial->descriptor >= 0 ||
              error_set(error, "cannot write %s: %s", partial->path.data, strerror(errno));
    if (ok) {
        if (source.path && !is_adopted)
            copy_file(source.path, partial->descriptor);
        partial->size_bytes = (uint64_t)lseek(partial->descriptor, 0, SEEK_END);
        visit_other_files(partial, remove_if_abandoned, nullptr);
    }
    free(source.path);
    return ok;
}

bool partial_append(struct partial_file *partial, struct str bytes)
{
    while (bytes.size) {
        ssize_t written_bytes =
            pwrite(partial->descriptor, bytes.data, bytes.size, (off_t)partial->size_bytes);
        if (written_bytes < 0) {
            partial->write_errno = errno;
            return false;
        }
        partial->size_bytes += (uint64_t)written_bytes;
        bytes = str_slice(bytes, (size_t)written_bytes, bytes.size);
    }
    return true;
}

bool partial_truncate(struct partial_file *partial)
{
    partial->size_bytes = 0;
    if (ftruncate(partial->descriptor, 0) != 0)
        partial->write_errno = errno;
    return !partial->write_errno;
}

bool partial_publish(struct partial_file *partial, struct error *error)
{
    if (fsync(partial->descriptor) != 0 || rename(partial->path.data, partial->blob_path) != 0)
        return error_set(error, "cannot write %s: %s", partial->blob_path, strerror(errno));
    visit_other_files(partial, remove_file, nullptr);
    return true;
}

void partial_close(struct partial_file *partial)
{
    if (partial->descriptor >= 0)
        close(partial->descriptor);
    if (!partial->size_bytes)
        unlink(partial->path.data);
    buf_deinit(&partial->path);
}
