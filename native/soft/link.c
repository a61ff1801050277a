/* Links between nodes: lossless single-producer, single-consumer rings of packets.
 *
 * A node's file holds a ring for every slot that might send to it, and takes memory only for those
 * that do. A ring's whole state is its two positions, so it outlives a writer killed at any point,
 * and the slot's next owner carries on from there. A reader never waits for anything, so two full
 * rings cannot block each other.
 *
 * An adapter goes on receiving while its program is stopped, but a node does not. So datagrams for
 * a reader that has stalled are held in the sender's memory, and its QP goes on to other
 * destinations.
 */
#include "objects.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define WATCHDOG_INTERVAL (10 * MILLISECOND)
#define LINGER_TIME (2 * SECOND)

enum {
    LARGEST_PAGE = 64 * 1024,
    /* How much is written or read before the position is published, so that both can work. */
    BURST_BYTES = RING_BYTES / 4,
    BURST_PACKETS = 64,
    CHECKS_UNTIL_STALLED = 1,
    MAX_HELD_BYTES = 16 << 20,
};

struct held {
    struct list entry;
    struct packet packet; /* Its payload follows. */
};

struct ring {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t written;
    _Atomic int writer_cpu;
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t read;
    _Atomic bool writer_waits;
    _Alignas(2 * CACHE_LINE) uint8_t bytes[RING_BYTES];
};

#define RING_STRIDE ROUND_UP(sizeof(struct ring), LARGEST_PAGE)

static size_t footprint(size_t length)
{
    return ROUND_UP(sizeof(struct packet) + length, CACHE_LINE);
}

static struct packet *packet_at(struct ring *ring, uint64_t position)
{
    return (struct packet *)&ring->bytes[position % RING_BYTES];
}

static void *map_rings(int file, off_t offset, size_t length)
{
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, length, MADV_DONTFORK);
    return memory;
}

static struct ring *rx_ring(struct node *node, unsigned writer)
{
    return (struct ring *)((char *)node->rings + writer * RING_STRIDE);
}

static void free_held(struct link *link, struct held *held)
{
    link->held_bytes -= footprint(held->packet.length);
    list_remove(&held->entry);
    free(held);
}

static void disconnect(struct link *link)
{
    LIST_EACH (held, &link->held, struct held, entry)
        free_held(link, held);
    if (link->out)
        munmap(link->out, sizeof *link->out);
    link->out = NULL;
    link->stalled_checks = 0;
}

static int connect_ring(struct node *node, struct link *link)
{
    int file = slot_open_rings(&node->fabric, link->slot, 0);
    if (file < 0)
        return errno;
    off_t offset = node->slot * RING_STRIDE;
    int error;
    while ((error = posix_fallocate(file, offset, sizeof *link->out)) == EINTR)
        continue;
    if (!error && !(link->out = map_rings(file, offset, sizeof *link->out)))
        error = errno;
    close(file);
    if (error)
        return error;
    link->written = link->published = link->write_limit = atomic_load(&link->out->written);
    if (link->slot == node->slot)
        link->in = rx_ring(node, node->slot);
    return 0;
}

static void make_runnable(struct node *node, struct link *link)
{
    list_append(&node->runnable, &link->runnable);
}

/* Reconnects if the slot has a new owner. */
bool link_is_open(struct node *node, struct link *link)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    uint32_t generation = atomic_load(&node->fabric.shared->generations[link->slot]);
    if (generation == link->generation)
        return link->out;
    disconnect(link);
    if (!list_empty(&link->waiting))
        make_runnable(node, link);
    int error = generation % 2 ? connect_ring(node, link) : 0;
    if (!error)
        link->generation = generation;
    else if (error != ENOENT && !atomic_flag_test_and_set(&warned))
        fprintf(stderr, "ibpy-soft: packets are being lost: cannot add a ring in %s: %s\n",
                node->path, strerror(error));
    return link->out;
}

bool link_peer_is_gone(struct node *node, struct link *link)
{
    if (link->out && link->slot != node->slot)
        slot_reap_if_dead(&node->fabric, link->slot);
    return !link_is_open(node, link);
}

bool link_is_unread(const struct link *link, uint64_t position)
{
    return link->out && atomic_load(&link->out->read) < MIN(position, link->written);
}

bool link_is_stalled(const struct link *link)
{
    return link->stalled_checks >= CHECKS_UNTIL_STALLED;
}

