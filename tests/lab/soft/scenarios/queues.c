/* States, attribute masks, queue slots, completion queues and channels. */
#include "harness.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <time.h>

static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};

static void exchange(struct pair p, unsigned flags)
{
    struct ibv_send_wr wr = request(p.a, address_of(p.b), IBV_WR_SEND, 1, 0);
    wr.send_flags |= flags;
    receive(p.b, 2, piece(p.b, 0, 64));
    OK(try_post(p.a, wr, piece(p.a, 0, 8)));
    EXPECT(p.a->sends, 1, SUCCESS);
}

static void take_event(struct end *end, struct ibv_cq *wanted)
{
    struct ibv_cq *cq;
    void *context;
    OK(ibv_get_cq_event(end->channel, &cq, &context));
    CHECK(cq == wanted && context == end);
    ibv_ack_cq_events(cq, 1);
}

SCENARIO(each_transition_needs_its_attributes_and_no_others)
{
    const int surplus[] = {[IBV_QPS_INIT] = IBV_QP_SQ_PSN, IBV_QP_SQ_PSN, IBV_QP_RQ_PSN};
    for (int i = 0; i < 3; i++) {
        struct end *end = open_end(OPTIONS(.type = types[i]));
        for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
            struct ibv_qp_attr attr = attributes_for(end, state, end->qp->qp_num);
            int mask = mask_for(types[i], state);
            for (int bit = IBV_QP_STATE << 1; bit <= mask; bit <<= 1)
                if (mask & bit)
                    EQUAL(ibv_modify_qp(end->qp, &attr, mask & ~bit), EINVAL);
            EQUAL(ibv_modify_qp(end->qp, &attr, mask | surplus[state]), EINVAL);
            EQUAL(state_of(end->qp), state - 1);
            OK(ibv_modify_qp(end->qp, &attr, mask));
        }
    }
}

SCENARIO(states_cannot_be_skipped_and_values_are_checked)
{
    struct end *end = open_end(OPTIONS());
    struct ibv_qp_attr attr;
#define REFUSED(state, change)                                                                     \
    (attr = attributes_for(end, state, 1), change,                                                 \
     CHECK(ibv_modify_qp(end->qp, &attr, mask_for(IBV_QPT_RC, state))))
    REFUSED(IBV_QPS_RTR, (void)0);
    REFUSED(IBV_QPS_INIT, attr.port_num = 2);
    REFUSED(IBV_QPS_INIT, attr.pkey_index = 1);
    bring_up(end, 1, IBV_QPS_INIT);
    REFUSED(IBV_QPS_RTS, (void)0);
    REFUSED(IBV_QPS_RTR, attr.path_mtu = 6);
    REFUSED(IBV_QPS_RTR, attr.ah_attr.is_global = 0);
    REFUSED(IBV_QPS_RTR, attr.ah_attr.grh.sgid_index = 7);
    REFUSED(IBV_QPS_RTR, attr.max_dest_rd_atomic = 255);
    bring_up(end, 1, IBV_QPS_RTR);
    REFUSED(IBV_QPS_RTS, attr.timeout = 32);
    REFUSED(IBV_QPS_RTS, attr.max_rd_atomic = 255);
    EQUAL(state_of(end->qp), IBV_QPS_RTR);
}

SCENARIO(posts_need_the_right_state_and_opcode)
{
    struct end *end = open_end(OPTIONS(.type = IBV_QPT_UC));
    struct ibv_send_wr send = request(end, address_of(end), IBV_WR_SEND, 1, 0);
    EQUAL(try_receive(end, 1, piece(end, 0, 8)), EINVAL);
    for (enum ibv_qp_state state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++) {
        bring_up(end, end->qp->qp_num, state);
        EQUAL(try_post(end, send, piece(end, 0, 8)), EINVAL);
    }
    bring_up(end, end->qp->qp_num, IBV_QPS_RTS);
    EQUAL(try_post(end, request(end, address_of(end), IBV_WR_RDMA_READ, 1, 0), piece(end, 0, 8)),
          EINVAL);
    send.sg_list = (struct ibv_sge[4]){0};
    send.num_sge = 4;
    EQUAL(try_post(end, send, piece(end, 0, 8)), EINVAL);
}

