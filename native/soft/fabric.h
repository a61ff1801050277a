/* A fabric is a directory that one user owns. Its file "fabric", laid out below, is mapped by
 * every process on it; each process (a node) adds a file of rings (see link.c).
 *
 * Any process may be killed between any two instructions. So nothing here is guarded by a lock in
 * memory: every field is valid after each single store, and the locks are the kernel's.
 *   - A shared flock on the directory: the fabric is in use.
 *   - An exclusive flock on the file: a controller is changing a port.
 *   - An open-file-description lock on byte N of the file: the node in slot N is alive.
 */
#pragma once

#include "profile.h"

#include <limits.h>

#define FABRIC_VARIABLE "IBPY_SOFT_FABRIC"
#define DEVICE_NAME "soft%u"
#define NODE_NAME "uverbs%u"
#define FIRMWARE_VERSION "1.0.0"

enum {
    SLOTS = 256,
    FIRST_SLOT = 1,  /* A slot is the top byte of a QP number, and QPs 0, 1 and */
    LAST_SLOT = 254, /* 0xffffff are special. */
    SLOT_WORDS = SLOTS / 64,
    MAX_PORTS = 256,
    GID_TABLE = 8,
    PKEY_TABLE = 64,
    HOST_NAME = 64,
    EVENT_LOG = 64,
    GROUP_BUCKETS = 256,
    SERVICE_LEVELS = 16,
    FABRIC_NUMBERS = 1 << 13,
    MAX_MACHINE_ADDRESSES = 256,
    FIRST_IFINDEX = 32000, /* Far above a real one, yet some programs keep it in a short. */
};

/* What happens to the packets that a port sends. Chances are from 0 to 1. */
struct impairment {
    double drop, duplicate, reorder;
    uint64_t seed;
    uint32_t delay_us;
    uint32_t serial; /* Changes when the random sequence is to start again. */
    bool enabled;
    bool reliable; /* RC packets suffer too. */
};

/* Mirrored in ibpy/lab/soft/_native.py, like struct impairment. */
struct port_settings {
    char host[HOST_NAME]; /* If set, only processes of this simulated host see the port. */
    union ibv_gid gids[GID_TABLE];
    uint64_t guid;
    uint16_t pkeys[PKEY_TABLE];
    uint16_t lid, sm_lid, mtu;
    uint8_t sm_sl, lmc;
    bool infiniband, active, failed;
    bool removed;         /* A device that is removed has failed too. */
    uint32_t incarnation; /* Incremented when it is removed, and when it works again. */
    uint32_t disconnects; /* Each step ends the connections that rdma_cm has on the port. */
    struct impairment impairment;
    struct profile profile; /* It never changes. */
    uint32_t event_count;
    uint8_t events[EVENT_LOG]; /* The latest ones, as a ring of enum ibv_event_type. */
};

enum trigger_kind {
    TRIGGER_SEND,
    TRIGGER_RECEIVE,
    TRIGGER_REGISTRATION,
    TRIGGER_CONNECT,
    TRIGGER_CONNECT_DELAY, /* Its code is microseconds. */
    TRIGGER_KINDS,
};

/* Fault injection: `count` operations fail with `code`, after some have succeeded. */
struct trigger {
    _Atomic uint32_t code, qp_num;
    _Atomic int64_t count, remaining;
};

struct shared_port {
    /* A controller fills the copy that is not current, then increments the version. */
    _Alignas(CACHE_LINE) _Atomic uint32_t version;
    struct port_settings settings[2];
    struct trigger triggers[TRIGGER_KINDS];
    _Atomic uint64_t counter_slots[SLOT_WORDS]; /* Slots that have counters for this port. */
};

#define COUNTERS(X)                                                                                \
    X(cq_polls)                                                                                    \
    X(cq_empty_polls)                                                                              \
    X(cq_arms)                                                                                     \
    X(cq_events)                                                                                   \
    X(cq_overruns)                                                                                 \
    X(completions)                                                                                 \
    X(failed_completions)                                                                          \
    X(rnr_naks)                                                                                    \
    X(sequence_naks)                                                                               \
    X(ack_timeouts)                                                                                \
    X(dropped_port_down)                                                                           \
    X(dropped_no_destination)                                                                      \
    X(dropped_stalled)                                                                             \
    X(dropped_qp_state)                                                                            \
    X(dropped_bad_address)                                                                         \
    X(dropped_bad_pkey)                                                                            \
    X(dropped_bad_qkey)                                                                            \
    X(dropped_bad_request)                                                                         \
    X(dropped_too_long)                                                                            \
    X(dropped_out_of_sequence)                                                                     \
    X(dropped_no_receive)                                                                          \
    X(dropped_by_fault)                                                                            \
    X(duplicated_by_fault)                                                                         \
    X(reordered_by_fault)                                                                          \
    X(delayed_by_fault)                                                                            \
    X(spared_by_fault)

enum counter {
#define X(name) COUNT_##name,
    COUNTERS(X)
#undef X
        COUNTER_KINDS
};

struct traffic {
    _Atomic uint64_t packets, bytes;
};

/* What one slot has counted on one port. The slot's next owner adds to it. */
struct counters {
    _Alignas(CACHE_LINE) _Atomic uint64_t events[COUNTER_KINDS];
    struct traffic sent[SERVICE_LEVELS], received[SERVICE_LEVELS];
};

