/* The state machine of a queue pair. */
#include "objects.h"

#define DRAIN_TIME (5 * MILLISECOND)

enum { UD, UC, RC, TYPES };

/* The attributes that a transition needs and those that it allows, by type of QP. */
struct transition {
    enum ibv_qp_state from, to;
    int required[TYPES], optional[TYPES];
};

enum {
    PARTITION = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
    UD_SETUP = PARTITION | IBV_QP_QKEY,
    CONNECTED_SETUP = PARTITION | IBV_QP_ACCESS_FLAGS,
    PEER = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
    RC_RESPONDER = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    RC_REQUESTER = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
    UD_RUNNING = IBV_QP_CUR_STATE | IBV_QP_QKEY,
    UC_RUNNING = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS,
    RC_RUNNING = UC_RUNNING | IBV_QP_MIN_RNR_TIMER,
    UD_RESTING = IBV_QP_PKEY_INDEX | IBV_QP_QKEY,
    CONNECTED_RESTING = IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
    NOTIFY = IBV_QP_EN_SQD_ASYNC_NOTIFY,
    QP_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND | IBV_ACCESS_OPTIONAL_RANGE,
};

/* Any state may also go to RESET, and any but RESET to ERR. There are no alternate paths. */
static const struct transition transitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, .required = {UD_SETUP, CONNECTED_SETUP, CONNECTED_SETUP}},
    {IBV_QPS_INIT, IBV_QPS_INIT, .optional = {UD_SETUP, CONNECTED_SETUP, CONNECTED_SETUP}},
    {IBV_QPS_INIT, IBV_QPS_RTR, .required = {0, PEER, PEER | RC_RESPONDER},
     .optional = {UD_RESTING, CONNECTED_RESTING, CONNECTED_RESTING}},
    {IBV_QPS_RTR, IBV_QPS_RTS,
     .required = {IBV_QP_SQ_PSN, IBV_QP_SQ_PSN, IBV_QP_SQ_PSN | RC_REQUESTER},
     .optional = {UD_RUNNING, UC_RUNNING, RC_RUNNING}},
    {IBV_QPS_RTS, IBV_QPS_RTS, .optional = {UD_RUNNING, UC_RUNNING, RC_RUNNING}},
    {IBV_QPS_RTS, IBV_QPS_SQD, .optional = {NOTIFY, NOTIFY, NOTIFY}},
    {IBV_QPS_SQD, IBV_QPS_SQD,
     .optional = {UD_RESTING, CONNECTED_RESTING | IBV_QP_AV,
                  CONNECTED_SETUP | IBV_QP_AV | RC_RESPONDER | RC_REQUESTER}},
    {IBV_QPS_SQD, IBV_QPS_RTS, .optional = {UD_RUNNING, UC_RUNNING, RC_RUNNING}},
    {IBV_QPS_SQE, IBV_QPS_RTS, .optional = {UD_RUNNING, UC_RUNNING}},
};

static bool mask_fits(const struct qp *qp, enum ibv_qp_state to, int mask)
{
    enum ibv_qp_state from = qp->attr.qp_state;
    int type = qp->ibv.qp_type == IBV_QPT_UD ? UD : qp->ibv.qp_type == IBV_QPT_UC ? UC : RC;
    mask &= ~IBV_QP_STATE;
    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
        return !mask;
    if (HAS(qp->context, iwarp)) /* The rest is rdma_cm's. It asks for RTS with an empty mask. */
        return from <= IBV_QPS_RTR && to <= IBV_QPS_RTR && !(mask & ~CONNECTED_SETUP);
    for (const struct transition *t = transitions; t < transitions + LENGTH(transitions); t++)
        if (t->from == from && t->to == to)
            return (mask & ~t->optional[type]) == t->required[type];
    return false;
}

static int check_values(const struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
    const struct port_settings *port = &qp->context->settings;
    bool mtu_fits = attr->path_mtu >= IBV_MTU_256 && attr->path_mtu <= IBV_MTU_4096 &&
                    mtu_bytes(attr->path_mtu) <= port->mtu;
#define WRONG(bit, condition) (mask & IBV_QP_##bit && (condition))
    if (WRONG(STATE, attr->qp_state == IBV_QPS_SQD && HAS(qp->context, no_sqd)))
        return EOPNOTSUPP;
    if (WRONG(CUR_STATE, attr->cur_qp_state != qp->attr.qp_state) ||
        WRONG(ACCESS_FLAGS, attr->qp_access_flags & ~QP_ACCESS) ||
        WRONG(PKEY_INDEX, attr->pkey_index >= pkey_table_length(port)) ||
        WRONG(PORT, attr->port_num != PORT_NUMBER) || WRONG(PATH_MTU, !mtu_fits) ||
        WRONG(DEST_QPN, attr->dest_qp_num > MULTICAST_QP) ||
        WRONG(MAX_QP_RD_ATOMIC, attr->max_rd_atomic > MAX_RD_ATOMIC) ||
        WRONG(MAX_DEST_RD_ATOMIC, attr->max_dest_rd_atomic > MAX_RD_ATOMIC) ||
        WRONG(TIMEOUT, attr->timeout > 31) || WRONG(MIN_RNR_TIMER, attr->min_rnr_timer > 31) ||
        WRONG(RETRY_CNT, attr->retry_cnt > 7) || WRONG(RNR_RETRY, attr->rnr_retry > 7))
        return EINVAL;
#undef WRONG
    return mask & IBV_QP_AV ? address_check(qp->context, &attr->ah_attr) : 0;
}

