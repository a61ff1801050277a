/* Receive queues, a QP's own or shared, and the life of one receive. */
#include "objects.h"

enum { ROOM_IN_CQE = 32 };

static size_t receive_size(uint32_t num_sge)
{
    return offsetof(struct receive, sges) + num_sge * sizeof(struct ibv_sge);
}

static uint8_t *entry_at(struct receive_queue *rq, uint32_t index)
{
    return rq->entries + (size_t)(index & rq->mask) * rq->stride;
}

int receive_queue_open(struct receive_queue *rq, struct ibv_pd *pd, uint32_t max_wr,
                       uint32_t max_sge)
{
    if (max_wr > MAX_WR || max_sge > MAX_SGE)
        return EINVAL;
    *rq = (struct receive_queue){
        .pd = pd,
        .stride = receive_size(max_sge),
        .mask = roundup_pow_of_two(max_wr) - 1,
        .max_wr = max_wr,
        .max_sge = max_sge,
    };
    /* The spare room keeps the last entry inside a whole struct receive. */
    rq->entries = calloc(1, (size_t)rq->mask * rq->stride + sizeof(struct receive));
    return rq->entries ? 0 : ENOMEM;
}

static int enqueue(struct receive_queue *rq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr,
                   bool empty_is_2_gib)
{
    for (; wr; wr = wr->next) {
        int error = (uint32_t)wr->num_sge > rq->max_sge ? EINVAL
                    : rq->occupied == rq->max_wr        ? ENOMEM
                                                        : 0;
        if (error) {
            *bad_wr = wr;
            return error;
        }
        struct receive *receive = (struct receive *)entry_at(rq, rq->posted++);
        rq->occupied++;
        receive->wr_id = wr->wr_id;
        receive->num_sge = wr->num_sge;
        for (int i = 0; i < wr->num_sge; i++) {
            receive->sges[i] = wr->sg_list[i];
            if (empty_is_2_gib && !wr->sg_list[i].length)
                receive->sges[i].length = 1u << 31;
        }
    }
    return 0;
}

/* Gives the responder a receive to fill, unless it has one. Returns false if none is posted. */
bool receive_take(struct qp *qp)
{
    struct receive_queue *rq = qp->rq;
    struct responder *responder = &qp->responder;
    if (responder->holds_receive)
        return true;
    if (rq->taken == rq->posted)
        return false;
    const struct receive *oldest = (struct receive *)entry_at(rq, rq->taken++);
    responder->receive.wr_id = oldest->wr_id;
    responder->receive.num_sge = oldest->num_sge;
    for (uint32_t i = 0; i < oldest->num_sge; i++)
        responder->receive.sges[i] = oldest->sges[i];
    responder->holds_receive = true;

    uint32_t left = rq->posted - rq->taken;
    if (!left)
        qp->context->node->rq_empty = true;
    struct srq *srq = (struct srq *)qp->ibv.srq;
    if (srq && left < srq->limit) {
        srq->limit = 0;
        raise_event(qp->context, &srq->events, IBV_EVENT_SRQ_LIMIT_REACHED);
    }
    return true;
}

enum ibv_wc_status receive_fill(struct qp *qp, uint32_t offset, const void *data, uint32_t length)
{
    const struct receive *receive = &qp->responder.receive;
    if (qp->copies_with_cpu && !offset && length <= ROOM_IN_CQE)
        return scatter_with_cpu(receive->sges, receive->num_sge, data, length);
    return scatter(qp->rq->pd, receive->sges, receive->num_sge, offset, data, length);
}

static void finish(struct qp *qp, struct ibv_wc wc, bool solicited)
{
    struct cqe entry = {.wc = wc, .qp = qp, .receive = true};
    entry.wc.wr_id = qp->responder.receive.wr_id;
    qp->responder.holds_receive = false;
    cq_push(qp->ibv.recv_cq, &entry, solicited);
}

/* `wc` brings the opcode and the length; the message's last packet gives the rest. */
void receive_complete(struct qp *qp, const struct packet *last, struct ibv_wc wc)
{
    if (last->flags & (WITH_IMMEDIATE | WITH_INVALIDATE)) {
        wc.wc_flags |= last->flags & WITH_IMMEDIATE ? IBV_WC_WITH_IMM : IBV_WC_WITH_INV;
        wc.imm_data = last->immediate;
    }
    wc.src_qp = last->src_qp;
    wc.slid = last->route.slid;
    wc.sl = last->route.sl;
    wc.dlid_path_bits = last->route.dlid & path_bits_mask(&qp->context->settings);
    wc.pkey_index = qp->attr.pkey_index;
    finish(qp, wc, last->flags & SOLICITED);
}

