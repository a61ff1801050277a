/* The verbs objects, each built around the structure that the program sees. */
#pragma once

#include "node.h"

#include <sys/uio.h>

enum {
    PORT_NUMBER = 1, /* Every device has one port. */
    COMP_VECTORS = 8,
    MAX_QP = QPS_PER_NODE - 1024,
    MAX_KEYS = 1 << 20,
    MAX_RD_ATOMIC = 16,
    MAX_GROUP_ATTACHMENTS = 8192,
};

/* verbs.h has these only from rdma-core 44 on. */
#define WR_ATOMIC_WRITE ((enum ibv_wr_opcode)15)
#define WC_ATOMIC_WRITE ((enum ibv_wc_opcode)9)
enum { WITH_ATOMIC_WRITE = 1 << 12 };

struct qp_ex_44 {
    char older[offsetof(struct ibv_qp_ex, wr_abort) + sizeof(void *)];
    void (*wr_atomic_write)(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t address,
                            const void *data);
};

/* Events not yet read. `fd` is a semaphore eventfd that counts them. */
struct event_queue {
    int fd;
    struct list events;
    _Atomic unsigned pending_signals;
};

/* What an event is about. `taken` counts those that the program has fetched and must acknowledge.
 */
struct event_source {
    void *object;
    uint32_t taken;
};

struct device {
    struct ibv_device ibv;
    void *provider_data[8]; /* Zeros where libmlx5 looks to tell whether a device is its own. */
    struct list entry;
    unsigned references;
    unsigned port;
    int index;
    uint64_t guid;
    char fabric_path[PATH_MAX];
};

struct context {
    struct node *node;
    struct list entry, qps, cqs;
    unsigned port, attachments;
    struct shared_port *shared_port;
    struct counters *counters;
    struct port_settings settings;
    uint32_t settings_version;
    uint64_t random;
    bool failed;
    struct event_queue async;
    struct verbs_context verbs;
};

struct pd {
    struct ibv_pd ibv;
    unsigned users;
};

/* A memory key: the range that it covers, with its PD and access rights. */
struct mkey {
    struct ibv_pd *pd;
    uint8_t *memory;
    uint64_t iova, length;
    uint32_t key, access;
    struct window *window; /* NULL for a region. */
};

struct region {
    struct ibv_mr ibv;
    struct mkey mkey;
    unsigned windows;
    struct iovec mapping; /* Of a dma-buf. */
};

struct window {
    struct ibv_mw ibv;
    struct mkey mkey;
    struct region *region; /* NULL while it is not bound. */
    uint32_t qp_num;       /* The only QP that a type 2 window serves. */
};

struct ah {
    struct ibv_ah ibv;
    struct ibv_ah_attr attr;
};

struct channel {
    struct ibv_comp_channel ibv;
    struct event_queue queue;
};

struct cqe {
    struct ibv_wc wc;
    struct qp *qp;
    uint64_t timestamp;
    uint32_t send_index;
    bool receive;
};

enum arming { UNARMED, ARMED_FOR_SOLICITED, ARMED };

struct cq {
    union {
        struct ibv_cq ibv;
        struct ibv_cq_ex ex;
    };
    struct context *context;
    struct cqe *entries;
    uint32_t size, oldest;
    _Atomic uint32_t count;
    _Atomic bool overran;
    bool timestamps;
    enum arming arming;
    struct ibv_moderate_cq moderation;
    uint32_t unnotified;
    struct timer moderation_timer;
    struct event_source completion_events, async_events;
    unsigned users;
    struct list entry;
    pthread_mutex_t reader; /* Held from ibv_start_poll to ibv_end_poll, to guard `current`. */
    struct cqe current;
};

struct receive {
    uint64_t wr_id;
    uint32_t num_sge;
    struct ibv_sge sges[MAX_SGE]; /* In a queue, only as many as it allows. */
};

