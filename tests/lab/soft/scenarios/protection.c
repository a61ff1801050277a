/* Keys, bounds, rights and protection domains. */
#include "harness.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

static const enum ibv_wr_opcode one_sided[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                               IBV_WR_ATOMIC_FETCH_AND_ADD};
static const int right_for[] = {IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_READ,
                                IBV_ACCESS_REMOTE_ATOMIC};

static void send_is_refused(struct pair p, struct ibv_sge sge)
{
    receive(p.b, 1, piece(p.b, 0, MEMORY));
    post(p, IBV_WR_SEND, 2, sge);
    EXPECT(p.a->sends, 2, LOC_PROT_ERR);
    EQUAL(state_of(p.a->qp), IBV_QPS_ERR);
    CHECK(stays_empty(p.b->receives));
}

static void access_is_refused(struct pair p, enum ibv_wr_opcode opcode, struct address target,
                              uint32_t length)
{
    fill(p.a->memory, length, 1);
    OK(try_post(p.a, request(p.a, target, opcode, 1, 0), piece(p.a, 0, length)));
    EXPECT(p.a->sends, 1, REM_ACCESS_ERR);
    CHECK(all_zero(p.b->memory, MEMORY) && filled(p.a->memory, length, 1));
    EQUAL(state_of(p.a->qp), IBV_QPS_ERR);
}

static struct address through(struct ibv_mr *mr)
{
    CHECK(mr);
    return (struct address){.rkey = mr->rkey, .memory = (uintptr_t)mr->addr};
}

SCENARIO(wrong_local_key)
{
    struct pair p = PAIR();
    struct ibv_sge sge = piece(p.a, 0, 8);
    sge.lkey ^= 1;
    send_is_refused(p, sge);
}

SCENARIO(local_key_of_another_pd)
{
    struct pair p = PAIR();
    send_is_refused(p, piece(p.b, 0, 8));
}

SCENARIO(local_bounds)
{
    struct pair p = PAIR(), q = PAIR();
    send_is_refused(p, piece(p.a, MEMORY - 4999, 5000));
    send_is_refused(q, piece(q.a, -1, 8));
}

SCENARIO(inline_data_needs_no_key_and_is_copied)
{
    struct pair p = PAIR();
    char text[] = "inline";
    struct ibv_send_wr wr = request(p.a, address_of(p.b), IBV_WR_SEND, 1, 0);
    wr.send_flags |= IBV_SEND_INLINE;
    OK(try_post(p.a, wr, (struct ibv_sge){(uintptr_t)text, sizeof text, 0}));
    text[0] = 'X';
    receive(p.b, 2, piece(p.b, 0, 64));
    EXPECT(p.b->receives, 2, SUCCESS);
    OK(strcmp((char *)p.b->memory, "inline"));
    EQUAL(try_post(p.a, wr, piece(p.a, 0, 600)), EINVAL);
}

SCENARIO(receive_and_read_need_local_write)
{
    struct pair p = PAIR(), q = PAIR();
    struct ibv_mr *inbox = ibv_reg_mr(p.b->pd, p.b->memory, 64, 0);
    receive(p.b, 1, (struct ibv_sge){(uintptr_t)inbox->addr, 64, inbox->lkey});
    post(p, IBV_WR_SEND, 2, piece(p.a, 0, 8));
    EXPECT(p.b->receives, 1, LOC_PROT_ERR);
    EXPECT(p.a->sends, 2, REM_OP_ERR);

    struct ibv_mr *sink = ibv_reg_mr(q.a->pd, q.a->memory, 64, 0);
    post(q, IBV_WR_RDMA_READ, 3, (struct ibv_sge){(uintptr_t)sink->addr, 64, sink->lkey});
    EXPECT(q.a->sends, 3, LOC_PROT_ERR);
    OK(ibv_dereg_mr(inbox) || ibv_dereg_mr(sink));
}

SCENARIO(wrong_remote_key)
{
    for (int i = 0; i < 3; i++) {
        struct pair p = PAIR();
        struct address target = address_of(p.b);
        target.rkey ^= 1u << 15 * i;
        access_is_refused(p, one_sided[i], target, 8);
    }
}

SCENARIO(remote_key_of_another_pd)
{
    struct pair p = PAIR();
    access_is_refused(p, IBV_WR_RDMA_WRITE, address_of(p.a), 8);
}

SCENARIO(remote_key_after_deregistration)
{
    struct pair p = PAIR();
    struct ibv_mr *old = ibv_reg_mr(p.b->pd, p.b->memory, 64, ALL_RIGHTS);
    struct address stale = through(old);
    OK(ibv_dereg_mr(old));
    struct ibv_mr *successor = ibv_reg_mr(p.b->pd, p.b->memory, 64, ALL_RIGHTS);
    access_is_refused(p, IBV_WR_RDMA_WRITE, stale, 8);
    OK(ibv_dereg_mr(successor));
}

