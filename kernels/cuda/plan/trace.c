#include "kernels/cuda/plan/trace.h"

#include <errno.h>
#include <string.h>

static const char ENDING[] = "\n]}\n";

uint64_t trace_get_mark_ns(const struct trace *trace, uint32_t op, uint32_t sm, enum trace_mark mark)
{
    uint64_t time = trace->marks[((size_t)op * trace->sm_count + sm) * MARKS + mark];
    /* The step's clock is read on one SM, a moment after another may have started. */
    return time + 2000 >= trace->begin_ns ? time : 0;
}

static bool end_file(FILE *file, struct error *error)
{
    fputs(ENDING, file);
    if (fflush(file) != 0 || ferror(file) || fseek(file, -(long)strlen(ENDING), SEEK_CUR) != 0)
        return error_set(error, "cannot write the trace: %s", strerror(errno));
    return true;
}

FILE *trace_open(const char *path, struct error *error)
{
    FILE *file = fopen(path, "we");
    if (!file) {
        error_set(error, "--trace: cannot write %s: %s", path, strerror(errno));
        return nullptr;
    }
    fputs("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n"
          "{\"ph\":\"M\",\"pid\":0,\"name\":\"process_name\",\"args\":{\"name\":\"tokamak\"}}",
          file);
    if (end_file(file, error))
        return file;
    fclose(file);
    return nullptr;
}

static void write_span(FILE *file, const struct trace *trace, uint32_t sm, const char *name,
                       uint64_t begin_ns, uint64_t end_ns)
{
    fprintf(file, ",\n{\"ph\":\"X\",\"pid\":%u,\"tid\":%u,\"ts\":%.3f,\"dur\":%.3f,\"name\":\"%s\"",
            trace->step_number, sm,
            begin_ns > trace->begin_ns ? (double)(begin_ns - trace->begin_ns) / 1e3 : 0,
            (double)(end_ns - begin_ns) / 1e3, name);
}

bool trace_append(FILE *file, const struct trace *trace, struct error *error)
{
    fprintf(file,
            ",\n{\"ph\":\"M\",\"pid\":%u,\"name\":\"process_name\",\"args\":{\"name\":\"step %u: %s, %u "
            "tokens\"}}",
            trace->step_number, trace->step_number, trace->entry == ENTRY_GEMV ? "GEMV" : "GEMM",
            trace->token_count);
    for (uint32_t sm = 0; sm < trace->sm_count; sm++) {
        fprintf(
            file,
            ",\n{\"ph\":\"M\",\"pid\":%u,\"tid\":%u,\"name\":\"thread_name\",\"args\":{\"name\":\"SM %u\"}}",
            trace->step_number, sm, sm);
        for (uint32_t op = 0; op < trace->op_count; op++) {
            uint64_t begin = trace_get_mark_ns(trace, op, sm, MARK_BEGIN),
                     end = trace_get_mark_ns(trace, op, sm, MARK_END);
            uint64_t ready = trace_get_mark_ns(trace, op, sm, MARK_READY);
            if (begin && ready > begin) {
                write_span(file, trace, sm, "wait", begin, ready);
                fputc('}', file);
                begin = ready;
            }
            if (begin && end > begin) {
                write_span(file, trace, sm, trace->ops->names[op], begin, end);
                fprintf(file, ",\"args\":{\"layer\":%u}}", trace->ops->ops[op].layer);
            }
        }
    }
    return end_file(file, error);
}
