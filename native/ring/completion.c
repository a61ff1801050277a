/* What the caller sees of completions: one object each, or a reusable array. */
#include "ring.h"

#include <structmember.h>

enum { MAX_COMPLETIONS = 1 << 24 };

typedef struct {
    PyObject_HEAD
    struct ring_completion entry;
} Completion;

static FreeList free_completions;

PyObject *completion_new(const struct ring_completion *entry)
{
    Completion *self = free_list_take(&free_completions);
    if (!self && !(self = PyObject_Malloc(sizeof *self)))
        return PyErr_NoMemory();
    self->entry = *entry;
    return PyObject_Init((PyObject *)self, ring.Completion);
}

static void completion_dealloc(PyObject *self)
{
    if (!free_list_keep(&free_completions, self))
        PyObject_Free(self);
    Py_DECREF((PyObject *)ring.Completion);
}

static PyObject *completion_opcode(Completion *self, void *Py_UNUSED(closure))
{
    return Py_XNewRef(PyTuple_GetItem(ring.Opcode, self->entry.opcode));
}

static PyObject *completion_status(Completion *self, void *Py_UNUSED(closure))
{
    return Py_XNewRef(PyTuple_GetItem(ring.Status, self->entry.status));
}

static PyObject *completion_ok(Completion *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(self->entry.status == IBV_WC_SUCCESS);
}

static PyObject *completion_flag(Completion *self, void *flag)
{
    return PyBool_FromLong(self->entry.flags & (uintptr_t)flag);
}

static PyObject *completion_optional(Completion *self, void *flag)
{
    if (!(self->entry.flags & (uintptr_t)flag))
        Py_RETURN_NONE;
    return PyLong_FromUnsignedLongLong(
        (uintptr_t)flag == RING_WC_TIMESTAMP ? self->entry.timestamp : self->entry.immediate);
}

static PyObject *completion_repr(Completion *self)
{
    return PyUnicode_FromFormat("<Completion wr_id=%llu %S %S byte_len=%u qp_num=0x%x>",
                                self->entry.wr_id, PyTuple_GetItem(ring.Opcode, self->entry.opcode),
                                PyTuple_GetItem(ring.Status, self->entry.status),
                                self->entry.byte_len, self->entry.qp_num);
}

#define FIELD(name, type, doc)                                                                     \
    {                                                                                              \
#name, type, offsetof(Completion, entry.name), READONLY, doc                               \
    }

static PyMemberDef completion_members[] = {
    FIELD(wr_id, T_ULONGLONG, "The number given at the post."),
    FIELD(byte_len, T_UINT, "Bytes moved. A UD receive counts the 40-byte GRH."),
    FIELD(qp_num, T_UINT, "The local QP's number."),
    FIELD(src_qp, T_UINT, "The sending QP's number, for a UD receive."),
    FIELD(slid, T_USHORT, "The sender's LID, for a UD receive on InfiniBand."),
    FIELD(sl, T_UBYTE, "The service level that a UD receive arrived on, on InfiniBand."),
    FIELD(pkey_index, T_USHORT, "The P_Key's index, where an InfiniBand device reports it."),
    {"_path_bits", T_UBYTE, offsetof(Completion, entry.path_bits), READONLY, NULL},
    FIELD(vendor_err, T_UINT, "The device's own code for a failure."),
    {0},
};

static PyGetSetDef completion_properties[] = {
    {"opcode", (getter)completion_opcode, NULL, "What the request was, also if it failed.", NULL},
    {"status", (getter)completion_status, NULL, "How it ended.", NULL},
    {"ok", (getter)completion_ok, NULL, "Whether it succeeded.", NULL},
    {"is_recv", (getter)completion_flag, NULL, "Whether it comes from a receive queue.",
     (void *)RING_WC_RECEIVE},
    {"has_grh", (getter)completion_flag, NULL, "Whether a UD receive's first 40 bytes are valid.",
     (void *)RING_WC_GRH},
    {"immediate", (getter)completion_optional, NULL, "The sender's immediate data, or None.",
     (void *)RING_WC_IMMEDIATE},
    {"invalidated_rkey", (getter)completion_optional, NULL, "The key it revoked, or None.",
     (void *)RING_WC_INVALIDATED},
    {"timestamp", (getter)completion_optional, NULL,
     "The device's clock, on a CQ made with timestamps=True; else None.",
     (void *)RING_WC_TIMESTAMP},
    {0},
};

