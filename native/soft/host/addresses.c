/* The fabric's IP addresses, and the loopback addresses that stand for them in sockets.
 *
 * 127.0.0.0/8 is all local and needs no privilege. After the 127 come 13 bits that number the
 * fabric, 3 for the entry in the port's table, and 8 for the port. So two fabrics can listen on the
 * same address and TCP port. An IPv6 address becomes the IPv4-mapped form of such an address.
 */
#include "host.h"

enum { ENTRY_SHIFT = 8, FABRIC_SHIFT = 11 };

_Static_assert(MAX_PORTS == 1 << ENTRY_SHIFT && GID_TABLE == 1 << (FABRIC_SHIFT - ENTRY_SHIFT), "");

static uint32_t loopback_network(const struct shared_fabric *shared)
{
    return IN_LOOPBACKNET << 24 | shared->number % FABRIC_NUMBERS << FABRIC_SHIFT;
}

in_addr_t address_on_loopback(const struct shared_fabric *shared, unsigned port, unsigned entry)
{
    return htonl(loopback_network(shared) | entry << ENTRY_SHIFT | port);
}

/* Copies a socket address if it is a whole one of IP. */
static bool unpack(const struct sockaddr *address, socklen_t length, union socket_address *copy,
                   union ibv_gid *ip)
{
    *copy = (union socket_address){0};
    if (!address || length < sizeof copy->v4)
        return false;
    memcpy(copy, address, MIN(length, sizeof *copy));
    if (copy->any.sa_family == AF_INET)
        *ip = gid_from_ipv4(copy->v4.sin_addr.s_addr);
    else if (copy->any.sa_family == AF_INET6 &&
             length >= offsetof(struct sockaddr_in6, sin6_scope_id))
        memcpy(ip, &copy->v6.sin6_addr, sizeof *ip);
    else
        return false;
    return true;
}

static void set_ip(union socket_address *address, union ibv_gid ip, unsigned scope)
{
    if (address->any.sa_family == AF_INET) {
        address->v4.sin_addr.s_addr = gid_to_ipv4(&ip);
    } else {
        memcpy(&address->v6.sin6_addr, &ip, sizeof ip);
        address->v6.sin6_scope_id = gid_is_link_local(&ip) ? scope : 0;
    }
}

static bool is_loopback(const union ibv_gid *ip)
{
    return gid_is_ipv4(ip) && ip->raw[12] == IN_LOOPBACKNET;
}

static bool find_entry(const struct shared_fabric *shared, unsigned port, const union ibv_gid *ip,
                       unsigned *entry)
{
    const struct port_settings *settings = port_peek(shared, port);
    union ibv_gid held;
    for (*entry = 0; !settings->removed && *entry < GID_TABLE; ++*entry)
        if (port_address(settings, port, *entry, &held) && gid_equal(&held, ip))
            return true;
    return false;
}

/* Linux sends to a local address from that address. To another simulated host, use our own. */
static in_addr_t source_for_remote(const struct shared_fabric *shared, const union ibv_gid *ip)
{
    union ibv_gid own;
    EACH_DEVICE (device, shared)
        EACH_ADDRESS (own, &device)
            if (gid_is_ipv4(&own) == gid_is_ipv4(ip))
                return address_on_loopback(shared, device.port, entry);
    return htonl(INADDR_LOOPBACK);
}

static enum address_kind translate(const struct shared_fabric *shared, const union ibv_gid *ip,
                                   struct translation *out)
{
    unsigned entry;
    for (unsigned port = 0; shared && port < port_count(shared); port++) {
        if (!find_entry(shared, port, ip, &entry))
            continue;
        bool local = port_is_visible(shared, port_peek(shared, port));
        in_addr_t target = address_on_loopback(shared, port, entry);
        out->source = (union socket_address){.any.sa_family = out->address.any.sa_family};
        out->native_ipv6 = !gid_is_ipv4(ip);
        set_ip(&out->address, gid_from_ipv4(target), 0);
        set_ip(&out->source, gid_from_ipv4(local ? target : source_for_remote(shared, ip)), 0);
        return local ? ADDRESS_LOCAL : ADDRESS_REMOTE;
    }
    union ibv_gid network = default_address(0);
    return memcmp(ip, &network, sizeof network - 1) ? ADDRESS_OTHER : ADDRESS_UNASSIGNED;
}

/* Fills `out` for the fabric's LOCAL and REMOTE addresses. The rest of 192.0.2.0/24 is UNASSIGNED,
 * also once the fabric is gone. */
enum address_kind address_to_loopback(int socket, const struct sockaddr *address, socklen_t length,
                                      struct translation *out)
{
    union ibv_gid ip;
    if (!unpack(address, length, &out->address, &ip) || is_loopback(&ip) || !host_fabric_path())
        return ADDRESS_OTHER;
    if (gid_is_link_local(&ip) && out->address.v6.sin6_scope_id - port_ifindex(0) >= MAX_PORTS)
        return ADDRESS_OTHER;
    enum address_kind kind = translate(host_fabric(), &ip, out);
    if (kind != ADDRESS_OTHER && gid_is_ipv4(&ip) &&
        routes_are_own(socket, gid_to_ipv4(&ip), kind != ADDRESS_UNASSIGNED))
        return ADDRESS_OTHER;
    return kind;
}

/* `length` is how much of the address the kernel has written. */
void address_from_loopback(struct sockaddr *address, socklen_t length)
{
    union socket_address copy;
    union ibv_gid ip;
    if (!unpack(address, length, &copy, &ip) || !is_loopback(&ip))
        return;
    uint32_t bits = ntohl(gid_to_ipv4(&ip));
    const struct shared_fabric *shared = ip.raw[13] ? host_fabric() : NULL;
    if (!shared || (bits ^ loopback_network(shared)) >> FABRIC_SHIFT)
        return;
    unsigned port = bits % MAX_PORTS, entry = (bits >> ENTRY_SHIFT) % GID_TABLE;
    if (port >= port_count(shared) || !port_address(port_peek(shared, port), port, entry, &ip) ||
        (copy.any.sa_family == AF_INET && !gid_is_ipv4(&ip)))
        return;
    set_ip(&copy, ip, port_ifindex(port));
    memcpy(address, &copy, MIN(length, sizeof copy));
}
