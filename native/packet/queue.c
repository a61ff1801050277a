#include "queue.h"

#include <string.h>
#include <structmember.h>

/* A credit message needs a receive too. Each returns more than a quarter of the window, and counts
 * only once its own receive is posted again, so no more than this many are ever under way. */
enum { CREDIT_RECEIVES = 4 };

enum { MAX_SLOTS = 1 << 16, MAX_SLOT_SIZE = 1 << 17, MAX_INLINE = 128 };

PyTypeObject *queue_type, *hop_type;

void queue_lock(struct queue *queue)
{
    if (pthread_mutex_trylock(&queue->tx_lock)) {
        Py_BEGIN_ALLOW_THREADS
        pthread_mutex_lock(&queue->tx_lock);
        Py_END_ALLOW_THREADS
    }
}

void queue_unlock(struct queue *queue)
{
    pthread_mutex_unlock(&queue->tx_lock);
}

/* A full CQ makes the room seem less than it is, which only frees less. */
static void reclaim(const struct queue *queue, struct byte_ring *bytes, size_t room)
{
    size_t outstanding = Py_MIN(queue->send_slots - Py_MIN(room, queue->send_slots), queue->sent);
    byte_ring_reclaim(bytes, outstanding, (queue->sent - outstanding) % queue->send_slots);
}

Py_ssize_t queue_room(struct queue *queue)
{
    Py_ssize_t room = ring->send_room(queue->qp);
    if (room < 0)
        return -1;
    reclaim(queue, &queue->frames, room);
    if (!queue->connected)
        return room;
    return Py_MIN(Py_MAX(room - QUEUE_CREDIT_SLOTS, 0), (Py_ssize_t)queue->credits);
}

bool queue_claim(struct queue *queue, size_t index, size_t length, size_t *offset)
{
    size_t slot = (queue->sent + index) % queue->send_slots;

    if (!byte_ring_has_room(&queue->frames, length))
        return false;
    *offset = byte_ring_offset(&queue->frames, queue->frames.head);
    queue->frames.oldest_used[slot] = queue->frames.head;
    queue->reads.oldest_used[slot] = queue->last_read;
    byte_ring_advance(&queue->frames, length);
    return true;
}

uint8_t *queue_begin_reading(struct queue *queue, size_t length)
{
    Py_ssize_t room = ring->send_room(queue->qp);
    if (room < 0) {
        PyErr_Clear(); /* the post will meet it again */
        return NULL;
    }
    reclaim(queue, &queue->reads, room);
    if (!byte_ring_has_room(&queue->reads, length))
        return NULL;
    queue->last_read = queue->reads.head;
    return queue_bytes(queue, byte_ring_offset(&queue->reads, queue->last_read));
}

static int post(struct queue *queue, struct ring_send *sends, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        sends[i].wr_id = queue_wr_id(queue, 0);
        sends[i].inlined = sends[i].spans[0].length + sends[i].spans[1].length <= MAX_INLINE;
        sends[i].signaled = i + 1 == count;
    }
    queue->sent += count;
    return ring->post_sends(queue->qp, queue->region, sends, count);
}

int queue_post(struct queue *queue, struct ring_send *sends, size_t count, size_t chain)
{
    if (queue->connected)
        queue->credits -= count;
    for (size_t done = 0; done < count; done += chain)
        if (post(queue, sends + done, Py_MIN(chain, count - done)) < 0)
            return -1;
    return 0;
}

bool queue_credits_due(const struct queue *queue)
{
    return queue->credits_to_return > queue->window / CREDIT_RECEIVES;
}

int queue_return_credits(struct queue *queue)
{
    if (!queue_credits_due(queue))
        return 0;
    Py_ssize_t room = ring->send_room(queue->qp);
    if (room <= 0)
        return room; /* retried at the next send completion */

    size_t slot = queue->sent % queue->send_slots;
    size_t offset = queue->reads.offset + queue->reads.size + slot * FRAME_HEADER_SIZE;
    uint8_t *frame = queue_bytes(queue, offset);
    queue->frames.oldest_used[slot] = queue->frames.head;
    store16(frame, FRAME_CREDIT);
    store16(frame + 2, queue->credits_to_return);
    queue->credits_to_return = 0;
    return post(queue, &(struct ring_send){.spans[0] = {offset, FRAME_HEADER_SIZE}}, 1);
}

static int post_every_receive(struct queue *queue)
{
    struct ring_receive *receives = PyMem_Calloc(queue->receive_slots, sizeof *receives);
    if (!receives) {
        PyErr_NoMemory();
        return -1;
    }
    for (size_t i = 0; i < queue->receive_slots; i++)
        receives[i] = queue_receive(queue, i);
    int result = ring->post_receives(queue->qp, queue->region, receives, queue->receive_slots);
    PyMem_Free(receives);
    return result;
}

static bool within(Py_ssize_t value, Py_ssize_t low, Py_ssize_t high)
{
    return low <= value && value <= high;
}

