/* What makes RC reliable, on the requester's side: responses, timeouts and going back to resend. */
#include "objects.h"

#define ACK_TIMEOUT_UNIT 4096 /* 4.096 microseconds, doubled for each step of attr.timeout. */
#define MIN_ACK_TIMEOUT (UINT64_C(1) << 20)
#define LIVENESS_INTERVAL (UINT64_C(1) << 27) /* For a QP that would wait for ever. */

enum { RNR_RETRY_FOR_EVER = 7 };

static void start_ack_timer(struct qp *qp);

/* 10, 20, 30, 40, 60, 80, 120... microseconds, and 655 ms for code 0. */
static uint64_t rnr_delay(unsigned code)
{
    unsigned step = code ? code : 32;
    return (step == 1 ? 10 : (step % 2 ? 30 : 20) << (step / 2 - 1)) * MICROSECOND;
}

static struct link *link_of(struct qp *qp)
{
    return link_to_qp(qp->context->node, qp->attr.dest_qp_num);
}

static void fail_oldest(struct qp *qp, enum ibv_wc_status status)
{
    request_at(&qp->sq, qp->sq.done)->status = status;
    requester_complete(qp);
}

static void go_back(struct qp *qp)
{
    qp->requester.psn = qp->requester.acked;
    qp->sq.next = qp->sq.done;
    qp_schedule(qp);
}

static void retry(struct qp *qp)
{
    struct requester *requester = &qp->requester;
    timer_stop(&requester->timer);
    requester->recovering = true;
    if (requester->retries++ >= qp->attr.retry_cnt)
        fail_oldest(qp, IBV_WC_RETRY_EXC_ERR);
    else
        go_back(qp);
}

/* Hardware answers whatever its host is doing, but our peer is a process that may be waiting for a
 * CPU or stopped in a debugger. So time counts against a QP only once its packets have been read.
 */
static void ack_timer_expires(struct node *node, struct timer *timer)
{
    struct qp *qp = CONTAINER(timer, struct qp, requester.timer);
    struct requester *requester = &qp->requester;
    struct link *link = link_of(qp);
    if (requester->acked == requester->sent)
        return;
    bool unread =
        requester->psn == requester->acked || link_is_unread(link, requester->ring_position);
    if (!requester->progressed)
        link_drain(node, link);
    if (requester->acked == requester->sent || listed(&timer->entry))
        return;
    bool gone = !requester->progressed && link_peer_is_gone(node, link);
    if (!gone && (requester->progressed || unread || !qp->attr.timeout)) {
        start_ack_timer(qp);
        return;
    }
    count(qp->context, COUNT_ack_timeouts);
    retry(qp);
}

/* Progress only sets a flag, which saves reading the clock for each packet. A timeout therefore
 * comes after one to two periods; InfiniBand allows up to four. */
static void start_ack_timer(struct qp *qp)
{
    uint64_t period = (uint64_t)ACK_TIMEOUT_UNIT << qp->attr.timeout;
    period = qp->attr.timeout ? MAX(period, MIN_ACK_TIMEOUT) : LIVENESS_INTERVAL;
    qp->requester.progressed = false;
    qp->requester.timer.expire = ack_timer_expires;
    /* Rounded, so that many QPs share one wake-up. */
    timer_start(qp->context->node, &qp->requester.timer, ROUND_UP(now() + period, period / 8));
}

/* Called after each packet. */
void requester_await_ack(struct qp *qp)
{
    qp->requester.ring_position = link_of(qp)->written;
    if (!listed(&qp->requester.timer.entry))
        start_ack_timer(qp);
}

static void rnr_timer_expires(UNUSED struct node *node, struct timer *timer)
{
    struct qp *qp = CONTAINER(timer, struct qp, requester.timer);
    qp->requester.awaiting_receive = false;
    go_back(qp);
}

