/* Socket addresses of the three families, and the devices that have them. */
#include "cm.h"

#include <endian.h>
#include <ifaddrs.h>

/* 0 for a family that rdma_cm does not know. */
size_t address_size(const union address *address)
{
    switch (address->any.sa_family) {
    case AF_INET:
        return sizeof address->v4;
    case AF_INET6:
        return sizeof address->v6;
    case AF_IB:
        return sizeof address->ib;
    default:
        return 0;
    }
}

/* Any address fits in a GID: IPv4 is mapped into IPv6. */
union ibv_gid address_gid(const union address *address)
{
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};
    if (address->any.sa_family == AF_INET)
        memcpy(gid.raw + 12, &address->v4.sin_addr, sizeof address->v4.sin_addr);
    else if (address->any.sa_family == AF_INET6)
        memcpy(&gid, &address->v6.sin6_addr, sizeof gid);
    else
        memcpy(&gid, &address->ib.sib_addr, sizeof gid);
    return gid;
}

void address_set_gid(union address *address, const union ibv_gid *gid)
{
    if (address->any.sa_family == AF_INET)
        memcpy(&address->v4.sin_addr, gid->raw + 12, sizeof address->v4.sin_addr);
    else if (address->any.sa_family == AF_INET6)
        memcpy(&address->v6.sin6_addr, gid, sizeof *gid);
    else
        memcpy(&address->ib.sib_addr, gid, sizeof *gid);
}

/* IPv6 has its port where IPv4 does. */
uint16_t address_port(const union address *address)
{
    if (address->any.sa_family == AF_IB)
        return be64toh(address->ib.sib_sid & address->ib.sib_sid_mask);
    return be16toh(address->v4.sin_port);
}

void address_set_port(union address *address, uint16_t port)
{
    if (address->any.sa_family == AF_IB) {
        address->ib.sib_sid = htobe64((be64toh(address->ib.sib_sid) & RDMA_IB_IP_PS_MASK) | port);
        address->ib.sib_sid_mask = UINT64_MAX;
    } else {
        address->v4.sin_port = htobe16(port);
    }
}

/* For rdma_cm a loopback address is a wildcard too: it names no device. */
bool address_is_wildcard(const union address *address)
{
    union ibv_gid gid = address_gid(address);
    if (address->any.sa_family == AF_INET)
        return !address->v4.sin_addr.s_addr || gid.raw[12] == IN_LOOPBACKNET;
    return !gid.global.subnet_prefix && be64toh(gid.global.interface_id) <= 1;
}

bool address_is_link_local(const union address *address)
{
    return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

/* Whether an interface has it, with or without RDMA. */
bool address_is_the_machines(const union address *address)
{
    struct ifaddrs *all;
    if (getifaddrs(&all))
        return false;
    union ibv_gid wanted = address_gid(address);
    bool found = false;
    for (struct ifaddrs *each = all; each && !found; each = each->ifa_next) {
        if (!each->ifa_addr || each->ifa_addr->sa_family != address->any.sa_family)
            continue;
        union address copy;
        memcpy(&copy, each->ifa_addr, address_size(address));
        union ibv_gid gid = address_gid(&copy);
        found = gid_equal(&gid, &wanted);
    }
    freeifaddrs(all);
    return found;
}

uint64_t address_service_id(const union address *address, enum rdma_port_space space)
{
    if (address->any.sa_family == AF_IB)
        return be64toh(address->ib.sib_sid);
    return (uint64_t)space << 16 | address_port(address);
}

/* Or -1. */
int device_gid_index(const struct cm_device *device, const union ibv_gid *gid)
{
    for (int index = 0; index < GID_TABLE && !gid_is_empty(gid); index++)
        if (gid_equal(&device->settings.gids[index], gid))
            return index;
    return -1;
}

/* Or -1. Full membership of the partition is preferred. */
int device_pkey_index(const struct cm_device *device, uint16_t pkey)
{
    int found = -1;
    for (int index = 0; index < PKEY_TABLE && pkey & ~FULL_MEMBERSHIP; index++) {
        if (device->settings.pkeys[index] == (pkey | FULL_MEMBERSHIP))
            return index;
        if (device->settings.pkeys[index] == (pkey & ~FULL_MEMBERSHIP))
            found = index;
    }
    return found;
}

/* Whether they can talk in a partition: two limited members cannot. */
bool devices_share(const struct cm_device *a, const struct cm_device *b, uint16_t pkey)
{
    int in_a = device_pkey_index(a, pkey), in_b = device_pkey_index(b, pkey);
    return in_a >= 0 && in_b >= 0 &&
           (a->settings.pkeys[in_a] | b->settings.pkeys[in_b]) & FULL_MEMBERSHIP;
}

static bool has_address(const struct cm_device *device, const union address *address)
{
    union ibv_gid wanted = address_gid(address), own;
    if (address->any.sa_family == AF_IB)
        return device->settings.infiniband && device_gid_index(device, &wanted) >= 0;
    if (gid_is_ipv4(&wanted) != (address->any.sa_family == AF_INET))
        return false;
    for (unsigned index = 0; index < GID_TABLE; index++)
        if (port_address(&device->settings, device->index, index, &own) && gid_equal(&own, &wanted))
            return true;
    return false;
}

/* On any host. */
struct cm_device *device_with_address(struct cm *cm, const union address *address)
{
    for (unsigned index = 0; index < cm->device_count; index++)
        if (has_address(&cm->devices[index], address))
            return &cm->devices[index];
    return NULL;
}

/* The device at one end of a path. */
struct cm_device *device_at(struct cm *cm, uint16_t lid, const union ibv_gid *gid)
{
    for (struct cm_device *device = cm->devices; device < cm->devices + cm->device_count; device++)
        if (device->settings.infiniband ? lid && device->settings.lid == lid
                                        : device_gid_index(device, gid) >= 0)
            return device;
    return NULL;
}

/* An address of the device's from which to reach `peer`. A subnet is a /24 or a /64. */
bool device_address_near(const struct cm_device *device, const union address *peer,
                         bool same_subnet, union ibv_gid *out)
{
    union ibv_gid far = address_gid(peer);
    if (peer->any.sa_family == AF_IB) {
        *out = device->settings.gids[0];
        return device->settings.infiniband &&
               device_pkey_index(device, be16toh(peer->ib.sib_pkey)) >= 0;
    }
    bool ipv4 = peer->any.sa_family == AF_INET;
    for (unsigned index = 0; index < GID_TABLE; index++)
        if (port_address(&device->settings, device->index, index, out) &&
            gid_is_ipv4(out) == ipv4 && (!same_subnet || !memcmp(out, &far, ipv4 ? 15 : 8)))
            return true;
    return false;
}
