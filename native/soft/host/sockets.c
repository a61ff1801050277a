/* The socket calls that take or return an address. */
#include "host.h"

#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/uio.h>

/* Programs would find the kernel's RDMA devices through this, and librdmacm its device node. */
INTERPOSE(int, socket, int domain, int type, int protocol)
{
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA && host_fabric_path())
        return minus_one_with_errno(EPROTONOSUPPORT);
    return REAL(socket)(domain, type, protocol);
}

INTERPOSE(int, setsockopt, int socket, int level, int option, const void *value, socklen_t length)
{
    if (level == SOL_SOCKET && option == SO_BINDTODEVICE && value) {
        char name[IFNAMSIZ] = "";
        struct host_device device;
        memcpy(name, value, MIN(length, sizeof name - 1));
        if (host_find_netdev(name, 0, &device))
            return REAL(setsockopt)(socket, level, option, "lo", sizeof "lo");
    }
    return REAL(setsockopt)(socket, level, option, value, length);
}

/* Calls that return an address. */

#define LIST(...) __VA_ARGS__
#define WITH_ADDRESS(name, parameters, arguments)                                                  \
    INTERPOSE(int, name, int socket, struct sockaddr *address, socklen_t *length LIST parameters)  \
    {                                                                                              \
        socklen_t room = address && length ? *length : 0;                                          \
        int result = REAL(name)(socket, address, length LIST arguments);                           \
        if (result >= 0 && room)                                                                   \
            address_from_loopback(address, MIN(room, *length));                                    \
        return result;                                                                             \
    }

// clang-format off
WITH_ADDRESS(getsockname, (), ())
WITH_ADDRESS(getpeername, (), ())
WITH_ADDRESS(accept, (), ())
WITH_ADDRESS(accept4, (, int flags), (, flags))
// clang-format on

/* Calls that take an address. */

static socklen_t length_of(const union socket_address *address)
{
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

static void set_option(int socket, int level, int option, int value)
{
    REAL(setsockopt)(socket, level, option, &value, sizeof value);
}

static bool has_wildcard_address(int socket, in_port_t *port)
{
    union socket_address own = {0};
    REAL(getsockname)(socket, &own.any, &(socklen_t){sizeof own});
    *port = own.v4.sin_port;
    return own.any.sa_family == AF_INET ? !own.v4.sin_addr.s_addr
                                        : IN6_IS_ADDR_UNSPECIFIED(&own.v6.sin6_addr);
}

static enum address_kind translate(int socket, const struct sockaddr *address, socklen_t length,
                                   struct translation *to)
{
    enum address_kind kind = address_to_loopback(socket, address, length, to);
    if ((kind == ADDRESS_LOCAL || kind == ADDRESS_REMOTE) && to->native_ipv6)
        set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, false);
    return kind;
}

INTERPOSE(int, bind, int socket, const struct sockaddr *address, socklen_t length)
{
    struct translation to;
    switch (translate(socket, address, length, &to)) {
    case ADDRESS_OTHER:
        return REAL(bind)(socket, address, length);
    case ADDRESS_LOCAL:
        return REAL(bind)(socket, &to.address.any, length_of(&to.address));
    default:
        return minus_one_with_errno(EADDRNOTAVAIL);
    }
}

INTERPOSE(int, connect, int socket, const struct sockaddr *address, socklen_t length)
{
    struct translation to;
    enum address_kind kind = translate(socket, address, length, &to);
    if (kind == ADDRESS_OTHER)
        return REAL(connect)(socket, address, length);
    if (kind == ADDRESS_UNASSIGNED)
        return minus_one_with_errno(EHOSTUNREACH);
    in_port_t port;
    if (has_wildcard_address(socket, &port) && !port) { /* Else the source would be 127.0.0.1. */
        set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, true);
        REAL(bind)(socket, &to.source.any, length_of(&to.source));
    }
    return REAL(connect)(socket, &to.address.any, length_of(&to.address));
}

static bool is_netlink_request(int socket, const struct msghdr *message)
{
    return message->msg_iovlen == 1 &&
           netlink_intercept(socket, message->msg_iov->iov_base, message->msg_iov->iov_len);
}

INTERPOSE(ssize_t, sendmsg, int socket, const struct msghdr *message, int flags)
{
    if (!message)
        return REAL(sendmsg)(socket, message, flags);
    if (is_netlink_request(socket, message))
        return message->msg_iov->iov_len;
    struct translation to;
    enum address_kind kind = translate(socket, message->msg_name, message->msg_namelen, &to);
    if (kind == ADDRESS_OTHER)
        return REAL(sendmsg)(socket, message, flags);
    if (kind == ADDRESS_UNASSIGNED)
        return minus_one_with_errno(EHOSTUNREACH);

    struct msghdr changed = *message;
    changed.msg_name = &to.address;
    changed.msg_namelen = length_of(&to.address);
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(struct in_pktinfo))];
    } control = {{CMSG_LEN(sizeof(struct in_pktinfo)), IPPROTO_IP, IP_PKTINFO}};
    in_port_t port;
    if (!changed.msg_controllen && has_wildcard_address(socket, &port)) {
        struct in_pktinfo info = {.ipi_spec_dst.s_addr = to.source.any.sa_family == AF_INET
                                                             ? to.source.v4.sin_addr.s_addr
                                                             : to.source.v6.sin6_addr.s6_addr32[3]};
        memcpy(control.bytes + CMSG_LEN(0), &info, sizeof info);
        changed.msg_control = &control;
        changed.msg_controllen = sizeof control;
    }
    return REAL(sendmsg)(socket, &changed, flags);
}