struct receive_queue {
    struct ibv_pd *pd;
    uint8_t *entries;
    uint32_t stride, mask, max_wr, max_sge;
    uint32_t posted, taken;
    uint32_t occupied; /* A receive keeps its slot until its completion has been polled. */
};

struct srq {
    struct ibv_srq ibv;
    struct receive_queue queue;
    uint32_t limit;
    unsigned users;
    struct event_source events;
};

struct binding {
    uint64_t address, length;
    uint32_t window_key, new_key, region_key, access;
};

struct request {
    uint64_t wr_id;
    uint64_t psn; /* Of its first packet. The requester's PSNs do not wrap. */
    uint32_t packets, length;
    uint32_t reads_before; /* Reads and atomics posted to the QP before this request. */
    uint32_t immediate;    /* Or the key to invalidate. */
    uint8_t opcode, flags, num_sge;
    uint8_t status; /* Set once it is known to fail. */
    union {
        struct {
            uint64_t address;
            uint32_t key;
            struct atomic_operands operands;
        } remote;
        struct {
            struct ibv_ah_attr address;
            uint32_t qp_num, qkey;
        } datagram;
        struct binding binding;
    };
    struct ibv_sge sges[]; /* Or the inline data. */
};

struct send_queue {
    uint8_t *entries;
    uint32_t stride, mask;
    /* Counts of requests: freed <= done <= next <= started <= posted. A slot is freed when the
     * program polls its completion or a later one. `next` falls back to retransmit. */
    uint32_t freed, done, next, started, posted;
    uint32_t reads_posted, reads_done;
    uint64_t posted_psn;
};

struct requester {
    uint64_t acked, psn, sent; /* The first PSN that is unacknowledged, to be sent, never sent. */
    uint64_t ring_position;    /* Where the last packet ended. */
    struct timer timer;
    uint8_t retries, rnr_retries; /* Used since the last progress. */
    bool progressed, recovering, awaiting_receive;
};

/* The answer to a read or an atomic. */
struct reply {
    uint64_t address, original;
    uint32_t psn, key, remaining;
    bool atomic, begun, repeated;
};

struct responder {
    uint32_t psn, messages;
    bool established, nak_sent, in_send, in_write, holds_receive;
    uint32_t offset; /* Within the message that is arriving. */
    struct {
        bool due;
        uint8_t syndrome;
        uint32_t psn;
    } acknowledgement; /* Goes out after the replies. */
    unsigned reply_count, atomic_count;
    struct reply replies[2 * MAX_RD_ATOMIC];
    struct reply past_atomics[MAX_RD_ATOMIC];
    struct receive receive;
};

struct qp {
    union {
        struct ibv_qp ibv;
        struct ibv_qp_ex ex;
        struct qp_ex_44 ex_44;
    };
    struct context *context;
    struct ibv_qp_attr attr; /* `attr.qp_state` is the state; `ibv.state` is the program's view. */
    bool signal_all;
    bool copies_with_cpu; /* Short receives. */
    struct timer drain_timer;
    struct send_queue sq;
    struct receive_queue own_rq, *rq;
    struct list waiting, entry;
    struct event_source events;
    unsigned attachments;
    struct builder *builder; /* For the ibv_wr_* calls. */
    struct requester requester;
    struct responder responder;
};

#define HAS(context, trait) PROFILE_HAS((context)->settings.profile, trait)

static inline struct context *context_of(struct ibv_context *ibv)
{
    return CONTAINER(ibv, struct context, verbs.context);
}

/* The start of every verb: locks the node, or sets errno and returns NULL. */
static inline struct node *context_lock_even_if_failed(struct ibv_context *ibv)
{
    return node_lock(context_of(ibv)->node);
}

static inline struct node *context_lock(struct ibv_context *ibv)
{
    struct node *node = context_lock_even_if_failed(ibv);
    if (!node || !context_of(ibv)->failed)
        return node;
    node_unlock(node);
    return null_with_errno(EIO);
}

