/* Takes completions from the device. Those taken before the caller can have them wait in the
 * backlog: for `wait(n)`, which must lose none on a timeout, and when their QP goes away. */
#include "ring.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

enum { CHUNK = 64, DEFAULT_POLL = 64 };

typedef struct {
    struct ibv_wc wcs[CHUNK];
    uint64_t timestamps[CHUNK];
} Chunk;

static inline size_t min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

static void read_extended(struct ibv_cq_ex *cq, bool hides_sender, struct ibv_wc *wc,
                          uint64_t *timestamp)
{
    *wc =
        (struct ibv_wc){.wr_id = cq->wr_id, .status = cq->status, .qp_num = ibv_wc_read_qp_num(cq)};
    if (cq->status != IBV_WC_SUCCESS) {
        wc->vendor_err = ibv_wc_read_vendor_err(cq);
        return;
    }
    *timestamp = ibv_wc_read_completion_ts(cq);
    wc->opcode = ibv_wc_read_opcode(cq);
    wc->byte_len = ibv_wc_read_byte_len(cq);
    wc->wc_flags = ibv_wc_read_wc_flags(cq);
    wc->src_qp = ibv_wc_read_src_qp(cq);
    wc->dlid_path_bits = ibv_wc_read_dlid_path_bits(cq);
    if (!hides_sender) {
        wc->slid = (uint16_t)ibv_wc_read_slid(cq);
        wc->sl = ibv_wc_read_sl(cq);
    }
    if (wc->wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV))
        wc->imm_data = ibv_wc_read_imm_data(cq);
}

/* Not inlined, to keep the usual poll short. */
__attribute__((noinline)) static int poll_extended(struct ibv_cq_ex *cq, bool hides_sender,
                                                   Chunk *chunk, int max)
{
    int code = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}), count = 0;
    if (code)
        return code == ENOENT ? 0 : -code;
    do {
        read_extended(cq, hides_sender, &chunk->wcs[count], &chunk->timestamps[count]);
    } while (++count < max && ibv_next_poll(cq) == 0);
    ibv_end_poll(cq);
    return count;
}

static inline int poll_device(CompletionQueue *cq, Chunk *chunk, size_t max)
{
    if (!LIKELY(!cq->broken))
        return -EIO;
    int count = cq->timestamped ? poll_extended(cq->base.handle, cq->hides_sender, chunk, (int)max)
                                : ibv_poll_cq(cq->base.handle, (int)max, chunk->wcs);
    if (count < 0)
        cq->broken = true;
    return count;
}

static inline size_t retire_chunk(CompletionQueue *cq, const Chunk *chunk, int count,
                                  struct ring_completion *out, WorkQueue **queues)
{
    const uint64_t *timestamps = cq->timestamped ? chunk->timestamps : NULL;
    return count > 0 ? retire_completions(chunk->wcs, timestamps, (size_t)count, out, queues) : 0;
}

static int raise_broken(CompletionQueue *cq)
{
    return raise_verbs_error(EIO, "ibv_poll_cq", (PyObject *)cq);
}

int raise_cq_full(CompletionQueue *cq, size_t wanted)
{
    PyErr_Format(ring.QueueFull,
                 "%S could overrun: it holds %zu completions, %zu are outstanding or unpolled, and "
                 "this would add %zu; poll it first, or make it as large as all its queues",
                 cq, cq->size, cq->size - cq_room(cq), wanted);
    return -1;
}

static inline BacklogEntry *backlog_at(const CompletionQueue *cq, size_t n)
{
    return &cq->backlog.entries[(cq->backlog.first + n) % cq->size];
}

/* There is always room, because a completion takes the place that its request reserved. */
static void backlog_add(CompletionQueue *cq, const Chunk *chunk, int count)
{
    struct ring_completion entries[CHUNK];
    WorkQueue *queues[CHUNK];
    size_t seen = retire_chunk(cq, chunk, count, entries, queues);
    for (size_t i = 0; i < seen; i++) {
        *backlog_at(cq, cq->backlog.count++) = (BacklogEntry){entries[i], queues[i]};
        queues[i]->unpolled++;
    }
}

void cq_flush_queue(CompletionQueue *cq, WorkQueue *queue, uint32_t qp_num)
{
    Chunk chunk;
    for (size_t cursor = queue->oldest; queue_next_flush(queue, &cursor, chunk.wcs);) {
        chunk.wcs->qp_num = qp_num;
        backlog_add(cq, &chunk, 1);
    }
}

static void detach_from_queue(BacklogEntry *entry)
{
    if (entry->queue)
        entry->queue->unpolled--;
    entry->queue = NULL;
}

void cq_detach_queue(CompletionQueue *cq, WorkQueue *queue)
{
    for (size_t i = 0; queue->unpolled && i < cq->backlog.count; i++)
        if (backlog_at(cq, i)->queue == queue)
            detach_from_queue(backlog_at(cq, i));
}

