/* Hands prepared requests to the device, if their queues have room and can take them now. */
#include "ring.h"

/* Software devices copy during the post. Below these sizes that is quicker than a GIL hand-over. */
enum { MAX_REQUESTS_WITH_GIL = 8, MAX_BYTES_WITH_GIL = 16384 };

COLD static int call(void *object, const char *method, uint64_t argument)
{
    PyObject *result = PyObject_CallMethod(object, method, "K", argument);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int raise_queue_full(void *owner, const WorkQueue *queue, size_t wanted)
{
    const char *kind = queue->send_cq ? "send" : "receive";
    if (wanted > queue->depth)
        PyErr_Format(ring.QueueFull,
                     "the %s queue of %S holds %zu requests, fewer than these %zu; post fewer at "
                     "a time or create a deeper one",
                     kind, owner, queue->depth, wanted);
    else if (wanted > queue->depth - queue->unsignaled)
        PyErr_Format(ring.QueueFull,
                     "the send queue of %S holds %zu requests, and %zu unsignaled ones leave no "
                     "room for %zu more; post a signaled one and poll it first",
                     owner, queue->depth, queue->unsignaled, wanted);
    else
        PyErr_Format(ring.QueueFull,
                     "the %s queue of %S is full: %zu of its %zu requests are outstanding, with "
                     "no room for %zu more; poll its CQ first",
                     kind, owner, queue->used + queue->unpolled, queue->depth, wanted);
    return -1;
}

/* The caller does not know of hidden completions and will not poll for them, so the ring does. */
int reap_hidden(CompletionQueue *cq)
{
    int status = cq->hidden ? cq_fill_backlog(cq, SIZE_MAX) : 0;
    run_deferred();
    return status;
}

/* The fast check failed. Raises the cause, or returns 0 if it has gone and the post may retry. */
COLD static int diagnose_sends(QueuePair *qp, Resource *closed, size_t count, uint64_t max_length)
{
    Resource *self = (Resource *)qp;
    if (require_open(self))
        return -1;
    if (closed)
        return raise_closed(closed);
    if (!qp->can_send || max_length > qp->max_message)
        return call(qp, "_require_can_send", max_length);
    if (reap_hidden(qp->sends->send_cq) || require_open(self))
        return -1;
    if (count > queue_room(qp->sends))
        return raise_queue_full(qp, qp->sends, count);
    if (count > cq_room(qp->sends->send_cq))
        return raise_cq_full(qp->sends->send_cq, count);
    return 0;
}

static int ring_doorbell(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    if (LIKELY(wr->opcode != IBV_WR_BIND_MW) || wr->bind_mw.mw->type != IBV_MW_TYPE_1)
        return ibv_post_send(qp, wr, bad_wr);
    struct ibv_mw_bind bind = {wr->wr_id, wr->send_flags, wr->bind_mw.bind_info};
    *bad_wr = wr;
    return ibv_bind_mw(qp, wr->bind_mw.mw, &bind);
}

/* mana and EFA refuse a post to a failed QP, which ibpy then completes as flushed. */
COLD static int end_refused_post(QueuePair *qp, const Request *requests,
                                 const struct ibv_send_wr *bad_wr, int code, bool locked)
{
    bool flush_all = code == EINVAL && qp->receiver.failed && bad_wr == &requests->send;
    if (!flush_all)
        untrack_sends(qp->sends, requests, bad_wr);
    lazy_unlock(&qp->lock, locked);
    release((Resource *)qp);
    run_deferred();
    if (flush_all || (qp->receiver.failed && !bad_wr))
        return call(qp, flush_all ? "_flush_refused" : "_flush", 0);
    return raise_verbs_error(code, "ibv_post_send", (PyObject *)qp);
}

int post_sends(QueuePair *qp, const Chain *chain)
{
    Resource *self = (Resource *)qp;
    Request *requests = chain->requests;
    size_t count = chain->count;
    uint64_t max_length = chain->max_length;
    bool slow = count > MAX_REQUESTS_WITH_GIL || max_length * count > MAX_BYTES_WITH_GIL, locked;
    for (;;) {
        locked = lazy_lock(&qp->lock, slow);
        if (LIKELY(is_open(self) && qp->can_send && max_length <= qp->max_message &&
                   count <= send_room(qp) && !first_closed(chain)))
            break;
        lazy_unlock(&qp->lock, locked);
        if (diagnose_sends(qp, first_closed(chain), count, max_length))
            return -1;
    }

    /* This stays NULL if all were queued and only the doorbell failed. */
    struct ibv_send_wr *bad_wr = NULL;
    track_sends(qp->sends, chain);
    hold(self);
    PyThreadState *thread = slow ? PyEval_SaveThread() : NULL;
    int code = error_code(ring_doorbell(self->handle, &requests->send, &bad_wr));
    if (thread)
        PyEval_RestoreThread(thread);
    if (!LIKELY(!code))
        return end_refused_post(qp, requests, bad_wr, code, locked);
    lazy_unlock(&qp->lock, locked);
    release(self);
    run_deferred();
    return LIKELY(!qp->receiver.failed) ? 0 : call(qp, "_flush", count);
}

int post_send_requests(QueuePair *qp, Request *requests, size_t count)
{
    Chain chain = link_sends(requests, count);
    return post_sends(qp, &chain);
}

static CompletionQueue *first_full_cq(const WorkQueue *queue, size_t wanted)
{
    for (size_t i = 0; i < queue->recv_cq_count; i++)
        if (wanted > cq_room(queue->recv_cqs[i].cq))
            return queue->recv_cqs[i].cq;
    return NULL;
}

COLD static int diagnose_receives(Receiver *receiver, Resource *closed, size_t count)
{
    if (require_open(&receiver->base))
        return -1;
    if (closed)
        return raise_closed(closed);
    if (!receiver->can_receive)
        return call(receiver, "_require_can_receive", count);
    if (count > queue_room(receiver->receives))
        return raise_queue_full(receiver, receiver->receives, count);
    CompletionQueue *full = first_full_cq(receiver->receives, count);
    if (!full)
        return 0;
    Py_INCREF((PyObject *)full);
    int status = reap_hidden(full) || (count > cq_room(full) && raise_cq_full(full, count));
    Py_DECREF((PyObject *)full);
    return status;
}

/* Posting a receive only writes a descriptor, so the GIL is kept and no lock is needed. */
int post_receives(Receiver *receiver, const Chain *chain)
{
    Request *requests = chain->requests;
    size_t count = chain->count;
    while (!LIKELY(is_open(&receiver->base) && receiver->can_receive &&
                   count <= queue_room(receiver->receives) &&
                   !first_full_cq(receiver->receives, count) && !first_closed(chain)))
        if (diagnose_receives(receiver, first_closed(chain), count))
            return -1;

    struct ibv_recv_wr *bad_wr = NULL;
    track_receives(receiver->receives, chain);
    int code = receiver->shared
                   ? ibv_post_srq_recv(receiver->base.handle, &requests->receive, &bad_wr)
                   : ibv_post_recv(receiver->base.handle, &requests->receive, &bad_wr);
    if (LIKELY(!code))
        return receiver->failed ? call(receiver, "_flush", count) : 0;
    code = error_code(code);
    if (code == EINVAL && receiver->failed && bad_wr == &requests->receive)
        return call(receiver, "_flush_refused", count);
    untrack_receives(bad_wr);
    run_deferred();
    return raise_verbs_error(code, receiver->shared ? "ibv_post_srq_recv" : "ibv_post_recv",
                             (PyObject *)receiver);
}

int post_receive_requests(Receiver *receiver, Request *requests, size_t count)
{
    Chain chain = link_receives(requests, count);
    return post_receives(receiver, &chain);
}
