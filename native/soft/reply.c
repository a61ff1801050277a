/* What an RC responder sends back: read data, the results of atomics, and acknowledgements.
 * One acknowledgement covers a whole burst of requests.
 */
#include "objects.h"

void reply_acknowledge(struct qp *qp, uint8_t syndrome, uint32_t psn)
{
    qp->responder.acknowledgement.due = true;
    qp->responder.acknowledgement.syndrome = syndrome;
    qp->responder.acknowledgement.psn = psn & PSN_MASK;
    qp_schedule(qp);
}

static bool may_reply(const struct qp *qp, uint32_t access)
{
    unsigned pending = 0;
    for (unsigned i = 0; i < qp->responder.reply_count; i++)
        pending += !qp->responder.replies[i].repeated;
    return qp->attr.qp_access_flags & access && pending < qp->attr.max_dest_rd_atomic;
}

/* A reply acknowledges all that came before it. */
static enum syndrome enqueue(struct responder *responder, struct reply reply)
{
    responder->replies[responder->reply_count++] = reply;
    responder->acknowledgement.due = false;
    return ACK;
}

static struct reply read_reply(const struct packet *packet)
{
    return (struct reply){
        .psn = packet->psn,
        .key = packet->key,
        .address = packet->address,
        .remaining = packet->total,
    };
}

enum syndrome reply_to_read(struct qp *qp, const struct packet *packet)
{
    if (!may_reply(qp, IBV_ACCESS_REMOTE_READ))
        return NAK_INVALID_REQUEST;
    if (packet->total &&
        !remote_memory(qp, packet->key, packet->address, packet->total, IBV_ACCESS_REMOTE_READ))
        return NAK_ACCESS;
    return enqueue(&qp->responder, read_reply(packet));
}

enum syndrome reply_to_atomic(struct qp *qp, const struct packet *packet)
{
    struct responder *responder = &qp->responder;
    struct reply reply = {.atomic = true, .psn = packet->psn, .remaining = sizeof reply.original};
    struct atomic_operands operands;
    memcpy(&operands, packet + 1, sizeof operands);
    if (!may_reply(qp, IBV_ACCESS_REMOTE_ATOMIC) || packet->address % sizeof reply.original)
        return NAK_INVALID_REQUEST;
    uint8_t *memory = remote_memory(qp, packet->key, packet->address, sizeof reply.original,
                                    IBV_ACCESS_REMOTE_ATOMIC);
    if ((uintptr_t)memory % sizeof reply.original)
        return NAK_INVALID_REQUEST;
    if (!memory || !dma_atomic(memory, packet->kind, operands, &reply.original))
        return NAK_ACCESS;
    responder->past_atomics[responder->atomic_count++ % MAX_RD_ATOMIC] = reply;
    return enqueue(responder, reply);
}

/* The requester has gone back, so it will ask again for whatever is queued from there on. */
static void repeat(struct qp *qp, struct reply reply)
{
    struct responder *responder = &qp->responder;
    for (; responder->reply_count; responder->reply_count--) {
        const struct reply *last = &responder->replies[responder->reply_count - 1];
        if (psn_distance(last->psn + packets_for(last->remaining, qp_mtu(qp)), reply.psn) <= 0)
            break;
    }
    reply.repeated = true;
    if (responder->reply_count < MAX_RD_ATOMIC)
        responder->replies[responder->reply_count++] = reply;
    qp_schedule(qp);
}

/* Answers a request that was carried out before. An atomic must not happen twice. */
void reply_again(struct qp *qp, const struct packet *packet)
{
    struct responder *responder = &qp->responder;
    if (packet->kind == PACKET_SEND || packet->kind == PACKET_WRITE) {
        if (!responder->acknowledgement.due)
            reply_acknowledge(qp, ACK, responder->psn - 1);
    } else if (packet->kind == PACKET_READ) {
        if (qp->attr.qp_access_flags & IBV_ACCESS_REMOTE_READ)
            repeat(qp, read_reply(packet));
    } else {
        for (unsigned i = 0; i < MAX_RD_ATOMIC; i++)
            if (responder->past_atomics[i].atomic && responder->past_atomics[i].psn == packet->psn)
                repeat(qp, responder->past_atomics[i]);
    }
}

static struct packet *prepare(struct qp *qp, enum packet_kind kind, uint32_t psn, size_t length)
{
    struct packet *packet = wire_prepare(qp, &qp->attr.ah_attr, qp->attr.dest_qp_num, length);
    if (packet) {
        packet->kind = kind;
        packet->psn = psn;
        packet->syndrome = ACK;
        packet->total = qp->responder.messages;
    }
    return packet;
}

static bool fetch(struct qp *qp, const struct reply *reply, void *out, uint32_t length)
{
    if (reply->atomic)
        memcpy(out, &reply->original, length);
    if (reply->atomic || !length)
        return true;
    uint8_t *memory = remote_memory(qp, reply->key, reply->address, length, IBV_ACCESS_REMOTE_READ);
    return memory && dma_copy(out, memory, length);
}

/* Sends one packet of the oldest reply. Returns false if it must wait. */
static bool send_reply_packet(struct qp *qp)
{
    struct responder *responder = &qp->responder;
    struct reply *reply = &responder->replies[0];
    uint32_t length = MIN(reply->remaining, qp_mtu(qp));
    struct packet *packet = prepare(
        qp, reply->atomic ? PACKET_ATOMIC_RESPONSE : PACKET_READ_RESPONSE, reply->psn, length);
    if (!packet)
        return false;
    if (!fetch(qp, reply, packet + 1, length)) {
        responder->reply_count = 0;
        responder_fail(qp, NAK_ACCESS, reply->psn);
        return true;
    }
    packet->flags = (reply->begun ? 0 : FIRST) | (length == reply->remaining ? LAST : 0);
    wire_send(qp, packet);
    reply->begun = true;
    reply->psn = (reply->psn + 1) & PSN_MASK;
    reply->address += length;
    reply->remaining -= length;
    if (!reply->remaining)
        memmove(reply, reply + 1, --responder->reply_count * sizeof *reply);
    return true;
}

/* Returns whether everything went out. It runs in the error state too, for the last NAK. */
bool replies_transmit(struct qp *qp)
{
    struct responder *responder = &qp->responder;
    while (responder->reply_count)
        if (!send_reply_packet(qp))
            return false;
    if (!responder->acknowledgement.due)
        return true;
    struct packet *packet = prepare(qp, PACKET_ACK, responder->acknowledgement.psn, 0);
    if (!packet)
        return false;
    packet->syndrome = responder->acknowledgement.syndrome;
    responder->acknowledgement.due = false;
    wire_send(qp, packet);
    return true;
}
