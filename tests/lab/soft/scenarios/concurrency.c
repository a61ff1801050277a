/* Threads and processes: peers that sleep, stop, fork or are killed. */
#include "harness.h"

#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { WINDOW = 8, SLOT = 24 * 1024, ROUNDS = 1500 };

/* The memory of an end under mixed traffic. */
enum { OUTBOX = 0, INBOX = WINDOW * SLOT, TARGET = 2 * WINDOW * SLOT, COUNTER = MEMORY - 8 };

struct peer {
    pid_t pid;
    int socket;
    struct end *end; /* Our own. */
    struct address address;
};

static void meet(struct peer *peer)
{
    char signal = 0;
    EQUAL(write(peer->socket, &signal, 1), 1);
    EQUAL(read(peer->socket, &signal, 1), 1);
}

/* Returns in both processes, connected; `pid` is 0 in the child. ThreadSanitizer cannot start
 * threads after a fork with threads, so the devices are opened afterwards. */
static struct peer fork_peer(struct options options)
{
    int sockets[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    struct peer peer = {.pid = fork()};
    if (!peer.pid) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        forget_ends();
    }
    peer.socket = sockets[!peer.pid];
    close(sockets[!!peer.pid]);
    peer.end = open_end(options);
    struct address own = address_of(peer.end);
    EQUAL(write(peer.socket, &own, sizeof own), sizeof own);
    EQUAL(read(peer.socket, &peer.address, sizeof own), sizeof own);
    bring_up(peer.end, peer.address.qp_num, IBV_QPS_RTS);
    meet(&peer);
    return peer;
}

static void part(struct peer *peer)
{
    int status;
    meet(peer);
    if (!peer->pid)
        return;
    EQUAL(waitpid(peer->pid, &status, 0), peer->pid);
    OK(status);
}

static void signal_peer(struct peer *peer, int signal)
{
    OK(kill(peer->pid, signal));
    EQUAL(waitpid(peer->pid, NULL, WUNTRACED), peer->pid);
}

static void post_to(struct peer *peer, enum ibv_wr_opcode opcode, uint64_t id, size_t remote_offset,
                    struct ibv_sge sge)
{
    OK(try_post(peer->end, request(peer->end, peer->address, opcode, id, remote_offset), sge));
}

static uint32_t length_for(uint32_t round)
{
    return round * 2654435761u % (round % 5 ? 2000 : SLOT);
}

/* Rounds go send, write, read, add. A read fetches what the write before it has left. */
static void post_round(struct peer *peer, uint32_t round)
{
    size_t own = OUTBOX + round % WINDOW * SLOT, remote = TARGET + round / 4 % WINDOW * SLOT;
    uint32_t length = length_for(round / 4);
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                                 IBV_WR_ATOMIC_FETCH_AND_ADD};
    fill(peer->end->memory + own, length, round % 4 < 2 ? round / 4 : 1 + round);
    if (round % 4 == 3)
        remote = COUNTER, length = 8;
    post_to(peer, opcodes[round % 4], round, remote, piece(peer->end, own, length));
}

static void *produce(void *argument)
{
    struct peer *peer = argument;
    for (uint32_t posted = 0, round = 0; round < 4 * ROUNDS; round++) {
        while (posted < 4 * ROUNDS && posted < round + WINDOW)
            post_round(peer, posted++);
        EXPECT(peer->end->sends, round, SUCCESS);
        uint8_t *result = peer->end->memory + OUTBOX + round % WINDOW * SLOT;
        if (round % 4 == 2)
            CHECK(filled(result, length_for(round / 4), round / 4));
        if (round % 4 == 3)
            EQUAL(*(uint64_t *)result, round / 4);
    }
    return NULL;
}

/* Sleeps on the channel, so a lost event is a hang. It has fewer receives than are needed. */
static void *consume(void *argument)
{
    struct end *end = ((struct peer *)argument)->end;
    receive(end, 0, piece(end, INBOX, SLOT));
    for (uint32_t round = 0; round < ROUNDS; round++) {
        struct ibv_wc wc;
        for (bool armed = false; !ibv_poll_cq(end->receives, 1, &wc); armed = !armed) {
            struct ibv_cq *cq = end->receives;
            void *context;
            if (armed)
                CHECK(readable(end->channel->fd, PATIENCE_MS));
            OK(armed ? ibv_get_cq_event(end->channel, &cq, &context) : ibv_req_notify_cq(cq, 0));
            ibv_ack_cq_events(cq, armed);
        }
        receive(end, round + 1, piece(end, INBOX + (round + 1) % 2 * SLOT, SLOT));
        CHECK(!wc.status && wc.wr_id == round && wc.byte_len == length_for(round));
        CHECK(filled(end->memory + INBOX + round % 2 * SLOT, wc.byte_len, round));
    }
    return NULL;
}

