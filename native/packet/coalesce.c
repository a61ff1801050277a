#include "coalesce.h"

#include <netinet/in.h>
#include <string.h>

#include "checksum.h"

static bool is_tcp(const struct rx_packet *packet)
{
    return ip_protocol(packet->ip) == IPPROTO_TCP;
}

static size_t payload_size(const struct rx_packet *packet)
{
    return packet->length - packet->headers_size;
}

static enum rx_status parse_transport(struct rx_packet *packet, bool verified)
{
    const uint8_t *ip = packet->ip, *transport = ip + ip_header_size(ip);
    size_t length = packet->length - ip_header_size(ip), header = UDP_SIZE;

    if (is_tcp(packet)) {
        if (length < TCP_SIZE)
            return RX_BAD_LENGTH;
        header = tcp_header_size(transport);
        if (header < TCP_SIZE || header > length)
            return RX_BAD_LENGTH;
    } else {
        size_t stated = length < UDP_SIZE ? 0 : load16(transport + UDP_LENGTH);
        if (stated < UDP_SIZE || stated > length)
            return RX_BAD_LENGTH;
        if (stated < length || !load16(transport + UDP_CHECKSUM))
            return RX_GOOD; /* a trailer, or no checksum: for the kernel to judge */
    }

    uint64_t sum = checksum_pseudo_header(ip, length);
    if (!verified && checksum_fold(sum + checksum_sum(transport, length)) != CHECKSUM_GOOD)
        return RX_BAD_CHECKSUM;
    packet->transport = transport;
    packet->headers_size = ip_header_size(ip) + header;
    return RX_GOOD;
}

enum rx_status rx_packet_parse(struct rx_packet *packet, const uint8_t *ip, size_t length,
                               bool verified)
{
    if (!ip_header_fits(ip, length))
        return RX_BAD_HEADER;
    if (ip_length(ip) > length || ip_length(ip) < ip_header_size(ip))
        return RX_BAD_LENGTH;
    if (is_ipv4(ip) && checksum_sum(ip, ip_header_size(ip)) != CHECKSUM_GOOD)
        return RX_BAD_CHECKSUM;

    *packet = (struct rx_packet){.ip = ip, .length = ip_length(ip)};
    uint8_t protocol = ip_protocol(ip);
    if (ip_is_fragment(ip) || (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP))
        return RX_GOOD;
    return parse_transport(packet, verified);
}

static bool same_bytes(const uint8_t *a, const uint8_t *b, size_t from, size_t to)
{
    return !memcmp(a + from, b + from, to - from);
}

static bool same_flow(const struct rx_packet *a, const struct rx_packet *b)
{
    return same_bytes(a->transport, b->transport, 0, PORTS_SIZE) &&
           is_ipv4(a->ip) == is_ipv4(b->ip) && is_tcp(a) == is_tcp(b) &&
           same_bytes(ip_source(a->ip), ip_source(b->ip), 0, 2 * ip_address_size(a->ip));
}

/* Whether a packet may be in a run of more than one. */
static bool may_merge(const struct rx_packet *packet, enum coalescing kinds)
{
    if (!payload_size(packet) || (is_ipv4(packet->ip) && ip_header_size(packet->ip) > IPV4_SIZE))
        return false;
    if (!is_tcp(packet))
        return kinds & COALESCE_UDP;
    return kinds & COALESCE_TCP &&
           !(packet->transport[TCP_FLAGS] & (TCP_SYN | TCP_RST | TCP_URG | TCP_CWR));
}

static bool ip_follows(const uint8_t *last, const uint8_t *next)
{
    if (is_ipv6(last))
        return same_bytes(last, next, 0, IPV6_LENGTH) &&
               same_bytes(last, next, IPV6_PROTOCOL, IPV6_SOURCE);
    return same_bytes(last, next, 0, IPV4_LENGTH) &&
           same_bytes(last, next, IPV4_FRAGMENT, IPV4_CHECKSUM) &&
           load16(next + IPV4_ID) == (uint16_t)(load16(last + IPV4_ID) + 1);
}

