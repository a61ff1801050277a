/* The node's lock. Locking applies changes to the fabric; unlocking runs deferred work. */
#include "objects.h"

enum { SPINS_BEFORE_SLEEPING = 200 };

static void refresh(struct node *node)
{
    node->budget = RING_BYTES;
    uint32_t revision = atomic_load(&node->fabric.shared->revision);
    if (revision == node->revision)
        return;
    node->revision = revision;
    links_refresh(node);
    capture_refresh(node);
    LIST_EACH (context, &node->contexts, struct context, entry)
        context_refresh(context);
    if (node->cm)
        cm_refresh(node->cm);
}

static void wait_for_lock(struct node *node)
{
    atomic_fetch_add(&node->waiters, 1);
    for (int spins = 0; pthread_mutex_trylock(&node->lock); cpu_relax())
        if (++spins == SPINS_BEFORE_SLEEPING) {
            pthread_mutex_lock(&node->lock);
            break;
        }
    atomic_fetch_sub(&node->waiters, 1);
}

struct node *node_lock(struct node *node)
{
    if (node->inherited)
        return null_with_errno(EIO);
    if (pthread_mutex_trylock(&node->lock))
        wait_for_lock(node);
    refresh(node);
    return node;
}

/* For polls. It fails while another thread waits, which a busy poller would otherwise starve. */
bool node_try_lock(struct node *node)
{
    if (LOAD(node->waiters) || pthread_mutex_trylock(&node->lock))
        return false;
    refresh(node);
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
    struct event_queue *to_signal[MAX_SIGNALS];
    unsigned signal_count = node->signal_count;
    memcpy(to_wake, node->to_wake, sizeof to_wake);
    memset(node->to_wake, 0, sizeof to_wake);
    for (unsigned i = 0; i < signal_count; i++)
        to_signal[i] = node->to_signal[i];
    node->signal_count = 0;
    pthread_mutex_unlock(&node->lock);

    for (unsigned i = 0; i < signal_count; i++)
        event_queue_signal(to_signal[i]);
    for (unsigned slot; (slot = slot_set_pop(to_wake));)
        slot_wake(&node->fabric, slot);
    errno = error;
}
