#include "datapath.h"

#include <structmember.h>

static PyObject *take_exception(void)
{
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return exception;
}

int datapath_fail_queue(struct datapath *path, struct queue *queue, int status)
{
    if (queue->closed) {
        PyErr_Clear();
        return 0;
    }
    queue->closed = true;
    PyObject *cause = status ? PyLong_FromLong(status) : take_exception();
    return discard_result(PyObject_CallMethod(path->upcalls, "queue_failed", "ON", queue, cause));
}

int datapath_tap(struct datapath *path, const uint8_t *frame, size_t length, PyObject *hop)
{
    if (!path->tap)
        return 0;
    return discard_result(PyObject_CallFunction(path->tap, "y#O", frame, (Py_ssize_t)length, hop));
}

int datapath_wake_channels(struct datapath *path)
{
    for (size_t i = 0; i < path->channel_count; i++) {
        if (!path->channels[i].needs_wakeup)
            continue;
        path->channels[i].needs_wakeup = false;
        if (discard_result(PyObject_CallMethod(path->upcalls, "wake", "n", (Py_ssize_t)i)) < 0)
            return -1;
    }
    return 0;
}

static int make_channels(struct datapath *path, PyObject *descriptors)
{
    Py_ssize_t count = PyTuple_Size(descriptors);
    if (!count || !(path->channels = PyMem_Calloc(count, sizeof *path->channels))) {
        PyErr_SetString(PyExc_ValueError,
                        "a datapath needs at least one channel, and memory for it");
        return -1;
    }
    path->channel_count = count;
    for (Py_ssize_t i = 0; i < count; i++)
        if ((path->channels[i].tun = PyObject_AsFileDescriptor(PyTuple_GetItem(descriptors, i))) <
            0)
            return -1;
    return 0;
}

static void clear_channel(struct channel *channel)
{
    Py_XDECREF((PyObject *)channel->datagrams);
    Py_XDECREF((PyObject *)channel->backlog.owner);
    for (struct batch *batch; (batch = channel->first_received); batch_free(batch))
        channel->first_received = batch->next;
}

static PyObject *datapath_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"tun", "channels", "upcalls", "coalescing", "tap", "dhcp", NULL};
    PyObject *channels, *upcalls, *tap = Py_None;
    int tun, coalescing, dhcp = false;

    if (!PyArg_ParseTupleAndKeywords(args, keywords, "iO!Oi|Op", names, &tun, &PyTuple_Type,
                                     &channels, &upcalls, &coalescing, &tap, &dhcp))
        return NULL;
    struct datapath *path = (struct datapath *)PyType_GenericAlloc(type, 0);
    if (!path)
        return NULL;
    path->tun = tun;
    path->coalescing = coalescing;
    path->dhcp = dhcp;
    path->upcalls = Py_NewRef(upcalls);
    path->tap = tap == Py_None ? NULL : Py_NewRef(tap);
    if (!(path->hops = PyDict_New()) || !(path->queues = PyDict_New()) ||
        !(path->on_srq = PyDict_New()) || make_channels(path, channels) < 0)
        Py_CLEAR(path);
    return (PyObject *)path;
}

/* No field changes after creation, so a cycle is always broken at another of its members. */
static int datapath_traverse(PyObject *self, visitproc visit, void *arg)
{
    struct datapath *path = (struct datapath *)self;
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(path->hops);
    Py_VISIT(path->queues);
    Py_VISIT(path->on_srq);
    Py_VISIT(path->upcalls);
    Py_VISIT(path->tap);
    return 0;
}

static void datapath_dealloc(PyObject *self)
{
    struct datapath *path = (struct datapath *)self;
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_XDECREF(path->hops);
    Py_XDECREF(path->queues);
    Py_XDECREF(path->on_srq);
    Py_XDECREF(path->upcalls);
    Py_XDECREF(path->tap);
    for (struct queue *queue; (queue = path->congested); Py_DECREF(queue)) {
        path->congested = queue->next_congested;
        queue->closed = true;
        prune_deferred(queue);
    }
    for (size_t i = 0; i < path->channel_count; i++)
        clear_channel(&path->channels[i]);
    PyMem_Free(path->channels);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyObject *datapath_counters(PyObject *self, PyObject *Py_UNUSED(nothing))
{
    const struct counters *counters = &((struct datapath *)self)->counters;
#define FORMAT(name) "sK"
#define ITEM(name) , #name, counters->name
    return Py_BuildValue("{" COUNTERS(FORMAT) "}" COUNTERS(ITEM));
}

static PyObject *datapath_send_datagrams_on(PyObject *self, PyObject *args)
{
    struct datapath *path = (struct datapath *)self;
    struct queue *queue = NULL;
    Py_ssize_t index;

    if (!PyArg_ParseTuple(args, "n|O!", &index, queue_type, &queue))
        return NULL;
    if ((size_t)index >= path->channel_count || (queue && queue->connected))
        return PyErr_Format(PyExc_ValueError, "that needs a channel and a datagram queue");
    struct queue *old = path->channels[index].datagrams;
    path->channels[index].datagrams = (struct queue *)Py_XNewRef((PyObject *)queue);
    Py_XDECREF((PyObject *)old);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"transmit", (PyCFunction)(void (*)(void))datapath_transmit, METH_FASTCALL, NULL},
    {"send_datagrams_on", datapath_send_datagrams_on, METH_VARARGS, NULL},
    {"complete", datapath_complete, METH_O, NULL},
    {"send", datapath_send, METH_VARARGS, NULL},
    {"send_frame", datapath_send_frame, METH_VARARGS, NULL},
    {"counters", datapath_counters, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"hops", T_OBJECT, offsetof(struct datapath, hops), READONLY, NULL},
    {"queues", T_OBJECT, offsetof(struct datapath, queues), READONLY, NULL},
    {"on_srq", T_OBJECT, offsetof(struct datapath, on_srq), READONLY, NULL},
    {0},
};

PyType_Spec datapath_spec = {
    .name = "ibpy.ipoib._packet.Datapath",
    .basicsize = sizeof(struct datapath),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){{Py_tp_new, datapath_new},
                             {Py_tp_dealloc, datapath_dealloc},
                             {Py_tp_traverse, datapath_traverse},
                             {Py_tp_methods, methods},
                             {Py_tp_members, members},
                             {0}},
};
