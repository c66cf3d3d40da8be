/* libedit has no bracketed paste mode, so the sequence that starts a paste is bound to insert_paste. */
#include "client/line_reader.h"

#include <errno.h>
#include <langinfo.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>
#include <wchar.h>

#include "base/memory.h"
#include "client/interrupt.h"

#define ENABLE_BRACKETED_PASTE "\033[?2004h"
#define DISABLE_BRACKETED_PASTE "\033[?2004l"
#define PASTE_START "\033[200~"
#define PASTE_END L"\033[201~"

enum { HISTORY_LINES = 1000, MAX_PASTE_CHARS = 16 << 20 };

static struct termios editing_modes;

/* A paste above MAX_PASTE_CHARS is consumed and rejected with a beep. */
static unsigned char insert_paste(EditLine *editor, wint_t key)
{
    (void)key;
    wchar_t *text = nullptr, next;
    size_t size = 0, capacity = 0, matched_count = 0, end_size = wcslen(PASTE_END);
    while (matched_count < end_size && el_wgetc(editor, &next) == 1) {
        matched_count = next == PASTE_END[matched_count] ? matched_count + 1 : next == PASTE_END[0];
        if (next && size < MAX_PASTE_CHARS) {
            MEMORY_RESERVE(text, capacity, size + 1);
            text[size++] = next == L'\r' ? L'\n' : next;
        }
    }
    bool is_complete = text && matched_count == end_size && size < MAX_PASTE_CHARS;
    if (is_complete) {
        text[size - end_size] = L'\0';
        el_winsertstr(editor, text);
    }
    free(text);
    return interrupt_is_requested() ? CC_EOF : is_complete ? CC_REFRESH : CC_ERROR;
}

static const char *get_prompt(EditLine *editor)
{
    (void)editor;
    return "> ";
}

void line_reader_init(struct line_reader *reader)
{
    *reader = (struct line_reader){};
    if (!isatty(STDIN_FILENO))
        return;
    /* In the C locale, which containers default to, libedit drops non-ASCII input. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
    /* libedit disables editing unless its output is a terminal, and both other streams may be redirected. */
    reader->terminal = fdopen(STDIN_FILENO, "w");
    if (!reader->terminal)
        reader->terminal = stderr;
    reader->history = history_init();
    reader->editor = reader->history ? el_init("tokamak", stdin, reader->terminal, stderr) : nullptr;
    if (!reader->editor)
        return;
    history(reader->history, &(HistEvent){}, H_SETSIZE, HISTORY_LINES);
    el_set(reader->editor, EL_HIST, history, reader->history);
    el_set(reader->editor, EL_PROMPT, get_prompt);
    el_set(reader->editor, EL_EDITOR, "emacs");
    el_source(reader->editor, nullptr); /* ~/.editrc */
    el_wset(reader->editor, EL_ADDFN, L"insert-paste", L"Insert a bracketed paste", insert_paste);
    el_set(reader->editor, EL_BIND, PASTE_START, "insert-paste", (char *)nullptr);
}

/* `terminal` stays open, because closing it would close standard input. */
void line_reader_deinit(struct line_reader *reader)
{
    if (reader->editor)
        el_end(reader->editor);
    if (reader->history)
        history_end(reader->history);
    free(reader->line);
    *reader = (struct line_reader){};
}

/* A shell resets the terminal's modes while the process is stopped. */
static void on_continue(int signal_number)
{
    (void)signal_number;
    int saved_errno = errno;
    tcsetattr(STDIN_FILENO, TCSANOW, &editing_modes);
    [[maybe_unused]] ssize_t ignored =
        write(STDIN_FILENO, ENABLE_BRACKETED_PASTE, sizeof ENABLE_BRACKETED_PASTE - 1);
    errno = saved_errno;
}

/* EL_SIGNAL is not used, because its handler resends each signal to the entire process group. */
static const char *edit_line(struct line_reader *reader)
{
    int size;
    interrupt_install_handler();
    el_set(reader->editor, EL_PREP_TERM, 1);
    tcgetattr(STDIN_FILENO, &editing_modes);
    sigaction(SIGCONT, &(struct sigaction){.sa_handler = on_continue, .sa_flags = SA_RESTART}, nullptr);
    fputs("\n" ENABLE_BRACKETED_PASTE, reader->terminal);
    const char *text = el_gets(reader->editor, &size);
    signal(SIGCONT, SIG_DFL);
    fputs(text ? DISABLE_BRACKETED_PASTE : DISABLE_BRACKETED_PASTE "\n", reader->terminal);
    fflush(reader->terminal);
    interrupt_restore_default();
    interrupt_raise_if_requested();
    return text;
}

bool line_reader_read_line(struct line_reader *reader, struct str *line)
{
    if (!reader->editor) {
        ssize_t size = getline(&reader->line, &reader->line_capacity, stdin);
        *line = (struct str){reader->line, size < 0 ? 0 : (size_t)size};
        return size >= 0;
    }
    const char *text = edit_line(reader);
    *line = str_from(text);
    if (str_trim(*line).size)
        history(reader->history, &(HistEvent){}, H_ENTER, text);
    return text != nullptr;
}
