/* From the wire to TUN: sort a batch of completions, check and coalesce the IP packets, write them,
 * post the buffers again. Several threads may be here at once, so all scratch space is on the
 * stack. The GIL is released from the first checksum to the last write. */
#include "datapath.h"

#include <netinet/icmp6.h>
#include <sched.h>
#include <string.h>

enum { YIELD_THRESHOLD = 16 }; /* packets in one batch */

/* Completions of one queue, in the order polled. */
struct batch {
    struct queue *queue;
    struct ring_receive receives[BATCH];
    struct iovec packets[BATCH];
    size_t receive_count, packet_count;
    size_t credits, credit_frames;
};

static bool is_own_multicast(const struct queue *queue, const struct ring_completion *done,
                             const uint8_t *grh)
{
    static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};

    if (done->src_qp != queue->qp_num || !(done->flags & RING_WC_GRH))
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

static int receive_frame(struct datapath *path, struct batch *batch, const uint8_t *frame,
                         size_t length)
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
        batch->packets[batch->packet_count++] = (struct iovec){(void *)ip, ip_size};
    return 0;
}

static int handle_completion(struct datapath *path, struct batch *batch,
                             const struct ring_completion *done)
{
    struct queue *queue = batch->queue;
    size_t slot = (uint32_t)done->wr_id, length = done->byte_len;

    if (done->status)
        return datapath_fail_queue(path, queue, done->status);
    if (!(done->flags & RING_WC_RECEIVE) || slot >= queue->send_slots + queue->receive_slots)
        return 0;
    batch->receives[batch->receive_count++] = queue_receive(queue, slot);

    const uint8_t *buffer = queue_slot(queue, slot);
    size_t skipped = queue->connected ? 0 : GRH_SIZE;
    if (length < skipped || length > queue->slot_size) {
        path->counters.drop_bad_length++;
        return 0;
    }
    if (!queue->connected && is_own_multicast(queue, done, buffer))
        return 0;
    return receive_frame(path, batch, buffer + skipped, length - skipped);
}

static void write_to_tun(struct datapath *path, const struct batch *batch)
{
    size_t counts[RX_BAD_CHECKSUM + 1] = {0}, writes = 0, refused = 0;
    struct rx_packet parsed[BATCH];
    struct tun_write tun_write;

    Py_BEGIN_ALLOW_THREADS
    for (const struct iovec *at = batch->packets; at < batch->packets + batch->packet_count; at++) {
        struct rx_packet *next = &parsed[counts[RX_GOOD]];
        counts[rx_packet_parse(next, at->iov_base, at->iov_len)]++;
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
    /* Let a reader on this CPU run, or its socket overflows and drops packets that we have
     * already paid for. */
    if (batch->packet_count >= YIELD_THRESHOLD)
        sched_yield();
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

static int handle(struct datapath *path, struct queue *queue, const struct ring_completion *done,
                  size_t count)
{
    struct batch batch;

    batch.queue = queue;
    batch.receive_count = batch.packet_count = batch.credits = batch.credit_frames = 0;
    for (size_t i = 0; i < count; i++)
        if (handle_completion(path, &batch, &done[i]) < 0)
            return -1;
    if (batch.packet_count)
        write_to_tun(path, &batch);
    if (queue->closed)
        return 0;
    if (batch.receive_count &&
        ring->post_receives(queue->qp, queue->region, batch.receives, batch.receive_count) < 0)
        return datapath_fail_queue(path, queue, 0);
    return queue->connected ? update_credits(path, &batch) : 0;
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
        uint32_t number = all[start].wr_id >> 32;
        for (count = 0; count < Py_MIN(BATCH, total - start); count++) {
            if (all[start + count].wr_id >> 32 != number)
                break;
            done[count] = all[start + count];
        }

        PyObject *key = PyLong_FromUnsignedLong(number);
        if (!key)
            return NULL;
        PyObject *queue =
            Py_XNewRef(PyDict_GetItem(path->queues, key)); /* none once it is closed */
        Py_DECREF(key);
        int result = queue && Py_IS_TYPE(queue, queue_type)
                         ? handle(path, (struct queue *)queue, done, count)
                         : 0;
        Py_XDECREF(queue);
        if (result < 0)
            return NULL;
    }
}
