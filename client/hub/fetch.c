/* Two passes over the files, each on a few threads: verify what is cached, then download the rest. */
#include "client/hub/fetch.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/progress.h"
#include "client/hub/download.h"

/* A pass below MIN_PROGRESS_BYTES shows no progress bar. */
enum { MAX_THREADS = 8, LOCK_POLL_INTERVAL_MS = 100, MIN_PROGRESS_BYTES = 100000 };

struct fetch_task {
    struct fetch_pass *pass;
    const struct hub_file *file;
    char *snapshot_path;
    struct buf blob_path;
    uint64_t done_bytes;
    bool is_cached; /* skips the download pass */
    bool is_selected;
};

struct fetch_pass {
    const struct hub_repository *repository;
    bool verify_hashes;
    struct fetch_task *tasks;
    size_t task_count;
    bool (*run_task)(struct fetch_task *task, struct error *error);
    uint64_t total_bytes;

    pthread_mutex_t mutex; /* guards the members below, and each task's done_bytes */
    size_t next_index;
    uint64_t done_bytes;
    struct progress progress;
    bool has_failed;
    struct error *error; /* receives the first failure */
};

static bool on_progress(void *context, uint64_t done_bytes)
{
    struct fetch_task *task = context;
    struct fetch_pass *pass = task->pass;
    pthread_mutex_lock(&pass->mutex);
    bool has_changed = done_bytes != task->done_bytes, may_continue = !pass->has_failed;
    pass->done_bytes += done_bytes - task->done_bytes;
    task->done_bytes = done_bytes;
    if (has_changed && pass->total_bytes >= MIN_PROGRESS_BYTES)
        progress_update(&pass->progress, pass->done_bytes, pass->total_bytes);
    pthread_mutex_unlock(&pass->mutex);
    return may_continue;
}

static bool verify_file(struct fetch_task *task, struct error *error)
{
    task->is_cached = download_is_intact(task->file, task->snapshot_path, true,
                                         &(struct download_observer){on_progress, task});
    const char *offline_variable = task->pass->repository->environment.offline_variable;
    return task->is_cached || !offline_variable ||
           error_set(error, "the cached copy is corrupt; unset %s to repair it", offline_variable);
}

/* Takes the lock of the hub's own client. It only avoids duplicate downloads, so a lock that is unavailable
 * is skipped. Returns a descriptor to close, or -1. */
