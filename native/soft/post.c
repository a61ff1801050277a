/* Posting to a send queue. Errors that hardware finds only later are reported in the completion. */
#include "objects.h"

enum { KNOWN_FLAGS = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE };

bool opcode_is_supported(const struct qp *qp, enum ibv_wr_opcode opcode)
{
    enum ibv_qp_type type = qp->ibv.qp_type;
    switch (opcode) {
    case IBV_WR_SEND:
        return true;
    case IBV_WR_SEND_WITH_IMM:
        return !HAS(qp->context, no_send_with_immediate);
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
    case IBV_WR_BIND_MW:
    case IBV_WR_LOCAL_INV:
        return type != IBV_QPT_UD;
    case IBV_WR_RDMA_READ:
        return type == IBV_QPT_RC;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return type == IBV_QPT_RC && !HAS(qp->context, no_atomics);
    case IBV_WR_SEND_WITH_INV:
        return type == IBV_QPT_RC && !HAS(qp->context, no_send_with_invalidate);
    default:
        return opcode == WR_ATOMIC_WRITE && type == IBV_QPT_RC &&
               !*qp->context->settings.profile.name;
    }
}

static uint64_t length_of(const struct ibv_send_wr *wr)
{
    uint64_t length = 0;
    for (int i = 0; i < wr->num_sge && !is_local(wr->opcode); i++)
        length += wr->sg_list[i].length;
    return length;
}

static unsigned flags_of(const struct qp *qp, const struct ibv_send_wr *wr)
{
    unsigned flags = wr->send_flags | (qp->signal_all ? IBV_SEND_SIGNALED : 0);
    return HAS(qp->context, ignores_inline_flag) ? flags & ~IBV_SEND_INLINE : flags;
}

static bool is_well_formed(const struct qp *qp, const struct ibv_send_wr *wr)
{
    unsigned flags = flags_of(qp, wr);
    if (flags & IBV_SEND_IP_CSUM && qp->ibv.qp_type == IBV_QPT_UD &&
        profile_offers_ip_checksums(qp->context))
        flags &= ~IBV_SEND_IP_CSUM;
    if (!opcode_is_supported(qp, wr->opcode) || flags & ~KNOWN_FLAGS)
        return false;
    if (HAS(qp->context, signaled_sends_only) && (flags & ~IBV_SEND_INLINE) != IBV_SEND_SIGNALED)
        return false;
    if (is_local(wr->opcode))
        return wr->opcode != IBV_WR_BIND_MW || wr->bind_mw.mw;
    if (wr->opcode == WR_ATOMIC_WRITE)
        return wr->num_sge == 1 && length_of(wr) == sizeof(uint64_t);
    if ((uint32_t)wr->num_sge > qp->attr.cap.max_send_sge)
        return false;
    if (flags & IBV_SEND_INLINE &&
        (expects_data(wr->opcode) || length_of(wr) > qp->attr.cap.max_inline_data))
        return false;
    return qp->ibv.qp_type != IBV_QPT_UD || wr->wr.ud.ah;
}

/* `ahead` requests are to be posted before this one. */
static int check(const struct qp *qp, const struct ibv_send_wr *wr, uint32_t ahead)
{
    if (qp->attr.qp_state < IBV_QPS_RTS || qp_refuses_posts(qp) || !is_well_formed(qp, wr))
        return EINVAL;
    return qp->sq.posted + ahead - qp->sq.freed < qp->attr.cap.max_send_wr ? 0 : ENOMEM;
}

static void copy_data(struct request *request, const struct ibv_send_wr *wr)
{
    uint8_t *inline_data = (uint8_t *)request->sges;
    request->num_sge = wr->num_sge;
    for (int i = 0; i < wr->num_sge; i++) {
        const struct ibv_sge *sge = &wr->sg_list[i];
        if (!(request->flags & IBV_SEND_INLINE))
            request->sges[i] = *sge;
        else if (sge->length)
            inline_data = mempcpy(inline_data, (void *)(uintptr_t)sge->addr, sge->length);
    }
}

