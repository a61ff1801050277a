/* A NetQueue is one queue pair with its TX and RX buffers, or an SRQ with only the latter.
 * A Hop is a destination on a queue. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include "ring/api.h" /* first, for Python.h */

#include "byte_ring.h"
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
    Py_buffer memory; /* the region's: receive slots, `frames`, `reads`, then the credit frames */
    uint32_t number;  /* the upper half of every wr_id */
    size_t slot_size, send_slots, receive_slots;

    /* Sends complete in order, so the queue's room tells which bytes are free.
     * `tx_lock` is held from asking for room until the post. */
    pthread_mutex_t tx_lock;
    struct byte_ring frames; /* what we write: whole frames, or the headers of segments */
    struct byte_ring reads;  /* what TUN writes; only on a datagram queue */
    uint64_t last_read;      /* where the reads begin that are being sent now */
    unsigned long long sent;
    bool closed;

    uint32_t qp_num; /* 0 for an SRQ */
    uint8_t gid[16]; /* of a datagram queue, to recognise our own multicast when it loops back */
    bool offloads_checksums; /* its adapter fills in and checks those of TCP and UDP in IPv4 */

    /* Connected queues: each frame spends a credit, which stands for a receive at the peer. */
    bool connected;
    bool peer_ready; /* the peer's first credits have come */
    size_t window, credits, credits_to_return;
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

static inline uint8_t *queue_bytes(const struct queue *queue, size_t offset)
{
    return (uint8_t *)queue->memory.buf + offset;
}

static inline bool queue_holds(const struct queue *queue, const void *bytes)
{
    return (uintptr_t)bytes - (uintptr_t)queue->memory.buf < (size_t)queue->memory.len;
}

static inline bool is_srq(const struct queue *queue)
{
    return !queue->qp_num;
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

/* These need the lock. Those that return a number give -1, with an exception set, when the ring
 * refuses. */

/* How many frames may be sent now. */
Py_ssize_t queue_room(struct queue *);

/* After `queue_room`: finds `length` bytes for the `index`th of the next sends. */
bool queue_claim(struct queue *, size_t index, size_t length, size_t *offset);

/* Where a datagram queue has `length` bytes for reads from TUN, or NULL. The reads before must all
 * have been posted. Advance `reads` by what is then used. */
uint8_t *queue_begin_reading(struct queue *, size_t length);

/* Posts the sends that were claimed, `chain` at a time. */
int queue_post(struct queue *, struct ring_send *, size_t count, size_t chain);

/* Sends a credit frame, if one is due and there is room. */
int queue_return_credits(struct queue *);
