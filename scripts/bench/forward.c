/* The baseline for the link: the plain way to carry IP over UD in C. One TUN read or write and one
 * post per packet, a thread and a CQ per direction, one fixed peer, no protocol.
 *
 * usage: forward DEVICE GID_INDEX TUN_DESCRIPTOR
 * It writes its own address to standard output, and reads its peer's from standard input. */
#include <err.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SLOTS = 512, GRH = 40, SLOT = GRH + 4096, HEADER = 4, QKEY = 0x0b1b, POLL = 64 };

struct address {
    union ibv_gid gid;
    uint64_t qp_num;
};

static struct {
    char send[SLOTS][SLOT], receive[SLOTS][SLOT];
} memory;
static struct ibv_comp_channel *channel;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static int tun;

static void post_receive(uint64_t slot)
{
    struct ibv_sge sge = {(uintptr_t)memory.receive[slot], SLOT, mr->lkey};
    struct ibv_recv_wr wr = {.wr_id = slot, .sg_list = &sge, .num_sge = 1}, *bad;
    if (ibv_post_recv(qp, &wr, &bad))
        errx(1, "ibv_post_recv");
}

static void *receive(void *unused)
{
    struct ibv_wc wc[POLL];
    struct ibv_cq *cq;
    int count;

    for (;;) {
        ibv_req_notify_cq(qp->recv_cq, 0);
        while ((count = ibv_poll_cq(qp->recv_cq, POLL, wc)) > 0)
            for (int i = 0; i < count; i++) {
                if (wc[i].status == IBV_WC_SUCCESS)
                    (void)!write(tun, memory.receive[wc[i].wr_id] + GRH + HEADER,
                                 wc[i].byte_len - GRH - HEADER);
                post_receive(wc[i].wr_id);
            }
        if (ibv_get_cq_event(channel, &cq, &unused))
            err(1, "ibv_get_cq_event");
        ibv_ack_cq_events(cq, 1);
    }
}

static void transmit(struct ibv_ah *ah, uint32_t qp_num)
{
    struct ibv_wc wc[POLL];

    for (unsigned posted = 0, done = 0;; posted++) {
        while (posted - done >= SLOTS / 2)
            done += ibv_poll_cq(qp->send_cq, POLL, wc);
        char *slot = memory.send[posted % SLOTS];
        ssize_t length = read(tun, slot + HEADER, SLOT - HEADER);
        if (length < 0)
            err(1, "read");
        struct ibv_sge sge = {(uintptr_t)slot, length + HEADER, mr->lkey};
        struct ibv_send_wr *bad, wr = {
                                     .sg_list = &sge,
                                     .num_sge = 1,
                                     .opcode = IBV_WR_SEND,
                                     .send_flags = IBV_SEND_SIGNALED,
                                     .wr.ud = {ah, qp_num, QKEY},
                                 };
        if (ibv_post_send(qp, &wr, &bad))
            errx(1, "ibv_post_send");
    }
}

static struct ibv_context *open_device(const char *name)
{
    for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++)
        if (!strcmp(ibv_get_device_name(*device), name))
            return ibv_open_device(*device);
    errx(1, "no device %s", name);
}

static void create_qp(struct ibv_pd *pd)
{
    struct ibv_qp_init_attr shape = {
        .qp_type = IBV_QPT_UD,
        .cap = {SLOTS, SLOTS, 1, 1, 0},
        .send_cq = ibv_create_cq(pd->context, SLOTS, NULL, NULL, 0),
        .recv_cq = ibv_create_cq(pd->context, SLOTS, NULL, channel, 0),
    };
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
    struct ibv_qp_attr rtr = {.qp_state = IBV_QPS_RTR}, rts = {.qp_state = IBV_QPS_RTS};

    if (!(qp = ibv_create_qp(pd, &shape)) ||
        ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) ||
        ibv_modify_qp(qp, &rtr, IBV_QP_STATE) ||
        ibv_modify_qp(qp, &rts, IBV_QP_STATE | IBV_QP_SQ_PSN))
        err(1, "queue pair");
}

int main(int argc, char **argv)
{
    if (argc != 4)
        errx(2, "usage: forward DEVICE GID_INDEX TUN_DESCRIPTOR");
    struct ibv_context *context = open_device(argv[1]);
    int gid_index = atoi(argv[2]);
    tun = atoi(argv[3]);

    struct ibv_pd *pd = ibv_alloc_pd(context);
    channel = ibv_create_comp_channel(context);
    if (!(mr = ibv_reg_mr(pd, &memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE)))
        err(1, "ibv_reg_mr");
    create_qp(pd);
    for (int slot = 0; slot < SLOTS; slot++)
        post_receive(slot);

    struct address mine = {.qp_num = qp->qp_num}, peer;
    ibv_query_gid(context, 1, gid_index, &mine.gid);
    if (write(STDOUT_FILENO, &mine, sizeof mine) != sizeof mine ||
        read(STDIN_FILENO, &peer, sizeof peer) != sizeof peer)
        errx(1, "no peer");
    struct ibv_ah_attr path = {
        .is_global = 1,
        .port_num = 1,
        .grh = {.dgid = peer.gid, .sgid_index = gid_index, .hop_limit = 64},
    };
    struct ibv_ah *ah = ibv_create_ah(pd, &path);
    if (!ah)
        err(1, "ibv_create_ah");

    pthread_t thread;
    pthread_create(&thread, NULL, receive, NULL);
    transmit(ah, peer.qp_num);
}