static void copy_target(struct request *request, const struct qp *qp, const struct ibv_send_wr *wr)
{
    if (qp->ibv.qp_type == IBV_QPT_UD) {
        request->datagram.address = ((struct ah *)wr->wr.ud.ah)->attr;
        request->datagram.qp_num = wr->wr.ud.remote_qpn & MULTICAST_QP;
        request->datagram.qkey = wr->wr.ud.remote_qkey;
    } else if (wr->opcode == IBV_WR_BIND_MW) {
        const struct ibv_mw_bind_info *info = &wr->bind_mw.bind_info;
        request->binding = (struct binding){
            .address = info->addr,
            .length = info->length,
            .access = info->mw_access_flags,
            .region_key = info->mr ? info->mr->lkey : 0,
            .window_key = wr->bind_mw.mw->rkey,
            .new_key = wr->bind_mw.rkey,
        };
    } else if (is_atomic(wr->opcode)) {
        request->remote.address = wr->wr.atomic.remote_addr;
        request->remote.key = wr->wr.atomic.rkey;
        request->remote.operands.compare_add = wr->wr.atomic.compare_add;
        request->remote.operands.swap = wr->wr.atomic.swap;
    } else {
        request->remote.address = wr->wr.rdma.remote_addr;
        request->remote.key = wr->wr.rdma.rkey;
    }
}

static enum ibv_wc_status initial_status(struct qp *qp, const struct ibv_send_wr *wr,
                                         uint64_t length)
{
    bool datagram = qp->ibv.qp_type == IBV_QPT_UD;
    if (length > (datagram ? qp_mtu(qp) : qp->context->settings.profile.max_message) ||
        (is_atomic(wr->opcode) && length != sizeof(uint64_t)))
        return IBV_WC_LOC_LEN_ERR;
    if ((datagram && wr->wr.ud.ah->pd != qp->ibv.pd) ||
        (expects_data(wr->opcode) && !qp->attr.max_rd_atomic))
        return IBV_WC_LOC_QP_OP_ERR;
    if (qp->attr.qp_state == IBV_QPS_SQE || qp->attr.qp_state == IBV_QPS_ERR)
        return IBV_WC_WR_FLUSH_ERR;
    /* It travels as a plain write, which is a single store if it is aligned. */
    if (wr->opcode == WR_ATOMIC_WRITE && wr->wr.rdma.remote_addr % sizeof(uint64_t))
        return IBV_WC_REM_INV_REQ_ERR;
    return faults_trigger(qp->context, TRIGGER_SEND, qp->ibv.qp_num);
}

static void enqueue(struct qp *qp, const struct ibv_send_wr *wr)
{
    struct send_queue *sq = &qp->sq;
    struct request *request = request_at(sq, sq->posted++);
    uint64_t length = length_of(wr);
    request->wr_id = wr->wr_id;
    request->opcode = wr->opcode;
    request->flags = flags_of(qp, wr);
    request->immediate = wr->imm_data;
    request->length = length;
    request->status = initial_status(qp, wr, length);
    request->psn = sq->posted_psn;
    request->packets =
        request->status || is_local(wr->opcode) ? 0 : packets_for(length, qp_mtu(qp));
    request->reads_before = sq->reads_posted;
    sq->posted_psn += request->packets;
    sq->reads_posted += expects_data(wr->opcode);
    copy_target(request, qp, wr);
    if (!is_local(wr->opcode))
        copy_data(request, wr);
}

static void ring_doorbell(struct qp *qp)
{
    if (qp->attr.qp_state == IBV_QPS_SQE || qp->attr.qp_state == IBV_QPS_ERR)
        requester_flush(qp);
    else if (!listed(&qp->waiting))
        requester_transmit(qp);
}

int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    struct qp *qp = (struct qp *)ibv;
    LOCKED struct node *node = context_lock_even_if_failed(ibv->context);
    int error = node ? 0 : EIO;
    for (; wr && !error && !(error = check(qp, wr, 0)); wr = wr->next)
        enqueue(qp, wr);
    if (error)
        *bad_wr = wr;
    if (node)
        ring_doorbell(qp);
    return error;
}

/* Called without the lock. */
int post_all_or_none(struct qp *qp, struct ibv_send_wr *first)
{
    LOCKED struct node *node = context_lock_even_if_failed(qp->ibv.context);
    int error = node ? 0 : EIO;
    uint32_t ahead = 0;
    for (struct ibv_send_wr *wr = first; wr && !error; wr = wr->next)
        error = check(qp, wr, ahead++);
    if (error)
        return error;
    for (struct ibv_send_wr *wr = first; wr; wr = wr->next)
        enqueue(qp, wr);
    ring_doorbell(qp);
    return 0;
}

void post_install(struct verbs_context *verbs)
{
    verbs->context.ops.post_send = post_send;
}
