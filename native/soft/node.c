/* Joining and leaving a fabric, and what fork and exit do to a node. */
#include "objects.h"

#include <stdio.h>

static pthread_mutex_t nodes_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list nodes = {&nodes, &nodes};
static unsigned inheritances;

static void release_slot(struct node *node)
{
    slot_release(&node->fabric, node->slot);
    slots_reap_dead(&node->fabric);
}

static void destroy(struct node *node)
{
    if (node->slot)
        release_slot(node);
    faults_discard_deferred(node);
    links_close(node);
    capture_close(node);
    fabric_detach(&node->fabric);
    pthread_mutex_destroy(&node->lock);
    free(node->keys.mkeys);
    free(node->qps);
    free(node);
}

static int start(struct node *node)
{
    unsigned slot;
    int error = fabric_attach(&node->fabric, node->path);
    if (error || (error = slot_claim(&node->fabric, &slot)))
        return error;
    node->slot = slot;
    node->doorbell = &node->fabric.shared->doorbells[slot];
    if (!(node->qps = calloc(QPS_PER_NODE, sizeof *node->qps)))
        return ENOMEM;
    if ((error = links_open(node)))
        return error;
    slot_publish(&node->fabric, slot);
    node->revision = atomic_load(&node->fabric.shared->revision);
    capture_refresh(node);
    node->trace = trace_open();
    return engine_start(node);
}

static struct node *create(const char *path)
{
    struct node *node = aligned_alloc(_Alignof(struct node), sizeof *node);
    if (!node)
        return NULL;
    memset(node, 0, sizeof *node);
    snprintf(node->path, sizeof node->path, "%s", path);
    pthread_mutex_init(&node->lock, NULL);
    node->capture_file = -1;
    node->peer_cpu = -1;
    list_init(&node->contexts);
    list_init(&node->runnable);
    list_init(&node->unpublished);
    list_init(&node->delayed);
    list_init(&node->reordered);
    list_init(&node->engine.timers);
    for (unsigned bucket = 0; bucket < GROUP_BUCKETS; bucket++)
        list_init(&node->groups[bucket]);

    int error = start(node);
    if (error) {
        destroy(node);
        return null_with_errno(error);
    }
    list_append(&nodes, &node->entry);
    return node;
}

static struct node *find(const char *path)
{
    LIST_EACH (node, &nodes, struct node, entry)
        if (!node->inherited && !strcmp(node->path, path))
            return node;
    return NULL;
}

struct node *node_join(const char *path)
{
    pthread_mutex_lock(&nodes_lock);
    struct node *node = find(path);
    if (node || (node = create(path)))
        node->users++;
    pthread_mutex_unlock(&nodes_lock);
    return node;
}

void node_leave(struct node *node)
{
    pthread_mutex_lock(&nodes_lock);
    if (!--node->users) {
        list_remove(&node->entry);
        links_linger(node);
        engine_stop(node);
        destroy(node);
    }
    pthread_mutex_unlock(&nodes_lock);
}

/* So that a change made from this process has raised its events by the time the call returns. */
void nodes_refresh(void)
{
    pthread_mutex_lock(&nodes_lock);
    LIST_EACH (node, &nodes, struct node, entry)
        if (node_lock(node))
            node_unlock(node);
    pthread_mutex_unlock(&nodes_lock);
}

/* How many of the forks that led to this process left it with nodes that it cannot use. */
unsigned nodes_inheritances(void)
{
    return inheritances;
}

static void before_fork(void)
{
    pthread_mutex_lock(&nodes_lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&nodes_lock);
}

/* The child's copies of the descriptors would keep the parent looking alive after its death. */
static void after_fork_in_child(void)
{
    inheritances += !list_empty(&nodes);
    LIST_EACH (node, &nodes, struct node, entry) {
        node->inherited = true;
        fabric_close_files(&node->fabric);
    }
    pthread_mutex_unlock(&nodes_lock);
}

__attribute__((constructor)) static void on_load(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* Many programs exit without closing their device. What this misses, the next node reaps. */
__attribute__((destructor)) static void on_exit_with_devices_open(void)
{
    if (pthread_mutex_trylock(&nodes_lock))
        return;
    LIST_EACH (node, &nodes, struct node, entry)
        if (!node->inherited)
            release_slot(node);
    pthread_mutex_unlock(&nodes_lock);
}