static void store_values(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
#define STORE_IF(bit, field) (qp->attr.field = mask & IBV_QP_##bit ? attr->field : qp->attr.field)
    STORE_IF(ACCESS_FLAGS, qp_access_flags);
    STORE_IF(PKEY_INDEX, pkey_index);
    STORE_IF(PORT, port_num);
    STORE_IF(QKEY, qkey);
    STORE_IF(AV, ah_attr);
    STORE_IF(PATH_MTU, path_mtu);
    STORE_IF(DEST_QPN, dest_qp_num);
    STORE_IF(MAX_QP_RD_ATOMIC, max_rd_atomic);
    STORE_IF(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    STORE_IF(TIMEOUT, timeout);
    STORE_IF(MIN_RNR_TIMER, min_rnr_timer);
    STORE_IF(RETRY_CNT, retry_cnt);
    STORE_IF(RNR_RETRY, rnr_retry);
#undef STORE_IF
    if (mask & IBV_QP_RQ_PSN)
        qp->responder.psn = attr->rq_psn & PSN_MASK;
    if (mask & IBV_QP_SQ_PSN)
        requester_start_at(qp, attr->sq_psn & PSN_MASK);
}

/* Back to as new: outstanding requests vanish without completions. */
void qp_reset(struct qp *qp)
{
    cq_purge(qp->ibv.send_cq, qp);
    if (qp->ibv.recv_cq != qp->ibv.send_cq)
        cq_purge(qp->ibv.recv_cq, qp);
    if (qp->responder.holds_receive)
        qp->rq->occupied--;
    list_remove(&qp->waiting);
    timer_stop(&qp->requester.timer);
    timer_stop(&qp->drain_timer);
    qp->own_rq.posted = qp->own_rq.taken = qp->own_rq.occupied = 0;
    qp->sq = (struct send_queue){
        .entries = qp->sq.entries, .stride = qp->sq.stride, .mask = qp->sq.mask};
    qp->requester = (struct requester){0};
    qp->responder = (struct responder){0};
    qp->attr = (struct ibv_qp_attr){.qp_state = IBV_QPS_RESET, .cap = qp->attr.cap};
}

static void drain_receives(UNUSED struct node *node, struct timer *timer)
{
    struct qp *qp = CONTAINER(timer, struct qp, drain_timer);
    receives_flush(qp);
    if (qp->ibv.srq)
        raise_event(qp->context, &qp->events, IBV_EVENT_QP_LAST_WQE_REACHED);
}

void qp_enter_error(struct qp *qp)
{
    if (qp->attr.qp_state == IBV_QPS_ERR)
        return;
    qp->attr.qp_state = IBV_QPS_ERR;
    trace_qp_state(qp);
    qp->attr.sq_draining = false;
    requester_flush(qp);
    qp->drain_timer.expire = drain_receives;
    if (qp->ibv.srq && HAS(qp->context, srq_drains_late))
        timer_start(qp->context->node, &qp->drain_timer, now() + DRAIN_TIME);
    else
        drain_receives(qp->context->node, &qp->drain_timer);
}

static bool has_overrun(struct ibv_cq *cq)
{
    return LOAD(((struct cq *)cq)->overran);
}

void qps_fail_on_overrun(struct node *node)
{
    LIST_EACH (context, &node->contexts, struct context, entry)
        LIST_EACH (qp, &context->qps, struct qp, entry) {
            if (qp->attr.qp_state == IBV_QPS_RESET || qp->attr.qp_state == IBV_QPS_ERR ||
                !(has_overrun(qp->ibv.send_cq) || has_overrun(qp->ibv.recv_cq)))
                continue;
            raise_event(context, &qp->events, IBV_EVENT_QP_FATAL);
            qp_enter_error(qp);
        }
}

static void move(struct qp *qp, enum ibv_qp_state to, bool notify_when_drained)
{
    if (to == IBV_QPS_RESET) {
        qp_reset(qp);
    } else if (to == IBV_QPS_ERR) {
        qp_enter_error(qp);
    } else if (to != qp->attr.qp_state) {
        qp->attr.qp_state = to;
        qp->attr.sq_draining = to == IBV_QPS_SQD;
        qp->attr.en_sqd_async_notify = notify_when_drained;
        requester_transmit(qp);
    }
}

int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask)
{
    struct qp *qp = (struct qp *)ibv;
    LOCKED struct node *node = context_lock(ibv->context);
    if (!node)
        return EIO;
    enum ibv_qp_state to = mask & IBV_QP_STATE ? attr->qp_state : qp->attr.qp_state;
    if (to == IBV_QPS_SQD && HAS(qp->context, iwarp)) /* How rdma_disconnect closes it. */
        to = IBV_QPS_ERR;
    int error = mask_fits(qp, to, mask) ? check_values(qp, attr, mask) : EINVAL;
    if (error)
        return error;
    store_values(qp, attr, mask);
    move(qp, to, mask & IBV_QP_EN_SQD_ASYNC_NOTIFY && attr->en_sqd_async_notify);
    ibv->state = to;
    trace_qp_state(qp);
    return 0;
}
