/* ibpy.ipoib._packet. Its interface is described in ibpy/ipoib/_packet.pyi. */
#include "datapath.h"

#include <linux/if_tun.h>
#include <string.h>
#include <sys/ioctl.h>

#include "checksum.h"

const struct ring_api *ring;

static const uint8_t *bytes_of(PyObject *object, size_t *length)
{
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(object, &data, &size) < 0)
        return NULL;
    *length = size;
    return (const uint8_t *)data;
}

/* Appends a new reference to a list, which is cleared on failure. */
static void append(PyObject **list, PyObject *item)
{
    if (!item || PyList_Append(*list, item) < 0)
        Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *checksum(PyObject *Py_UNUSED(module), PyObject *argument)
{
    size_t length;
    const uint8_t *data = bytes_of(argument, &length);
    return data ? PyLong_FromLong((uint16_t)~checksum_sum(data, length)) : NULL;
}

static PyObject *one_segment(const struct tx_packet *packet, size_t index)
{
    uint8_t *buffer = PyMem_Malloc(packet->segment_length);
    if (!buffer)
        return PyErr_NoMemory();
    PyObject *bytes =
        PyBytes_FromStringAndSize((char *)buffer, tx_packet_write(packet, index, buffer));
    PyMem_Free(buffer);
    return bytes;
}

static PyObject *segment(PyObject *Py_UNUSED(module), PyObject *argument)
{
    struct tx_packet packet;
    size_t length;
    const uint8_t *read = bytes_of(argument, &length);
    if (!read)
        return NULL;

    size_t count = tx_packet_parse(&packet, read, length) ? packet.segments : 0;
    PyObject *segments = PyList_New(0);
    for (size_t i = 0; segments && i < count; i++)
        append(&segments, one_segment(&packet, i));
    return segments;
}

static PyObject *one_write(const struct rx_packet *run)
{
    struct tun_write tun_write;
    tun_write_prepare(&tun_write, run);
    PyObject *bytes =
        PyBytes_FromStringAndSize(NULL, sizeof(struct offload_header) + run->run_length);
    char *out = bytes ? PyBytes_AsString(bytes) : NULL;
    for (int i = 0; out && i < tun_write.count; out += tun_write.parts[i++].iov_len)
        memcpy(out, tun_write.parts[i].iov_base, tun_write.parts[i].iov_len);
    return bytes;
}

static PyObject *coalesce_packets(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct rx_packet parsed[4 * BATCH];
    PyObject *packets;
    size_t good = 0, length;
    int kinds;

    if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &packets, &kinds))
        return NULL;
    if (PyTuple_Size(packets) > 4 * BATCH)
        return PyErr_Format(PyExc_ValueError, "at most %d packets at a time", 4 * BATCH);
    for (Py_ssize_t i = 0; i < PyTuple_Size(packets); i++) {
        const uint8_t *ip = bytes_of(PyTuple_GetItem(packets, i), &length);
        if (!ip)
            return NULL;
        good += rx_packet_parse(&parsed[good], ip, length, false) == RX_GOOD;
    }

    coalesce(parsed, good, kinds);
    PyObject *writes = PyList_New(0);
    for (size_t i = 0; writes && i < good; i++)
        if (parsed[i].last)
            append(&writes, one_write(&parsed[i]));
    return writes;
}

static PyMethodDef functions[] = {
    {"checksum", checksum, METH_O, NULL},
    {"segment", segment, METH_O, NULL},
    {"coalesce", coalesce_packets, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ibpy.ipoib._packet",
    .m_size = -1,
    .m_methods = functions,
};

/* The reference that this returns is kept for the life of the process. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec)
{
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

/* The numbers of TUN's ioctls differ between processors. */
static int add_constants(PyObject *module)
{
    return PyModule_AddIntMacro(module, COALESCE_TCP) ||
           PyModule_AddIntMacro(module, COALESCE_UDP) || PyModule_AddIntMacro(module, TUNGETIFF) ||
           PyModule_AddIntMacro(module, TUNSETIFF) || PyModule_AddIntMacro(module, TUNSETCARRIER) ||
           PyModule_AddIntMacro(module, TUNSETOFFLOAD) || PyModule_AddIntMacro(module, TUNSETQUEUE);
}

PyMODINIT_FUNC PyInit__packet(void)
{
    PyObject *module = (ring = ring_api_import()) ? PyModule_Create(&definition) : NULL;
    if (module && (add_constants(module) || !(queue_type = add_type(module, &queue_spec)) ||
                   !(hop_type = add_type(module, &hop_spec)) || !add_type(module, &datapath_spec)))
        Py_CLEAR(module);
    return module;
}
