/* A packet's headers as they would be on a cable, for the GRH of a receive and for captures. */
#include "packet.h"

#include <infiniband/opcode.h>
#include <netinet/in.h>

enum {
    NEXT_HEADER_IBA = 0x1b,
    OPCODE_SEND_LAST_WITH_INVALIDATE = 0x16,
    OPCODE_SEND_ONLY_WITH_INVALIDATE = 0x17,
    DONT_FRAGMENT = 0x4000,
    IPV4_WITHOUT_OPTIONS = 0x45,
};

uint8_t *put_be(uint8_t *out, uint64_t value, unsigned bytes)
{
    while (bytes--)
        *out++ = value >> 8 * bytes;
    return out;
}

static uint8_t operation_code(const struct packet *packet)
{
    bool first = packet->flags & FIRST, last = packet->flags & LAST;
    /* Opcodes run: first, middle, last, last with immediate, only, only with immediate. */
    unsigned place = last ? (first ? 4 : 2) + !!(packet->flags & WITH_IMMEDIATE) : !first;
    switch (packet->kind) {
    case PACKET_SEND:
        if (packet->flags & WITH_INVALIDATE)
            return first ? OPCODE_SEND_ONLY_WITH_INVALIDATE : OPCODE_SEND_LAST_WITH_INVALIDATE;
        return IBV_OPCODE_SEND_FIRST + place;
    case PACKET_WRITE:
        return IBV_OPCODE_RDMA_WRITE_FIRST + place;
    case PACKET_READ:
        return IBV_OPCODE_RDMA_READ_REQUEST;
    case PACKET_COMPARE_SWAP:
        return IBV_OPCODE_COMPARE_SWAP;
    case PACKET_FETCH_ADD:
        return IBV_OPCODE_FETCH_ADD;
    case PACKET_READ_RESPONSE:
        return IBV_OPCODE_RDMA_READ_RESPONSE_FIRST + MIN(place, 3);
    case PACKET_ATOMIC_RESPONSE:
        return IBV_OPCODE_ATOMIC_ACKNOWLEDGE;
    default:
        return IBV_OPCODE_ACKNOWLEDGE;
    }
}

static bool asks_for_atomic(const struct packet *packet)
{
    return packet->kind == PACKET_COMPARE_SWAP || packet->kind == PACKET_FETCH_ADD;
}

/* On a cable, the operands and the result of an atomic are headers. */
size_t wire_payload_length(const struct packet *packet)
{
    return asks_for_atomic(packet) || packet->kind == PACKET_ATOMIC_RESPONSE ? 0 : packet->length;
}

static uint8_t *write_base_header(uint8_t *out, const struct packet *packet)
{
    uint8_t transport = packet->qp_type == IBV_QPT_UD   ? IBV_OPCODE_UD
                        : packet->qp_type == IBV_QPT_UC ? IBV_OPCODE_UC
                                                        : IBV_OPCODE_RC;
    bool wants_ack = transport == IBV_OPCODE_RC && packet->flags & LAST && !is_response(packet);
    unsigned padding = -wire_payload_length(packet) % 4;
    *out++ = transport + operation_code(packet);
    *out++ = (packet->flags & SOLICITED ? 0x80 : 0) | padding << 4;
    out = put_be(out, packet->pkey, 2);
    out = put_be(out, packet->dest_qp, 4);
    return put_be(out, (uint32_t)wants_ack << 31 | packet->psn, 4);
}

