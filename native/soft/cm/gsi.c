/* CM messages between nodes, as datagrams for QP 1, and the watch for peers that have died.
 * They share the rings with the data, so a DREQ never overtakes a message sent before it.
 */
#include "cm.h"

#define GSI_QKEY 0x80010000
#define PEER_CHECK_INTERVAL (20 * MILLISECOND)
#define BACKLOG_INTERVAL MILLISECOND

enum { MAX_BACKLOGGED = 2 * MAX_IDS };

struct gsi_packet {
    struct packet header;
    uint8_t mad[MAD_BYTES];
};

struct backlogged {
    struct list entry;
    struct peer to;
    struct gsi_packet packet;
};

static uint32_t generation_of(struct cm *cm, unsigned slot)
{
    return atomic_load(&cm->node->fabric.shared->generations[slot]);
}

struct peer gsi_self(struct cm *cm)
{
    return (struct peer){cm->node->slot, generation_of(cm, cm->node->slot)};
}

/* Returns false if the ring is full. */
static bool put_in_ring(struct cm *cm, struct peer to, const struct gsi_packet *packet)
{
    struct link *link = &cm->node->links[to.slot];
    if (!link_is_open(cm->node, link) || link->generation != to.generation)
        return true;
    struct packet *room = link_reserve(cm->node, link, MAD_BYTES);
    if (!room)
        return false;
    memcpy(room, packet, sizeof *packet);
    link->urgent = true;
    link_commit(cm->node, link, MAD_BYTES);
    return true;
}

static void send_or_backlog(struct cm *cm, struct peer to, const struct gsi_packet *packet)
{
    struct list *backlog = &cm->links[to.slot].backlog;
    if (list_empty(backlog) && put_in_ring(cm, to, packet))
        return;
    struct backlogged *waiting = cm->backlogged < MAX_BACKLOGGED ? malloc(sizeof *waiting) : NULL;
    if (!waiting)
        return;
    *waiting = (struct backlogged){.to = to, .packet = *packet};
    list_append(backlog, &waiting->entry);
    cm->backlogged++;
    timer_start_by(cm->node, &cm->link_timer, now() + BACKLOG_INTERVAL);
}

static void flush_backlog(struct cm *cm, struct cm_link *link, bool last_chance)
{
    LIST_EACH (waiting, &link->backlog, struct backlogged, entry) {
        if (!put_in_ring(cm, waiting->to, &waiting->packet) && !last_chance)
            return;
        list_remove(&waiting->entry);
        free(waiting);
        cm->backlogged--;
    }
}

/* From the device at the start of the path, which need not be one of this host's. */
void gsi_send(struct cm *cm, struct peer to, const struct path *path, const uint8_t *mad)
{
    struct cm_device *device = device_at(cm, path->route.slid, &path->route.sgid);
    int pkey_index = device ? device_pkey_index(device, path->pkey) : -1;
    if (pkey_index < 0 || !device_is_usable(device))
        return;
    struct peer self = gsi_self(cm);
    struct packet header = {
        .kind = PACKET_SEND,
        .flags = FIRST | LAST,
        .qp_type = IBV_QPT_UD,
        .length = MAD_BYTES,
        .pkey = device->settings.pkeys[pkey_index],
        .dest_qp = GSI_QP,
        .src_qp = GSI_QP,
        .key = GSI_QKEY,
        .address = self.slot, /* A datagram has no other use for these two. */
        .total = self.generation,
        .route = path->route,
    };
    header.route.global = device_needs_grh(device, &path->route);
    struct gsi_packet packet = {.header = header};
    memcpy(packet.mad, mad, MAD_BYTES);
    if (capture_wanted(cm->node))
        capture_sent(cm->node, &packet.header, device->settings.infiniband);
    if (to.slot)
        send_or_backlog(cm, to, &packet);
}

void gsi_send_message(struct cm *cm, struct peer to, const struct path *path,
                      const struct message *message)
{
    uint8_t mad[MAD_BYTES];
    message_pack(message, mad);
    gsi_send(cm, to, path, mad);
}

