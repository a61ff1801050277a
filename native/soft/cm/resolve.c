/* From addresses to a device and a path: bind, listen, and the two steps of resolution. */
#include "cm.h"

#include <arpa/inet.h>
#include <endian.h>
#include <stdio.h>

enum { ROCE_LIFETIME = 16, INFINIBAND_LIFETIME = 18, FLOW_LABEL_MASK = 0xfffff };

/* A RoCE port that is down has no GIDs in Linux, so its addresses name no device. */
static bool can_bind_to(const struct cm *cm, const struct cm_device *device)
{
    const struct port_settings *port = &device->settings;
    return device_is_on_host(device, cm->host) && !port->failed &&
           (port->infiniband || port->active);
}

/* `id->source` is one of the device's addresses. On InfiniBand an IP address is in the port's first
 * partition, as that of IPoIB's main interface is. */
static void attach(struct cm_id *id, struct cm_device *device)
{
    const struct port_settings *port = &device->settings;
    bool own_gid = id->source.any.sa_family == AF_IB && !address_is_wildcard(&id->source);
    id->device = device;
    id->path.route.sgid = port->infiniband && !own_gid ? port->gids[0] : address_gid(&id->source);
    id->path.pkey = port->infiniband ? port->pkeys[0] | FULL_MEMBERSHIP : DEFAULT_PKEY;
    if (own_gid && id->source.ib.sib_pkey)
        id->path.pkey = be16toh(id->source.ib.sib_pkey);
}

/* An AF_IB address names its port space in its service ID, as far as its mask reaches. */
static int choose_port_space(const struct cm_id *id, struct sockaddr_ib *address)
{
    static const uint64_t spaces[] = {RDMA_PS_IB, RDMA_PS_TCP, RDMA_PS_UDP};
    uint64_t mask = be64toh(address->sib_sid_mask), service = be64toh(address->sib_sid) & mask;
    for (const uint64_t *space = spaces; space < spaces + LENGTH(spaces); space++) {
        if ((id->port_space != RDMA_PS_IB && id->port_space != *space) ||
            (service & RDMA_IB_IP_PS_MASK) != (*space << 16 & mask))
            continue;
        address->sib_sid = htobe64(*space << 16 | (service & RDMA_IB_IP_PORT_MASK));
        address->sib_sid_mask = UINT64_MAX;
        return 0;
    }
    return EPROTONOSUPPORT;
}

static int find_own_device(struct cm *cm, const union address *address, struct cm_device **out)
{
    if (address_is_link_local(address) && !address->v6.sin6_scope_id)
        return EINVAL;
    *out = device_with_address(cm, address);
    if (*out && device_is_on_host(*out, cm->host))
        return can_bind_to(cm, *out) ? 0 : ENODEV;
    bool ip = address->any.sa_family != AF_IB && !address_is_link_local(address);
    return ip && (*out || !address_is_the_machines(address)) ? EADDRNOTAVAIL : ENODEV;
}

int id_bind(struct cm_id *id, const union address *address)
{
    struct cm_device *device = NULL;
    int family = address->any.sa_family, error = 0;
    if (id->state != ID_IDLE)
        return EINVAL;
    if (!address_is_wildcard(address) && (error = find_own_device(id->cm, address, &device)))
        return error;
    id->source = *address;
    id->destination = (union address){.any.sa_family = family};
    if (!id->one_family_set)
        id->one_family = family == AF_INET;
    if (device)
        attach(id, device);
    if ((family == AF_IB && (error = choose_port_space(id, &id->source.ib))) ||
        (error = port_bind(id))) {
        id->device = NULL;
        return error;
    }
    id->state = ID_BOUND;
    return 0;
}

int id_listen(struct cm_id *id, uint32_t backlog)
{
    int error = id->state == ID_BOUND ? 0 : id_bind(id, &(union address){.v4.sin_family = AF_INET});
    if (error || (error = port_listen(id)))
        return error;
    id->state = ID_LISTENING;
    id->reuse_address = false;
    id->backlog = backlog;
    list_append(&id->cm->listeners, &id->listener_entry);
    return 0;
}

static void finish_address(struct cm_id *id, int error)
{
    id->state = error ? ID_BOUND : ID_ADDRESS_RESOLVED;
    port_update(id);
    event_post(id, error ? RDMA_CM_EVENT_ADDR_ERROR : RDMA_CM_EVENT_ADDR_RESOLVED, -error);
}

static void address_timed_out(UNUSED struct node *node, struct timer *timer)
{
    finish_address(CONTAINER(timer, struct cm_id, timer), ETIMEDOUT);
}

