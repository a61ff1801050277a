/* Registered regions, and the pieces of them that requests name. */
#include "ring.h"

#include <structmember.h>

static FreeList free_pieces;

static int is_open_ended(PyObject *slice)
{
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("stop")))
        return -1;
    PyObject *stop = PyObject_GetAttr(slice, name);
    int none = stop ? stop == Py_None : -1;
    Py_XDECREF(stop);
    return none;
}

/* Python's slicing, except that a bound outside the bytes is an error and is never clipped. */
int unpack_slice(PyObject *slice, uint64_t size, uint64_t *offset, uint64_t *length)
{
    Py_ssize_t start, stop, step, end = clamped_length(size);
    if (!PySlice_Check(slice)) {
        PyErr_Format(PyExc_TypeError,
                     "a region takes a slice such as [0:64], not %R; for its bytes, index .view",
                     slice);
        return -1;
    }
    if (PySlice_Unpack(slice, &start, &stop, &step))
        return -1;
    if (step != 1) {
        PyErr_SetString(ring.InvalidArgument, "a slice of a region cannot have a step");
        return -1;
    }
    int open_ended = stop == PY_SSIZE_T_MAX ? is_open_ended(slice) : 0;
    if (open_ended < 0)
        return -1;
    Py_ssize_t first = start < 0 ? start + end : start;
    Py_ssize_t last = open_ended ? end : stop < 0 ? stop + end : stop;
    if (first < 0 || first > last || last > end) {
        PyErr_Format(PyExc_IndexError, "[%zd:%zd] does not lie within these %zd bytes", start,
                     open_ended ? end : stop, end);
        return -1;
    }
    *offset = (uint64_t)first;
    *length = (uint64_t)(last - first);
    return 0;
}

static PyObject *piece_of(Region *region, uint64_t base, uint64_t size, PyObject *slice)
{
    uint64_t offset, length;
    if (unpack_slice(slice, size, &offset, &length) || require_open(&region->base))
        return NULL;
    Piece *piece = free_list_take(&free_pieces);
    if (piece)
        PyObject_Init((PyObject *)piece, ring.Piece);
    else if (!(piece = PyObject_GC_New(Piece, ring.Piece)))
        return NULL;
    piece->region = (Region *)Py_NewRef((PyObject *)region);
    piece->offset = base + offset;
    piece->length = length;
    PyObject_GC_Track(piece);
    return (PyObject *)piece;
}

static PyObject *region_describe(Region *self, PyObject *args)
{
    int writable, mapped, displaced = false;
    if (!PyArg_ParseTuple(args, "KKIpp|p", &self->address, &self->length, &self->lkey, &writable,
                          &mapped, &displaced))
        return NULL;
    self->writable = writable;
    self->mapped = mapped;
    self->displaced = displaced;
    Py_RETURN_NONE;
}

HOT static PyObject *region_slice(Region *self, PyObject *slice)
{
    return piece_of(self, 0, self->length, slice);
}

static Py_ssize_t region_length(Region *self)
{
    return clamped_length(self->length);
}

static PyMethodDef region_methods[] = {
    {"_describe", METHOD(region_describe), METH_VARARGS, NULL},
    {0},
};

static PyMemberDef region_members[] = {
    {"address", T_ULONGLONG, offsetof(Region, address), READONLY, "Where the device sees it."},
    {"lkey", T_UINT, offsetof(Region, lkey), READONLY, "The key for local access."},
    {0},
};

PyType_Spec region_spec = {
    .name = "ibpy.verbs._ring.Region",
    .basicsize = sizeof(Region),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_methods, region_methods},
            {Py_tp_members, region_members},
            {Py_mp_subscript, region_slice},
            {Py_mp_length, region_length},
            {Py_tp_dealloc, resource_dealloc},
            {0},
        },
};

static PyObject *piece_slice(Piece *self, PyObject *slice)
{
    return piece_of(self->region, self->offset, self->length, slice);
}

static Py_ssize_t piece_length(Piece *self)
{
    return (Py_ssize_t)self->length;
}

static PyObject *piece_cut_from(Piece *self, void *attribute)
{
    PyObject *whole = PyObject_GetAttrString((PyObject *)self->region, attribute);
    PyObject *part = whole ? PySequence_GetSlice(whole, (Py_ssize_t)self->offset,
                                                 (Py_ssize_t)(self->offset + self->length))
                           : NULL;
    Py_XDECREF(whole);
    return part;
}

static PyObject *piece_repr(Piece *self)
{
    return PyUnicode_FromFormat("<Piece [%llu:%llu] of %S>", self->offset,
                                self->offset + self->length, self->region);
}

static int piece_traverse(Piece *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->region);
    return 0;
}

static void piece_dealloc(Piece *self)
{
    PyObject_GC_UnTrack(self);
    Py_DECREF((PyObject *)self->region);
    if (!free_list_keep(&free_pieces, self))
        PyObject_GC_Del(self);
    Py_DECREF((PyObject *)ring.Piece);
}

static PyMemberDef piece_members[] = {
    {"region", T_OBJECT, offsetof(Piece, region), READONLY, "The region that it is part of."},
    {"offset", T_ULONGLONG, offsetof(Piece, offset), READONLY, "Where it starts in its region."},
    {0},
};

static PyGetSetDef piece_properties[] = {
    {"view", (getter)piece_cut_from, NULL, "Its bytes, as a memoryview.", "view"},
    {"remote", (getter)piece_cut_from, NULL, "The same bytes, for a peer to aim at.", "remote"},
    {0},
};

PyType_Spec piece_spec = {
    .name = "ibpy.Piece",
    .basicsize = sizeof(Piece),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION |
             Py_TPFLAGS_IMMUTABLETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "A run of bytes in a memory region, made by slicing it: `mr[i:j]`."},
            {Py_tp_members, piece_members},
            {Py_tp_getset, piece_properties},
            {Py_mp_subscript, piece_slice},
            {Py_mp_length, piece_length},
            {Py_tp_repr, piece_repr},
            {Py_tp_traverse, piece_traverse},
            {Py_tp_dealloc, piece_dealloc},
            {0},
        },
};
