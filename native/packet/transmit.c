/* From TUN to the wire: read a batch, look up each packet's hop, segment the packets into a queue's
 * send slots, post. The GIL is released for the reads, for long copies and in the post. */
#include "datapath.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <unistd.h>

enum transmit { FAILED = -1, IDLE, MORE, FULL, PARTLY_FULL }; /* as ibpy.completion.Transmit */

enum { MAX_BYTES_WITH_GIL = 16 << 10 };

/* Frames for one queue, planned with the GIL and the queue's lock held, and written without the
 * GIL. Each holds a reference to its hop. */
struct burst {
    struct queue *queue;
    size_t room, count, bytes;
    struct {
        const struct tx_packet *packet;
        size_t segment;
        struct hop *hop;
    } frames[BATCH];
};

/* Takes the queue's lock. A queue that has failed has no room. */
static int burst_begin(struct datapath *path, struct burst *burst, struct queue *queue)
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

/* Adds segments from `*segment` on while there is room, and says whether the packet is finished. */
static bool burst_add(struct burst *burst, const struct tx_packet *packet, size_t *segment,
                      struct hop *hop)
{
    for (; *segment < packet->segments && burst->count < burst->room; ++*segment) {
        burst->frames[burst->count].packet = packet;
        burst->frames[burst->count].segment = *segment;
        burst->frames[burst->count++].hop = (struct hop *)Py_NewRef((PyObject *)hop);
        burst->bytes += packet->segment_length;
        hop->packets++;
    }
    return *segment == packet->segments;
}

static uint8_t *burst_slot(const struct burst *burst, size_t index)
{
    return queue_slot(burst->queue, (burst->queue->sent + index) % burst->queue->send_slots);
}

static void burst_write(const struct burst *burst, struct ring_send *sends)
{
    PyThreadState *thread = burst->bytes >= MAX_BYTES_WITH_GIL ? PyEval_SaveThread() : NULL;
    for (size_t i = 0; i < burst->count; i++) {
        const struct tx_packet *packet = burst->frames[i].packet;
        uint8_t *frame = burst_slot(burst, i);
        store32(frame, (uint32_t)(is_ipv4(packet->ip) ? FRAME_IPV4 : FRAME_IPV6) << 16);
        size_t length =
            tx_packet_write(packet, burst->frames[i].segment, frame + FRAME_HEADER_SIZE);
        sends[i] = (struct ring_send){.spans[0].length = FRAME_HEADER_SIZE + length};
    }
    if (thread)
        PyEval_RestoreThread(thread);
}

/* Posts the frames that were written, and gives up the lock and the references. */
static int burst_end(struct datapath *path, struct burst *burst, struct ring_send *sends,
                     size_t chain)
{
    size_t bytes = 0;
    int result = 0;

    for (size_t i = 0; i < burst->count && result == 0; i++) {
        struct hop *hop = burst->frames[i].hop;
        sends[i].destination = hop->destination;
        bytes += sends[i].spans[0].length;
        result =
            datapath_tap(path, burst_slot(burst, i), sends[i].spans[0].length, (PyObject *)hop);
    }
    if (result == 0 && queue_post(burst->queue, sends, burst->count, chain) < 0) {
        path->counters.drop_send_failed += burst->count;
        result = datapath_fail_queue(path, burst->queue, 0);
    } else if (result == 0) {
        path->counters.tx_packets += burst->count;
        path->counters.tx_bytes += bytes;
    }
    queue_unlock(burst->queue);
    for (size_t i = 0; i < burst->count; i++)
        Py_DECREF(burst->frames[i].hop);
    return result;
}

static void count_unsent(struct datapath *path, const struct queue *queue, size_t frames)
{
    *(queue->closed ? &path->counters.drop_send_failed : &path->counters.drop_send_queue_full) +=
        frames;
}

/* What a connected queue cannot take now waits for it alone. The rest is dropped. */
static void defer_or_drop(struct datapath *path, struct hop *hop, const struct tx_packet *packet,
                          size_t segment)
{
    struct queue *queue = hop->queue;
    bool was_congested = queue->deferred;

    if (!queue->connected || queue->closed || !defer(hop, packet, segment)) {
        count_unsent(path, queue, packet->segments - segment);
    } else if (!was_congested) {
        queue->next_congested = path->congested;
        path->congested = (struct queue *)Py_NewRef((PyObject *)queue);
    }
}

/* Sends a burst of a queue's deferred packets. Returns MORE if there was room. */
static enum transmit send_deferred(struct datapath *path, struct queue *queue, size_t chain)
{
    struct ring_send sends[BATCH];
    struct burst burst;

