/* Scenarios in plain libibverbs, for what ibpy refuses before a device can see it.
 * `scenarios NAME` runs one on $IBPY_DEVICE, and `scenarios` lists them.
 */
#pragma once

#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MEMORY = 1 << 20,
    QKEY = 0x1234,
    GRH = 40,
    GID_INDEX = 1,
    PATIENCE_MS = 30000,
    ALL_RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                 IBV_ACCESS_REMOTE_ATOMIC,
};

#define SCENARIO(name)                                                                             \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void enlist_##name(void)                                   \
    {                                                                                              \
        enlist(#name, name);                                                                       \
    }                                                                                              \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition, 0, 1))
#define EQUAL(actual, wanted) check_equal(__FILE__, __LINE__, #actual, actual, wanted)
#define OK(call) EQUAL(call, 0)

/* Takes the next completion, which must have this ID and status. */
#define EXPECT(cq, id, status) expect(__FILE__, __LINE__, cq, id, IBV_WC_##status)
#define EXPECT_EVENT(end, type) expect_event(__FILE__, __LINE__, (end)->context, IBV_EVENT_##type)

struct options {
    enum ibv_qp_type type;
    int depth, cq_size, srq_depth;
    enum ibv_mtu mtu;
    uint8_t timeout, retries, rnr_retries, rnr_timer;
    uint32_t psn, rights;
    bool extended;
};

#define OPTIONS(...)                                                                               \
    ((struct options){.type = IBV_QPT_RC,                                                          \
                      .depth = 16,                                                                 \
                      .mtu = IBV_MTU_1024,                                                         \
                      .timeout = 14,                                                               \
                      .retries = 6,                                                                \
                      .rnr_retries = 7,                                                            \
                      .rnr_timer = 5,                                                              \
                      .psn = 0xfffffd, /* About to wrap. */                                        \
                      .rights = ALL_RIGHTS,                                                        \
                      __VA_ARGS__})

/* A QP with all that it needs. Ends are closed when the scenario is over. */
struct end {
    struct options options;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *sends, *receives;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    struct ibv_ah *ah; /* Of a UD end: leads to its own port. */
    uint8_t *memory;
};

/* What a peer needs to know, which may be in another process. */
struct address {
    uint32_t qp_num, rkey;
    uint64_t memory;
};

struct pair {
    struct end *a, *b;
};

void enlist(const char *name, void (*run)(void));
void give_up(const char *file, int line, const char *what, long long actual, long long wanted);
void check_equal(const char *file, int line, const char *what, long long actual, long long wanted);
struct ibv_wc expect(const char *file, int line, struct ibv_cq *cq, uint64_t id, int status);
struct ibv_async_event expect_event(const char *file, int line, struct ibv_context *context,
                                    int type);

struct end *open_end(struct options options); /* Its QP is in RESET. */
void forget_ends(void);                       /* In a forked child. */
struct ibv_qp *create_qp(struct end *end);
struct address address_of(struct end *end);
struct ibv_ah_attr route_to_self(struct end *end);
struct ibv_qp_attr attributes_for(struct end *end, enum ibv_qp_state state, uint32_t peer);
int mask_for(enum ibv_qp_type type, enum ibv_qp_state state);
void bring_up(struct end *end, uint32_t peer, enum ibv_qp_state as_far_as);
struct pair connect_ends(struct end *a, struct end *b);
#define PAIR(...) connect_ends(open_end(OPTIONS(__VA_ARGS__)), open_end(OPTIONS(__VA_ARGS__)))

enum ibv_qp_state state_of(struct ibv_qp *qp);
void move_to(struct ibv_qp *qp, enum ibv_qp_state state);
struct ibv_sge piece(struct end *end, size_t offset, uint32_t length);
struct ibv_send_wr request(struct end *from, struct address to, enum ibv_wr_opcode opcode,
                           uint64_t id, size_t remote_offset);
int try_post(struct end *end, struct ibv_send_wr wr, struct ibv_sge sge);
int try_receive(struct end *end, uint64_t id, struct ibv_sge sge);

/* Signaled, from a to b, and to offset 0 of b's memory. */
void post(struct pair pair, enum ibv_wr_opcode opcode, uint64_t id, struct ibv_sge sge);
void receive(struct end *end, uint64_t id, struct ibv_sge sge);

bool stays_empty(struct ibv_cq *cq);
bool readable(int fd, int milliseconds);
void fill(uint8_t *memory, size_t length, uint32_t seed);
bool filled(const uint8_t *memory, size_t length, uint32_t seed);
bool all_zero(const uint8_t *memory, size_t length);
