/* What an id tells librdmacm: its addresses, and the attributes for its QP. */
#include "cm.h"

#include <endian.h>

static void describe_device(const struct cm_id *id, struct ucma_abi_query_addr_resp *out)
{
    if (!id->device)
        return;
    out->node_guid = htobe64(id->device->settings.guid);
    out->ibdev_index = port_device_index(&id->device->settings, id->device->index);
    out->port_num = PORT_NUMBER;
    out->pkey = htobe16(id->path.pkey);
}

static uint16_t put_address(struct sockaddr_storage *out, const union address *address)
{
    memcpy(out, address, address_size(address));
    return address_size(address);
}

void query_addresses(const struct cm_id *id, struct ucma_abi_query_addr_resp *out)
{
    describe_device(id, out);
    out->src_size = put_address(&out->src_addr, &id->source);
    out->dst_size = put_address(&out->dst_addr, &id->destination);
}

static uint16_t put_gid(struct sockaddr_storage *out, const struct cm_id *id,
                        const union address *address, const union ibv_gid *gid)
{
    union address as_ib = {.ib = {.sib_family = AF_IB, .sib_pkey = htobe16(id->path.pkey)}};
    as_ib.ib.sib_sid = htobe64(address_service_id(address, id->port_space));
    address_set_gid(&as_ib, gid);
    return put_address(out, address->any.sa_family == AF_IB ? address : &as_ib);
}

void query_gids(const struct cm_id *id, struct ucma_abi_query_addr_resp *out)
{
    describe_device(id, out);
    out->src_size = put_gid(&out->src_addr, id, &id->source, &id->path.route.sgid);
    out->dst_size = put_gid(&out->dst_addr, id, &id->destination, &id->path.route.dgid);
}

struct ib_uverbs_ah_attr query_ah_attr(const struct cm_device *device, const struct path *path)
{
    const struct route *route = &path->route;
    struct ib_uverbs_ah_attr attr = {
        .dlid = route->dlid, .sl = route->sl, .static_rate = path->rate, .port_num = PORT_NUMBER};
    if (!device_needs_grh(device, route))
        return attr;
    attr.is_global = true;
    attr.grh.sgid_index = device_gid_index(device, &route->sgid);
    attr.grh.flow_label = route->flow_label;
    attr.grh.hop_limit = route->hop_limit;
    attr.grh.traffic_class = route->traffic_class;
    memcpy(attr.grh.dgid, &route->dgid, sizeof attr.grh.dgid);
    return attr;
}

static int init_attributes(const struct cm_id *id, struct ib_uverbs_qp_attr *out)
{
    int pkey_index = device_pkey_index(id->device, id->path.pkey);
    if (pkey_index < 0)
        return ENOENT;
    out->pkey_index = pkey_index;
    out->port_num = PORT_NUMBER;
    out->qp_attr_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    if (id_is_datagram(id)) {
        out->qp_attr_mask |= IBV_QP_QKEY;
        return (out->qkey = connection_qkey(id)) ? 0 : ENODEV;
    }
    out->qp_attr_mask |= IBV_QP_ACCESS_FLAGS;
    if (id->state >= ID_REQ_SENT)
        out->qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (id->connection.responder_resources)
        out->qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    return 0;
}

static void rtr_attributes(const struct cm_id *id, struct ib_uverbs_qp_attr *out)
{
    out->qp_attr_mask =
        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    out->ah_attr = query_ah_attr(id->device, &id->path);
    out->path_mtu = id->path.mtu;
    out->dest_qp_num = id->connection.remote_qp;
    out->rq_psn = id->connection.local_psn;
    if (id->qp_type == IBV_QPT_UC)
        return;
    out->qp_attr_mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    out->max_dest_rd_atomic = id->connection.responder_resources;
}

static void rts_attributes(const struct cm_id *id, struct ib_uverbs_qp_attr *out)
{
    out->qp_attr_mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
    out->sq_psn = id->connection.remote_psn;
    if (id->qp_type == IBV_QPT_UC)
        return;
    out->qp_attr_mask |=
        IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT;
    out->retry_cnt = id->connection.retry_count;
    out->rnr_retry = id->connection.rnr_retry_count;
    out->max_rd_atomic = id->connection.initiator_depth;
    out->timeout = id->ack_timeout_set ? id->ack_timeout : path_ack_timeout(&id->path);
}

/* As in Linux, an id that has not begun to connect answers for INIT whatever it is asked. */
int query_qp_attr(const struct cm_id *id, enum ibv_qp_state state, struct ib_uverbs_qp_attr *out)
{
    *out = (struct ib_uverbs_qp_attr){.qp_state = state};
    if (state > IBV_QPS_ERR)
        return EINVAL;
    if (id_is_iwarp(id) && state != IBV_QPS_INIT && state != IBV_QPS_RTR)
        return state == IBV_QPS_RTS ? 0 : EINVAL;
    if (id_is_iwarp(id) || id_is_datagram(id) || id->state < ID_REQ_SENT)
        return init_attributes(id, out);
    if (id->state > ID_ESTABLISHED)
        return EINVAL;
    if (state == IBV_QPS_INIT)
        return init_attributes(id, out);
    if (id->state == ID_REQ_SENT || (state != IBV_QPS_RTR && state != IBV_QPS_RTS))
        return EINVAL;
    (state == IBV_QPS_RTR ? rtr_attributes : rts_attributes)(id, out);
    return 0;
}

/* librdmacm has libibverbs turn those answers into the verbs' structures. */
EXPORT void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, struct ib_uverbs_ah_attr *from)
{
    *to = (struct ibv_ah_attr){
        .grh = {.flow_label = from->grh.flow_label,
                .sgid_index = from->grh.sgid_index,
                .hop_limit = from->grh.hop_limit,
                .traffic_class = from->grh.traffic_class},
        .dlid = from->dlid,
        .sl = from->sl,
        .static_rate = from->static_rate,
        .is_global = from->is_global,
        .port_num = from->port_num,
    };
    memcpy(&to->grh.dgid, from->grh.dgid, sizeof to->grh.dgid);
}

/* Not by assignment: the program's structure may end before ours does. */
EXPORT void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, struct ib_uverbs_qp_attr *from)
{
    struct ibv_qp_attr attr = {
        .qp_state = from->qp_state,
        .path_mtu = from->path_mtu,
        .qkey = from->qkey,
        .rq_psn = from->rq_psn,
        .sq_psn = from->sq_psn,
        .dest_qp_num = from->dest_qp_num,
        .qp_access_flags = from->qp_access_flags,
        .pkey_index = from->pkey_index,
        .max_rd_atomic = from->max_rd_atomic,
        .max_dest_rd_atomic = from->max_dest_rd_atomic,
        .min_rnr_timer = from->min_rnr_timer,
        .port_num = from->port_num,
        .timeout = from->timeout,
        .retry_cnt = from->retry_cnt,
        .rnr_retry = from->rnr_retry,
    };
    ibv_copy_ah_attr_from_kern(&attr.ah_attr, &from->ah_attr);
    memcpy(to, &attr, offsetof(struct ibv_qp_attr, rate_limit));
}
