/* The module ibpy.verbs._ring. */
#include "ring.h"

#include <string.h>

struct ring_globals ring;

void free_instance(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

int raise_verbs_error(int code, const char *verb, PyObject *subject)
{
    PyObject *message = PyUnicode_FromFormat("%s failed on %S: %s", verb, subject, strerror(code));
    PyObject *error = message ? PyObject_CallFunction(ring.VerbsError, "iN", code, message) : NULL;
    if (error) {
        PyErr_SetObject(ring.VerbsError, error);
        Py_DECREF(error);
    }
    return -1;
}

static int import_from_python(void)
{
    const struct {
        PyObject **place;
        const char *module, *name;
    } names[] = {
        {&ring.ClosedError, "ibpy._errors", "ClosedError"},
        {&ring.InvalidArgument, "ibpy._errors", "InvalidArgument"},
        {&ring.ProtectionError, "ibpy._errors", "ProtectionError"},
        {&ring.QueueFull, "ibpy._errors", "QueueFull"},
        {&ring.VerbsError, "ibpy._errors", "VerbsError"},
        {&ring.Opcode, "ibpy.verbs._enums", "OPCODE_BY_CODE"},
        {&ring.Status, "ibpy.verbs._enums", "STATUS_BY_CODE"},
        {&ring.check_completions, "ibpy.verbs._failures", "check_completions"},
    };
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        PyObject *module = PyImport_ImportModule(names[i].module);
        *names[i].place = module ? PyObject_GetAttrString(module, names[i].name) : NULL;
        Py_XDECREF(module);
        if (!*names[i].place)
            return -1;
    }
    return 0;
}

static int add_types(PyObject *module)
{
    const struct {
        PyTypeObject **place, **base;
        PyType_Spec *spec;
    } types[] = {
        {&ring.Resource, NULL, &resource_spec},
        {&ring.Hold, NULL, &hold_spec},
        {&ring.Region, &ring.Resource, &region_spec},
        {&ring.Piece, NULL, &piece_spec},
        {&ring.Remote, NULL, &remote_spec},
        {&ring.Destination, NULL, &destination_spec},
        {&ring.CompletionQueue, &ring.Resource, &cq_spec},
        {&ring.Completion, NULL, &completion_spec},
        {&ring.Completions, NULL, &completions_spec},
        {&ring.Receiver, &ring.Resource, &receiver_spec},
        {&ring.QueuePair, &ring.Receiver, &qp_spec},
        {&ring.Batch, NULL, &batch_spec},
    };
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        PyObject *base = types[i].base ? (PyObject *)*types[i].base : NULL;
        *types[i].place = (PyTypeObject *)PyType_FromSpecWithBases(types[i].spec, base);
        if (!*types[i].place || PyModule_AddType(module, *types[i].place))
            return -1;
    }
    return 0;
}

static int add_api(PyObject *module)
{
    PyObject *capsule = PyCapsule_New((void *)&ring_api, "ibpy.ring_api", NULL);
    int status = PyModule_AddObjectRef(module, "_api", capsule);
    Py_XDECREF(capsule);
    return status;
}

/* CPython calls a C method by its fastest way only on an instance of the very class that owns the
 * method. So this decorator makes a class the owner of the public ones that it inherits. */
static PyObject *own_hot_methods(PyObject *Py_UNUSED(module), PyObject *class)
{
    PyTypeObject *bases[] = {ring.CompletionQueue, ring.Receiver, ring.QueuePair};
    for (size_t i = 0; i < sizeof bases / sizeof *bases; i++) {
        if (!PyType_Check(class) || !PyType_IsSubtype((PyTypeObject *)class, bases[i]))
            continue;
        for (PyMethodDef *def = PyType_GetSlot(bases[i], Py_tp_methods); def->ml_name; def++) {
            if (def->ml_name[0] == '_')
                continue;
            PyObject *method = PyDescr_NewMethod((PyTypeObject *)class, def);
            int failed = !method || PyObject_SetAttrString(class, def->ml_name, method);
            Py_XDECREF(method);
            if (failed)
                return NULL;
        }
    }
    return Py_NewRef(class);
}

static PyMethodDef functions[] = {
    {"own_hot_methods", own_hot_methods, METH_O, NULL},
    {"new_batch", batch_new, METH_VARARGS, NULL},
    {"new_destination", destination_new, METH_VARARGS, NULL},
    {"stop_destroying", stop_destroying, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ibpy.verbs._ring",
    .m_doc = "Posting and polling, with every request tracked.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__ring(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && (resources_init() || arguments_init() || import_from_python() ||
                   add_types(module) || add_api(module)))
        Py_CLEAR(module);
    return module;
}
