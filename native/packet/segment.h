/* Cuts what TUN hands over into the packets that go on the wire, and finishes their checksums. */
#pragma once

#include "wire.h"

enum { TUN_LONGEST_READ = sizeof(struct offload_header) + IPV6_SIZE + IP_LONGEST };

/* One read from TUN. It points into the buffer that was read. */
struct departure {
    struct offload_header offload;
    const uint8_t *ip;
    size_t length;
    size_t headers_size; /* repeated in every segment */
    size_t segments;
    size_t longest; /* the first segment's length */
};

/* False if the offload header and the packet do not agree. */
bool departure_parse(struct departure *, const uint8_t *read, size_t length);

/* Writes one segment, a whole IP packet of at most `longest` bytes, and returns its length. */
size_t departure_write(const struct departure *, size_t segment, uint8_t *out);