static void await_receive(struct qp *qp, unsigned delay_code)
{
    struct requester *requester = &qp->requester;
    if (qp->attr.rnr_retry != RNR_RETRY_FOR_EVER &&
        requester->rnr_retries++ >= qp->attr.rnr_retry) {
        fail_oldest(qp, HAS(qp->context, iwarp) ? IBV_WC_REM_OP_ERR : IBV_WC_RNR_RETRY_EXC_ERR);
        return;
    }
    requester->retries = 0;
    requester->awaiting_receive = true;
    requester->timer.expire = rnr_timer_expires;
    timer_start(qp->context->node, &requester->timer, now() + rnr_delay(delay_code));
}

static void advance(struct qp *qp, uint64_t acked)
{
    struct requester *requester = &qp->requester;
    requester->acked = acked;
    requester->psn = MAX(requester->psn, acked);
    requester->retries = requester->rnr_retries = 0;
    requester->progressed = true;
    requester->recovering = false;
    requester_complete(qp);
}

/* A response acknowledges all earlier packets. Returns false if that cannot be accepted, because
 * the data of an earlier read is missing or the QP has failed on the way. */
static bool acknowledge_before(struct qp *qp, uint64_t end)
{
    struct send_queue *sq = &qp->sq;
    while (qp->requester.acked < end && sq->done != sq->started) {
        const struct request *oldest = request_at(sq, sq->done);
        if (expects_data(oldest->opcode)) {
            if (!qp->requester.recovering && !qp->requester.awaiting_receive)
                retry(qp);
            return false;
        }
        advance(qp, MIN(end, oldest->psn + oldest->packets));
    }
    return qp->attr.qp_state != IBV_QPS_ERR;
}

static void receive_data(struct qp *qp, const struct packet *packet)
{
    const struct request *request = request_at(&qp->sq, qp->sq.done);
    uint32_t offset = (qp->requester.acked - request->psn) * qp_mtu(qp);
    bool fits = packet->kind == PACKET_READ_RESPONSE ? request->opcode == IBV_WR_RDMA_READ
                                                     : is_atomic(request->opcode);
    enum ibv_wc_status status = IBV_WC_BAD_RESP_ERR;
    if (fits && packet->length == MIN(request->length - offset, qp_mtu(qp)))
        status = scatter(qp->ibv.pd, request->sges, request->num_sge, offset, packet + 1,
                         packet->length);
    if (status)
        fail_oldest(qp, status);
    else
        advance(qp, qp->requester.acked + 1);
}

static void receive_nak(struct qp *qp, uint8_t syndrome)
{
    if (syndrome == NAK_INVALID_REQUEST)
        fail_oldest(qp, IBV_WC_REM_INV_REQ_ERR);
    else if (syndrome == NAK_ACCESS)
        fail_oldest(qp, IBV_WC_REM_ACCESS_ERR);
    else if (syndrome == NAK_OPERATION)
        fail_oldest(qp, IBV_WC_REM_OP_ERR);
    else if (qp->requester.awaiting_receive)
        return;
    else if (syndrome == NAK_SEQUENCE)
        retry(qp);
    else
        await_receive(qp, syndrome & ~SYNDROME_CLASS);
}

void requester_receive(struct qp *qp, const struct packet *packet)
{
    struct requester *requester = &qp->requester;
    int32_t ahead = psn_distance(packet->psn, requester->acked);
    uint64_t psn = requester->acked + ahead;
    if (ahead < 0 || psn >= requester->sent)
        return;
    bool plain_ack = packet->kind == PACKET_ACK && packet->syndrome == ACK;
    if (!acknowledge_before(qp, psn + plain_ack))
        return;
    if (packet->kind != PACKET_ACK)
        receive_data(qp, packet);
    else if (!plain_ack)
        receive_nak(qp, packet->syndrome);
    /* A fence or the limit on reads may have held the next request back. */
    if (qp->sq.next != qp->sq.posted)
        qp_schedule(qp);
}
