#include "harness.h"

#include <poll.h>

static struct {
    const char *name;
    void (*run)(void);
} scenarios[128];
static struct end ends[64];
static int scenario_count, first_end, end_count;

void enlist(const char *name, void (*run)(void))
{
    scenarios[scenario_count].name = name;
    scenarios[scenario_count++].run = run;
}

void give_up(const char *file, int line, const char *what, long long actual, long long wanted)
{
    fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, what, actual, wanted);
    _exit(1);
}

void check_equal(const char *file, int line, const char *what, long long actual, long long wanted)
{
    if (actual != wanted)
        give_up(file, line, what, actual, wanted);
}

struct ibv_wc expect(const char *file, int line, struct ibv_cq *cq, uint64_t id, int status)
{
    struct ibv_wc wc;
    int taken;
    for (int tries = 0; !(taken = ibv_poll_cq(cq, 1, &wc)) && tries < 10 * PATIENCE_MS; tries++)
        if (tries > 20)
            usleep(100);
    check_equal(file, line, "the number of completions", taken, 1);
    check_equal(file, line, "the status", wc.status, status);
    check_equal(file, line, "the wr_id", wc.wr_id, id);
    return wc;
}

struct ibv_async_event expect_event(const char *file, int line, struct ibv_context *context,
                                    int type)
{
    struct ibv_async_event event;
    check_equal(file, line, "an event's coming", readable(context->async_fd, PATIENCE_MS), true);
    OK(ibv_get_async_event(context, &event));
    ibv_ack_async_event(&event);
    check_equal(file, line, "the event", event.event_type, type);
    return event;
}

static struct ibv_context *open_device(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL), **device = list;
    CHECK(list && getenv("IBPY_DEVICE"));
    while (*device && strcmp(ibv_get_device_name(*device), getenv("IBPY_DEVICE")))
        device++;
    CHECK(*device);
    struct ibv_context *context = ibv_open_device(*device);
    ibv_free_device_list(list);
    CHECK(context);
    return context;
}

struct ibv_qp *create_qp(struct end *end)
{
    struct ibv_qp_init_attr_ex init = {
        .send_cq = end->sends,
        .recv_cq = end->receives,
        .srq = end->srq,
        .cap = {end->options.depth, end->options.depth, 3, 3, 64},
        .qp_type = end->options.type,
        .pd = end->pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
                          IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
                          IBV_QP_EX_WITH_ATOMIC_WRITE,
    };
    if (end->options.extended)
        init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    struct ibv_qp *qp = ibv_create_qp_ex(end->context, &init);
    CHECK(qp);
    return qp;
}

struct end *open_end(struct options options)
{
    struct end *end = &ends[end_count++];
    int cq_size = options.cq_size ? options.cq_size : options.depth;
    end->options = options;
    end->context = open_device();
    CHECK(end->pd = ibv_alloc_pd(end->context));
    CHECK(end->channel = ibv_create_comp_channel(end->context));
    CHECK(end->sends = ibv_create_cq(end->context, cq_size, end, end->channel, 0));
    CHECK(end->receives = ibv_create_cq(end->context, cq_size, end, end->channel, 0));
    CHECK(end->memory = calloc(1, MEMORY));
    CHECK(end->mr = ibv_reg_mr(end->pd, end->memory, MEMORY, ALL_RIGHTS | IBV_ACCESS_MW_BIND));
    struct ibv_srq_init_attr srq = {.attr = {.max_wr = options.srq_depth, .max_sge = 1}};
    struct ibv_ah_attr route = route_to_self(end);
    if (options.srq_depth)
        CHECK(end->srq = ibv_create_srq(end->pd, &srq));
    if (options.type == IBV_QPT_UD)
        CHECK(end->ah = ibv_create_ah(end->pd, &route));
    end->qp = create_qp(end);
    return end;
}

static void close_end(struct end *end)
{
    OK(end->qp ? ibv_destroy_qp(end->qp) : 0);
    OK(end->ah ? ibv_destroy_ah(end->ah) : 0);
    OK(end->srq ? ibv_destroy_srq(end->srq) : 0);
    OK(end->receives ? ibv_destroy_cq(end->receives) : 0);
    OK(ibv_destroy_cq(end->sends));
    OK(ibv_destroy_comp_channel(end->channel));
    OK(ibv_dereg_mr(end->mr));
    OK(ibv_dealloc_pd(end->pd));
    OK(ibv_close_device(end->context));
    free(end->memory);
    *end = (struct end){0}; /* So that the leak checker sees what the device kept. */
}

void forget_ends(void)
{
    first_end = end_count;
}

struct address address_of(struct end *end)
{
    return (struct address){end->qp->qp_num, end->mr->rkey, (uintptr_t)end->memory};
}

struct ibv_ah_attr route_to_self(struct end *end)
{
    struct ibv_ah_attr route = {
        .is_global = 1, .port_num = 1, .grh = {.sgid_index = GID_INDEX, .hop_limit = 64}};
    OK(ibv_query_gid(end->context, 1, GID_INDEX, &route.grh.dgid));
    return route;
}

