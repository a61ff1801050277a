/* Packets that wait for room on one connected queue, so that the other queues need not wait. */
#pragma once

#include "queue.h"

#include "segment.h"

struct deferred {
    struct deferred *next;
    struct hop *hop;
    size_t segment; /* the first that is unsent */
    struct tx_packet packet;
    uint8_t ip[];
};

/* Copies the packet to the end of its queue's list. False if that is full. */
bool defer(struct hop *, const struct tx_packet *, size_t segment);

/* Frees the packets that have been sent, or all if the queue is closed. Returns how many segments
 * that loses. The caller holds a reference to the queue. */
size_t prune_deferred(struct queue *);
