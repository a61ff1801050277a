/* The sending half of a QP: requests become packets, and finished requests completions. */
#include "objects.h"

#define USE_OWN_QKEY (1u << 31)

static const struct operation {
    uint8_t packet_kind, last_flags;
    enum ibv_wc_opcode completion;
} operations[] = {
    [IBV_WR_SEND] = {PACKET_SEND, 0, IBV_WC_SEND},
    [IBV_WR_SEND_WITH_IMM] = {PACKET_SEND, WITH_IMMEDIATE, IBV_WC_SEND},
    [IBV_WR_SEND_WITH_INV] = {PACKET_SEND, WITH_INVALIDATE, IBV_WC_SEND},
    [IBV_WR_RDMA_WRITE] = {PACKET_WRITE, 0, IBV_WC_RDMA_WRITE},
    [IBV_WR_RDMA_WRITE_WITH_IMM] = {PACKET_WRITE, WITH_IMMEDIATE, IBV_WC_RDMA_WRITE},
    [IBV_WR_RDMA_READ] = {PACKET_READ, 0, IBV_WC_RDMA_READ},
    [IBV_WR_ATOMIC_CMP_AND_SWP] = {PACKET_COMPARE_SWAP, 0, IBV_WC_COMP_SWAP},
    [IBV_WR_ATOMIC_FETCH_AND_ADD] = {PACKET_FETCH_ADD, 0, IBV_WC_FETCH_ADD},
    [WR_ATOMIC_WRITE] = {PACKET_WRITE, 0, WC_ATOMIC_WRITE},
    [IBV_WR_BIND_MW] = {.completion = IBV_WC_BIND_MW},
    [IBV_WR_LOCAL_INV] = {.completion = IBV_WC_LOCAL_INV},
};

void requester_start_at(struct qp *qp, uint64_t psn)
{
    qp->sq.posted_psn = qp->requester.acked = qp->requester.psn = qp->requester.sent = psn;
}

static void complete_oldest(struct qp *qp, enum ibv_wc_status status)
{
    uint32_t index = qp->sq.done++;
    const struct request *request = request_at(&qp->sq, index);
    qp->sq.reads_done += expects_data(request->opcode);
    if (!status && !(request->flags & IBV_SEND_SIGNALED))
        return;
    struct cqe entry = {.wc = {.wr_id = request->wr_id, .status = status}, .qp = qp};
    entry.send_index = index;
    if (!status) {
        entry.wc.opcode = operations[request->opcode].completion;
        entry.wc.byte_len = request->length;
    }
    cq_push(qp->ibv.send_cq, &entry, false);
}

void requester_flush(struct qp *qp)
{
    struct send_queue *sq = &qp->sq;
    timer_stop(&qp->requester.timer);
    while (sq->done != sq->posted)
        complete_oldest(qp, IBV_WC_WR_FLUSH_ERR);
    sq->next = sq->started = sq->posted;
    requester_start_at(qp, qp->requester.sent);
}

/* UD and UC QPs go to SQE, in which they still receive. */
static void fail(struct qp *qp, enum ibv_wc_status status)
{
    complete_oldest(qp, status);
    if (qp->ibv.qp_type == IBV_QPT_RC) {
        qp_enter_error(qp);
    } else {
        qp->attr.qp_state = IBV_QPS_SQE;
        trace_qp_state(qp);
        qp->attr.sq_draining = false;
        requester_flush(qp);
    }
}

/* Completes, in order, the requests that are acknowledged or have failed. */
void requester_complete(struct qp *qp)
{
    struct send_queue *sq = &qp->sq;
    while (sq->done != sq->started) {
        const struct request *request = request_at(sq, sq->done);
        if (request->status) {
            fail(qp, request->status);
            return;
        }
        if (qp->requester.acked < request->psn + request->packets)
            return;
        /* An acknowledgement can overtake a retransmission. */
        if (sq->next == sq->done)
            sq->next++;
        complete_oldest(qp, IBV_WC_SUCCESS);
    }
    if (qp->attr.sq_draining) {
        qp->attr.sq_draining = false;
        if (qp->attr.en_sqd_async_notify)
            raise_event(qp->context, &qp->events, IBV_EVENT_SQ_DRAINED);
    }
}

static bool may_start(const struct qp *qp, const struct request *request)
{
    uint32_t reads = request->reads_before - qp->sq.reads_done;
    if (qp->attr.qp_state != IBV_QPS_RTS || (reads && request->flags & IBV_SEND_FENCE))
        return false;
    if (reads && reads >= qp->attr.max_rd_atomic && expects_data(request->opcode))
        return false;
    return request->psn + request->packets - qp->requester.acked < PSN_WINDOW;
}

