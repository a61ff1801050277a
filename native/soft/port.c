/* A port's settings and counters in shared memory. */
#include "fabric.h"

#include <endian.h>
#include <fcntl.h>

/* A RoCE v2 port shaped like rxe's: GID 0 is link-local and GID 1 is IPv4. */
void port_defaults(unsigned index, struct port_settings *settings)
{
    uint64_t guid = UINT64_C(0x02ba55fffe000001) + index;
    *settings = (struct port_settings){
        .guid = guid,
        .gids = {{.global = {htobe64(UINT64_C(0xfe80) << 48), htobe64(guid)}},
                 {.raw = {[10] = 0xff, 0xff, 192, 0, 2, index + 1}}},
        .pkeys = {0xffff},
        .mtu = 4096,
        .active = true,
    };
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

static void add_traffic(struct traffic *sum, struct traffic *part)
{
    STORE(sum->packets, LOAD(sum->packets) + LOAD(part->packets));
    STORE(sum->bytes, LOAD(sum->bytes) + LOAD(part->bytes));
}

void port_counters_sum(struct fabric *fabric, unsigned port, struct counters *sum)
{
    *sum = (struct counters){0};
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++) {
        if (!slot_set_has(fabric->shared->ports[port].counter_slots, slot))
            continue;
        struct counters *part = &fabric->shared->counters[port][slot];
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
