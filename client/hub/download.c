/* The hash is computed from the finished file, not from the received bytes, so it covers what is published.
 */
#include "client/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "client/hub/partial.h"
#include "client/hub/syntax.h"

enum { STALL_TIMEOUT_SECONDS = 60, CANCEL_POLL_INTERVAL_MS = 100 };
enum { CHUNK_BYTES = 256 << 10, MAX_ERROR_BODY_BYTES = 4096, DIGEST_HEX_BYTES = 2 * EVP_MAX_MD_SIZE + 1 };

struct download {
    const struct hub_environment *environment;
    const struct hub_file *file;
    const char *url;
    const struct download_observer *observer;
    struct partial_file partial;
    /* Of the running transfer: */
    CURL *transfer;
    bool is_receiving;
    struct buf error_body;
};

/* These calls fail only if libcrypto is out of memory, or is configured without the algorithm. */
static void check_digest_call(bool ok, const char *function_name)
{
    if (!ok) {
        log_error("libcrypto: %s failed; check that OpenSSL provides SHA-1 and SHA-256", function_name);
        abort();
    }
}

static EVP_MD_CTX *create_digest(const struct hub_file *file)
{
    bool is_git_blob = strlen(file->hash) == HUB_SHA1_DIGITS;
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    check_digest_call(digest != nullptr, "EVP_MD_CTX_new");
    check_digest_call(EVP_DigestInit_ex(digest, is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr),
                      "EVP_DigestInit_ex");
    if (is_git_blob) {
        char header[32];
        int size = snprintf(header, sizeof header, "blob %" PRIu64, file->size_bytes);
        check_digest_call(EVP_DigestUpdate(digest, header, (size_t)size + 1), "EVP_DigestUpdate");
    }
    return digest;
}

/* Writes NUL-terminated lowercase hex, by the algorithm of file->hash. */
static bool compute_hash(const struct hub_file *file, const char *path,
                         const struct download_observer *observer, char hex[DIGEST_HEX_BYTES],
                         struct error *error)
{
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return error_set(error, "cannot read %s: %s", path, strerror(errno));
    EVP_MD_CTX *digest = create_digest(file);
    unsigned char *chunk = memory_alloc(CHUNK_BYTES, 1);
    ssize_t size;
    for (uint64_t done_bytes = 0; (size = read(descriptor, chunk, CHUNK_BYTES)) > 0;) {
        check_digest_call(EVP_DigestUpdate(digest, chunk, (size_t)size), "EVP_DigestUpdate");
        done_bytes += (uint64_t)size;
        if (observer)
            observer->on_progress(observer->context, done_bytes);
    }
    bool ok = size == 0 || error_set(error, "cannot read %s: %s", path, strerror(errno));
    unsigned digest_bytes = 0;
    check_digest_call(EVP_DigestFinal_ex(digest, chunk, &digest_bytes), "EVP_DigestFinal_ex");
    for (size_t i = 0; i < digest_bytes; i++)
        snprintf(hex + 2 * i, 3, "%02x", chunk[i]);
    free(chunk);
    EVP_MD_CTX_free(digest);
    close(descriptor);
    return ok;
}

bool download_is_intact(const struct hub_file *file, const char *path, bool verify_hash,
                        const struct download_observer *observer)
{
    struct stat status;
    struct error ignored;
    char hash[DIGEST_HEX_BYTES] = "";
    return stat(path, &status) == 0 && (uint64_t)status.st_size == file->size_bytes &&
           (!verify_hash ||
            (compute_hash(file, path, observer, hash, &ignored) && strcmp(hash, file->hash) == 0));
}

static bool report_progress(const struct download *download)
{
    return download->observer->on_progress(download->observer->context, download->partial.size_bytes);
}

static int on_transfer_progress(void *context, curl_off_t to_receive, curl_off_t received, curl_off_t to_send,
                                curl_off_t sent)
{
    (void)to_receive, (void)received, (void)to_send, (void)sent;
    return !report_progress(context);
}

static size_t on_response_data(char *data, size_t size, size_t count, void *context)
{
    struct download *download = context;
    struct str bytes = {data, size * count};
    long status = http_client_get_status(download->transfer);
    if (status != 200 && status != 206) {
        buf_append(&download->error_body, bytes);
        buf_truncate(&download->error_body, MAX_ERROR_BODY_BYTES);
        return bytes.size;
    }
    /* 200 is the entire file, regardless of the requested range. */
    if (!download->is_receiving && status == 200 && !partial_truncate(&download->partial))
        return 0;
    download->is_receiving = true;
    bool ok = partial_append(&download->partial, bytes);
    return ok && download->partial.size_bytes <= download->file->size_bytes ? bytes.size : 0;
}

