/* The receiving half of a UD QP. */
#include "objects.h"

static bool has_grh(const struct qp *qp, const struct packet *packet)
{
    return packet->route.global && !HAS(qp->context, no_grh);
}

static enum ibv_wc_status fill(struct qp *qp, const struct packet *packet)
{
    const struct receive *receive = &qp->responder.receive;
    uint64_t room = 0;
    for (uint32_t i = 0; i < receive->num_sge; i++)
        room += receive->sges[i].length;
    if (room < GRH_BYTES + (uint64_t)packet->length)
        return IBV_WC_LOC_LEN_ERR;

    enum ibv_wc_status status = IBV_WC_SUCCESS;
    if (has_grh(qp, packet)) {
        uint8_t grh[GRH_BYTES], headers[MAX_TRANSPORT_HEADERS];
        write_network_header(grh, packet, qp->context->settings.infiniband,
                             write_transport_headers(headers, packet));
        status = receive_fill(qp, 0, grh, sizeof grh);
    }
    return status ? status : receive_fill(qp, GRH_BYTES, packet + 1, packet->length);
}

void datagram_receive(struct qp *qp, const struct packet *packet)
{
    if (packet->key != qp->attr.qkey) {
        count(qp->context, COUNT_dropped_bad_qkey);
        return;
    }
    if (!receive_take(qp)) {
        count(qp->context, COUNT_dropped_no_receive);
        return;
    }
    enum ibv_wc_status status = fill(qp, packet);
    if (status || (status = faults_trigger(qp->context, TRIGGER_RECEIVE, qp->ibv.qp_num))) {
        receive_fail(qp, status);
        /* Anyone can send a long datagram, and that must not stop the QP. */
        if (status != IBV_WC_LOC_LEN_ERR)
            qp_enter_error(qp);
        return;
    }
    struct ibv_wc wc = {
        .opcode = IBV_WC_RECV,
        .byte_len = GRH_BYTES + packet->length,
        .wc_flags = has_grh(qp, packet) ? IBV_WC_GRH : 0,
    };
    if (HAS(qp->context, ip_checksums) &&
        ip_checksums_hold((const uint8_t *)(packet + 1), packet->length))
        wc.wc_flags |= IBV_WC_IP_CSUM_OK;
    receive_complete(qp, packet, wc);
}
