/* The hot calls of ibpy, and the request tracking that makes them safe.
 *
 * Every posted request takes a slot. The device sees the slot's address as its wr_id; the slot
 * keeps the caller's wr_id, the opcode, and a hold on the memory and address handle in use.
 * Polling turns the device's completion back into the caller's and retires the slot.
 *
 * Two rules keep this correct with threads and finalizers:
 *
 * 1. The GIL protects the slots and counters. A call that releases the GIL around the device takes
 *    a LazyLock first, so that posts reach a queue, and completions leave a CQ, in slot order.
 * 2. No Python code runs while they are being updated. So release() defers whatever could run a
 *    destructor, and run_deferred() does that work as the call ends.
 *
 * The classes here are bases: ibpy.verbs derives the public ones and adds the control path. */
#pragma once

#include "api.h"

#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define COLD __attribute__((cold, noinline)) /* keeps a rare path out of the hot ones */
#define HOT __attribute__((flatten))         /* inlines all that is not COLD, across files too */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define FAST_WITH_KEYWORDS (METH_FASTCALL | METH_KEYWORDS)

/* module.c: the types, and what the ring imports from Python. */

extern struct ring_globals {
    PyTypeObject *Resource, *Hold, *Region, *Piece, *Remote, *Destination;
    PyTypeObject *CompletionQueue, *Completion, *Completions, *Receiver, *QueuePair, *Batch;
    PyObject *ClosedError, *InvalidArgument, *ProtectionError, *QueueFull, *VerbsError;
    PyObject *Opcode, *Status, *check_completions;
} ring;

extern PyType_Spec resource_spec, hold_spec, region_spec, piece_spec, remote_spec, destination_spec,
    cq_spec, completion_spec, completions_spec, receiver_spec, qp_spec, batch_spec;
extern const struct ring_api ring_api;

void free_instance(PyObject *self);
COLD int raise_verbs_error(int code, const char *verb, PyObject *subject);

/* Verbs return their code, a few providers negate it, and siw returns -1 and sets errno. */
static inline int error_code(int result)
{
    return result != -1 ? abs(result) : errno ? errno : EIO;
}

/* Dead objects of one type, kept because reviving one is cheaper than allocating it. */
typedef struct {
    size_t count;
    void *objects[64];
} FreeList;

static inline void *free_list_take(FreeList *list)
{
    return list->count ? list->objects[--list->count] : NULL;
}

static inline bool free_list_keep(FreeList *list, void *object)
{
    if (list->count == sizeof list->objects / sizeof *list->objects)
        return false;
    list->objects[list->count++] = object;
    return true;
}

/* resource.c: an object that is destroyed once it is closed and nothing holds it. */

typedef struct {
    PyObject_HEAD
    unsigned open_in; /* the process in which it may be used; 0 once closed */
    unsigned born_in; /* the process that must destroy it; 0 once done */
    Py_ssize_t holds;
    struct {
        uint16_t opcode, status;
    } failure; /* of a QP: a failed request that run_deferred() has yet to report, or status 0 */
    void *handle;
    PyObject *pd;
} Resource;

extern unsigned this_process;
extern size_t deferred_count;

int resources_init(void);
PyObject *stop_destroying(PyObject *module, PyObject *unused);
COLD int raise_closed(Resource *resource);
COLD void defer_decref(PyObject *reference);
COLD void run_deferred_slow(void);
int resource_traverse(Resource *self, visitproc visit, void *arg);
void resource_dealloc(Resource *self);

static inline bool is_open(const Resource *resource)
{
    return resource->open_in == this_process;
}

static inline int require_open(Resource *resource)
{
    return LIKELY(is_open(resource)) ? 0 : raise_closed(resource);
}

static inline void hold(Resource *resource)
{
    resource->holds++;
    Py_INCREF((PyObject *)resource);
}

static inline void release(Resource *resource)
{
    resource->holds--;
    if (LIKELY(resource->open_in && Py_REFCNT((PyObject *)resource) > 1))
        Py_DECREF((PyObject *)resource);
    else
        defer_decref((PyObject *)resource);
}

static inline void run_deferred(void)
{
    if (!LIKELY(deferred_count == 0))
        run_deferred_slow();
}

/* A mutex that is skipped while the GIL is enough: until some user means to release the GIL. */

typedef struct {
    pthread_mutex_t mutex;
    unsigned users;
} LazyLock;

static inline bool lazy_lock(LazyLock *lock, bool will_release_gil)
{
    if (LIKELY(!lock->users && !will_release_gil))
        return false;
    lock->users++;
    if (pthread_mutex_trylock(&lock->mutex)) {
        Py_BEGIN_ALLOW_THREADS
        pthread_mutex_lock(&lock->mutex);
        Py_END_ALLOW_THREADS
    }
    return true;
}

static inline void lazy_unlock(LazyLock *lock, bool locked)
{
    if (locked) {
        pthread_mutex_unlock(&lock->mutex);
        lock->users--;
    }
}