/* An answer that needs no id. `code` is its reason, or an MRA's timeout. */
void gsi_answer(const struct delivery *delivery, enum message_kind kind, uint32_t local_id,
                unsigned code)
{
    const struct message *question = &delivery->message;
    struct message answer = {
        .kind = kind,
        .transaction = question->transaction,
        .local_id = local_id,
        .remote_id = question->local_id,
        .subject = question->kind == CM_REP ? ABOUT_REP : ABOUT_REQ,
        .reason = code,
        .timeout = code,
        .path.service_id = question->path.service_id,
    };
    gsi_send_message(delivery->cm, delivery->sender, &delivery->back, &answer);
}

static bool admits(const struct cm_device *device, uint16_t pkey)
{
    int index = device_pkey_index(device, pkey);
    return device_is_usable(device) && index >= 0 &&
           (pkey | device->settings.pkeys[index]) & FULL_MEMBERSHIP;
}

void cm_receive(struct cm *cm, const struct packet *in_ring)
{
    struct gsi_packet packet;
    if (in_ring->length != MAD_BYTES)
        return;
    memcpy(&packet, in_ring, sizeof packet);
    const struct packet *header = &packet.header;
    struct delivery delivery = {
        .cm = cm,
        .device = device_at(cm, header->route.dlid, &header->route.dgid),
        .sender = {header->address, header->total},
        .back = path_reversed(&(struct path){.route = header->route, .pkey = header->pkey}),
    };
    if (header->address < FIRST_SLOT || header->address > LAST_SLOT || !delivery.device ||
        !admits(delivery.device, header->pkey) || !message_unpack(packet.mad, &delivery.message))
        return;
    if (delivery.message.kind == CM_REQ || delivery.message.kind == CM_SIDR_REQ)
        listener_receive(&delivery);
    else
        connection_receive(&delivery);
}

/* The id is told if that node dies. A peer in slot 0 is nobody. */
void gsi_set_peer(struct cm_id *id, struct peer peer)
{
    struct cm *cm = id->cm;
    struct cm_link *link = &cm->links[peer.slot];
    id->connection.peer = peer;
    list_remove(&id->connection.peer_entry);
    if (!peer.slot || peer.slot == cm->node->slot)
        return;
    list_append(&link->ids, &id->connection.peer_entry);
    if (link->generation != peer.generation)
        link->generation = UINT32_MAX;
    timer_start_by(cm->node, &cm->link_timer, now() + PEER_CHECK_INTERVAL);
}

static void check_peer(struct cm *cm, unsigned slot)
{
    struct cm_link *link = &cm->links[slot];
    slot_reap_if_dead(&cm->node->fabric, slot);
    uint32_t generation = generation_of(cm, slot);
    if (generation == link->generation)
        return;
    /* What the peer sent before it died comes first. */
    link->generation = generation;
    links_poll(cm->node);
    link_drain(cm->node, &cm->node->links[slot]);
    generation = generation_of(cm, slot);
    LIST_EACH (id, &link->ids, struct cm_id, connection.peer_entry)
        if (id->connection.peer.generation != generation)
            connection_peer_died(id);
}

/* A process that is killed wakes nobody, so the timer runs for as long as any id has a peer. */
static void tend_links(struct node *node, struct timer *timer)
{
    struct cm *cm = CONTAINER(timer, struct cm, link_timer);
    bool watching = false;
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++) {
        struct cm_link *link = &cm->links[slot];
        if (slot != node->slot && !(list_empty(&link->ids) && list_empty(&link->backlog)))
            check_peer(cm, slot);
        flush_backlog(cm, link, false);
        watching |= !list_empty(&link->ids);
    }
    if (cm->backlogged || watching)
        timer_start_by(node, timer,
                       now() + (cm->backlogged ? BACKLOG_INTERVAL : PEER_CHECK_INTERVAL));
}

/* Soon, since a slot may have changed hands. */
void gsi_check_peers(struct cm *cm)
{
    if (listed(&cm->link_timer.entry))
        timer_start_by(cm->node, &cm->link_timer, now());
}

void gsi_open(struct cm *cm)
{
    cm->link_timer.expire = tend_links;
    for (unsigned slot = 0; slot < SLOTS; slot++) {
        list_init(&cm->links[slot].ids);
        list_init(&cm->links[slot].backlog);
    }
}

void gsi_close(struct cm *cm)
{
    timer_stop(&cm->link_timer);
    for (unsigned slot = 0; slot < SLOTS; slot++)
        flush_backlog(cm, &cm->links[slot], true);
}
