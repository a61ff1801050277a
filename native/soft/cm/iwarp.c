/* On iWARP the kernel moves the QP along with its connection. The messages stay InfiniBand's. */
#include "cm.h"

enum { ACK_TIMEOUT = 14, MAX_RETRIES = 7 };

bool id_is_iwarp(const struct cm_id *id)
{
    return id->device && PROFILE_HAS(id->device->settings.profile, iwarp);
}

/* There is no RNR retry: a send that finds no receive ends the connection. */
void iwarp_start_qp(struct cm_id *id)
{
    const struct connection *connection = &id->connection;
    struct qp *qp = qp_find(id->cm->node, connection->local_qp);
    if (!qp || qp->attr.qp_state > IBV_QPS_RTR)
        return;
    struct ib_uverbs_ah_attr address = query_ah_attr(id->device, &id->path);
    ibv_copy_ah_attr_from_kern(&qp->attr.ah_attr, &address);
    qp->attr.path_mtu = id->path.mtu;
    qp->attr.dest_qp_num = connection->remote_qp;
    qp->attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    qp->attr.max_dest_rd_atomic = MIN(connection->responder_resources, MAX_RD_ATOMIC);
    qp->attr.max_rd_atomic = MIN(connection->initiator_depth, MAX_RD_ATOMIC);
    qp->attr.timeout = ACK_TIMEOUT;
    qp->attr.retry_cnt = MAX_RETRIES;
    qp->responder.psn = connection->local_psn;
    requester_start_at(qp, connection->remote_psn);
    qp->attr.qp_state = IBV_QPS_RTS;
    trace_qp_state(qp);
}
