/* From the wire to TUN: sort a batch of completions, check and coalesce the IP packets, write them,
 * post the buffers again. Several threads may be here at once, so all scratch space is on the
 * stack. The GIL is released from the first checksum to the last write.
 *
 * With several channels, the thread that polls only sorts. Each flow's packets then wait in one
 * channel, whose thread does the rest. */
#include "datapath.h"

#include <netinet/icmp6.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { UDP_BURST = 16 }; /* packets in one batch */
enum { PAUSES_PER_PREEMPTION = 32 };

static bool is_own_multicast(const struct datapath *path, const struct queue *queue,
                             const struct ring_completion *done, const uint8_t *grh)
{
    static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};
    bool is_ours = done->src_qp == queue->qp_num;

    for (size_t i = 1; i < path->channel_count; i++)
        is_ours |=
            path->channels[i].datagrams && path->channels[i].datagrams->qp_num == done->src_qp;
    if (!is_ours || !(done->flags & RING_WC_GRH))
        return false;
    return !memcmp(grh + GRH_SOURCE_GID, queue->gid, sizeof queue->gid) ||
           (!memcmp(queue->gid, ipv4_prefix, sizeof ipv4_prefix) &&
            !memcmp(grh + GRH_SOURCE_IPV4, queue->gid + sizeof ipv4_prefix, 4));
}

static bool is_neighbour_discovery(const uint8_t *ip, size_t length)
{
    return length > IPV6_SIZE && ip[IPV6_PROTOCOL] == IPPROTO_ICMPV6 &&
           ip[IPV6_SIZE] >= ND_ROUTER_SOLICIT && ip[IPV6_SIZE] <= ND_REDIRECT;
}

static int hand_up(struct datapath *path, const uint8_t *frame, size_t length)
{
    return discard_result(
        PyObject_CallMethod(path->upcalls, "rx_control", "y#", frame, (Py_ssize_t)length));
}

/* Of the addresses, and of the ports of what is not a fragment. */
static uint32_t flow_hash(const uint8_t *ip, size_t length)
{
    const uint32_t golden_ratio = 0x9e3779b1;
    uint32_t hash = 0;

    if (!ip_header_fits(ip, length))
        return 0;
    for (size_t i = 0; i < 2 * ip_address_size(ip); i += 4)
        hash = (hash ^ load32(ip_source(ip) + i)) * golden_ratio;
    bool has_ports = ip_protocol(ip) == IPPROTO_TCP || ip_protocol(ip) == IPPROTO_UDP;
    if (has_ports && !ip_is_fragment(ip) && length >= ip_header_size(ip) + 4)
        hash = (hash ^ load32(ip + ip_header_size(ip))) * golden_ratio;
    return (hash ^ hash >> 16) * golden_ratio;
}

static void batch_init(struct batch *batch, struct queue *queue, struct queue *buffers)
{
    batch->queue = queue;
    batch->buffers = buffers;
    batch->receive_count = batch->packet_count = batch->credits = batch->credit_frames = 0;
    batch->next = NULL;
}

void batch_free(struct batch *batch)
{
    Py_DECREF(batch->queue);
    Py_DECREF(batch->buffers);
    PyMem_Free(batch);
}

/* The batch in which a packet is to wait: one in its flow's channel, or else the poller's own. */
static struct batch *batch_for(struct datapath *path, struct batch *own, const uint8_t *ip,
                               size_t length)
{
    if (path->channel_count == 1)
        return own;
    struct channel *channel =
        &path->channels[(uint64_t)flow_hash(ip, length) * path->channel_count >> 32];
    struct batch *last = channel->first_received ? channel->last_received : NULL;
    if (last && last->queue == own->queue && last->receive_count < BATCH)
        return last;

    struct batch *next = PyMem_Malloc(sizeof *next);
    if (!next)
        return own;
    batch_init(next, own->queue, own->buffers);
    Py_INCREF((PyObject *)own->queue);
    Py_INCREF((PyObject *)own->buffers);
    *(last ? &last->next : &channel->first_received) = next;
    channel->needs_wakeup |= !last;
    return channel->last_received = next;
}

/* Its buffer, which is the last in `own`, goes with it. */
static void add_packet(struct datapath *path, struct batch *own, struct arrival packet)
{
    struct ring_receive buffer = own->receives[--own->receive_count];
    struct batch *batch = batch_for(path, own, packet.ip, packet.length);
    batch->receives[batch->receive_count++] = buffer;
    batch->packets[batch->packet_count++] = packet;
    path->counters.rx_checksums_offloaded += packet.verified;
}

