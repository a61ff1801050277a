/* The base of RemoteRegion: the three numbers that a one-sided request reads, and slicing. */
#include "ring.h"

#include <structmember.h>

static PyObject *remote_of(PyTypeObject *type, uint64_t address, uint64_t length, uint32_t rkey)
{
    Remote *remote = (Remote *)PyType_GenericAlloc(type, 0);
    if (remote) {
        remote->address = address;
        remote->length = length;
        remote->rkey = rkey;
    }
    return (PyObject *)remote;
}

/* RemoteRegion has checked the ranges. */
static PyObject *remote_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    unsigned long long address, length;
    unsigned rkey;
    if (!PyArg_ParseTuple(args, "KKI", &address, &length, &rkey))
        return NULL;
    return remote_of(type, address, length, rkey);
}

static PyObject *remote_slice(Remote *self, PyObject *slice)
{
    uint64_t offset, length;
    if (unpack_slice(slice, self->length, &offset, &length))
        return NULL;
    return remote_of(Py_TYPE((PyObject *)self), self->address + offset, length, self->rkey);
}

static Py_ssize_t remote_length(Remote *self)
{
    return clamped_length(self->length);
}

static PyMemberDef remote_members[] = {
    {"address", T_ULONGLONG, offsetof(Remote, address), READONLY, NULL},
    {"length", T_ULONGLONG, offsetof(Remote, length), READONLY, NULL},
    {"rkey", T_UINT, offsetof(Remote, rkey), READONLY, NULL},
    {0},
};

PyType_Spec remote_spec = {
    .name = "ibpy.verbs._ring.Remote",
    .basicsize = sizeof(Remote),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, remote_new},
            {Py_tp_members, remote_members},
            {Py_mp_subscript, remote_slice},
            {Py_mp_length, remote_length},
            {Py_tp_dealloc, free_instance},
            {0},
        },
};
