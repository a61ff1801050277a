/* rtnetlink requests that name one of the fabric's interfaces, as `ip address show softeth0` makes.
 * A request for all interfaces is left to the kernel, so tools that configure them see no others.
 *
 * In the request's place the kernel is sent a no-op, whose acknowledgement quotes its header. That
 * token makes the socket readable and says what was asked, so no state is kept here. The call that
 * receives the token returns the reply instead.
 */
#include "host.h"

#include <linux/rtnetlink.h>
#include <sys/socket.h>

enum { TOKEN_MAGIC = 0xb1, OPERSTATE_DOWN = 2, OPERSTATE_UP = 6, FLAG_LOWER_UP = 1 << 16 };

/* Travels in the no-op's nlmsg_pid, which the kernel does not look at. */
struct question {
    uint8_t magic, family, port;
    bool for_addresses : 1, wants_ack : 1;
};

struct token {
    struct nlmsghdr header;
    struct nlmsgerr acknowledgement;
};

_Static_assert(sizeof(struct token) == NETLINK_TOKEN_BYTES && sizeof(struct question) == 4, "");

static bool is_rtnetlink(int socket)
{
    int domain = -1, protocol = -1;
    getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){sizeof domain});
    getsockopt(socket, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol});
    return domain == AF_NETLINK && protocol == NETLINK_ROUTE;
}

static bool find_link(const char *body, size_t length, struct host_device *device)
{
    struct ifinfomsg link;
    struct rtattr attribute;
    if (length < sizeof link)
        return false;
    memcpy(&link, body, sizeof link);
    for (size_t at = sizeof link; !link.ifi_index && at + sizeof attribute <= length;
         at += RTA_ALIGN(attribute.rta_len)) {
        memcpy(&attribute, body + at, sizeof attribute);
        if (attribute.rta_len < sizeof attribute || attribute.rta_len > length - at)
            return false;
        if (attribute.rta_type == IFLA_IFNAME) {
            char name[IFNAMSIZ] = "";
            memcpy(name, body + at + sizeof attribute,
                   MIN(attribute.rta_len - sizeof attribute, sizeof name - 1));
            return host_find_netdev(name, 0, device);
        }
    }
    return host_find_netdev(NULL, link.ifi_index, device);
}

/* Returns true if it has sent a token for the request. It sees all that a program sends. */
bool netlink_intercept(int socket, const void *request, size_t length)
{
    struct nlmsghdr header;
    struct ifaddrmsg filter;
    if (!request || length < sizeof header + sizeof filter)
        return false;
    memcpy(&header, request, sizeof header);
    if (header.nlmsg_len > length || header.nlmsg_len < sizeof header + sizeof filter)
        return false;
    const char *body = (const char *)request + sizeof header;
    memcpy(&filter, body, sizeof filter);

    struct host_device device;
    bool dump = header.nlmsg_flags & NLM_F_DUMP;
    bool ours =
        dump ? header.nlmsg_type == RTM_GETADDR && host_find_netdev(NULL, filter.ifa_index, &device)
             : header.nlmsg_type == RTM_GETLINK &&
                   find_link(body, header.nlmsg_len - sizeof header, &device);
    if (!ours || !is_rtnetlink(socket))
        return false;
    struct question question = {
        TOKEN_MAGIC, filter.ifa_family, device.port, dump, header.nlmsg_flags & NLM_F_ACK,
    };
    struct nlmsghdr no_op = {sizeof no_op, NLMSG_NOOP, NLM_F_REQUEST | NLM_F_ACK, header.nlmsg_seq,
                             0};
    memcpy(&no_op.nlmsg_pid, &question, sizeof question);
    return send(socket, &no_op, sizeof no_op, 0) >= 0;
}

struct reply {
    char *end;
    struct nlmsghdr *message; /* The one that is being written. */
    const struct nlmsghdr *token;
};

static void append(struct reply *reply, const void *data, size_t length)
{
    memset(reply->end, 0, NLMSG_ALIGN(length));
    memcpy(reply->end, data, length);
    reply->end += NLMSG_ALIGN(length);
    reply->message->nlmsg_len = reply->end - (char *)reply->message;
}

