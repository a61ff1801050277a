/* The traits that are more than a test: the sizes that a QP gets, and rubbish in completions. */
#include "objects.h"

enum {
    BASIC_BLOCK = 64, /* The sizes in mlx5's send queue. */
    CONNECTED_OVERHEAD = 192,
    DATAGRAM_OVERHEAD = 64,
    INLINE_HEADER = 4,
    MAX_SEND_QUEUE_BYTES = MAX_WR * BASIC_BLOCK,
    RUBBISH = 0xa5,
};

static bool fit_send_queue(enum ibv_qp_type type, struct ibv_qp_cap *cap)
{
    uint32_t overhead = type == IBV_QPT_UD ? DATAGRAM_OVERHEAD : CONNECTED_OVERHEAD;
    uint32_t data = MAX(cap->max_send_sge * sizeof(struct ibv_sge),
                        cap->max_inline_data ? INLINE_HEADER + cap->max_inline_data : 0);
    uint32_t entry = ROUND_UP(overhead + MAX(data, 1), BASIC_BLOCK);
    uint32_t bytes = roundup_pow_of_two(cap->max_send_wr * entry);
    cap->max_send_wr = bytes / entry;
    cap->max_inline_data = MIN(entry - overhead - INLINE_HEADER, MAX_INLINE);
    return bytes <= MAX_SEND_QUEUE_BYTES;
}

/* Turns the sizes that a program asks for into those that it gets. */
int profile_grant(const struct context *context, enum ibv_qp_type type, struct ibv_qp_cap *cap)
{
    const struct profile *profile = &context->settings.profile;
    if (type == IBV_QPT_UC && HAS(context, refuses_uc_as_invalid))
        return EINVAL;
    if (type == IBV_QPT_RC   ? HAS(context, no_rc)
        : type == IBV_QPT_UC ? HAS(context, no_uc)
                             : HAS(context, no_ud))
        return EOPNOTSUPP;
    if (HAS(context, grants_no_inline))
        cap->max_inline_data = 0;
    if (MAX(cap->max_send_wr, cap->max_recv_wr) > profile->max_qp_wr ||
        MAX(cap->max_send_sge, cap->max_recv_sge) > profile->max_sge ||
        cap->max_inline_data > profile->max_inline)
        return EINVAL;
    if (HAS(context, send_queue_limited_in_bytes) && !fit_send_queue(type, cap))
        return EINVAL;
    if (HAS(context, rounds_queues) && cap->max_recv_wr)
        cap->max_recv_wr = roundup_pow_of_two(cap->max_recv_wr);
    return 0;
}

bool profile_offers_ip_checksums(const struct context *context)
{
    return HAS(context, ip_checksums) || HAS(context, claims_ip_checksums);
}

/* Spoils the fields that the adapter leaves undefined. After a failure that is most of them. */
void profile_spoil(const struct qp *qp, bool receive, struct ibv_wc *wc)
{
    struct ibv_wc rubbish;
    memset(&rubbish, RUBBISH, sizeof rubbish);
    if (wc->status) {
        rubbish.wr_id = wc->wr_id;
        rubbish.status = wc->status;
        rubbish.vendor_err = wc->vendor_err;
        rubbish.qp_num = wc->qp_num;
        *wc = rubbish;
        return;
    }
    if ((wc->opcode == IBV_WC_SEND || wc->opcode == IBV_WC_RDMA_WRITE) &&
        HAS(qp->context, send_length_undefined))
        wc->byte_len = rubbish.byte_len;
    if (!(wc->wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV)))
        wc->imm_data = rubbish.imm_data;
    if (receive && !HAS(qp->context, sender_undefined))
        return;
    if (!receive || qp->ibv.qp_type != IBV_QPT_UD)
        wc->src_qp = rubbish.src_qp;
    wc->slid = rubbish.slid;
    wc->sl = rubbish.sl;
    wc->pkey_index = rubbish.pkey_index;
    wc->dlid_path_bits = rubbish.dlid_path_bits;
}
