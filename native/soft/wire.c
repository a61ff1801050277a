/* The port: what every packet goes through between a QP and a ring, in either direction. */
#include "objects.h"

enum { FULL_MEMBER = 0x8000 };

static void note_traffic(struct node *node, struct traffic *by_sl, const struct packet *packet)
{
    node->streaming |= packet->length && !(packet->flags & (FIRST | LAST));
    struct traffic *traffic = &by_sl[packet->route.sl % SERVICE_LEVELS];
    add_to(&traffic->packets, 1);
    add_to(&traffic->bytes, packet->length);
}

static bool is_multicast(enum ibv_qp_type type, uint32_t dest_qp)
{
    return type == IBV_QPT_UD && dest_qp == MULTICAST_QP;
}

/* Finds room in a ring, or else says whether to wait for it. If so, it queues the QP. */
static struct packet *find_room(struct qp *qp, struct link *link, size_t length, bool *wait)
{
    struct node *node = qp->context->node;
    /* An acknowledgement is never deferred: the program may exit as soon as it has the message. */
    *wait = length && node->budget <= 0;
    if (!*wait && qp->context->settings.active && link_is_open(node, link)) {
        struct packet *room = link_reserve(node, link, length);
        if (room)
            return room;
        *wait = qp->ibv.qp_type != IBV_QPT_UD || !link_is_stalled(link);
    }
    if (*wait)
        link_schedule(node, link, &qp->waiting);
    return NULL;
}

static bool group_must_wait(struct qp *qp, const union ibv_gid *mgid, size_t length)
{
    struct node *node = qp->context->node;
    uint64_t slots[SLOT_WORDS];
    bool wait = false;
    multicast_listeners(node, mgid, slots);
    for (unsigned slot; !wait && (slot = slot_set_pop(slots));)
        find_room(qp, &node->links[slot], length, &wait);
    return wait;
}

/* Starts a packet, which the caller fills in and gives to wire_send or abandons. It is built in its
 * ring, unless it has several or none. Returns NULL if the QP must wait; it is then run again. */
struct packet *wire_prepare(struct qp *qp, const struct ibv_ah_attr *to, uint32_t dest_qp,
                            size_t length)
{
    struct node *node = qp->context->node;
    const struct port_settings *port = &qp->context->settings;
    struct packet *packet = NULL;
    bool wait;
    if (is_multicast(qp->ibv.qp_type, dest_qp))
        wait = group_must_wait(qp, &to->grh.dgid, length);
    else
        packet = find_room(qp, link_to_qp(node, dest_qp), length, &wait);
    if (wait)
        return NULL;
    if (!packet)
        packet = &node->scratch.header;

    *packet = (struct packet){
        .qp_type = qp->ibv.qp_type,
        .length = length,
        .pkey = port->pkeys[qp->attr.pkey_index],
        .dest_qp = dest_qp,
        .src_qp = qp->ibv.qp_num,
        .route = {.slid = port->lid | (to->src_path_bits & path_bits_mask(port)),
                  .dlid = to->dlid,
                  .sl = to->sl,
                  .global = to->is_global},
    };
    if (to->is_global) {
        packet->route.sgid = port->gids[to->grh.sgid_index];
        packet->route.dgid = to->grh.dgid;
        packet->route.flow_label = to->grh.flow_label;
        packet->route.traffic_class = to->grh.traffic_class;
        packet->route.hop_limit = to->grh.hop_limit;
    }
    return packet;
}

static void hold(struct context *context, struct link *link, const struct packet *packet)
{
    if (!link_hold(link, packet))
        count(context, COUNT_dropped_stalled);
}

static void send_to_group(struct context *context, const struct packet *packet)
{
    struct node *node = context->node;
    uint64_t slots[SLOT_WORDS];
    multicast_listeners(node, &packet->route.dgid, slots);
    for (unsigned slot; (slot = slot_set_pop(slots));) {
        struct link *link = &node->links[slot];
        if (!link_is_open(node, link))
            continue;
        struct packet *copy = link_reserve(node, link, packet->length);
        if (!copy) {
            hold(context, link, packet);
            continue;
        }
        memcpy(copy, packet, sizeof *packet + packet->length);
        link_commit(node, link, packet->length);
    }
}

