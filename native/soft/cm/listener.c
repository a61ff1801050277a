/* Requests as they reach a listener, and the IP addresses that they carry (IBTA annex A11). */
#include "cm.h"

#include <endian.h>

/* Linux drops a request that finds the backlog full, and the retry comes seconds later. Here the
 * sender is told to retry in 17 ms, and backs off from there. */
enum { BACKLOG_TIMEOUT = 12 };

/* It comes before the program's private data. An IPv4 address ends its field. */
struct ip_header {
    uint8_t version, ip_version; /* The latter in the high four bits. */
    __be16 source_port;
    uint8_t source[16], destination[16];
};

static void put_address(uint8_t field[16], const union address *address)
{
    union ibv_gid gid = address_gid(address);
    size_t skipped = address->any.sa_family == AF_INET ? 12 : 0;
    memcpy(field + skipped, gid.raw + skipped, sizeof gid - skipped);
}

/* Returns its length. AF_IB has none. */
size_t ip_header_write(uint8_t *out, const union address *source, const union address *destination)
{
    if (source->any.sa_family == AF_IB)
        return 0;
    struct ip_header header = {
        .ip_version = source->any.sa_family == AF_INET ? 0x40 : 0x60,
        .source_port = htobe16(address_port(source)),
    };
    put_address(header.source, source);
    put_address(header.destination, destination);
    memcpy(out, &header, sizeof header);
    return sizeof header;
}

static union address make_address(int family, const void *raw, uint16_t port)
{
    union address address = {.any.sa_family = family};
    union ibv_gid gid;
    memcpy(&gid, raw, sizeof gid);
    address_set_gid(&address, &gid);
    address_set_port(&address, port);
    return address;
}

/* The two ends of a request, as the listener sees them. */
struct ends {
    union address local, remote;
};

/* Of family 0 if the request has no such header. */
static struct ends ip_ends(const struct message *request)
{
    struct ip_header header;
    memcpy(&header, request->private_data, sizeof header);
    unsigned version = header.ip_version >> 4;
    if (header.version || (version != 4 && version != 6))
        return (struct ends){0};
    int family = version == 4 ? AF_INET : AF_INET6;
    return (struct ends){make_address(family, header.destination, request->path.service_id),
                         make_address(family, header.source, be16toh(header.source_port))};
}

static struct ends infiniband_ends(const struct path *path)
{
    struct ends ends = {make_address(AF_IB, &path->route.sgid, 0),
                        make_address(AF_IB, &path->route.dgid, 0)};
    ends.local.ib.sib_sid = htobe64(path->service_id);
    ends.local.ib.sib_pkey = ends.remote.ib.sib_pkey = htobe16(path->pkey);
    return ends;
}

static struct list *bucket_of(const struct delivery *delivery)
{
    return &delivery->cm->requests[delivery->message.local_id % REQUEST_BUCKETS];
}

/* The passive id that this sender's request made. */
struct cm_id *listener_find_request(const struct delivery *delivery)
{
    LIST_EACH (id, bucket_of(delivery), struct cm_id, connection.request_entry)
        if (id->connection.remote_id == delivery->message.local_id &&
            id->device == delivery->device)
            return id;
    return NULL;
}

static enum ibv_qp_type qp_type_of(const struct message *request)
{
    if (request->kind == CM_SIDR_REQ)
        return IBV_QPT_UD;
    return request->transport == TRANSPORT_UC ? IBV_QPT_UC : IBV_QPT_RC;
}

static struct cm_id *find_listener(const struct delivery *delivery, enum port_match *best)
{
    const struct message *request = &delivery->message;
    struct ends ends = ip_ends(request);
    *best = MATCH_NONE;
    LIST_EACH (id, &delivery->cm->listeners, struct cm_id, listener_entry) {
        if (address_service_id(&id->source, id->port_space) != request->path.service_id)
            continue;
        struct port_entry entry = port_entry_of(id);
        enum port_match match = port_match(&entry, delivery->device, &ends.local);
        if (match == MATCH_ADDRESS && id->qp_type == qp_type_of(request))
            return id;
        *best = MAX(*best, match);
    }
    return NULL;
}

static void set_up(struct cm_id *id, const struct cm_id *listener, const struct delivery *delivery)
{
    const struct message *request = &delivery->message;
    id->state = ID_REQ_RECEIVED;
    id->device = delivery->device;
    id->tos = listener->tos;
    id->ack_timeout = listener->ack_timeout;
    id->ack_timeout_set = listener->ack_timeout_set;
    id->has_route = request->kind == CM_REQ;
    id->path = id->has_route ? path_reversed(&request->path) : delivery->back;
    id->path.service_id = request->path.service_id;
    id->path.lifetime = request->ack_timeout - (request->ack_timeout > 0);
    struct ends ends =
        listener->source.any.sa_family == AF_IB ? infiniband_ends(&id->path) : ip_ends(request);
    id->source = ends.local;
    id->destination = ends.remote;
    id->connection.transaction = request->transaction;
    id->connection.retry_count = request->retry_count;
    connection_learn(id, delivery);
    list_append(bucket_of(delivery), &id->connection.request_entry);
}

static bool admit(struct cm_id *listener, const struct delivery *delivery)
{
    struct cm_id *id =
        listener->backlog ? id_create(delivery->cm, listener->port_space, listener->qp_type) : NULL;
    struct cm_event *event = id ? event_post(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0) : NULL;
    if (!event) {
        if (id)
            id_destroy(id);
        return false;
    }
    set_up(id, listener, delivery);
    listener->backlog--;
    event->request = id;
    event->body.id = id_handle(id);
    bool has_header = id->source.any.sa_family != AF_IB;
    event_describe(event, &delivery->message, has_header ? sizeof(struct ip_header) : 0);
    return true;
}

void listener_receive(const struct delivery *delivery)
{
    bool datagram = delivery->message.kind == CM_SIDR_REQ;
    struct cm_id *earlier = listener_find_request(delivery);
    if (earlier) {
        if (earlier->state == ID_REQ_RECEIVED && !datagram)
            gsi_answer(delivery, CM_MRA, earlier->comm_id, SERVICE_TIMEOUT);
        return;
    }
    enum port_match match;
    struct cm_id *listener = find_listener(delivery, &match);
    if (listener) {
        if (!admit(listener, delivery))
            gsi_answer(delivery, CM_MRA, 0, BACKLOG_TIMEOUT);
    } else if (datagram) {
        gsi_answer(delivery, CM_SIDR_REP, 0, match ? SIDR_REJECTED : SIDR_UNSUPPORTED);
    } else {
        gsi_answer(delivery, CM_REJ, 0, match ? REJECT_CONSUMER : REJECT_INVALID_SERVICE_ID);
    }
}
