/* A Datapath moves batches between a TUN device and any number of NetQueues. It decides nothing:
 * Python fills its dicts, and gets an upcall for whatever needs a decision.
 * The Python side of all this is described in ibpy/ipoib/_packet.pyi. */
#pragma once

#include "queue.h"

#include "coalesce.h"
#include "defer.h"
#include "segment.h"

#define COUNTERS(X)                                                                                \
    X(tx_packets)                                                                                  \
    X(tx_bytes)                                                                                    \
    X(rx_packets)                                                                                  \
    X(rx_bytes)                                                                                    \
    X(tx_checksums_offloaded)                                                                      \
    X(rx_checksums_offloaded)                                                                      \
    X(tun_reads)                                                                                   \
    X(tun_writes)                                                                                  \
    X(drop_runt)                                                                                   \
    X(drop_bad_header)                                                                             \
    X(drop_bad_length)                                                                             \
    X(drop_bad_checksum)                                                                           \
    X(drop_bad_offload)                                                                            \
    X(drop_refused_by_host)                                                                        \
    X(drop_send_queue_full)                                                                        \
    X(drop_send_failed)

struct counters {
#define FIELD(name) unsigned long long name;
    COUNTERS(FIELD)
#undef FIELD
};

enum { BATCH = 64, BACKLOG_SIZE = 3 * TUN_MAX_READ };

/* Packets read from TUN and not yet sent. They wait here while the datagram queue is full. */
struct backlog {
    struct tx_packet packets[BATCH];
    size_t count;
    size_t next, next_segment;
    struct queue *owner; /* a reference, if they lie in that queue's memory and not in `bytes` */
    uint8_t bytes[BACKLOG_SIZE];
};

/* Received packets of one queue, in the order polled. `buffers` is that queue, or its SRQ. */
struct batch {
    struct queue *queue, *buffers;
    struct ring_receive receives[BATCH];
    struct arrival {
        const uint8_t *ip;
        uint32_t length;
        bool verified; /* the adapter has found its checksums good */
    } packets[BATCH];
    size_t receive_count, packet_count;
    size_t credits, credit_frames;
    struct batch *next;
};

/* One queue of the TUN device, and what its thread works on. */
struct channel {
    int tun;
    bool in_use, needs_wakeup;
    struct queue *datagrams; /* a reference to the queue on which it sends those, or NULL */
    struct batch *first_received, *last_received; /* with references to their queues */
    struct backlog backlog;
};

struct datapath {
    PyObject_HEAD
    int tun; /* for writing */
    enum coalescing coalescing;
    bool dhcp;        /* Python is the DHCP client */
    PyObject *hops;   /* {packed source and destination addresses: Hop} */
    PyObject *queues; /* {queue number: NetQueue} */
    PyObject *on_srq; /* {QP number: NetQueue} */
    PyObject *upcalls;
    PyObject *tap;           /* if set, it is called with every frame */
    struct queue *congested; /* a list, with references, of the queues that have deferred packets */
    struct counters counters;
    struct channel *channels; /* the first also serves the congested queues */
    size_t channel_count;
};

extern PyType_Spec datapath_spec;

PyObject *datapath_transmit(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *datapath_send(PyObject *self, PyObject *args);
PyObject *datapath_send_frame(PyObject *self, PyObject *args);
PyObject *datapath_complete(PyObject *self, PyObject *completions);

/* These return -1 with an exception set if the Python that they call raises one. */

/* Writes a batch that waits in a channel to TUN. Returns 1 if more are waiting. */
int datapath_deliver(struct datapath *, struct channel *);

/* Has `transmit` called for each channel that needs a wake-up. */
int datapath_wake_channels(struct datapath *);

/* Closes a queue and reports a completion's status or, with 0, takes the current exception. */
int datapath_fail_queue(struct datapath *, struct queue *, int status);

/* `hop` is None for a frame that was received. */
int datapath_tap(struct datapath *, const uint8_t *frame, size_t length, PyObject *hop);

void batch_free(struct batch *);

static inline int discard_result(PyObject *result)
{
    Py_XDECREF(result);
    return result ? 0 : -1;
}
