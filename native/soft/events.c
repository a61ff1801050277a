/* Completion channels and asynchronous events. */
#include "objects.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

struct event {
    struct list entry;
    struct event_source *source; /* NULL for the port or the device. */
    enum ibv_event_type type;
};

int event_queue_open(struct event_queue *queue)
{
    list_init(&queue->events);
    queue->fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    return queue->fd < 0 ? errno : 0;
}

/* Needs no lock. */
void event_queue_signal(struct event_queue *queue)
{
    eventfd_write(queue->fd, 1);
    atomic_fetch_sub(&queue->pending_signals, 1);
}

static void flush_signals(struct node *node)
{
    while (node->signal_count)
        event_queue_signal(node->to_signal[--node->signal_count]);
}

void event_queue_push(struct node *node, struct event_queue *queue, struct event_source *source,
                      enum ibv_event_type type)
{
    struct event *event = malloc(sizeof *event);
    if (!event)
        return;
    *event = (struct event){.source = source, .type = type};
    list_append(&queue->events, &event->entry);
    if (node->signal_count == MAX_SIGNALS)
        flush_signals(node);
    atomic_fetch_add(&queue->pending_signals, 1);
    node->to_signal[node->signal_count++] = queue;
}

/* Threads that have just released the lock may still be about to write to the descriptor. */
static void await_signals(struct node *node, struct event_queue *queue)
{
    flush_signals(node);
    while (atomic_load(&queue->pending_signals))
        sched_yield();
}

static void discard(struct event *event)
{
    list_remove(&event->entry);
    free(event);
}

void event_queue_forget(struct node *node, struct event_queue *queue, struct event_source *source)
{
    LIST_EACH (event, &queue->events, struct event, entry) {
        if (event->source != source)
            continue;
        discard(event);
        await_signals(node, queue);
        /* If a reader has already decremented the eventfd, it finds no event and reads again. */
        eventfd_t token;
        (void)!preadv2(queue->fd, &(struct iovec){&token, sizeof token}, 1, -1, RWF_NOWAIT);
    }
}

void event_queue_close(struct node *node, struct event_queue *queue)
{
    await_signals(node, queue);
    LIST_EACH (event, &queue->events, struct event, entry)
        discard(event);
    close(queue->fd);
}

/* Called without the lock. Blocks, or not, as the program has set the descriptor. */
static int take(struct node *owner, struct event_queue *queue, void **object,
                enum ibv_event_type *type)
{
    if (owner->inherited) {
        errno = EIO;
        return -1;
    }
    for (eventfd_t token; !eventfd_read(queue->fd, &token);) {
        LOCKED struct node *node = node_lock(owner);
        if (list_empty(&queue->events))
            continue;
        struct event *event = LIST_FIRST(&queue->events, struct event, entry);
        *type = event->type;
        *object = event->source ? event->source->object : NULL;
        if (event->source)
            event->source->taken++;
        discard(event);
        return 0;
    }
    return -1;
}

static void acknowledge(pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *acked, unsigned n)
{
    pthread_mutex_lock(mutex);
    *acked += n;
    pthread_cond_broadcast(cond);
    pthread_mutex_unlock(mutex);
}

/* Called without the lock. As in libibverbs, an event that is never acknowledged blocks for ever.
 */
void await_acks(pthread_mutex_t *mutex, pthread_cond_t *cond, const uint32_t *acked,
                const struct event_source *source)
{
    pthread_mutex_lock(mutex);
    while (*acked != source->taken)
        pthread_cond_wait(cond, mutex);
    pthread_mutex_unlock(mutex);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    LOCKED struct node *node = context_lock(context);
    struct channel *channel = node ? calloc(1, sizeof *channel) : NULL;
    if (!channel)
        return NULL;
    int error = event_queue_open(&channel->queue);
    if (error) {
        free(channel);
        return null_with_errno(error);
    }
    channel->ibv = (struct ibv_comp_channel){.context = context, .fd = channel->queue.fd};
    return &channel->ibv;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *ibv)
{
    LOCKED struct node *node = context_lock_even_if_failed(ibv->context);
    if (!node)
        return EIO;
    if (ibv->refcnt)
        return EBUSY;
    event_queue_close(node, &((struct channel *)ibv)->queue);
    free(ibv);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *ibv, struct ibv_cq **cq, void **cq_context)
{
    void *object;
    enum ibv_event_type type;
    if (take(context_of(ibv->context)->node, &((struct channel *)ibv)->queue, &object, &type))
        return -1;
    *cq = object;
    *cq_context = (*cq)->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    acknowledge(&cq->mutex, &cq->cond, &cq->comp_events_completed, count);
}

void raise_event(struct context *context, struct event_source *source, enum ibv_event_type type)
{
    event_queue_push(context->node, &context->async, source, type);
    /* Signalled under the lock: whoever sees the change must find its event readable. */
    flush_signals(context->node);
}

int ibv_get_async_event(struct ibv_context *ibv, struct ibv_async_event *event)
{
    struct context *context = context_of(ibv);
    void *object;
    if (take(context->node, &context->async, &object, &event->event_type))
        return -1;
    event->element.qp = object; /* Or the CQ or the SRQ: it is a union. */
    if (!object && event->event_type != IBV_EVENT_DEVICE_FATAL)
        event->element.port_num = PORT_NUMBER;
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    struct ibv_cq *cq = event->element.cq;
    struct ibv_qp *qp = event->element.qp;
    struct ibv_srq *srq = event->element.srq;
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        acknowledge(&cq->mutex, &cq->cond, &cq->async_events_completed, 1);
        break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        acknowledge(&qp->mutex, &qp->cond, &qp->events_completed, 1);
        break;
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        acknowledge(&srq->mutex, &srq->cond, &srq->events_completed, 1);
        break;
    default:
        break;
    }
}
