/* The CM protocol for one id, with the events, timers and errors that Linux gives it.
 *
 *     connected:  REQ -> REP -> RTU, or a REJ at any step;  later DREQ -> DREP
 *     datagram:   SIDR_REQ -> SIDR_REP
 *
 * listener.c takes in the REQ or SIDR_REQ, and makes the passive id.
 */
#include "cm.h"

/* perftest and qperf tell their client to connect just before they listen, and count on the time
 * that a real connect takes. So a request waits this long for a listener. */
#define LISTEN_GRACE (100 * MILLISECOND)

enum { IPOIB_QKEY = 0x0b1b, MAX_RETRY_COUNT = 7 };

static struct message message_from(const struct cm_id *id, enum message_kind kind)
{
    return (struct message){
        .kind = kind,
        .transaction = id->connection.transaction,
        .local_id = id->comm_id,
        .remote_id = id->connection.remote_id,
    };
}

static void send_message(struct cm_id *id, const struct message *message)
{
    gsi_send_message(id->cm, id->connection.peer, &id->path, message);
}

static void send_plain(struct cm_id *id, enum message_kind kind)
{
    struct message message = message_from(id, kind);
    send_message(id, &message);
}

/* Sends this id a message as if its peer had. */
static void send_for_peer(struct cm_id *id, enum message_kind kind, unsigned reason)
{
    struct message message = {
        .kind = kind,
        .transaction = id->connection.transaction,
        .local_id = id->connection.remote_id,
        .remote_id = id->comm_id,
        .qp_num = id->connection.local_qp,
        .reason = reason,
    };
    struct path back = path_reversed(&id->path);
    gsi_send_message(id->cm, gsi_self(id->cm), &back, &message);
}

static void refuse_for_peer(struct cm_id *id)
{
    if (id_is_datagram(id))
        send_for_peer(id, CM_SIDR_REP, SIDR_REJECTED);
    else
        send_for_peer(id, CM_REJ, REJECT_CONSUMER);
}

static void enter(struct cm_id *id, enum id_state state)
{
    id->state = state;
    timer_stop(&id->timer);
    if (state >= ID_TIMEWAIT)
        list_remove(&id->connection.peer_entry);
    if (state >= ID_CLOSED)
        list_remove(&id->connection.request_entry);
}

static void leave_timewait(UNUSED struct node *node, struct timer *timer)
{
    struct cm_id *id = CONTAINER(timer, struct cm_id, timer);
    enter(id, ID_CLOSED);
    event_post(id, RDMA_CM_EVENT_TIMEWAIT_EXIT, 0);
}

static void enter_timewait(struct cm_id *id)
{
    enter(id, ID_TIMEWAIT);
    id_after(id, coded_time(path_ack_timeout(&id->path)), leave_timewait);
}

/* Messages that await an answer */

static uint64_t retry_interval(const struct cm_id *id)
{
    return coded_time(RESPONSE_TIMEOUT) + 2 * coded_time(MIN(id->path.lifetime, 31));
}

static struct cm_device *remote_device(struct cm_id *id)
{
    return device_at(id->cm, id->path.route.dlid, &id->path.route.dgid);
}

/* For each attempt, since listeners come and go. If there is none, this node takes the request in
 * order to refuse it. Returns false if it is too early for that. */
static bool find_listener(struct cm_id *id, uint64_t time)
{
    struct cm_device *remote = id->connection.lost ? NULL : remote_device(id);
    uint64_t service_id = address_service_id(&id->destination, id->port_space);
    struct peer peer = {0};
    if (remote && !port_find_listener(id->cm, service_id, remote, &id->destination, &peer)) {
        if (time < id->connection.started + LISTEN_GRACE)
            return false;
        peer = gsi_self(id->cm);
    }
    gsi_set_peer(id, peer);
    return true;
}