struct ibv_qp_attr attributes_for(struct end *end, enum ibv_qp_state state, uint32_t peer)
{
    const struct options *options = &end->options;
    return (struct ibv_qp_attr){
        .qp_state = state,
        .port_num = 1,
        .qkey = QKEY,
        .qp_access_flags = options->rights,
        .ah_attr = route_to_self(end),
        .path_mtu = options->mtu,
        .dest_qp_num = peer,
        .rq_psn = options->psn,
        .sq_psn = options->psn,
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = options->rnr_timer,
        .timeout = options->timeout,
        .retry_cnt = options->retries,
        .rnr_retry = options->rnr_retries,
    };
}

/* The table of ibv_modify_qp(3). */
int mask_for(enum ibv_qp_type type, enum ibv_qp_state state)
{
    int mask = IBV_QP_STATE;
    if (state == IBV_QPS_INIT)
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    if (state == IBV_QPS_RTR && type != IBV_QPT_UD)
        mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (state == IBV_QPS_RTR && type == IBV_QPT_RC)
        mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (state == IBV_QPS_RTS)
        mask |= IBV_QP_SQ_PSN;
    if (state == IBV_QPS_RTS && type == IBV_QPT_RC)
        mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    return mask;
}

void bring_up(struct end *end, uint32_t peer, enum ibv_qp_state as_far_as)
{
    for (enum ibv_qp_state state = state_of(end->qp) + 1; state <= as_far_as; state++) {
        struct ibv_qp_attr attr = attributes_for(end, state, peer);
        OK(ibv_modify_qp(end->qp, &attr, mask_for(end->options.type, state)));
    }
}

struct pair connect_ends(struct end *a, struct end *b)
{
    bring_up(a, b->qp->qp_num, IBV_QPS_RTS);
    bring_up(b, a->qp->qp_num, IBV_QPS_RTS);
    return (struct pair){a, b};
}

enum ibv_qp_state state_of(struct ibv_qp *qp)
{
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    OK(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init));
    return attr.qp_state;
}

void move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
    OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}

struct ibv_sge piece(struct end *end, size_t offset, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)end->memory + offset, length, end->mr->lkey};
}

struct ibv_send_wr request(struct end *from, struct address to, enum ibv_wr_opcode opcode,
                           uint64_t id, size_t remote_offset)
{
    struct ibv_send_wr wr = {.wr_id = id, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    if (from->ah) {
        wr.wr.ud.ah = from->ah;
        wr.wr.ud.remote_qpn = to.qp_num;
        wr.wr.ud.remote_qkey = QKEY;
    } else if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        wr.wr.atomic.remote_addr = to.memory + remote_offset;
        wr.wr.atomic.rkey = to.rkey;
        wr.wr.atomic.compare_add = 1;
    } else {
        wr.wr.rdma.remote_addr = to.memory + remote_offset;
        wr.wr.rdma.rkey = to.rkey;
    }
    return wr;
}

int try_post(struct end *end, struct ibv_send_wr wr, struct ibv_sge sge)
{
    struct ibv_send_wr *bad = NULL;
    if (!wr.sg_list) {
        wr.sg_list = &sge;
        wr.num_sge = sge.length ? 1 : 0;
    }
    int error = ibv_post_send(end->qp, &wr, &bad);
    CHECK(!error || bad == &wr);
    return error;
}

int try_receive(struct end *end, uint64_t id, struct ibv_sge sge)
{
    struct ibv_recv_wr *bad, wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1};
    return end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad) : ibv_post_recv(end->qp, &wr, &bad);
}

void post(struct pair pair, enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge sge)
{
    OK(try_post(pair.a, request(pair.a, address_of(pair.b), opcode, id, 0), sge));
}

void receive(struct end *end, uint64_t id, struct ibv_sge sge)
{
    OK(try_receive(end, id, sge));
}

bool stays_empty(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    usleep(20000);
    return !ibv_poll_cq(cq, 1, &wc);
}

bool readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

static uint8_t pattern(size_t position, uint32_t seed)
{
    return 1 + (position + seed * 37u) % 251;
}

void fill(uint8_t *memory, size_t length, uint32_t seed)
{
    for (size_t i = 0; i < length; i++)
        memory[i] = pattern(i, seed);
}

bool filled(const uint8_t *memory, size_t length, uint32_t seed)
{
    for (size_t i = 0; i < length; i++)
        if (memory[i] != pattern(i, seed))
            return false;
    return true;
}

bool all_zero(const uint8_t *memory, size_t length)
{
    return !length || (!memory[0] && !memcmp(memory, memory + 1, length - 1));
}

int main(int argc, char **argv)
{
    for (int i = 0; i < scenario_count; i++) {
        if (argc == 1) {
            puts(scenarios[i].name);
        } else if (!strcmp(argv[1], scenarios[i].name)) {
            scenarios[i].run();
            while (end_count > first_end)
                close_end(&ends[--end_count]);
            return 0;
        }
    }
    return argc == 1 ? 0 : 2;
}
