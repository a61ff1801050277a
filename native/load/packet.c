#include "load.h"

#include <endian.h>
#include <string.h>
#include <time.h>

static uint8_t pattern[PATTERN_PERIOD + PATTERN_WINDOW];

static uint32_t mix(uint64_t value)
{
    value = (value ^ value >> 31) * 0x9e3779b97f4a7c15;
    return (value ^ value >> 29) * 0xbf58476d1ce4e5b9 >> 32;
}

uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

void pattern_init(void)
{
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = mix(i % PATTERN_PERIOD + 1);
}

const uint8_t *pattern_at(uint64_t position)
{
    return pattern + position % PATTERN_PERIOD;
}

struct header header_for(uint32_t stream, uint64_t sequence, size_t size)
{
    uint32_t checksum = mix(sequence + mix((uint64_t)stream << 32 | size));
    return (struct header){htole64(sequence), htole32(stream), htole32(checksum)};
}

bool read_packet(const uint8_t *packet, size_t size, struct header *header)
{
    if (size < sizeof *header || size > MAX_PACKET)
        return false;
    memcpy(header, packet, sizeof *header);
    header->sequence = le64toh(header->sequence);
    header->stream = le32toh(header->stream);
    return header->checksum == header_for(header->stream, header->sequence, size).checksum &&
           !memcmp(packet + sizeof *header, pattern_at(header->sequence), size - sizeof *header);
}

static void add(uint64_t *counter, uint64_t amount)
{
    __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

/* An atomic maximum. Returns false if `mark` was already as large. */
static bool raise_to(uint64_t *mark, uint64_t value)
{
    uint64_t seen = __atomic_load_n(mark, __ATOMIC_RELAXED);
    while (seen < value)
        if (__atomic_compare_exchange_n(mark, &seen, value, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED))
            return true;
    return false;
}

void count_bytes(struct rx_stats *stats, size_t size, uint64_t now)
{
    if (!__atomic_fetch_add(&stats->bytes, size, __ATOMIC_RELAXED))
        stats->first_ns = now;
    raise_to(&stats->last_ns, now);
}

bool count_packet(struct rx_stats *stats, const uint8_t *packet, size_t size, uint64_t now,
                  struct header *other)
{
    if (!read_packet(packet, size, other)) {
        add(&stats->damaged, 1);
        return false;
    }
    if (other->stream != stats->stream)
        return true;
    /* As in RFC 4737: a packet is out of order if a later one came before it. */
    if (!raise_to(&stats->next_sequence, other->sequence + 1))
        add(&stats->out_of_order, 1);
    add(&stats->packets, 1);
    count_bytes(stats, size, now);
    return false;
}

int as_stats(PyObject *object, void *stats)
{
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_WRITABLE))
        return 0;
    bool fits = view.len == sizeof(struct rx_stats) && (uintptr_t)view.buf % sizeof(uint64_t) == 0;
    *(struct rx_stats **)stats = view.buf;
    PyBuffer_Release(&view);
    if (!fits)
        PyErr_SetString(PyExc_ValueError, "the stats are an array of eight 64-bit words");
    return fits;
}

int as_packet_size(PyObject *object, void *size)
{
    size_t value = *(size_t *)size = PyLong_AsSize_t(object);
    if (value >= sizeof(struct header) && value <= MAX_PACKET)
        return 1;
    if (!PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "no packet has %zu bytes", value);
    return 0;
}
