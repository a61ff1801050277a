#include "burst.h"

#include <string.h>

enum { MAX_BYTES_WITH_GIL = 16 << 10 };
enum { MAX_COPIED = 256 }; /* a short frame goes inline, or at least in one piece */

int burst_begin(struct datapath *path, struct burst *burst, struct queue *queue)
{
    queue_lock(queue);
    Py_ssize_t room = queue->closed ? 0 : queue_room(queue);
    burst->queue = queue;
    burst->room = room < 0 ? 0 : Py_MIN(room, BATCH);
    burst->count = burst->bytes = 0;
    if (room < 0 && datapath_fail_queue(path, queue, 0) < 0) {
        queue_unlock(queue);
        return -1;
    }
    return 0;
}

/* `length` is what the frame needs of the queue's own room. A burst that lacks it is full. */
static bool plan(struct burst *burst, struct frame frame, size_t length)
{
    size_t offset;
    if (burst->count == burst->room || !queue_claim(burst->queue, burst->count, length, &offset)) {
        burst->room = burst->count;
        return false;
    }
    Py_INCREF((PyObject *)frame.hop);
    burst->frames[burst->count] = frame;
    burst->sends[burst->count++] =
        (struct ring_send){.spans[0] = {offset, length}, .destination = frame.hop->destination};
    return true;
}

bool burst_add(struct burst *burst, const struct tx_packet *packet, size_t *segment,
               struct hop *hop)
{
    bool in_place = packet->segment_length > MAX_COPIED && queue_holds(burst->queue, packet->ip);
    size_t length = !in_place              ? FRAME_HEADER_SIZE + packet->segment_length
                    : is_segmented(packet) ? FRAME_HEADER_SIZE + packet->headers_size
                                           : 0;

    for (; *segment < packet->segments; ++*segment) {
        if (!plan(burst, (struct frame){packet, *segment, hop, in_place}, length))
            return false;
        burst->bytes += packet->segment_length;
        hop->packets++;
    }
    return true;
}

bool burst_add_frame(struct burst *burst, const void *frame, size_t length, struct hop *hop)
{
    if (!plan(burst, (struct frame){.hop = hop}, length))
        return false;
    memcpy(queue_bytes(burst->queue, burst->sends[burst->count - 1].spans[0].offset), frame,
           length);
    return true;
}

static void write_frame(const struct queue *queue, const struct frame *frame,
                        struct ring_send *send)
{
    const struct tx_packet *packet = frame->packet;
    struct ring_span *spans = send->spans;
    uint8_t *memory = queue_bytes(queue, 0), *ip = memory + spans[0].offset + FRAME_HEADER_SIZE;

    /* A copy gives the checksum for nothing. */
    send->ip_checksums =
        queue->offloads_checksums && frame->in_place && tx_packet_suits_adapter(packet);
    if (!frame->in_place) {
        spans[0].length = FRAME_HEADER_SIZE + tx_packet_write(packet, frame->segment, ip);
    } else if (is_segmented(packet)) {
        struct iovec payload =
            tx_packet_write_headers(packet, frame->segment, ip, send->ip_checksums);
        spans[1] = (struct ring_span){(uint8_t *)payload.iov_base - memory, payload.iov_len};
    } else { /* the frame's header takes the place of TUN's */
        ip = memory + (packet->ip - memory);
        if (!send->ip_checksums)
            tx_packet_finish(packet, ip);
        spans[0].offset = ip - FRAME_HEADER_SIZE - memory;
        spans[0].length = FRAME_HEADER_SIZE + packet->length;
    }
    store32(ip - FRAME_HEADER_SIZE, (uint32_t)(is_ipv4(ip) ? FRAME_IPV4 : FRAME_IPV6) << 16);
}

static void write_frames(struct burst *burst)
{
    PyThreadState *thread = burst->bytes >= MAX_BYTES_WITH_GIL ? PyEval_SaveThread() : NULL;
    for (size_t i = 0; i < burst->count; i++)
        if (burst->frames[i].packet)
            write_frame(burst->queue, &burst->frames[i], &burst->sends[i]);
    if (thread)
        PyEval_RestoreThread(thread);
}

int burst_end(struct datapath *path, struct burst *burst, size_t chain)
{
    size_t bytes = 0, offloaded = 0;
    int result = 0;

    write_frames(burst);
    for (size_t i = 0; i < burst->count && result == 0; i++) {
        const struct ring_span *spans = burst->sends[i].spans;
        bytes += spans[0].length + spans[1].length;
        offloaded += burst->sends[i].ip_checksums;
        result = datapath_tap(path, queue_bytes(burst->queue, spans[0].offset), spans[0].length,
                              (PyObject *)burst->frames[i].hop);
    }
    if (result == 0 && queue_post(burst->queue, burst->sends, burst->count, chain) < 0) {
        path->counters.drop_send_failed += burst->count;
        result = datapath_fail_queue(path, burst->queue, 0);
    } else if (result == 0) {
        path->counters.tx_packets += burst->count;
        path->counters.tx_bytes += bytes;
        path->counters.tx_checksums_offloaded += offloaded;
    }
    queue_unlock(burst->queue);
    for (size_t i = 0; i < burst->count; i++)
        Py_DECREF(burst->frames[i].hop);
    return result;
}
