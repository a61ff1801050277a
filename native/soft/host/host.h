/* The fabric as a host sees it: files in /dev and /sys, network interfaces, and IP addresses.
 *
 * It needs no privilege, because it is all made by replacing functions of the C library. They pass
 * on whatever does not concern the fabric in IBPY_SOFT_FABRIC. They may be called from a signal
 * handler or after a fork, so they take no locks.
 */
#pragma once

#include "../fabric.h"
#include "../packet.h"
#include "libc.h"

#include <net/if.h>
#include <netinet/in.h>

enum { IPV4_PREFIX = 24, IPV6_PREFIX = 64, MAX_LINK_ADDRESS = 20 };

/* A device that this process sees, with its network interface. */
struct host_device {
    unsigned number; /* As in soft0. */
    unsigned port;
    const struct port_settings *settings;
    struct {
        char name[IFNAMSIZ];
        unsigned index, flags, mtu, type, address_length;
        uint8_t address[MAX_LINK_ADDRESS];
    } netdev;
};

#define EACH_DEVICE(device, shared)                                                                \
    for (struct host_device device = {0}; host_next_device(shared, &device);)

#define EACH_ADDRESS(address, device)                                                              \
    for (unsigned entry = 0; entry < GID_TABLE; entry++)                                           \
        if (port_address((device)->settings, (device)->port, entry, &address))

static inline bool gid_is_link_local(const union ibv_gid *gid)
{
    return IN6_IS_ADDR_LINKLOCAL((const struct in6_addr *)gid);
}

static inline in_addr_t gid_to_ipv4(const union ibv_gid *gid)
{
    in_addr_t address;
    memcpy(&address, gid->raw + 12, sizeof address);
    return address;
}

static inline union ibv_gid gid_from_ipv4(in_addr_t address)
{
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};
    memcpy(gid.raw + 12, &address, sizeof address);
    return gid;
}

static inline in_addr_t ipv4_netmask(void)
{
    return htonl(~0u << (32 - IPV4_PREFIX));
}

/* ../cm/channel.c */
int cm_open(int flags);

/* view.c */
const char *host_fabric_path(void);
const struct shared_fabric *host_fabric(void);
bool host_next_device(const struct shared_fabric *shared, struct host_device *device);
bool host_find_netdev(const char *name, unsigned index, struct host_device *device);

/* sysfs.c */
#define PLACEHOLDER "placeholder"
enum { MAX_ATTRIBUTE = 128 };

int sysfs_populate(int root, const struct shared_fabric *shared);
int sysfs_read(const char *path, char value[MAX_ATTRIBUTE]);

/* tree.c */
#define INTERFACES "/sys/class/net"

int tree_interface_list(char path[PATH_MAX]);
int tree_root(char path[PATH_MAX]);
int tree_fill(int file, int flags);

/* interfaces.c */
unsigned interfaces_index_for_program(unsigned port);
int ioctl_on_real_interfaces(int socket, unsigned long command, void *argument);

/* routes.c */
const struct shared_fabric *host_fabric_if_in_its_namespace(void);
void routes_record_machine(struct shared_fabric *shared);
bool routes_are_own(int socket, in_addr_t address, bool assigned);

/* addresses.c */
union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

struct translation {
    union socket_address address;
    union socket_address source; /* What a socket with no address of its own is to send from. */
    bool native_ipv6;            /* An IPv6 address has become an IPv4-mapped one. */
};

enum address_kind { ADDRESS_OTHER, ADDRESS_LOCAL, ADDRESS_REMOTE, ADDRESS_UNASSIGNED };

in_addr_t address_on_loopback(const struct shared_fabric *shared, unsigned port, unsigned entry);
enum address_kind address_to_loopback(int socket, const struct sockaddr *address, socklen_t length,
                                      struct translation *out);
void address_from_loopback(struct sockaddr *address, socklen_t length);

/* netlink.c */
enum { NETLINK_TOKEN_BYTES = 36, NETLINK_REPLY_BYTES = 1024 };

bool netlink_intercept(int socket, const void *request, size_t length);
size_t netlink_reply(int socket, const void *token, void *reply);