static int lock_blob(struct fetch_task *task)
{
    const char *directory = task->pass->repository->cache.lock_directory.data;
    struct error ignored;
    if (!file_create_directories(directory, &ignored))
        return -1;
    struct buf path = {};
    buf_printf(&path, "%s/%s.lock", directory, task->file->hash);
    int lock = open(path.data, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    buf_deinit(&path);
    for (bool is_first = true;
         lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK && on_progress(task, 0);
         is_first = false) {
        if (is_first)
            log_info("waiting for another download of %s", task->file->name);
        clock_sleep_ms(LOCK_POLL_INTERVAL_MS);
    }
    return lock;
}

static bool fetch_blob(struct fetch_task *task, struct error *error)
{
    const struct hub_repository *repository = task->pass->repository;
    const struct hub_cache *cache = &repository->cache;
    const char *path = task->blob_path.data;
    char *directory = file_join_path(cache->directory.data, "blobs");
    bool ok = file_create_directories(directory, error) ||
              error_wrap(error, "HF_HOME or --download-dir must name a writable directory");
    free(directory);
    struct buf url = {};
    buf_printf(&url, "%s/%s/resolve/%s/%s", repository->environment.endpoint.data, repository->name,
               cache->commit.data, task->file->name);
    /* A concurrent process that publishes the blob first removes this one's partial file. */
    ok = ok &&
         (download_is_intact(task->file, path, task->pass->verify_hashes, nullptr) ||
          download_file(&repository->environment, task->file, url.data, path,
                        &(struct download_observer){on_progress, task}, error) ||
          download_is_intact(task->file, path, true, nullptr)) &&
         hub_cache_link_blob(cache, task->file, path, error);
    buf_deinit(&url);
    return ok;
}

static bool fetch_file(struct fetch_task *task, struct error *error)
{
    int lock = lock_blob(task);
    /* Without links, a concurrent process moves its blob to snapshot_path. */
    bool ok = download_is_intact(task->file, task->snapshot_path, true, nullptr) || fetch_blob(task, error) ||
              download_is_intact(task->file, task->snapshot_path, true, nullptr);
    if (lock >= 0)
        close(lock);
    if (ok)
        on_progress(task, task->file->size_bytes);
    return ok;
}

static void *run_worker(void *context)
{
    struct fetch_pass *pass = context;
    pthread_mutex_lock(&pass->mutex);
    while (!pass->has_failed && pass->next_index < pass->task_count) {
        struct fetch_task *task = &pass->tasks[pass->next_index++];
        struct error error;
        pthread_mutex_unlock(&pass->mutex);
        bool ok = !task->is_selected || pass->run_task(task, &error);
        pthread_mutex_lock(&pass->mutex);
        if (!ok && !pass->has_failed) {
            pass->has_failed = true;
            error_set(pass->error, "%s: %s", task->file->name, error.message);
        }
    }
    pthread_mutex_unlock(&pass->mutex);
    return nullptr;
}

/* Before the pass, so that no line interrupts the progress bar. Another commit may have cached the blob. */
static void log_download(const struct fetch_task *task)
{
    const struct hub_file *file = task->file;
    bool is_corrupt = file_exists(task->snapshot_path);
    if (is_corrupt)
        log_warning("the cached copy of %s is corrupt", file->name);
    if (is_corrupt || !download_is_intact(file, task->blob_path.data, false, nullptr))
        log_info("downloading %s (%.1f MB)", file->name, (double)file->size_bytes / 1e6);
}

/* Runs the tasks whose is_cached equals `is_verification`. The caller is one of the workers, so a failed
 * pthread_create only lowers the concurrency. */
static bool run_pass(struct fetch_pass *pass, bool is_verification)
{
    size_t selected_count = 0, thread_count = 0;
    struct buf label = {};
    pass->next_index = pass->done_bytes = pass->total_bytes = 0;
    for (struct fetch_task *task = pass->tasks; task < pass->tasks + pass->task_count; task++) {
        task->done_bytes = 0;
        task->is_selected = task->is_cached == is_verification;
        if (!task->is_selected)
            continue;
        if (!is_verification)
            log_download(task);
        pass->total_bytes += task->file->size_bytes;
        buf_truncate(&label, 0);
        buf_append(&label, is_verification ? STR("verifying ") : STR(""));
        if (++selected_count == 1)
            buf_append(&label, str_from(task->file->name));
        else
            buf_printf(&label, "%zu files", selected_count);
    }
    pass->run_task = is_verification ? verify_file : fetch_file;
    pass->progress = (struct progress){.label = label.data, .counts_bytes = true};

    pthread_t threads[MAX_THREADS - 1];
    while (thread_count + 1 < selected_count && thread_count + 1 < MAX_THREADS &&
           pthread_create(&threads[thread_count], nullptr, run_worker, pass) == 0)
        thread_count++;
    run_worker(pass);
    for (size_t i = 0; i < thread_count; i++)
        pthread_join(threads[i], nullptr);
    progress_finish(&pass->progress);
    buf_deinit(&label);
    return !pass->has_failed;
}

bool hub_fetch_files(const struct hub_repository *repository, const struct hub_listing *files,
                     bool verify_hashes, struct error *error)
{
    struct fetch_pass pass = {.repository = repository,
                              .verify_hashes = verify_hashes,
                              .tasks = memory_alloc(files->count, sizeof *pass.tasks),
                              .task_count = files->count,
                              .mutex = PTHREAD_MUTEX_INITIALIZER,
                              .error = error};
    for (size_t i = 0; i < files->count; i++) {
        char *path = file_join_path(repository->cache.snapshot_directory.data, files->files[i].name);
        pass.tasks[i] =
            (struct fetch_task){.pass = &pass,
                                .file = &files->files[i],
                                .snapshot_path = path,
                                .is_cached = download_is_intact(&files->files[i], path, false, nullptr)};
        buf_printf(&pass.tasks[i].blob_path, "%s/blobs/%s", repository->cache.directory.data,
                   files->files[i].hash);
    }
    curl_global_init(CURL_GLOBAL_DEFAULT); /* the implicit call in curl_easy_init is not always thread-safe */
    bool ok = (!verify_hashes || run_pass(&pass, true)) && run_pass(&pass, false);
    curl_global_cleanup();
    for (size_t i = 0; i < files->count; i++) {
        free(pass.tasks[i].snapshot_path);
        buf_deinit(&pass.tasks[i].blob_path);
    }
    free(pass.tasks);
    return ok;
}