/* Leaves download->transfer for the caller to release. */
static bool fetch_remaining_bytes(struct download *download, struct error *error)
{
    const struct partial_file *partial = &download->partial;
    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", partial->size_bytes);
    CURL *transfer = download->transfer =
        http_client_create_transfer(download->url, download->environment->token.data);
    download->is_receiving = false;
    buf_truncate(&download->error_body, 0);
    curl_easy_setopt(transfer, CURLOPT_RANGE, partial->size_bytes ? range : nullptr);
    curl_easy_setopt(transfer, CURLOPT_WRITEFUNCTION, on_response_data);
    curl_easy_setopt(transfer, CURLOPT_WRITEDATA, download);
    curl_easy_setopt(transfer, CURLOPT_XFERINFOFUNCTION, on_transfer_progress);
    curl_easy_setopt(transfer, CURLOPT_XFERINFODATA, download);
    curl_easy_setopt(transfer, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(transfer, CURLOPT_BUFFERSIZE, (long)CHUNK_BYTES);
    curl_easy_setopt(transfer, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(transfer, CURLOPT_LOW_SPEED_TIME, (long)STALL_TIMEOUT_SECONDS);
    CURLcode code = curl_easy_perform(transfer);
    long status = http_client_get_status(transfer);

    if (partial->write_errno)
        return error_set(error, "cannot write %s: %s", partial->blob_path, strerror(partial->write_errno));
    if (status == 401 || status == 403)
        return hub_set_access_error(download->environment, status, error);
    if (status >= 400)
        return http_client_set_error(status, buf_str(&download->error_body), error);
    if (partial->size_bytes >= download->file->size_bytes)
        return true;
    return error_set(error, "%s", code == CURLE_OK ? "the hub sent too few bytes" : curl_easy_strerror(code));
}

/* False if the download is cancelled meanwhile. */
static bool wait_for_retry(const struct download *download, uint32_t delay_ms)
{
    for (uint32_t waited_ms = 0; waited_ms < delay_ms; waited_ms += CANCEL_POLL_INTERVAL_MS) {
        if (!report_progress(download))
            return false;
        clock_sleep_ms(CANCEL_POLL_INTERVAL_MS);
    }
    return true;
}

static bool fetch_with_retries(struct download *download, struct error *error)
{
    const struct partial_file *partial = &download->partial;
    for (struct hub_retry retry = {}; partial->size_bytes < download->file->size_bytes;) {
        uint64_t initial_bytes = partial->size_bytes;
        bool ok = fetch_remaining_bytes(download, error);
        bool is_retried =
            !ok && !partial->write_errno && report_progress(download) &&
            hub_schedule_retry(&retry, download->transfer, partial->size_bytes > initial_bytes, error);
        curl_easy_cleanup(download->transfer);
        if (!is_retried)
            return ok;
        log_warning("%s: %s; retrying in %.1f s", download->file->name, error->message, retry.delay_ms / 1e3);
        if (!wait_for_retry(download, retry.delay_ms))
            return false;
    }
    return true;
}

static bool fetch_and_verify(struct download *download, struct error *error)
{
    struct partial_file *partial = &download->partial;
    char hash[DIGEST_HEX_BYTES] = "";
    /* The corruption may be in the bytes of an earlier run, so a resumed download gets a second attempt. */
    for (int attempt_count = partial->size_bytes ? 2 : 1; attempt_count > 0; attempt_count--) {
        if (!fetch_with_retries(download, error) ||
            !compute_hash(download->file, partial->path.data, nullptr, hash, error))
            return false;
        if (strcmp(hash, download->file->hash) == 0)
            return true;
        partial_truncate(partial);
    }
    return error_set(error, "its hash is %s, but the hub lists %s; the bytes were discarded", hash,
                     download->file->hash);
}

bool download_file(const struct hub_environment *environment, const struct hub_file *file, const char *url,
                   const char *path, const struct download_observer *observer, struct error *error)
{
    struct download download = {.environment = environment, .file = file, .url = url, .observer = observer};
    bool ok = partial_open(&download.partial, path, error) && fetch_and_verify(&download, error) &&
              partial_publish(&download.partial, error);
    partial_close(&download.partial);
    buf_deinit(&download.error_body);
    return ok;
}