/* Only the holder of the lock writes a counter, so the addition need not be atomic. */
static inline void add_to(_Atomic uint64_t *counter, uint64_t amount)
{
    STORE(*counter, LOAD(*counter) + amount);
}

static inline void count(struct context *context, enum counter counter)
{
    add_to(&context->counters->events[counter], 1);
}

static inline uint32_t mtu_bytes(enum ibv_mtu mtu)
{
    return 128u << mtu;
}

static inline uint32_t qp_mtu(const struct qp *qp)
{
    return qp->ibv.qp_type == IBV_QPT_UD ? qp->context->settings.mtu : mtu_bytes(qp->attr.path_mtu);
}

static inline bool qp_refuses_posts(const struct qp *qp)
{
    return HAS(qp->context, refuses_posts_in_error) && qp->ibv.state == IBV_QPS_ERR;
}

static inline struct request *request_at(const struct send_queue *sq, uint32_t index)
{
    return (struct request *)(sq->entries + (size_t)(index & sq->mask) * sq->stride);
}

static inline bool is_atomic(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

static inline bool expects_data(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
}

static inline bool is_local(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_BIND_MW || opcode == IBV_WR_LOCAL_INV;
}

/* device_list.c */
int port_device_index(const struct port_settings *settings, unsigned port);
void device_get(struct device *device);
void device_put(struct device *device);

/* device.c */
void context_refresh(struct context *context);

/* profile.c */
int profile_grant(const struct context *context, enum ibv_qp_type type, struct ibv_qp_cap *cap);
bool profile_offers_ip_checksums(const struct context *context);
void profile_spoil(const struct qp *qp, bool receive, struct ibv_wc *wc);

/* query.c */
void query_install(struct verbs_context *verbs);

/* events.c */
int event_queue_open(struct event_queue *queue);
void event_queue_close(struct node *node, struct event_queue *queue);
void event_queue_push(struct node *node, struct event_queue *queue, struct event_source *source,
                      enum ibv_event_type type);
void event_queue_signal(struct event_queue *queue);
void event_queue_forget(struct node *node, struct event_queue *queue, struct event_source *source);
void raise_event(struct context *context, struct event_source *source, enum ibv_event_type type);
void await_acks(pthread_mutex_t *mutex, pthread_cond_t *cond, const uint32_t *acked,
                const struct event_source *source);

/* keys.c */
int key_add(struct key_table *table, struct mkey *mkey);
void key_remove(struct key_table *table, struct mkey *mkey);
struct mkey *key_slot(struct key_table *table, uint32_t key);
uint8_t *remote_memory(struct qp *qp, uint32_t key, uint64_t address, uint64_t length,
                       uint32_t access);
bool sges_allow(struct qp *qp, const struct ibv_sge *sges, unsigned count, uint32_t access);
enum ibv_wc_status gather(struct qp *qp, const struct request *request, uint32_t offset,
                          uint8_t *out, uint32_t length);
enum ibv_wc_status scatter(struct ibv_pd *pd, const struct ibv_sge *sges, unsigned count,
                           uint32_t offset, const void *data, uint32_t length);
enum ibv_wc_status scatter_with_cpu(const struct ibv_sge *sges, unsigned count, const uint8_t *data,
                                    uint32_t length);

/* dma.c: each returns false if the memory is no longer mapped. */
void dma_install_guard(void);
bool dma_copy(void *to, const void *from, size_t length);
bool dma_atomic(void *target, enum packet_kind kind, struct atomic_operands operands,
                uint64_t *original);

/* window.c */
void window_install(struct verbs_context *verbs);
enum ibv_wc_status window_bind(struct qp *qp, const struct binding *binding);
bool window_invalidate(struct qp *qp, uint32_t key);

/* address.c */
int address_check(const struct context *context, const struct ibv_ah_attr *attr);

/* cq.c and cq_extended.c */
void cq_install(struct verbs_context *verbs);
void cq_install_extended(struct verbs_context *verbs);
void cq_push(struct ibv_cq *cq, struct cqe *entry, bool solicited);
void cq_purge(struct ibv_cq *cq, struct qp *qp);
void cq_disarm(struct cq *cq);
int cq_take_one(struct cq *cq, struct cqe *entry);

/* receive.c */
void receive_install(struct verbs_context *verbs);
int receive_queue_open(struct receive_queue *rq, struct ibv_pd *pd, uint32_t max_wr,
                       uint32_t max_sge);
bool receive_take(struct qp *qp);
enum ibv_wc_status receive_fill(struct qp *qp, uint32_t offset, const void *data, uint32_t length);
void receive_complete(struct qp *qp, const struct packet *last, struct ibv_wc wc);
void receive_fail(struct qp *qp, enum ibv_wc_status status);
void receives_flush(struct qp *qp);

/* qp.c and qp_state.c */
void qp_install(struct verbs_context *verbs);
struct qp *qp_find(struct node *node, uint32_t qp_num);
void qp_transmit(struct qp *qp);
void qp_schedule(struct qp *qp);
void qp_retire(struct qp *qp);
void qp_reset(struct qp *qp);
void qp_enter_error(struct qp *qp);
void qps_fail_on_overrun(struct node *node);

/* post.c and post_extended.c */
void post_install(struct verbs_context *verbs);
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
int post_all_or_none(struct qp *qp, struct ibv_send_wr *wr);
bool opcode_is_supported(const struct qp *qp, enum ibv_wr_opcode opcode);
int builder_open(struct qp *qp, uint64_t send_ops_flags);

/* requester.c and reliability.c */
void requester_start_at(struct qp *qp, uint64_t psn);
void requester_transmit(struct qp *qp);
void requester_complete(struct qp *qp);
void requester_flush(struct qp *qp);
void requester_await_ack(struct qp *qp);
void requester_receive(struct qp *qp, const struct packet *packet);

/* responder.c and reply.c */
void responder_receive(struct qp *qp, const struct packet *packet);
void responder_fail(struct qp *qp, enum syndrome syndrome, uint32_t psn);
void reply_acknowledge(struct qp *qp, uint8_t syndrome, uint32_t psn);
enum syndrome reply_to_read(struct qp *qp, const struct packet *packet);
enum syndrome reply_to_atomic(struct qp *qp, const struct packet *packet);
void reply_again(struct qp *qp, const struct packet *packet);
bool replies_transmit(struct qp *qp);

/* datagram.c */
void datagram_receive(struct qp *qp, const struct packet *packet);

/* multicast.c */
void multicast_listeners(struct node *node, const union ibv_gid *mgid, uint64_t slots[SLOT_WORDS]);
void multicast_receive(struct node *node, const struct packet *packet);
void multicast_detach_all(struct qp *qp);

/* wire.c */
struct packet *wire_prepare(struct qp *qp, const struct ibv_ah_attr *to, uint32_t dest_qp,
                            size_t length);
void wire_send(struct qp *qp, struct packet *packet);
void wire_receive(struct node *node, const struct packet *packet);
void wire_receive_at(struct qp *qp, const struct packet *packet);

/* trace.c */
struct trace *trace_open(void);
void trace_qp_state(struct qp *qp);
void trace_qp_error(struct qp *qp, enum ibv_wc_status status);
void trace_qp_destroyed(struct qp *qp);
void trace_frame(struct trace *trace, uint32_t link_type, const struct iovec *parts, size_t count);

/* faults.c */
uint32_t trigger_fire(struct trigger *trigger, uint32_t qp_num);
uint32_t faults_trigger(struct context *context, enum trigger_kind kind, uint32_t qp_num);
bool faults_impair(struct context *context, struct packet *packet);
void faults_deliver(struct node *node, const struct packet *packet);
void faults_discard_deferred(struct node *node);

/* cm/ */
void cm_refresh(struct cm *cm);
void cm_receive(struct cm *cm, const struct packet *packet);
