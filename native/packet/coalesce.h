/* Checks packets from the wire and joins runs of one flow, so that TUN takes many in one write. */
#pragma once

#include <sys/uio.h>

#include "wire.h"

enum { RUN_LONGEST = 64 };

enum verdict { ARRIVAL_GOOD, ARRIVAL_BAD_HEADER, ARRIVAL_BAD_LENGTH, ARRIVAL_BAD_CHECKSUM };

enum coalescing { COALESCE_TCP = 1, COALESCE_UDP = 2 };

/* One IP packet from the wire. It points into the receive buffer, which is never changed. */
struct arrival {
    const uint8_t *ip;
    const uint8_t *transport; /* NULL unless this is TCP or UDP with a checksum found right */
    size_t length;
    size_t headers_size;

    /* Set by coalesce(). A run is a list, and the last three fields are its first member's. */
    struct arrival *next;
    struct arrival *last; /* NULL in a packet that joined another's run */
    size_t run_packets;
    size_t run_length;
};

/* A run as one writev to TUN. */
struct delivery {
    struct iovec parts[1 + RUN_LONGEST];
    int count;
    uint8_t headers[sizeof(struct offload_header) + IPV6_SIZE + TCP_LONGEST_HEADER];
};

enum verdict arrival_parse(struct arrival *, const uint8_t *ip, size_t length);

/* Links packets into runs. Delivering those in array order keeps the order of each flow. */
void coalesce(struct arrival *, size_t count, enum coalescing);

void delivery_prepare(struct delivery *, const struct arrival *first);
