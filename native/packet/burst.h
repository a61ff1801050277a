/* Frames for one queue, planned with the GIL and the queue's lock held, and written without the
 * GIL. Each holds a reference to its hop. */
#pragma once

#include "datapath.h"

struct burst {
    struct queue *queue;
    size_t room, count, bytes;
    struct frame {
        const struct tx_packet *packet;
        size_t segment;
        struct hop *hop;
        bool in_place; /* the device takes its payload from where TUN put it */
    } frames[BATCH];
    struct ring_send sends[BATCH];
};

/* Takes the queue's lock. A queue that has failed has no room. */
int burst_begin(struct datapath *, struct burst *, struct queue *);

/* Adds segments from `*segment` on while there is room, and says whether the packet is finished. */
bool burst_add(struct burst *, const struct tx_packet *, size_t *segment, struct hop *);

/* Adds a frame that is complete already, if there is room. */
bool burst_add_frame(struct burst *, const void *frame, size_t length, struct hop *);

/* Writes and posts the frames, and gives up the lock and the references. */
int burst_end(struct datapath *, struct burst *, size_t chain);
