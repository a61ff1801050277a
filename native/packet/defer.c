#include "defer.h"

#include <string.h>

enum { MAX_DEFERRED_BYTES = 4 << 20 }; /* Linux's default limit on a TCP send buffer */

bool defer(struct hop *hop, const struct tx_packet *packet, size_t segment)
{
    struct queue *queue = hop->queue;
    size_t size = sizeof(struct deferred) + packet->length;
    struct deferred *copy =
        queue->deferred_bytes + size <= MAX_DEFERRED_BYTES ? PyMem_Malloc(size) : NULL;

    if (!copy)
        return false;
    *copy = (struct deferred){.hop = hop, .segment = segment, .packet = *packet};
    Py_INCREF((PyObject *)hop);
    copy->packet.ip = memcpy(copy->ip, packet->ip, packet->length);
    *(queue->deferred ? &queue->last_deferred->next : &queue->deferred) = copy;
    queue->last_deferred = copy;
    queue->deferred_bytes += size;
    return true;
}

size_t prune_deferred(struct queue *queue)
{
    size_t unsent = 0;

    for (struct deferred *first; (first = queue->deferred);) {
        if (first->segment < first->packet.segments && !queue->closed)
            break;
        queue->deferred = first->next;
        queue->deferred_bytes -= sizeof *first + first->packet.length;
        unsent += first->packet.segments - first->segment;
        Py_DECREF(first->hop);
        PyMem_Free(first);
    }
    return unsent;
}
