/* Which fabric this process is on, and the devices that it sees there. */
#include "host.h"

#include <net/if_arp.h>
#include <stdio.h>
#include <sys/mman.h>

enum { ROCE_HEADER_ROOM = 104, IPOIB_HEADER = 4, MAC_BYTES = 6 };

const char *host_fabric_path(void)
{
    const char *path = getenv(FABRIC_VARIABLE);
    return path && *path ? path : NULL;
}

/* A read-only mapping, or NULL. It keeps no descriptor, which a program might close or count. If
 * the variable changes, the new fabric is mapped over the old, so no reader is left without one. */
const struct shared_fabric *host_fabric(void)
{
    static struct shared_fabric *_Atomic mapping;
    static _Atomic uint64_t mapped_path;
    const char *path = host_fabric_path();
    if (!path)
        return NULL;
    uint64_t hash = hash_bytes(HASH_SEED, path, strlen(path));
    if (hash == atomic_load(&mapped_path))
        return atomic_load(&mapping);

    int error = errno;
    struct shared_fabric *before = atomic_load(&mapping), *fresh = fabric_map_to_read(path, before);
    errno = error;
    if (!fresh)
        return NULL;
    if (!atomic_compare_exchange_strong(&mapping, &before, fresh))
        munmap(fresh, sizeof *fresh);
    atomic_store(&mapped_path, hash);
    return atomic_load(&mapping);
}

static void describe_netdev(struct host_device *device)
{
    const struct port_settings *settings = device->settings;
    __typeof__(device->netdev) *netdev = &device->netdev;
    snprintf(netdev->name, sizeof netdev->name, settings->infiniband ? "softib%u" : "softeth%u",
             device->number % MAX_PORTS);
    netdev->index = port_ifindex(device->port);
    netdev->flags = IFF_UP | IFF_BROADCAST | IFF_MULTICAST | (settings->active ? IFF_RUNNING : 0);
    if (settings->infiniband) { /* As in IPoIB: a QP number, then the GID. */
        netdev->type = ARPHRD_INFINIBAND;
        netdev->mtu = settings->mtu - IPOIB_HEADER;
        netdev->address_length = MAX_LINK_ADDRESS;
        memcpy(put_be(netdev->address, 0, 4), &settings->gids[0], sizeof settings->gids[0]);
    } else { /* The MAC address of which the GUID is the EUI-64. */
        netdev->type = ARPHRD_ETHER;
        netdev->mtu = settings->mtu + ROCE_HEADER_ROOM;
        netdev->address_length = MAC_BYTES;
        put_be(put_be(netdev->address, settings->guid >> 40, 3), settings->guid, 3);
    }
}

/* `device` is zeroed at first. A device that has been removed is skipped, and keeps its number. */
bool host_next_device(const struct shared_fabric *shared, struct host_device *device)
{
    unsigned step = device->settings != NULL, number = device->number + step;
    for (unsigned port = device->port + step; shared && port < port_count(shared); port++) {
        const struct port_settings *settings = port_peek(shared, port);
        if (!port_is_visible(shared, settings))
            continue;
        if (!settings->removed) {
            *device = (struct host_device){.number = number, .port = port, .settings = settings};
            describe_netdev(device);
            return true;
        }
        number++;
    }
    return false;
}

/* By name, or by index if `name` is NULL. */
bool host_find_netdev(const char *name, unsigned index, struct host_device *found)
{
    if (name ? strncmp(name, "soft", 4) != 0 : index - port_ifindex(0) >= MAX_PORTS)
        return false;
    const struct shared_fabric *shared = host_fabric();
    EACH_DEVICE (device, shared)
        if (name ? !strncmp(name, device.netdev.name, IFNAMSIZ) : index == device.netdev.index) {
            *found = device;
            return true;
        }
    return false;
}
