/* The ibv_wr_* calls. They build an ordinary chain of requests, which ibv_wr_complete posts. */
#include "objects.h"

struct wqe {
    struct ibv_send_wr wr;
    struct ibv_sge sges[MAX_SGE];
    uint8_t inline_data[MAX_INLINE];
};

struct builder {
    pthread_mutex_t lock; /* Held from ibv_wr_start to ibv_wr_complete or ibv_wr_abort. */
    uint64_t allowed;     /* One bit for each opcode. */
    int error;
    uint32_t count, capacity;
    struct wqe wqes[]; /* One more than the capacity, for what does not fit. */
};

static struct builder *builder_of(struct ibv_qp_ex *ex)
{
    return ((struct qp *)ex)->builder;
}

static struct wqe *latest(struct ibv_qp_ex *ex)
{
    struct builder *builder = builder_of(ex);
    if (!builder->count)
        builder->error = EINVAL;
    return &builder->wqes[MAX(builder->count, 1) - 1];
}

static struct ibv_send_wr *begin(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode)
{
    struct builder *builder = builder_of(ex);
    if (!(builder->allowed >> opcode & 1))
        builder->error = EINVAL;
    if (builder->count <= builder->capacity)
        builder->count++;
    struct wqe *wqe = latest(ex);
    wqe->wr = (struct ibv_send_wr){
        .wr_id = ex->wr_id,
        .sg_list = wqe->sges,
        .opcode = opcode,
        .send_flags = ex->wr_flags & ~IBV_SEND_INLINE,
    };
    if (wqe > builder->wqes)
        wqe[-1].wr.next = &wqe->wr;
    return &wqe->wr;
}

static struct ibv_send_wr *begin_rdma(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode,
                                      uint32_t rkey, uint64_t address)
{
    struct ibv_send_wr *wr = begin(ex, opcode);
    wr->wr.rdma.rkey = rkey;
    wr->wr.rdma.remote_addr = address;
    return wr;
}

static void begin_atomic(struct ibv_qp_ex *ex, enum ibv_wr_opcode opcode, uint32_t rkey,
                         uint64_t address, uint64_t compare_add, uint64_t swap)
{
    struct ibv_send_wr *wr = begin(ex, opcode);
    wr->wr.atomic.rkey = rkey;
    wr->wr.atomic.remote_addr = address;
    wr->wr.atomic.compare_add = compare_add;
    wr->wr.atomic.swap = swap;
}

static void wr_send(struct ibv_qp_ex *ex)
{
    begin(ex, IBV_WR_SEND);
}

static void wr_send_imm(struct ibv_qp_ex *ex, __be32 immediate)
{
    begin(ex, IBV_WR_SEND_WITH_IMM)->imm_data = immediate;
}

static void wr_send_inv(struct ibv_qp_ex *ex, uint32_t rkey)
{
    begin(ex, IBV_WR_SEND_WITH_INV)->invalidate_rkey = rkey;
}

static void wr_local_inv(struct ibv_qp_ex *ex, uint32_t rkey)
{
    begin(ex, IBV_WR_LOCAL_INV)->invalidate_rkey = rkey;
}

static void wr_rdma_read(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address)
{
    begin_rdma(ex, IBV_WR_RDMA_READ, rkey, address);
}

static void wr_rdma_write(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address)
{
    begin_rdma(ex, IBV_WR_RDMA_WRITE, rkey, address);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address,
                              __be32 immediate)
{
    begin_rdma(ex, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, address)->imm_data = immediate;
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address,
                              uint64_t compare, uint64_t swap)
{
    begin_atomic(ex, IBV_WR_ATOMIC_CMP_AND_SWP, rkey, address, compare, swap);
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address, uint64_t add)
{
    begin_atomic(ex, IBV_WR_ATOMIC_FETCH_AND_ADD, rkey, address, add, 0);
}

static void wr_bind_mw(struct ibv_qp_ex *ex, struct ibv_mw *mw, uint32_t rkey,
                       const struct ibv_mw_bind_info *info)
{
    struct ibv_send_wr *wr = begin(ex, IBV_WR_BIND_MW);
    wr->bind_mw.mw = mw;
    wr->bind_mw.rkey = rkey;
    wr->bind_mw.bind_info = *info;
}

static void wr_set_ud_addr(struct ibv_qp_ex *ex, struct ibv_ah *ah, uint32_t qp_num, uint32_t qkey)
{
    struct ibv_send_wr *wr = &latest(ex)->wr;
    wr->wr.ud.ah = ah;
    wr->wr.ud.remote_qpn = qp_num;
    wr->wr.ud.remote_qkey = qkey;
}