SCENARIO(unsignaled_sends_keep_their_slots)
{
    struct pair p = PAIR(.depth = 4);
    struct ibv_send_wr quiet = request(p.a, address_of(p.b), IBV_WR_RDMA_WRITE, 0, 0);
    quiet.send_flags = 0;
    for (int i = 0; i < 3; i++)
        OK(try_post(p.a, quiet, piece(p.a, 0, 8)));
    post(p, IBV_WR_RDMA_WRITE, 1, piece(p.a, 0, 8));
    usleep(20000);
    EQUAL(try_post(p.a, quiet, piece(p.a, 0, 8)), ENOMEM);
    EXPECT(p.a->sends, 1, SUCCESS);
    for (int i = 0; i < 4; i++)
        OK(try_post(p.a, quiet, piece(p.a, 0, 8)));
    CHECK(stays_empty(p.a->sends));
    EQUAL(try_post(p.a, quiet, piece(p.a, 0, 8)), ENOMEM);
}

SCENARIO(a_chain_is_posted_up_to_the_bad_request)
{
    struct pair p = PAIR(.depth = 2);
    struct ibv_send_wr chain[3], *bad;
    for (int i = 0; i < 3; i++) {
        chain[i] = request(p.a, address_of(p.b), IBV_WR_RDMA_WRITE, i, 0);
        chain[i].next = i < 2 ? &chain[i + 1] : NULL;
    }
    EQUAL(ibv_post_send(p.a->qp, chain, &bad), ENOMEM);
    CHECK(bad == &chain[2]);
    EXPECT(p.a->sends, 0, SUCCESS);
    EXPECT(p.a->sends, 1, SUCCESS);
}

SCENARIO(an_error_flushes_everything_in_order)
{
    struct pair p = PAIR();
    struct ibv_send_wr quiet = request(p.a, address_of(p.b), IBV_WR_SEND, 3, 0);
    quiet.send_flags = 0;
    receive(p.a, 10, piece(p.a, 0, 8));
    post(p, IBV_WR_RDMA_WRITE, 1, piece(p.a, 0, 5000));
    post(p, IBV_WR_RDMA_WRITE, 2, piece(p.b, 0, 8));
    OK(try_post(p.a, quiet, piece(p.a, 0, 8)));
    EXPECT(p.a->sends, 1, SUCCESS);
    EXPECT(p.a->sends, 2, LOC_PROT_ERR);
    EXPECT(p.a->sends, 3, WR_FLUSH_ERR);
    EXPECT(p.a->receives, 10, WR_FLUSH_ERR);
    receive(p.a, 11, piece(p.a, 0, 8));
    EXPECT(p.a->receives, 11, WR_FLUSH_ERR);

    move_to(p.a->qp, IBV_QPS_RESET);
    move_to(p.b->qp, IBV_QPS_RESET);
    exchange(connect_ends(p.a, p.b), 0);
}

SCENARIO(parents_outlive_their_children)
{
    struct end *end = open_end(OPTIONS(.type = IBV_QPT_UD, .srq_depth = 4));
    union ibv_gid group = {.raw = {0xff, 0x12, [15] = 1}};
    EQUAL(ibv_dealloc_pd(end->pd), EBUSY);
    EQUAL(ibv_destroy_cq(end->sends), EBUSY);
    EQUAL(ibv_destroy_srq(end->srq), EBUSY);
    EQUAL(ibv_destroy_comp_channel(end->channel), EBUSY);
    OK(ibv_attach_mcast(end->qp, &group, 0));
    EQUAL(ibv_destroy_qp(end->qp), EBUSY);
    OK(ibv_detach_mcast(end->qp, &group, 0));
}

SCENARIO(a_uc_qp_takes_no_srq)
{
    struct end *end = open_end(OPTIONS(.srq_depth = 4));
    struct ibv_qp_init_attr init = {.send_cq = end->sends,
                                    .recv_cq = end->receives,
                                    .srq = end->srq,
                                    .cap = {1, 1, 1, 1, 0},
                                    .qp_type = IBV_QPT_UC};
    CHECK(!ibv_create_qp(end->pd, &init));
    EQUAL(errno, EINVAL);
}

SCENARIO(cq_overrun)
{
    struct pair p = PAIR(.cq_size = 3);
    for (int i = 0; i <= p.a->sends->cqe; i++)
        post(p, IBV_WR_RDMA_WRITE, i, piece(p.a, 0, 8));
    CHECK(EXPECT_EVENT(p.a, CQ_ERR).element.cq == p.a->sends);
    CHECK(EXPECT_EVENT(p.a, QP_FATAL).element.qp == p.a->qp);
    EQUAL(state_of(p.a->qp), IBV_QPS_ERR);
    struct ibv_wc wc[8];
    EQUAL(ibv_poll_cq(p.a->sends, 8, wc), 3);
    CHECK(ibv_poll_cq(p.a->sends, 8, wc) < 0);
}

