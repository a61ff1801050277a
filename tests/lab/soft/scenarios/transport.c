/* What RC, UC and UD carry, and how each takes trouble. */
#include "harness.h"

static const uint32_t sizes[] = {0, 1, 1023, 1024, 1025, 4096, 70001, MEMORY / 2};

/* Cuts `length` bytes in three, one of them empty if it is short. */
static void cut(struct end *end, uint32_t length, struct ibv_sge sges[3])
{
    sges[0] = piece(end, 0, length / 3);
    sges[1] = piece(end, length / 3, length / 2);
    sges[2] = piece(end, length / 3 + length / 2, length - length / 3 - length / 2);
}

static void carry(struct pair p, enum ibv_wr_opcode opcode, uint32_t length)
{
    bool reads = opcode == IBV_WR_RDMA_READ, received = opcode != IBV_WR_RDMA_WRITE && !reads;
    struct end *source = reads ? p.b : p.a, *sink = reads ? p.a : p.b;
    struct ibv_sge local[3], inbox[3];
    cut(p.a, length, local);
    cut(p.b, length + 9, inbox);
    fill(source->memory, length + 1, length);
    memset(sink->memory, 0, length + 1);

    struct ibv_recv_wr *bad, recv = {.wr_id = 2, .sg_list = inbox, .num_sge = 3};
    struct ibv_send_wr wr = request(p.a, address_of(p.b), opcode, 1, 0);
    wr.sg_list = local;
    wr.num_sge = 3;
    wr.imm_data = length;
    if (received)
        OK(ibv_post_recv(p.b->qp, &recv, &bad));
    OK(try_post(p.a, wr, local[0]));
    EXPECT(p.a->sends, 1, SUCCESS);
    if (received) {
        struct ibv_wc wc = EXPECT(p.b->receives, 2, SUCCESS);
        EQUAL(wc.byte_len, length);
        EQUAL(wc.opcode, opcode == IBV_WR_SEND_WITH_IMM ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
        CHECK(wc.wc_flags & IBV_WC_WITH_IMM && wc.imm_data == length);
    }
    CHECK(filled(sink->memory, length, length) && !sink->memory[length]);
}

SCENARIO(rc_carries_every_size)
{
    struct pair p = PAIR();
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        carry(p, IBV_WR_SEND_WITH_IMM, sizes[i]);
        carry(p, IBV_WR_RDMA_WRITE, sizes[i]);
        carry(p, IBV_WR_RDMA_WRITE_WITH_IMM, sizes[i]);
        carry(p, IBV_WR_RDMA_READ, sizes[i]);
    }
}

SCENARIO(uc_carries_every_size)
{
    struct pair p = PAIR(.type = IBV_QPT_UC);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        carry(p, IBV_WR_SEND_WITH_IMM, sizes[i]);
        carry(p, IBV_WR_RDMA_WRITE_WITH_IMM, sizes[i]);
    }
}

SCENARIO(atomics_return_the_old_value)
{
    struct pair p = PAIR();
    uint64_t *old = (uint64_t *)p.a->memory, *target = (uint64_t *)p.b->memory;
    struct ibv_send_wr swap = request(p.a, address_of(p.b), IBV_WR_ATOMIC_CMP_AND_SWP, 1, 0);
    swap.wr.atomic.swap = UINT64_MAX;
    old[0] = old[1] = 99;
    OK(try_post(p.a, swap, piece(p.a, 0, 8)));
    post(p, IBV_WR_ATOMIC_FETCH_AND_ADD, 2, piece(p.a, 8, 8));
    OK(try_post(p.a, swap, piece(p.a, 16, 8)));
    EQUAL(EXPECT(p.a->sends, 1, SUCCESS).opcode, IBV_WC_COMP_SWAP);
    EQUAL(EXPECT(p.a->sends, 2, SUCCESS).opcode, IBV_WC_FETCH_ADD);
    EXPECT(p.a->sends, 1, SUCCESS);
    CHECK(old[0] == 0 && old[1] == 0 && old[2] == 1 && *target == UINT64_MAX);
}

SCENARIO(a_fence_waits_for_reads)
{
    struct pair p = PAIR();
    struct ibv_send_wr echo = request(p.a, address_of(p.b), IBV_WR_RDMA_WRITE, 2, MEMORY / 2);
    echo.send_flags |= IBV_SEND_FENCE;
    fill(p.b->memory, MEMORY / 2, 3);
    post(p, IBV_WR_RDMA_READ, 1, piece(p.a, 0, MEMORY / 2));
    OK(try_post(p.a, echo, piece(p.a, MEMORY / 2 - 251, 251)));
    EXPECT(p.a->sends, 1, SUCCESS);
    EXPECT(p.a->sends, 2, SUCCESS);
    OK(memcmp(p.b->memory + MEMORY / 2, p.b->memory + MEMORY / 2 - 251, 251));
}