static size_t backlog_take(CompletionQueue *cq, struct ring_completion *out, size_t max)
{
    size_t count = min_size(max, cq->backlog.count);
    for (size_t i = 0; i < count; i++) {
        out[i] = backlog_at(cq, i)->completion;
        detach_from_queue(backlog_at(cq, i));
    }
    cq->backlog.count -= count;
    cq->backlog.first = cq->backlog.count ? cq->backlog.first + count : 0;
    return count;
}

/* The caller must run_deferred(). A closed CQ may still be drained, by the QP that holds it. */
int cq_fill_backlog(CompletionQueue *cq, size_t wanted)
{
    Chunk chunk;
    int count = 0;
    hold(&cq->base);
    bool locked = lazy_lock(&cq->lock, false);
    while (cq->backlog.count < wanted) {
        size_t max = min_size(CHUNK, wanted - cq->backlog.count);
        count = poll_device(cq, &chunk, max);
        backlog_add(cq, &chunk, count);
        if (count < (int)max)
            break;
    }
    lazy_unlock(&cq->lock, locked);
    release(&cq->base);
    return count < 0 ? raise_broken(cq) : 0;
}

/* The caller must run_deferred(), but only after reading `out`: a finalizer could poll into it. */
Py_ssize_t cq_take(CompletionQueue *cq, struct ring_completion *out, size_t max)
{
    Chunk chunk;
    int count = 0;
    if (require_open(&cq->base))
        return -1;
    bool locked = cq->backlog.count < max && lazy_lock(&cq->lock, false);
    bool open = is_open(&cq->base);
    size_t taken = open && cq->backlog.count ? backlog_take(cq, out, max) : 0;
    while (open && taken < max) {
        size_t wanted = min_size(CHUNK, max - taken);
        count = poll_device(cq, &chunk, wanted);
        taken += retire_chunk(cq, &chunk, count, out + taken, NULL);
        if (count < (int)wanted)
            break;
    }
    lazy_unlock(&cq->lock, locked);
    if (!open)
        return raise_closed(&cq->base);
    return count < 0 && !taken ? raise_broken(cq) : (Py_ssize_t)taken;
}

static PyObject *take_list(CompletionQueue *self, size_t max)
{
    struct ring_completion on_stack[CHUNK], *entries = on_stack;
    max = min_size(max, self->size);
    if (max > CHUNK && !(entries = malloc(max * sizeof *entries)))
        return PyErr_NoMemory();
    Py_ssize_t count = cq_take(self, entries, max);
    PyObject *list = count < 0 ? NULL : PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        PyObject *completion = completion_new(&entries[i]);
        if (!completion || PyList_SetItem(list, i, completion))
            Py_CLEAR(list);
    }
    if (entries != on_stack)
        free(entries);
    run_deferred();
    return list;
}

HOT static PyObject *cq_poll(CompletionQueue *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *keywords)
{
    static const Signature signature = {"poll", 0, 1, {ARG_N}};
    Arguments arguments;
    uint64_t max = DEFAULT_POLL;
    arguments[ARG_N] = NULL;
    if (parse_arguments(&signature, args, count, keywords, arguments) ||
        unsigned_argument(arguments, ARG_N, 63, &max))
        return NULL;
    return take_list(self, max);
}

HOT static PyObject *cq_poll_into(CompletionQueue *self, PyObject *argument)
{
    if (!Py_IS_TYPE(argument, ring.Completions))
        return PyErr_Format(PyExc_TypeError, "poll_into() fills an ibpy.Completions, not %.80R",
                            argument);
    Completions *done = (Completions *)argument;
    Py_ssize_t count = cq_take(self, done->entries, done->capacity);
    done->count = count < 0 ? 0 : (size_t)count;
    if (count > 0)
        done->context = ((struct ibv_cq *)self->base.handle)->context;
    run_deferred();
    return count < 0 ? NULL : PyLong_FromSsize_t(count);
}

static bool backlog_has_failure(const CompletionQueue *cq)
{
    for (size_t i = 0; i < cq->backlog.count; i++)
        if (backlog_at(cq, i)->completion.status != IBV_WC_SUCCESS)
            return true;
    return false;
}

/* All `wanted` completions or None; with `stop_at_failure`, fewer if one of them has failed. */
static PyObject *cq_take_all(CompletionQueue *self, PyObject *args)
{
    Py_ssize_t wanted;
    int stop_at_failure;
    if (!PyArg_ParseTuple(args, "np", &wanted, &stop_at_failure) || require_open(&self->base))
        return NULL;
    int failed = cq_fill_backlog(self, (size_t)wanted);
    if (!failed &&
        (self->backlog.count >= (size_t)wanted || (stop_at_failure && backlog_has_failure(self))))
        return take_list(self, min_size((size_t)wanted, self->backlog.count));
    run_deferred();
    return failed ? NULL : Py_NewRef(Py_None);
}