static void *produce_and_consume(void *peer)
{
    pthread_t thread;
    OK(pthread_create(&thread, NULL, consume, peer));
    produce(peer);
    OK(pthread_join(thread, NULL));
    return NULL;
}

#define QUICK_TO_RETRY .timeout = 8, .retries = 7, .rnr_timer = 1

SCENARIO(mixed_traffic_between_threads)
{
    struct pair p = PAIR(QUICK_TO_RETRY);
    struct peer a = {.end = p.a, .address = address_of(p.b)};
    struct peer b = {.end = p.b, .address = address_of(p.a)};
    pthread_t thread;
    OK(pthread_create(&thread, NULL, produce_and_consume, &a));
    produce_and_consume(&b);
    OK(pthread_join(thread, NULL));
}

SCENARIO(mixed_traffic_between_processes)
{
    struct peer peer = fork_peer(OPTIONS(QUICK_TO_RETRY));
    produce_and_consume(&peer);
    part(&peer);
}

static void *churn(void *argument)
{
    struct end own = *(struct end *)argument;
    for (int round = 0; round < 200; round++) {
        CHECK(own.channel = ibv_create_comp_channel(own.context));
        CHECK(own.sends = own.receives = ibv_create_cq(own.context, 32, NULL, own.channel, 1));
        CHECK(own.mr = ibv_reg_mr(own.pd, own.memory, MEMORY, ALL_RIGHTS));
        own.qp = create_qp(&own);
        bring_up(&own, own.qp->qp_num, IBV_QPS_RTS);
        OK(ibv_req_notify_cq(own.sends, 0));
        post((struct pair){&own, &own}, round % 2 ? IBV_WR_RDMA_READ : IBV_WR_SEND, 1,
             piece(&own, MEMORY / 2, round * 2000));
        OK(ibv_dereg_mr(own.mr) || ibv_destroy_qp(own.qp) || ibv_destroy_cq(own.sends));
        OK(ibv_destroy_comp_channel(own.channel));
    }
    return NULL;
}

SCENARIO(objects_are_destroyed_with_work_in_flight)
{
    struct end *end = open_end(OPTIONS());
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        OK(pthread_create(&threads[i], NULL, churn, end));
    for (int i = 0; i < 3; i++)
        OK(pthread_join(threads[i], NULL));
}

SCENARIO(one_sided_requests_need_nothing_from_the_target)
{
    struct peer peer = fork_peer(OPTIONS());
    if (peer.pid) {
        fill(peer.end->memory, MEMORY / 2, 4);
        post_to(&peer, IBV_WR_RDMA_WRITE, 1, 0, piece(peer.end, 0, MEMORY / 2));
        post_to(&peer, IBV_WR_RDMA_READ, 2, 0, piece(peer.end, MEMORY / 2, MEMORY / 2));
        EXPECT(peer.end->sends, 1, SUCCESS);
        EXPECT(peer.end->sends, 2, SUCCESS);
        CHECK(filled(peer.end->memory + MEMORY / 2, MEMORY / 2, 4));
    }
    part(&peer);
}

SCENARIO(a_stopped_peer_is_waited_for)
{
    struct peer peer = fork_peer(OPTIONS(.timeout = 1, .retries = 0));
    if (peer.pid) {
        signal_peer(&peer, SIGSTOP);
        post_to(&peer, IBV_WR_RDMA_WRITE, 1, 0, piece(peer.end, 0, MEMORY));
        usleep(150000);
        OK(kill(peer.pid, SIGCONT));
        EXPECT(peer.end->sends, 1, SUCCESS);
    }
    part(&peer);
}