static void check_full_ring(struct node *node, struct timer *timer)
{
    struct link *link = CONTAINER(timer, struct link, watchdog);
    if (link_peer_is_gone(node, link) || list_empty(&link->waiting))
        return;
    uint64_t position = atomic_load(&link->out->read);
    link->stalled_checks = position == link->checked_position ? link->stalled_checks + 1 : 0;
    link->checked_position = position;
    make_runnable(node, link);
}

static void notify(struct node *node, unsigned slot, unsigned sender, bool urgent)
{
    struct doorbell *doorbell = &node->fabric.shared->doorbells[slot];
    slot_set_add(doorbell->pending, sender);
    uint32_t engine_state = atomic_load(&doorbell->engine_state);
    if (engine_state == ENGINE_SLEEPING || (engine_state == ENGINE_STANDBY && urgent))
        node_wake_later(node, slot);
}

/* Replies go out before the packets they answer count as read: the ACK timer relies on it. */
static void publish(struct node *node, struct link *link)
{
    bool changed = link->out && link->written != link->published;
    if (changed) {
        STORE(link->out->writer_cpu, sched_getcpu());
        atomic_store_explicit(&link->out->written, link->written, memory_order_release);
    }
    link->published = link->written;
    if (link->in && link->read != LOAD(link->in->read)) {
        atomic_store(&link->in->read, link->read);
        if (atomic_load(&link->in->writer_waits)) {
            atomic_store(&link->in->writer_waits, false);
            changed = true;
        }
    }
    if (changed && link->slot == node->slot)
        make_runnable(node, link);
    else if (changed)
        notify(node, link->slot, node->slot, link->urgent);
    link->urgent = false;
    list_remove(&link->unpublished);
}

static bool has_room(struct link *link, size_t bytes)
{
    if (link->written + bytes <= link->write_limit)
        return true;
    link->write_limit = atomic_load(&link->out->read) + RING_BYTES;
    if (link->written + bytes > link->write_limit)
        return false;
    link->stalled_checks = 0;
    return true;
}

static struct packet *reserve(struct node *node, struct link *link, size_t length)
{
    size_t before_end = RING_BYTES - link->written % RING_BYTES;
    size_t padding = footprint(length) > before_end ? before_end : 0;
    if (!has_room(link, padding + footprint(length))) {
        atomic_store(&link->out->writer_waits, true);
        if (!has_room(link, padding + footprint(length))) {
            if (!listed(&link->watchdog.entry))
                timer_start(node, &link->watchdog, now() + WATCHDOG_INTERVAL);
            return NULL;
        }
    }
    if (padding) {
        packet_at(link->out, link->written)->kind = PACKET_PADDING;
        link->written += padding;
    }
    list_append(&node->unpublished, &link->unpublished);
    return packet_at(link->out, link->written);
}

/* Room for a packet in an open link, or NULL. Then the link is run again once it has room. */
struct packet *link_reserve(struct node *node, struct link *link, size_t length)
{
    return link->held_bytes ? NULL : reserve(node, link, length);
}

void link_commit(struct node *node, struct link *link, size_t length)
{
    link->written += footprint(length);
    if (link->written - link->published >= BURST_BYTES)
        publish(node, link);
}

/* For a datagram that link_reserve had no room for. Returns false if too many are held. */
bool link_hold(struct link *link, const struct packet *packet)
{
    size_t bytes = link->held_bytes + footprint(packet->length);
    struct held *held = bytes <= MAX_HELD_BYTES ? malloc(sizeof *held + packet->length) : NULL;
    if (!held)
        return false;
    memcpy(&held->packet, packet, sizeof *packet + packet->length);
    list_insert_after(link->held.previous, &held->entry);
    link->held_bytes = bytes;
    return true;
}

static void send_held(struct node *node, struct link *link)
{
    LIST_EACH (held, &link->held, struct held, entry) {
        size_t length = held->packet.length;
        struct packet *room = node->budget > 0 ? reserve(node, link, length) : NULL;
        if (!room)
            return;
        memcpy(room, &held->packet, sizeof *room + length);
        node->budget -= sizeof *room + length;
        link_commit(node, link, length);
        free_held(link, held);
    }
}

/* Returns whether more is left. */
static bool receive_burst(struct node *node, struct link *link, uint64_t end)
{
    uint64_t start = link->read;
    node->rq_empty = false;
    for (int count = 0; link->read < end; count++) {
        /* Stopping when the receives run out lets a program that is polling post more. */
        if (count == BURST_PACKETS || link->read - start >= BURST_BYTES || node->rq_empty)
            return true;
        const struct packet *packet = packet_at(link->in, link->read);
        size_t before_end = RING_BYTES - link->read % RING_BYTES;
        if (packet->kind >= PACKET_PADDING || packet->length > MAX_MTU ||
            footprint(packet->length) > before_end) {
            link->read += before_end;
            continue;
        }
        link->read += footprint(packet->length);
        faults_deliver(node, packet);
    }
    return false;
}

