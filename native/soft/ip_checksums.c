/* An adapter's checksum offload for IPoIB datagrams: TCP and UDP in unfragmented IPv4. */
#include "objects.h"

#include <netinet/in.h>

enum { IPOIB_BYTES = 4, TYPE_IPV4 = 0x0800, FRAGMENT_MASK = 0x3fff, ALL_ONES = 0xffff };
enum { LENGTH_AT = 2, FRAGMENT_AT = 6, PROTOCOL_AT = 9, ADDRESSES_AT = 12, ADDRESS_BYTES = 8 };
enum { IPV4_CHECKSUM_AT = 10, TCP_CHECKSUM_AT = 16, UDP_CHECKSUM_AT = 6 };

/* Offsets from the IP header. */
struct layout {
    size_t transport, checksum, end;
};

static uint16_t get_be16(const uint8_t *at)
{
    return at[0] << 8 | at[1];
}

uint16_t ones_complement_sum(const uint8_t *bytes, size_t length, uint32_t sum)
{
    for (size_t i = 0; i < length; i++)
        sum += bytes[i] << (i % 2 ? 0 : 8);
    sum = (sum & ALL_ONES) + (sum >> 16);
    return sum + (sum >> 16);
}

static bool parse(const uint8_t *frame, size_t length, struct layout *at)
{
    const uint8_t *ip = frame + IPOIB_BYTES;
    if (length < IPOIB_BYTES + IPV4_BYTES || get_be16(frame) != TYPE_IPV4 || ip[0] >> 4 != 4 ||
        get_be16(ip + FRAGMENT_AT) & FRAGMENT_MASK)
        return false;
    bool tcp = ip[PROTOCOL_AT] == IPPROTO_TCP;
    at->transport = (ip[0] & 0xf) * 4;
    at->checksum = at->transport + (tcp ? TCP_CHECKSUM_AT : UDP_CHECKSUM_AT);
    at->end = get_be16(ip + LENGTH_AT);
    return (tcp || ip[PROTOCOL_AT] == IPPROTO_UDP) && at->transport >= IPV4_BYTES &&
           at->checksum + 2 <= at->end && at->end <= length - IPOIB_BYTES;
}

static uint16_t transport_sum(const uint8_t *ip, const struct layout *at)
{
    size_t length = at->end - at->transport;
    uint16_t pseudo_header =
        ones_complement_sum(ip + ADDRESSES_AT, ADDRESS_BYTES, ip[PROTOCOL_AT] + length);
    return ones_complement_sum(ip + at->transport, length, pseudo_header);
}

void ip_checksums_fill(uint8_t *frame, size_t length)
{
    uint8_t *ip = frame + IPOIB_BYTES;
    struct layout at;
    if (!parse(frame, length, &at))
        return;
    put_be(ip + IPV4_CHECKSUM_AT, 0, 2);
    put_be(ip + IPV4_CHECKSUM_AT, ALL_ONES - ones_complement_sum(ip, at.transport, 0), 2);
    put_be(ip + at.checksum, 0, 2);
    uint16_t checksum = ALL_ONES - transport_sum(ip, &at);
    put_be(ip + at.checksum, !checksum && ip[PROTOCOL_AT] == IPPROTO_UDP ? ALL_ONES : checksum, 2);
}

bool ip_checksums_hold(const uint8_t *frame, size_t length)
{
    const uint8_t *ip = frame + IPOIB_BYTES;
    struct layout at;
    return parse(frame, length, &at) && ones_complement_sum(ip, at.transport, 0) == ALL_ONES &&
           transport_sum(ip, &at) == ALL_ONES;
}