/* memory.c */

typedef struct {
    Resource base;
    uint64_t address, length;
    uint32_t lkey;
    bool writable;
    bool mapped;    /* the CPU can read it too, as an inline send needs */
    bool displaced; /* `address` is the device's alone, and no address in this process */
} Region;

typedef struct {
    PyObject_HEAD
    Region *region;
    uint64_t offset, length;
} Piece;

int unpack_slice(PyObject *slice, uint64_t size, uint64_t *offset, uint64_t *length);

/* An on-demand region can span the whole address space, which is more than len() can say. */
static inline Py_ssize_t clamped_length(uint64_t length)
{
    return length < PY_SSIZE_T_MAX ? (Py_ssize_t)length : PY_SSIZE_T_MAX;
}

/* remote.c */

typedef struct {
    PyObject_HEAD
    uint64_t address, length;
    uint32_t rkey;
} Remote;

/* cq.c */

typedef struct WorkQueue WorkQueue;

/* A completion polled from the device and not yet returned to the caller. It still counts against
 * its work queue, so that a CQ as large as its queues never refuses a post. */
typedef struct {
    struct ring_completion completion;
    WorkQueue *queue; /* NULL once that is reset or gone */
} BacklogEntry;

typedef struct {
    Resource base;
    LazyLock lock;
    bool timestamped;
    bool hides_sender; /* its completions have no SLID or SL to read */
    bool lacks_events;
    bool broken; /* polling failed once, so what is left in it may point at freed slots */
    size_t size;
    size_t reserved; /* requests that may yet complete here */
    size_t hidden;   /* those of them that the ring signaled, and the caller did not */
    struct {
        BacklogEntry *entries;
        size_t first, count;
    } backlog;
} CompletionQueue;

static inline size_t cq_room(const CompletionQueue *cq)
{
    return cq->size - cq->reserved - cq->backlog.count;
}

Py_ssize_t cq_take(CompletionQueue *cq, struct ring_completion *out, size_t max);
int cq_fill_backlog(CompletionQueue *cq, size_t wanted);
void cq_flush_queue(CompletionQueue *cq, WorkQueue *queue, uint32_t qp_num);
void cq_detach_queue(CompletionQueue *cq, WorkQueue *queue);
COLD int raise_cq_full(CompletionQueue *cq, size_t wanted);

/* completion.c */

typedef struct {
    PyObject_HEAD
    struct ring_completion *entries;
    size_t capacity, count;
    void *context; /* of the device that they came from, within which a qp_num is unique */
} Completions;

PyObject *completion_new(const struct ring_completion *entry);

/* arguments.c */

enum parameter {
    END_OF_PARAMETERS,
    ARG_DATA,
    ARG_LOCAL,
    ARG_REMOTE,
    ARG_ADD,
    ARG_COMPARE,
    ARG_SWAP,
    ARG_WR_ID,
    ARG_SIGNALED,
    ARG_SOLICITED,
    ARG_FENCE,
    ARG_INLINE,
    ARG_IMMEDIATE,
    ARG_INVALIDATE,
    ARG_TO,
    ARG_N,
    ARG_SOLICITED_ONLY,
    PARAMETER_COUNT,
};

typedef struct {
    const char *function;
    int required, positional;
    uint8_t parameters[PARAMETER_COUNT];
} Signature;

/* Borrowed references by parameter; NULL for one that was not given. */
typedef PyObject *Arguments[PARAMETER_COUNT];

int arguments_init(void);
int parse_arguments(const Signature *signature, PyObject *const *args, Py_ssize_t count,
                    PyObject *keywords, Arguments out);
bool parse_plain_post(const Signature *signature, PyObject *const *args, Py_ssize_t count,
                      PyObject *keywords, Arguments out);
int unsigned_argument(Arguments arguments, enum parameter which, int bits, uint64_t *out);

/* request.c: a checked work request, which can be posted any number of times. */

typedef struct {
    PyObject_HEAD
    Resource *ah;
    uint32_t qp_num, qkey;
} Destination;

/* What a slot remembers of its request. */
typedef struct {
    uint64_t wr_id;
    uint32_t length;        /* of a send: most devices report none */
    uint16_t opcode, state; /* not bytes, stores to which might alias anything */
} Receipt;

typedef struct Request {
    union {
        struct ibv_send_wr send;
        struct ibv_recv_wr receive;
    };
    struct ibv_sge own_sges[2], *sges;
    int sge_count;
    uint64_t wr_id, length;
    PyObject *memory; /* a Region, a tuple of them, or NULL */
    Resource *ah;
    unsigned flags; /* all but IBV_SEND_SIGNALED, which each post decides */
    uint8_t opcode; /* what its completion will say */
    bool signaled;
    /* Set when it is linked into a chain. */
    Receipt receipt;
    struct Request *next_run;
} Request;