    if (burst_begin(path, &burst, queue) < 0)
        return FAILED;
    for (struct deferred *next = queue->deferred; next; next = next->next)
        if (!burst_add(&burst, &next->packet, &next->segment, next->hop))
            break;
    burst_write(&burst, sends);
    return burst_end(path, &burst, sends, chain) < 0 ? FAILED : burst.count ? MORE : IDLE;
}

/* Gives each congested queue a turn. Only this takes a queue off the list; while the GIL is
 * released, other threads may add to its front, and to the queues' own lists. */
static enum transmit serve_congested(struct datapath *path, size_t chain)
{
    enum transmit result = IDLE;

    for (struct queue *queue = path->congested; queue; queue = queue->next_congested) {
        enum transmit step = send_deferred(path, queue, chain);
        if (step == FAILED)
            return FAILED;
        result = Py_MAX(result, step);
    }
    for (struct queue **place = &path->congested, *queue; (queue = *place);) {
        path->counters.drop_send_failed += prune_deferred(queue);
        if (queue->deferred) {
            place = &queue->next_congested;
        } else {
            *place = queue->next_congested;
            Py_DECREF(queue);
        }
    }
    return result;
}

/* Python follows the host's multicast reports, and warns of its DHCP clients. */
static bool needs_upcall(const struct tx_packet *packet)
{
    const uint8_t *ip = packet->ip;

    if (is_ipv6(ip))
        return ip_destination(ip)[0] == 0xff && ip_protocol(ip) == IPPROTO_HOPOPTS;
    if (load32(ip_destination(ip)) == INADDR_BROADCAST)
        return is_udp_to(ip, packet->length, DHCP_SERVER_PORT);
    return ip_protocol(ip) == IPPROTO_IGMP;
}

/* A borrowed hop that can take the packet, or NULL if Python must look at it. */
static struct hop *find_hop(struct datapath *path, const struct tx_packet *packet)
{
    if (needs_upcall(packet))
        return NULL;
    PyObject *addresses = PyBytes_FromStringAndSize((const char *)ip_source(packet->ip),
                                                    2 * ip_address_size(packet->ip));
    if (!addresses) {
        PyErr_Clear(); /* the upcall will fail in the same way, and raise */
        return NULL;
    }
    PyObject *found = PyDict_GetItem(path->hops, addresses);
    Py_DECREF(addresses);
    if (!found || !Py_IS_TYPE(found, hop_type))
        return NULL;
    struct hop *hop = (struct hop *)found;
    return hop->closed || hop->queue->closed || packet->segment_length > (size_t)hop->mtu ? NULL
                                                                                          : hop;
}

static void backlog_advance(struct backlog *backlog)
{
    backlog->next++;
    backlog->next_segment = 0;
}

/* Returns MORE if the backlog filled up before TUN was empty. */
static enum transmit backlog_fill(struct datapath *path)
{
    struct backlog *backlog = &path->backlog;
    size_t used = 0, reads = 0, good = 0;
    int error = 0;

    Py_BEGIN_ALLOW_THREADS
    for (; reads < BATCH && BACKLOG_SIZE - used >= TUN_MAX_READ; reads++) {
        ssize_t length = read(path->tun, backlog->bytes + used, TUN_MAX_READ);
        if (length < 0) {
            error = errno;
            break;
        }
        if (tx_packet_parse(&backlog->packets[good], backlog->bytes + used, length)) {
            good++;
            used += length;
        }
    }
    Py_END_ALLOW_THREADS

    backlog->count = good;
    backlog->next = backlog->next_segment = 0;
    path->counters.tun_reads += reads;
    path->counters.drop_bad_offload += reads - good;
    if (error && error != EAGAIN && error != EINTR) {
        errno = error;
        PyErr_SetFromErrno(PyExc_OSError);
        return FAILED;
    }
    return error ? IDLE : MORE;
}

/* Sends packets of the backlog, from the next one on, while their hops share `first`'s queue. */
static enum transmit backlog_send(struct datapath *path, struct hop *first, size_t chain)
{
    struct backlog *backlog = &path->backlog;
    struct queue *queue = first->queue;
    struct ring_send sends[BATCH];
    struct burst burst;

    if (!queue->deferred) {
        if (burst_begin(path, &burst, queue) < 0)
            return FAILED;
        while (backlog->next < backlog->count && burst.count < burst.room) {
            const struct tx_packet *packet = &backlog->packets[backlog->next];
            struct hop *hop = find_hop(path, packet);
            if (!hop || hop->queue != queue)
                break;
            if (burst_add(&burst, packet, &backlog->next_segment, hop))
                backlog_advance(backlog);
        }
        burst_write(&burst, sends);
        if (burst_end(path, &burst, sends, chain) < 0)
            return FAILED;
        if (burst.room)
            return MORE;
        if (!queue->connected && !queue->closed)
            return FULL; /* the port is busy, whoever the neighbour is */
    }
    defer_or_drop(path, first, &backlog->packets[backlog->next], backlog->next_segment);
    backlog_advance(backlog);
    return MORE;
}

