/* Where a datagram goes: an address handle, a QP number and a Q_Key. */
#include "ring.h"

#include <structmember.h>

PyObject *destination_new(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *ah;
    unsigned qp_num, qkey;
    if (!PyArg_ParseTuple(args, "O!II", ring.Resource, &ah, &qp_num, &qkey))
        return NULL;
    Destination *self = (Destination *)PyType_GenericAlloc(ring.Destination, 0);
    if (self) {
        self->ah = (Resource *)Py_NewRef(ah);
        self->qp_num = qp_num;
        self->qkey = qkey;
    }
    return (PyObject *)self;
}

static PyObject *destination_repr(Destination *self)
{
    return PyUnicode_FromFormat("<Destination QP 0x%x, Q_Key 0x%x, through %S>", self->qp_num,
                                self->qkey, self->ah);
}

static int destination_traverse(Destination *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->ah);
    return 0;
}

static void destination_dealloc(Destination *self)
{
    PyObject_GC_UnTrack(self);
    Py_CLEAR(self->ah);
    free_instance((PyObject *)self);
}

static PyMemberDef destination_members[] = {
    {"ah", T_OBJECT, offsetof(Destination, ah), READONLY, "The address handle."},
    {"qp_num", T_UINT, offsetof(Destination, qp_num), READONLY, "The receiving QP's number."},
    {"qkey", T_UINT, offsetof(Destination, qkey), READONLY, "The receiving QP's Q_Key."},
    {0},
};

PyType_Spec destination_spec = {
    .name = "ibpy.Destination",
    .basicsize = sizeof(Destination),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION |
             Py_TPFLAGS_IMMUTABLETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_doc, "Where a datagram goes. `AddressHandle.to` makes one."},
            {Py_tp_members, destination_members},
            {Py_tp_repr, destination_repr},
            {Py_tp_traverse, destination_traverse},
            {Py_tp_dealloc, destination_dealloc},
            {0},
        },
};