static bool is_other(int socket, const struct sockaddr *address, socklen_t length)
{
    return address_to_loopback(socket, address, length, &(struct translation){0}) == ADDRESS_OTHER;
}

INTERPOSE(ssize_t, sendto, int socket, const void *data, size_t size, int flags,
          const struct sockaddr *address, socklen_t length)
{
    if (netlink_intercept(socket, data, size))
        return size;
    if (is_other(socket, address, length))
        return REAL(sendto)(socket, data, size, flags, address, length);
    struct iovec part = {(void *)data, size};
    struct msghdr message = {(void *)address, length, .msg_iov = &part, .msg_iovlen = 1};
    return interposed_sendmsg(socket, &message, flags);
}

INTERPOSE(ssize_t, send, int socket, const void *data, size_t size, int flags)
{
    return netlink_intercept(socket, data, size) ? (ssize_t)size
                                                 : REAL(send)(socket, data, size, flags);
}

INTERPOSE(int, sendmmsg, int socket, struct mmsghdr *messages, unsigned count, int flags)
{
    unsigned others = 0, sent = 0;
    while (others < count && is_other(socket, messages[others].msg_hdr.msg_name,
                                      messages[others].msg_hdr.msg_namelen))
        others++;
    if (others == count)
        return REAL(sendmmsg)(socket, messages, count, flags);
    for (ssize_t size; sent < count; messages[sent++].msg_len = size)
        if ((size = interposed_sendmsg(socket, &messages[sent].msg_hdr, flags)) < 0)
            return sent ? (int)sent : -1;
    return sent;
}

/* Calls that receive. */

INTERPOSE(ssize_t, recv, int socket, void *data, size_t size, int flags);

/* Puts the reply in the place of a netlink token. Returns what the receiving call is to return. */
static ssize_t expand_token(int socket, void *data, size_t size, int flags, ssize_t received)
{
    if (received != NETLINK_TOKEN_BYTES)
        return received;
    _Alignas(struct nlmsghdr) char token[NETLINK_TOKEN_BYTES], reply[NETLINK_REPLY_BYTES];
    if (data && size >= sizeof token)
        memcpy(token, data, sizeof token);
    else if (!(flags & MSG_PEEK) || /* A program asks for the size with no buffer. */
             REAL(recv)(socket, token, sizeof token, MSG_PEEK | MSG_DONTWAIT) != sizeof token)
        return received;
    size_t length = netlink_reply(socket, token, reply);
    if (!length)
        return received;
    if (data)
        memcpy(data, reply, MIN(size, length));
    return flags & MSG_TRUNC ? length : MIN(size, length);
}

ssize_t interposed_recv(int socket, void *data, size_t size, int flags)
{
    return expand_token(socket, data, size, flags, REAL(recv)(socket, data, size, flags));
}

static ssize_t finish_recvfrom(int socket, void *data, size_t size, int flags, ssize_t received,
                               struct sockaddr *address, socklen_t room, const socklen_t *length)
{
    if (received >= 0 && room)
        address_from_loopback(address, MIN(room, *length));
    return expand_token(socket, data, size, flags, received);
}

INTERPOSE(ssize_t, recvfrom, int socket, void *data, size_t size, int flags,
          struct sockaddr *address, socklen_t *length)
{
    socklen_t room = address && length ? *length : 0;
    ssize_t received = REAL(recvfrom)(socket, data, size, flags, address, length);
    return finish_recvfrom(socket, data, size, flags, received, address, room, length);
}

INTERPOSE(ssize_t, __recvfrom_chk, int socket, void *data, size_t size, size_t capacity, int flags,
          struct sockaddr *address, socklen_t *length)
{
    socklen_t room = address && length ? *length : 0;
    ssize_t received = REAL(__recvfrom_chk)(socket, data, size, capacity, flags, address, length);
    return finish_recvfrom(socket, data, size, flags, received, address, room, length);
}

INTERPOSE(ssize_t, __recv_chk, int socket, void *data, size_t size, size_t capacity, int flags)
{
    ssize_t received = REAL(__recv_chk)(socket, data, size, capacity, flags);
    return expand_token(socket, data, size, flags, received);
}

INTERPOSE(ssize_t, recvmsg, int socket, struct msghdr *message, int flags)
{
    socklen_t room = message ? message->msg_namelen : 0;
    ssize_t received = REAL(recvmsg)(socket, message, flags);
    if (received < 0)
        return received;
    address_from_loopback(message->msg_name, MIN(room, message->msg_namelen));
    if (message->msg_iovlen != 1)
        return received;
    return expand_token(socket, message->msg_iov->iov_base, message->msg_iov->iov_len, flags,
                        received);
}

INTERPOSE(int, recvmmsg, int socket, struct mmsghdr *messages, unsigned count, int flags,
          struct timespec *timeout)
{
    socklen_t room[UIO_MAXIOV];
    count = MIN(count, UIO_MAXIOV);
    for (unsigned i = 0; i < count; i++)
        room[i] = messages[i].msg_hdr.msg_namelen;
    int received = REAL(recvmmsg)(socket, messages, count, flags, timeout);
    for (int i = 0; i < received; i++) {
        struct msghdr *message = &messages[i].msg_hdr;
        address_from_loopback(message->msg_name, MIN(room[i], message->msg_namelen));
    }
    return received;
}