/* Takes this host's first device that is up. */
static int resolve_loopback(struct cm_id *id)
{
    static const union ibv_gid ipv4 = {.raw = {[10] = 0xff, 0xff, IN_LOOPBACKNET, 0, 0, 1}};
    static const union ibv_gid other = {.raw = {[15] = 1}};
    struct cm *cm = id->cm;
    for (unsigned index = 0; !id->device && index < cm->device_count; index++) {
        struct cm_device *device = &cm->devices[index];
        if (!device_is_on_host(device, cm->host) || !device_is_usable(device))
            continue;
        address_set_gid(&id->source, id->source.any.sa_family == AF_INET ? &ipv4 : &other);
        attach(id, device);
    }
    if (!id->device)
        return ENODEV;
    bool infiniband = id->device->settings.infiniband;
    id->path.route.dgid = infiniband ? id->path.route.sgid : address_gid(&id->destination);
    finish_address(id, 0);
    return 0;
}

/* IBPY_SOFT_ROUTES has words of the form DESTINATION=SOURCE, like host routes with a source. */
static struct cm_device *follow_route(struct cm_id *id, union ibv_gid *source)
{
    const char *routes = getenv("IBPY_SOFT_ROUTES");
    char to[INET6_ADDRSTRLEN], from[INET6_ADDRSTRLEN];
    union ibv_gid wanted = address_gid(&id->destination);
    union address parsed = {.any.sa_family = id->destination.any.sa_family};
    void *field =
        parsed.any.sa_family == AF_INET ? (void *)&parsed.v4.sin_addr : &parsed.v6.sin6_addr;
    for (int used; routes && sscanf(routes, " %45[^=]=%45s%n", to, from, &used) == 2;
         routes += used) {
        if (inet_pton(parsed.any.sa_family, to, field) != 1)
            continue;
        union ibv_gid destination = address_gid(&parsed);
        if (gid_equal(&destination, &wanted) && inet_pton(parsed.any.sa_family, from, field) == 1) {
            *source = address_gid(&parsed);
            return device_with_address(id->cm, &parsed);
        }
    }
    return NULL;
}

/* Like Linux's routing: an address of this host is reached from itself, another from the first
 * device on its subnet, and failing that from any. */
static struct cm_device *choose_source(struct cm_id *id, struct cm_device *remote,
                                       union ibv_gid *address)
{
    struct cm *cm = id->cm;
    struct cm_device *routed = follow_route(id, address);
    if (routed)
        return routed;
    *address = address_gid(&id->destination);
    if (remote && device_is_on_host(remote, cm->host))
        return remote;
    for (int same_subnet = 1; same_subnet >= !remote; same_subnet--)
        for (struct cm_device *own = cm->devices; own < cm->devices + cm->device_count; own++)
            if (device_is_on_host(own, cm->host) && device_is_usable(own) &&
                device_address_near(own, &id->destination, same_subnet, address))
                return own;
    return NULL;
}

/* ETIMEDOUT stands for a neighbour that does not answer. A GID needs no neighbour. */
static int find_neighbour(struct cm_id *id)
{
    struct cm *cm = id->cm;
    bool ip = id->destination.any.sa_family != AF_IB;
    union ibv_gid source, far = address_gid(&id->destination);
    struct cm_device *remote = device_with_address(cm, &id->destination);
    struct cm_device *routed = choose_source(id, remote, &source);
    struct cm_device *local = id->device ? id->device : routed;
    bool group = ip && gid_is_multicast(&far);
    if (ip && !remote && address_is_the_machines(&id->destination))
        return ENODEV;
    if (!local || (ip && !routed && !group))
        return ip ? ENETUNREACH : ENODEV;
    if (!can_bind_to(cm, local))
        return ENODEV;
    if (ip && !group &&
        !(remote && (device_is_on_host(remote, cm->host) ||
                     (device_is_usable(remote) && device_is_usable(local)))))
        return ETIMEDOUT;

    if (cm_fault(cm, local, remote, FAULT_NO_ADDRESS, FAULT_NO_ADDRESS))
        return EHOSTUNREACH;
    if (!id->device) {
        address_set_gid(&id->source, &source);
        attach(id, local);
    }
    id->path.route.dgid =
        ip && remote && local->settings.infiniband ? remote->settings.gids[0] : far;
    return 0;
}

static int bind_for(struct cm_id *id, const union address *source, const union address *destination)
{
    union address wildcard = {.any.sa_family = destination->any.sa_family};
    if (address_is_link_local(destination))
        wildcard.v6.sin6_scope_id = destination->v6.sin6_scope_id;
    else if (destination->any.sa_family == AF_IB)
        wildcard.ib.sib_pkey = destination->ib.sib_pkey;
    return id_bind(id, source->any.sa_family ? source : &wildcard);
}

