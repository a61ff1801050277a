/* A verbs device that does no work: each signaled send completes as it is posted. The time that a
 * program spends on it is the cost of its binding alone. */
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#undef ibv_get_device_list
#undef ibv_query_port
#undef ibv_reg_mr

enum { DEPTH = 1 << 16 };

struct null_cq {
    struct ibv_cq base;
    unsigned taken, added;
    struct ibv_wc ring[DEPTH];
};

static void *copy_of(const void *value, size_t size)
{
    return memcpy(malloc(size), value, size);
}

#define NEW(type, ...) ((type *)copy_of(&(type){__VA_ARGS__}, sizeof(type)))
#define DOES_NOTHING(verb, ...)                                                                    \
    int verb(__VA_ARGS__)                                                                          \
    {                                                                                              \
        return 0;                                                                                  \
    }
#define FREES(verb, type)                                                                          \
    int verb(type *object)                                                                         \
    {                                                                                              \
        return free(object), 0;                                                                    \
    }

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    struct null_cq *cq = (struct null_cq *)qp->send_cq;
    for (; wr; wr = wr->next)
        if (wr->send_flags & IBV_SEND_SIGNALED)
            cq->ring[cq->added++ % DEPTH] =
                (struct ibv_wc){.wr_id = wr->wr_id, .qp_num = qp->qp_num};
    return 0;
}

static int poll_cq(struct ibv_cq *base, int most, struct ibv_wc *wc)
{
    struct null_cq *cq = (struct null_cq *)base;
    int count = 0;
    while (count < most && cq->taken != cq->added)
        wc[count++] = cq->ring[cq->taken++ % DEPTH];
    return count;
}

struct ibv_device **ibv_get_device_list(int *count)
{
    static struct ibv_device device = {.node_type = IBV_NODE_CA, .name = "null0"};
    static struct ibv_device *list[] = {&device, NULL};
    if (count)
        *count = 1;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return 1;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    return NEW(struct ibv_context, .device = device, .async_fd = eventfd(0, 0),
               .num_comp_vectors = 1, .ops = {.post_send = post_send, .poll_cq = poll_cq});
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){.phys_port_cnt = 1,
                                     .max_mr_size = UINT64_MAX,
                                     .max_qp_wr = DEPTH,
                                     .max_sge = 16,
                                     .max_cqe = DEPTH,
                                     .max_qp_rd_atom = 16,
                                     .max_qp_init_rd_atom = 16};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
    struct ibv_port_attr attr = {.state = IBV_PORT_ACTIVE,
                                 .active_mtu = IBV_MTU_4096,
                                 .gid_tbl_len = 1,
                                 .max_msg_sz = 1 << 30,
                                 .link_layer = IBV_LINK_LAYER_ETHERNET};
    memcpy(out, &attr, offsetof(struct ibv_port_attr, flags));
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t most, uint32_t flags, size_t size)
{
    *entries = (struct ibv_gid_entry){.gid.raw = {[10] = 0xff, 0xff, 127, 0, 0, 1},
                                      .port_num = 1,
                                      .gid_type = IBV_GID_TYPE_ROCE_V2};
    return 1;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    return NEW(struct ibv_pd, .context = context);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    return NEW(struct ibv_mr, .context = pd->context, .pd = pd, .addr = address, .length = length);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    return ibv_reg_mr(pd, address, length, (int)access);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    return NEW(struct ibv_comp_channel, .context = context, .fd = eventfd(0, 0));
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *user,
                             struct ibv_comp_channel *channel, int vector)
{
    struct null_cq *cq = calloc(1, sizeof *cq);
    cq->base =
        (struct ibv_cq){.context = context, .channel = channel, .cq_context = user, .cqe = size};
    return &cq->base;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    static uint32_t next_number = 16;
    return NEW(struct ibv_qp, .context = pd->context, .pd = pd, .send_cq = init->send_cq,
               .recv_cq = init->recv_cq, .qp_num = next_number++, .qp_type = init->qp_type);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    if (mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init)
{
    *attr = (struct ibv_qp_attr){.qp_state = qp->state};
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
}

DOES_NOTHING(ibv_fork_init, void)
DOES_NOTHING(ibv_get_device_index, struct ibv_device *device)
FREES(ibv_close_device, struct ibv_context)
FREES(ibv_dealloc_pd, struct ibv_pd)
FREES(ibv_dereg_mr, struct ibv_mr)
FREES(ibv_destroy_comp_channel, struct ibv_comp_channel)
FREES(ibv_destroy_cq, struct ibv_cq)
FREES(ibv_destroy_qp, struct ibv_qp)
