/* Joining groups. The fabric delivers to whoever attaches, so a join only finds the address. */
#include "cm.h"

#include <endian.h>

#define JOIN_TIMEOUT (3 * SECOND)

enum {
    JOIN_FULL = 1,
    JOIN_SEND_ONLY_FULL = 8,
    LINUX_ENOTSUPP = 524, /* It leaks from the kernel, and has no name outside. */
};

static void finish(struct sa_query *query, int error)
{
    struct cm_group *group = CONTAINER(query, struct cm_group, query);
    group->joined = !error;
    struct cm_event *event = event_post(
        group->id, error ? RDMA_CM_EVENT_MULTICAST_ERROR : RDMA_CM_EVENT_MULTICAST_JOIN, -error);
    if (!event)
        return;
    event->group = group;
    event->body.uid = group->uid;
    event->body.id = group->handle;
    if (error)
        return;
    event->body.param.ud.ah_attr = query_ah_attr(group->id->device, &query->path);
    event->body.param.ud.qp_num = MULTICAST_QP;
    event->body.param.ud.qkey = query->qkey;
}

/* As in RFC 4391. The UDP port space has a signature of its own, to stay clear of IPoIB. */
static union ibv_gid infiniband_mgid(const struct cm_id *id, const union address *address)
{
    union ibv_gid mgid = address_gid(address);
    bool ipv4 = address->any.sa_family == AF_INET;
    bool assigned_by_sa = mgid.raw[0] == 0xff && mgid.raw[2] == 0xa0 && mgid.raw[3] == 0x1b;
    if (address_is_wildcard(address))
        return (union ibv_gid){0}; /* The SA is to choose one. */
    if (address->any.sa_family == AF_IB || assigned_by_sa)
        return mgid;
    if (ipv4) {
        memset(mgid.raw, 0, 12);
        mgid.raw[12] &= 0x0f;
    }
    uint8_t *out = put_be(put_be(mgid.raw, 0xff12, 2), ipv4 ? 0x40 : 0x60, 1);
    out = put_be(out, id->port_space == RDMA_PS_UDP ? 0x01 : 0x1b, 1);
    put_be(out, id->path.pkey | FULL_MEMBERSHIP, 2);
    return mgid;
}

/* Without an SA, every process must come to the same LID by itself. */
static uint16_t lid_for(const union ibv_gid *mgid)
{
    unsigned hash = 0;
    for (size_t i = 0; i < sizeof mgid->raw; i++)
        hash = hash * 31 + mgid->raw[i];
    return FIRST_MULTICAST_LID + hash % (LAST_MULTICAST_LID - FIRST_MULTICAST_LID + 1);
}

static int check(const struct cm_id *id, const union address *address)
{
    if (!id_is_datagram(id) || (id->state != ID_BOUND && id->state != ID_ADDRESS_RESOLVED))
        return EINVAL;
    if (id->device->settings.infiniband)
        return 0;
    if (address_is_wildcard(address))
        return EINVAL;
    if (address_is_wildcard(&id->source))
        return ENODEV;
    return address->any.sa_family == AF_INET ? 0 : LINUX_ENOTSUPP;
}

struct cm_group *group_join(struct cm_id *id, const union address *address, bool send_only,
                            uint64_t uid)
{
    int error = check(id, address);
    struct cm_group *group = error ? null_with_errno(error) : malloc(sizeof *group);
    if (!group)
        return NULL;
    *group = (struct cm_group){.id = id, .uid = uid, .handle = id->cm->next_group++};
    list_append(&id->groups, &group->entry);
    struct sa_query *query = &group->query;
    *query = (struct sa_query){
        .socket = -1,
        .join_state = send_only ? JOIN_SEND_ONLY_FULL : JOIN_FULL,
        .qkey = connection_qkey(id),
        .path = {.route.sgid = id->path.route.sgid, .pkey = id->path.pkey},
        .done = finish,
    };
    struct route *route = &query->path.route;
    if (!id->device->settings.infiniband) {
        route->dgid = address_gid(address);
        route->hop_limit = IP_HOP_LIMIT;
        finish(query, 0);
        return group;
    }
    route->dgid = infiniband_mgid(id, address);
    if (sa_is_present(id->cm)) {
        sa_ask(id->cm, query, JOIN_TIMEOUT);
    } else {
        route->dlid = lid_for(&route->dgid);
        finish(query, gid_is_multicast(&route->dgid) ? 0 : EINVAL);
    }
    return group;
}

/* The SA may have forgotten the port's memberships. The program must join again. */
void groups_reset(struct cm_id *id)
{
    LIST_EACH (group, &id->groups, struct cm_group, entry)
        if (group->joined) {
            sa_cancel(&group->query);
            finish(&group->query, ENETRESET);
        }
}

void group_leave(struct cm_group *group)
{
    sa_cancel(&group->query);
    events_discard(group->id, group);
    list_remove(&group->entry);
    free(group);
}