/* The BTH and the extended headers that follow it. Returns their length. */
size_t write_transport_headers(uint8_t *start, const struct packet *packet)
{
    uint8_t *out = write_base_header(start, packet);
    uint64_t values[2] = {0};
    if (wire_payload_length(packet) != packet->length)
        memcpy(values, packet + 1, MIN(sizeof values, packet->length));

    if (packet->qp_type == IBV_QPT_UD) {
        out = put_be(put_be(out, packet->key, 4), packet->src_qp, 4);
    } else if (asks_for_atomic(packet)) {
        bool swaps = packet->kind == PACKET_COMPARE_SWAP;
        out = put_be(put_be(out, packet->address, 8), packet->key, 4);
        out = put_be(put_be(out, values[swaps], 8), swaps ? values[0] : 0, 8);
    } else if (is_response(packet)) {
        if (packet->kind == PACKET_ACK || packet->flags & (FIRST | LAST))
            out = put_be(put_be(out, packet->syndrome, 1), packet->total, 3);
        if (packet->kind == PACKET_ATOMIC_RESPONSE)
            out = put_be(out, values[0], 8);
    } else if (packet->kind != PACKET_SEND && packet->flags & FIRST) {
        out = put_be(put_be(put_be(out, packet->address, 8), packet->key, 4), packet->total, 4);
    }
    if (packet->flags & WITH_IMMEDIATE) /* The verbs keep it in network order. */
        out = mempcpy(out, &packet->immediate, 4);
    if (packet->flags & WITH_INVALIDATE)
        out = put_be(out, packet->immediate, 4);
    return out - start;
}

bool travels_over_ipv4(const struct route *route, bool infiniband)
{
    return !infiniband && gid_is_ipv4(&route->dgid);
}

/* A GRH, an IPv6 header, or an IPv4 header behind 20 zeros. */
void write_network_header(uint8_t grh[GRH_BYTES], const struct packet *packet, bool infiniband,
                          size_t transport_headers)
{
    const struct route *route = &packet->route;
    size_t length = (infiniband ? 0 : UDP_BYTES) + transport_headers +
                    ROUND_UP(wire_payload_length(packet), 4) + ICRC_BYTES;
    memset(grh, 0, GRH_BYTES);
    if (travels_over_ipv4(route, infiniband)) {
        uint8_t *header = grh + GRH_BYTES - IPV4_BYTES;
        header[0] = IPV4_WITHOUT_OPTIONS;
        header[1] = route->traffic_class;
        put_be(header + 2, IPV4_BYTES + length, 2);
        put_be(header + 6, DONT_FRAGMENT, 2);
        header[8] = route->hop_limit;
        header[9] = IPPROTO_UDP;
        memcpy(header + 12, route->sgid.raw + 12, 4);
        memcpy(header + 16, route->dgid.raw + 12, 4);
        put_be(header + 10, (uint16_t)~ones_complement_sum(header, IPV4_BYTES, 0), 2);
    } else {
        put_be(grh, 6u << 28 | route->traffic_class << 20 | (route->flow_label & 0xfffff), 4);
        put_be(grh + 4, length, 2);
        grh[6] = infiniband ? NEXT_HEADER_IBA : IPPROTO_UDP;
        grh[7] = route->hop_limit;
        memcpy(grh + 8, &route->sgid, sizeof route->sgid);
        memcpy(grh + 24, &route->dgid, sizeof route->dgid);
    }
}

bool read_network_header(const uint8_t grh[GRH_BYTES], bool infiniband, struct route *route)
{
    const uint8_t *ipv4 = grh + GRH_BYTES - IPV4_BYTES;
    if (grh[0] >> 4 == 6) {
        *route = (struct route){
            .traffic_class = grh[0] << 4 | grh[1] >> 4,
            .flow_label = (grh[1] & 0xf) << 16 | grh[2] << 8 | grh[3],
            .hop_limit = grh[7],
        };
        memcpy(&route->sgid, grh + 8, sizeof route->sgid);
        memcpy(&route->dgid, grh + 24, sizeof route->dgid);
        return true;
    }
    *route = (struct route){
        .sgid.raw = {[10] = 0xff, 0xff, ipv4[12], ipv4[13], ipv4[14], ipv4[15]},
        .dgid.raw = {[10] = 0xff, 0xff, ipv4[16], ipv4[17], ipv4[18], ipv4[19]},
        .traffic_class = ipv4[1],
        .hop_limit = ipv4[8],
    };
    return !infiniband && ipv4[0] == IPV4_WITHOUT_OPTIONS;
}
