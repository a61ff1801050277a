/* Test traffic whose order and integrity can be verified, made and checked without the GIL.
 *
 * A packet is a header and a window on one fixed pattern. The window moves with the sequence
 * number, so sending costs no more than a copy, and the receiver can check every byte. */
#pragma once

#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    BURST = 64, /* packets per system call or post */
    PATTERN_PERIOD = 4093,
    PATTERN_WINDOW = 256 * 1024,
    MAX_PACKET = 65507,
};

/* Little-endian. */
struct header {
    uint64_t sequence;
    uint32_t stream;
    uint32_t checksum; /* of the other two and the packet's length */
};

/* What a receiver has seen of one stream. Python holds it as an array("Q"); threads share it. */
struct rx_stats {
    uint64_t stream, packets, bytes, out_of_order, damaged, first_ns, last_ns, next_sequence;
};

uint64_t now_ns(void);
void pattern_init(void);
const uint8_t *pattern_at(uint64_t position);
struct header header_for(uint32_t stream, uint64_t sequence, size_t size);

/* Fills `header`, in host order, and returns whether the packet is intact. */
bool read_packet(const uint8_t *packet, size_t size, struct header *header);

/* Counts a packet of this stream, or a damaged one, and returns false.
 * For an intact packet of another stream it returns true and fills `other`, in host order. */
bool count_packet(struct rx_stats *, const uint8_t *packet, size_t size, uint64_t now,
                  struct header *other);
void count_bytes(struct rx_stats *, size_t size, uint64_t now);

/* Converters for PyArg_ParseTuple's "O&". The caller's argument keeps the stats alive. */
int as_stats(PyObject *, void *stats);
int as_packet_size(PyObject *, void *size);

extern PyMethodDef socket_methods[], verbs_methods[], device_methods[];
int verbs_init(void);