static enum transmit backlog_upcall(struct datapath *path)
{
    const struct tx_packet *packet = &path->backlog.packets[path->backlog.next];
    size_t header = sizeof packet->offload;

    if (path->backlog.next_segment) { /* its hop went away half way through */
        path->counters.drop_send_failed += packet->segments - path->backlog.next_segment;
        backlog_advance(&path->backlog);
        return MORE;
    }
    backlog_advance(&path->backlog);
    PyObject *result = PyObject_CallMethod(path->upcalls, "tx_miss", "y#n", packet->ip - header,
                                           (Py_ssize_t)(header + packet->length),
                                           (Py_ssize_t)packet->segment_length);
    return discard_result(result) < 0 ? FAILED : MORE;
}

static enum transmit serve_tun(struct datapath *path, size_t chain)
{
    struct backlog *backlog = &path->backlog;
    enum transmit tun = backlog->next < backlog->count ? MORE : backlog_fill(path);

    while (tun != FAILED && backlog->next < backlog->count) {
        struct hop *hop = find_hop(path, &backlog->packets[backlog->next]);
        Py_XINCREF((PyObject *)hop);
        enum transmit step = hop ? backlog_send(path, hop, chain) : backlog_upcall(path);
        Py_XDECREF((PyObject *)hop);
        if (step != MORE)
            return step;
    }
    return tun;
}

static enum transmit transmit(struct datapath *path, size_t chain)
{
    enum transmit deferred = serve_congested(path, chain);
    const struct queue *known = path->congested;
    enum transmit tun = deferred == FAILED ? FAILED : serve_tun(path, chain);

    if (tun != FAILED && (deferred == MORE || path->congested != known))
        return MORE;
    return tun == IDLE && path->congested ? PARTLY_FULL : tun;
}

PyObject *datapath_transmit(PyObject *self, PyObject *argument)
{
    struct datapath *path = (struct datapath *)self;
    Py_ssize_t chain = PyLong_AsSsize_t(argument);

    if (chain < 1)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "chain must be positive");
    if (path->backlog.in_use)
        return PyErr_Format(PyExc_RuntimeError, "only one thread at a time may transmit");
    path->backlog.in_use = true;
    enum transmit result = transmit(path, chain);
    path->backlog.in_use = false;
    return result == FAILED ? NULL : PyLong_FromLong(result);
}

PyObject *datapath_send(PyObject *self, PyObject *args)
{
    struct datapath *path = (struct datapath *)self;
    struct ring_send sends[BATCH];
    struct tx_packet packet;
    struct burst burst;
    struct hop *hop;
    PyObject *read;
    size_t segment = 0;

    if (!PyArg_ParseTuple(args, "O!S", hop_type, &hop, &read))
        return NULL;
    if (!tx_packet_parse(&packet, (uint8_t *)PyBytes_AsString(read), PyBytes_Size(read)) ||
        packet.segment_length > (size_t)hop->mtu)
        return PyErr_Format(PyExc_ValueError, "the packet is malformed or too long for its hop");
    while (segment < packet.segments && !hop->queue->deferred) {
        if (burst_begin(path, &burst, hop->queue) < 0)
            return NULL;
        burst_add(&burst, &packet, &segment, hop);
        burst_write(&burst, sends);
        if (burst_end(path, &burst, sends, BATCH) < 0)
            return NULL;
        if (!burst.count)
            break;
    }
    if (segment < packet.segments)
        defer_or_drop(path, hop, &packet, segment);
    return PyBool_FromLong(segment == packet.segments);
}

PyObject *datapath_send_frame(PyObject *self, PyObject *args)
{
    struct datapath *path = (struct datapath *)self;
    struct burst burst;
    struct hop *hop;
    PyObject *frame;

    if (!PyArg_ParseTuple(args, "O!S", hop_type, &hop, &frame))
        return NULL;
    Py_ssize_t length = PyBytes_Size(frame);
    if (length > FRAME_HEADER_SIZE + hop->mtu)
        return PyErr_Format(PyExc_ValueError, "the frame is too long for its hop");
    if (burst_begin(path, &burst, hop->queue) < 0)
        return NULL;
    if (burst.room) {
        memcpy(burst_slot(&burst, 0), PyBytes_AsString(frame), length);
        burst.frames[burst.count++].hop = (struct hop *)Py_NewRef((PyObject *)hop);
    } else {
        count_unsent(path, hop->queue, 1);
    }
    struct ring_send send = {.spans[0].length = length};
    return burst_end(path, &burst, &send, 1) < 0 ? NULL : Py_NewRef(Py_None);
}