SCENARIO(cq_resize_keeps_the_order)
{
    struct pair p = PAIR(.cq_size = 3);
    exchange(p, 0);
    for (int i = 0; i < 3; i++)
        post(p, IBV_WR_RDMA_WRITE, i, piece(p.a, 0, 8));
    usleep(50000);
    EQUAL(ibv_resize_cq(p.a->sends, 1), EINVAL);
    OK(ibv_resize_cq(p.a->sends, 8));
    for (int i = 3; i < 8; i++)
        post(p, IBV_WR_RDMA_WRITE, i, piece(p.a, 0, 8));
    for (int i = 0; i < 8; i++)
        EXPECT(p.a->sends, i, SUCCESS);
}

SCENARIO(arming_is_for_one_event_and_for_later_completions)
{
    struct pair p = PAIR();
    struct epoll_event ready = {.events = EPOLLIN | EPOLLET};
    int epoll = epoll_create1(0), fd = p.b->channel->fd;
    OK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &ready));
    exchange(p, 0);
    OK(ibv_req_notify_cq(p.b->receives, 0));
    CHECK(!readable(fd, 20));
    exchange(p, 0);
    exchange(p, 0);
    EQUAL(epoll_wait(epoll, &ready, 1, PATIENCE_MS), 1);
    take_event(p.b, p.b->receives);

    struct ibv_cq *cq;
    void *context;
    OK(fcntl(fd, F_SETFL, O_NONBLOCK));
    CHECK(!readable(fd, 20) && ibv_get_cq_event(p.b->channel, &cq, &context) && errno == EAGAIN);
}

SCENARIO(arming_for_solicited_completions)
{
    struct pair p = PAIR();
    OK(ibv_req_notify_cq(p.b->receives, 1));
    exchange(p, 0);
    CHECK(!readable(p.b->channel->fd, 20));
    exchange(p, IBV_SEND_SOLICITED);
    take_event(p.b, p.b->receives);
}

SCENARIO(destroying_a_cq_withdraws_its_events)
{
    struct pair p = PAIR();
    OK(ibv_req_notify_cq(p.b->receives, 0));
    exchange(p, 0);
    CHECK(readable(p.b->channel->fd, PATIENCE_MS));
    OK(ibv_destroy_qp(p.b->qp) || ibv_destroy_cq(p.b->receives));
    p.b->qp = NULL;
    p.b->receives = NULL;
    CHECK(!readable(p.b->channel->fd, 0));
}

static void moderate(struct ibv_cq *cq, uint16_t count, uint16_t period)
{
    OK(ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){IBV_CQ_ATTR_MODERATE, {count, period}}));
    OK(ibv_req_notify_cq(cq, 0));
}

static uint64_t nanoseconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

SCENARIO(moderation_waits_for_a_count_or_a_period)
{
    struct pair p = PAIR();
    uint64_t start = nanoseconds();
    moderate(p.b->receives, 3, 30000);
    exchange(p, 0);
    take_event(p.b, p.b->receives);
    CHECK(nanoseconds() - start >= 30000000);

    moderate(p.b->receives, 3, 65000);
    for (int i = 0; i < 3; i++)
        exchange(p, 0);
    CHECK(readable(p.b->channel->fd, 30));
}

SCENARIO(extended_cq_has_timestamps)
{
    struct end *a = open_end(OPTIONS()), *b = open_end(OPTIONS());
    struct ibv_cq_init_attr_ex init = {
        .cqe = 4, .wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
    struct ibv_cq_ex *cq = ibv_create_cq_ex(b->context, &init);
    OK(!cq || ibv_destroy_qp(b->qp) || ibv_destroy_cq(b->receives));
    b->receives = ibv_cq_ex_to_cq(cq);
    b->qp = create_qp(b);
    EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}), ENOENT);

    uint64_t before = nanoseconds();
    exchange(connect_ends(a, b), 0);
    uint64_t after = nanoseconds();
    OK(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}));
    CHECK(cq->wr_id == 2 && !cq->status && ibv_wc_read_opcode(cq) == IBV_WC_RECV);
    CHECK(ibv_wc_read_byte_len(cq) == 8 && ibv_wc_read_qp_num(cq) == b->qp->qp_num);
    CHECK(before <= ibv_wc_read_completion_ts(cq) && ibv_wc_read_completion_ts(cq) <= after);
    EQUAL(ibv_next_poll(cq), ENOENT);
    ibv_end_poll(cq);
}

