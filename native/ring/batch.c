/* A chain of requests that is checked once and posted many times. */
#include "ring.h"

typedef struct {
    PyObject_HEAD
    Receiver *queue;
    Chain chain;
    bool receives;
} Batch;

/* A row is (memory, wr_id) for a receive, and goes on with (signaled, inline, to[, remote]). */
static int prepare_row(Batch *self, PyObject *row, int opcode, Request *request)
{
    Arguments arguments = {0};
    if (!PyArg_ParseTuple(row, "OO|OOOO", &arguments[ARG_DATA], &arguments[ARG_WR_ID],
                          &arguments[ARG_SIGNALED], &arguments[ARG_INLINE], &arguments[ARG_TO],
                          &arguments[ARG_REMOTE]))
        return -1;
    arguments[ARG_LOCAL] = arguments[ARG_DATA];
    return self->receives
               ? prepare_receive(self->queue, arguments, request)
               : prepare_send((QueuePair *)self->queue, opcode, arguments, request, NULL);
}

/* new_batch(queue, rows) holds receives; new_batch(qp, rows, wr_opcode) holds sends. */
PyObject *batch_new(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *queue, *rows;
    int opcode = -1;
    PyTypeObject *queue_type = Py_SIZE(args) > 2 ? ring.QueuePair : ring.Receiver;
    if (!PyArg_ParseTuple(args, "O!O!|i", queue_type, &queue, &PyTuple_Type, &rows, &opcode))
        return NULL;
    Batch *self = (Batch *)PyType_GenericAlloc(ring.Batch, 0);
    if (!self)
        return NULL;
    self->queue = (Receiver *)Py_NewRef(queue);
    self->receives = opcode < 0;
    Request *requests = self->chain.requests = PyMem_Calloc((size_t)Py_SIZE(rows), sizeof(Request));
    bool failed = !requests && !PyErr_NoMemory();
    for (Py_ssize_t i = 0; !failed && i < Py_SIZE(rows); i++) {
        request_init(&requests[self->chain.count++]);
        failed = prepare_row(self, PyTuple_GetItem(rows, i), opcode, &requests[i]);
    }
    if (failed)
        Py_CLEAR(self);
    else
        self->chain = (self->receives ? link_receives : link_sends)(requests, self->chain.count);
    return (PyObject *)self;
}

HOT static PyObject *batch_post(Batch *self, PyObject *Py_UNUSED(unused))
{
    int failed = !self->chain.count ? require_open(&self->queue->base)
                 : self->receives   ? post_receives(self->queue, &self->chain)
                                    : post_sends((QueuePair *)self->queue, &self->chain);
    return failed ? NULL : Py_NewRef(Py_None);
}

static Py_ssize_t batch_length(Batch *self)
{
    return (Py_ssize_t)self->chain.count;
}

static PyObject *batch_repr(Batch *self)
{
    return PyUnicode_FromFormat("<Batch of %zu %s for %S>", self->chain.count,
                                self->receives ? "receives" : "sends", self->queue);
}

static int batch_traverse(Batch *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->queue);
    for (size_t i = 0; i < self->chain.count; i++) {
        Py_VISIT(self->chain.requests[i].memory);
        Py_VISIT(self->chain.requests[i].ah);
    }
    return 0;
}

static void batch_dealloc(Batch *self)
{
    PyObject_GC_UnTrack(self);
    for (size_t i = 0; i < self->chain.count; i++)
        request_clear(&self->chain.requests[i]);
    PyMem_Free(self->chain.requests);
    Py_CLEAR(self->queue);
    free_instance((PyObject *)self);
}

static PyMethodDef batch_methods[] = {
    {"post", METHOD(batch_post), METH_NOARGS,
     "post($self, /)\n--\n\nPosts every request as one chain, or none if they do not all fit."},
    {0},
};

PyType_Spec batch_spec = {
    .name = "ibpy.Batch",
    .basicsize = sizeof(Batch),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION |
             Py_TPFLAGS_IMMUTABLETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Requests built once by `batch` or `recv_batch`, to be posted many times."},
            {Py_tp_methods, batch_methods},
            {Py_sq_length, batch_length},
            {Py_tp_repr, batch_repr},
            {Py_tp_traverse, batch_traverse},
            {Py_tp_dealloc, batch_dealloc},
            {0},
        },
};