SCENARIO(remote_bounds)
{
    const uint64_t offsets[] = {MEMORY - 4999, -1};
    for (int i = 0; i < 6; i++) {
        struct pair p = PAIR();
        struct address target = address_of(p.b);
        target.memory = i < 4 ? target.memory + offsets[i / 2] : UINT64_MAX - 100;
        access_is_refused(p, one_sided[i % 2], target, 5000);
    }
}

SCENARIO(remote_rights_of_the_region)
{
    for (int i = 0; i < 3; i++) {
        struct pair p = PAIR();
        struct ibv_mr *mr = ibv_reg_mr(p.b->pd, p.b->memory, 64, ALL_RIGHTS & ~right_for[i]);
        access_is_refused(p, one_sided[i], through(mr), 8);
        OK(ibv_dereg_mr(mr));
    }
}

SCENARIO(remote_rights_of_the_qp)
{
    for (int i = 0; i < 3; i++) {
        struct pair p = PAIR(.rights = ALL_RIGHTS & ~right_for[i]);
        post(p, one_sided[i], 1, piece(p.a, 0, 8));
        EXPECT(p.a->sends, 1, REM_INV_REQ_ERR);
    }
}

SCENARIO(refused_access_fails_the_responder_too)
{
    struct pair p = PAIR();
    receive(p.b, 7, piece(p.b, 0, 8));
    access_is_refused(p, IBV_WR_RDMA_WRITE, (struct address){0}, 8);
    CHECK(EXPECT_EVENT(p.b, QP_ACCESS_ERR).element.qp == p.b->qp);
    EXPECT(p.b->receives, 7, WR_FLUSH_ERR);
}

SCENARIO(misaligned_atomic)
{
    struct pair p = PAIR();
    OK(try_post(p.a, request(p.a, address_of(p.b), one_sided[2], 1, 4), piece(p.a, 0, 8)));
    EXPECT(p.a->sends, 1, REM_INV_REQ_ERR);
}