/* Receives everything that the peer has sent so far. */
void link_drain(struct node *node, struct link *link)
{
    if (!link->in)
        return;
    for (uint64_t end = atomic_load(&link->in->written); receive_burst(node, link, end);)
        continue;
    make_runnable(node, link);
}

/* Round robin: each QP sends until it is done or blocked, and a blocked one is requeued. */
static void transmit(struct link *link)
{
    while (!list_empty(&link->waiting)) {
        struct qp *qp = LIST_FIRST(&link->waiting, struct qp, waiting);
        list_remove(&qp->waiting);
        qp_transmit(qp);
        if (link->waiting.previous == &qp->waiting)
            break;
    }
}

static void serve(struct node *node, struct link *link)
{
    bool more = link->in && receive_burst(node, link, atomic_load(&link->in->written));
    send_held(node, link);
    transmit(link);
    list_remove(&link->runnable);
    publish(node, link);
    if (more && link->slot == node->slot)
        make_runnable(node, link);
    else if (more || (node->budget <= 0 && (link->held_bytes || !list_empty(&link->waiting))))
        notify(node, node->slot, link->slot, false);
}

void link_schedule(struct node *node, struct link *link, struct list *qp_entry)
{
    list_append(&link->waiting, qp_entry);
    make_runnable(node, link);
}

/* Serves the links that are due, until none is. The budget bounds traffic to ourselves. */
void links_run(struct node *node)
{
    for (;;) {
        if (!list_empty(&node->runnable))
            serve(node, LIST_FIRST(&node->runnable, struct link, runnable));
        else if (!list_empty(&node->unpublished))
            publish(node, LIST_FIRST(&node->unpublished, struct link, unpublished));
        else
            return;
    }
}

void links_poll(struct node *node)
{
    uint64_t pending[SLOT_WORDS];
    for (unsigned word = 0; word < SLOT_WORDS; word++) {
        _Atomic uint64_t *bits = &node->doorbell->pending[word];
        pending[word] = atomic_load(bits) ? atomic_exchange(bits, 0) : 0;
    }
    for (unsigned slot; (slot = slot_set_pop(pending));) {
        node->links[slot].in = rx_ring(node, slot);
        if (slot != node->slot)
            STORE(node->peer_cpu, LOAD(node->links[slot].in->writer_cpu));
        make_runnable(node, &node->links[slot]);
    }
    links_run(node);
}

/* Unmaps the rings of nodes that have left. */
void links_refresh(struct node *node)
{
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++)
        if (node->links[slot].out)
            link_is_open(node, &node->links[slot]);
}

int links_open(struct node *node)
{
    for (unsigned slot = 0; slot < SLOTS; slot++) {
        node->links[slot] = (struct link){.slot = slot, .watchdog.expire = check_full_ring};
        list_init(&node->links[slot].waiting);
        list_init(&node->links[slot].held);
    }
    int file = slot_open_rings(&node->fabric, node->slot, O_CREAT | O_EXCL);
    if (file < 0)
        return errno;
    if (!ftruncate(file, SLOTS * RING_STRIDE))
        node->rings = map_rings(file, 0, SLOTS * RING_STRIDE);
    int error = node->rings ? 0 : errno;
    close(file);
    return error;
}

static bool holds_datagrams(struct node *unlocked)
{
    LOCKED struct node *node = node_lock(unlocked);
    for (unsigned slot = FIRST_SLOT; node && slot <= LAST_SLOT; slot++)
        if (node->links[slot].held_bytes && !link_peer_is_gone(node, &node->links[slot]))
            return true;
    return false;
}

/* Held datagrams have completed, so a slow reader should still get them. Called without the lock.
 */
void links_linger(struct node *node)
{
    for (uint64_t until = now() + LINGER_TIME; holds_datagrams(node) && now() < until;)
        usleep(1000);
}

void links_close(struct node *node)
{
    for (unsigned slot = 0; slot < SLOTS; slot++)
        if (node->links[slot].out)
            disconnect(&node->links[slot]);
    if (node->rings)
        munmap(node->rings, SLOTS * RING_STRIDE);
}
