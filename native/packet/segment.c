#include "segment.h"

#include <string.h>

#include "checksum.h"

/* The size of the transport header, or 0 if it cannot be of the kind that TUN says. */
static size_t transport_header_size(const struct tx_packet *packet)
{
    const struct offload_header *offload = &packet->offload;
    int kind = offload->kind & ~OFFLOAD_ECN;

    if (kind == OFFLOAD_UDP)
        return offload->checksum_offset == UDP_CHECKSUM ? UDP_SIZE : 0;
    if (kind != (is_ipv4(packet->ip) ? OFFLOAD_TCPV4 : OFFLOAD_TCPV6) ||
        offload->checksum_offset != TCP_CHECKSUM)
        return 0;
    size_t size = tcp_header_size(packet->ip + offload->checksum_start);
    return size < TCP_SIZE ? 0 : size;
}

bool tx_packet_parse(struct tx_packet *packet, const uint8_t *read, size_t length)
{
    struct offload_header *offload = &packet->offload;

    if (length < sizeof *offload)
        return false;
    memcpy(offload, read, sizeof *offload);
    packet->ip = read + sizeof *offload;
    packet->length = packet->segment_length = length - sizeof *offload;
    packet->segments = 1;
    if (!ip_header_fits(packet->ip, packet->length) || packet->length > IPV6_SIZE + IP_MAX_LENGTH)
        return false;

    if (!(offload->flags & OFFLOAD_NEEDS_CHECKSUM))
        return offload->kind == OFFLOAD_NONE;
    size_t start = offload->checksum_start;
    if (start < ip_header_size(packet->ip) || start + offload->checksum_offset + 2 > packet->length)
        return false;
    if (offload->kind == OFFLOAD_NONE)
        return true;

    /* The header's own headers_size is only a hint. */
    size_t transport = transport_header_size(packet);
    packet->headers_size = start + transport;
    if (!transport || !offload->segment_size || packet->headers_size >= packet->length)
        return false;
    size_t payload = packet->length - packet->headers_size;
    packet->segments = (payload + offload->segment_size - 1) / offload->segment_size;
    if (packet->segments > 1)
        packet->segment_length = packet->headers_size + offload->segment_size;
    return true;
}

static void store_checksum(const struct offload_header *offload, uint8_t *ip, uint64_t sum)
{
    uint16_t checksum = ~checksum_fold(sum);
    if (!checksum && offload->checksum_offset == UDP_CHECKSUM)
        checksum = 0xffff; /* to UDP, zero means "none" */
    store16(ip + offload->checksum_start + offload->checksum_offset, checksum);
}

static size_t write_whole(const struct tx_packet *packet, uint8_t *out)
{
    if (packet->offload.flags & OFFLOAD_NEEDS_CHECKSUM) {
        size_t start = packet->offload.checksum_start;
        memcpy(out, packet->ip, start);
        store_checksum(&packet->offload, out,
                       checksum_copy(out + start, packet->ip + start, packet->length - start));
    } else {
        memcpy(out, packet->ip, packet->length);
    }
    return packet->length;
}

void tx_packet_finish(const struct tx_packet *packet, uint8_t *ip)
{
    size_t start = packet->offload.checksum_start;
    if (packet->offload.flags & OFFLOAD_NEEDS_CHECKSUM)
        store_checksum(&packet->offload, ip, checksum_sum(ip + start, packet->length - start));
}

bool tx_packet_suits_adapter(const struct tx_packet *packet)
{
    const struct offload_header *offload = &packet->offload;
    const uint8_t *ip = packet->ip;

    if (!(offload->flags & OFFLOAD_NEEDS_CHECKSUM) || !is_ipv4(ip) || ip_is_fragment(ip) ||
        offload->checksum_start != IPV4_SIZE)
        return false;
    return (ip_protocol(ip) == IPPROTO_TCP && offload->checksum_offset == TCP_CHECKSUM) ||
           (ip_protocol(ip) == IPPROTO_UDP && offload->checksum_offset == UDP_CHECKSUM);
}

/* Returns the segment's payload, and leaves its checksum open. */
static struct iovec write_headers(const struct tx_packet *packet, size_t segment, uint8_t *out)
{
    const struct offload_header *offload = &packet->offload;
    bool last = segment + 1 == packet->segments;
    size_t headers = packet->headers_size, start = offload->checksum_start;
    size_t skipped = segment * offload->segment_size;
    size_t length = last ? packet->length - skipped : packet->segment_length;
    uint8_t *transport = out + start, *checksum = transport + offload->checksum_offset;

    memcpy(out, packet->ip, headers);
    if (is_ipv4(out))
        store16(out + IPV4_ID, load16(out + IPV4_ID) + segment);
    ip_set_length(out, length);
    if (offload->checksum_offset == UDP_CHECKSUM) {
        store16(transport + UDP_LENGTH, length - start);
    } else {
        store32(transport + TCP_SEQUENCE, load32(transport + TCP_SEQUENCE) + skipped);
        transport[TCP_FLAGS] &= ~((segment ? TCP_CWR : 0) | (last ? 0 : TCP_FIN | TCP_PSH));
    }

    /* The field holds the pseudo-header of the whole packet: swap its length for ours. */
    uint64_t change = (uint16_t)~checksum_fold(packet->length - start) + (length - start);
    store16(checksum, checksum_fold(load16(checksum) + change));
    return (struct iovec){(void *)(packet->ip + headers + skipped), length - headers};
}

static void finish_segment(const struct tx_packet *packet, uint8_t *out, uint64_t payload_sum)
{
    size_t start = packet->offload.checksum_start;
    store_checksum(&packet->offload, out,
                   payload_sum + checksum_sum(out + start, packet->headers_size - start));
}

size_t tx_packet_write(const struct tx_packet *packet, size_t segment, uint8_t *out)
{
    if (!is_segmented(packet))
        return write_whole(packet, out);
    struct iovec payload = write_headers(packet, segment, out);
    finish_segment(packet, out,
                   checksum_copy(out + packet->headers_size, payload.iov_base, payload.iov_len));
    return packet->headers_size + payload.iov_len;
}

struct iovec tx_packet_write_headers(const struct tx_packet *packet, size_t segment, uint8_t *out,
                                     bool left_open)
{
    struct iovec payload = write_headers(packet, segment, out);
    if (!left_open)
        finish_segment(packet, out, checksum_sum(payload.iov_base, payload.iov_len));
    return payload;
}
