/* The listening socket and the HTTP server's lifecycle. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "server/http/connection.h"

enum { LISTEN_BACKLOG = 65535 }; /* the kernel clamps it to net.core.somaxconn */
enum { DESCRIPTOR_WARNING_INTERVAL_MS = 10000 };

void format_socket_address(const struct sockaddr_storage *address, char text[HTTP_ADDRESS_BYTES])
{
    char host[INET6_ADDRSTRLEN] = "", port[8] = "";
    getnameinfo((const struct sockaddr *)address, sizeof *address, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(text, HTTP_ADDRESS_BYTES, address->ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
}

static bool is_loopback(const char address[HTTP_ADDRESS_BYTES])
{
    struct str text = str_from(address);
    return str_starts_with(text, STR("127.")) || str_starts_with(text, STR("[::1]"));
}

/* Returns the socket's file descriptor, or -errno. */
static int bind_address(const struct addrinfo *candidate)
{
    int fd = socket(candidate->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1, off = 0;
    if (fd < 0)
        return -errno;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (candidate->ai_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (bind(fd, candidate->ai_addr, candidate->ai_addrlen) == 0)
        return fd;
    int saved_errno = errno;
    close(fd);
    return -saved_errno;
}

bool http_bind_socket(const char *host, uint16_t port, struct http_socket *bound, struct error *error)
{
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int status = getaddrinfo(host, service, &hints, &found);
    if (status)
        return error_set(error, "cannot resolve --host %s: %s", host, gai_strerror(status));

    int fd = -EADDRNOTAVAIL;
    for (struct addrinfo *entry = found; entry && fd < 0 && fd != -EADDRINUSE; entry = entry->ai_next)
        fd = bind_address(entry);
    freeaddrinfo(found);
    if (fd < 0)
        return error_set(error, "cannot listen on %s port %u: %s; choose another %s", host, port,
                         uv_strerror(fd), fd == -EADDRINUSE || fd == -EACCES ? "--port" : "--host");

    struct sockaddr_storage address = {};
    socklen_t size = sizeof address;
    getsockname(fd, (struct sockaddr *)&address, &size);
    *bound = (struct http_socket){.fd = fd};
    format_socket_address(&address, bound->address);
    bound->is_loopback = is_loopback(bound->address);
    return true;
}

/* Without a free descriptor libuv closes new connections and reports nothing, so each accepted connection
 * checks that one remains. */
static void warn_if_descriptors_are_exhausted(struct http_server *server)
{
    uint64_t now_ms = uv_now(server->listener.loop);
    if (now_ms < server->next_descriptor_warning_ms)
        return;
    int fd = eventfd(0, EFD_CLOEXEC);
    if (fd >= 0) {
        close(fd);
    } else if (errno == EMFILE || errno == ENFILE) {
        server->next_descriptor_warning_ms = now_ms + DESCRIPTOR_WARNING_INTERVAL_MS;
        log_warning(
            "out of file descriptors with %zu open connections, so new connections are closed; raise %s",
            server->connection_count,
            errno == EMFILE ? "the limit (ulimit -n, LimitNOFILE=)" : "the system's fs.file-max");
    }
}

static void on_connection(uv_stream_t *listener, int status)
{
    if (status == 0)
        connection_accept(listener->data);
    warn_if_descriptors_are_exhausted(listener->data);
}

static void free_unstarted_server(uv_handle_t *listener)
{
    free(listener->data);
}

struct http_server *http_server_create(uv_loop_t *loop, const struct http_socket *bound,
                                       const struct http_settings *settings, struct error *error)
{
    struct http_server *server = memory_alloc(1, sizeof *server);
    server->settings = *settings;
    parser_init_callbacks(&server->parser_callbacks);
    LIST_INIT(&server->connections);
    uv_tcp_init(loop, &server->listener);
    server->listener.data = server;

    int status = uv_tcp_open(&server->listener, bound->fd);
    if (status)
        close(bound->fd);
    else
        status = uv_listen((uv_stream_t *)&server->listener, LISTEN_BACKLOG, on_connection);
    if (status) {
        error_set(error, "cannot listen on %s: %s", bound->address, uv_strerror(status));
        uv_close((uv_handle_t *)&server->listener, free_unstarted_server);
        return nullptr;
    }
    uv_timer_init(loop, &server->grace_timer);
    server->grace_timer.data = server;
    return server;
}

void http_server_disable_keep_alive(struct http_server *server)
{
    server->keep_alive_disabled = true;
}

static void on_grace_timeout(uv_timer_t *timer)
{
    struct http_server *server = timer->data;
    for (struct connection *entry = LIST_FIRST(&server->connections); entry; entry = LIST_NEXT(entry, link))
        connection_close(entry);
}

void http_server_close(struct http_server *server, uint64_t grace_ms)
{
    server->keep_alive_disabled = server->closing = true;
    uv_close((uv_handle_t *)&server->listener, nullptr);
    for (struct connection *entry = LIST_FIRST(&server->connections); entry; entry = LIST_NEXT(entry, link))
        if (entry->state != CONNECTION_HANDLING && entry->state != CONNECTION_FLUSHING)
            connection_close(entry);
    uv_timer_start(&server->grace_timer, on_grace_timeout, grace_ms, 0);
    uv_unref((uv_handle_t *)&server->grace_timer);
}

void http_server_destroy(struct http_server *server)
{
    uv_close((uv_handle_t *)&server->grace_timer, nullptr);
    uv_run(server->grace_timer.loop, UV_RUN_NOWAIT);
    free(server);
}

size_t http_server_get_connection_count(const struct http_server *server)
{
    return server->connection_count;
}