SCENARIO(srq_serves_several_qps_and_reports_its_limit)
{
    struct end *server = open_end(OPTIONS(.srq_depth = 4));
    struct pair first = connect_ends(open_end(OPTIONS()), server);
    for (int i = 0; i < 4; i++)
        receive(server, i, piece(server, 0, 8));
    OK(ibv_modify_srq(server->srq, &(struct ibv_srq_attr){.srq_limit = 3}, IBV_SRQ_LIMIT));
    post(first, IBV_WR_SEND, 0, piece(first.a, 0, 8));
    EQUAL(EXPECT(server->receives, 0, SUCCESS).qp_num, server->qp->qp_num);
    CHECK(!readable(server->context->async_fd, 20));

    struct ibv_qp *failed = server->qp;
    move_to(failed, IBV_QPS_ERR);
    server->qp = create_qp(server);
    struct pair second = connect_ends(open_end(OPTIONS()), server);
    post(second, IBV_WR_SEND, 0, piece(second.a, 0, 8));
    EQUAL(EXPECT(server->receives, 1, SUCCESS).qp_num, server->qp->qp_num);
    CHECK(EXPECT_EVENT(server, QP_LAST_WQE_REACHED).element.qp == failed);
    CHECK(EXPECT_EVENT(server, SRQ_LIMIT_REACHED).element.srq == server->srq);
    OK(ibv_destroy_qp(failed));
}

SCENARIO(draining_finishes_what_has_begun_and_holds_the_rest)
{
    struct pair p = PAIR();
    struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
    post(p, IBV_WR_SEND, 1, piece(p.a, 0, 8));
    OK(ibv_modify_qp(p.a->qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    post(p, IBV_WR_RDMA_WRITE, 2, piece(p.a, 0, 8));
    CHECK(!readable(p.a->context->async_fd, 20));
    receive(p.b, 3, piece(p.b, 0, 8));
    EXPECT_EVENT(p.a, SQ_DRAINED);
    EXPECT(p.a->sends, 1, SUCCESS);
    CHECK(stays_empty(p.a->sends));
    move_to(p.a->qp, IBV_QPS_RTS);
    EXPECT(p.a->sends, 2, SUCCESS);
}

SCENARIO(wr_calls_post_all_or_nothing)
{
    struct pair p = PAIR(.depth = 4, .extended = true);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(p.a->qp);
    struct address to = address_of(p.b);
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_start(qp);
    for (int i = 0; i < 9; i++)
        ibv_wr_rdma_write(qp, to.rkey, to.memory);
    CHECK(ibv_wr_complete(qp) && stays_empty(p.a->sends));

    receive(p.b, 9, piece(p.b, 64, 64));
    ibv_wr_start(qp);
    qp->wr_id = 1;
    ibv_wr_atomic_fetch_add(qp, to.rkey, to.memory, 5);
    ibv_wr_set_sge(qp, p.a->mr->lkey, (uintptr_t)p.a->memory, 8);
    qp->wr_id = 2;
    ibv_wr_send_imm(qp, 77);
    ibv_wr_set_inline_data(qp, "text", 5);
    OK(ibv_wr_complete(qp));
    EXPECT(p.a->sends, 1, SUCCESS);
    EXPECT(p.a->sends, 2, SUCCESS);
    EQUAL(EXPECT(p.b->receives, 9, SUCCESS).imm_data, 77);
    CHECK(*(uint64_t *)p.b->memory == 5 && !strcmp((char *)p.b->memory + 64, "text"));
}

SCENARIO(an_atomic_write_needs_an_aligned_address)
{
    struct pair p = PAIR(.extended = true);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(p.a->qp);
    struct address to = address_of(p.b);
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_start(qp);
    for (qp->wr_id = 0; qp->wr_id < 2; qp->wr_id++)
        ibv_wr_atomic_write(qp, to.rkey, to.memory + 12 * qp->wr_id, &(uint64_t){UINT64_MAX});
    OK(ibv_wr_complete(qp));
    EQUAL(EXPECT(p.a->sends, 0, SUCCESS).opcode, IBV_WC_ATOMIC_WRITE);
    EXPECT(p.a->sends, 1, REM_INV_REQ_ERR);
    CHECK(*(uint64_t *)p.b->memory == UINT64_MAX && all_zero(p.b->memory + 8, 16));
}
