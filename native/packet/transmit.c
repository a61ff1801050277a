/* From TUN to the wire: read a batch, look up each packet's hop, cut the packets into a lane's
 * send slots, post. The GIL is released for the reads, for long copies and in the post. */
#include "datapath.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <unistd.h>

enum transmit { FAILED = -1, IDLE, MORE, FULL }; /* as ibpy.completion.Transmit */

enum { DHCP_SERVER_PORT = 67, DHCPV6_SERVER_PORT = 547, WORTH_RELEASING_THE_GIL = 16 << 10 };

/* Frames for one lane, planned with the GIL and the lane's lock held, and written without the GIL.
 * Each holds a reference to its hop. */
struct burst {
    struct lane *lane;
    size_t room, count, bytes;
    struct {
        const struct departure *packet;
        size_t segment;
        struct hop *hop;
    } frames[BATCH];
};

/* Takes the lane's lock. A lane that has failed has no room. */
static int burst_begin(struct datapath *path, struct burst *burst, struct lane *lane)
{
    lane_lock(lane);
    Py_ssize_t room = lane->closed ? 0 : lane_room(lane);
    burst->lane = lane;
    burst->room = room < 0 ? 0 : Py_MIN(room, BATCH);
    burst->count = burst->bytes = 0;
    if (room < 0 && datapath_fail_lane(path, lane, 0) < 0) {
        lane_unlock(lane);
        return -1;
    }
    return 0;
}

/* Adds segments from `*segment` on while there is room, and says whether the packet is finished. */
static bool burst_add(struct burst *burst, const struct departure *packet, size_t *segment,
                      struct hop *hop)
{
    for (; *segment < packet->segments && burst->count < burst->room; ++*segment) {
        burst->frames[burst->count].packet = packet;
        burst->frames[burst->count].segment = *segment;
        burst->frames[burst->count++].hop = (struct hop *)Py_NewRef((PyObject *)hop);
        burst->bytes += packet->longest;
        hop->packets++;
    }
    return *segment == packet->segments;
}

static uint8_t *burst_slot(const struct burst *burst, size_t index)
{
    return lane_slot(burst->lane, (burst->lane->sent + index) % burst->lane->send_slots);
}

