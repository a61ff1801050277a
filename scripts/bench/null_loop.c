/* The floor for any binding: nanoseconds per message for chains of 64, posted and polled from C. */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <time.h>

enum { CHAIN = 64, ROUNDS = 300, TRIES = 25 };

static double nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(void)
{
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_cq *cq = ibv_create_cq(context, 256, NULL, NULL, 0);
    struct ibv_qp *qp =
        ibv_create_qp(ibv_alloc_pd(context), &(struct ibv_qp_init_attr){.send_cq = cq});
    struct ibv_sge sge = {.length = 64};
    struct ibv_send_wr chain[CHAIN], *bad;
    struct ibv_wc done[CHAIN];
    for (int i = 0; i < CHAIN; i++)
        chain[i] = (struct ibv_send_wr){.next = i + 1 < CHAIN ? &chain[i + 1] : NULL,
                                        .sg_list = &sge,
                                        .num_sge = 1,
                                        .opcode = IBV_WR_SEND,
                                        .send_flags = IBV_SEND_SIGNALED};

    double best = 1e18;
    for (int try = 0; try < TRIES; try++) {
        double start = nanoseconds();
        for (int round = 0; round < ROUNDS; round++)
            if (ibv_post_send(qp, chain, &bad) || ibv_poll_cq(cq, CHAIN, done) != CHAIN)
                return 1;
        double spent = nanoseconds() - start;
        best = spent < best ? spent : best;
    }
    printf("{\"batch\": %.2f}\n", best / ROUNDS / CHAIN);
}
