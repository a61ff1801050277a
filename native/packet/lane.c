#include "lane.h"

#include <string.h>
#include <structmember.h>

/* A credit message needs a receive too. Each returns more than a quarter of the window, and counts
 * only once its own receive is posted again, so no more than this many are ever under way. */
enum { CREDIT_RECEIVES = 4 };

enum { MOST_SLOTS = 1 << 16, LONGEST_SLOT = 1 << 17, LONGEST_INLINE = 128 };

PyTypeObject *lane_type, *hop_type;

void lane_lock(struct lane *lane)
{
    if (pthread_mutex_trylock(&lane->sending)) {
        Py_BEGIN_ALLOW_THREADS
        pthread_mutex_lock(&lane->sending);
        Py_END_ALLOW_THREADS
    }
}

void lane_unlock(struct lane *lane)
{
    pthread_mutex_unlock(&lane->sending);
}

Py_ssize_t lane_room(struct lane *lane)
{
    Py_ssize_t room = ring->send_room(lane->qp);
    if (room < 0)
        return -1;
    room = Py_MIN(room, (Py_ssize_t)lane->send_slots);
    if (!lane->connected)
        return room;
    return Py_MIN(Py_MAX(room - LANE_CREDIT_SLOTS, 0), (Py_ssize_t)lane->credits);
}

static int post(struct lane *lane, struct ring_send *sends, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        size_t slot = (lane->sent + i) % lane->send_slots;
        sends[i].wr_id = lane_wr_id(lane, slot);
        sends[i].spans[0].offset = slot * lane->slot_size;
        sends[i].inlined = sends[i].spans[0].length <= LONGEST_INLINE;
        sends[i].signaled = i + 1 == count;
    }
    lane->sent += count;
    return ring->post_sends(lane->qp, lane->region, sends, count);
}

int lane_post(struct lane *lane, struct ring_send *sends, size_t count, size_t chain)
{
    if (lane->connected)
        lane->credits -= count;
    for (size_t done = 0; done < count; done += chain)
        if (post(lane, sends + done, Py_MIN(chain, count - done)) < 0)
            return -1;
    return 0;
}

static size_t window(const struct lane *lane)
{
    return lane->receive_slots - CREDIT_RECEIVES;
}

bool lane_owes_credits(const struct lane *lane)
{
    return lane->owed > window(lane) / CREDIT_RECEIVES;
}

int lane_return_credits(struct lane *lane)
{
    if (!lane_owes_credits(lane))
        return 0;
    Py_ssize_t room = ring->send_room(lane->qp);
    if (room <= 0)
        return room; /* the next send completion brings us back */

    uint8_t *frame = lane_slot(lane, lane->sent % lane->send_slots);
    store16(frame, FRAME_CREDIT);
    store16(frame + 2, lane->owed);
    lane->owed = 0;
    return post(lane, &(struct ring_send){.spans[0].length = FRAME_HEADER_SIZE}, 1);
}

static int post_every_receive(struct lane *lane)
{
    struct ring_receive *receives = PyMem_Calloc(lane->receive_slots, sizeof *receives);
    if (!receives) {
        PyErr_NoMemory();
        return -1;
    }
    for (size_t i = 0; i < lane->receive_slots; i++)
        receives[i] = lane_receive(lane, lane->send_slots + i);
    int result = ring->post_receives(lane->qp, lane->region, receives, lane->receive_slots);
    PyMem_Free(receives);
    return result;
}

static bool within(Py_ssize_t value, Py_ssize_t low, Py_ssize_t high)
{
    return low <= value && value <= high;
}

