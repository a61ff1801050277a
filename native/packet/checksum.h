/* The Internet checksum (RFC 1071). Sums are numbers as load16 reads them, not yet inverted. */
#pragma once

#include "wire.h"

enum { CHECKSUM_GOOD = 0xffff };

static inline uint16_t checksum_fold(uint64_t sum)
{
    sum = (sum & 0xffffffff) + (sum >> 32);
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return (sum & 0xffff) + (sum >> 16);
}

uint16_t checksum_sum(const uint8_t *data, size_t length);

/* The same, copying the bytes as it reads them. */
uint16_t checksum_copy(uint8_t *restrict to, const uint8_t *restrict from, size_t length);

/* The pseudo-header of a TCP or UDP packet whose header and payload take `length` bytes. */
uint16_t checksum_pseudo_header(const uint8_t *ip, size_t length);

/* Sets an IP header's length field for a packet of `length` bytes, and its checksum. */
void ip_set_length(uint8_t *ip, size_t length);
