/* Where the fields of IPoIB, IP, TCP and UDP headers lie. Packets may have any alignment. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    GRH_SIZE = 40,
    GRH_SOURCE_GID = 8,
    GRH_SOURCE_IPV4 = 32, /* RoCE v2 over IPv4 puts an IP header in the second half */

    FRAME_HEADER_SIZE = 4,
    FRAME_CREDIT = 0x0000, /* connected mode only; the reserved field holds the count */
    FRAME_IPV4 = 0x0800,
    FRAME_IPV6 = 0x86dd,

    IP_MAX_LENGTH = 65535,

    IPV4_SIZE = 20,
    IPV4_LENGTH = 2,
    IPV4_ID = 4,
    IPV4_FRAGMENT = 6,
    IPV4_PROTOCOL = 9,
    IPV4_CHECKSUM = 10,
    IPV4_SOURCE = 12,
    IPV4_FRAGMENT_MASK = 0x3fff, /* "more fragments" and the offset */

    IPV6_SIZE = 40,
    IPV6_LENGTH = 4,
    IPV6_PROTOCOL = 6,
    IPV6_SOURCE = 8,

    PORTS_SIZE = 4,

    TCP_SIZE = 20,
    TCP_MAX_HEADER = 60,
    TCP_SEQUENCE = 4,
    TCP_ACK_NUMBER = 8,
    TCP_DATA_OFFSET = 12,
    TCP_FLAGS = 13,
    TCP_WINDOW = 14,
    TCP_CHECKSUM = 16,
    TCP_URGENT = 18,

    TCP_FIN = 0x01,
    TCP_SYN = 0x02,
    TCP_RST = 0x04,
    TCP_PSH = 0x08,
    TCP_URG = 0x20,
    TCP_CWR = 0x80,

    UDP_SIZE = 8,
    UDP_DESTINATION = 2,
    UDP_LENGTH = 4,
    UDP_CHECKSUM = 6,

    DHCP_SERVER_PORT = 67,
    DHCP_CLIENT_PORT = 68,
};

/* What TUN puts before each packet: struct virtio_net_hdr, in host order. */
struct offload_header {
    uint8_t flags;
    uint8_t kind;
    uint16_t headers_size;
    uint16_t segment_size;
    uint16_t checksum_start;
    uint16_t checksum_offset;
};

enum {
    OFFLOAD_NEEDS_CHECKSUM = 1,
    OFFLOAD_CHECKSUM_VALID = 2,

    OFFLOAD_NONE = 0,
    OFFLOAD_TCPV4 = 1,
    OFFLOAD_TCPV6 = 4,
    OFFLOAD_UDP = 5,
    OFFLOAD_ECN = 0x80,
};

static inline uint16_t load16(const uint8_t *at)
{
    return at[0] << 8 | at[1];
}

static inline uint32_t load32(const uint8_t *at)
{
    return (uint32_t)load16(at) << 16 | load16(at + 2);
}

static inline void store16(uint8_t *at, uint16_t value)
{
    at[0] = value >> 8;
    at[1] = value;
}

static inline void store32(uint8_t *at, uint32_t value)
{
    store16(at, value >> 16);
    store16(at + 2, value);
}

static inline bool is_ipv4(const uint8_t *ip)
{
    return ip[0] >> 4 == 4;
}

static inline bool is_ipv6(const uint8_t *ip)
{
    return ip[0] >> 4 == 6;
}

/* The functions from here on need the first 20 bytes of IPv4, or the first 40 of IPv6. */

static inline size_t ip_header_size(const uint8_t *ip)
{
    return is_ipv4(ip) ? (ip[0] & 0x0f) * 4 : IPV6_SIZE;
}

static inline size_t ip_length(const uint8_t *ip)
{
    return is_ipv4(ip) ? load16(ip + IPV4_LENGTH) : IPV6_SIZE + load16(ip + IPV6_LENGTH);
}

static inline uint8_t ip_protocol(const uint8_t *ip)
{
    return ip[is_ipv4(ip) ? IPV4_PROTOCOL : IPV6_PROTOCOL];
}

static inline bool ip_is_fragment(const uint8_t *ip)
{
    return is_ipv4(ip) && load16(ip + IPV4_FRAGMENT) & IPV4_FRAGMENT_MASK;
}

static inline size_t ip_address_size(const uint8_t *ip)
{
    return is_ipv4(ip) ? 4 : 16;
}

static inline const uint8_t *ip_source(const uint8_t *ip)
{
    return ip + (is_ipv4(ip) ? IPV4_SOURCE : IPV6_SOURCE);
}

static inline const uint8_t *ip_destination(const uint8_t *ip)
{
    return ip_source(ip) + ip_address_size(ip);
}

/* Whether `length` bytes hold a whole IPv4 or IPv6 header. */
static inline bool ip_header_fits(const uint8_t *ip, size_t length)
{
    if (length < IPV4_SIZE || !(is_ipv4(ip) || is_ipv6(ip)))
        return false;
    return ip_header_size(ip) >= IPV4_SIZE && ip_header_size(ip) <= length;
}

static inline bool is_udp_to(const uint8_t *ip, size_t length, uint16_t port)
{
    size_t header = ip_header_size(ip);
    return ip_protocol(ip) == IPPROTO_UDP && !ip_is_fragment(ip) && length >= header + UDP_SIZE &&
           load16(ip + header + UDP_DESTINATION) == port;
}

static inline size_t tcp_header_size(const uint8_t *tcp)
{
    return (tcp[TCP_DATA_OFFSET] >> 4) * 4;
}
