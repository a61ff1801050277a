/* Part of a queue's memory, used in order by its sends. Positions count bytes, and never wrap. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

struct byte_ring {
    size_t offset, size; /* within the memory */
    uint64_t head, limit;
    uint64_t *oldest_used; /* by each send, in the order of the send queue */
};

static inline size_t byte_ring_offset(const struct byte_ring *ring, uint64_t position)
{
    return ring->offset + position % ring->size;
}

static inline uint64_t round_up(uint64_t value, size_t step)
{
    return (value + step - 1) / step * step;
}

/* Frees what lies before `send`, the oldest that is outstanding. If none is, it starts again at the
 * front, which is still in the cache. */
static inline void byte_ring_reclaim(struct byte_ring *ring, bool any_outstanding, size_t send)
{
    if (!any_outstanding)
        ring->head = round_up(ring->head, ring->size);
    ring->limit = (any_outstanding ? ring->oldest_used[send] : ring->head) + ring->size;
}

/* Whether `length` bytes are free in one piece, which then starts at the head. */
static inline bool byte_ring_has_room(struct byte_ring *ring, size_t length)
{
    bool wraps = ring->head % ring->size + length > ring->size;
    uint64_t start = wraps ? round_up(ring->head, ring->size) : ring->head;
    if (start + length > ring->limit)
        return false;
    ring->head = start;
    return true;
}

static inline void byte_ring_advance(struct byte_ring *ring, size_t length)
{
    ring->head += round_up(length, CACHE_LINE);
}
