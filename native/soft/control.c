/* The controls that ibpy.lab.soft calls. A controller maps the fabric but takes no slot on it.
 * Functions that return int give 0 or an errno.
 */
#include "host/host.h"
#include "node.h"

#include <sys/file.h>

EXPORT size_t ibpy_soft_settings_size(void)
{
    return sizeof(struct port_settings);
}

/* Separated by spaces, in the order of ibpy_soft_counters. */
EXPORT const char *ibpy_soft_counter_names(void)
{
#define X(name) #name " "
    return COUNTERS(X);
#undef X
}

/* Likewise, from bit 0 of a profile's traits. */
EXPORT const char *ibpy_soft_trait_names(void)
{
#define X(name) #name " "
    return TRAITS(X);
#undef X
}

EXPORT int ibpy_soft_home(char path[PATH_MAX])
{
    return fabric_home(path);
}

EXPORT int ibpy_soft_locate(char path[PATH_MAX])
{
    return fabric_locate(path);
}

EXPORT void ibpy_soft_port_defaults(unsigned index, struct port_settings *settings)
{
    port_defaults(index, settings);
}

EXPORT int ibpy_soft_create(const char *path, const struct port_settings *ports, unsigned count,
                            const char *default_host)
{
    return fabric_create(path, ports, count, default_host);
}

EXPORT int ibpy_soft_attach(const char *path, struct fabric **out)
{
    struct fabric *fabric = malloc(sizeof *fabric);
    int error = fabric ? fabric_attach(fabric, path) : ENOMEM;
    if (error)
        free(fabric);
    else
        *out = fabric;
    return error;
}

EXPORT void ibpy_soft_detach(struct fabric *fabric)
{
    fabric_detach(fabric);
    free(fabric);
}

EXPORT unsigned ibpy_soft_port_count(struct fabric *fabric)
{
    return fabric->shared->port_count;
}

EXPORT const char *ibpy_soft_default_host(struct fabric *fabric)
{
    return fabric->shared->default_host;
}

/* Serializes controllers: every call below that changes something needs this lock. */
EXPORT int ibpy_soft_lock(struct fabric *fabric, bool take)
{
    while (flock(fabric->file, take ? LOCK_EX : LOCK_UN))
        if (errno != EINTR)
            return errno;
    return 0;
}

EXPORT void ibpy_soft_read_port(struct fabric *fabric, unsigned port, struct port_settings *out)
{
    port_read(fabric, port, out);
}

EXPORT void ibpy_soft_write_port(struct fabric *fabric, unsigned port,
                                 const struct port_settings *settings)
{
    port_write(fabric, port, settings);
    nodes_refresh();
}

/* A port's first IPv4 address, and the loopback address that stands for it. False if it has none.
 */
EXPORT bool ibpy_soft_port_ipv4(struct fabric *fabric, unsigned port, in_addr_t out[2])
{
    struct port_settings settings;
    union ibv_gid ip;
    port_read(fabric, port, &settings);
    for (unsigned entry = 0; entry < GID_TABLE; entry++)
        if (port_address(&settings, port, entry, &ip) && gid_is_ipv4(&ip)) {
            out[0] = gid_to_ipv4(&ip);
            out[1] = address_on_loopback(fabric->shared, port, entry);
            return true;
        }
    return false;
}

/* After `after` operations, `count` fail with `code`. Code 0 disarms; QP number 0 means any. */
EXPORT void ibpy_soft_set_trigger(struct fabric *fabric, unsigned port, enum trigger_kind kind,
                                  uint32_t code, uint32_t qp_num, uint32_t after, uint32_t count)
{
    struct trigger *trigger = &fabric->shared->ports[port].triggers[kind];
    trigger->code = 0;
    trigger->qp_num = qp_num;
    trigger->count = count;
    trigger->remaining = (int64_t)after + count;
    trigger->code = code;
}

/* How many more operations the trigger will let through or fail; 0 if it is not armed. */
EXPORT int64_t ibpy_soft_trigger_remaining(struct fabric *fabric, unsigned port,
                                           enum trigger_kind kind)
{
    struct trigger *trigger = &fabric->shared->ports[port].triggers[kind];
    int64_t remaining = trigger->remaining;
    return trigger->code ? MAX(remaining, 0) : 0;
}

/* `traffic` gets packets and bytes sent, then packets and bytes received, for each SL. */
EXPORT void ibpy_soft_counters(struct fabric *fabric, unsigned port, uint64_t events[COUNTER_KINDS],
                               uint64_t traffic[SERVICE_LEVELS][4])
{
    struct counters sum;
    port_counters_sum(fabric->shared, port, &sum);
    for (unsigned kind = 0; kind < COUNTER_KINDS; kind++)
        events[kind] = sum.events[kind];
    for (unsigned sl = 0; sl < SERVICE_LEVELS; sl++) {
        traffic[sl][0] = sum.sent[sl].packets;
        traffic[sl][1] = sum.sent[sl].bytes;
        traffic[sl][2] = sum.received[sl].packets;
        traffic[sl][3] = sum.received[sl].bytes;
    }
}

/* Does nothing if a capture to another file has taken over. */
EXPORT void ibpy_soft_stop_capture(struct fabric *fabric, const char *path)
{
    if (fabric->shared->capture % 2 && !strcmp(fabric->shared->capture_path, path)) {
        fabric->shared->capture++;
        slots_notify_change(fabric);
    }
}

/* `file` is open on `path`, and empty. */
EXPORT int ibpy_soft_start_capture(struct fabric *fabric, int file, const char *path)
{
    struct port_settings settings;
    port_read(fabric, 0, &settings);
    int error =
        strlen(path) < PATH_MAX ? capture_write_preamble(file, settings.infiniband) : ENAMETOOLONG;
    if (error)
        return error;
    ibpy_soft_stop_capture(fabric, fabric->shared->capture_path);
    strcpy(fabric->shared->capture_path, path);
    fabric->shared->capture++;
    slots_notify_change(fabric);
    return 0;
}
