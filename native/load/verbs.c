/* Load straight on a queue pair, from and into regions that are cut into equal slots. */
#include "load.h"

#include <string.h>

#include "ring/api.h"

static const struct ring_api *ring;

int verbs_init(void)
{
    return (ring = ring_api_import()) ? 0 : -1;
}

struct slots {
    PyObject *region;
    Py_buffer memory;
    Py_ssize_t size;
    unsigned grh; /* bytes before a received packet */
};

static bool slots_hold(const struct slots *slots, uint64_t slot, size_t bytes)
{
    if (slots->size > 0 && bytes <= (size_t)slots->size &&
        slot < (uint64_t)(slots->memory.len / slots->size))
        return true;
    PyErr_SetString(PyExc_ValueError, "a packet lies outside its slot");
    return false;
}

struct burst {
    unsigned long long position; /* how many were ever posted; slots are used in turn */
    unsigned long long sequence;
    unsigned stream;
    size_t size;
    Py_ssize_t count, chain;
};

static Py_ssize_t post_burst(PyObject *qp, PyObject *to, const struct slots *slots, struct burst b)
{
    Py_ssize_t room = ring->send_room(qp);
    if (room < 0 || !slots_hold(slots, 0, b.size))
        return -1;
    Py_ssize_t count = Py_MIN(Py_MIN(b.count, room), BURST), chain = Py_MAX(b.chain, 1);
    struct ring_send sends[BURST];

    PyThreadState *thread = count > 1 ? PyEval_SaveThread() : NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        size_t offset = (b.position + i) % (slots->memory.len / slots->size) * slots->size;
        uint8_t *packet = (uint8_t *)slots->memory.buf + offset;
        struct header header = header_for(b.stream, b.sequence + i, b.size);
        memcpy(packet, &header, sizeof header);
        memcpy(packet + sizeof header, pattern_at(b.sequence + i), b.size - sizeof header);
        sends[i] = (struct ring_send){
            .spans = {{offset, b.size}},
            .destination = to == Py_None ? NULL : to,
            .signaled = (i + 1) % chain == 0 || i + 1 == count,
        };
    }
    if (thread)
        PyEval_RestoreThread(thread);

    for (Py_ssize_t i = 0; i < count; i += chain)
        if (ring->post_sends(qp, slots->region, sends + i, Py_MIN(chain, count - i)))
            return -1;
    return count;
}

static PyObject *post(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *qp, *to;
    struct slots slots;
    struct burst b;
    if (!PyArg_ParseTuple(arguments, "OO(Ow*n)KIKO&nn", &qp, &to, &slots.region, &slots.memory,
                          &slots.size, &b.position, &b.stream, &b.sequence, as_packet_size, &b.size,
                          &b.count, &b.chain))
        return NULL;
    Py_ssize_t count = post_burst(qp, to, &slots, b);
    PyBuffer_Release(&slots.memory);
    return count < 0 ? NULL : PyLong_FromSsize_t(count);
}

/* Checks up to BURST completions' packets, lists those of other streams, and posts slots again.
 * Returns how many were receives. */
static int receive_burst(PyObject *qp, const struct slots *slots, struct rx_stats *stats,
                         const struct ring_completion *done, size_t count, PyObject *others)
{
    struct ring_receive receives[BURST];
    struct header headers[BURST];
    uint32_t sizes[BURST];
    size_t received = 0, foreign = 0;
    for (size_t i = 0; i < count; i++) {
        if (!(done[i].flags & RING_WC_RECEIVE))
            continue;
        if (!slots_hold(slots, done[i].wr_id, done[i].byte_len))
            return -1;
        sizes[received] = Py_MAX(done[i].byte_len, slots->grh) - slots->grh;
        receives[received++] =
            (struct ring_receive){done[i].wr_id, {done[i].wr_id * slots->size, slots->size}};
    }
    if (!received)
        return 0;

    PyThreadState *thread = PyEval_SaveThread();
    uint64_t now = now_ns();
    for (size_t i = 0; i < received; i++) {
        const uint8_t *packet = (uint8_t *)slots->memory.buf + receives[i].span.offset + slots->grh;
        foreign += count_packet(stats, packet, sizes[i], now, &headers[foreign]);
    }
    PyEval_RestoreThread(thread);

    for (size_t i = 0; i < foreign; i++) {
        PyObject *item =
            Py_BuildValue("IK", headers[i].stream, (unsigned long long)headers[i].sequence);
        int failed = !item || PyList_Append(others, item);
        Py_XDECREF(item);
        if (failed)
            return -1;
    }
    return ring->post_receives(qp, slots->region, receives, received) ? -1 : (int)received;
}

static PyObject *receive(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *batch, *qp;
    struct slots slots;
    struct rx_stats *stats;
    if (!PyArg_ParseTuple(arguments, "OO(Ow*n)IO&", &batch, &qp, &slots.region, &slots.memory,
                          &slots.size, &slots.grh, as_stats, &stats))
        return NULL;
    size_t count = 0;
    const struct ring_completion *done = ring->completions(batch, &count);
    PyObject *others = done ? PyList_New(0) : NULL;
    int received = 0;
    for (size_t i = 0; others && i < count; i += BURST) {
        int more = receive_burst(qp, &slots, stats, done + i, Py_MIN(count - i, BURST), others);
        if (more < 0)
            Py_CLEAR(others);
        received += more;
    }
    PyBuffer_Release(&slots.memory);
    return others ? Py_BuildValue("iN", received, others) : NULL;
}

PyMethodDef verbs_methods[] = {
    {"post", post, METH_VARARGS, NULL},
    {"receive", receive, METH_VARARGS, NULL},
    {0},
};
