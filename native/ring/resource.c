/* Lifetimes. Closing a resource ends its use at once; its `_destroy` method runs when the last
 * hold goes. Children, posted requests and calls in progress all hold what they need, so teardown
 * happens in the right order whoever starts it, and nobody waits for a lock. */
#include "ring.h"

#include <stdlib.h>

unsigned this_process = 1;
size_t deferred_count;

static PyObject **deferred;
static size_t deferred_capacity;
static bool exiting;

static void note_fork(void)
{
    this_process++;
}

int resources_init(void)
{
    return pthread_atfork(NULL, NULL, note_fork) ? (PyErr_NoMemory(), -1) : 0;
}

/* At exit the kernel frees everything, and a frozen daemon thread may hold a lock. */
PyObject *stop_destroying(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    exiting = true;
    Py_RETURN_NONE;
}

int raise_closed(Resource *resource)
{
    if (resource->open_in)
        PyErr_Format(ring.ClosedError,
                     "%S belongs to the parent process; open the device again after a fork",
                     resource);
    else
        PyErr_Format(ring.ClosedError, "%S is closed", resource);
    return -1;
}

/* If the method fails the device may still use the object's memory, so it lives for ever. */
static void call_or_keep_alive(Resource *resource, const char *method)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = NULL;
    bool interrupted = false;
    while (!exiting && !(result = PyObject_CallMethod((PyObject *)resource, method, NULL)) &&
           PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear(); /* there is no caller to raise it in, so it is sent again afterwards */
        interrupted = true;
    }
    if (!result)
        Py_INCREF((PyObject *)resource);
    if (PyErr_Occurred())
        PyErr_WriteUnraisable((PyObject *)resource);
    if (interrupted)
        PyErr_SetInterrupt();
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
}

void defer_decref(PyObject *reference)
{
    if (deferred_count == deferred_capacity) {
        size_t capacity = deferred_capacity ? 2 * deferred_capacity : 64;
        PyObject **grown = realloc(deferred, capacity * sizeof *grown);
        if (!grown)
            return; /* leaking the reference is the safe way to fail */
        deferred = grown;
        deferred_capacity = capacity;
    }
    deferred[deferred_count++] = reference;
}

/* The poll that found the failure must still return its completions, so nothing is raised. */
static void report_failure(Resource *qp)
{
    PyObject *type, *value, *traceback;
    int opcode = qp->failure.opcode, status = qp->failure.status;
    qp->failure.status = 0;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallMethod((PyObject *)qp, "_request_failed", "OO",
                                   PyTuple_GetItem(ring.Opcode, opcode),
                                   PyTuple_GetItem(ring.Status, status)));
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt))
        PyErr_SetInterrupt();
    else if (PyErr_Occurred())
        PyErr_WriteUnraisable((PyObject *)qp);
    PyErr_Restore(type, value, traceback);
}

void run_deferred_slow(void)
{
    while (deferred_count) {
        PyObject *reference = deferred[--deferred_count];
        if (PyObject_TypeCheck(reference, ring.Resource)) {
            Resource *resource = (Resource *)reference;
            if (resource->failure.status && is_open(resource))
                report_failure(resource);
            if (!resource->open_in && !resource->holds && resource->born_in == this_process) {
                resource->born_in = 0;
                call_or_keep_alive(resource, "_destroy");
            }
        }
        Py_DECREF(reference);
    }
}

typedef struct {
    PyObject_HEAD
    Resource *resource;
} Hold;

static PyObject *hold_release(Hold *self, PyObject *Py_UNUSED(unused))
{
    Resource *resource = self->resource;
    if (resource) {
        self->resource = NULL;
        release(resource);
        run_deferred();
    }
    Py_RETURN_NONE;
}

static PyObject *hold_enter(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(self);
}

static int hold_traverse(Hold *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->resource);
    return 0;
}

static void hold_dealloc(Hold *self)
{
    PyObject_GC_UnTrack(self);
    Py_DECREF(hold_release(self, NULL));
    free_instance((PyObject *)self);
}

static PyMethodDef hold_methods[] = {
    {"release", METHOD(hold_release), METH_NOARGS, NULL},
    {"__enter__", hold_enter, METH_NOARGS, NULL},
    {"__exit__", METHOD(hold_release), METH_VARARGS, NULL},
    {0},
};

PyType_Spec hold_spec = {
    .name = "ibpy.verbs._ring.Hold",
    .basicsize = sizeof(Hold),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots =
        (PyType_Slot[]){
            {Py_tp_methods, hold_methods},
            {Py_tp_traverse, hold_traverse},
            {Py_tp_dealloc, hold_dealloc},
            {0},
        },
};

static PyObject *resource_open(Resource *self, PyObject *args)
{
    unsigned long long handle;
    PyObject *pd;
    if (!PyArg_ParseTuple(args, "KO", &handle, &pd))
        return NULL;
    if (self->pd)
        return PyErr_Format(PyExc_TypeError, "%S cannot be initialised twice", self);
    self->handle = (void *)(uintptr_t)handle;
    self->pd = Py_NewRef(pd);
    self->open_in = self->born_in = this_process;
    Py_RETURN_NONE;
}

static PyObject *resource_hold(Resource *self, PyObject *Py_UNUSED(unused))
{
    /* Allocating can run a finalizer that closes `self`, so it comes before the check. */
    Hold *new_hold = (Hold *)PyType_GenericAlloc(ring.Hold, 0);
    if (!new_hold || require_open(self)) {
        Py_XDECREF((PyObject *)new_hold);
        return NULL;
    }
    hold(self);
    new_hold->resource = self;
    return (PyObject *)new_hold;
}

static PyObject *resource_shut(Resource *self, PyObject *Py_UNUSED(unused))
{
    Hold *last_hold = (Hold *)PyType_GenericAlloc(ring.Hold, 0);
    if (!last_hold)
        return NULL;
    if (!is_open(self)) {
        Py_DECREF((PyObject *)last_hold);
        Py_RETURN_NONE;
    }
    hold(self);
    last_hold->resource = self;
    self->open_in = 0;
    return (PyObject *)last_hold;
}

static PyObject *resource_closed(Resource *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(!is_open(self));
}

static void resource_finalize(Resource *self)
{
    if (is_open(self))
        call_or_keep_alive(self, "close");
}

int resource_traverse(Resource *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->pd);
    return 0;
}

void resource_dealloc(Resource *self)
{
    PyObject_GC_UnTrack(self);
    Py_CLEAR(self->pd);
    free_instance((PyObject *)self);
}

static PyMethodDef resource_methods[] = {
    {"_open", METHOD(resource_open), METH_VARARGS, NULL},
    {"_hold", METHOD(resource_hold), METH_NOARGS, NULL},
    {"_shut", METHOD(resource_shut), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef resource_properties[] = {
    {"closed", (getter)resource_closed, NULL, "Whether it can no longer be used.", NULL},
    {0},
};

PyType_Spec resource_spec = {
    .name = "ibpy.verbs._ring.Resource",
    .basicsize = sizeof(Resource),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_methods, resource_methods},
            {Py_tp_getset, resource_properties},
            {Py_tp_finalize, resource_finalize},
            {Py_tp_traverse, resource_traverse},
            {Py_tp_dealloc, resource_dealloc},
            {0},
        },
};
