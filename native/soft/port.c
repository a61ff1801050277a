/* A port's settings and counters in shared memory. */
#include "fabric.h"
#include "packet.h"

#include <endian.h>
#include <fcntl.h>

enum {
    NUMBERED_PORTS = 254,
    WIDTH_4X = 2,
    SPEED_QDR = 4,
    VENDOR_ID = 0x02ba55, /* Locally administered, so no vendor has it. The GUIDs begin with it. */
    PHYSICAL_DISABLED = 3,
    PHYSICAL_LINK_UP = 5,
};

union ibv_gid default_address(unsigned port)
{
    return (union ibv_gid){.raw = {[10] = 0xff, 0xff, 192, 0, 2, port + 1}};
}

/* A RoCE v2 port shaped like rxe's: GID 0 is link-local and GID 1 is IPv4. */
void port_defaults(unsigned index, struct port_settings *settings)
{
    uint64_t guid = UINT64_C(0x02ba55fffe000001) + index;
    *settings = (struct port_settings){
        .guid = guid,
        .gids = {{.global = {htobe64(UINT64_C(0xfe80) << 48), htobe64(guid)}},
                 default_address(index)},
        .pkeys = {0xffff},
        .mtu = 4096,
        .active = true,
        .profile = {.vendor_id = VENDOR_ID,
                    .vendor_part_id = 1,
                    .max_qp_wr = MAX_WR,
                    .max_sge = MAX_SGE,
                    .max_sge_rd = MAX_SGE,
                    .max_inline = MAX_INLINE,
                    .max_cqe = MAX_CQE,
                    .max_srq_wr = MAX_WR,
                    .max_srq_sge = MAX_SGE,
                    .max_message = MAX_MESSAGE,
                    .lane_speed = SPEED_QDR},
    };
}

bool port_is_visible(const struct shared_fabric *shared, const struct port_settings *settings)
{
    const char *host = getenv("SIM_HOST");
    return !*settings->host ||
           !strncmp(settings->host, host && *host ? host : shared->default_host, HOST_NAME);
}

/* One of the port's IP addresses, by an index below GID_TABLE. A RoCE port's are its GIDs. An
 * InfiniBand port has one, as if IPoIB were up. */
bool port_address(const struct port_settings *settings, unsigned port, unsigned index,
                  union ibv_gid *out)
{
    *out = settings->infiniband ? default_address(port) : settings->gids[index];
    return settings->infiniband ? !index && port < NUMBERED_PORTS : !gid_is_empty(out);
}

const char *port_rate(const struct port_settings *settings)
{
    switch (settings->profile.lane_speed) {
    case 16:
        return "56 Gb/sec (4X FDR)";
    case 32:
        return "100 Gb/sec (4X EDR)";
    case 64:
        return "200 Gb/sec (4X HDR)";
    case 128:
        return "400 Gb/sec (4X NDR)";
    case 256:
        return "800 Gb/sec (4X XDR)";
    default:
        return "40 Gb/sec (4X QDR)";
    }
}

unsigned pkey_table_length(const struct port_settings *settings)
{
    unsigned length = PKEY_TABLE;
    while (!settings->infiniband && length > 1 && !settings->pkeys[length - 1])
        length--;
    return length;
}

struct ibv_port_attr port_attributes(const struct port_settings *settings,
                                     const struct counters *counters)
{
    struct ibv_port_attr attr = {
        .state = settings->active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
        .phys_state = settings->active ? PHYSICAL_LINK_UP : PHYSICAL_DISABLED,
        .link_layer = settings->infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
        .flags = settings->infiniband ? 0 : IBV_QPF_GRH_REQUIRED,
        .port_cap_flags = settings->infiniband ? IBV_PORT_CLIENT_REG_SUP : IBV_PORT_IP_BASED_GIDS,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = __builtin_ctz(settings->mtu | MAX_MTU) - 7,
        .max_msg_sz = settings->profile.max_message,
        .gid_tbl_len = GID_TABLE,
        .pkey_tbl_len = pkey_table_length(settings),
        .bad_pkey_cntr = counters->events[COUNT_dropped_bad_pkey],
        .qkey_viol_cntr = counters->events[COUNT_dropped_bad_qkey],
        .lid = settings->lid,
        .lmc = settings->lmc,
        .sm_lid = settings->sm_lid,
        .sm_sl = settings->sm_sl,
        .max_vl_num = 1,
        .active_width = WIDTH_4X,
        .active_speed = MIN(settings->profile.lane_speed, SPEED_NDR),
    };
    if (PROFILE_HAS(settings->profile, unspecified_link)) {
        attr.link_layer = IBV_LINK_LAYER_UNSPECIFIED;
        attr.flags = attr.port_cap_flags = 0;
        attr.gid_tbl_len = attr.lmc = 1;
    }
    return attr;
}

/* Returns the version of what it read. */
uint32_t port_read(struct fabric *fabric, unsigned port, struct port_settings *settings)
{
    struct shared_port *shared = &fabric->shared->ports[port];
    for (;;) {
        uint32_t version = atomic_load(&shared->version);
        *settings = shared->settings[version % 2];
        /* Unlike a load, this cannot move ahead of the copy. */
        if (atomic_fetch_add(&shared->version, 0) == version)
            return version;
    }
}

/* The caller holds the controllers' lock. */
void port_write(struct fabric *fabric, unsigned port, const struct port_settings *settings)
{
    struct shared_port *shared = &fabric->shared->ports[port];
    shared->settings[(atomic_load(&shared->version) + 1) % 2] = *settings;
    atomic_fetch_add(&shared->version, 1);
    slots_notify_change(fabric);
}

int port_counters_open(struct fabric *fabric, unsigned port, unsigned slot)
{
    off_t offset = (char *)&fabric->shared->counters[port][slot] - (char *)fabric->shared;
    int error = posix_fallocate(fabric->file, offset, sizeof(struct counters));
    if (!error)
        slot_set_add(fabric->shared->ports[port].counter_slots, slot);
    return error;
}

static void add_traffic(struct traffic *sum, const struct traffic *part)
{
    STORE(sum->packets, LOAD(sum->packets) + LOAD(part->packets));
    STORE(sum->bytes, LOAD(sum->bytes) + LOAD(part->bytes));
}

void port_counters_sum(const struct shared_fabric *shared, unsigned port, struct counters *sum)
{
    *sum = (struct counters){0};
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++) {
        if (!slot_set_has(shared->ports[port].counter_slots, slot))
            continue;
        const struct counters *part = &shared->counters[port][slot];
        for (unsigned kind = 0; kind < COUNTER_KINDS; kind++)
            STORE(sum->events[kind], LOAD(sum->events[kind]) + LOAD(part->events[kind]));
        for (unsigned sl = 0; sl < SERVICE_LEVELS; sl++) {
            add_traffic(&sum->sent[sl], &part->sent[sl]);
            add_traffic(&sum->received[sl], &part->received[sl]);
        }
    }
    /* An empty poll has time for one count only. */
    sum->events[COUNT_cq_polls] += sum->events[COUNT_cq_empty_polls];
}