SCENARIO(rc_waits_for_a_late_receive)
{
    struct pair p = PAIR();
    fill(p.a->memory, 5000, 1);
    post(p, IBV_WR_RDMA_WRITE_WITH_IMM, 1, piece(p.a, 0, 5000));
    post(p, IBV_WR_SEND, 2, piece(p.a, 0, 5000));
    for (int id = 1; id <= 2; id++) {
        CHECK(stays_empty(p.a->sends));
        receive(p.b, id, piece(p.b, 8000, 5000));
        EXPECT(p.a->sends, id, SUCCESS);
        EQUAL(EXPECT(p.b->receives, id, SUCCESS).byte_len, 5000);
    }
    CHECK(filled(p.b->memory, 5000, 1) && filled(p.b->memory + 8000, 5000, 1));
}

SCENARIO(rc_gives_up_waiting_for_a_receive)
{
    for (int retries = 0; retries < 3; retries++) {
        struct pair p = PAIR(.rnr_retries = retries);
        post(p, IBV_WR_SEND, 1, piece(p.a, 0, 8));
        EXPECT(p.a->sends, 1, RNR_RETRY_EXC_ERR);
        EQUAL(state_of(p.b->qp), IBV_QPS_RTS);
    }
}

SCENARIO(rc_receive_too_short)
{
    struct pair p = PAIR();
    fill(p.a->memory, 3000, 1);
    receive(p.b, 1, piece(p.b, 0, 2999));
    post(p, IBV_WR_SEND, 2, piece(p.a, 0, 3000));
    EXPECT(p.b->receives, 1, LOC_LEN_ERR);
    EXPECT(p.a->sends, 2, REM_INV_REQ_ERR);
    CHECK(!p.b->memory[2999]);
}

SCENARIO(rc_retries_until_the_peer_is_ready)
{
    struct pair p = {open_end(OPTIONS(.timeout = 16)), open_end(OPTIONS())};
    bring_up(p.a, p.b->qp->qp_num, IBV_QPS_RTS);
    post(p, IBV_WR_RDMA_WRITE, 1, piece(p.a, 0, 8));
    CHECK(stays_empty(p.a->sends));
    bring_up(p.b, p.a->qp->qp_num, IBV_QPS_RTR);
    EXPECT(p.a->sends, 1, SUCCESS);
    EXPECT_EVENT(p.b, COMM_EST);
}

SCENARIO(rc_gives_up_on_a_silent_peer)
{
    struct pair p = PAIR(.timeout = 8);
    move_to(p.b->qp, IBV_QPS_ERR);
    post(p, IBV_WR_RDMA_READ, 1, piece(p.a, 0, 8));
    post(p, IBV_WR_SEND, 2, piece(p.a, 0, 8));
    EXPECT(p.a->sends, 1, RETRY_EXC_ERR);
    EXPECT(p.a->sends, 2, WR_FLUSH_ERR);
}

SCENARIO(rc_needs_matching_psns)
{
    for (int psn = 90; psn <= 110; psn += 20) {
        struct pair p = connect_ends(open_end(OPTIONS(.psn = psn, .timeout = 8)),
                                     open_end(OPTIONS(.psn = 100)));
        fill(p.a->memory, 8, 1);
        post(p, IBV_WR_RDMA_WRITE, 1, piece(p.a, 0, 8));
        EXPECT(p.a->sends, 1, RETRY_EXC_ERR);
        CHECK(all_zero(p.b->memory, 8));
    }
}

SCENARIO(rc_needs_matching_mtus)
{
    for (enum ibv_mtu mtu = IBV_MTU_512; mtu <= IBV_MTU_2048; mtu += 2) {
        struct pair p = connect_ends(open_end(OPTIONS(.mtu = mtu)), open_end(OPTIONS()));
        post(p, IBV_WR_RDMA_WRITE, 1, piece(p.a, 0, 512));
        post(p, IBV_WR_RDMA_WRITE, 2, piece(p.a, 0, 4096));
        EXPECT(p.a->sends, 1, SUCCESS);
        EXPECT(p.a->sends, 2, REM_INV_REQ_ERR);
    }
}

SCENARIO(without_a_receive_uc_and_ud_lose_the_message)
{
    for (enum ibv_qp_type type = IBV_QPT_UC; type <= IBV_QPT_UD; type++) {
        struct pair p = PAIR(.type = type);
        post(p, IBV_WR_SEND, 1, piece(p.a, 0, type == IBV_QPT_UC ? 3000 : 300));
        EXPECT(p.a->sends, 1, SUCCESS);
        CHECK(stays_empty(p.b->receives));
        receive(p.b, 2, piece(p.b, 0, 4000));
        post(p, IBV_WR_SEND, 3, piece(p.a, 0, 8));
        EQUAL(EXPECT(p.b->receives, 2, SUCCESS).byte_len, type == IBV_QPT_UC ? 8 : GRH + 8);
    }
}