SCENARIO(datagrams_for_a_stopped_peer_complete_and_arrive_later)
{
    enum { COUNT = 1000 };
    struct peer peer = fork_peer(OPTIONS(.type = IBV_QPT_UD, .depth = COUNT));
    for (int i = 0; i < COUNT && !peer.pid; i++)
        receive(peer.end, i, piece(peer.end, 0, GRH + 4096));
    meet(&peer);
    if (peer.pid) {
        signal_peer(&peer, SIGSTOP);
        for (int i = 0; i < COUNT; i++) {
            post_to(&peer, IBV_WR_SEND, i, 0, piece(peer.end, 0, 4096 - i));
            EXPECT(peer.end->sends, i, SUCCESS);
        }
        OK(kill(peer.pid, SIGCONT));
    }
    for (int i = 0; i < COUNT && !peer.pid; i++)
        EQUAL(EXPECT(peer.end->receives, i, SUCCESS).byte_len, GRH + 4096 - i);
    part(&peer);
}

SCENARIO(datagrams_do_not_wait_for_ever)
{
    struct peer peer = fork_peer(OPTIONS(.type = IBV_QPT_UD));
    if (!peer.pid)
        pause();
    for (int round = 0; round < 2; round++) {
        signal_peer(&peer, round ? SIGKILL : SIGSTOP);
        for (int i = 0; i < 5000; i++) { /* more than are held */
            post_to(&peer, IBV_WR_SEND, i, 0, piece(peer.end, 0, 4096));
            EXPECT(peer.end->sends, i, SUCCESS);
        }
    }
}

static enum ibv_wc_status next_status(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc))
        usleep(50);
    return wc.status;
}

/* Both sides keep their rings busy, and the child dies wherever its timer finds it. */
SCENARIO(a_peer_killed_at_any_moment_gives_retry_exceeded)
{
    for (int round = 0; round < 16; round++) {
        struct peer peer = fork_peer(OPTIONS(.timeout = round ? 8 : 0, .retries = 2));
        if (!peer.pid)
            ualarm(1 + round * 397, 0);
        enum ibv_wc_status status = IBV_WC_SUCCESS;
        for (unsigned i = 0; !status; i++) {
            post_to(&peer, i % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, i, 0,
                    piece(peer.end, 0, round % 3 ? MEMORY / 3 : 64));
            status = i < 4 ? IBV_WC_SUCCESS : next_status(peer.end->sends);
        }
        EQUAL(status, IBV_WC_RETRY_EXC_ERR);
        EQUAL(waitpid(peer.pid, NULL, 0), peer.pid);
    }
}

SCENARIO(a_forked_child_leaves_its_parent_alone)
{
    struct pair p = PAIR();
    receive(p.b, 1, piece(p.b, 0, 8));
    struct peer peer = fork_peer(OPTIONS());
    if (!peer.pid) {
        struct ibv_wc wc;
        EQUAL(try_receive(p.b, 2, piece(p.b, 0, 8)), EIO);
        CHECK(ibv_poll_cq(p.b->receives, 1, &wc) < 0 && ibv_close_device(p.a->context));
        EQUAL(ibv_destroy_qp(p.b->qp), EIO);
        post_to(&peer, IBV_WR_ATOMIC_FETCH_AND_ADD, 3, 0, piece(peer.end, 0, 8));
        EXPECT(peer.end->sends, 3, SUCCESS);
    }
    part(&peer);
    if (!peer.pid)
        exit(0);
    EQUAL(__atomic_load_n((uint64_t *)peer.end->memory, __ATOMIC_ACQUIRE), 1);
    post(p, IBV_WR_SEND, 4, piece(p.a, 0, 8));
    EXPECT(p.b->receives, 1, SUCCESS);
}

SCENARIO(a_surviving_grandchild_does_not_keep_its_parent_alive)
{
    struct peer peer = fork_peer(OPTIONS(.timeout = 8));
    if (!peer.pid) {
        bool grandchild = !fork();
        char end_of_file;
        if (grandchild)
            meet(&peer);
        _exit(grandchild ? read(peer.socket, &end_of_file, 1) : pause());
    }
    meet(&peer);
    signal_peer(&peer, SIGKILL);
    post_to(&peer, IBV_WR_RDMA_WRITE, 1, 0, piece(peer.end, 0, 8));
    EXPECT(peer.end->sends, 1, RETRY_EXC_ERR);
}