static int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* Polls without the GIL until something arrives, for at most SPIN_NANOSECONDS. */
static PyObject *cq_spin(CompletionQueue *self, PyObject *argument)
{
    Chunk chunk;
    int count = 0;
    double seconds = PyFloat_AsDouble(argument);
    if (PyErr_Occurred() || require_open(&self->base))
        return NULL;
    if (self->lock.users) { /* other threads wait for the lock: do not starve them */
        Py_BEGIN_ALLOW_THREADS
        sched_yield();
        Py_END_ALLOW_THREADS
        Py_RETURN_NONE;
    }
    hold(&self->base);
    bool locked = lazy_lock(&self->lock, true);
    Py_BEGIN_ALLOW_THREADS
    int64_t end = nanoseconds() + (int64_t)(seconds * 1e9);
    do {
        count = poll_device(self, &chunk, CHUNK);
    } while (!count && nanoseconds() < end);
    Py_END_ALLOW_THREADS
    backlog_add(self, &chunk, count);
    lazy_unlock(&self->lock, locked);
    release(&self->base);
    run_deferred();
    Py_RETURN_NONE;
}

static PyObject *cq_arm(CompletionQueue *self, PyObject *const *args, Py_ssize_t count,
                        PyObject *keywords)
{
    static const Signature signature = {"arm", 0, 1, {ARG_SOLICITED_ONLY}};
    Arguments arguments = {0};
    if (parse_arguments(&signature, args, count, keywords, arguments))
        return NULL;
    PyObject *argument = arguments[ARG_SOLICITED_ONLY];
    int solicited_only = argument ? PyObject_IsTrue(argument) : 0;
    if (solicited_only < 0 || require_open(&self->base))
        return NULL;
    if (!LIKELY(!self->lacks_events))
        return PyObject_CallMethod((PyObject *)self, "_refuse_arming", NULL);
    int code = ibv_req_notify_cq(self->base.handle, solicited_only);
    if (code)
        return raise_verbs_error(error_code(code), "ibv_req_notify_cq", (PyObject *)self), NULL;
    Py_RETURN_NONE;
}

static PyObject *cq_set_size(CompletionQueue *self, PyObject *args)
{
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "n", &size))
        return NULL;
    size_t in_use = self->size - cq_room(self);
    if ((size_t)size < in_use)
        return PyErr_Format(ring.QueueFull,
                            "%S cannot shrink to %zd: %zu completions are outstanding or unpolled",
                            self, size, in_use);
    BacklogEntry *entries = malloc((size_t)size * sizeof *entries);
    if (!entries)
        return PyErr_NoMemory();
    for (size_t i = 0; i < self->backlog.count; i++)
        entries[i] = *backlog_at(self, i);
    if (!self->backlog.entries)
        pthread_mutex_init(&self->lock.mutex, NULL);
    free(self->backlog.entries);
    self->backlog.entries = entries;
    self->backlog.first = 0;
    self->size = (size_t)size;
    Py_RETURN_NONE;
}

static PyObject *cq_describe(CompletionQueue *self, PyObject *args)
{
    int timestamped, hides_sender, has_events;
    if (!PyArg_ParseTuple(args, "ppp", &timestamped, &hides_sender, &has_events))
        return NULL;
    self->timestamped = timestamped;
    self->hides_sender = hides_sender;
    self->lacks_events = !has_events;
    Py_RETURN_NONE;
}

static PyObject *cq_size(CompletionQueue *self, void *Py_UNUSED(closure))
{
    return PyLong_FromSize_t(self->size);
}

static PyObject *cq_ready(CompletionQueue *self, void *Py_UNUSED(closure))
{
    return PyLong_FromSize_t(self->backlog.count);
}

static void cq_dealloc(CompletionQueue *self)
{
    free(self->backlog.entries);
    resource_dealloc(&self->base);
}

static PyMethodDef cq_methods[] = {
    {"poll", METHOD(cq_poll), FAST_WITH_KEYWORDS,
     "poll($self, /, n=64)\n--\n\n"
     "Returns up to `n` completions, failed ones too, without waiting."},
    {"poll_into", METHOD(cq_poll_into), METH_O,
     "poll_into($self, done, /)\n--\n\n"
     "Refills a `Completions` without waiting or making objects, and returns its new length."},
    {"arm", METHOD(cq_arm), FAST_WITH_KEYWORDS,
     "arm($self, /, solicited_only=False)\n--\n\n"
     "Asks for one event on the channel when the next completion arrives.\n\n"
     "Completions that are already there raise none, so poll again after arming."},
    {"_take_all", METHOD(cq_take_all), METH_VARARGS, NULL},
    {"_spin", METHOD(cq_spin), METH_O, NULL},
    {"_describe", METHOD(cq_describe), METH_VARARGS, NULL},
    {"_set_size", METHOD(cq_set_size), METH_VARARGS, NULL},
    {0},
};

static PyGetSetDef cq_properties[] = {
    {"size", (getter)cq_size, NULL, "How many completions it holds.", NULL},
    {"_ready", (getter)cq_ready, NULL, NULL, NULL},
    {0},
};

PyType_Spec cq_spec = {
    .name = "ibpy.verbs._ring.CompletionQueue",
    .basicsize = sizeof(CompletionQueue),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_methods, cq_methods},
            {Py_tp_getset, cq_properties},
            {Py_tp_dealloc, cq_dealloc},
            {0},
        },
};
