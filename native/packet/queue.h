/* A NetQueue is one queue pair with its TX and RX buffers. A Hop is a destination on a queue. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include "ring/api.h"
#include "wire.h"

#include <pthread.h>

extern const struct ring_api *ring;
extern PyTypeObject *queue_type, *hop_type;
extern PyType_Spec queue_spec, hop_spec;

/* Send queue entries that data leaves free, so that credits can always go back. */
enum { QUEUE_CREDIT_SLOTS = 4 };

/* The GIL guards every field. */
struct queue {
    PyObject_HEAD
    PyObject *qp;
    PyObject *region;
    Py_buffer memory; /* the region's bytes: the send slots, then the receive slots */
    uint32_t number;  /* the upper half of every wr_id */
    size_t slot_size, send_slots, receive_slots;

    /* Sends complete in order and slots are used in order, so a slot is free whenever the queue
     * has room. `tx_lock` is held from asking for room until the post. */
    pthread_mutex_t tx_lock;
    unsigned long long sent;
    bool closed;

    /* Datagram queues: to recognise our own multicast when it loops back. */
    uint32_t qp_num;
    uint8_t gid[16];

    /* Connected queues: each frame spends a credit, which stands for a receive at the peer. */
    bool connected;
    bool peer_ready; /* the peer's first credits have come */
    size_t credits, credits_to_return;
    struct deferred *deferred, *last_deferred; /* see defer.h */
    size_t deferred_bytes;
    struct queue *next_congested;
};

struct hop {
    PyObject_HEAD
    struct queue *queue;
    PyObject *destination; /* NULL on a connected queue */
    Py_ssize_t mtu;
    unsigned long long packets;
    bool closed;
};

static inline uint8_t *queue_slot(const struct queue *queue, size_t slot)
{
    return (uint8_t *)queue->memory.buf + slot * queue->slot_size;
}

static inline uint64_t queue_wr_id(const struct queue *queue, size_t slot)
{
    return (uint64_t)queue->number << 32 | slot;
}

static inline struct ring_receive queue_receive(const struct queue *queue, size_t slot)
{
    return (struct ring_receive){queue_wr_id(queue, slot),
                                 {slot * queue->slot_size, queue->slot_size}};
}

/* Whether enough receives were posted again to be worth a credit frame. */
bool queue_credits_due(const struct queue *);

void queue_lock(struct queue *);
void queue_unlock(struct queue *);

/* These three need the lock, and return -1 with an exception set when the ring refuses. */

/* How many frames may be sent now. */
Py_ssize_t queue_room(struct queue *);

/* Posts the frames that lie in the next `count` send slots, `chain` at a time. */
int queue_post(struct queue *, struct ring_send *, size_t count, size_t chain);

/* Sends a credit frame, if one is due and there is room. */
int queue_return_credits(struct queue *);
