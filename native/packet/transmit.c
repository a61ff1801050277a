/* From TUN to the wire: read a batch, look up each packet's hop, segment the packets, post.
 * The GIL is released for the reads, for long checksums and in the post. */
#include "burst.h"

#include <errno.h>
#include <netinet/in.h>
#include <unistd.h>

enum transmit { FAILED = -1, IDLE, MORE, FULL, PARTLY_FULL }; /* as ibpy.completion.Transmit */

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
        path->channels[0].needs_wakeup = true;
    }
}

/* Sends a burst of a queue's deferred packets. Returns MORE if there was room. */
static enum transmit send_deferred(struct datapath *path, struct queue *queue, size_t chain)
{
    struct burst burst;

    if (burst_begin(path, &burst, queue) < 0)
        return FAILED;
    for (struct deferred *next = queue->deferred; next; next = next->next)
        if (!burst_add(&burst, &next->packet, &next->segment, next->hop))
            break;
    return burst_end(path, &burst, chain) < 0 ? FAILED : burst.count ? MORE : IDLE;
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

/* Reads go straight into the memory of the channel's datagram queue, if that has room. A tap wants
 * each frame in one piece. */
static uint8_t *place_for_reads(struct datapath *path, struct channel *channel)
{
    struct backlog *backlog = &channel->backlog;
    uint8_t *place = NULL;

    Py_CLEAR(backlog->owner);
    if (path->tap || !channel->datagrams)
        return backlog->bytes;
    backlog->owner = (struct queue *)Py_NewRef((PyObject *)channel->datagrams);
    queue_lock(backlog->owner);
    place = queue_begin_reading(backlog->owner, BACKLOG_SIZE);
    queue_unlock(backlog->owner);
    if (!place)
        Py_CLEAR(backlog->owner);
    return place ? place : backlog->bytes;
}

/* Returns MORE if the backlog filled up before TUN was empty. */
static enum transmit backlog_fill(struct datapath *path, struct channel *channel)
{
    struct backlog *backlog = &channel->backlog;
    uint8_t *bytes = place_for_reads(path, channel);
    size_t used = 0, reads = 0, good = 0;
    int error = 0;

    Py_BEGIN_ALLOW_THREADS
    for (; reads < BATCH && BACKLOG_SIZE - used >= TUN_MAX_READ; reads++) {
        ssize_t length = read(channel->tun, bytes + used, TUN_MAX_READ);
        if (length < 0) {
            error = errno;
            break;
        }
        if (tx_packet_parse(&backlog->packets[good], bytes + used, length)) {
            good++;
            used += length;
        }
    }
    Py_END_ALLOW_THREADS

    if (backlog->owner)
        byte_ring_advance(&backlog->owner->reads, used);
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

static struct queue *queue_for(const struct channel *channel, const struct hop *hop)
{
    return hop->queue->connected || !channel->datagrams ? hop->queue : channel->datagrams;
}

/* Sends packets of the backlog, from the next one on, while their hops share `first`'s queue. */
static enum transmit backlog_send(struct datapath *path, struct channel *channel, struct hop *first,
                                  struct queue *queue, size_t chain)
{
    struct backlog *backlog = &channel->backlog;
    struct burst burst;

    if (!queue->deferred) {
        if (burst_begin(path, &burst, queue) < 0)
            return FAILED;
        while (backlog->next < backlog->count && burst.count < burst.room) {
            const struct tx_packet *packet = &backlog->packets[backlog->next];
            struct hop *hop = find_hop(path, packet);
            if (!hop || queue_for(channel, hop) != queue)
                break;
            if (burst_add(&burst, packet, &backlog->next_segment, hop))
                backlog_advance(backlog);
        }
        if (burst_end(path, &burst, chain) < 0)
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

static enum transmit backlog_upcall(struct datapath *path, struct backlog *backlog)
{
    const struct tx_packet *packet = &backlog->packets[backlog->next];
    size_t header = sizeof packet->offload;

    if (backlog->next_segment) { /* its hop went away half way through */
        path->counters.drop_send_failed += packet->segments - backlog->next_segment;
        backlog_advance(backlog);
        return MORE;
    }
    backlog_advance(backlog);
    PyObject *result = PyObject_CallMethod(path->upcalls, "tx_miss", "y#n", packet->ip - header,
                                           (Py_ssize_t)(header + packet->length),
                                           (Py_ssize_t)packet->segment_length);
    return discard_result(result) < 0 ? FAILED : MORE;
}

static enum transmit serve_next(struct datapath *path, struct channel *channel, size_t chain)
{
    struct hop *hop = find_hop(path, &channel->backlog.packets[channel->backlog.next]);
    if (!hop)
        return backlog_upcall(path, &channel->backlog);

    struct queue *queue = queue_for(channel, hop);
    Py_INCREF((PyObject *)hop);
    Py_INCREF((PyObject *)queue);
    enum transmit step = backlog_send(path, channel, hop, queue, chain);
    Py_DECREF(queue);
    Py_DECREF(hop);
    return step;
}

static enum transmit serve_tun(struct datapath *path, struct channel *channel, size_t chain)
{
    struct backlog *backlog = &channel->backlog;
    enum transmit tun = backlog->next < backlog->count ? MORE : backlog_fill(path, channel);

    while (tun != FAILED && backlog->next < backlog->count) {
        enum transmit step = serve_next(path, channel, chain);
        if (step != MORE)
            return step;
    }
    return tun;
}

static enum transmit transmit(struct datapath *path, struct channel *channel, size_t chain)
{
    bool is_first = channel == path->channels;
    int received = datapath_deliver(path, channel);
    enum transmit deferred = received < 0 ? FAILED : is_first ? serve_congested(path, chain) : IDLE;
    enum transmit tun = deferred == FAILED ? FAILED : serve_tun(path, channel, chain);

    if (tun == FAILED || datapath_wake_channels(path) < 0)
        return FAILED;
    if (received || deferred == MORE)
        return MORE;
    return tun == IDLE && is_first && path->congested ? PARTLY_FULL : tun;
}

PyObject *datapath_transmit(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    struct datapath *path = (struct datapath *)self;
    Py_ssize_t index = count == 2 ? PyLong_AsSsize_t(args[0]) : -1;
    Py_ssize_t chain = index >= 0 ? PyLong_AsSsize_t(args[1]) : -1;

    if ((size_t)index >= path->channel_count || chain < 1)
        return PyErr_Occurred()
                   ? NULL
                   : PyErr_Format(PyExc_ValueError, "that needs a channel and a chain");
    struct channel *channel = &path->channels[index];
    if (channel->in_use)
        return PyErr_Format(PyExc_RuntimeError, "only one thread at a time may serve a channel");
    channel->in_use = true;
    enum transmit result = transmit(path, channel, chain);
    channel->in_use = false;
    return result == FAILED ? NULL : PyLong_FromLong(result);
}

PyObject *datapath_send(PyObject *self, PyObject *args)
{
    struct datapath *path = (struct datapath *)self;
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
        if (burst_end(path, &burst, BATCH) < 0)
            return NULL;
        if (!burst.count)
            break;
    }
    if (segment < packet.segments)
        defer_or_drop(path, hop, &packet, segment);
    return datapath_wake_channels(path) < 0 ? NULL : Py_NewRef(Py_None);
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
    if (!burst_add_frame(&burst, PyBytes_AsString(frame), length, hop))
        count_unsent(path, hop->queue, 1);
    return burst_end(path, &burst, 1) < 0 ? NULL : Py_NewRef(Py_None);
}
