/* rdma_cm on the fabric: the part that is the kernel's, beneath an unmodified librdmacm.
 *
 * librdmacm opens /dev/infiniband/rdma_cm for each event channel and write()s commands to it.
 *   interpose.c, channel.c, event.c    that descriptor
 *   commands.c, query.c                its commands
 *   id.c, resolve.c, multicast.c       an id up to its route, and its groups
 *   address.c, port_table.c            who has an IP address, and who has bound a port number
 *   connection.c, listener.c           InfiniBand's CM protocol
 *   message.c, gsi.c                   its messages, which go through the rings to QP 1
 *   sa.c                               paths and groups from a subnet administrator
 *
 * No kernel outlives a process here. So a node also answers for the far end when that has no
 * process to do it: when nobody listens, and when a peer has died.
 *
 * "Device" means a port of the fabric, and "port" a port number. The node's lock guards all state.
 * Functions that return int give 0 or an errno.
 */
#pragma once

#include "../objects.h"
#include "message.h"

#include <infiniband/ib.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_cma_abi.h>
#include <sys/stat.h>

/* Tells our pipes from the program's own without a lock, which a signal handler could not take. */
#define CHANNEL_MODE (S_IFIFO | S_ISVTX | 0666)

enum {
    MAX_IDS = 1 << 16, /* librdmacm's own limit on a handle. */
    REQUEST_BUCKETS = 1024,
    NO_HOST = MAX_PORTS,
    FULL_MEMBERSHIP = 0x8000,
    DEFAULT_PKEY = 0xffff,
    IP_HOP_LIMIT = 64,
    /* Linux's: 15 retries some 4 s apart, or 69 s apart once the peer's program has the message. */
    MAX_CM_RETRIES = 15,
    RESPONSE_TIMEOUT = 20,
    SERVICE_TIMEOUT = 24,
    USABLE_PATH = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
};

/* The codes of TRIGGER_CONNECT. Mirrored in ibpy/lab/faults.py. */
enum connect_fault {
    FAULT_NO_ADDRESS = 1,
    FAULT_NO_ROUTE,
    FAULT_REJECTED,
    FAULT_LOST,
    FAULT_UNREACHABLE,
};

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    struct sockaddr_ib ib;
};

struct cm_device {
    struct port_settings settings;
    uint32_t version;
    uint16_t index;
    uint16_t host; /* The index of its host's first device, or NO_HOST if all hosts see it. */
};

/* A bound port, as other processes see it. */
struct port_entry {
    union ibv_gid address;
    uint32_t generation; /* The entry is free unless this is its slot's present generation. */
    uint16_t host, device;
    uint8_t slot, family;
    uint8_t wildcard, listening, reusable, one_family; /* Not bool, which has invalid values. */
    uint16_t reserved;
};

/* A question for the subnet administrator. */
struct sa_query {
    struct list entry;
    int socket; /* -1 until it is sent. A membership lasts as long as this stays open. */
    uint64_t deadline;
    uint32_t join_state; /* 0 asks for a path. */
    uint32_t qkey;
    struct path path; /* The question, then the answer. */
    void (*done)(struct sa_query *query, int error);
};

enum id_state {
    ID_IDLE,
    ID_BOUND,
    ID_LISTENING,
    ID_RESOLVING_ADDRESS,
    ID_ADDRESS_RESOLVED,
    ID_RESOLVING_ROUTE,
    ID_ROUTE_RESOLVED,
    ID_REQ_SENT, /* Both for REQ and for SIDR_REQ. */
    ID_REQ_RECEIVED,
    ID_REP_SENT,
    ID_REP_RECEIVED,
    ID_ESTABLISHED,
    ID_DREQ_SENT,
    ID_DREQ_RECEIVED,
    ID_TIMEWAIT,
    ID_CLOSED,
    ID_REMOVED,
};

/* A node, in one life of its slot. */
struct peer {
    uint32_t slot, generation;
};

/* A message that has arrived. */
struct delivery {
    struct cm *cm;
    struct cm_device *device;
    struct peer sender;
    struct path back; /* The way to the sender. */
    struct message message;
};

struct connection {
    struct peer peer;
    struct list peer_entry, request_entry;
    uint32_t remote_id, local_qp, remote_qp, local_psn, remote_psn;
    uint8_t responder_resources, initiator_depth, retry_count, rnr_retry_count;
    bool lost;         /* By a fault. */
    bool acknowledged; /* An MRA has said that the peer's program has the message. */
    uint64_t transaction, started, deadline;
    uint8_t unanswered[MAD_BYTES]; /* The last message that may have to be sent again. */
};

struct cm_id {
    struct cm *cm;
    struct cm_channel *channel; /* NULL until the program has fetched its CONNECT_REQUEST. */
    struct list entry, channel_entry, listener_entry, events, groups;
    uint32_t comm_id; /* The node's slot, a serial number, and the handle that the program uses. */
    uint64_t uid;     /* librdmacm's pointer. A request has none, nor events, until accepted. */
    uint32_t events_reported, backlog;
    enum id_state state;
    enum rdma_port_space port_space;
    enum ibv_qp_type qp_type;

