/* A Lane is one queue pair with its buffers. A Hop is a destination on a lane. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include "ring/api.h"
#include "wire.h"

#include <pthread.h>

extern const struct ring_api *ring;
extern PyTypeObject *lane_type, *hop_type;
extern PyType_Spec lane_spec, hop_spec;

/* Send queue entries that data leaves free, so that credits can always go back. */
enum { LANE_CREDIT_SLOTS = 4 };

/* The GIL guards every field. */
struct lane {
    PyObject_HEAD
    PyObject *qp;
    PyObject *region;
    Py_buffer memory; /* the region's bytes: the send slots, then the receive slots */
    uint32_t number;  /* the upper half of every wr_id */
    size_t slot_size, send_slots, receive_slots;

    /* Sends complete in order and slots are used in order, so a slot is free whenever the queue
     * has room. `sending` is held from asking for room until the post. */
    pthread_mutex_t sending;
    unsigned long long sent;
    bool lossy; /* when full, drop rather than hold up the other lanes */
    bool closed;

    /* Datagram lanes: how to know our own multicast when it comes back. */
    uint32_t qp_num;
    uint8_t gid[16];

    /* Connected lanes: a frame may be sent only into a receive that the peer has promised. */
    bool connected;
    bool greeted; /* the peer's first credits have come */
    size_t credits, owed;
};

struct hop {
    PyObject_HEAD
    struct lane *lane;
    PyObject *destination; /* NULL on a connected lane */
    Py_ssize_t mtu;
    unsigned long long packets;
    bool closed;
};

static inline uint8_t *lane_slot(const struct lane *lane, size_t slot)
{
    return (uint8_t *)lane->memory.buf + slot * lane->slot_size;
}

static inline uint64_t lane_wr_id(const struct lane *lane, size_t slot)
{
    return (uint64_t)lane->number << 32 | slot;
}

static inline struct ring_receive lane_receive(const struct lane *lane, size_t slot)
{
    return (struct ring_receive){lane_wr_id(lane, slot), {slot * lane->slot_size, lane->slot_size}};
}

/* Whether enough receives were posted again to be worth a message. */
bool lane_owes_credits(const struct lane *);

void lane_lock(struct lane *);
void lane_unlock(struct lane *);

/* These three need the lock, and return -1 with an exception set when the ring refuses. */

/* How many frames may be sent now. */
Py_ssize_t lane_room(struct lane *);

/* Posts the frames that lie in the next `count` send slots, `chain` at a time. */
int lane_post(struct lane *, struct ring_send *, size_t count, size_t chain);

/* Sends the credits that are owed, if any are and there is room. */
int lane_return_credits(struct lane *);
