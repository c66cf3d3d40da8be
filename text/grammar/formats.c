/* RFC 3339 for times, 1123 for hosts, 3986 for URIs, 4291 for IPv6, 4648 for base 64 and 9562 for UUIDs. */
#include "text/grammar/formats.h"

#define ANCHORED(pattern) "^(?:" pattern ")$"

#define MONTH_AND_DAY \
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
#define MULTIPLE_OF_FOUR "(?:0[48]|[2468][048]|[13579][26])"
#define DATE \
    "(?!0000)(?:\\d{4}-" MONTH_AND_DAY "|(?:\\d\\d" MULTIPLE_OF_FOUR "|" MULTIPLE_OF_FOUR "00)-02-29)"
#define HOUR_MINUTE "(?:[01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(?:\\.\\d{1,9})?(?:Z|[+-]" HOUR_MINUTE ")"
#define OPTIONAL_UNIT(unit) "(?:\\d{1,5}" unit ")?"
#define DURATION                                                \
    "P(?=.)(?:\\d{1,5}W|" OPTIONAL_UNIT("Y") OPTIONAL_UNIT("M") \
        OPTIONAL_UNIT("D") "(?:T(?=.)" OPTIONAL_UNIT("H") OPTIONAL_UNIT("M") OPTIONAL_UNIT("S") ")?)"

#define HEX "[0-9a-fA-F]"
#define UUID(version) HEX "{8}-" HEX "{4}-" version HEX "{3}-[89abAB]" HEX "{3}-" HEX "{12}"

#define OCTET "(?:[1-9]?\\d|1\\d\\d|2[0-4]\\d|25[0-5])"
#define IPV4 OCTET "(?:\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS "(?:" GROUP "(?::" GROUP ")*)?"
/* With "::" there are at most seven groups. */
#define IPV6 GROUP "(?::" GROUP "){7}|(?!(?::*" HEX "+(?::|$)){8})" GROUPS "::" GROUPS

#define LABEL "[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*"
#define SHORT_LABEL "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
#define MAILBOX_WORD "[\\w%+'-]+"
#define EMAIL MAILBOX_WORD "(?:\\." MAILBOX_WORD ")*@(?:" LABEL "\\.)+[a-zA-Z]{2,}"

#define URI_TEXT(others) "(?:[\\w.~!$&'()*+,;=@" others "-]|%" HEX HEX ")"
#define URI_TAIL "(?:\\?" URI_TEXT(":/?") "*)?(?:#" URI_TEXT(":/?") "*)?"
#define PORT "(?::(?:[1-5]?\\d{1,4}|6[0-4]\\d{3}|65[0-4]\\d\\d|655[0-2]\\d|6553[0-5]))?"
#define HOST "(?:(?:" LABEL "\\.)*(?=[a-zA-Z])" LABEL "|" IPV4 ")"
#define URI_PATH "(?:/" URI_TEXT(":/") "*)?"
#define URI                                                                                                 \
    "(?:[a-z][a-z0-9+.-]{0,15}://" HOST PORT URI_PATH "|(?:mailto:|urn:|tel:|data:|file:///)" URI_TEXT(":") \
        URI_TEXT(":/") "*)" URI_TAIL

#define BASE64(letters) "(?:" letters "{4})*(?:" letters "{2}==|" letters "{3}=)?"

static const struct string_format FORMATS[] = {
    {"date", ANCHORED(DATE), 0},
    {"time", ANCHORED(TIME), 0},
    {"date-time", ANCHORED(DATE "T" TIME), 0},
    {"duration", ANCHORED(DURATION), 0},
    {"uuid", ANCHORED(HEX "{8}(?:-" HEX "{4}){3}-" HEX "{12}"), 0},
    {"uuid1", ANCHORED(UUID("1")), 0},
    {"uuid3", ANCHORED(UUID("3")), 0},
    {"uuid4", ANCHORED(UUID("4")), 0},
    {"uuid5", ANCHORED(UUID("5")), 0},
    {"uuid6", ANCHORED(UUID("6")), 0},
    {"uuid7", ANCHORED(UUID("7")), 0},
    {"uuid8", ANCHORED(UUID("8")), 0},
    {"ipv4", ANCHORED(IPV4), 0},
    {"ipv6", ANCHORED(IPV6), 0},
    {"ipvanyaddress", ANCHORED(IPV4 "|" IPV6), 0},
    {"hostname", ANCHORED(SHORT_LABEL "(?:\\." SHORT_LABEL ")*"), 253},
    {"email", ANCHORED(EMAIL), 254},
    {"uri", ANCHORED(URI), 0},
    {"url", ANCHORED(URI), 0},
    {"uri-reference", ANCHORED(URI "|(?!//)" URI_TEXT("") "*" URI_PATH URI_TAIL), 0},
    {"json-pointer", ANCHORED("(?:/(?:[^~/]|~[01])*)*"), 0},
    {"byte", ANCHORED(BASE64("[A-Za-z0-9+/]")), 0},
    {"base64", ANCHORED(BASE64("[A-Za-z0-9+/]")), 0},
    {"base64url", ANCHORED(BASE64("[\\w-]")), 0},
    /* These formats are annotations, and allow any string. */
    {"binary", "", 0},
    {"password", "", 0},
    {"path", "", 0},
    {"file-path", "", 0},
    {"directory-path", "", 0},
};

const struct string_format *string_format_find(struct str name)
{
    for (size_t i = 0; i < sizeof FORMATS / sizeof *FORMATS; i++)
        if (str_is(name, FORMATS[i].name))
            return &FORMATS[i];
    return nullptr;
}