static void *map(int protection)
{
    return mmap(NULL, 1 << 16, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

SCENARIO(registration_checks_the_memory)
{
    struct end *end = open_end(OPTIONS());
    void *constant = map(PROT_READ), *forbidden = map(PROT_NONE);
    CHECK(!ibv_reg_mr(end->pd, end->memory, 64, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
    CHECK(!ibv_reg_mr(end->pd, end->memory, SIZE_MAX, 0) && errno == EINVAL);
    CHECK(!ibv_reg_mr(end->pd, constant, 64, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
    CHECK(!ibv_reg_mr(end->pd, forbidden, 64, 0) && errno == EFAULT);
    CHECK(!ibv_reg_mr(end->pd, NULL, 64, 0) && errno == EFAULT);
    OK(ibv_dereg_mr(ibv_reg_mr(end->pd, constant, 64, IBV_ACCESS_REMOTE_READ)));
}

SCENARIO(region_at_another_iova_and_reregistered)
{
    struct pair p = PAIR();
    struct ibv_mr *mr = ibv_reg_mr_iova(p.b->pd, p.b->memory + 4096, 64, 1 << 20, ALL_RIGHTS);
    struct address target = {.rkey = mr->rkey, .memory = 1 << 20};
    fill(p.a->memory, 8, 1);
    OK(try_post(p.a, request(p.a, target, IBV_WR_RDMA_WRITE, 1, 16), piece(p.a, 0, 8)));
    EXPECT(p.a->sends, 1, SUCCESS);
    CHECK(filled(p.b->memory + 4096 + 16, 8, 1));

    memset(p.b->memory, 0, MEMORY);
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
    access_is_refused(p, IBV_WR_RDMA_WRITE, target, 8);
    OK(ibv_dereg_mr(mr));
}

/* PROT_NONE stands in for munmap, after which something else might come to lie there. */
static struct ibv_mr *vanished_region(struct end *end)
{
    struct ibv_mr *mr = ibv_reg_mr(end->pd, map(PROT_READ | PROT_WRITE), 1 << 16, ALL_RIGHTS);
    OK(mprotect(mr->addr, mr->length, PROT_NONE));
    return mr;
}

SCENARIO(vanished_memory_fails_the_request_not_the_process)
{
    for (int i = 0; i < 3; i++) {
        struct pair p = PAIR();
        struct ibv_mr *mr = vanished_region(p.b);
        access_is_refused(p, one_sided[i], through(mr), 8);
        OK(ibv_dereg_mr(mr));
    }
    struct pair p = PAIR();
    struct ibv_mr *mr = vanished_region(p.a);
    send_is_refused(p, (struct ibv_sge){(uintptr_t)mr->addr, 8, mr->lkey});
    OK(ibv_dereg_mr(mr));
}

static void leave_with_42(int signal)
{
    _exit(signal == SIGSEGV ? 42 : 1);
}

SCENARIO(the_programs_own_faults_reach_its_own_handler)
{
    int status;
    if (!fork()) {
        signal(SIGSEGV, leave_with_42);
        open_end(OPTIONS());
        *(volatile char *)map(PROT_NONE) = 1;
        _exit(0);
    }
    wait(&status);
    EQUAL(WEXITSTATUS(status), 42);
    open_end(OPTIONS()); /* Clears up after the child. */
}

static struct address bind_window(struct end *end, struct ibv_mw *mw, int rights)
{
    struct ibv_send_wr wr = request(end, address_of(end), IBV_WR_BIND_MW, 9, 0);
    struct address window = {.rkey = ibv_inc_rkey(mw->rkey), .memory = (uintptr_t)end->memory + 64};
    wr.bind_mw.mw = mw;
    wr.bind_mw.rkey = window.rkey;
    wr.bind_mw.bind_info = (struct ibv_mw_bind_info){end->mr, window.memory, 64, rights};
    OK(try_post(end, wr, (struct ibv_sge){0}));
    EQUAL(EXPECT(end->sends, 9, SUCCESS).opcode, IBV_WC_BIND_MW);
    mw->rkey = window.rkey;
    return window;
}

static void window_works(struct pair p, struct address window)
{
    fill(p.a->memory, 64, 5);
    OK(try_post(p.a, request(p.a, window, IBV_WR_RDMA_WRITE, 1, 0), piece(p.a, 0, 64)));
    EXPECT(p.a->sends, 1, SUCCESS);
    CHECK(filled(p.b->memory + 64, 64, 5));
    memset(p.b->memory, 0, MEMORY);
}

SCENARIO(window_has_its_own_bounds_and_rights)
{
    for (int i = 0; i < 2; i++) {
        struct pair p = PAIR();
        struct ibv_mw *mw = ibv_alloc_mw(p.b->pd, IBV_MW_TYPE_2);
        struct address window = bind_window(p.b, mw, IBV_ACCESS_REMOTE_WRITE);
        window_works(p, window);
        CHECK(ibv_dereg_mr(p.b->mr));
        access_is_refused(p, one_sided[i], window, 65 - i);
        OK(ibv_dealloc_mw(mw));
    }
}

SCENARIO(window_is_invalidated_by_either_side)
{
    struct pair p = PAIR();
    struct ibv_mw *mw = ibv_alloc_mw(p.b->pd, IBV_MW_TYPE_2);
    struct ibv_send_wr wr = request(p.b, address_of(p.a), IBV_WR_LOCAL_INV, 2, 0);
    wr.invalidate_rkey = bind_window(p.b, mw, IBV_ACCESS_REMOTE_WRITE).rkey;
    OK(try_post(p.b, wr, (struct ibv_sge){0}));
    EQUAL(EXPECT(p.b->sends, 2, SUCCESS).opcode, IBV_WC_LOCAL_INV);

    struct address window = bind_window(p.b, mw, IBV_ACCESS_REMOTE_WRITE);
    window_works(p, window);
    wr.opcode = IBV_WR_SEND_WITH_INV;
    wr.invalidate_rkey = window.rkey;
    receive(p.b, 3, piece(p.b, 0, 8));
    OK(try_post(p.a, wr, (struct ibv_sge){0}));
    struct ibv_wc wc = EXPECT(p.b->receives, 3, SUCCESS);
    CHECK(wc.wc_flags & IBV_WC_WITH_INV && wc.invalidated_rkey == window.rkey);
    EXPECT(p.a->sends, 2, SUCCESS);
    access_is_refused(p, IBV_WR_RDMA_WRITE, window, 8);
    OK(ibv_dealloc_mw(mw));
}

SCENARIO(window_of_type_2_serves_one_qp)
{
    struct pair p = PAIR();
    struct ibv_mw *mw = ibv_alloc_mw(p.b->pd, IBV_MW_TYPE_2);
    struct address window = bind_window(p.b, mw, IBV_ACCESS_REMOTE_WRITE);
    struct ibv_qp *binder = p.b->qp;
    p.b->qp = create_qp(p.b);
    access_is_refused(connect_ends(open_end(OPTIONS()), p.b), IBV_WR_RDMA_WRITE, window, 8);
    OK(ibv_dealloc_mw(mw) || ibv_destroy_qp(binder));
}

SCENARIO(window_of_type_1)
{
    struct pair p = PAIR();
    struct ibv_mw *mw = ibv_alloc_mw(p.b->pd, IBV_MW_TYPE_1);
    uint64_t start = (uintptr_t)p.b->memory + 64;
    struct ibv_mw_bind bind = {1, IBV_SEND_SIGNALED, {p.b->mr, start, 64, IBV_ACCESS_REMOTE_WRITE}};
    OK(ibv_bind_mw(p.b->qp, mw, &bind));
    EXPECT(p.b->sends, 1, SUCCESS);
    window_works(p, (struct address){.rkey = mw->rkey, .memory = start});
    bind.bind_info.length = MEMORY;
    OK(ibv_bind_mw(p.b->qp, mw, &bind));
    EXPECT(p.b->sends, 1, MW_BIND_ERR);
    OK(ibv_dealloc_mw(mw));
}