enum engine_state {
    ENGINE_RUNNING, /* It will check the doorbell before it sleeps. */
    ENGINE_STANDBY, /* The program is polling. Wake it only for one-sided operations. */
    ENGINE_SLEEPING,
};

struct doorbell {
    _Alignas(CACHE_LINE) _Atomic uint64_t pending[SLOT_WORDS]; /* Senders with new packets. */
    _Atomic uint32_t engine_state;                             /* A futex. */
};

struct shared_fabric {
    uint64_t magic;
    uint32_t port_count;
    uint32_t number;            /* Tells it from other fabrics: see host/addresses.c. */
    uint64_t network_namespace; /* Its maker's. */
    uint64_t machine_addresses[MAX_MACHINE_ADDRESSES]; /* See host/routes.c. */
    char default_host[HOST_NAME];
    _Atomic uint32_t revision; /* Incremented when nodes must reread the rest. */
    _Atomic uint32_t capture;  /* Odd while packets are to be appended to capture_path. */
    char capture_path[PATH_MAX];
    _Atomic uint32_t generations[SLOTS]; /* Odd while the slot is taken. */
    struct doorbell doorbells[SLOTS];
    uint16_t last_qp[SLOTS]; /* So that a program gets new QP numbers when it restarts. */
    _Atomic uint64_t listeners[GROUP_BUCKETS][SLOT_WORDS]; /* Slots, by hash of the MGID. */
    struct shared_port ports[MAX_PORTS];
    struct counters counters[MAX_PORTS][SLOTS]; /* Sparse. */
};

/* One process's handle on a fabric. */
struct fabric {
    struct shared_fabric *shared;
    int directory, file;
};

static inline void slot_set_add(_Atomic uint64_t *set, unsigned slot)
{
    atomic_fetch_or(&set[slot / 64], UINT64_C(1) << slot % 64);
}

static inline void slot_set_remove(_Atomic uint64_t *set, unsigned slot)
{
    atomic_fetch_and(&set[slot / 64], ~(UINT64_C(1) << slot % 64));
}

static inline bool slot_set_has(const _Atomic uint64_t *set, unsigned slot)
{
    return LOAD(set[slot / 64]) >> slot % 64 & 1;
}

/* Removes the lowest slot from a private set and returns it, or 0 if the set is empty. */
static inline unsigned slot_set_pop(uint64_t *set)
{
    for (unsigned word = 0; word < SLOT_WORDS; word++)
        if (set[word]) {
            unsigned bit = __builtin_ctzll(set[word]);
            set[word] &= set[word] - 1;
            return word * 64 + bit;
        }
    return 0;
}

static inline unsigned port_count(const struct shared_fabric *shared)
{
    unsigned count = shared->port_count;
    return MIN(count, MAX_PORTS);
}

/* The current settings in place, for a reader that cannot write. Unlike port_read, it may show
 * parts of two versions if they change twice meanwhile. */
static inline const struct port_settings *port_peek(const struct shared_fabric *shared,
                                                    unsigned port)
{
    return &shared->ports[port].settings[atomic_load(&shared->ports[port].version) % 2];
}

/* A port answers to the 2 ** LMC LIDs that differ in these bits. */
static inline uint16_t path_bits_mask(const struct port_settings *settings)
{
    return (1u << (settings->lmc & 7)) - 1;
}

/* The index of the port's network interface. */
static inline unsigned port_ifindex(unsigned port)
{
    return FIRST_IFINDEX + port;
}

/* Functions that return int give 0 or an errno, unless they say otherwise. */

/* fabric.c */
int fabric_home(char path[PATH_MAX]);
int fabric_locate(char path[PATH_MAX]);
int fabric_create(const char *path, const struct port_settings *ports, unsigned count,
                  const char *default_host);
int fabric_attach(struct fabric *fabric, const char *path);
void fabric_close_files(struct fabric *fabric);
void fabric_detach(struct fabric *fabric);
struct shared_fabric *fabric_map_to_read(const char *path, void *in_place_of);
void remove_tree(const char *path);

/* port.c */
union ibv_gid default_address(unsigned port);
void port_defaults(unsigned index, struct port_settings *settings);
uint32_t port_read(struct fabric *fabric, unsigned port, struct port_settings *settings);
void port_write(struct fabric *fabric, unsigned port, const struct port_settings *settings);
int port_counters_open(struct fabric *fabric, unsigned port, unsigned slot);
void port_counters_sum(const struct shared_fabric *shared, unsigned port, struct counters *sum);
bool port_is_visible(const struct shared_fabric *shared, const struct port_settings *settings);
bool port_address(const struct port_settings *settings, unsigned port, unsigned index,
                  union ibv_gid *out);
const char *port_rate(const struct port_settings *settings);
unsigned pkey_table_length(const struct port_settings *settings);
struct ibv_port_attr port_attributes(const struct port_settings *settings,
                                     const struct counters *counters);

/* slot.c */
int slot_claim(struct fabric *fabric, unsigned *slot);
int slot_open_rings(struct fabric *fabric, unsigned slot, int flags); /* Like open. */
void slot_publish(struct fabric *fabric, unsigned slot);
void slot_release(struct fabric *fabric, unsigned slot);
bool slot_reap_if_dead(struct fabric *fabric, unsigned slot);
void slots_reap_dead(struct fabric *fabric);
void slot_wake(struct fabric *fabric, unsigned slot);
void slots_notify_change(struct fabric *fabric);