static int receive_frame(struct datapath *path, struct batch *batch, const uint8_t *frame,
                         size_t length, bool verified)
{
    if (length < FRAME_HEADER_SIZE) {
        path->counters.drop_runt++;
        return 0;
    }
    uint16_t type = load16(frame);
    if (type == FRAME_CREDIT && batch->queue->connected) {
        batch->credits += load16(frame + 2);
        batch->credit_frames++;
        return 0;
    }

    path->counters.rx_packets++;
    path->counters.rx_bytes += length;
    if (datapath_tap(path, frame, length, Py_None) < 0)
        return -1;
    const uint8_t *ip = frame + FRAME_HEADER_SIZE;
    size_t ip_size = length - FRAME_HEADER_SIZE;
    if (type != FRAME_IPV4 && (type != FRAME_IPV6 || is_neighbour_discovery(ip, ip_size)))
        return hand_up(path, frame, length);
    if (ip_size < IPV4_SIZE)
        path->counters.drop_runt++;
    else if (is_ipv4(ip) != (type == FRAME_IPV4))
        path->counters.drop_bad_header++;
    else if (path->dhcp && is_ipv4(ip) && is_udp_to(ip, ip_size, DHCP_CLIENT_PORT))
        return hand_up(path, frame, length);
    else
        add_packet(path, batch, (struct arrival){ip, ip_size, verified});
    return 0;
}

static int handle_completion(struct datapath *path, struct batch *batch,
                             const struct ring_completion *done)
{
    struct queue *queue = batch->queue;
    size_t slot = (uint32_t)done->wr_id, length = done->byte_len;

    bool is_receive = done->flags & RING_WC_RECEIVE && slot < batch->buffers->receive_slots;
    if (is_receive)
        batch->receives[batch->receive_count++] = queue_receive(batch->buffers, slot);
    if (is_srq(queue))
        return 0; /* its connection has gone, but the others need the buffer */
    if (done->status)
        return datapath_fail_queue(path, queue, done->status);
    if (!is_receive)
        return 0;

    const uint8_t *buffer = queue_bytes(batch->buffers, slot * batch->buffers->slot_size);
    size_t skipped = queue->connected ? 0 : GRH_SIZE;
    if (length < skipped || length > batch->buffers->slot_size) {
        path->counters.drop_bad_length++;
        return 0;
    }
    if (!queue->connected && is_own_multicast(path, queue, done, buffer))
        return 0;
    bool verified = queue->offloads_checksums && done->flags & RING_WC_IP_CHECKSUMS_GOOD;
    return receive_frame(path, batch, buffer + skipped, length - skipped, verified);
}

/* A reader that shares this CPU must run between bursts, or its socket overflows. A yield could
 * cost us a whole time slice, and then the receive queue overflows. So sleep for a moment, but only
 * while others want the CPU. */
static void let_readers_run(void)
{
    static _Thread_local long preemptions, pauses_left;
    struct rusage usage;

    if (!getrusage(RUSAGE_THREAD, &usage) && usage.ru_nivcsw != preemptions) {
        preemptions = usage.ru_nivcsw;
        pauses_left = PAUSES_PER_PREEMPTION;
    }
    if (pauses_left) {
        pauses_left--;
        usleep(1);
    }
}

static void write_to_tun(struct datapath *path, const struct batch *batch)
{
    size_t counts[RX_BAD_CHECKSUM + 1] = {0}, writes = 0, refused = 0;
    struct rx_packet parsed[BATCH];
    struct tun_write tun_write;

    Py_BEGIN_ALLOW_THREADS
    for (const struct arrival *at = batch->packets; at < batch->packets + batch->packet_count;
         at++) {
        struct rx_packet *next = &parsed[counts[RX_GOOD]];
        counts[rx_packet_parse(next, at->ip, at->length, at->verified)]++;
    }
    coalesce(parsed, counts[RX_GOOD], path->coalescing);
    for (struct rx_packet *run = parsed; run < parsed + counts[RX_GOOD]; run++) {
        if (!run->last)
            continue;
        tun_write_prepare(&tun_write, run);
        if (writev(path->tun, tun_write.parts, tun_write.count) < 0)
            refused += run->run_packets; /* the interface is down, say */
        else
            writes++;
    }
    if (counts[RX_GOOD] >= UDP_BURST && ip_protocol(parsed->ip) == IPPROTO_UDP)
        let_readers_run();
    Py_END_ALLOW_THREADS

    path->counters.tun_writes += writes;
    path->counters.drop_refused_by_host += refused;
    path->counters.drop_bad_header += counts[RX_BAD_HEADER];
    path->counters.drop_bad_length += counts[RX_BAD_LENGTH];
    path->counters.drop_bad_checksum += counts[RX_BAD_CHECKSUM];
}

