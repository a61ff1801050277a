/* Checks packets from the wire and merges runs of one flow into one TUN write, as GRO does. */
#pragma once

#include <sys/uio.h>

#include "wire.h"

enum { MAX_RUN = 64 };

enum rx_status { RX_GOOD, RX_BAD_HEADER, RX_BAD_LENGTH, RX_BAD_CHECKSUM };

enum coalescing { COALESCE_TCP = 1, COALESCE_UDP = 2 };

/* One IP packet from the wire. It points into the receive buffer, which is never changed. */
struct rx_packet {
    const uint8_t *ip;
    const uint8_t *transport; /* NULL unless this is TCP or UDP with a verified checksum */
    size_t length;
    size_t headers_size;

    /* Set by coalesce(). A run is a list, and the last three fields are its first member's. */
    struct rx_packet *next;
    struct rx_packet *last; /* NULL in a packet that joined another's run */
    size_t run_packets;
    size_t run_length;
};

/* A run as one writev to TUN. */
struct tun_write {
    struct iovec parts[1 + MAX_RUN];
    int count;
    uint8_t headers[sizeof(struct offload_header) + IPV6_SIZE + TCP_MAX_HEADER];
};

/* The payload of a packet that the adapter has `verified` is not read. */
enum rx_status rx_packet_parse(struct rx_packet *, const uint8_t *ip, size_t length, bool verified);

/* Links packets into runs. Delivering those in array order keeps the order of each flow. */
void coalesce(struct rx_packet *, size_t count, enum coalescing);

void tun_write_prepare(struct tun_write *, const struct rx_packet *first);
