/* Completion queues. */
#include "objects.h"

#include <sched.h>

enum { EMPTY_POLLS_PER_YIELD = 256 };

static struct event_queue *channel_queue(struct cq *cq)
{
    return &((struct channel *)cq->ibv.channel)->queue;
}

static struct cqe *entry_at(struct cq *cq, uint32_t age)
{
    uint32_t index = cq->oldest + age;
    return &cq->entries[index < cq->size ? index : index - cq->size];
}

void cq_disarm(struct cq *cq)
{
    if (cq->arming != UNARMED)
        cq->context->node->armed_cqs--;
    cq->arming = UNARMED;
    cq->unnotified = 0;
    timer_stop(&cq->moderation_timer);
}

static void notify(struct cq *cq)
{
    cq_disarm(cq);
    count(cq->context, COUNT_cq_events);
    event_queue_push(cq->context->node, channel_queue(cq), &cq->completion_events, 0);
}

static void moderation_period_ends(UNUSED struct node *node, struct timer *timer)
{
    notify(CONTAINER(timer, struct cq, moderation_timer));
}

static void notify_moderated(struct cq *cq)
{
    if (++cq->unnotified >= cq->moderation.cq_count || !cq->moderation.cq_period)
        notify(cq);
    else if (cq->unnotified == 1)
        timer_start(cq->context->node, &cq->moderation_timer,
                    now() + cq->moderation.cq_period * MICROSECOND);
}

static void release_slot(const struct cqe *entry)
{
    if (entry->receive)
        entry->qp->rq->occupied--;
    else
        entry->qp->sq.freed = entry->send_index + 1;
}

/* Its QPs fail when the lock is released, since the caller is still using one of them. */
static void overrun(struct cq *cq)
{
    cq->context->node->cq_overran = true;
    if (atomic_exchange(&cq->overran, true))
        return;
    count(cq->context, COUNT_cq_overruns);
    raise_event(cq->context, &cq->async_events, IBV_EVENT_CQ_ERR);
}

void cq_push(struct ibv_cq *ibv, struct cqe *entry, bool solicited)
{
    struct cq *cq = (struct cq *)ibv;
    uint32_t queued = LOAD(cq->count);
    if (queued == cq->size || LOAD(cq->overran)) {
        if (entry->receive)
            release_slot(entry);
        overrun(cq);
        return;
    }
    entry->wc.qp_num = entry->qp->ibv.qp_num;
    if (*cq->context->settings.profile.name)
        profile_spoil(entry->qp, entry->receive, &entry->wc);
    if (cq->timestamps)
        entry->timestamp = now();
    *entry_at(cq, queued) = *entry;
    STORE(cq->count, queued + 1);
    count(cq->context, COUNT_completions);
    if (entry->wc.status) {
        count(cq->context, COUNT_failed_completions);
        trace_qp_error(entry->qp, entry->wc.status);
    }
    if (cq->arming == ARMED || (cq->arming != UNARMED && (solicited || entry->wc.status)))
        notify_moderated(cq);
}

/* Removes a QP's completions, as mlx5 does when the QP is reset or destroyed. */
void cq_purge(struct ibv_cq *ibv, struct qp *qp)
{
    struct cq *cq = (struct cq *)ibv;
    uint32_t kept = 0;
    for (uint32_t age = 0; age < LOAD(cq->count); age++) {
        struct cqe *entry = entry_at(cq, age);
        if (entry->qp == qp)
            release_slot(entry);
        else
            *entry_at(cq, kept++) = *entry;
    }
    STORE(cq->count, kept);
}

/* Unlike an adapter, the peer may need this CPU to answer. */
static void yield_now_and_then(struct context *context)
{
    uint64_t polls = LOAD(context->counters->events[COUNT_cq_empty_polls]);
    if (polls % EMPTY_POLLS_PER_YIELD == 0 && sched_getcpu() == LOAD(context->node->peer_cpu))
        sched_yield();
}

/* Returns how many of the wanted completions are there, or -EIO. If any are, it holds the lock. */
static inline int begin_poll(struct cq *cq, int wanted)
{
    struct node *node = cq->context->node;
    if (node->inherited)
        return -EIO;
    /* Unlocking or yielding can take long, and "empty" must not be stale: rsockets takes it for
     * the end of the stream if a disconnect has come meanwhile. */
    do {
        uint32_t queued = LOAD(cq->count);
        bool wants_more = queued < (uint32_t)wanted;
        if (wants_more)
            STORE(node->polls, LOAD(node->polls) + 1);
        if (queued)
            node_lock(node);
        if (queued || (node_has_pending(node) && node_try_lock(node))) {
            if (wants_more && node_has_pending(node))
                links_poll(node);
            queued = LOAD(cq->count);
            if (queued && wanted > 0) {
                count(cq->context, COUNT_cq_polls);
                return MIN(queued, (uint32_t)wanted);
            }
            node_unlock(node);
        }
        yield_now_and_then(cq->context);
    } while (wanted > 0 && LOAD(cq->count));
    atomic_fetch_add_explicit(&cq->context->counters->events[COUNT_cq_empty_polls], 1,
                              memory_order_relaxed);
    /* In this order, or an overrun could be seen before the completions that led to it. */
    return atomic_load(&cq->overran) && !LOAD(cq->count) ? -EIO : 0;
}

static void end_poll(struct cq *cq, uint32_t taken)
{
    for (uint32_t age = 0; age < taken; age++)
        release_slot(entry_at(cq, age));
    cq->oldest = entry_at(cq, taken) - cq->entries;
    STORE(cq->count, LOAD(cq->count) - taken);
    node_unlock(cq->context->node);
}