static void give_up(struct cm_id *id)
{
    if (id->state == ID_DREQ_SENT) {
        enter_timewait(id);
        event_post(id, RDMA_CM_EVENT_DISCONNECTED, -ETIMEDOUT);
    } else {
        enter(id, ID_CLOSED);
        event_post(id, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
    }
}

static void transmit(UNUSED struct node *node, struct timer *timer)
{
    struct cm_id *id = CONTAINER(timer, struct cm_id, timer);
    struct connection *connection = &id->connection;
    uint64_t time = now();
    if (time >= connection->deadline) {
        give_up(id);
        return;
    }
    if (id->state == ID_REQ_SENT && !connection->acknowledged && !find_listener(id, time)) {
        id_after(id, MAX(MILLISECOND, (time - connection->started) / 2), transmit);
        return;
    }
    gsi_send(id->cm, connection->peer, &id->path, connection->unanswered);
    id_after(id, MIN(retry_interval(id), connection->deadline - time), transmit);
}

static void send_until_answered(struct cm_id *id, enum id_state state,
                                const struct message *message, uint64_t delay)
{
    enter(id, state);
    message_pack(message, id->connection.unanswered);
    id->connection.acknowledged = false;
    id->connection.started = now() + delay;
    id->connection.deadline = id->connection.started + (MAX_CM_RETRIES + 1) * retry_interval(id);
    if (delay)
        id_after(id, delay, transmit);
    else
        transmit(id->cm->node, &id->timer);
}

/* What the program asks for */

/* 0 if the port space has none on this device. */
uint32_t connection_qkey(const struct cm_id *id)
{
    if (id->qkey)
        return id->qkey;
    if (id->port_space == RDMA_PS_IPOIB)
        return id->device->settings.infiniband ? IPOIB_QKEY : 0;
    return RDMA_UDP_QKEY;
}

static bool add_private_data(struct message *message, size_t offset, const void *data, size_t size)
{
    if (offset + size > message_private_bytes(message->kind))
        return false;
    if (size)
        memcpy(message->private_data + offset, data, size);
    return true;
}

/* The part that a REQ and a REP have in common. */
static void describe_qp(struct cm_id *id, const struct ucma_abi_conn_param *param,
                        struct ucma_abi_ece ece, struct message *message)
{
    struct connection *connection = &id->connection;
    message->guid = id->device->settings.guid;
    message->qp_num = connection->local_qp = param->qp_num & MULTICAST_QP;
    message->psn = connection->local_psn;
    message->responder_resources = connection->responder_resources = param->responder_resources;
    message->initiator_depth = connection->initiator_depth = param->initiator_depth;
    message->rnr_retry_count = MIN(param->rnr_retry_count, MAX_RETRY_COUNT);
    message->flow_control = param->flow_control;
    message->srq = param->srq != 0;
    message->vendor_id = ece.vendor_id;
    message->vendor_options = ece.attr_mod;
}

static void reject_by_fault(UNUSED struct node *node, struct timer *timer)
{
    struct cm_id *id = CONTAINER(timer, struct cm_id, timer);
    refuse_for_peer(id);
    id_after(id, retry_interval(id), transmit); /* In case a port is down. */
}

static void give_up_by_fault(UNUSED struct node *node, struct timer *timer)
{
    give_up(CONTAINER(timer, struct cm_id, timer));
}

static void send_request(struct cm_id *id, const struct message *request)
{
    struct cm_device *remote = remote_device(id);
    enum connect_fault fault =
        cm_fault(id->cm, id->device, remote, FAULT_REJECTED, FAULT_UNREACHABLE);
    uint64_t delay = cm_fault_delay(id->cm, id->device, remote);
    id->connection.lost = fault;
    send_until_answered(id, ID_REQ_SENT, request, fault ? 0 : delay);
    if (fault == FAULT_REJECTED)
        id_after(id, delay, reject_by_fault);
    else if (fault == FAULT_UNREACHABLE)
        id_after(id, delay, give_up_by_fault);
}

int connection_request(struct cm_id *id, const struct ucma_abi_conn_param *param,
                       struct ucma_abi_ece ece)
{
    struct message request = message_from(id, id_is_datagram(id) ? CM_SIDR_REQ : CM_REQ);
    size_t offset = ip_header_write(request.private_data, &id->source, &id->destination);
    if (id->state != ID_ROUTE_RESOLVED ||
        (id->qp_type != IBV_QPT_RC && id->qp_type != IBV_QPT_UC && !id_is_datagram(id)) ||
        !add_private_data(&request, offset, param->private_data, param->private_data_len))
        return EINVAL;
    if (device_gid_index(id->device, &id->path.route.sgid) < 0)
        return EINVAL;
    if (device_pkey_index(id->device, id->path.pkey) < 0)
        return ENOENT;
    describe_qp(id, param, ece, &request);
    request.transaction = id->connection.transaction = id->comm_id;
    request.retry_count = id->connection.retry_count = MIN(param->retry_count, MAX_RETRY_COUNT);
    request.transport = id->qp_type == IBV_QPT_UC ? TRANSPORT_UC : TRANSPORT_RC;
    request.timeout = RESPONSE_TIMEOUT;
    request.max_retries = MAX_CM_RETRIES;
    request.path = id->path;
    request.path.service_id = address_service_id(&id->destination, id->port_space);
    request.ack_timeout = path_ack_timeout(&id->path);
    request.subnet_local = id->path.route.hop_limit <= 1;
    send_request(id, &request);
    return 0;
}

static int answer_lookup(struct cm_id *id, struct message *reply, const void *data, size_t length)
{
    if (id->state != ID_REQ_RECEIVED || !add_private_data(reply, 0, data, length))
        return EINVAL;
    reply->path.service_id = id->path.service_id;
    send_message(id, reply);
    enter(id, ID_CLOSED);
    return 0;
}

static int accept_lookup(struct cm_id *id, const struct ucma_abi_conn_param *param)
{
    struct message reply = message_from(id, CM_SIDR_REP);
    uint32_t chosen = id->source.any.sa_family == AF_IB ? param->reserved : 0;
    reply.qkey = chosen ? chosen : connection_qkey(id);
    reply.qp_num = param->qp_num;
    return answer_lookup(id, &reply, param->private_data, param->private_data_len);
}

static int send_reply(struct cm_id *id, const struct ucma_abi_conn_param *param,
                      struct ucma_abi_ece ece)
{
    struct message reply = message_from(id, CM_REP);
    if (id->state != ID_REQ_RECEIVED ||
        !add_private_data(&reply, 0, param->private_data, param->private_data_len))
        return EINVAL;
    describe_qp(id, param, ece, &reply);
    if (id_is_iwarp(id))
        iwarp_start_qp(id);
    send_until_answered(id, ID_REP_SENT, &reply, 0);
    return 0;
}

static int confirm_reply(struct cm_id *id)
{
    if (id->state != ID_REP_RECEIVED)
        return EINVAL;
    send_plain(id, CM_RTU);
    enter(id, ID_ESTABLISHED);
    return 0;
}

/* An accept that fails is a reject. */
int connection_accept(struct cm_id *id, const struct ucma_abi_conn_param *param,
                      struct ucma_abi_ece ece)
{
    int error = id_is_datagram(id) ? accept_lookup(id, param)
                : param->valid     ? send_reply(id, param, ece)
                                   : confirm_reply(id);
    if (error)
        connection_reject(id, REJECT_CONSUMER, NULL, 0);
    return error;
}

int connection_reject(struct cm_id *id, unsigned reason, const void *data, size_t length)
{
    struct message message = message_from(id, id_is_datagram(id) ? CM_SIDR_REP : CM_REJ);
    message.reason = id_is_datagram(id) ? SIDR_REJECTED : reason;
    if (id_is_datagram(id))
        return answer_lookup(id, &message, data, length);
    if (id->state < ID_REQ_SENT || id->state > ID_REP_RECEIVED ||
        !add_private_data(&message, 0, data, length))
        return EINVAL;
    message.subject = id->state == ID_REQ_RECEIVED   ? ABOUT_REQ
                      : id->state == ID_REP_RECEIVED ? ABOUT_REP
                                                     : ABOUT_OTHER;
    send_message(id, &message);
    enter(id, ID_CLOSED);
    return 0;
}

static void flush_qp(struct cm_id *id)
{
    struct qp *qp = qp_find(id->cm->node, id->connection.local_qp);
    if (qp && qp->attr.qp_state != IBV_QPS_RESET)
        qp_enter_error(qp);
}

/* The end that asked hears of it only when the other has called this too, or has gone. */
int connection_disconnect(struct cm_id *id)
{
    if (id_is_iwarp(id) && (id->state == ID_ESTABLISHED || id->state == ID_DREQ_RECEIVED))
        flush_qp(id);
    if (id->state == ID_ESTABLISHED) {
        struct message request = message_from(id, CM_DREQ);
        request.qp_num = id->connection.remote_qp;
        send_until_answered(id, ID_DREQ_SENT, &request, 0);
    } else if (id->state == ID_DREQ_RECEIVED) {
        send_plain(id, CM_DREP);
        enter_timewait(id);
    }
    return id->state >= ID_REQ_SENT || (id->state == ID_LISTENING && id->device) ? 0 : EINVAL;
}

static void establish(struct cm_id *id)
{
    enter(id, ID_ESTABLISHED);
    event_post(id, RDMA_CM_EVENT_ESTABLISHED, 0);
}

/* Data has arrived, so the RTU need not. */
int connection_notify(struct cm_id *id, enum ibv_event_type event)
{
    if (event != IBV_EVENT_COMM_EST || id->state != ID_REP_SENT)
        return event == IBV_EVENT_COMM_EST && id->state == ID_ESTABLISHED ? EISCONN : EINVAL;
    establish(id);
    return 0;
}

/* The id is going away. Its last message is sent once. */
void connection_abort(struct cm_id *id)
{
    if (id->state < ID_REQ_SENT)
        return;
    if (id->state <= ID_REP_RECEIVED)
        connection_reject(id, id->state == ID_REQ_SENT ? REJECT_TIMEOUT : REJECT_CONSUMER, NULL, 0);
    else
        connection_disconnect(id);
    enter(id, ID_CLOSED);
}

/* What happens to it from outside */

/* Both ends hear of it at once, and the QP at this one is flushed. */
void connection_force_disconnect(struct cm_id *id)
{
    if (id->state != ID_ESTABLISHED)
        return;
    flush_qp(id);
    connection_disconnect(id);
    enter_timewait(id);
    event_post(id, RDMA_CM_EVENT_DISCONNECTED, 0);
}

/* Sends what the peer's kernel would have, in its connection_abort. */
void connection_peer_died(struct cm_id *id)
{
    gsi_set_peer(id, gsi_self(id->cm));
    if (id->state == ID_REQ_RECEIVED && !id_is_datagram(id))
        send_for_peer(id, CM_REJ, REJECT_TIMEOUT);
    else if (id->state <= ID_REP_RECEIVED && id->state != ID_REQ_RECEIVED)
        refuse_for_peer(id);
    else if (id->state == ID_ESTABLISHED || id->state == ID_DREQ_SENT)
        send_for_peer(id, id->state == ID_ESTABLISHED ? CM_DREQ : CM_DREP, 0);
}

/* Messages that arrive */

static void receive_reply(struct cm_id *id, const struct delivery *delivery)
{
    const struct message *reply = &delivery->message;
    if (id->state == ID_REQ_SENT) {
        enter(id, ID_REP_RECEIVED);
        connection_learn(id, delivery);
        if (id_is_iwarp(id)) {
            iwarp_start_qp(id);
            confirm_reply(id);
        }
        struct cm_event *event = event_post(
            id, id_is_iwarp(id) ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
        if (event)
            event_describe(event, reply, 0);
    } else if (id->state == ID_REP_RECEIVED) {
        gsi_answer(delivery, CM_MRA, id->comm_id, SERVICE_TIMEOUT);
    } else if (id->state == ID_ESTABLISHED) {
        send_plain(id, CM_RTU);
    }
}

/* From a REQ or a REP. The reads that one end may issue are those that the other must serve. */
void connection_learn(struct cm_id *id, const struct delivery *delivery)
{
    const struct message *message = &delivery->message;
    struct connection *connection = &id->connection;
    gsi_set_peer(id, delivery->sender);
    connection->remote_id = message->local_id;
    connection->remote_qp = message->qp_num;
    connection->remote_psn = message->psn;
    connection->responder_resources = message->initiator_depth;
    connection->initiator_depth = message->responder_resources;
    connection->rnr_retry_count = message->rnr_retry_count;
}

static void receive_lookup_reply(struct cm_id *id, const struct message *reply)
{
    enter(id, ID_CLOSED);
    bool qkey_fits = reply->qkey && (!id->qkey || id->qkey == reply->qkey);
    struct cm_event *event = reply->reason
                                 ? event_post(id, RDMA_CM_EVENT_UNREACHABLE, reply->reason)
                             : qkey_fits ? event_post(id, RDMA_CM_EVENT_ESTABLISHED, 0)
                                         : event_post(id, RDMA_CM_EVENT_ADDR_ERROR, -EINVAL);
    if (!event)
        return;
    event_describe(event, reply, 0);
    if (event->body.event == RDMA_CM_EVENT_ESTABLISHED) {
        id->qkey = reply->qkey;
        event->body.param.ud.ah_attr = query_ah_attr(id->device, &id->path);
    }
}

static void receive_rejection(struct cm_id *id, const struct message *rejection)
{
    if (id->state > ID_DREQ_SENT)
        return;
    enter(id, ID_CLOSED);
    struct cm_event *event = event_post(id, RDMA_CM_EVENT_REJECTED, rejection->reason);
    if (event)
        event_describe(event, rejection, 0);
}

/* The peer says when to try again: late if its program has the message, soon if it had no room. */
static void receive_acknowledgement(struct cm_id *id, const struct message *acknowledgement)
{
    struct connection *connection = &id->connection;
    uint64_t wait = coded_time(acknowledgement->timeout);
    if (id->state != (acknowledgement->subject == ABOUT_REQ ? ID_REQ_SENT : ID_REP_SENT))
        return;
    if (acknowledgement->timeout >= SERVICE_TIMEOUT && !connection->acknowledged) {
        connection->acknowledged = true;
        connection->deadline = now() + MAX_CM_RETRIES * wait;
    }
    uint64_t backoff = MIN((now() - connection->started) / 4, retry_interval(id));
    id_after(id, MAX(wait, backoff), transmit);
}

static void receive_disconnect(struct cm_id *id, const struct delivery *delivery)
{
    if (id->state == ID_TIMEWAIT || id->state == ID_CLOSED) {
        gsi_answer(delivery, CM_DREP, id->comm_id, 0);
    } else if (id->state == ID_REP_SENT || id->state == ID_ESTABLISHED ||
               id->state == ID_DREQ_SENT) {
        enter(id, ID_DREQ_RECEIVED);
        if (id_is_iwarp(id)) /* Nobody asks the program. */
            connection_disconnect(id);
        event_post(id, RDMA_CM_EVENT_DISCONNECTED, 0);
    }
}

static struct cm_id *find_addressee(const struct delivery *delivery)
{
    const struct message *message = &delivery->message;
    /* An active end that gives up early does not know the passive one's ID. */
    if (message->kind == CM_REJ && !message->remote_id)
        return listener_find_request(delivery);
    struct cm_id *id = delivery->cm->handles[message->remote_id % MAX_IDS];
    if (!id || id->comm_id != message->remote_id || id->device != delivery->device ||
        id->state < ID_REQ_SENT)
        return NULL;
    return id->state == ID_REQ_SENT || id->connection.remote_id == message->local_id ? id : NULL;
}

void connection_receive(const struct delivery *delivery)
{
    const struct message *message = &delivery->message;
    struct cm_id *id = find_addressee(delivery);
    if (!id && message->kind == CM_DREQ)
        gsi_answer(delivery, CM_DREP, message->remote_id, 0);
    if (!id || (message->kind != CM_MRA && id_is_datagram(id) != (message->kind == CM_SIDR_REP)))
        return;
    switch (message->kind) {
    case CM_MRA:
        receive_acknowledgement(id, message);
        break;
    case CM_REJ:
        receive_rejection(id, message);
        break;
    case CM_REP:
        receive_reply(id, delivery);
        break;
    case CM_RTU:
        if (id->state == ID_REP_SENT)
            establish(id);
        break;
    case CM_DREQ:
        receive_disconnect(id, delivery);
        break;
    case CM_DREP:
        if (id->state == ID_DREQ_SENT)
            event_post(id, RDMA_CM_EVENT_DISCONNECTED, 0);
        if (id->state == ID_DREQ_SENT || id->state == ID_DREQ_RECEIVED)
            enter_timewait(id);
        break;
    default:
        if (id->state == ID_REQ_SENT)
            receive_lookup_reply(id, message);
    }
}