int id_resolve_address(struct cm_id *id, const union address *source,
                       const union address *destination, uint64_t timeout)
{
    int error = id->state == ID_BOUND ? 0 : bind_for(id, source, destination);
    if (error)
        return error;
    if (id->source.any.sa_family != destination->any.sa_family)
        return EINVAL;
    id->destination = *destination;
    if (address_is_wildcard(destination))
        return resolve_loopback(id);
    error = find_neighbour(id);
    if (error == ETIMEDOUT) {
        id->state = ID_RESOLVING_ADDRESS;
        id_after(id, timeout, address_timed_out);
    } else if (error != ENETUNREACH) {
        finish_address(id, error);
    }
    return error == ENETUNREACH ? error : 0;
}

static void finish_route(struct cm_id *id, int error)
{
    id->state = error ? ID_ADDRESS_RESOLVED : ID_ROUTE_RESOLVED;
    id->has_route = !error;
    event_post(id, error ? RDMA_CM_EVENT_ROUTE_ERROR : RDMA_CM_EVENT_ROUTE_RESOLVED, -error);
}

static void path_arrived(struct sa_query *query, int error)
{
    struct cm_id *id = CONTAINER(query, struct cm_id, query);
    if (!error)
        id->path = query->path;
    sa_cancel(query);
    finish_route(id, error);
}

/* With what Linux tells the SA, whose QoS policy chooses the SL by it. */
static void ask_for_path(struct cm_id *id, uint64_t timeout)
{
    struct path *question = &id->query.path;
    *question = id->path;
    question->service_id = address_service_id(&id->destination, id->port_space);
    if (id->source.any.sa_family == AF_INET)
        question->qos_class = id->tos;
    else /* AF_IB has its flow information where IPv6 does. */
        question->route.traffic_class = be32toh(id->source.v6.sin6_flowinfo) >> 20;
    id->query.done = path_arrived;
    id->state = ID_RESOLVING_ROUTE;
    sa_ask(id->cm, &id->query, timeout);
}

/* What an SA without a policy would say. EINVAL is how Linux reports that there is no path. */
static int make_infiniband_path(struct cm_id *id, const struct cm_device *remote)
{
    if (!remote || !device_is_usable(remote) || !devices_share(id->device, remote, id->path.pkey))
        return EINVAL;
    id->path.service_id = address_service_id(&id->destination, id->port_space);
    id->path.route.slid = id->device->settings.lid;
    id->path.route.dlid = remote->settings.lid;
    id->path.mtu = MIN(device_mtu(id->device), device_mtu(remote));
    id->path.rate = IBV_RATE_40_GBPS;
    id->path.lifetime = INFINIBAND_LIFETIME;
    return 0;
}

static void make_roce_path(struct cm_id *id)
{
    struct path *path = &id->path;
    path->route.hop_limit = IP_HOP_LIMIT;
    path->route.traffic_class = id->tos;
    path->route.flow_label =
        (address_port(&id->source) * 31 + address_port(&id->destination)) & FLOW_LABEL_MASK;
    path->mtu = device_mtu(id->device);
    path->lifetime = id->ack_timeout ? id->ack_timeout - 1 : ROCE_LIFETIME;
}

int id_resolve_route(struct cm_id *id, uint64_t timeout)
{
    bool infiniband = id->device->settings.infiniband;
    if (!timeout || id->state != ID_ADDRESS_RESOLVED)
        return EINVAL;
    if (!infiniband && address_is_wildcard(&id->source))
        return ENODEV; /* RoCE cannot run over the loopback interface. */
    if (infiniband && !device_is_usable(id->device))
        return EAGAIN; /* The port knows no SM. */

    union address far = {.any.sa_family = infiniband ? AF_IB : id->destination.any.sa_family};
    address_set_gid(&far, &id->path.route.dgid);
    struct cm_device *remote = device_with_address(id->cm, &far);
    if (cm_fault(id->cm, id->device, remote, FAULT_NO_ROUTE, FAULT_NO_ROUTE)) {
        finish_route(id, ETIMEDOUT);
    } else if (!infiniband) {
        make_roce_path(id);
        finish_route(id, 0);
    } else if (sa_is_present(id->cm)) {
        ask_for_path(id, timeout);
    } else {
        finish_route(id, make_infiniband_path(id, remote));
    }
    return 0;
}

/* The program has a path already. */
int id_set_route(struct cm_id *id, const struct ibv_path_data *paths, size_t count)
{
    for (size_t i = 0; i < count && id->state == ID_ADDRESS_RESOLVED; i++)
        if (paths[i].flags == USABLE_PATH) {
            id->path = path_unpack(&paths[i].path);
            finish_route(id, 0);
            return 0;
        }
    return EINVAL;
}