/* Requests of one opcode, with all that is the same for each post of them worked out. */
typedef struct {
    Request *requests;
    size_t count;
    Request *runs; /* a list of the last in each run that names the same memory and address */
    uint64_t max_length;
    size_t hidden;     /* how many are signaled only because they have a response */
    size_t unsignaled; /* how many at its end are not signaled */
} Chain;

/* slots.c */

typedef struct Slot Slot;

/* A CQ on which a receive queue completes. An SRQ may have several. */
typedef struct {
    CompletionQueue *cq; /* borrowed: the QPs counted here hold it */
    size_t qps;
} RecvCq;

struct WorkQueue {
    Slot *slots;
    size_t depth, used, unpolled, slot_count;
    struct Receiver *qp; /* borrowed; NULL for an SRQ */
    /* Sends take slots in ring order, because one completion retires the unsignaled before it. */
    CompletionQueue *send_cq;
    size_t oldest, unsignaled;
    /* Receives take any free slot, because an SRQ's complete in any order, on any of its CQs. */
    Slot **free; /* a stack, whose top is at `used` */
    RecvCq *recv_cqs;
    size_t recv_cq_count;
    /* Elsewhere, drivers leave these fields of a receive's completion undefined. */
    bool has_src_qp, has_lids;
};

static inline size_t queue_room(const WorkQueue *queue)
{
    return queue->depth - queue->used - queue->unpolled;
}

WorkQueue *queue_new(size_t depth, CompletionQueue *send_cq);
void queue_free(WorkQueue *queue);
bool queue_next_flush(const WorkQueue *queue, size_t *cursor, struct ibv_wc *wc);
void queue_discard(WorkQueue *queue);
int queue_traverse(const WorkQueue *queue, visitproc visit, void *arg);
int queue_add_recv_cq(WorkQueue *queue, CompletionQueue *cq);
void queue_remove_recv_cq(WorkQueue *queue, CompletionQueue *cq);
Chain link_sends(Request *requests, size_t count);
Chain link_receives(Request *requests, size_t count);
Resource *first_closed(const Chain *chain);
void track_sends(WorkQueue *queue, const Chain *chain);
void track_receives(WorkQueue *queue, const Chain *chain);
void untrack_sends(WorkQueue *queue, const Request *requests, const struct ibv_send_wr *bad_wr);
void untrack_receives(const struct ibv_recv_wr *bad_wr);
size_t retire_completions(const struct ibv_wc *wcs, const uint64_t *timestamps, size_t count,
                          struct ring_completion *out, WorkQueue **queues);

/* post.c, receiver.c, qp.c */

/* The base of an SRQ, and of a QP, which has no receive queue if it uses an SRQ. */
typedef struct Receiver {
    Resource base;
    WorkQueue *receives;
    int max_recv_sge;
    bool shared, can_receive;
    bool copies_with_cpu;  /* a poll copies a short message to its SGE's address, as mlx5's does */
    bool needs_empty_sges; /* siw refuses a receive that has no SGE */
    bool failed; /* the QP may be in the error state, where not every device flushes a new post */
} Receiver;

typedef struct {
    Receiver receiver;
    LazyLock lock;
    WorkQueue *sends;
    CompletionQueue *recv_cq;
    Receiver *srq;
    uint64_t max_message;
    uint32_t max_inline, opcodes; /* a bit for each ibv_wr_opcode that it can post */
    int max_send_sge, max_read_sge;
    bool datagram, can_send;
    bool reads_by_remote_write; /* on iWARP, the peer answers a read by writing to its key */
} QueuePair;

int reap_hidden(CompletionQueue *cq);
int post_sends(QueuePair *qp, const Chain *chain);
int post_receives(Receiver *receiver, const Chain *chain);
/* For requests that are posted only once. */
int post_send_requests(QueuePair *qp, Request *requests, size_t count);
int post_receive_requests(Receiver *receiver, Request *requests, size_t count);
int receiver_traverse(Receiver *self, visitproc visit, void *arg);

static inline size_t send_room(const QueuePair *qp)
{
    size_t in_queue = queue_room(qp->sends), in_cq = cq_room(qp->sends->send_cq);
    return in_queue < in_cq ? in_queue : in_cq;
}

/* request.c */

void request_init(Request *request);
void request_clear(Request *request);
int check_same_pd(Resource *queue, Resource *used);
int check_region(Resource *queue, Region *region, bool written);
int set_destination(QueuePair *qp, Request *request, Destination *destination);
void finish_send(Request *request, enum ibv_wr_opcode opcode);
void finish_receive(Request *request);
int require_opcode(QueuePair *qp, enum ibv_wr_opcode opcode);
/* Given `inline_view`, sends a small unregistered buffer inline. Release it after the post. */
int prepare_send(QueuePair *qp, enum ibv_wr_opcode opcode, Arguments arguments, Request *request,
                 Py_buffer *inline_view);
int prepare_receive(Receiver *receiver, Arguments arguments, Request *request);

/* destination.c */

PyObject *destination_new(PyObject *module, PyObject *args);

/* batch.c */

PyObject *batch_new(PyObject *module, PyObject *args);
