/* Which web pages may send requests. A browser sets Origin and Host itself, so a page cannot forge them. */
#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "server/http/connection.h"

bool http_is_origin_listed(const struct http_exchange *exchange)
{
    const struct http_settings *settings = &connection_from_exchange(exchange)->server->settings;
    struct str origin = http_get_header(exchange, "Origin");
    for (size_t i = 0; origin.size && i < settings->allowed_origin_count; i++)
        if (strcmp(settings->allowed_origins[i], "*") == 0 || str_is(origin, settings->allowed_origins[i]))
            return true;
    return false;
}

static bool equals_ignoring_case(struct str a, struct str b)
{
    return a.size == b.size && strncasecmp(a.data, b.data, a.size) == 0;
}

/* Whether `authority`, a host with an optional port, is resolved without DNS. The owner of any other name can
 * rebind it to this server's address. */
static bool is_literal_host(struct str authority)
{
    bool is_ipv6 = str_starts_with(authority, STR("["));
    struct str rest = str_slice(authority, is_ipv6, authority.size);
    struct str host = str_split(&rest, is_ipv6 ? ']' : ':');
    for (size_t i = is_ipv6 && str_starts_with(rest, STR(":")); i < rest.size; i++)
        if (rest.data[i] < '0' || rest.data[i] > '9')
            return false;
    char text[INET6_ADDRSTRLEN];
    struct in6_addr address;
    if (snprintf(text, sizeof text, "%.*s", STR_ARG(host)) >= (int)sizeof text)
        return false;
    return strcasecmp(text, "localhost") == 0 || inet_pton(is_ipv6 ? AF_INET6 : AF_INET, text, &address) == 1;
}

bool http_is_origin_allowed(const struct http_exchange *exchange)
{
    struct str origin = http_get_header(exchange, "Origin"), host = http_get_header(exchange, "Host");
    if (!origin.data || http_is_origin_listed(exchange))
        return true;
    struct str scheme = str_starts_with(origin, STR("https://")) ? STR("https://") : STR("http://");
    return host.size && str_starts_with(origin, scheme) &&
           equals_ignoring_case(str_slice(origin, scheme.size, origin.size), host) && is_literal_host(host);
}