static void begin(struct reply *reply, unsigned type, unsigned flags, const void *body, size_t size)
{
    struct nlmsghdr header = {0, type, flags, reply->token->nlmsg_seq, reply->token->nlmsg_pid};
    reply->message = (struct nlmsghdr *)reply->end;
    append(reply, &header, sizeof header);
    append(reply, body, size);
}

static void add(struct reply *reply, unsigned type, const void *data, size_t length)
{
    append(reply, &(struct rtattr){RTA_LENGTH(length), type}, sizeof(struct rtattr));
    append(reply, data, length);
}

static void describe_link(struct reply *reply, const struct host_device *device)
{
    bool up = device->netdev.flags & IFF_RUNNING;
    struct ifinfomsg link = {
        .ifi_type = device->netdev.type,
        .ifi_index = device->netdev.index,
        .ifi_flags = device->netdev.flags | (up ? FLAG_LOWER_UP : 0),
    };
    begin(reply, RTM_NEWLINK, 0, &link, sizeof link);
    add(reply, IFLA_IFNAME, device->netdev.name, strlen(device->netdev.name) + 1);
    add(reply, IFLA_MTU, &device->netdev.mtu, sizeof device->netdev.mtu);
    add(reply, IFLA_TXQLEN, &(uint32_t){0}, sizeof(uint32_t));
    add(reply, IFLA_OPERSTATE, &(uint8_t){up ? OPERSTATE_UP : OPERSTATE_DOWN}, 1);
    add(reply, IFLA_ADDRESS, device->netdev.address, device->netdev.address_length);
}

static void describe_addresses(struct reply *reply, const struct host_device *device, int family)
{
    union ibv_gid ip;
    EACH_ADDRESS (ip, device) {
        if (gid_is_ipv4(&ip) != (family == AF_INET))
            continue;
        struct ifaddrmsg address = {
            .ifa_family = family,
            .ifa_prefixlen = family == AF_INET ? IPV4_PREFIX : IPV6_PREFIX,
            .ifa_flags = IFA_F_PERMANENT,
            .ifa_scope = gid_is_link_local(&ip) ? RT_SCOPE_LINK : RT_SCOPE_UNIVERSE,
            .ifa_index = device->netdev.index,
        };
        size_t length = family == AF_INET ? sizeof(in_addr_t) : sizeof ip;
        begin(reply, RTM_NEWADDR, NLM_F_MULTI, &address, sizeof address);
        add(reply, IFA_ADDRESS, ip.raw + sizeof ip - length, length);
        if (family == AF_INET) {
            add(reply, IFA_LOCAL, ip.raw + sizeof ip - length, length);
            add(reply, IFA_LABEL, device->netdev.name, strlen(device->netdev.name) + 1);
        }
    }
}

/* Returns the length of the reply, or 0 if these NETLINK_TOKEN_BYTES are no token. */
size_t netlink_reply(int socket, const void *bytes, void *out)
{
    struct token token;
    struct question question;
    memcpy(&token, bytes, sizeof token);
    memcpy(&question, &token.acknowledgement.msg.nlmsg_pid, sizeof question);
    if (token.header.nlmsg_type != NLMSG_ERROR ||
        token.acknowledgement.msg.nlmsg_type != NLMSG_NOOP || question.magic != TOKEN_MAGIC ||
        !is_rtnetlink(socket))
        return 0;

    struct reply reply = {.end = out, .token = &token.header};
    struct host_device device;
    if (!host_find_netdev(NULL, port_ifindex(question.port), &device)) {
        token.acknowledgement.error = -ENODEV;
    } else if (question.for_addresses) {
        if (question.family != AF_INET6)
            describe_addresses(&reply, &device, AF_INET);
        if (question.family != AF_INET)
            describe_addresses(&reply, &device, AF_INET6);
        begin(&reply, NLMSG_DONE, NLM_F_MULTI, &(int){0}, sizeof(int));
    } else {
        describe_link(&reply, &device);
    }
    if (token.acknowledgement.error || (question.wants_ack && !question.for_addresses))
        begin(&reply, NLMSG_ERROR, NLM_F_CAPPED, &token.acknowledgement,
              sizeof token.acknowledgement);
    return reply.end - (char *)out;
}
