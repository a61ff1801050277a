/* A node is one process on one fabric. It acts as the adapter for all the ports that it has open.
 *
 * Each node has a ring of packets in shared memory to each node that it sends to. A QP number
 * contains its node's slot, so a sender finds the ring directly; the receiver checks the address.
 * Only a node touches its own program's memory: one copy into the ring and one out of it.
 *
 * Progress is made in the calling thread: a post sends, and a poll receives. The node's engine
 * thread does the rest, and makes all progress while the program is not polling.
 *
 * One lock guards a node and all its objects. A holder does a bounded amount of copying, and
 * wakes other threads only after unlocking. Functions expect the lock unless they are verbs.
 */
#pragma once

#include "fabric.h"
#include "list.h"
#include "packet.h"

#include <semaphore.h>
#include <sys/uio.h>

enum { RING_BYTES = 256 * 1024, QPS_PER_NODE = 1 << 16, MAX_SIGNALS = 16 };

struct node;

struct timer {
    struct list entry;
    uint64_t deadline;
    void (*expire)(struct node *node, struct timer *timer);
};

/* The pair of rings between this node and one other, or itself. */
struct link {
    unsigned slot;
    uint32_t generation;   /* Of the peer that `out` leads to. */
    struct ring *in, *out; /* `out` is NULL while nobody is in the slot. */
    uint64_t read;         /* Positions in bytes, which never wrap. */
    uint64_t written, published, write_limit;
    bool urgent;         /* A one-sided operation was written, which the peer will not poll for. */
    struct list waiting; /* QPs with something to send. */
    struct list runnable, unpublished;
    struct timer watchdog; /* Runs while `out` is full. */
    uint64_t checked_position;
    unsigned stalled_checks;
    struct list held; /* Datagrams that were sent while the reader had stalled. They go first. */
    size_t held_bytes;
};

struct engine {
    pthread_t thread;
    sem_t started;
    bool stopping;
    uint64_t wakes_at;  /* 0 while it is running. */
    struct list timers; /* Earliest first. */
};

struct key_table {
    struct mkey **mkeys;
    uint32_t size, used, cursor, serial;
};

struct node {
    struct fabric fabric;
    struct doorbell *doorbell;
    unsigned slot;
    bool inherited;         /* This process was forked from the owner. */
    _Atomic uint32_t polls; /* Roughly how often the program has looked for more work. */
    _Atomic int peer_cpu;   /* The CPU of the last sender. */

    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    _Atomic uint32_t waiters;
    int32_t budget; /* Bytes that may still be sent before unlocking. */
    bool rq_empty, cq_overran;
    bool streaming; /* Part of a long message has passed since the engine last looked. */
    uint32_t revision;
    unsigned armed_cqs;

    /* Work that is deferred to node_unlock. */
    struct list runnable, unpublished;
    uint64_t to_wake[SLOT_WORDS];
    struct event_queue *to_signal[MAX_SIGNALS];
    unsigned signal_count;

    struct engine engine;
    struct list contexts;
    struct key_table keys;
    struct qp **qps; /* By the low bits of their numbers. */
    unsigned qp_count;
    struct list groups[GROUP_BUCKETS];
    struct list delayed, reordered; /* Packets that a fault has deferred. */
    size_t deferred_bytes;
    struct cm *cm; /* While the process has an rdma_cm channel. */
    uint32_t capture;
    int capture_file;
    struct trace *trace; /* Or NULL. */

    void *rings;
    struct link links[SLOTS];
    struct packet_buffer scratch;

    /* Guarded by the lock of the process's list of nodes. */
    struct list entry;
    unsigned users;
    char path[PATH_MAX];
};

static inline struct link *link_to_qp(struct node *node, uint32_t qp_num)
{
    return &node->links[qp_num / QPS_PER_NODE % SLOTS];
}

static inline bool node_has_pending(struct node *node)
{
    uint64_t any = 0;
    for (unsigned word = 0; word < SLOT_WORDS; word++)
        any |= atomic_load(&node->doorbell->pending[word]);
    return any;
}

/* node.c */
struct node *node_join(const char *path);
void node_leave(struct node *node);
void nodes_refresh(void);
unsigned nodes_inheritances(void);

/* lock.c */
struct node *node_lock(struct node *node); /* NULL in a forked child. */
bool node_try_lock(struct node *node);
void node_unlock(struct node *node);
void node_wake_later(struct node *node, unsigned slot);

static inline void unlock_at_end_of_scope(struct node **node)
{
    if (*node)
        node_unlock(*node);
}

#define LOCKED __attribute__((cleanup(unlock_at_end_of_scope)))

/* engine.c */
uint64_t now(void);
int engine_start(struct node *node);
void engine_stop(struct node *node);
void engine_leave_standby(struct node *node);
void timer_start(struct node *node, struct timer *timer, uint64_t deadline);
void timer_stop(struct timer *timer);

/* link.c */
int links_open(struct node *node);
void links_linger(struct node *node);
void links_close(struct node *node);
void links_refresh(struct node *node);
void links_poll(struct node *node);
void links_run(struct node *node);
void link_schedule(struct node *node, struct link *link, struct list *qp_entry);
void link_drain(struct node *node, struct link *link);
bool link_is_open(struct node *node, struct link *link);
bool link_is_stalled(const struct link *link);
bool link_peer_is_gone(struct node *node, struct link *link);
bool link_is_unread(const struct link *link, uint64_t position);
struct packet *link_reserve(struct node *node, struct link *link, size_t length);
void link_commit(struct node *node, struct link *link, size_t length);
bool link_hold(struct link *link, const struct packet *packet);

/* capture.c */
int capture_write_preamble(int file, bool infiniband);
void capture_refresh(struct node *node);
void capture_close(struct node *node);
void capture_sent(struct node *node, struct packet *packet, bool infiniband);
void capture_received(struct node *node, const struct packet *packet, bool infiniband);

static inline bool capture_wanted(const struct node *node)
{
    return node->capture_file >= 0 || node->trace;
}
