/* Hands prepared requests to the device, if their queues have room and can take them now. */
#include "ring.h"

/* Software devices copy during the post. Below these sizes that is quicker than a GIL hand-over. */
enum { BRIEF_REQUESTS = 8, BRIEF_BYTES = 16384 };

static int call(void *object, const char *method, uint64_t argument)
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

/* Only the ring knows that it is waiting for a hidden completion, so it has to look itself. */
int reap_hidden(CompletionQueue *cq)
{
    int status = cq->hidden ? cq_fill_backlog(cq, SIZE_MAX) : 0;
    settle();
    return status;
}

/* Raises the reason why the sends cannot go, or removes it. */
static int explain_sends(QueuePair *qp, const Request *requests, size_t count, uint64_t longest)
{
    Resource *self = (Resource *)qp, *closed = first_closed(requests, count);
    if (require_open(self))
        return -1;
    if (closed)
        return raise_closed(closed);
    if (!qp->can_send || longest > qp->max_message)
        return call(qp, "_require_can_send", longest);
    if (reap_hidden(qp->sends->send_cq) || require_open(self))
        return -1;
    if (count > queue_room(qp->sends))
        return raise_queue_full(qp, qp->sends, count);
    if (count > cq_room(qp->sends->send_cq))
        return raise_cq_full(qp->sends->send_cq, count);
    return 0;
}

static int ring_doorbell(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **refused)
{
    if (LIKELY(wr->opcode != IBV_WR_BIND_MW) || wr->bind_mw.mw->type != IBV_MW_TYPE_1)
        return ibv_post_send(qp, wr, refused);
    struct ibv_mw_bind bind = {wr->wr_id, wr->send_flags, wr->bind_mw.bind_info};
    *refused = wr;
    return ibv_bind_mw(qp, wr->bind_mw.mw, &bind);
}

uint64_t longest_of(const Request *requests, size_t count)
{
    uint64_t longest = 0;
    for (size_t i = 0; i < count; i++)
        if (requests[i].length > longest)
            longest = requests[i].length;
    return longest;
}

int post_sends(QueuePair *qp, Request *requests, size_t count, uint64_t longest)
{
    Resource *self = (Resource *)qp;
    bool slow = count > BRIEF_REQUESTS || longest * count > BRIEF_BYTES, locked;
    for (;;) {
        locked = gate_enter(&qp->gate, slow);
        if (LIKELY(is_open(self) && qp->can_send && longest <= qp->max_message &&
                   count <= send_room(qp) && !first_closed(requests, count)))
            break;
        gate_leave(&qp->gate, locked);
        if (explain_sends(qp, requests, count, longest))
            return -1;
    }

    /* This stays NULL if all were queued and only the doorbell failed. */
    struct ibv_send_wr *refused = NULL;
    book_sends(qp->sends, requests, count);
    hold(self);
    PyThreadState *thread = slow ? PyEval_SaveThread() : NULL;
    int code = error_code(ring_doorbell(self->handle, &requests->send, &refused));
    if (thread)
        PyEval_RestoreThread(thread);
    if (code)
        unbook_sends(qp->sends, requests, refused);
    gate_leave(&qp->gate, locked);
    let_go(self);
    settle();
    if (!LIKELY(!qp->receiver.failed) && !refused)
        return call(qp, "_flush", count);
    return LIKELY(!code) ? 0 : raise_verbs_error(code, "ibv_post_send", (PyObject *)qp);
}

static CompletionQueue *first_full_cq(const WorkQueue *queue, size_t wanted)
{
    for (size_t i = 0; i < queue->feed_count; i++)
        if (wanted > cq_room(queue->feeds[i].cq))
            return queue->feeds[i].cq;
    return NULL;
}

static int explain_receives(Receiver *receiver, const Request *requests, size_t count)
{
    Resource *closed = first_closed(requests, count);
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

/* Posting a receive only writes a descriptor, so the GIL is kept and no gate is needed. */
int post_receives(Receiver *receiver, Request *requests, size_t count)
{
    while (!LIKELY(is_open(&receiver->base) && receiver->can_receive &&
                   count <= queue_room(receiver->receives) &&
                   !first_full_cq(receiver->receives, count) && !first_closed(requests, count)))
        if (explain_receives(receiver, requests, count))
            return -1;

    struct ibv_recv_wr *refused = NULL;
    book_receives(receiver->receives, requests, count);
    int code = receiver->shared
                   ? ibv_post_srq_recv(receiver->base.handle, &requests->receive, &refused)
                   : ibv_post_recv(receiver->base.handle, &requests->receive, &refused);
    if (LIKELY(!code))
        return receiver->failed ? call(receiver, "_flush", count) : 0;
    code = error_code(code);
    unbook_receives(refused);
    settle();
    return raise_verbs_error(code, receiver->shared ? "ibv_post_srq_recv" : "ibv_post_recv",
                             (PyObject *)receiver);
}