void receive_fail(struct qp *qp, enum ibv_wc_status status)
{
    finish(qp, (struct ibv_wc){.status = status}, false);
}

/* A shared queue's receives stay for the other QPs. */
void receives_flush(struct qp *qp)
{
    while (qp->responder.holds_receive || (!qp->ibv.srq && receive_take(qp)))
        receive_fail(qp, IBV_WC_WR_FLUSH_ERR);
}

static int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    struct qp *qp = (struct qp *)ibv;
    LOCKED struct node *node = context_lock_even_if_failed(ibv->context);
    if (!node || ibv->srq || qp->attr.qp_state == IBV_QPS_RESET || qp_refuses_posts(qp)) {
        *bad_wr = wr;
        return node ? EINVAL : EIO;
    }
    int error = enqueue(qp->rq, wr, bad_wr, HAS(qp->context, empty_sge_is_2_gib));
    if (qp->attr.qp_state == IBV_QPS_ERR)
        receives_flush(qp);
    return error;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    LOCKED struct node *node = context_lock_even_if_failed(srq->context);
    if (node)
        return enqueue(&((struct srq *)srq)->queue, wr, bad_wr,
                       HAS(context_of(srq->context), empty_srq_sge_is_2_gib));
    *bad_wr = wr;
    return EIO;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
    const struct profile *profile = &context_of(pd->context)->settings.profile;
    if (PROFILE_HAS(*profile, no_srq))
        return null_with_errno(EOPNOTSUPP);
    if (!init->attr.max_wr || init->attr.max_wr > profile->max_srq_wr ||
        init->attr.max_sge > profile->max_srq_sge)
        return null_with_errno(EINVAL);
    LOCKED struct node *node = context_lock(pd->context);
    struct srq *srq = node ? calloc(1, sizeof *srq) : NULL;
    if (!srq)
        return NULL;
    init->attr.max_sge = MAX(init->attr.max_sge, 1);
    int error = receive_queue_open(&srq->queue, pd, init->attr.max_wr, init->attr.max_sge);
    if (error) {
        free(srq);
        return null_with_errno(error);
    }
    srq->ibv.context = pd->context;
    srq->ibv.pd = pd;
    srq->ibv.srq_context = init->srq_context;
    pthread_mutex_init(&srq->ibv.mutex, NULL);
    pthread_cond_init(&srq->ibv.cond, NULL);
    srq->events.object = srq;
    ((struct pd *)pd)->users++;
    return &srq->ibv;
}

int ibv_modify_srq(struct ibv_srq *ibv, struct ibv_srq_attr *attr, int mask)
{
    struct srq *srq = (struct srq *)ibv;
    LOCKED struct node *node = context_lock(ibv->context);
    if (!node)
        return EIO;
    if (mask != IBV_SRQ_LIMIT || attr->srq_limit > srq->queue.max_wr)
        return EINVAL;
    srq->limit = attr->srq_limit;
    return 0;
}

int ibv_query_srq(struct ibv_srq *ibv, struct ibv_srq_attr *attr)
{
    struct srq *srq = (struct srq *)ibv;
    LOCKED struct node *node = context_lock(ibv->context);
    if (!node)
        return EIO;
    *attr = (struct ibv_srq_attr){srq->queue.max_wr, srq->queue.max_sge, srq->limit};
    return 0;
}

static int retire_srq(struct srq *srq)
{
    LOCKED struct node *node = context_lock_even_if_failed(srq->ibv.context);
    if (!node)
        return EIO;
    if (srq->users)
        return EBUSY;
    event_queue_forget(node, &context_of(srq->ibv.context)->async, &srq->events);
    ((struct pd *)srq->ibv.pd)->users--;
    return 0;
}

int ibv_destroy_srq(struct ibv_srq *ibv)
{
    struct srq *srq = (struct srq *)ibv;
    int error = retire_srq(srq);
    if (error)
        return error;
    await_acks(&ibv->mutex, &ibv->cond, &ibv->events_completed, &srq->events);
    free(srq->queue.entries);
    free(srq);
    return 0;
}

void receive_install(struct verbs_context *verbs)
{
    verbs->context.ops.post_recv = post_recv;
    verbs->context.ops.post_srq_recv = post_srq_recv;
}
