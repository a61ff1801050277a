/* The sending half of a queue pair, and the life of its two work queues. */
#include "ring.h"

static inline PyObject *post_one(QueuePair *self, enum ibv_wr_opcode opcode, Arguments arguments)
{
    Request request;
    Py_buffer inline_view;
    inline_view.obj = NULL;
    request_init(&request);
    bool failed = prepare_send(self, opcode, arguments, &request, &inline_view) ||
                  post_send_requests(self, &request, 1);
    if (inline_view.obj)
        PyBuffer_Release(&inline_view);
    request_clear(&request);
    return failed ? NULL : Py_NewRef(Py_None);
}

HOT __attribute__((noinline)) static PyObject *
post_with_options(QueuePair *self, enum ibv_wr_opcode opcode, const Signature *signature,
                  PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    Arguments arguments = {0};
    return parse_arguments(signature, args, count, keywords, arguments)
               ? NULL
               : post_one(self, opcode, arguments);
}

/* Each has a copy of post_one from which the compiler drops the options, as most calls have none.
 */
#define DEFINE_POST(name, opcode, required, ...)                                                   \
    HOT static PyObject *qp_##name(QueuePair *self, PyObject *const *args, Py_ssize_t count,       \
                                   PyObject *keywords)                                             \
    {                                                                                              \
        static const Signature signature = {#name, required, required + 1, {__VA_ARGS__}};         \
        Arguments arguments = {0};                                                                 \
        return parse_plain_post(&signature, args, count, keywords, arguments)                      \
                   ? post_one(self, opcode, arguments)                                             \
                   : post_with_options(self, opcode, &signature, args, count, keywords);           \
    }

DEFINE_POST(post_send, IBV_WR_SEND, 1, ARG_DATA, ARG_WR_ID, ARG_SIGNALED, ARG_TO, ARG_IMMEDIATE,
            ARG_INVALIDATE, ARG_SOLICITED, ARG_FENCE, ARG_INLINE)
DEFINE_POST(post_write, IBV_WR_RDMA_WRITE, 2, ARG_DATA, ARG_REMOTE, ARG_WR_ID, ARG_SIGNALED,
            ARG_IMMEDIATE, ARG_SOLICITED, ARG_FENCE, ARG_INLINE)
DEFINE_POST(post_read, IBV_WR_RDMA_READ, 2, ARG_LOCAL, ARG_REMOTE, ARG_WR_ID, ARG_SIGNALED,
            ARG_FENCE)
DEFINE_POST(post_fetch_add, IBV_WR_ATOMIC_FETCH_AND_ADD, 3, ARG_LOCAL, ARG_REMOTE, ARG_ADD,
            ARG_WR_ID, ARG_SIGNALED, ARG_FENCE)
DEFINE_POST(post_compare_swap, IBV_WR_ATOMIC_CMP_AND_SWP, 4, ARG_LOCAL, ARG_REMOTE, ARG_COMPARE,
            ARG_SWAP, ARG_WR_ID, ARG_SIGNALED, ARG_FENCE)

/* Binds a window to a piece, or with no piece invalidates `rkey`. The caller holds the window.
 * The request must not, because a bound window in turn holds this QP. */
static PyObject *qp_post_window(QueuePair *self, PyObject *args)
{
    Arguments arguments = {0};
    Resource *window;
    PyObject *target;
    unsigned rkey, access;
    int signaled;
    Request request;
    request_init(&request);
    if (!PyArg_ParseTuple(args, "O!OIIOp", ring.Resource, &window, &target, &rkey, &access,
                          &arguments[ARG_WR_ID], &signaled))
        return NULL;
    Piece *piece = Py_IS_TYPE(target, ring.Piece) ? (Piece *)target : NULL;
    enum ibv_wr_opcode opcode = piece ? IBV_WR_BIND_MW : IBV_WR_LOCAL_INV;
    bool written = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    if (require_opcode(self, opcode) || check_same_pd((Resource *)self, window) ||
        (piece && check_region((Resource *)self, piece->region, written)) ||
        unsigned_argument(arguments, ARG_WR_ID, 64, &request.wr_id))
        return NULL;
    if (piece) {
        request.memory = (PyObject *)piece->region;
        request.send.bind_mw.mw = window->handle;
        request.send.bind_mw.rkey = rkey;
        request.send.bind_mw.bind_info = (struct ibv_mw_bind_info){
            piece->region->base.handle, piece->region->address + piece->offset, piece->length,
            access};
    } else {
        request.send.invalidate_rkey = rkey;
    }
    request.signaled = signaled;
    finish_send(&request, opcode);
    return post_send_requests(self, &request, 1) ? NULL : Py_NewRef(Py_None);
}

static PyObject *qp_send_room(QueuePair *self, void *Py_UNUSED(closure))
{
    Py_ssize_t room = ring_api.send_room((PyObject *)self);
    return room < 0 ? NULL : PyLong_FromSsize_t(room);
}

static WorkQueue *receive_queue(const QueuePair *self)
{
    return self->srq ? self->srq->receives : self->receiver.receives;
}

static void free_queues(QueuePair *self)
{
    if (self->recv_cq)
        queue_remove_recv_cq(receive_queue(self), self->recv_cq);
    queue_free(self->sends);
    queue_free(self->receiver.receives);
    self->sends = self->receiver.receives = NULL;
    self->recv_cq = NULL;
    self->srq = NULL;
    self->can_send = self->receiver.can_receive = false;
}

/* The CQs and the SRQ are borrowed: the Python side holds them until `_free_queues`. */
static PyObject *qp_make_queues(QueuePair *self, PyObject *args)
{
    CompletionQueue *send_cq, *recv_cq;
    PyObject *srq;
    Py_ssize_t send_depth, recv_depth;
    int datagram, reads_by_remote_write;
    if (!PyArg_ParseTuple(args, "O!O!OnniiiIIpp", ring.CompletionQueue, &send_cq,
                          ring.CompletionQueue, &recv_cq, &srq, &send_depth, &recv_depth,
                          &self->max_send_sge, &self->max_read_sge, &self->receiver.max_recv_sge,
                          &self->max_inline, &self->opcodes, &datagram, &reads_by_remote_write))
        return NULL;
    self->datagram = datagram;
    self->reads_by_remote_write = reads_by_remote_write;
    self->srq = PyObject_TypeCheck(srq, ring.Receiver) ? (Receiver *)srq : NULL;
    pthread_mutex_init(&self->lock.mutex, NULL);
    if (!(self->sends = queue_new((size_t)send_depth, send_cq)) ||
        (!self->srq && !(self->receiver.receives = queue_new((size_t)recv_depth, NULL))) ||
        queue_add_recv_cq(receive_queue(self), recv_cq)) {
        free_queues(self);
        return NULL;
    }
    self->recv_cq = recv_cq;
    self->sends->qp = &self->receiver;
    if (!self->srq)
        self->receiver.receives->qp = &self->receiver;
    Py_RETURN_NONE;
}

/* Returns once no post is under way, so that the caller may go on to reset the QP. */
static PyObject *qp_allow(QueuePair *self, PyObject *args)
{
    int can_send, can_receive, failed;
    unsigned long long max_message;
    if (!PyArg_ParseTuple(args, "pppK", &can_send, &can_receive, &failed, &max_message))
        return NULL;
    bool locked = lazy_lock(&self->lock, false);
    self->can_send = can_send && self->sends;
    self->receiver.can_receive = can_receive && self->receiver.receives;
    self->receiver.failed = failed;
    self->max_message = max_message;
    lazy_unlock(&self->lock, locked);
    Py_RETURN_NONE;
}

/* A completion in the device's CQ points at a slot, so it has to come out before the slot goes. */
static int drain_cqs(QueuePair *self)
{
    return self->sends && (cq_fill_backlog(self->sends->send_cq, SIZE_MAX) ||
                           cq_fill_backlog(self->recv_cq, SIZE_MAX));
}

static PyObject *qp_rescue_completions(QueuePair *self, PyObject *Py_UNUSED(unused))
{
    if (drain_cqs(self))
        PyErr_Clear(); /* the CQ is broken, and says so to whoever polls it */
    run_deferred();
    Py_RETURN_NONE;
}

/* Completes whatever a dead connection has left outstanding, as its device should have. */
static PyObject *qp_flush_in_software(QueuePair *self, PyObject *Py_UNUSED(unused))
{
    uint32_t qp_num = ((struct ibv_qp *)self->receiver.base.handle)->qp_num;
    int failed = drain_cqs(self);
    bool locked = lazy_lock(&self->lock, false);
    if (!failed)
        cq_flush_queue(self->sends->send_cq, self->sends, qp_num);
    if (!failed && !self->srq)
        cq_flush_queue(self->recv_cq, self->receiver.receives, qp_num);
    lazy_unlock(&self->lock, locked);
    run_deferred();
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *qp_discard_requests(QueuePair *self, PyObject *Py_UNUSED(unused))
{
    queue_discard(self->sends);
    queue_discard(self->receiver.receives);
    run_deferred();
    Py_RETURN_NONE;
}

static PyObject *qp_free_queues(QueuePair *self, PyObject *Py_UNUSED(unused))
{
    free_queues(self);
    run_deferred();
    Py_RETURN_NONE;
}

static int qp_traverse(QueuePair *self, visitproc visit, void *arg)
{
    int status = queue_traverse(self->sends, visit, arg);
    return status ? status : receiver_traverse(&self->receiver, visit, arg);
}

static PyMethodDef qp_methods[] = {
    {"post_send", METHOD(qp_post_send), FAST_WITH_KEYWORDS,
     "post_send($self, /, data, wr_id=0, *, signaled=True, to=None, immediate=None, "
     "invalidate=None, solicited=False, fence=False, inline=False)\n--\n\n"
     "Sends a piece, any buffer, or a list of them to gather, to the peer's next receive.\n\n"
     "An unregistered buffer is copied before this returns. On UD, `to` is an Endpoint or a\n"
     "Destination. `invalidate` is the key of a window of the peer's to revoke."},
    {"post_write", METHOD(qp_post_write), FAST_WITH_KEYWORDS,
     "post_write($self, /, data, remote, wr_id=0, *, signaled=True, immediate=None, "
     "solicited=False, fence=False, inline=False)\n--\n\n"
     "Writes `data` to the start of `remote`. With `immediate` it also uses up a receive."},
    {"post_read", METHOD(qp_post_read), FAST_WITH_KEYWORDS,
     "post_read($self, /, local, remote, wr_id=0, *, signaled=True, fence=False)\n--\n\n"
     "Fills `local` from the start of `remote`."},
    {"post_fetch_add", METHOD(qp_post_fetch_add), FAST_WITH_KEYWORDS,
     "post_fetch_add($self, /, local, remote, add, wr_id=0, *, signaled=True, fence=False)\n--\n\n"
     "Adds to the 64-bit number at `remote`, and puts its old value in `local`."},
    {"post_compare_swap", METHOD(qp_post_compare_swap), FAST_WITH_KEYWORDS,
     "post_compare_swap($self, /, local, remote, compare, swap, wr_id=0, *, signaled=True, "
     "fence=False)\n--\n\n"
     "Sets the 64-bit number at `remote` to `swap` if it equals `compare`.\n\n"
     "Its old value arrives in `local` either way."},
    {"_post_window", METHOD(qp_post_window), METH_VARARGS, NULL},
    {"_make_queues", METHOD(qp_make_queues), METH_VARARGS, NULL},
    {"_allow", METHOD(qp_allow), METH_VARARGS, NULL},
    {"_rescue_completions", METHOD(qp_rescue_completions), METH_NOARGS, NULL},
    {"_flush_in_software", METHOD(qp_flush_in_software), METH_NOARGS, NULL},
    {"_discard_requests", METHOD(qp_discard_requests), METH_NOARGS, NULL},
    {"_free_queues", METHOD(qp_free_queues), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef qp_properties[] = {
    {"send_room", (getter)qp_send_room, NULL, "How many sends fit now, here and in the CQ.", NULL},
    {0},
};

PyType_Spec qp_spec = {
    .name = "ibpy.verbs._ring.QueuePair",
    .basicsize = sizeof(QueuePair),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_methods, qp_methods},
            {Py_tp_getset, qp_properties},
            {Py_tp_traverse, qp_traverse},
            {Py_tp_dealloc, resource_dealloc},
            {0},
        },
};
