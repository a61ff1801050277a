/* ibv_create_cq_ex and the calls that read one completion field by field. */
#include "objects.h"

#include <time.h>

enum {
    TIMESTAMPS = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK
};

static int next_poll(struct ibv_cq_ex *ex)
{
    struct cq *cq = (struct cq *)ex;
    int error = cq_take_one(cq, &cq->current);
    ex->wr_id = cq->current.wc.wr_id;
    ex->status = cq->current.wc.status;
    return error;
}

static void end_poll(struct ibv_cq_ex *ex)
{
    pthread_mutex_unlock(&((struct cq *)ex)->reader);
}

static int start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
    if (attr && attr->comp_mask)
        return EINVAL;
    pthread_mutex_lock(&((struct cq *)ex)->reader);
    int error = next_poll(ex);
    if (error)
        end_poll(ex);
    return error;
}

#define FIELDS(X)                                                                                  \
    X(enum ibv_wc_opcode, opcode)                                                                  \
    X(uint32_t, vendor_err)                                                                        \
    X(uint32_t, byte_len)                                                                          \
    X(__be32, imm_data)                                                                            \
    X(uint32_t, qp_num)                                                                            \
    X(uint32_t, src_qp)                                                                            \
    X(unsigned, wc_flags)                                                                          \
    X(uint32_t, slid)                                                                              \
    X(uint8_t, sl)                                                                                 \
    X(uint8_t, dlid_path_bits)

#define DEFINE_READER(type, field)                                                                 \
    static type read_##field(struct ibv_cq_ex *ex)                                                 \
    {                                                                                              \
        return ((struct cq *)ex)->current.wc.field;                                                \
    }
#define INSTALL_READER(type, field) cq->ex.read_##field = read_##field;

FIELDS(DEFINE_READER)

static uint64_t read_completion_ts(struct ibv_cq_ex *ex)
{
    return ((struct cq *)ex)->current.timestamp;
}

static uint64_t read_completion_wallclock_ns(struct ibv_cq_ex *ex)
{
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    return wall.tv_sec * SECOND + wall.tv_nsec - (now() - read_completion_ts(ex));
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    uint32_t flags = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? attr->flags : 0;
    if (attr->wc_flags & ~(uint64_t)(IBV_WC_STANDARD_FLAGS | TIMESTAMPS) ||
        attr->comp_mask & ~IBV_CQ_INIT_ATTR_MASK_FLAGS ||
        flags & ~IBV_CREATE_CQ_ATTR_SINGLE_THREADED)
        return null_with_errno(EOPNOTSUPP);
    bool timestamps = attr->wc_flags & TIMESTAMPS;
    bool hides_sender = timestamps && HAS(context_of(context), timestamps_exclude_sender);
    if ((timestamps && HAS(context_of(context), no_timestamps)) ||
        (hides_sender && attr->wc_flags & (IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL)))
        return null_with_errno(EOPNOTSUPP);
    struct cq *cq = (struct cq *)ibv_create_cq(context, attr->cqe, attr->cq_context, attr->channel,
                                               attr->comp_vector);
    if (!cq)
        return NULL;
    cq->timestamps = timestamps;
    cq->ex.start_poll = start_poll;
    cq->ex.next_poll = next_poll;
    cq->ex.end_poll = end_poll;
    cq->ex.read_completion_ts = read_completion_ts;
    cq->ex.read_completion_wallclock_ns = read_completion_wallclock_ns;
    FIELDS(INSTALL_READER)
    if (hides_sender)
        cq->ex.read_slid = NULL, cq->ex.read_sl = NULL;
    return &cq->ex;
}

void cq_install_extended(struct verbs_context *verbs)
{
    verbs->create_cq_ex = create_cq_ex;
}
