/* Turns the arguments of a post into a work request, refusing what could not succeed. */
#include "ring.h"

#include <endian.h>
#include <string.h>

enum { ATOMIC_SIZE = 8 };

static const uint8_t COMPLETES_AS[] = {
    [IBV_WR_SEND] = IBV_WC_SEND,
    [IBV_WR_SEND_WITH_IMM] = IBV_WC_SEND,
    [IBV_WR_SEND_WITH_INV] = IBV_WC_SEND,
    [IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
    [IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
    [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
    [IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
    [IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
    [IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV,
    [IBV_WR_BIND_MW] = IBV_WC_BIND_MW,
};

static inline bool given(PyObject *argument)
{
    return argument && argument != Py_None;
}

void request_init(Request *request)
{
    request->flags = 0;
    request->send.imm_data = 0;
    memset(&request->send.wr, 0, sizeof request->send.wr);
    request->sges = request->own_sges;
    request->sge_count = 0;
    request->wr_id = request->length = 0;
    request->memory = NULL;
    request->ah = NULL;
    request->signaled = true;
}

void request_clear(Request *request)
{
    if (request->sges != request->own_sges)
        PyMem_Free(request->sges);
    request->sges = request->own_sges;
    Py_CLEAR(request->memory);
    Py_CLEAR(request->ah);
}

void finish_send(Request *request, enum ibv_wr_opcode opcode)
{
    request->send.opcode = opcode;
    request->send.sg_list = request->sges;
    request->send.num_sge = request->sge_count;
    request->opcode = COMPLETES_AS[opcode];
}

void finish_receive(Request *request)
{
    request->receive.sg_list = request->sges;
    request->receive.num_sge = request->sge_count;
    request->opcode = IBV_WC_RECV;
}

int check_same_pd(Resource *queue, Resource *used)
{
    if (LIKELY(used->pd == queue->pd))
        return 0;
    if (require_open(used))
        return -1;
    PyErr_Format(ring.ProtectionError,
                 "%S is in %S, but %S is in %S; make both from one protection domain", used,
                 used->pd, queue, queue->pd);
    return -1;
}

int check_region(Resource *queue, Region *region, bool written)
{
    if (check_same_pd(queue, &region->base))
        return -1;
    if (LIKELY(!written || region->writable))
        return 0;
    PyErr_Format(ring.ProtectionError,
                 "the device may not write to %S; register a writable buffer with "
                 "Access.LOCAL_WRITE",
                 region);
    return -1;
}

static int add_sge(Request *request, uint64_t address, uint64_t length, uint32_t lkey)
{
    if (length > INT32_MAX + 1ull) {
        PyErr_Format(ring.InvalidArgument,
                     "a request moves at most 2 GiB, not %llu bytes; split it into several",
                     length);
        return -1;
    }
    request->sges[request->sge_count++] = (struct ibv_sge){address, (uint32_t)length, lkey};
    request->length += length;
    return 0;
}

static inline bool is_registered(PyObject *item)
{
    return Py_IS_TYPE(item, ring.Piece) || PyObject_TypeCheck(item, ring.Region);
}

/* Adds a piece or a whole region, and returns a reference to the region. */
static PyObject *add_registered(Resource *queue, Request *request, PyObject *item, bool written)
{
    Piece *piece = LIKELY(Py_IS_TYPE(item, ring.Piece)) ? (Piece *)item : NULL;
    Region *region = piece ? piece->region : (Region *)item;
    if (request->flags & IBV_SEND_INLINE && !region->mapped)
        return PyErr_Format(ring.ProtectionError,
                            "%S is not a Python buffer, so it cannot be sent inline", region);
    if (check_region(queue, region, written) ||
        add_sge(request, region->address + (piece ? piece->offset : 0),
                piece ? piece->length : region->length, region->lkey))
        return NULL;
    return Py_NewRef((PyObject *)region);
}

/* The same for any buffer, of which it adds a copy unless it is registered. */
static PyObject *add_memory(Resource *queue, Request *request, PyObject *item, bool written)
{
    if (is_registered(item))
        return add_registered(queue, request, item, written);
    if (written)
        return PyErr_Format(PyExc_TypeError,
                            "the device can write only to registered memory, not to %.80R; "
                            "pass a slice of pd.register(buffer) or pd.alloc(size)",
                            Py_TYPE(item));
    PyObject *copy = PyObject_CallMethod((PyObject *)queue, "_stage", "(O)", item);
    PyObject *region = copy ? add_memory(queue, request, copy, false) : NULL;
    Py_XDECREF(copy);
    return region;
}

static int add_memory_list(Resource *queue, Request *request, PyObject *items, bool written,
                           int max, const char *limit_name)
{
    Py_ssize_t count = Py_SIZE(items);
    if (count > max) {
        PyErr_Format(ring.InvalidArgument,
                     "the request has %zd pieces, but %S takes at most %d; create it with a "
                     "larger %s",
                     count, queue, max, limit_name);
        return -1;
    }
    if ((size_t)count > sizeof request->own_sges / sizeof *request->own_sges) {
        struct ibv_sge *sges = PyMem_Malloc((size_t)count * sizeof *sges);
        if (!sges)
            return PyErr_NoMemory(), -1;
        request->sges = sges;
    }
    if (!(request->memory = PyTuple_New(count)))
        return -1;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *region = add_memory(queue, request, PyTuple_GetItem(items, i), written);
        if (!region || PyTuple_SetItem(request->memory, i, region))
            return -1;
    }
    return 0;
}

__attribute__((noinline)) static int set_any_memory(Resource *queue, Request *request,
                                                    PyObject *data, bool written, int max,
                                                    const char *limit_name)
{
    if (!PyList_Check(data) && !PyTuple_Check(data))
        return (request->memory = add_memory(queue, request, data, written)) ? 0 : -1;
    PyObject *items = PySequence_Tuple(data); /* a list could change under us */
    int status = items ? add_memory_list(queue, request, items, written, max, limit_name) : -1;
    Py_XDECREF(items);
    return status;
}

static int set_memory(Resource *queue, Request *request, PyObject *data, bool written, int max,
                      const char *limit_name)
{
    if (!LIKELY(Py_IS_TYPE(data, ring.Piece)))
        return set_any_memory(queue, request, data, written, max, limit_name);
    return (request->memory = add_registered(queue, request, data, written)) ? 0 : -1;
}

static Region *region_of_sge(const Request *request, int index)
{
    PyObject *memory = request->memory;
    return (Region *)(PyTuple_CheckExact(memory) ? PyTuple_GetItem(memory, index) : memory);
}

COLD static int use_read_sink_keys(Request *request)
{
    for (int i = 0; i < request->sge_count; i++) {
        PyObject *key =
            PyObject_CallMethod((PyObject *)region_of_sge(request, i), "_read_sink_key", NULL);
        if (!key)
            return -1;
        request->sges[i].lkey = (uint32_t)PyLong_AsUnsignedLong(key);
        Py_DECREF(key);
    }
    return 0;
}

static int refuse_displaced(Receiver *receiver, const Request *request)
{
    for (int i = 0; i < request->sge_count; i++) {
        if (!region_of_sge(request, i)->displaced)
            continue;
        PyErr_Format(ring.ProtectionError,
                     "the driver of %S copies short messages with the CPU, which cannot reach the "
                     "dma-buf or zero-based %S; set MLX5_SCATTER_TO_CQE=0 in the environment, or "
                     "have the peer write to it",
                     receiver, region_of_sge(request, i));
        return -1;
    }
    return 0;
}

/* In a receive, mlx4 and mlx5's SRQs pass a length of 0 to hardware that reads it as 2 GiB. */
static inline void drop_empty_sges(Request *request)
{
    int kept = 0;
    for (int i = 0; i < request->sge_count; i++)
        if (request->sges[i].length)
            request->sges[kept++] = request->sges[i];
    request->sge_count = kept;
}

/* A small buffer needs no key: the device copies it at the post. */
static bool try_inline(QueuePair *qp, Request *request, PyObject *data, Py_buffer *inline_view)
{
    if (is_registered(data) || !PyObject_CheckBuffer(data))
        return false;
    if (PyObject_GetBuffer(data, inline_view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) {
        PyErr_Clear(); /* not contiguous, so it has to be copied anyway */
        return false;
    }
    bool may_hold_objects =
        inline_view->format && strchr(inline_view->format, 'O'); /* _stage checks properly */
    if (!qp->max_inline || inline_view->len > qp->max_inline || may_hold_objects) {
        PyBuffer_Release(inline_view);
        return false;
    }
    request->flags |= IBV_SEND_INLINE;
    return add_sge(request, (uintptr_t)inline_view->buf, (uint64_t)inline_view->len, 0) == 0;
}

static int read_remote(PyObject *argument, uint64_t needed, uint64_t *address, uint32_t *rkey)
{
    if (!PyObject_TypeCheck(argument, ring.Remote)) {
        PyErr_Format(PyExc_TypeError,
                     "remote must be a RemoteRegion such as mr.remote[i:j], not %.80R", argument);
        return -1;
    }
    const Remote *remote = (Remote *)argument;
    if (needed > remote->length) {
        PyErr_Format(ring.InvalidArgument,
                     "the local side has %llu bytes, but the remote side only %llu; slice them to "
                     "match",
                     needed, remote->length);
        return -1;
    }
    *address = remote->address;
    *rkey = remote->rkey;
    return 0;
}

static int set_atomic(Request *request, Arguments arguments)
{
    typeof(request->send.wr.atomic) *atomic = &request->send.wr.atomic;
    if (request->length != ATOMIC_SIZE || request->sge_count != 1) {
        PyErr_Format(ring.InvalidArgument, "an atomic needs one local piece of 8 bytes, not %llu",
                     request->length);
        return -1;
    }
    if (read_remote(arguments[ARG_REMOTE], ATOMIC_SIZE, &atomic->remote_addr, &atomic->rkey))
        return -1;
    if (atomic->remote_addr % ATOMIC_SIZE) {
        PyErr_Format(ring.InvalidArgument,
                     "an atomic needs a remote address that is a multiple of 8, not %p",
                     (void *)(uintptr_t)atomic->remote_addr);
        return -1;
    }
    return unsigned_argument(arguments, ARG_ADD, 64, &atomic->compare_add) ||
           unsigned_argument(arguments, ARG_COMPARE, 64, &atomic->compare_add) ||
           unsigned_argument(arguments, ARG_SWAP, 64, &atomic->swap);
}

/* The request borrows the address handle. */
int set_destination(QueuePair *qp, Request *request, Destination *destination)
{
    if (check_same_pd((Resource *)qp, destination->ah))
        return -1;
    request->send.wr.ud.ah = destination->ah->handle;
    request->send.wr.ud.remote_qpn = destination->qp_num;
    request->send.wr.ud.remote_qkey = destination->qkey;
    request->ah = destination->ah;
    return 0;
}

static int resolve_destination(QueuePair *qp, Request *request, PyObject *to)
{
    PyObject *found = to && qp->datagram && Py_IS_TYPE(to, ring.Destination)
                          ? Py_NewRef(to)
                          : PyObject_CallMethod((PyObject *)qp, "_destination_for_post", "(O)",
                                                to ? to : Py_None);
    if (!found)
        return -1;
    int status = Py_IS_TYPE(found, ring.Destination)
                     ? set_destination(qp, request, (Destination *)found)
                     : (PyErr_BadArgument(), -1);
    Py_XINCREF((PyObject *)request->ah);
    Py_DECREF(found);
    return status;
}

static int set_flag(Request *request, PyObject *argument, unsigned flag)
{
    int on = argument ? PyObject_IsTrue(argument) : 0;
    if (on > 0)
        request->flags |= flag;
    return on < 0;
}

static int set_options(Request *request, Arguments arguments)
{
    int signaled = arguments[ARG_SIGNALED] ? PyObject_IsTrue(arguments[ARG_SIGNALED]) : 1;
    request->signaled = signaled;
    return signaled < 0 || unsigned_argument(arguments, ARG_WR_ID, 64, &request->wr_id) ||
           set_flag(request, arguments[ARG_SOLICITED], IBV_SEND_SOLICITED) ||
           set_flag(request, arguments[ARG_FENCE], IBV_SEND_FENCE) ||
           set_flag(request, arguments[ARG_INLINE], IBV_SEND_INLINE);
}

/* Immediate data and a key to invalidate share one field, and each has opcodes of its own. */
static int set_extra_word(Request *request, Arguments arguments, enum ibv_wr_opcode *opcode)
{
    bool immediate = given(arguments[ARG_IMMEDIATE]), invalidate = given(arguments[ARG_INVALIDATE]);
    uint64_t word = 0;
    if (LIKELY(!immediate && !invalidate))
        return 0;
    if (immediate && invalidate) {
        PyErr_SetString(ring.InvalidArgument, "a send takes immediate= or invalidate=, not both");
        return -1;
    }
    if (unsigned_argument(arguments, immediate ? ARG_IMMEDIATE : ARG_INVALIDATE, 32, &word))
        return -1;
    if (immediate) {
        request->send.imm_data = htobe32((uint32_t)word);
        *opcode = *opcode == IBV_WR_SEND ? IBV_WR_SEND_WITH_IMM : IBV_WR_RDMA_WRITE_WITH_IMM;
    } else {
        request->send.invalidate_rkey = (uint32_t)word;
        *opcode = IBV_WR_SEND_WITH_INV;
    }
    return 0;
}

int require_opcode(QueuePair *qp, enum ibv_wr_opcode opcode)
{
    if (LIKELY(qp->opcodes & 1u << opcode))
        return 0;
    Py_XDECREF(PyObject_CallMethod((PyObject *)qp, "_refuse_opcode", "i", opcode));
    return -1;
}

int prepare_send(QueuePair *qp, enum ibv_wr_opcode opcode, Arguments arguments, Request *request,
                 Py_buffer *inline_view)
{
    bool atomic = opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    bool written = atomic || opcode == IBV_WR_RDMA_READ;
    PyObject *data = arguments[written ? ARG_LOCAL : ARG_DATA];
    if (require_open((Resource *)qp) || set_options(request, arguments) ||
        set_extra_word(request, arguments, &opcode) || require_opcode(qp, opcode))
        return -1;

    if ((written || !inline_view || !try_inline(qp, request, data, inline_view)) &&
        set_memory((Resource *)qp, request, data, written, qp->max_send_sge, "max_send_sge"))
        return -1;
    if (opcode == IBV_WR_RDMA_READ && request->sge_count > qp->max_read_sge) {
        PyErr_Format(ring.InvalidArgument,
                     "the read has %d pieces, but the device of %S fills at most %d; post a read "
                     "for each",
                     request->sge_count, qp, qp->max_read_sge);
        return -1;
    }
    if (opcode == IBV_WR_RDMA_READ && qp->reads_by_remote_write && use_read_sink_keys(request))
        return -1;
    if (request->flags & IBV_SEND_INLINE && request->length > qp->max_inline) {
        PyErr_Format(ring.InvalidArgument,
                     "%S sends at most %u bytes inline, not %llu; create it with a larger "
                     "max_inline_data",
                     qp, qp->max_inline, request->length);
        return -1;
    }

    if (atomic && set_atomic(request, arguments))
        return -1;
    if (!atomic && arguments[ARG_REMOTE] &&
        read_remote(arguments[ARG_REMOTE], request->length, &request->send.wr.rdma.remote_addr,
                    &request->send.wr.rdma.rkey))
        return -1;
    if ((qp->datagram || given(arguments[ARG_TO])) &&
        resolve_destination(qp, request, arguments[ARG_TO]))
        return -1;
    finish_send(request, opcode);
    return 0;
}

int prepare_receive(Receiver *receiver, Arguments arguments, Request *request)
{
    if (require_open(&receiver->base) ||
        unsigned_argument(arguments, ARG_WR_ID, 64, &request->wr_id) ||
        set_memory(&receiver->base, request, arguments[ARG_LOCAL], true, receiver->max_recv_sge,
                   receiver->shared ? "max_sge" : "max_recv_sge"))
        return -1;
    if (receiver->copies_with_cpu && refuse_displaced(receiver, request))
        return -1;
    if (!LIKELY(request->sge_count == 1 && request->length) && !receiver->needs_empty_sges)
        drop_empty_sges(request);
    finish_receive(request);
    return 0;
}
