/* Making, finding and destroying queue pairs. */
#include "objects.h"

struct qp *qp_find(struct node *node, uint32_t qp_num)
{
    struct qp *qp = node->qps[qp_num % QPS_PER_NODE];
    return qp && qp->ibv.qp_num == qp_num ? qp : NULL;
}

/* Replies come first: the peer is waiting for them. */
void qp_transmit(struct qp *qp)
{
    if (replies_transmit(qp))
        requester_transmit(qp);
}

/* Schedules a connected QP to transmit before the lock is released. */
void qp_schedule(struct qp *qp)
{
    struct node *node = qp->context->node;
    link_schedule(node, link_to_qp(node, qp->attr.dest_qp_num), &qp->waiting);
}

static int open_send_queue(struct send_queue *sq, struct ibv_qp_cap *cap)
{
    if (cap->max_send_wr > MAX_WR || cap->max_send_sge > MAX_SGE ||
        cap->max_inline_data > MAX_INLINE)
        return EINVAL;
    size_t room = MAX(MAX(cap->max_send_sge, 1) * sizeof(struct ibv_sge), cap->max_inline_data);
    sq->stride = ROUND_UP(sizeof(struct request) + room, _Alignof(struct request));
    sq->mask = roundup_pow_of_two(cap->max_send_wr) - 1;
    sq->entries = calloc(sq->mask + 1, sq->stride);
    return sq->entries ? 0 : ENOMEM;
}

static int open_queues(struct qp *qp, struct ibv_qp_cap cap)
{
    struct srq *srq = (struct srq *)qp->ibv.srq;
    if (srq)
        cap.max_recv_wr = cap.max_recv_sge = 0;
    int error = profile_grant(qp->context, qp->ibv.qp_type, &cap);
    if (error)
        return error;
    qp->attr.cap = cap;
    qp->rq = srq ? &srq->queue : &qp->own_rq;
    if ((error = open_send_queue(&qp->sq, &cap)) || srq)
        return error;
    return receive_queue_open(qp->rq, qp->ibv.pd, cap.max_recv_wr, cap.max_recv_sge);
}

static void free_qp(struct qp *qp)
{
    free(qp->builder);
    free(qp->sq.entries);
    free(qp->own_rq.entries);
    free(qp);
}

static void change_users(struct qp *qp, int change)
{
    ((struct pd *)qp->ibv.pd)->users += change;
    ((struct cq *)qp->ibv.send_cq)->users += change;
    ((struct cq *)qp->ibv.recv_cq)->users += change;
    if (qp->ibv.srq)
        ((struct srq *)qp->ibv.srq)->users += change;
    qp->context->node->qp_count += change;
}

static int assign_number(struct qp *qp)
{
    LOCKED struct node *node = context_lock(qp->ibv.context);
    if (!node)
        return EIO;
    if (node->qp_count == MAX_QP)
        return ENOMEM;
    uint16_t *index = &node->fabric.shared->last_qp[node->slot];
    while (node->qps[++*index])
        continue;
    node->qps[*index] = qp;
    qp->ibv.handle = qp->ibv.qp_num = node->slot * QPS_PER_NODE + *index;
    list_append(&qp->context->qps, &qp->entry);
    change_users(qp, +1);
    trace_qp_state(qp);
    return 0;
}