    bool reuse_address, one_family, one_family_set, ack_timeout_set, has_route;
    uint8_t tos, ack_timeout;
    uint32_t qkey;

    union address source, destination;
    struct cm_device *device;
    off_t port_offset; /* Of its entry in the port table, or -1. */
    struct path path;
    struct sa_query query;
    struct timer timer;
    struct connection connection;
};

struct cm_group {
    struct cm_id *id;
    struct list entry;
    uint64_t uid;
    uint32_t handle, events_reported;
    bool joined;
    struct sa_query query;
};

struct cm_event {
    struct list channel_entry, id_entry;
    struct cm_id *id;
    struct cm_id *request; /* The new id of a CONNECT_REQUEST. */
    struct cm_group *group;
    struct ucma_abi_event_resp body;
};

struct cm_channel {
    struct node *node;
    struct list ids, events;
    int pipe;         /* The end for writing. The program has the other. */
    bool signalled;   /* A byte was written, and no reader has said that it took it. */
    unsigned readers; /* Threads that are blocked on the pipe. */

    /* Guarded by the lock of the process's table of channels. */
    ino_t inode;
    struct list entry, closing_entry;
    unsigned references;
};

/* What this node has to do with the one in a slot. */
struct cm_link {
    struct list ids;     /* Those that must hear of its death. */
    uint32_t generation; /* If that of the slot, it is also that of all the ids' peers. */
    struct list backlog; /* Messages for which its ring had no room. */
};

struct cm {
    struct node *node;
    unsigned channels;
    uint16_t host;
    int port_table;
    uint32_t next_id, next_group, next_port;
    struct list ids, listeners, queries;
    struct list requests[REQUEST_BUCKETS]; /* Passive ids, by the peer's communication ID. */
    struct cm_link links[SLOTS];
    unsigned backlogged;
    struct timer link_timer, sa_timer;
    struct cm_id *handles[MAX_IDS];
    unsigned device_count;
    struct cm_device devices[];
};

static inline uint32_t id_handle(const struct cm_id *id)
{
    return id->comm_id % MAX_IDS;
}

static inline bool id_is_datagram(const struct cm_id *id)
{
    return id->qp_type == IBV_QPT_UD;
}

static inline bool device_is_usable(const struct cm_device *device)
{
    return device->settings.active && !device->settings.failed;
}

static inline bool device_is_on_host(const struct cm_device *device, uint16_t host)
{
    return device->host == NO_HOST || device->host == host;
}

static inline enum ibv_mtu device_mtu(const struct cm_device *device)
{
    return __builtin_ctz(device->settings.mtu) - 7;
}

static inline bool device_needs_grh(const struct cm_device *device, const struct route *route)
{
    return !device->settings.infiniband || route->hop_limit || gid_is_multicast(&route->dgid);
}

static inline void timer_start_by(struct node *node, struct timer *timer, uint64_t deadline)
{
    if (!listed(&timer->entry) || deadline < timer->deadline)
        timer_start(node, timer, deadline);
}

/* cm.c */
int cm_join(struct node *node);
void cm_leave(struct node *node);
enum connect_fault cm_fault(struct cm *cm, struct cm_device *local, struct cm_device *remote,
                            enum connect_fault first, enum connect_fault last);
uint64_t cm_fault_delay(struct cm *cm, struct cm_device *local, struct cm_device *remote);

/* channel.c: these do not expect the lock. */
bool channel_is_marked(int fd, ino_t *inode);
struct cm_channel *channel_get(ino_t inode);
void channel_put(struct cm_channel *channel);
void channel_closed(ino_t inode);
int channel_wait(struct cm_channel *channel, int fd, int cancel_state);

/* event.c */
struct cm_event *event_post(struct cm_id *id, enum rdma_cm_event_type type, int status);
void event_describe(struct cm_event *event, const struct message *message, size_t skipped);
void event_take(struct cm_channel *channel, struct ucma_abi_event_resp *out);
void events_discard(struct cm_id *id, const struct cm_group *only);
void events_move(struct cm_id *id);
void events_signal(struct cm_channel *channel);
void events_unsignal(struct cm_channel *channel, int fd);

/* commands.c: does not expect the lock. After MUST_WAIT, call channel_wait and try again. */
enum { MUST_WAIT = -1 };
int command_run(struct cm_channel *channel, int fd, const void *bytes, size_t length);

/* query.c */
void query_addresses(const struct cm_id *id, struct ucma_abi_query_addr_resp *out);
void query_gids(const struct cm_id *id, struct ucma_abi_query_addr_resp *out);
int query_qp_attr(const struct cm_id *id, enum ibv_qp_state state, struct ib_uverbs_qp_attr *out);
struct ib_uverbs_ah_attr query_ah_attr(const struct cm_device *device, const struct path *path);

