/* Segments what TUN hands over, as GSO does, and finishes the checksums. */
#pragma once

#include "wire.h"

#include <sys/uio.h>

enum { TUN_MAX_READ = sizeof(struct offload_header) + IPV6_SIZE + IP_MAX_LENGTH };

/* One read from TUN. It points into the buffer that was read. */
struct tx_packet {
    struct offload_header offload;
    const uint8_t *ip;
    size_t length;
    size_t headers_size; /* repeated in every segment */
    size_t segments;
    size_t segment_length; /* of the first segment, which is the longest */
};

/* False if the offload header and the packet do not agree. */
bool tx_packet_parse(struct tx_packet *, const uint8_t *read, size_t length);

static inline bool is_segmented(const struct tx_packet *packet)
{
    return packet->offload.kind != OFFLOAD_NONE;
}

/* Writes one segment as an IP packet, and returns its length: at most `segment_length`. */
size_t tx_packet_write(const struct tx_packet *, size_t segment, uint8_t *out);

/* Whether its open checksum is one that an adapter finds: not in IPv6, nor inside a tunnel. */
bool tx_packet_suits_adapter(const struct tx_packet *);

/* For a segmented packet: writes only that segment's headers, and returns its payload. A checksum
 * that is `left_open` holds the pseudo-header's sum, as Linux's driver hands it to an adapter. */
struct iovec tx_packet_write_headers(const struct tx_packet *, size_t segment, uint8_t *out,
                                     bool left_open);

/* For any other: finishes the checksum in `ip`, which is the packet itself. */
void tx_packet_finish(const struct tx_packet *, uint8_t *ip);
