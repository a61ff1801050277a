/* From the wire to TUN: sort a batch of completions, check and coalesce the IP packets, write them,
 * post the buffers again. Several threads may be here at once, so all scratch space is on the
 * stack. The GIL is released from the first checksum to the last write. */
#include "datapath.h"

#include <netinet/icmp6.h>
#include <sched.h>
#include <string.h>

enum { FLOOD = 16 }; /* packets in one batch */

/* Completions of one lane, in the order polled. */
struct batch {
    struct lane *lane;
    struct ring_receive receives[BATCH];
    struct iovec packets[BATCH];
    size_t receive_count, packet_count;
    size_t credits, credit_frames;
};

static bool is_own_multicast(const struct lane *lane, const struct ring_completion *done,
                             const uint8_t *grh)
{
    static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};

    if (done->src_qp != lane->qp_num || !(done->flags & RING_WC_GRH))
        return false;
    return !memcmp(grh + GRH_SOURCE_GID, lane->gid, sizeof lane->gid) ||
           (!memcmp(lane->gid, ipv4_prefix, sizeof ipv4_prefix) &&
            !memcmp(grh + GRH_SOURCE_IPV4, lane->gid + sizeof ipv4_prefix, 4));
}

static bool is_neighbour_discovery(const uint8_t *ip, size_t length)
{
    return length > IPV6_SIZE && ip[IPV6_PROTOCOL] == IPPROTO_ICMPV6 &&
           (ip[IPV6_SIZE] == ND_NEIGHBOR_SOLICIT || ip[IPV6_SIZE] == ND_NEIGHBOR_ADVERT);
}

static int take_frame(struct datapath *path, struct batch *batch, const uint8_t *frame,
                      size_t length)
{
    if (length < FRAME_HEADER_SIZE) {
        path->counters.drop_runt++;
        return 0;
    }
    uint16_t type = load16(frame);
    if (type == FRAME_CREDIT && batch->lane->connected) {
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
        return discard_result(
            PyObject_CallMethod(path->observer, "frame_received", "y#", frame, (Py_ssize_t)length));
    if (ip_size < IPV4_SIZE)
        path->counters.drop_runt++;
    else if (is_ipv4(ip) != (type == FRAME_IPV4))
        path->counters.drop_bad_header++;
    else
        batch->packets[batch->packet_count++] = (struct iovec){(void *)ip, ip_size};
    return 0;
}

static int take_completion(struct datapath *path, struct batch *batch,
                           const struct ring_completion *done)
{
    struct lane *lane = batch->lane;
    size_t slot = (uint32_t)done->wr_id, length = done->byte_len;

    if (done->status)
        return datapath_fail_lane(path, lane, done->status);
    if (!(done->flags & RING_WC_RECEIVE) || slot >= lane->send_slots + lane->receive_slots)
        return 0;
    batch->receives[batch->receive_count++] = lane_receive(lane, slot);

    const uint8_t *buffer = lane_slot(lane, slot);
    size_t skipped = lane->connected ? 0 : GRH_SIZE;
    if (length < skipped || length > lane->slot_size) {
        path->counters.drop_bad_length++;
        return 0;
    }
    if (!lane->connected && is_own_multicast(lane, done, buffer))
        return 0;
    return take_frame(path, batch, buffer + skipped, length - skipped);
}

static void deliver(struct datapath *path, const struct batch *batch)
{
    size_t verdicts[ARRIVAL_BAD_CHECKSUM + 1] = {0}, writes = 0, refused = 0;
    struct arrival arrivals[BATCH];
    struct delivery delivery;

    Py_BEGIN_ALLOW_THREADS
    for (const struct iovec *at = batch->packets; at < batch->packets + batch->packet_count; at++) {
        struct arrival *next = &arrivals[verdicts[ARRIVAL_GOOD]];
        verdicts[arrival_parse(next, at->iov_base, at->iov_len)]++;
    }
    coalesce(arrivals, verdicts[ARRIVAL_GOOD], path->coalescing);
    for (struct arrival *run = arrivals; run < arrivals + verdicts[ARRIVAL_GOOD]; run++) {
        if (!run->last)
            continue;
        delivery_prepare(&delivery, run);
        if (writev(path->tun, delivery.parts, delivery.count) < 0)
            refused += run->run_packets; /* the interface is down, say */
        else
            writes++;
    }
    /* A reader that shares our CPU must have its turn, or its socket overflows with packets that
     * have already cost all their work. */
    if (batch->packet_count >= FLOOD)
        sched_yield();
    Py_END_ALLOW_THREADS

    path->counters.tun_writes += writes;
    path->counters.drop_refused_by_host += refused;
    path->counters.drop_bad_header += verdicts[ARRIVAL_BAD_HEADER];
    path->counters.drop_bad_length += verdicts[ARRIVAL_BAD_LENGTH];
    path->counters.drop_bad_checksum += verdicts[ARRIVAL_BAD_CHECKSUM];
}

/* Credits count, in both directions, only once the batch's receives are posted again. */
static int settle_credits(struct datapath *path, const struct batch *batch)
{
    struct lane *lane = batch->lane;

    lane->credits += batch->credits;
    lane->owed += batch->receive_count - batch->credit_frames;
    if (lane_owes_credits(lane)) {
        lane_lock(lane);
        int result = lane_return_credits(lane);
        lane_unlock(lane);
        Py_ssize_t room = result < 0 ? -1 : ring->send_room(lane->qp);
        if (room < 0)
            return datapath_fail_lane(path, lane, 0);
        if (batch->receive_count && (size_t)room < lane->send_slots / 2 &&
            discard_result(PyObject_CallMethod(path->observer, "sends_piling_up", NULL)) < 0)
            return -1;
    }
    if (lane->greeted || !batch->credit_frames)
        return 0;
    lane->greeted = true;
    return discard_result(PyObject_CallMethod(path->observer, "lane_greeted", "O", lane));
}

static int handle(struct datapath *path, struct lane *lane, const struct ring_completion *done,
                  size_t count)
{
    struct batch batch;

    batch.lane = lane;
    batch.receive_count = batch.packet_count = batch.credits = batch.credit_frames = 0;
    for (size_t i = 0; i < count; i++)
        if (take_completion(path, &batch, &done[i]) < 0)
            return -1;
    if (batch.packet_count)
        deliver(path, &batch);
    if (lane->closed)
        return 0;
    if (batch.receive_count &&
        ring->post_receives(lane->qp, lane->region, batch.receives, batch.receive_count) < 0)
        return datapath_fail_lane(path, lane, 0);
    return lane->connected ? settle_credits(path, &batch) : 0;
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
        PyObject *lane = Py_XNewRef(PyDict_GetItem(path->lanes, key)); /* none once it is closed */
        Py_DECREF(key);
        int result = lane && Py_IS_TYPE(lane, lane_type)
                         ? handle(path, (struct lane *)lane, done, count)
                         : 0;
        Py_XDECREF(lane);
        if (result < 0)
            return NULL;
    }
}
