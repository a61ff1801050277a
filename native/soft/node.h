/* A node is one process on one fabric. It plays the adapter for all the ports that it has open.
 *
 * Each node has a lane, a ring of packets in shared memory, to each node that it talks to. A QP
 * number names its node, so a sender finds the lane at once, and the receiver checks the address.
 * Only a node touches its own program's memory: one copy into the lane and one out of it.
 *
 * The work is done by whichever thread is at hand. A post sends, and a poll receives. What they
 * leave, and everything while the program is busy or asleep, falls to the node's engine thread.
 *
 * One lock guards a node and all its objects. A holder does a bounded amount of copying, and
 * wakes other threads only after letting go. Functions expect the lock unless they are verbs.
 */
#pragma once

#include "fabric.h"
#include "list.h"
#include "packet.h"

#include <semaphore.h>

enum { LANE_BYTES = 256 * 1024, QPS_PER_NODE = 1 << 16, MAX_RINGING = 16 };

struct node;

struct timer {
    struct list entry;
    uint64_t deadline;
    void (*expire)(struct node *node, struct timer *timer);
};

/* The pair of lanes between this node and one other, or itself. */
struct link {
    unsigned slot;
    uint32_t generation;   /* Of the peer that `out` leads to. */
    struct lane *in, *out; /* `out` is NULL while nobody is in the slot. */
    uint64_t read;         /* Positions in bytes, which never wrap. */
    uint64_t written, published, write_limit;
    bool urgent;         /* Something was written that the peer's program will not poll for. */
    struct list waiting; /* QPs with something to send. */
    struct list runnable, unpublished;
    struct timer watch; /* Runs while `out` is full. */
    uint64_t watched_position;
    unsigned stalled_watches;
};

struct engine {
    pthread_t thread;
    sem_t started;
    bool stopping;
    uint64_t wakes_at;  /* 0 while it is running. */
    struct list timers; /* Earliest first. */
};

struct key_table {
    struct grant **grants;
    uint32_t size, used, cursor, serial;
};

struct node {
    struct fabric fabric;
    struct mailbox *mailbox;
    unsigned slot;
    bool inherited;         /* This process was forked from the owner. */
    _Atomic uint32_t polls; /* Roughly how often the program has looked for more work. */
    _Atomic int peer_cpu;   /* Where the last node that we heard from was running. */

    _Alignas(CACHE_LINE) pthread_mutex_t lock;
    _Atomic uint32_t contenders;
    int32_t budget; /* Bytes that the holder may still send. */
    bool receives_ran_out, cq_overran;
    bool streaming; /* Part of a long message has passed since the engine last looked. */
    uint32_t revision;
    unsigned armed_cqs;

    /* What the holder owes before and after it lets go. */
    struct list runnable, unpublished;
    uint64_t to_wake[SLOT_WORDS];
    struct event_queue *to_ring[MAX_RINGING];
    unsigned ringing;

    struct engine engine;
    struct list contexts;
    struct key_table keys;
    struct qp **qps; /* By the low bits of their numbers. */
    unsigned qp_count;
    struct list groups[GROUP_BUCKETS];
    struct list delayed, overtakable; /* Packets that a fault holds back. */
    size_t held_bytes;
    uint32_t capture;
    int capture_file;

    void *lanes;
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

static inline bool node_has_mail(struct node *node)
{
    uint64_t any = 0;
    for (unsigned word = 0; word < SLOT_WORDS; word++)
        any |= atomic_load(&node->mailbox->callers[word]);
    return any;
}

/* node.c */
struct node *node_join(const char *path);
void node_leave(struct node *node);
void nodes_catch_up(void);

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
void engine_expect_sleeper(struct node *node);
void timer_start(struct node *node, struct timer *timer, uint64_t deadline);
void timer_stop(struct timer *timer);

/* link.c */
int links_open(struct node *node);
void links_close(struct node *node);
void links_refresh(struct node *node);
void links_take_mail(struct node *node);
void links_run(struct node *node);
void link_schedule(struct node *node, struct link *link, struct list *qp_entry);
void link_drain(struct node *node, struct link *link);
bool link_is_open(struct node *node, struct link *link);
bool link_is_stalled(const struct link *link);
bool link_peer_is_gone(struct node *node, struct link *link);
bool link_is_unread(const struct link *link, uint64_t position);
struct packet *link_reserve(struct node *node, struct link *link, size_t length);
void link_commit(struct node *node, struct link *link, size_t length);

/* capture.c */
int capture_write_preamble(int file, bool infiniband);
void capture_refresh(struct node *node);
void capture_close(struct node *node);
void capture_packet(struct node *node, const struct packet *packet, bool infiniband);
