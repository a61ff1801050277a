/* A fuzz target for the host view: a port's settings, which any process on the fabric can write,
 * and the paths, socket addresses and netlink messages that pass through the replaced functions.
 * `make fuzz ARGS=host` runs it under libFuzzer, and a scenario in host.c on seeded input.
 */
#include "../../../../native/soft/host/host.h"
#include "fuzz.h"

#include <assert.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* On the heap and of the exact size, so that the sanitizer sees any access past its end. */
static void *exactly(const void *data, size_t length)
{
    return memcpy(malloc(length), data, length);
}

static void corrupt_port(struct input *input, struct port_settings *settings)
{
    port_defaults(1, settings);
    for (unsigned changes = byte(input) % 16; changes--;) {
        size_t offset =
            (byte(input) << 8 | byte(input)) % offsetof(struct port_settings, impairment);
        size_t length = byte(input) % 32;
        take(input, (char *)settings + offset, MIN(length, sizeof *settings - offset));
    }
    bool *flags[] = {&settings->infiniband, &settings->active, &settings->failed,
                     &settings->removed};
    for (size_t i = 0; i < LENGTH(flags); i++)
        *(uint8_t *)flags[i] &= 1;
}

static void try_path(struct input *input)
{
    static const char *const starts[] = {
        "/sys/class/infiniband/soft1/ports/1",
        "/sys/class/infiniband/soft1",
        "/sys/class/net/softeth1",
        "/sys/class/net/softib1",
        "/dev/infiniband",
    };
    static const char *const names[] = {
        "/gids",
        "/pkeys",
        "/gid_attrs/ndevs",
        "/counters/port_rcv_data",
        "/node_guid",
        "/address",
        "/state",
        "/0",
        "/1",
        "/63",
        "/uverbs1",
        "/",
        "/.",
        "/ports/..",
        "/mtu",
    };
    char path[1024], value[256];
    char *end = stpcpy(path, starts[byte(input) % LENGTH(starts)]);
    for (unsigned parts = byte(input) % 2 ? byte(input) % 32 : 2; parts--;)
        end = stpcpy(end, names[byte(input) % LENGTH(names)]);
    free(realpath(path, NULL));
    int file = open(path, O_RDONLY);
    if (file < 0)
        return;
    ssize_t length = read(file, value, sizeof value);
    assert(length <= 0 || (value[length - 1] == '\n' && !memchr(value, 0, length)));
    close(file);
}

/* What is turned to loopback is turned back to the same address. */
static void try_address(struct input *input, int socket, const struct port_settings *settings)
{
    union socket_address address;
    take(input, &address, sizeof address);
    unsigned shape = byte(input);
    const union ibv_gid *gid = &settings->gids[shape % GID_TABLE];
    if (shape & 8) {
        address.v6.sin6_family = AF_INET6;
        address.v6.sin6_scope_id = port_ifindex(1);
        memcpy(&address.v6.sin6_addr, gid, sizeof *gid);
    } else if (shape & 16) {
        address.v4.sin_family = AF_INET;
        address.v4.sin_addr.s_addr =
            shape & 32 ? gid_to_ipv4(gid)
                       : address_on_loopback(host_fabric(), byte(input), byte(input) % GID_TABLE);
    }
    size_t length = shape & 64 ? byte(input) % sizeof address : sizeof address;
    struct sockaddr *copy = exactly(&address, length);
    struct translation to;
    enum address_kind kind = address_to_loopback(socket, copy, length, &to);
    address_from_loopback(copy, length);
    free(copy);
    if (kind != ADDRESS_LOCAL && kind != ADDRESS_REMOTE)
        return;
    bool v4 = address.any.sa_family == AF_INET;
    assert((v4 ? *(uint8_t *)&to.address.v4.sin_addr : to.address.v6.sin6_addr.s6_addr[12]) == 127);
    address_from_loopback(&to.address.any, sizeof to.address);
    assert(!memcmp(&to.address, &address, v4 ? 8 : offsetof(struct sockaddr_in6, sin6_scope_id)));
}

/* Only the no-op that stands in for a request reaches the kernel. */
static void try_netlink(struct input *input, int socket)
{
    struct {
        struct nlmsghdr header;
        struct ifinfomsg link;
        struct rtattr attribute;
        char name[24];
    } request;
    take(input, &request, sizeof request);
    unsigned shape = byte(input);
    size_t length = shape & 1 ? byte(input) % sizeof request : sizeof request;
    request.header.nlmsg_len = shape & 2 ? request.header.nlmsg_len % 128 : length;
    request.header.nlmsg_type = shape & 4 ? RTM_GETLINK : RTM_GETADDR;
    request.header.nlmsg_flags &= shape & 4 ? ~NLM_F_DUMP : ~0;
    request.link.ifi_index = shape & 8 ? port_ifindex(1) : 0;
    request.attribute.rta_len %= 64;
    request.attribute.rta_type %= 4;
    if (shape & 16)
        strcpy(request.name, "softeth1");
    void *copy = exactly(&request, length);
    bool answered = netlink_intercept(socket, copy, length);
    free(copy);
    if (!answered)
        return;
    size_t room = shape & 32 ? NETLINK_TOKEN_BYTES + byte(input) : NETLINK_REPLY_BYTES;
    struct nlmsghdr *reply = malloc(room);
    ssize_t size = recv(socket, NULL, 0, MSG_PEEK | MSG_TRUNC);
    assert(recv(socket, reply, room, 0) == MIN(size, (ssize_t)room));
    assert(reply->nlmsg_seq == request.header.nlmsg_seq && reply->nlmsg_type != NLMSG_ERROR);
    free(reply);
}

static void list_interfaces(struct input *input, int socket)
{
    struct ifaddrs *addresses;
    assert(!getifaddrs(&addresses));
    freeifaddrs(addresses);
    struct ifconf list = {.ifc_len = byte(input)};
    int room = list.ifc_len;
    list.ifc_buf = malloc(room);
    assert(!ioctl(socket, SIOCGIFCONF, &list) && list.ifc_len <= room);
    free(list.ifc_buf);
}

int fuzz_host(const uint8_t *data, size_t size)
{
    static struct fabric fabric;
    static int inet, netlink;
    if (!fabric.shared) {
        assert(!fabric_attach(&fabric, host_fabric_path()));
        inet = socket(AF_INET, SOCK_DGRAM, 0);
        netlink = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_ROUTE);
    }
    struct input input = {data, size};
    struct port_settings settings;
    corrupt_port(&input, &settings);
    port_write(&fabric, 1, &settings);
    try_path(&input);
    try_address(&input, inet, &settings);
    try_netlink(&input, netlink);
    list_interfaces(&input, inet);
    return 0;
}