static PyObject *lane_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"number",    "qp",         "region",        "memory",
                            "slot_size", "send_slots", "receive_slots", "qp_num",
                            "gid",       NULL};
    PyObject *qp, *region, *memory;
    Py_ssize_t slot_size, send_slots, receive_slots, gid_size = 0;
    unsigned number, qp_num = 0;
    const char *gid = NULL;

    if (!PyArg_ParseTupleAndKeywords(args, keywords, "IOOOnnn|Iz#", names, &number, &qp, &region,
                                     &memory, &slot_size, &send_slots, &receive_slots, &qp_num,
                                     &gid, &gid_size))
        return NULL;
    struct lane *lane = (struct lane *)PyType_GenericAlloc(type, 0);
    if (!lane)
        return NULL;
    pthread_mutex_init(&lane->sending, NULL);
    if (PyObject_GetBuffer(memory, &lane->memory, PyBUF_WRITABLE) < 0)
        goto fail;
    if (!within(slot_size, GRH_SIZE, LONGEST_SLOT) ||
        !within(send_slots, LANE_CREDIT_SLOTS + 1, MOST_SLOTS) ||
        !within(receive_slots, CREDIT_RECEIVES + 1, MOST_SLOTS) ||
        (send_slots + receive_slots) * slot_size > lane->memory.len ||
        (gid && gid_size != sizeof lane->gid)) {
        PyErr_SetString(PyExc_ValueError,
                        "a lane needs slots that fit its memory, and a whole GID");
        goto fail;
    }

    lane->number = number;
    lane->qp = Py_NewRef(qp);
    lane->region = Py_NewRef(region);
    lane->slot_size = slot_size;
    lane->send_slots = send_slots;
    lane->receive_slots = receive_slots;
    lane->qp_num = qp_num;
    lane->connected = !gid;
    if (gid)
        memcpy(lane->gid, gid, sizeof lane->gid);
    if (post_every_receive(lane) == 0)
        return (PyObject *)lane;
fail:
    Py_DECREF(lane);
    return NULL;
}

static void free_instance(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static void lane_dealloc(PyObject *self)
{
    struct lane *lane = (struct lane *)self;
    PyBuffer_Release(&lane->memory);
    Py_XDECREF(lane->qp);
    Py_XDECREF(lane->region);
    pthread_mutex_destroy(&lane->sending);
    free_instance(self);
}

static PyObject *lane_greet(PyObject *self, PyObject *Py_UNUSED(nothing))
{
    struct lane *lane = (struct lane *)self;
    lane_lock(lane);
    lane->owed += window(lane);
    int result = lane_return_credits(lane);
    lane_unlock(lane);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef lane_methods[] = {
    {"greet", lane_greet, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef lane_members[] = {
    {"number", T_UINT, offsetof(struct lane, number), READONLY, NULL},
    {"connected", T_BOOL, offsetof(struct lane, connected), READONLY, NULL},
    {"sent", T_ULONGLONG, offsetof(struct lane, sent), READONLY, NULL},
    {"lossy", T_BOOL, offsetof(struct lane, lossy), 0, NULL},
    {"closed", T_BOOL, offsetof(struct lane, closed), 0, NULL},
    {0},
};

PyType_Spec lane_spec = {
    .name = "ibpy.ipoib._packet.Lane",
    .basicsize = sizeof(struct lane),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE,
    .slots = (PyType_Slot[]){{Py_tp_new, lane_new},
                             {Py_tp_dealloc, lane_dealloc},
                             {Py_tp_methods, lane_methods},
                             {Py_tp_members, lane_members},
                             {0}},
};

static PyObject *hop_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"lane", "mtu", "destination", NULL};
    PyObject *destination = NULL;
    struct lane *lane;
    Py_ssize_t mtu;

    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!n|O", names, lane_type, &lane, &mtu,
                                     &destination))
        return NULL;
    if (!within(mtu, IPV4_SIZE, lane->slot_size - FRAME_HEADER_SIZE))
        return PyErr_Format(PyExc_ValueError, "an MTU of %zd does not fit the lane's slots", mtu);
    struct hop *hop = (struct hop *)PyType_GenericAlloc(type, 0);
    if (hop) {
        hop->lane = (struct lane *)Py_NewRef((PyObject *)lane);
        hop->destination = destination == Py_None ? NULL : Py_XNewRef(destination);
        hop->mtu = mtu;
    }
    return (PyObject *)hop;
}

static void hop_dealloc(PyObject *self)
{
    struct hop *hop = (struct hop *)self;
    Py_DECREF(hop->lane);
    Py_XDECREF(hop->destination);
    free_instance(self);
}

static PyMemberDef hop_members[] = {
    {"lane", T_OBJECT, offsetof(struct hop, lane), READONLY, NULL},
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