static int check_request(struct ibv_context *context, const struct ibv_qp_init_attr_ex *init)
{
    uint32_t known = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    if (init->comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS && !init->create_flags)
        known |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
    if (init->comp_mask & ~known)
        return EOPNOTSUPP;
    if (init->qp_type != IBV_QPT_RC && init->qp_type != IBV_QPT_UC && init->qp_type != IBV_QPT_UD)
        return EOPNOTSUPP;
    if (init->srq && init->qp_type == IBV_QPT_UC)
        return EINVAL;
    bool fits = init->comp_mask & IBV_QP_INIT_ATTR_PD && init->pd && init->pd->context == context &&
                init->send_cq && init->send_cq->context == context && init->recv_cq &&
                init->recv_cq->context == context && (!init->srq || init->srq->context == context);
    return fits ? 0 : EINVAL;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init)
{
    int error = check_request(context, init);
    struct qp *qp = error ? null_with_errno(error) : calloc(1, sizeof *qp);
    if (!qp)
        return NULL;
    qp->ibv = (struct ibv_qp){
        .context = context,
        .qp_context = init->qp_context,
        .pd = init->pd,
        .send_cq = init->send_cq,
        .recv_cq = init->recv_cq,
        .srq = init->srq,
        .qp_type = init->qp_type,
    };
    pthread_mutex_init(&qp->ibv.mutex, NULL);
    pthread_cond_init(&qp->ibv.cond, NULL);
    qp->context = context_of(context);
    qp->signal_all = init->sq_sig_all;
    qp->events.object = qp;
    qp->copies_with_cpu = HAS(qp->context, cpu_copies_short_receives) &&
                          init->qp_type != IBV_QPT_UD &&
                          strcmp(getenv("MLX5_SCATTER_TO_CQE") ?: "", "0");

    error = open_queues(qp, init->cap);
    if (!error && init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)
        error = builder_open(qp, init->send_ops_flags);
    if (error || (error = assign_number(qp))) {
        free_qp(qp);
        return HAS(context_of(context), refuses_without_errno) ? NULL : null_with_errno(error);
    }
    init->cap = qp->attr.cap;
    return &qp->ibv;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    struct ibv_qp_init_attr_ex extended = {
        .qp_context = init->qp_context,
        .send_cq = init->send_cq,
        .recv_cq = init->recv_cq,
        .srq = init->srq,
        .cap = init->cap,
        .qp_type = init->qp_type,
        .sq_sig_all = init->sq_sig_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = pd,
    };
    struct ibv_qp *qp = create_qp_ex(pd->context, &extended);
    init->cap = extended.cap;
    return qp;
}

int ibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init)
{
    struct qp *qp = (struct qp *)ibv;
    LOCKED struct node *node = context_lock_even_if_failed(ibv->context);
    if (!node)
        return EIO;
    int narrow = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN |
                 IBV_QP_CAP | IBV_QP_RNR_RETRY;
    if (HAS(qp->context, no_query_qp) || (HAS(qp->context, narrow_query_qp) && mask & ~narrow))
        return EOPNOTSUPP;
    *attr = qp->attr;
    ibv->state = attr->cur_qp_state = attr->qp_state;
    attr->sq_psn = qp->requester.sent & PSN_MASK;
    attr->rq_psn = qp->responder.psn;
    *init = (struct ibv_qp_init_attr){
        .qp_context = ibv->qp_context,
        .send_cq = ibv->send_cq,
        .recv_cq = ibv->recv_cq,
        .srq = ibv->srq,
        .cap = attr->cap,
        .qp_type = ibv->qp_type,
        .sq_sig_all = qp->signal_all,
    };
    return 0;
}

/* After this, nothing in the node refers to the QP. */
void qp_retire(struct qp *qp)
{
    struct node *node = qp->context->node;
    trace_qp_destroyed(qp);
    qp_reset(qp);
    event_queue_forget(node, &qp->context->async, &qp->events);
    node->qps[qp->ibv.qp_num % QPS_PER_NODE] = NULL;
    list_remove(&qp->entry);
    change_users(qp, -1);
}

int ibv_destroy_qp(struct ibv_qp *ibv)
{
    struct qp *qp = (struct qp *)ibv;
    struct node *node = context_lock_even_if_failed(ibv->context);
    if (!node)
        return EIO;
    bool attached = qp->attachments;
    if (!attached)
        qp_retire(qp);
    node_unlock(node);
    if (attached)
        return EBUSY;
    await_acks(&ibv->mutex, &ibv->cond, &ibv->events_completed, &qp->events);
    free_qp(qp);
    return 0;
}

void qp_install(struct verbs_context *verbs)
{
    verbs->create_qp_ex = create_qp_ex;
}