PyType_Spec completion_spec = {
    .name = "ibpy.Completion",
    .basicsize = sizeof(Completion),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "The outcome of one work request."},
            {Py_tp_members, completion_members},
            {Py_tp_getset, completion_properties},
            {Py_tp_repr, completion_repr},
            {Py_tp_dealloc, completion_dealloc},
            {0},
        },
};

static PyObject *completions_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    Py_ssize_t capacity;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "n:Completions", (char *[]){"capacity", NULL},
                                     &capacity))
        return NULL;
    if (capacity < 1 || capacity > MAX_COMPLETIONS)
        return PyErr_Format(ring.InvalidArgument, "capacity must be from 1 to %d, not %zd",
                            MAX_COMPLETIONS, capacity);
    Completions *self = (Completions *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->capacity = (size_t)capacity;
    if (!(self->entries = PyMem_Calloc(self->capacity, sizeof *self->entries))) {
        Py_DECREF((PyObject *)self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void completions_dealloc(Completions *self)
{
    PyMem_Free(self->entries);
    free_instance((PyObject *)self);
}

static Py_ssize_t completions_length(Completions *self)
{
    return (Py_ssize_t)self->count;
}

static PyObject *completions_item(Completions *self, Py_ssize_t index)
{
    if (index < 0 || (size_t)index >= self->count)
        return PyErr_Format(PyExc_IndexError, "the last poll gave %zu completions", self->count);
    return completion_new(&self->entries[index]);
}

static PyObject *completions_subscript(PyObject *self, PyObject *key)
{
    if (!PySlice_Check(key)) {
        Py_ssize_t index = PyNumber_AsSsize_t(key, PyExc_IndexError);
        return index == -1 && PyErr_Occurred() ? NULL : PySequence_GetItem(self, index);
    }
    PyObject *all = PySequence_List(self), *part = all ? PyObject_GetItem(all, key) : NULL;
    Py_XDECREF(all);
    return part;
}

static PyObject *completions_check(Completions *self, PyObject *Py_UNUSED(unused))
{
    for (size_t i = 0; i < self->count; i++)
        if (self->entries[i].status != IBV_WC_SUCCESS)
            return PyObject_CallFunction(ring.check_completions, "ON", self,
                                         PyLong_FromVoidPtr(self->context));
    Py_RETURN_NONE;
}

static PyObject *completions_repr(Completions *self)
{
    return PyUnicode_FromFormat("<Completions %zu of %zu>", self->count, self->capacity);
}

static PyMethodDef completions_methods[] = {
    {"check", METHOD(completions_check), METH_NOARGS,
     "check($self, /)\n--\n\nRaises CompletionError if any of them failed."},
    {0},
};

static PyMemberDef completions_members[] = {
    {"capacity", T_PYSSIZET, offsetof(Completions, capacity), READONLY, "The most it can hold."},
    {0},
};

PyType_Spec completions_spec = {
    .name = "ibpy.Completions",
    .basicsize = sizeof(Completions),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Completions(capacity)\n--\n\n"
                        "A reusable sequence of completions, refilled by `cq.poll_into`."},
            {Py_tp_new, completions_new},
            {Py_tp_methods, completions_methods},
            {Py_tp_members, completions_members},
            {Py_sq_length, completions_length},
            {Py_sq_item, completions_item},
            {Py_mp_subscript, completions_subscript},
            {Py_tp_iter, PySeqIter_New},
            {Py_tp_repr, completions_repr},
            {Py_tp_dealloc, completions_dealloc},
            {0},
        },
};