void wire_send(struct qp *qp, struct packet *packet)
{
    struct context *context = qp->context;
    struct node *node = context->node;
    struct link *link = link_to_qp(node, packet->dest_qp);
    node->budget -= sizeof *packet + packet->length;
    if (!context->settings.active) {
        count(context, COUNT_dropped_port_down);
        return;
    }
    note_traffic(node, context->counters->sent, packet);
    if (capture_wanted(node))
        capture_sent(node, packet, context->settings.infiniband);
    if (context->settings.impairment.enabled && !faults_impair(context, packet))
        return;

    if (is_multicast(packet->qp_type, packet->dest_qp)) {
        send_to_group(context, packet);
    } else if (packet == &node->scratch.header) {
        if (link->out)
            hold(context, link, packet);
        else
            count(context, COUNT_dropped_no_destination);
    } else {
        link->urgent |= packet->kind != PACKET_SEND && !is_response(packet) &&
                        !(packet->flags & WITH_IMMEDIATE);
        link_commit(node, link, packet->length);
    }
}

static bool has_gid(const struct port_settings *port, const union ibv_gid *gid)
{
    for (unsigned index = 0; index < GID_TABLE; index++)
        if (gid_equal(&port->gids[index], gid))
            return !gid_is_empty(gid);
    return false;
}

static bool is_addressed_to(const struct qp *qp, const struct packet *packet)
{
    const struct port_settings *port = &qp->context->settings;
    const struct route *route = &packet->route;
    const struct ibv_ah_attr *peer = &qp->attr.ah_attr;
    if (packet->qp_type != qp->ibv.qp_type || (route->global && gid_is_empty(&route->sgid)))
        return false;
    if (is_multicast(packet->qp_type, packet->dest_qp))
        return route->global;
    if ((port->infiniband && (route->dlid & ~path_bits_mask(port)) != port->lid) ||
        (route->global && !has_gid(port, &route->dgid)))
        return false;
    if (qp->ibv.qp_type == IBV_QPT_UD)
        return true;
    return port->infiniband ? route->slid == peer->dlid : gid_equal(&route->sgid, &peer->grh.dgid);
}

/* Two limited members of a partition cannot talk to each other. */
static bool pkeys_match(uint16_t a, uint16_t b)
{
    return a & ~FULL_MEMBER && !((a ^ b) & ~FULL_MEMBER) && (a | b) & FULL_MEMBER;
}

static bool accepts(struct qp *qp, const struct packet *packet)
{
    const struct port_settings *port = &qp->context->settings;
    enum counter reason;
    if (!port->active)
        reason = COUNT_dropped_port_down;
    else if (qp->attr.qp_state < IBV_QPS_RTR || qp->attr.qp_state == IBV_QPS_ERR)
        reason = COUNT_dropped_qp_state;
    else if (!is_addressed_to(qp, packet))
        reason = COUNT_dropped_bad_address;
    else if (!pkeys_match(packet->pkey, port->pkeys[qp->attr.pkey_index]))
        reason = COUNT_dropped_bad_pkey;
    else if (packet->length > port->mtu)
        reason = COUNT_dropped_too_long;
    else
        return true;
    count(qp->context, reason);
    return false;
}

void wire_receive_at(struct qp *qp, const struct packet *packet)
{
    if (!accepts(qp, packet))
        return;
    note_traffic(qp->context->node, qp->context->counters->received, packet);
    if (qp->context->node->trace)
        capture_received(qp->context->node, packet, qp->context->settings.infiniband);
    if (qp->ibv.qp_type == IBV_QPT_UD)
        datagram_receive(qp, packet);
    else if (is_response(packet))
        requester_receive(qp, packet);
    else
        responder_receive(qp, packet);
}

/* A packet for an unknown QP is counted on the port that has its destination address. */
static void count_stray(struct node *node, const struct route *route)
{
    LIST_EACH (context, &node->contexts, struct context, entry) {
        const struct port_settings *port = &context->settings;
        if (port->infiniband ? route->dlid == port->lid : has_gid(port, &route->dgid)) {
            count(context, COUNT_dropped_no_destination);
            return;
        }
    }
}

void wire_receive(struct node *node, const struct packet *packet)
{
    struct qp *qp = qp_find(node, packet->dest_qp);
    if (qp)
        wire_receive_at(qp, packet);
    else if (is_multicast(packet->qp_type, packet->dest_qp))
        multicast_receive(node, packet);
    else if (packet->dest_qp == GSI_QP && node->cm)
        cm_receive(node->cm, packet);
    else
        count_stray(node, &packet->route);
}
