/* A pcap of the fabric. Every sender appends its own packets, each with a single write.
 * RoCE v2 is written as Ethernet, and InfiniBand in ERF records, as ibdump does. CRCs are zero.
 */
#include "objects.h"

#include <endian.h>
#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#define PCAP_NANOSECOND_MAGIC 0xa1b23c4d

enum {
    LINKTYPE_ETHERNET = 1,
    LINKTYPE_ERF = 197,
    ERF_BYTES = 16,
    ERF_INFINIBAND = 21,
    ERF_VARYING_LENGTH = 4,
    LRH_BYTES = 8,
    LRH_BEFORE_BTH = 2,
    LRH_BEFORE_GRH = 3,
    VCRC_BYTES = 2,
    ETHERTYPE_IPV4 = 0x0800,
    ETHERTYPE_IPV6 = 0x86dd,
    ROCE_PORT = 4791,
    FIRST_DYNAMIC_PORT = 0xc000,
};

int capture_write_preamble(int file, bool infiniband)
{
    struct {
        uint32_t magic;
        uint16_t major, minor;
        uint32_t reserved[2], snapshot_length, link_type;
    } header = {
        PCAP_NANOSECOND_MAGIC, 2, 4, {0}, 65535, infiniband ? LINKTYPE_ERF : LINKTYPE_ETHERNET,
    };
    return write(file, &header, sizeof header) < 0 ? errno : 0;
}

void capture_close(struct node *node)
{
    if (node->capture_file >= 0)
        close(node->capture_file);
    node->capture_file = -1;
}

void capture_refresh(struct node *node)
{
    struct shared_fabric *shared = node->fabric.shared;
    uint32_t capture = atomic_load(&shared->capture);
    if (capture == node->capture)
        return;
    node->capture = capture;
    capture_close(node);
    if (capture % 2)
        node->capture_file = open(shared->capture_path, O_WRONLY | O_APPEND | O_CLOEXEC);
}

static uint8_t *put_mac(uint8_t *out, const union ibv_gid *gid)
{
    uint32_t low;
    memcpy(&low, gid->raw + 12, sizeof low);
    low = be32toh(low);
    if (!gid_is_multicast(gid))
        return put_be(put_be(out, 0x0200, 2), low, 4);
    if (gid_is_ipv4(gid))
        return put_be(put_be(out, 0x01005e, 3), low & 0x7fffff, 3);
    return put_be(put_be(out, 0x3333, 2), low, 4);
}

/* `inner` is the length from the BTH to the ICRC. */
static uint8_t *put_roce(uint8_t *out, const struct packet *packet, const uint8_t *grh,
                         size_t inner)
{
    bool ipv4 = travels_over_ipv4(&packet->route, false);
    size_t ip_header = ipv4 ? IPV4_BYTES : GRH_BYTES;
    out = put_mac(put_mac(out, &packet->route.dgid), &packet->route.sgid);
    out = put_be(out, ipv4 ? ETHERTYPE_IPV4 : ETHERTYPE_IPV6, 2);
    out = mempcpy(out, grh + GRH_BYTES - ip_header, ip_header);
    out = put_be(put_be(out, FIRST_DYNAMIC_PORT | packet->src_qp, 2), ROCE_PORT, 2);
    return put_be(put_be(out, UDP_BYTES + inner, 2), 0, 2);
}

static uint8_t *put_infiniband(uint8_t *out, const struct packet *packet, const uint8_t *grh,
                               size_t inner, struct timespec time)
{
    const struct route *route = &packet->route;
    size_t grh_bytes = route->global ? GRH_BYTES : 0, length = LRH_BYTES + grh_bytes + inner;
    uint64_t stamp = htole64((uint64_t)time.tv_sec << 32 | ((uint64_t)time.tv_nsec << 32) / SECOND);
    out = mempcpy(out, &stamp, sizeof stamp);
    out = put_be(put_be(out, ERF_INFINIBAND, 1), ERF_VARYING_LENGTH, 1);
    out = put_be(put_be(out, ERF_BYTES + length + VCRC_BYTES, 2), length + VCRC_BYTES, 4);

    out = put_be(out, route->sl << 4 | (route->global ? LRH_BEFORE_GRH : LRH_BEFORE_BTH), 2);
    out = put_be(put_be(put_be(out, route->dlid, 2), length / 4, 2), route->slid, 2);
    return mempcpy(out, grh, grh_bytes);
}

static void record(struct node *node, const struct packet *packet, bool infiniband, int file)
{
    static const uint8_t zeros[3 + ICRC_BYTES + VCRC_BYTES];
    uint8_t transport[MAX_TRANSPORT_HEADERS], grh[GRH_BYTES], outer[128];
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);

    size_t headers = write_transport_headers(transport, packet);
    size_t payload = wire_payload_length(packet), trailer = -payload % 4 + ICRC_BYTES;
    size_t inner = headers + payload + trailer;
    write_network_header(grh, packet, infiniband, headers);
    uint8_t *end = infiniband ? put_infiniband(outer, packet, grh, inner, time)
                              : put_roce(outer, packet, grh, inner);
    size_t vcrc = infiniband ? VCRC_BYTES : 0;
    uint32_t length = end - outer + inner + vcrc;
    uint32_t header[] = {time.tv_sec, time.tv_nsec, length, length};
    struct iovec parts[] = {
        {header, sizeof header},
        {outer, end - outer},
        {transport, headers},
        {(void *)(packet + 1), payload},
        {(void *)zeros, trailer + vcrc},
    };
    if (node->trace)
        trace_frame(node->trace, infiniband ? LINKTYPE_ERF : LINKTYPE_ETHERNET, parts + 1,
                    LENGTH(parts) - 1);
    if (file >= 0 && writev(file, parts, LENGTH(parts)) < 0)
        capture_close(node);
}

void capture_sent(struct node *node, struct packet *packet, bool infiniband)
{
    record(node, packet, infiniband, node->capture_file);
    if (node->trace)
        packet->flags |= TRACED;
}

/* Completes a trace with the packets of a peer that keeps none. */
void capture_received(struct node *node, const struct packet *packet, bool infiniband)
{
    if (!(packet->flags & TRACED))
        record(node, packet, infiniband, -1);
}
