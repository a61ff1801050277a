/* The receiving half of a connected QP: puts requests in order and carries them out. */
#include "objects.h"

void responder_fail(struct qp *qp, enum syndrome syndrome, uint32_t psn)
{
    reply_acknowledge(qp, syndrome, psn);
    /* A failed receive has already reported the error and moved the QP to ERR. */
    if (qp->attr.qp_state == IBV_QPS_ERR)
        return;
    raise_event(qp->context, &qp->events,
                syndrome == NAK_ACCESS ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
    qp_enter_error(qp);
}

static enum syndrome fail_receive(struct qp *qp, enum ibv_wc_status status)
{
    receive_fail(qp, status);
    qp_enter_error(qp);
    bool senders_fault = status == IBV_WC_LOC_LEN_ERR || status == IBV_WC_REM_INV_REQ_ERR;
    return senders_fault ? NAK_INVALID_REQUEST : NAK_OPERATION;
}

static enum syndrome complete(struct qp *qp, const struct packet *last, enum ibv_wc_opcode opcode)
{
    enum ibv_wc_status fault = faults_trigger(qp->context, TRIGGER_RECEIVE, qp->ibv.qp_num);
    if (fault)
        return fail_receive(qp, fault);
    receive_complete(qp, last, (struct ibv_wc){.opcode = opcode, .byte_len = qp->responder.offset});
    return ACK;
}

static enum syndrome take_send(struct qp *qp, const struct packet *packet)
{
    struct responder *responder = &qp->responder;
    if (!receive_take(qp))
        return NAK_RNR;
    enum ibv_wc_status status = receive_fill(qp, responder->offset, packet + 1, packet->length);
    if (status)
        return fail_receive(qp, status);
    responder->offset += packet->length;
    responder->in_send = !(packet->flags & LAST);
    if (responder->in_send)
        return ACK;
    if (packet->flags & WITH_INVALIDATE && !window_invalidate(qp, packet->immediate))
        return fail_receive(qp, IBV_WC_REM_INV_REQ_ERR);
    return complete(qp, packet, IBV_WC_RECV);
}

static enum syndrome take_write(struct qp *qp, const struct packet *packet)
{
    struct responder *responder = &qp->responder;
    if (!(qp->attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE))
        return NAK_INVALID_REQUEST;
    if (packet->flags & WITH_IMMEDIATE && !receive_take(qp))
        return NAK_RNR;
    /* Each packet names all that is left, so a write that does not fit changes nothing. */
    if (packet->length) {
        uint8_t *memory =
            remote_memory(qp, packet->key, packet->address, MAX(packet->total, packet->length),
                          IBV_ACCESS_REMOTE_WRITE);
        if (!memory || !dma_copy(memory, packet + 1, packet->length))
            return NAK_ACCESS;
    }
    responder->offset += packet->length;
    responder->in_write = !(packet->flags & LAST);
    return packet->flags & WITH_IMMEDIATE ? complete(qp, packet, IBV_WC_RECV_RDMA_WITH_IMM) : ACK;
}

static bool continues_properly(const struct qp *qp, const struct packet *packet)
{
    const struct responder *responder = &qp->responder;
    if (packet->flags & LAST ? packet->length > qp_mtu(qp) : packet->length != qp_mtu(qp))
        return false;
    if (packet->flags & FIRST)
        return !responder->in_send && !responder->in_write;
    return packet->kind == PACKET_SEND ? responder->in_send : responder->in_write;
}

static enum syndrome execute(struct qp *qp, const struct packet *packet)
{
    if (!continues_properly(qp, packet))
        return NAK_INVALID_REQUEST;
    if (packet->flags & FIRST)
        qp->responder.offset = 0;
    switch (packet->kind) {
    case PACKET_SEND:
        return take_send(qp, packet);
    case PACKET_WRITE:
        return take_write(qp, packet);
    case PACKET_READ:
        return reply_to_read(qp, packet);
    default:
        return reply_to_atomic(qp, packet);
    }
}

static void receive_expected(struct qp *qp, const struct packet *packet)
{
    struct responder *responder = &qp->responder;
    enum syndrome outcome = execute(qp, packet);
    responder->nak_sent = outcome != ACK;
    if (outcome == NAK_RNR) {
        count(qp->context, COUNT_rnr_naks);
        reply_acknowledge(qp, NAK_RNR | qp->attr.min_rnr_timer, packet->psn);
        return;
    }
    if (outcome != ACK) {
        responder_fail(qp, outcome, packet->psn);
        return;
    }
    uint32_t psns = packet->kind == PACKET_READ ? packets_for(packet->total, qp_mtu(qp)) : 1;
    responder->psn = (responder->psn + psns) & PSN_MASK;
    responder->messages += !!(packet->flags & LAST);
    if (packet->kind == PACKET_SEND || packet->kind == PACKET_WRITE)
        reply_acknowledge(qp, ACK, packet->psn);
    else /* At once, so that a read sees memory as it is before the next request. */
        replies_transmit(qp);
}

static void receive_reliable(struct qp *qp, const struct packet *packet)
{
    struct responder *responder = &qp->responder;
    int32_t ahead = psn_distance(packet->psn, responder->psn);
    if (!ahead) {
        receive_expected(qp, packet);
        return;
    }
    count(qp->context, COUNT_dropped_out_of_sequence);
    if (ahead < 0) {
        reply_again(qp, packet);
    } else if (!responder->nak_sent) {
        responder->nak_sent = true;
        count(qp->context, COUNT_sequence_naks);
        reply_acknowledge(qp, NAK_SEQUENCE, responder->psn);
    }
}

/* UC drops the rest of a message after an error, and resynchronizes on the next. */
static void receive_unreliable(struct qp *qp, const struct packet *packet)
{
    struct responder *responder = &qp->responder;
    bool in_order = packet->psn == responder->psn;
    responder->psn = (packet->psn + 1) & PSN_MASK;
    if (packet->flags & FIRST || !in_order)
        responder->in_send = responder->in_write = false;
    if (!(packet->flags & FIRST) && !responder->in_send && !responder->in_write) {
        count(qp->context, COUNT_dropped_out_of_sequence);
        return;
    }
    enum syndrome outcome = execute(qp, packet);
    if (outcome == ACK)
        return;
    responder->in_send = responder->in_write = false;
    count(qp->context, outcome == NAK_RNR ? COUNT_dropped_no_receive : COUNT_dropped_bad_request);
}

void responder_receive(struct qp *qp, const struct packet *packet)
{
    if (qp->attr.qp_state == IBV_QPS_RTR && !qp->responder.established) {
        qp->responder.established = true;
        raise_event(qp->context, &qp->events, IBV_EVENT_COMM_EST);
    }
    if (qp->ibv.qp_type == IBV_QPT_RC)
        receive_reliable(qp, packet);
    else
        receive_unreliable(qp, packet);
}
