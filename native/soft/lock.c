/* The node's lock. Taking it catches up with the fabric; releasing it finishes what was begun. */
#include "objects.h"

enum { SPINS_BEFORE_SLEEPING = 200 };

static void catch_up(struct node *node)
{
    node->budget = LANE_BYTES;
    uint32_t revision = atomic_load(&node->fabric.shared->revision);
    if (revision == node->revision)
        return;
    node->revision = revision;
    links_refresh(node);
    capture_refresh(node);
    LIST_EACH (context, &node->contexts, struct context, entry)
        context_refresh(context);
}

static void wait_for_lock(struct node *node)
{
    atomic_fetch_add(&node->contenders, 1);
    for (int spins = 0; pthread_mutex_trylock(&node->lock); cpu_relax())
        if (++spins == SPINS_BEFORE_SLEEPING) {
            pthread_mutex_lock(&node->lock);
            break;
        }
    atomic_fetch_sub(&node->contenders, 1);
}

struct node *node_lock(struct node *node)
{
    if (node->inherited)
        return refuse(EIO);
    if (pthread_mutex_trylock(&node->lock))
        wait_for_lock(node);
    catch_up(node);
    return node;
}

/* For work that can wait. It stands back for those that cannot, as a mutex alone would not. */
bool node_try_lock(struct node *node)
{
    if (LOAD(node->contenders) || pthread_mutex_trylock(&node->lock))
        return false;
    catch_up(node);
    return true;
}

void node_wake_later(struct node *node, unsigned slot)
{
    node->to_wake[slot / 64] |= UINT64_C(1) << slot % 64;
}

void node_unlock(struct node *node)
{
    int error = errno;
    links_run(node);
    while (node->cq_overran) {
        node->cq_overran = false;
        qps_fail_on_overrun(node);
    }

    /* A thread that we wake may take our CPU, and the first thing that it wants is this lock. */
    uint64_t to_wake[SLOT_WORDS];
    struct event_queue *to_ring[MAX_RINGING];
    unsigned ringing = node->ringing;
    memcpy(to_wake, node->to_wake, sizeof to_wake);
    memset(node->to_wake, 0, sizeof to_wake);
    for (unsigned i = 0; i < ringing; i++)
        to_ring[i] = node->to_ring[i];
    node->ringing = 0;
    pthread_mutex_unlock(&node->lock);

    for (unsigned i = 0; i < ringing; i++)
        event_queue_ring(to_ring[i]);
    for (unsigned slot; (slot = slot_set_pop(to_wake));)
        slot_wake(&node->fabric, slot);
    errno = error;
}