static void burst_write(const struct burst *burst, struct ring_send *sends)
{
    PyThreadState *thread = burst->bytes >= WORTH_RELEASING_THE_GIL ? PyEval_SaveThread() : NULL;
    for (size_t i = 0; i < burst->count; i++) {
        const struct departure *packet = burst->frames[i].packet;
        uint8_t *frame = burst_slot(burst, i);
        store32(frame, (uint32_t)(is_ipv4(packet->ip) ? FRAME_IPV4 : FRAME_IPV6) << 16);
        size_t length =
            departure_write(packet, burst->frames[i].segment, frame + FRAME_HEADER_SIZE);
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
    if (result == 0 && lane_post(burst->lane, sends, burst->count, chain) < 0) {
        path->counters.drop_send_failed += burst->count;
        result = datapath_fail_lane(path, burst->lane, 0);
    } else if (result == 0) {
        path->counters.tx_packets += burst->count;
        path->counters.tx_bytes += bytes;
    }
    lane_unlock(burst->lane);
    for (size_t i = 0; i < burst->count; i++)
        Py_DECREF(burst->frames[i].hop);
    return result;
}

static void count_unsent(struct datapath *path, const struct lane *lane, size_t frames)
{
    *(lane->closed ? &path->counters.drop_send_failed : &path->counters.drop_send_queue_full) +=
        frames;
}

static bool is_udp_to(const struct departure *packet, uint16_t port)
{
    size_t header = ip_header_size(packet->ip);
    return ip_protocol(packet->ip) == IPPROTO_UDP && packet->length >= header + UDP_SIZE &&
           load16(packet->ip + header + UDP_DESTINATION) == port;
}

/* Python follows the host's multicast reports, and warns of DHCP. */
static bool concerns_python(const struct departure *packet)
{
    const uint8_t *ip = packet->ip;

    if (is_ipv6(ip))
        return ip_destination(ip)[0] == 0xff &&
               (ip_protocol(ip) == IPPROTO_HOPOPTS || is_udp_to(packet, DHCPV6_SERVER_PORT));
    if (load32(ip_destination(ip)) == INADDR_BROADCAST)
        return is_udp_to(packet, DHCP_SERVER_PORT);
    return ip_protocol(ip) == IPPROTO_IGMP;
}

/* A borrowed hop that can take the packet, or NULL if Python must look at it. */
static struct hop *find_hop(struct datapath *path, const struct departure *packet)
{
    if (concerns_python(packet))
        return NULL;
    PyObject *addresses = PyBytes_FromStringAndSize((const char *)ip_source(packet->ip),
                                                    2 * ip_address_size(packet->ip));
    if (!addresses) {
        PyErr_Clear(); /* Python's turn will fail in the same way, and raise */
        return NULL;
    }
    PyObject *found = PyDict_GetItem(path->hops, addresses);
    Py_DECREF(addresses);
    if (!found || !Py_IS_TYPE(found, hop_type))
        return NULL;
    struct hop *hop = (struct hop *)found;
    return hop->closed || hop->lane->closed || packet->longest > (size_t)hop->mtu ? NULL : hop;
}

static void stage_advance(struct stage *stage)
{
    stage->next++;
    stage->next_segment = 0;
}

/* Returns MORE if the stage filled up before TUN ran dry. */
static enum transmit stage_fill(struct datapath *path)
{
    struct stage *stage = &path->stage;
    size_t used = 0, reads = 0, good = 0;
    int error = 0;

    Py_BEGIN_ALLOW_THREADS
    for (; reads < BATCH && STAGE_SIZE - used >= TUN_LONGEST_READ; reads++) {
        ssize_t length = read(path->tun, stage->bytes + used, TUN_LONGEST_READ);
        if (length < 0) {
            error = errno;
            break;
        }
        if (departure_parse(&stage->packets[good], stage->bytes + used, length)) {
            good++;
            used += length;
        }
    }
    Py_END_ALLOW_THREADS

    stage->count = good;
    stage->next = stage->next_segment = 0;
    path->counters.tun_reads += reads;
    path->counters.drop_bad_offload += reads - good;
    if (error && error != EAGAIN && error != EINTR) {
        errno = error;
        PyErr_SetFromErrno(PyExc_OSError);
        return FAILED;
    }
    return error ? IDLE : MORE;
}

/* Sends the staged packets, from the next one on, for as long as their hops are on `lane`. */
static enum transmit stage_send(struct datapath *path, struct lane *lane, size_t chain)
{
    struct stage *stage = &path->stage;
    struct ring_send sends[BATCH];
    struct burst burst;

    if (burst_begin(path, &burst, lane) < 0)
        return FAILED;
    while (stage->next < stage->count && burst.count < burst.room) {
        const struct departure *packet = &stage->packets[stage->next];
        struct hop *hop = find_hop(path, packet);
        if (!hop || hop->lane != lane)
            break;
        if (burst_add(&burst, packet, &stage->next_segment, hop))
            stage_advance(stage);
    }
    burst_write(&burst, sends);
    if (burst_end(path, &burst, sends, chain) < 0)
        return FAILED;

    if (burst.room) {
        lane->lossy = false;
    } else if (lane->lossy || lane->closed) {
        count_unsent(path, lane, stage->packets[stage->next].segments - stage->next_segment);
        stage_advance(stage);
    } else {
        path->held_up_by = (struct lane *)Py_NewRef((PyObject *)lane);
        return FULL;
    }
    return MORE;
}

static enum transmit stage_hand_up(struct datapath *path)
{
    const struct departure *packet = &path->stage.packets[path->stage.next];
    size_t header = sizeof packet->offload;

    if (path->stage.next_segment) { /* its hop went away half way through */
        path->counters.drop_send_failed += packet->segments - path->stage.next_segment;
        stage_advance(&path->stage);
        return MORE;
    }
    stage_advance(&path->stage);
    PyObject *result =
        PyObject_CallMethod(path->observer, "packet_unsent", "y#n", packet->ip - header,
                            (Py_ssize_t)(header + packet->length), (Py_ssize_t)packet->longest);
    return discard_result(result) < 0 ? FAILED : MORE;
}

static enum transmit transmit(struct datapath *path, size_t chain)
{
    struct stage *stage = &path->stage;
    enum transmit tun = stage->next < stage->count ? MORE : stage_fill(path);

    Py_CLEAR(path->held_up_by);
    while (tun != FAILED && stage->next < stage->count) {
        struct hop *hop = find_hop(path, &stage->packets[stage->next]);
        Py_XINCREF((PyObject *)hop);
        enum transmit step = hop ? stage_send(path, hop->lane, chain) : stage_hand_up(path);
        Py_XDECREF((PyObject *)hop);
        if (step != MORE)
            return step;
    }
    return tun;
}

PyObject *datapath_transmit(PyObject *self, PyObject *argument)
{
    struct datapath *path = (struct datapath *)self;
    Py_ssize_t chain = PyLong_AsSsize_t(argument);

    if (chain < 1)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "chain must be positive");
    if (path->stage.in_use)
        return PyErr_Format(PyExc_RuntimeError, "only one thread at a time may transmit");
    path->stage.in_use = true;
    enum transmit result = transmit(path, chain);
    path->stage.in_use = false;
    return result == FAILED ? NULL : PyLong_FromLong(result);
}

PyObject *datapath_send(PyObject *self, PyObject *args)
{
    struct datapath *path = (struct datapath *)self;
    struct ring_send sends[BATCH];
    struct departure packet;
    struct burst burst;
    struct hop *hop;
    PyObject *read;
    size_t segment = 0;

    if (!PyArg_ParseTuple(args, "O!S", hop_type, &hop, &read))
        return NULL;
    if (!departure_parse(&packet, (uint8_t *)PyBytes_AsString(read), PyBytes_Size(read)) ||
        packet.longest > (size_t)hop->mtu)
        return PyErr_Format(PyExc_ValueError, "the packet is malformed or too long for its hop");
    do {
        if (burst_begin(path, &burst, hop->lane) < 0)
            return NULL;
        burst_add(&burst, &packet, &segment, hop);
        burst_write(&burst, sends);
        if (burst_end(path, &burst, sends, BATCH) < 0)
            return NULL;
    } while (burst.count && segment < packet.segments);
    count_unsent(path, hop->lane, packet.segments - segment);
    return Py_NewRef(Py_None);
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
    if (burst_begin(path, &burst, hop->lane) < 0)
        return NULL;
    if (burst.room) {
        memcpy(burst_slot(&burst, 0), PyBytes_AsString(frame), length);
        burst.frames[burst.count++].hop = (struct hop *)Py_NewRef((PyObject *)hop);
    } else {
        count_unsent(path, hop->lane, 1);
    }
    struct ring_send send = {.spans[0].length = length};
    return burst_end(path, &burst, &send, 1) < 0 ? NULL : Py_NewRef(Py_None);
}
