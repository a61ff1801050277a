/* Who has bound which port: a sparse file beside the fabric's.
 *
 * It is a series of planes, each with one entry for every port of every port space. Ids that share
 * a port take successive planes, and an entry that was never written ends the search. Entries are
 * never cleaned up after a crash: they stop counting when their slot changes hands.
 */
#include "cm.h"

#include <fcntl.h>
#include <unistd.h>

enum {
    PORTS = 1 << 16,
    FIRST_EPHEMERAL = 32768, /* Linux's default range. */
    LAST_EPHEMERAL = 60999,
    NO_DEVICE = MAX_PORTS,
};

static const uint64_t port_spaces[] = {RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB};

#define PLANE ((off_t)(LENGTH(port_spaces) * PORTS * sizeof(struct port_entry)))

int port_table_open(struct cm *cm)
{
    int flags = O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW;
    cm->port_table = openat(cm->node->fabric.directory, "cm-ports", flags, 0600);
    return cm->port_table < 0 ? errno : 0;
}

/* On byte 0 of the fabric's file, where no slot is: that descriptor is closed in a forked child. */
static void set_lock(struct cm *cm, short type)
{
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_len = 1};
    while (fcntl(cm->node->fabric.file, F_OFD_SETLKW, &lock) && errno == EINTR)
        continue;
}

/* In the first plane, or -1 if the service is in no port space. */
static off_t offset_of(uint64_t service_id)
{
    for (unsigned space = 0; space < LENGTH(port_spaces); space++)
        if (port_spaces[space] == service_id / PORTS)
            return (space * PORTS + service_id % PORTS) * sizeof(struct port_entry);
    return -1;
}

static bool read_entry(struct cm *cm, off_t offset, struct port_entry *entry)
{
    return pread(cm->port_table, entry, sizeof *entry, offset) == sizeof *entry && entry->slot;
}

static int write_entry(struct cm *cm, off_t offset, struct port_entry entry)
{
    return pwrite(cm->port_table, &entry, sizeof entry, offset) < 0 ? errno : 0;
}

static bool is_live(struct cm *cm, const struct port_entry *entry)
{
    struct fabric *fabric = &cm->node->fabric;
    return entry->generation % 2 &&
           entry->generation == atomic_load(&fabric->shared->generations[entry->slot]) &&
           (entry->slot == cm->node->slot || !slot_reap_if_dead(fabric, entry->slot));
}

struct port_entry port_entry_of(const struct cm_id *id)
{
    return (struct port_entry){
        .address = address_gid(&id->source),
        .generation = gsi_self(id->cm).generation,
        .slot = id->cm->node->slot,
        .host = id->cm->host,
        .device = id->device ? id->device->index : NO_DEVICE,
        .family = id->source.any.sa_family,
        .wildcard = address_is_wildcard(&id->source),
        .listening = id->state == ID_LISTENING,
        .reusable = id->reuse_address,
        .one_family = id->one_family,
    };
}

/* The errors are Linux's, odd as the first is. */
static int conflict(const struct port_entry *a, const struct port_entry *b)
{
    if ((a->reusable && b->reusable) || (a->one_family && b->one_family && a->family != b->family))
        return 0;
    if (a->wildcard || b->wildcard)
        return a->host == b->host ? EADDRNOTAVAIL : 0;
    return a->family == b->family && gid_equal(&a->address, &b->address) ? EADDRINUSE : 0;
}

/* Writes the id's entry unless another's forbids it. The caller has the table's lock. */
static int claim(struct cm_id *id, struct port_entry own, bool alone)
{
    struct port_entry other;
    off_t offset = offset_of(address_service_id(&id->source, id->port_space));
    off_t place = id->port_offset;
    for (; read_entry(id->cm, offset, &other); offset += PLANE) {
        if (offset == id->port_offset)
            continue;
        if (!is_live(id->cm, &other)) {
            place = place < 0 ? offset : place;
            continue;
        }
        int error = alone && own.host == other.host ? EADDRINUSE : conflict(&own, &other);
        if (error)
            return error;
    }
    place = place < 0 ? offset : place;
    int error = write_entry(id->cm, place, own);
    if (!error)
        id->port_offset = place;
    return error;
}

static int claim_ephemeral(struct cm_id *id)
{
    unsigned range = LAST_EPHEMERAL - FIRST_EPHEMERAL + 1;
    for (unsigned tried = 0; tried < range; tried++) {
        address_set_port(&id->source, FIRST_EPHEMERAL + id->cm->next_port++ % range);
        int error = claim(id, port_entry_of(id), true);
        if (error != EADDRINUSE)
            return error;
    }
    return EADDRNOTAVAIL;
}

/* The port in `id->source`, or if that is 0 a free one. */
int port_bind(struct cm_id *id)
{
    uint16_t port = address_port(&id->source);
    if (port && port < IPPORT_RESERVED && geteuid())
        return EACCES;
    address_set_port(&id->source, port);
    set_lock(id->cm, F_WRLCK);
    int error = port ? claim(id, port_entry_of(id), false) : claim_ephemeral(id);
    set_lock(id->cm, F_UNLCK);
    return error;
}

/* A listener shares its port with nobody, whatever its options. */
int port_listen(struct cm_id *id)
{
    struct port_entry entry = port_entry_of(id);
    entry.listening = true;
    entry.reusable = false;
    set_lock(id->cm, F_WRLCK);
    int error = claim(id, entry, false);
    set_lock(id->cm, F_UNLCK);
    return error;
}

/* After a change to the id's address or options. */
void port_update(struct cm_id *id)
{
    if (id->port_offset >= 0)
        write_entry(id->cm, id->port_offset, port_entry_of(id));
}

void port_release(struct cm_id *id)
{
    if (id->port_offset >= 0)
        write_entry(id->cm, id->port_offset, (struct port_entry){.slot = id->cm->node->slot});
    id->port_offset = -1;
}

/* How well a listener suits a request that reaches `device` for `address`. */
enum port_match port_match(const struct port_entry *entry, const struct cm_device *device,
                           const union address *address)
{
    if (entry->wildcard ? !device_is_on_host(device, entry->host) : entry->device != device->index)
        return MATCH_NONE;
    if (entry->family == AF_IB)
        return MATCH_ADDRESS;
    union ibv_gid gid = address_gid(address);
    if (!address_size(address) || (entry->family != address->any.sa_family && entry->one_family))
        return MATCH_DEVICE;
    return entry->wildcard || gid_equal(&entry->address, &gid) ? MATCH_ADDRESS : MATCH_DEVICE;
}

bool port_find_listener(struct cm *cm, uint64_t service_id, const struct cm_device *device,
                        const union address *address, struct peer *found)
{
    enum port_match best = MATCH_NONE;
    struct port_entry entry;
    for (off_t at = offset_of(service_id); at >= 0 && read_entry(cm, at, &entry); at += PLANE) {
        enum port_match match = entry.listening ? port_match(&entry, device, address) : MATCH_NONE;
        if (match > best && is_live(cm, &entry)) {
            best = match;
            *found = (struct peer){entry.slot, entry.generation};
        }
    }
    return best != MATCH_NONE;
}