static void wr_set_sge_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_sge *sges)
{
    struct wqe *wqe = latest(ex);
    if (count > MAX_SGE) {
        builder_of(ex)->error = EINVAL;
        return;
    }
    wqe->wr.num_sge = count;
    for (size_t i = 0; i < count; i++)
        wqe->sges[i] = sges[i];
}

static void wr_set_sge(struct ibv_qp_ex *ex, uint32_t lkey, uint64_t address, uint32_t length)
{
    wr_set_sge_list(ex, 1, &(struct ibv_sge){address, length, lkey});
}

static void wr_set_inline_data_list(struct ibv_qp_ex *ex, size_t count,
                                    const struct ibv_data_buf *parts)
{
    struct wqe *wqe = latest(ex);
    size_t length = 0;
    for (size_t i = 0; i < count; length += parts[i++].length) {
        if (parts[i].length > MAX_INLINE - length) {
            builder_of(ex)->error = EINVAL;
            return;
        }
        if (parts[i].length)
            memcpy(wqe->inline_data + length, parts[i].addr, parts[i].length);
    }
    wqe->wr.send_flags |= IBV_SEND_INLINE;
    wr_set_sge(ex, 0, (uintptr_t)wqe->inline_data, length);
}

static void wr_set_inline_data(struct ibv_qp_ex *ex, void *data, size_t length)
{
    wr_set_inline_data_list(ex, 1, &(struct ibv_data_buf){data, length});
}

static void wr_atomic_write(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address, const void *data)
{
    begin_rdma(ex, WR_ATOMIC_WRITE, rkey, address);
    wr_set_inline_data(ex, (void *)data, sizeof(uint64_t));
}

static void wr_start(struct ibv_qp_ex *ex)
{
    struct builder *builder = builder_of(ex);
    pthread_mutex_lock(&builder->lock);
    builder->count = builder->error = 0;
}

static void wr_abort(struct ibv_qp_ex *ex)
{
    pthread_mutex_unlock(&builder_of(ex)->lock);
}

static int wr_complete(struct ibv_qp_ex *ex)
{
    struct builder *builder = builder_of(ex);
    int error = builder->error;
    if (!error && builder->count)
        error = post_all_or_none((struct qp *)ex, &builder->wqes[0].wr);
    pthread_mutex_unlock(&builder->lock);
    return error;
}

int builder_open(struct qp *qp, uint64_t send_ops_flags)
{
    /* Bit N of these flags stands for opcode N, with one exception. */
    if (send_ops_flags >> WR_ATOMIC_WRITE)
        return EOPNOTSUPP;
    if (send_ops_flags & WITH_ATOMIC_WRITE)
        send_ops_flags ^= WITH_ATOMIC_WRITE | 1 << WR_ATOMIC_WRITE;
    for (unsigned opcode = 0; opcode < 64; opcode++)
        if (send_ops_flags >> opcode & 1 && !opcode_is_supported(qp, opcode))
            return EOPNOTSUPP;
    uint32_t capacity = qp->attr.cap.max_send_wr;
    if (!(qp->builder = calloc(1, sizeof *qp->builder + (capacity + 1) * sizeof(struct wqe))))
        return ENOMEM;
    pthread_mutex_init(&qp->builder->lock, NULL);
    qp->builder->allowed = send_ops_flags;
    qp->builder->capacity = capacity;

    struct ibv_qp_ex *ex = &qp->ex;
    ex->wr_start = wr_start;
    ex->wr_complete = wr_complete;
    ex->wr_abort = wr_abort;
    ex->wr_send = wr_send;
    ex->wr_send_imm = wr_send_imm;
    ex->wr_send_inv = wr_send_inv;
    ex->wr_local_inv = wr_local_inv;
    ex->wr_rdma_read = wr_rdma_read;
    ex->wr_rdma_write = wr_rdma_write;
    ex->wr_rdma_write_imm = wr_rdma_write_imm;
    ex->wr_atomic_cmp_swp = wr_atomic_cmp_swp;
    ex->wr_atomic_fetch_add = wr_atomic_fetch_add;
    qp->ex_44.wr_atomic_write = wr_atomic_write;
    ex->wr_bind_mw = wr_bind_mw;
    ex->wr_set_ud_addr = wr_set_ud_addr;
    ex->wr_set_sge = wr_set_sge;
    ex->wr_set_sge_list = wr_set_sge_list;
    ex->wr_set_inline_data = wr_set_inline_data;
    ex->wr_set_inline_data_list = wr_set_inline_data_list;
    return 0;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *ibv)
{
    struct qp *qp = (struct qp *)ibv;
    return qp->builder ? &qp->ex : NULL;
}