/* id.c */
struct cm_id *id_create(struct cm *cm, enum rdma_port_space space, enum ibv_qp_type qp_type);
void id_move(struct cm_id *id, struct cm_channel *channel);
void id_lose_device(struct cm_id *id);
void id_destroy(struct cm_id *id);
void id_after(struct cm_id *id, uint64_t delay, void (*expire)(struct node *, struct timer *));
int id_set_option(struct cm_id *id, int level, int name, const void *value, size_t length);

/* address.c */
size_t address_size(const union address *address);
union ibv_gid address_gid(const union address *address);
void address_set_gid(union address *address, const union ibv_gid *gid);
uint16_t address_port(const union address *address);
void address_set_port(union address *address, uint16_t port);
bool address_is_wildcard(const union address *address);
bool address_is_link_local(const union address *address);
bool address_is_the_machines(const union address *address);
uint64_t address_service_id(const union address *address, enum rdma_port_space space);
struct cm_device *device_with_address(struct cm *cm, const union address *address);
struct cm_device *device_at(struct cm *cm, uint16_t lid, const union ibv_gid *gid);
bool device_address_near(const struct cm_device *device, const union address *peer,
                         bool same_subnet, union ibv_gid *out);
int device_gid_index(const struct cm_device *device, const union ibv_gid *gid);
int device_pkey_index(const struct cm_device *device, uint16_t pkey);
bool devices_share(const struct cm_device *a, const struct cm_device *b, uint16_t pkey);

/* port_table.c */
int port_table_open(struct cm *cm);
int port_bind(struct cm_id *id);
int port_listen(struct cm_id *id);
void port_update(struct cm_id *id);
void port_release(struct cm_id *id);
struct port_entry port_entry_of(const struct cm_id *id);
enum port_match { MATCH_NONE, MATCH_DEVICE, MATCH_ADDRESS };
enum port_match port_match(const struct port_entry *entry, const struct cm_device *device,
                           const union address *address);
bool port_find_listener(struct cm *cm, uint64_t service_id, const struct cm_device *device,
                        const union address *address, struct peer *found);

/* resolve.c */
int id_bind(struct cm_id *id, const union address *address);
int id_listen(struct cm_id *id, uint32_t backlog);
int id_resolve_address(struct cm_id *id, const union address *source,
                       const union address *destination, uint64_t timeout);
int id_resolve_route(struct cm_id *id, uint64_t timeout);
int id_set_route(struct cm_id *id, const struct ibv_path_data *paths, size_t count);

/* connection.c */
int connection_request(struct cm_id *id, const struct ucma_abi_conn_param *param,
                       struct ucma_abi_ece ece);
int connection_accept(struct cm_id *id, const struct ucma_abi_conn_param *param,
                      struct ucma_abi_ece ece);
int connection_reject(struct cm_id *id, unsigned reason, const void *data, size_t length);
int connection_disconnect(struct cm_id *id);
int connection_notify(struct cm_id *id, enum ibv_event_type event);
void connection_abort(struct cm_id *id);
void connection_force_disconnect(struct cm_id *id);
void connection_peer_died(struct cm_id *id);
void connection_receive(const struct delivery *delivery);
void connection_learn(struct cm_id *id, const struct delivery *delivery);
uint32_t connection_qkey(const struct cm_id *id);

/* listener.c */
size_t ip_header_write(uint8_t *out, const union address *source, const union address *destination);
void listener_receive(const struct delivery *delivery);
struct cm_id *listener_find_request(const struct delivery *delivery);

/* gsi.c */
void gsi_open(struct cm *cm);
void gsi_close(struct cm *cm);
struct peer gsi_self(struct cm *cm);
void gsi_send(struct cm *cm, struct peer to, const struct path *path, const uint8_t *mad);
void gsi_send_message(struct cm *cm, struct peer to, const struct path *path,
                      const struct message *message);
void gsi_answer(const struct delivery *delivery, enum message_kind kind, uint32_t local_id,
                unsigned code);
void gsi_set_peer(struct cm_id *id, struct peer peer);
void gsi_check_peers(struct cm *cm);

/* multicast.c */
struct cm_group *group_join(struct cm_id *id, const union address *address, bool send_only,
                            uint64_t uid);
void groups_reset(struct cm_id *id);
void group_leave(struct cm_group *group);

/* sa.c */
bool sa_is_present(struct cm *cm);
void sa_ask(struct cm *cm, struct sa_query *query, uint64_t timeout);
void sa_cancel(struct sa_query *query);

/* iwarp.c */
bool id_is_iwarp(const struct cm_id *id);
void iwarp_start_qp(struct cm_id *id);

/* query.c, for librdmacm too */
EXPORT void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, struct ib_uverbs_ah_attr *from);
