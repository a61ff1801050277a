/* A process's queue pairs and latest packets, for the report of a test that has failed.
 *
 * If IBPY_SOFT_TRACE names a directory, each process keeps them in a mapped file there, so they
 * outlast a crash. The file has a shared flock for as long as its process lives. The layout is
 * mirrored in ibpy/lab/soft/_trace.py.
 */
#include "objects.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* "ibpytrc" and a version. */
#define TRACE_MAGIC UINT64_C(0x6962707974726301)

enum { TRACED_QPS = 1024, TRACED_FRAMES = 2048, SNAP_LENGTH = 496 };

struct traced_qp {
    uint64_t changed_at;
    uint32_t qp_num, dest_qp_num;
    uint8_t type, state, first_error;
    bool destroyed;
    char device[12];
};

struct traced_frame {
    _Atomic uint64_t time; /* 0 while the rest is being written. */
    uint32_t link_type, length;
    uint8_t data[SNAP_LENGTH];
};

struct trace {
    uint64_t magic, pid;
    char program[16];
    _Atomic uint64_t frame_count;
    struct traced_qp qps[TRACED_QPS];          /* By QP number. */
    struct traced_frame frames[TRACED_FRAMES]; /* A ring, which all of the process's nodes share. */
};

static struct trace *create(const char *directory)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/XXXXXX", directory);
    int file = mkostemp(path, O_CLOEXEC);
    if (file < 0)
        return NULL;
    struct trace *trace = MAP_FAILED;
    if (!flock(file, LOCK_SH) && !posix_fallocate(file, 0, sizeof *trace))
        trace = mmap(NULL, sizeof *trace, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file); /* The mapping keeps the lock. */
    if (trace == MAP_FAILED)
        return NULL;
    madvise(trace, sizeof *trace, MADV_DONTFORK);
    trace->pid = getpid();
    snprintf(trace->program, sizeof trace->program, "%s", program_invocation_short_name);
    trace->magic = TRACE_MAGIC;
    return trace;
}

/* NULL if no trace is wanted or none can be made. Expects the lock of the list of nodes. */
struct trace *trace_open(void)
{
    static struct trace *trace;
    static char directory[PATH_MAX];
    static pid_t owner;
    const char *wanted = secure_getenv("IBPY_SOFT_TRACE");
    if (!wanted || !*wanted)
        return NULL;
    if (!trace || owner != getpid() || strcmp(directory, wanted)) {
        trace = create(wanted);
        owner = getpid();
        snprintf(directory, sizeof directory, "%s", wanted);
    }
    return trace;
}

static uint64_t wall_clock(void)
{
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static struct traced_qp *update(struct qp *qp)
{
    struct trace *trace = qp->context->node->trace;
    if (!trace)
        return NULL;
    struct traced_qp *entry = &trace->qps[qp->ibv.qp_num % TRACED_QPS];
    if (entry->qp_num != qp->ibv.qp_num || entry->destroyed) {
        *entry = (struct traced_qp){.qp_num = qp->ibv.qp_num, .type = qp->ibv.qp_type};
        memcpy(entry->device, qp->ibv.context->device->name, sizeof entry->device - 1);
    }
    entry->changed_at = wall_clock();
    entry->state = qp->attr.qp_state;
    entry->dest_qp_num = qp->attr.dest_qp_num;
    return entry;
}

void trace_qp_state(struct qp *qp)
{
    update(qp);
}

void trace_qp_error(struct qp *qp, enum ibv_wc_status status)
{
    struct traced_qp *entry = status == IBV_WC_WR_FLUSH_ERR ? NULL : update(qp);
    if (entry && !entry->first_error)
        entry->first_error = status;
}

void trace_qp_destroyed(struct qp *qp)
{
    struct traced_qp *entry = update(qp);
    if (entry)
        entry->destroyed = true;
}

void trace_frame(struct trace *trace, uint32_t link_type, const struct iovec *parts, size_t count)
{
    struct traced_frame *frame = &trace->frames[trace->frame_count++ % TRACED_FRAMES];
    frame->time = 0;
    frame->link_type = link_type;
    size_t length = 0;
    for (const struct iovec *part = parts; part < parts + count; length += part++->iov_len)
        if (length < SNAP_LENGTH)
            memcpy(frame->data + length, part->iov_base, MIN(part->iov_len, SNAP_LENGTH - length));
    frame->length = length;
    frame->time = wall_clock();
}