static PyObject *queue_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {
        "number",     "qp",          "region",     "memory", "slot_size", "receive_slots",
        "send_slots", "frame_bytes", "read_bytes", "qp_num", "gid",       "receives_offered",
        NULL};
    PyObject *qp, *region, *memory;
    Py_ssize_t slot_size, receive_slots, send_slots = 0, frame_bytes = 0, read_bytes = 0;
    Py_ssize_t gid_size = 0, receives_offered = 0;
    unsigned number, qp_num = 0;
    const char *gid = NULL;

    if (!PyArg_ParseTupleAndKeywords(args, keywords, "IOOOnn|nnnIz#n", names, &number, &qp, &region,
                                     &memory, &slot_size, &receive_slots, &send_slots, &frame_bytes,
                                     &read_bytes, &qp_num, &gid, &gid_size, &receives_offered))
        return NULL;
    struct queue *queue = (struct queue *)PyType_GenericAlloc(type, 0);
    if (!queue)
        return NULL;
    pthread_mutex_init(&queue->tx_lock, NULL);
    if (PyObject_GetBuffer(memory, &queue->memory, PyBUF_WRITABLE) < 0)
        goto fail;
    Py_ssize_t size = queue->memory.len;
    if (!within(slot_size, GRH_SIZE, MAX_SLOT_SIZE) || !within(receive_slots, 0, MAX_SLOTS) ||
        !within(send_slots, qp_num ? QUEUE_CREDIT_SLOTS + 1 : 0, MAX_SLOTS) ||
        !within(frame_bytes, qp_num ? slot_size : 0, size) ||
        !within(read_bytes, gid != NULL, size) ||
        receive_slots * slot_size + frame_bytes + read_bytes + send_slots * FRAME_HEADER_SIZE >
            size ||
        (gid ? gid_size != sizeof queue->gid : qp_num && receives_offered <= CREDIT_RECEIVES)) {
        PyErr_SetString(PyExc_ValueError,
                        "a queue needs parts that fit its memory, and a whole GID or a window");
        goto fail;
    }
    uint64_t *positions = PyMem_Calloc(2 * send_slots, sizeof *positions);
    if (!positions) {
        PyErr_NoMemory();
        goto fail;
    }

    size_t start = receive_slots * slot_size;
    queue->frames = (struct byte_ring){start, frame_bytes, .oldest_used = positions};
    queue->reads =
        (struct byte_ring){start + frame_bytes, read_bytes, .oldest_used = positions + send_slots};
    queue->window = receives_offered - CREDIT_RECEIVES;
    queue->number = number;
    queue->qp = Py_NewRef(qp);
    queue->region = Py_NewRef(region);
    queue->slot_size = slot_size;
    queue->send_slots = send_slots;
    queue->receive_slots = receive_slots;
    queue->qp_num = qp_num;
    queue->connected = !gid;
    if (gid)
        memcpy(queue->gid, gid, sizeof queue->gid);
    if (!receive_slots || post_every_receive(queue) == 0)
        return (PyObject *)queue;
fail:
    Py_DECREF(queue);
    return NULL;
}

static void free_instance(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static void queue_dealloc(PyObject *self)
{
    struct queue *queue = (struct queue *)self;
    PyBuffer_Release(&queue->memory);
    PyMem_Free(queue->frames.oldest_used);
    Py_XDECREF(queue->qp);
    Py_XDECREF(queue->region);
    pthread_mutex_destroy(&queue->tx_lock);
    free_instance(self);
}

static PyObject *queue_grant_credits(PyObject *self, PyObject *Py_UNUSED(nothing))
{
    struct queue *queue = (struct queue *)self;
    queue_lock(queue);
    queue->credits_to_return += queue->window;
    int result = queue_return_credits(queue);
    queue_unlock(queue);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef queue_methods[] = {
    {"grant_initial_credits", queue_grant_credits, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef queue_members[] = {
    {"number", T_UINT, offsetof(struct queue, number), READONLY, NULL},
    {"sent", T_ULONGLONG, offsetof(struct queue, sent), READONLY, NULL},
    {"closed", T_BOOL, offsetof(struct queue, closed), 0, NULL},
    {"offloads_checksums", T_BOOL, offsetof(struct queue, offloads_checksums), 0, NULL},
    {0},
};

PyType_Spec queue_spec = {
    .name = "ibpy.ipoib._packet.NetQueue",
    .basicsize = sizeof(struct queue),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = (PyType_Slot[]){{Py_tp_new, queue_new},
                             {Py_tp_dealloc, queue_dealloc},
                             {Py_tp_methods, queue_methods},
                             {Py_tp_members, queue_members},
                             {0}},
};

static PyObject *hop_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"queue", "mtu", "destination", NULL};
    PyObject *destination = NULL;
    struct queue *queue;
    Py_ssize_t mtu;

    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!n|O", names, queue_type, &queue, &mtu,
                                     &destination))
        return NULL;
    if (is_srq(queue) || !within(mtu, IPV4_SIZE, queue->slot_size - FRAME_HEADER_SIZE))
        return PyErr_Format(PyExc_ValueError, "an MTU of %zd does not fit the queue's slots", mtu);
    struct hop *hop = (struct hop *)PyType_GenericAlloc(type, 0);
    if (hop) {
        hop->queue = (struct queue *)Py_NewRef((PyObject *)queue);
        hop->destination = destination == Py_None ? NULL : Py_XNewRef(destination);
        hop->mtu = mtu;
    }
    return (PyObject *)hop;
}

static void hop_dealloc(PyObject *self)
{
    struct hop *hop = (struct hop *)self;
    Py_DECREF(hop->queue);
    Py_XDECREF(hop->destination);
    free_instance(self);
}

static PyMemberDef hop_members[] = {
    {"queue", T_OBJECT, offsetof(struct hop, queue), READONLY, NULL},
    {"destination", T_OBJECT, offsetof(struct hop, destination), READONLY, NULL},
    {"mtu", T_PYSSIZET, offsetof(struct hop, mtu), READONLY, NULL},
    {"packets", T_ULONGLONG, offsetof(struct hop, packets), READONLY, NULL},
    {"closed", T_BOOL, offsetof(struct hop, closed), 0, NULL},
    {0},
};

PyType_Spec hop_spec = {
    .name = "ibpy.ipoib._packet.Hop",
    .basicsize = sizeof(struct hop),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, hop_new}, {Py_tp_dealloc, hop_dealloc}, {Py_tp_members, hop_members}, {0}},
};
