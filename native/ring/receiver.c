/* The receiving half, which a QP and an SRQ have in common. */
#include "ring.h"

HOT static PyObject *receiver_post_recv(Receiver *self, PyObject *const *args, Py_ssize_t count,
                                        PyObject *keywords)
{
    static const Signature signature = {"post_recv", 1, 2, {ARG_LOCAL, ARG_WR_ID}};
    Arguments arguments = {0};
    Request request;
    request_init(&request);
    bool failed = parse_arguments(&signature, args, count, keywords, arguments) ||
                  prepare_receive(self, arguments, &request) ||
                  post_receive_requests(self, &request, 1);
    request_clear(&request);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *receiver_make_shared_queue(Receiver *self, PyObject *args)
{
    Py_ssize_t depth;
    if (!PyArg_ParseTuple(args, "ni", &depth, &self->max_recv_sge) ||
        !(self->receives = queue_new((size_t)depth, NULL)))
        return NULL;
    self->shared = self->can_receive = true;
    Py_RETURN_NONE;
}

/* Called once its queues are made. */
static PyObject *receiver_describe(Receiver *self, PyObject *args)
{
    int has_src_qp, has_lids, copies_with_cpu, needs_empty_sges;
    if (!PyArg_ParseTuple(args, "pppp", &has_src_qp, &has_lids, &copies_with_cpu,
                          &needs_empty_sges))
        return NULL;
    if (self->receives) {
        self->receives->has_src_qp = has_src_qp;
        self->receives->has_lids = has_lids;
    }
    self->copies_with_cpu = copies_with_cpu;
    self->needs_empty_sges = needs_empty_sges;
    Py_RETURN_NONE;
}

static PyObject *receiver_free_shared_queue(Receiver *self, PyObject *Py_UNUSED(unused))
{
    queue_free(self->receives);
    self->receives = NULL;
    self->can_receive = false;
    run_deferred();
    Py_RETURN_NONE;
}

int receiver_traverse(Receiver *self, visitproc visit, void *arg)
{
    int status = queue_traverse(self->receives, visit, arg);
    return status ? status : resource_traverse(&self->base, visit, arg);
}

static PyMethodDef receiver_methods[] = {
    {"post_recv", METHOD(receiver_post_recv), FAST_WITH_KEYWORDS,
     "post_recv($self, /, local, wr_id=0)\n--\n\n"
     "Offers a piece, or a list of pieces to scatter into, for one incoming message."},
    {"_make_shared_queue", METHOD(receiver_make_shared_queue), METH_VARARGS, NULL},
    {"_describe_receives", METHOD(receiver_describe), METH_VARARGS, NULL},
    {"_free_shared_queue", METHOD(receiver_free_shared_queue), METH_NOARGS, NULL},
    {0},
};

PyType_Spec receiver_spec = {
    .name = "ibpy.verbs._ring.Receiver",
    .basicsize = sizeof(Receiver),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_methods, receiver_methods},
            {Py_tp_traverse, receiver_traverse},
            {Py_tp_dealloc, resource_dealloc},
            {0},
        },
};