static int poll_cq(struct ibv_cq *ibv, int wanted, struct ibv_wc *wc)
{
    struct cq *cq = (struct cq *)ibv;
    int taken = begin_poll(cq, wanted);
    for (int age = 0; age < taken; age++)
        wc[age] = entry_at(cq, age)->wc;
    if (taken > 0)
        end_poll(cq, taken);
    return taken;
}

/* A poll for the extended interface, and so called without the lock. Returns 0 or an errno. */
int cq_take_one(struct cq *cq, struct cqe *entry)
{
    int taken = begin_poll(cq, 1);
    if (taken <= 0)
        return taken ? -taken : ENOENT;
    *entry = *entry_at(cq, 0);
    end_poll(cq, 1);
    return 0;
}

static int req_notify_cq(struct ibv_cq *ibv, int solicited_only)
{
    struct cq *cq = (struct cq *)ibv;
    LOCKED struct node *node = context_lock_even_if_failed(ibv->context);
    if (!node)
        return EIO;
    count(cq->context, COUNT_cq_arms);
    if (!ibv->channel)
        return 0;
    if (cq->arming == UNARMED)
        node->armed_cqs++;
    if (cq->arming != ARMED)
        cq->arming = solicited_only ? ARMED_FOR_SOLICITED : ARMED;
    engine_leave_standby(node);
    return 0;
}

static bool size_fits(const struct context *context, int size)
{
    return size >= 1 && (uint32_t)size <= context->settings.profile.max_cqe;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
                             struct ibv_comp_channel *channel, int vector)
{
    if (channel && HAS(context_of(context), no_cq_events))
        return null_with_errno(EOPNOTSUPP);
    if (!size_fits(context_of(context), size) || vector < 0 || vector >= COMP_VECTORS ||
        (channel && channel->context != context))
        return null_with_errno(EINVAL);
    LOCKED struct node *node = context_lock(context);
    struct cq *cq = node ? calloc(1, sizeof *cq) : NULL;
    if (!cq || !(cq->entries = calloc(size, sizeof *cq->entries))) {
        free(cq);
        return NULL;
    }
    cq->ibv.context = context;
    cq->ibv.channel = channel;
    cq->ibv.cq_context = cq_context;
    cq->ibv.cqe = cq->size = size;
    pthread_mutex_init(&cq->ibv.mutex, NULL);
    pthread_cond_init(&cq->ibv.cond, NULL);
    pthread_mutex_init(&cq->reader, NULL);
    cq->context = context_of(context);
    cq->completion_events.object = cq->async_events.object = cq;
    cq->moderation_timer.expire = moderation_period_ends;
    list_append(&cq->context->cqs, &cq->entry);
    if (channel)
        channel->refcnt++;
    return &cq->ibv;
}

int ibv_resize_cq(struct ibv_cq *ibv, int size)
{
    struct cq *cq = (struct cq *)ibv;
    LOCKED struct node *node = context_lock(ibv->context);
    if (!node)
        return EIO;
    if (HAS(cq->context, no_cq_resize))
        return EOPNOTSUPP;
    if (!size_fits(cq->context, size) || (uint32_t)size < LOAD(cq->count))
        return EINVAL;
    struct cqe *entries = calloc(size, sizeof *entries);
    if (!entries)
        return ENOMEM;
    for (uint32_t age = 0; age < LOAD(cq->count); age++)
        entries[age] = *entry_at(cq, age);
    free(cq->entries);
    cq->entries = entries;
    cq->oldest = 0;
    ibv->cqe = cq->size = size;
    return 0;
}

static int modify_cq(struct ibv_cq *ibv, struct ibv_modify_cq_attr *attr)
{
    LOCKED struct node *node = context_lock(ibv->context);
    if (!node)
        return EIO;
    if (HAS(context_of(ibv->context), no_cq_moderation))
        return EOPNOTSUPP;
    if (attr->attr_mask != IBV_CQ_ATTR_MODERATE)
        return EINVAL;
    ((struct cq *)ibv)->moderation = attr->moderate;
    return 0;
}

static int quiesce(struct cq *cq)
{
    LOCKED struct node *node = context_lock_even_if_failed(cq->ibv.context);
    if (!node)
        return EIO;
    if (cq->users)
        return EBUSY;
    cq_disarm(cq);
    event_queue_forget(node, &cq->context->async, &cq->async_events);
    if (cq->ibv.channel)
        event_queue_forget(node, channel_queue(cq), &cq->completion_events);
    return 0;
}

int ibv_destroy_cq(struct ibv_cq *ibv)
{
    struct cq *cq = (struct cq *)ibv;
    int error = quiesce(cq);
    if (error)
        return error;
    await_acks(&ibv->mutex, &ibv->cond, &ibv->comp_events_completed, &cq->completion_events);
    await_acks(&ibv->mutex, &ibv->cond, &ibv->async_events_completed, &cq->async_events);

    LOCKED struct node *node = context_lock_even_if_failed(ibv->context);
    cq_disarm(cq); /* The thread that had the last event may have armed it again. */
    list_remove(&cq->entry);
    if (ibv->channel)
        ibv->channel->refcnt--;
    free(cq->entries);
    free(cq);
    return 0;
}

void cq_install(struct verbs_context *verbs)
{
    verbs->context.ops.poll_cq = poll_cq;
    verbs->context.ops.req_notify_cq = req_notify_cq;
    verbs->modify_cq = modify_cq;
}
