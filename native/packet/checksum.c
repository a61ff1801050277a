#include "checksum.h"

#include <arpa/inet.h>
#include <string.h>

/* Adds 64-bit words with no carry chain, so that the compiler can vectorise the loop: `all` is
 * allowed to wrap, and the sum of the upper halves recovers that of the lower ones. */
static inline uint16_t sum_words(uint8_t *restrict copy, const uint8_t *restrict data,
                                 size_t length)
{
    uint64_t all = 0, upper = 0, word;
    size_t whole = length - length % sizeof word;

#pragma GCC unroll 4
    for (size_t at = 0; at < whole; at += sizeof word) {
        memcpy(&word, data + at, sizeof word);
        if (copy)
            memcpy(copy + at, &word, sizeof word);
        all += word;
        upper += word >> 32;
    }

    uint8_t tail[sizeof word] = {0};
    for (size_t at = whole; at < length; at++) {
        tail[at - whole] = data[at];
        if (copy)
            copy[at] = data[at];
    }
    memcpy(&word, tail, sizeof word);
    all += word;
    upper += word >> 32;

    uint64_t lower = all - (upper << 32);
    return ntohs(checksum_fold(lower + upper));
}

uint16_t checksum_sum(const uint8_t *data, size_t length)
{
    return sum_words(NULL, data, length);
}

__attribute__((nonnull)) uint16_t checksum_copy(uint8_t *restrict to, const uint8_t *restrict from,
                                                size_t length)
{
    return sum_words(to, from, length);
}

uint16_t checksum_pseudo_header(const uint8_t *ip, size_t length)
{
    uint64_t addresses = checksum_sum(ip_source(ip), 2 * ip_address_size(ip));
    return checksum_fold(addresses + ip_protocol(ip) + length);
}

void ip_set_length(uint8_t *ip, size_t length)
{
    if (is_ipv6(ip)) {
        store16(ip + IPV6_LENGTH, length - IPV6_SIZE);
        return;
    }
    store16(ip + IPV4_LENGTH, length);
    store16(ip + IPV4_CHECKSUM, 0);
    store16(ip + IPV4_CHECKSUM, ~checksum_sum(ip, ip_header_size(ip)));
}