SCENARIO(a_datagram_can_be_answered_from_its_grh)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);
    fill(p.a->memory, 100, 1);
    receive(p.b, 1, piece(p.b, 0, GRH + 100));
    post(p, IBV_WR_SEND, 2, piece(p.a, 0, 100));
    struct ibv_wc wc = EXPECT(p.b->receives, 1, SUCCESS);
    CHECK(wc.wc_flags & IBV_WC_GRH && wc.src_qp == p.a->qp->qp_num && wc.byte_len == GRH + 100);
    CHECK(filled(p.b->memory + GRH, 100, 1));

    OK(ibv_destroy_ah(p.b->ah));
    CHECK(p.b->ah = ibv_create_ah_from_wc(p.b->pd, &wc, (struct ibv_grh *)p.b->memory, 1));
    receive(p.a, 3, piece(p.a, 0, GRH));
    post((struct pair){p.b, p.a}, IBV_WR_SEND, 4, piece(p.b, 0, 0));
    EXPECT(p.a->receives, 3, SUCCESS);
}

SCENARIO(a_wrong_qkey_is_dropped_and_counted)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);
    struct ibv_send_wr wr = request(p.a, address_of(p.b), IBV_WR_SEND, 1, 0);
    struct ibv_port_attr before, after;
    OK(ibv_query_port(p.b->context, 1, &before));
    receive(p.b, 2, piece(p.b, 0, 64));
    wr.wr.ud.remote_qkey = QKEY + 1;
    OK(try_post(p.a, wr, piece(p.a, 0, 8)));
    CHECK(stays_empty(p.b->receives));
    OK(ibv_query_port(p.b->context, 1, &after));
    EQUAL(after.qkey_viol_cntr, before.qkey_viol_cntr + 1);

    wr.wr.ud.remote_qkey = 1u << 31; /* The sender's own. */
    OK(try_post(p.a, wr, piece(p.a, 0, 8)));
    EXPECT(p.b->receives, 2, SUCCESS);
}

SCENARIO(a_datagram_above_the_mtu_stops_only_the_send_queue)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);
    receive(p.a, 9, piece(p.a, 0, 64));
    post(p, IBV_WR_SEND, 1, piece(p.a, 0, 4097));
    post(p, IBV_WR_SEND, 2, piece(p.a, 0, 8));
    EXPECT(p.a->sends, 1, LOC_LEN_ERR);
    EXPECT(p.a->sends, 2, WR_FLUSH_ERR);
    EQUAL(state_of(p.a->qp), IBV_QPS_SQE);
    post((struct pair){p.b, p.a}, IBV_WR_SEND, 3, piece(p.b, 0, 8));
    EXPECT(p.a->receives, 9, SUCCESS);

    move_to(p.a->qp, IBV_QPS_RTS);
    receive(p.b, 4, piece(p.b, 0, GRH + 4096));
    post(p, IBV_WR_SEND, 5, piece(p.a, 0, 4096));
    EXPECT(p.b->receives, 4, SUCCESS);
}

SCENARIO(a_datagram_too_long_for_its_receive_fails_only_that)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);
    receive(p.b, 1, piece(p.b, 0, GRH + 7));
    receive(p.b, 2, piece(p.b, 0, GRH + 8));
    post(p, IBV_WR_SEND, 0, piece(p.a, 0, 8));
    post(p, IBV_WR_SEND, 0, piece(p.a, 0, 8));
    EXPECT(p.b->receives, 1, LOC_LEN_ERR);
    EXPECT(p.b->receives, 2, SUCCESS);
}

SCENARIO(address_handle_of_another_pd)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);
    OK(try_post(p.a, request(p.b, address_of(p.b), IBV_WR_SEND, 1, 0), piece(p.a, 0, 8)));
    EXPECT(p.a->sends, 1, LOC_QP_OP_ERR);
}

SCENARIO(multicast_reaches_each_member_once)
{
    struct pair p = PAIR(.type = IBV_QPT_UD);
    struct ibv_ah_attr route = route_to_self(p.a);
    union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};
    route.grh.dgid = group;
    OK(ibv_destroy_ah(p.a->ah));
    CHECK(p.a->ah = ibv_create_ah(p.a->pd, &route));
    struct ibv_send_wr wr = request(p.a, (struct address){.qp_num = 0xffffff}, IBV_WR_SEND, 0, 0);
    for (int id = 1; id <= 2; id++) {
        receive(p.a, id, piece(p.a, 0, 64));
        receive(p.b, id, piece(p.b, 0, 64));
        OK(ibv_attach_mcast(p.a->qp, &group, 0) || ibv_attach_mcast(p.b->qp, &group, 0));
    }
    OK(try_post(p.a, wr, piece(p.a, 64, 8)));
    EXPECT(p.a->receives, 1, SUCCESS);
    EXPECT(p.b->receives, 1, SUCCESS);

    OK(ibv_detach_mcast(p.a->qp, &group, 0));
    CHECK(stays_empty(p.b->receives));
    OK(try_post(p.a, wr, piece(p.a, 64, 8)));
    EXPECT(p.b->receives, 2, SUCCESS);
    CHECK(stays_empty(p.a->receives));
    EQUAL(ibv_detach_mcast(p.a->qp, &group, 0), EINVAL);
    OK(ibv_detach_mcast(p.b->qp, &group, 0));
}