/* Credits count, in both directions, only once the batch's receives are posted again. */
static int update_credits(struct datapath *path, const struct batch *batch)
{
    struct queue *queue = batch->queue;

    queue->credits += batch->credits;
    queue->credits_to_return += batch->receive_count - batch->credit_frames;
    if (queue_credits_due(queue)) {
        queue_lock(queue);
        int result = queue_return_credits(queue);
        queue_unlock(queue);
        Py_ssize_t room = result < 0 ? -1 : ring->send_room(queue->qp);
        if (room < 0)
            return datapath_fail_queue(path, queue, 0);
        if (batch->receive_count && (size_t)room < queue->send_slots / 2 &&
            discard_result(PyObject_CallMethod(path->upcalls, "reap_sends", NULL)) < 0)
            return -1;
    }
    if (queue->peer_ready || !batch->credit_frames)
        return 0;
    queue->peer_ready = true;
    return discard_result(
        PyObject_CallMethod(path->upcalls, "initial_credits_received", "O", queue));
}

static int finish(struct datapath *path, const struct batch *batch)
{
    struct queue *queue = batch->queue, *buffers = batch->buffers;

    if (batch->packet_count)
        write_to_tun(path, batch);
    if (batch->receive_count && !buffers->closed &&
        ring->post_receives(buffers->qp, buffers->region, batch->receives, batch->receive_count) <
            0)
        return datapath_fail_queue(path, buffers, 0);
    return queue->connected && !queue->closed && !is_srq(queue) ? update_credits(path, batch) : 0;
}

int datapath_deliver(struct datapath *path, struct channel *channel)
{
    struct batch *batch = channel->first_received;
    if (!batch)
        return 0;
    channel->first_received = batch->next;
    int result = finish(path, batch);
    batch_free(batch);
    return result < 0 ? -1 : channel->first_received != NULL;
}

/* A new reference, or NULL once the queue is closed. */
static struct queue *look_up(PyObject *queues, uint32_t number)
{
    PyObject *key = PyLong_FromUnsignedLong(number);
    PyObject *found = key ? PyDict_GetItem(queues, key) : NULL;
    Py_XDECREF(key);
    return found && Py_IS_TYPE(found, queue_type) ? (struct queue *)Py_NewRef(found) : NULL;
}

/* Completions that agree in their queue number and their QP. */
static int handle(struct datapath *path, const struct ring_completion *done, size_t count)
{
    struct queue *buffers = look_up(path->queues, done->wr_id >> 32);
    struct queue *user = buffers && is_srq(buffers) ? look_up(path->on_srq, done->qp_num) : NULL;
    int result = PyErr_Occurred() ? -1 : 0;
    struct batch batch;

    batch_init(&batch, user ? user : buffers, buffers);
    for (size_t i = 0; buffers && i < count && result == 0; i++)
        result = handle_completion(path, &batch, &done[i]);
    if (buffers && result == 0)
        result = datapath_wake_channels(path) < 0 ? -1 : finish(path, &batch);
    Py_XDECREF((PyObject *)user);
    Py_XDECREF((PyObject *)buffers);
    return result;
}

PyObject *datapath_complete(PyObject *self, PyObject *completions)
{
    struct datapath *path = (struct datapath *)self;
    struct ring_completion done[BATCH];
    size_t total, count;

    /* Fetched anew each time round, and copied, because the GIL is released in between. */
    for (size_t start = 0;; start += count) {
        const struct ring_completion *all = ring->completions(completions, &total);
        if (!all)
            return NULL;
        if (start >= total)
            return Py_NewRef(Py_None);
        for (count = 0; count < Py_MIN(BATCH, total - start); count++) {
            const struct ring_completion *next = &all[start + count];
            if (next->wr_id >> 32 != all[start].wr_id >> 32 || next->qp_num != all[start].qp_num)
                break;
            done[count] = *next;
        }
        if (handle(path, done, count) < 0)
            return NULL;
    }
}