static enum ibv_wc_status start(struct qp *qp, const struct request *request)
{
    if (request->opcode == IBV_WR_BIND_MW)
        return window_bind(qp, &request->binding);
    if (request->opcode == IBV_WR_LOCAL_INV)
        return window_invalidate(qp, request->immediate) ? IBV_WC_SUCCESS : IBV_WC_MW_BIND_ERR;
    /* Better to find a bad key now than with half of the message sent. */
    bool gathers = !expects_data(request->opcode) && !(request->flags & IBV_SEND_INLINE);
    if (gathers && request->packets > 1 && !sges_allow(qp, request->sges, request->num_sge, 0))
        return IBV_WC_LOC_PROT_ERR;
    if (request->opcode == IBV_WR_RDMA_READ && HAS(qp->context, read_needs_remote_write) &&
        !sges_allow(qp, request->sges, request->num_sge, IBV_ACCESS_REMOTE_WRITE))
        return IBV_WC_LOC_PROT_ERR;
    return IBV_WC_SUCCESS;
}

static struct packet *prepare(struct qp *qp, const struct request *request, uint32_t length)
{
    if (qp->ibv.qp_type != IBV_QPT_UD)
        return wire_prepare(qp, &qp->attr.ah_attr, qp->attr.dest_qp_num, length);
    struct packet *packet =
        wire_prepare(qp, &request->datagram.address, request->datagram.qp_num, length);
    if (packet)
        packet->key =
            request->datagram.qkey & USE_OWN_QKEY ? qp->attr.qkey : request->datagram.qkey;
    return packet;
}

/* Returns false if the packet must wait, or the request has failed. */
static bool send_packet(struct qp *qp, struct request *request)
{
    struct requester *requester = &qp->requester;
    const struct operation *operation = &operations[request->opcode];
    bool fetches = expects_data(request->opcode), atomic = is_atomic(request->opcode);
    uint32_t mtu = request->packets > 1 ? qp_mtu(qp) : request->length;
    uint32_t offset = (requester->psn - request->psn) * mtu, left = request->length - offset;
    uint32_t length = atomic ? sizeof request->remote.operands : fetches ? 0 : MIN(left, mtu);

    struct packet *packet = prepare(qp, request, length);
    if (!packet)
        return false;
    if (atomic)
        memcpy(packet + 1, &request->remote.operands, length);
    else if (length &&
             (request->status = gather(qp, request, offset, (void *)(packet + 1), length)))
        return false;
    if (request->flags & IBV_SEND_IP_CSUM && HAS(qp->context, ip_checksums))
        ip_checksums_fill((uint8_t *)(packet + 1), length);

    uint8_t flags = fetches || !offset ? FIRST : 0;
    if (fetches || length == left) {
        flags |= LAST | operation->last_flags;
        flags |= request->flags & IBV_SEND_SOLICITED ? SOLICITED : 0;
    }
    packet->kind = operation->packet_kind;
    packet->flags = flags;
    packet->psn = requester->psn & PSN_MASK;
    packet->immediate = request->immediate;
    if (operation->packet_kind != PACKET_SEND) {
        packet->address = request->remote.address + offset;
        packet->key = request->remote.key;
        packet->total = left;
    }
    wire_send(qp, packet);

    /* A read takes a PSN for each packet of its response. */
    requester->psn = fetches ? request->psn + request->packets : requester->psn + 1;
    requester->sent = MAX(requester->sent, requester->psn);
    if (qp->ibv.qp_type == IBV_QPT_RC)
        requester_await_ack(qp);
    else
        requester->acked = requester->psn;
    return true;
}

static bool send_next(struct qp *qp)
{
    struct send_queue *sq = &qp->sq;
    struct request *request = request_at(sq, sq->next);
    if (sq->next == sq->started) {
        if (!may_start(qp, request))
            return false;
        sq->started++;
        if (!request->status)
            request->status = start(qp, request);
    }
    if (request->status)
        return false;
    while (qp->requester.psn < request->psn + request->packets)
        if (!send_packet(qp, request))
            return false;
    sq->next++;
    return true;
}

void requester_transmit(struct qp *qp)
{
    while (qp->sq.next != qp->sq.posted && !qp->requester.awaiting_receive && send_next(qp))
        continue;
    requester_complete(qp);
}