static bool tcp_follows(const uint8_t *last, const uint8_t *next, uint32_t last_payload)
{
    return load32(next + TCP_SEQUENCE) == load32(last + TCP_SEQUENCE) + last_payload &&
           last[TCP_FLAGS] == (next[TCP_FLAGS] & ~(TCP_PSH | TCP_FIN)) &&
           same_bytes(last, next, TCP_ACK_NUMBER, TCP_FLAGS) &&
           same_bytes(last, next, TCP_WINDOW, TCP_CHECKSUM) &&
           same_bytes(last, next, TCP_URGENT, tcp_header_size(last));
}

/* Segmenting the merged packet must give back exactly the packets that were merged. */
static bool extends(const struct rx_packet *run, const struct rx_packet *next,
                    enum coalescing kinds)
{
    const struct rx_packet *last = run->last;
    size_t size = payload_size(run);

    return may_merge(run, kinds) && may_merge(next, kinds) && payload_size(last) == size &&
           payload_size(next) <= size && run->run_packets < MAX_RUN &&
           run->run_length + payload_size(next) <= IP_MAX_LENGTH &&
           ip_follows(last->ip, next->ip) &&
           (!is_tcp(run) || tcp_follows(last->transport, next->transport, size));
}

/* The flow's latest run. The search stops at an unparsed packet, which might be in this flow. */
static struct rx_packet *latest_run(struct rx_packet *packets, size_t index)
{
    const struct rx_packet *packet = &packets[index];

    while (packet->transport && index-- && packets[index].transport)
        if (packets[index].last && same_flow(&packets[index], packet))
            return &packets[index];
    return NULL;
}

void coalesce(struct rx_packet *packets, size_t count, enum coalescing kinds)
{
    for (size_t index = 0; index < count; index++) {
        struct rx_packet *packet = &packets[index];
        struct rx_packet *run = kinds ? latest_run(packets, index) : NULL;

        if (run && extends(run, packet, kinds)) {
            run->last->next = packet;
            run->last = packet;
            run->run_packets++;
            run->run_length += payload_size(packet);
        } else {
            packet->last = packet;
            packet->run_packets = 1;
            packet->run_length = packet->length;
        }
    }
}

/* Writes the IP and transport headers of the merged packet. */
static struct offload_header merge_headers(const struct rx_packet *run, uint8_t *ip)
{
    size_t start = run->transport - run->ip;
    uint8_t *transport = ip + start;
    struct offload_header offload = {
        .flags = OFFLOAD_NEEDS_CHECKSUM,
        .headers_size = run->headers_size,
        .segment_size = payload_size(run),
        .checksum_start = start,
    };

    memcpy(ip, run->ip, run->headers_size);
    ip_set_length(ip, run->run_length);
    if (is_tcp(run)) {
        offload.kind = is_ipv4(ip) ? OFFLOAD_TCPV4 : OFFLOAD_TCPV6;
        offload.checksum_offset = TCP_CHECKSUM;
        transport[TCP_FLAGS] = run->last->transport[TCP_FLAGS];
    } else {
        offload.kind = OFFLOAD_UDP;
        offload.checksum_offset = UDP_CHECKSUM;
        store16(transport + UDP_LENGTH, run->run_length - start);
    }
    store16(transport + offload.checksum_offset,
            checksum_pseudo_header(ip, run->run_length - start));
    return offload;
}

void tun_write_prepare(struct tun_write *tun_write, const struct rx_packet *run)
{
    struct offload_header offload = {.flags = run->transport ? OFFLOAD_CHECKSUM_VALID : 0};
    size_t joined = 0;

    if (run->next) {
        offload = merge_headers(run, tun_write->headers + sizeof offload);
        joined = run->headers_size;
    }
    memcpy(tun_write->headers, &offload, sizeof offload);
    tun_write->parts[0] = (struct iovec){tun_write->headers, sizeof offload + joined};
    tun_write->count = 1;
    for (const struct rx_packet *packet = run; packet; packet = packet->next)
        tun_write->parts[tun_write->count++] =
            (struct iovec){(void *)(packet->ip + joined), packet->length - joined};
}
