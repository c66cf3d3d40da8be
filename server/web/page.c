/* Inserts the style sheet and the scripts into index.html's empty <style> and <script> elements. The content
 * security policy allows only those two, by their hashes, and requests only to this server. */
#include "server/web/page.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

/* GCC 13 lacks #embed. The compiler cannot see these dependencies, so mk/web.mk lists them. */
#define INCLUDE_FILE(name) ".incbin \"server/web/" name "\"\n"
#define DEFINE_TEXT(symbol, files)                                                \
    __asm__(".pushsection .rodata\n" #symbol ":\n" files ".byte 0\n.popsection"); \
    extern const char(symbol)[] __attribute__((visibility("hidden")))

DEFINE_TEXT(PAGE_HTML, INCLUDE_FILE("index.html"));
DEFINE_TEXT(PAGE_STYLE, INCLUDE_FILE("style.css"));
DEFINE_TEXT(PAGE_SCRIPT, INCLUDE_FILE("dom.js") INCLUDE_FILE("markdown.js") INCLUDE_FILE("charts.js")
                             INCLUDE_FILE("api.js") INCLUDE_FILE("settings.js") INCLUDE_FILE("chat.js"));

/* Moves the text before `closing_tag` from `html` to `body`, followed by `contents`. */
static void insert_contents(struct buf *body, struct str *html, struct str closing_tag, const char *contents)
{
    size_t offset = (size_t)str_find(*html, closing_tag);
    buf_append(body, str_slice(*html, 0, offset));
    buf_append(body, str_from(contents));
    *html = str_slice(*html, offset, html->size);
}

static void append_hash_directive(struct buf *policy, const char *directive, struct str contents)
{
    unsigned char digest[SHA256_DIGEST_LENGTH] = {}, base64[2 * SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)contents.data, contents.size, digest);
    EVP_EncodeBlock(base64, digest, sizeof digest);
    buf_printf(policy, "; %s 'sha256-%s'", directive, (const char *)base64);
}

void page_send(struct http_exchange *exchange)
{
    struct buf body = {}, policy = {};
    struct str html = str_from(PAGE_HTML);
    insert_contents(&body, &html, STR("</style>"), PAGE_STYLE);
    insert_contents(&body, &html, STR("</script>"), PAGE_SCRIPT);
    buf_append(&body, html);

    buf_append(&policy,
               STR("default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; "
                   "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"));
    append_hash_directive(&policy, "style-src", str_from(PAGE_STYLE));
    append_hash_directive(&policy, "script-src", str_from(PAGE_SCRIPT));
    http_add_header(exchange, "Content-Security-Policy", buf_str(&policy));
    http_add_header(exchange, "X-DNS-Prefetch-Control", STR("off")); /* for links in a model's text */
    http_add_header(exchange, "Cache-Control", STR("no-cache"));
    http_send_response(exchange, 200, "text/html; charset=utf-8", buf_str(&body));
    buf_deinit(&policy);
    buf_deinit(&body);
}
