/* A packet as it lies in a ring: InfiniBand's headers, unpacked and in host order. */
#pragma once

#include "base.h"

enum {
    MAX_MTU = 4096,
    MAX_MESSAGE = 1 << 30,
    GRH_BYTES = 40,
    GSI_QP = 1,
    MULTICAST_QP = 0xffffff,
    FIRST_MULTICAST_LID = 0xc000,
    LAST_MULTICAST_LID = 0xfffe,
    PSN_MASK = 0xffffff,
    PSN_WINDOW = 1 << 23,
};

enum packet_kind {
    PACKET_SEND,
    PACKET_WRITE,
    PACKET_READ,
    PACKET_COMPARE_SWAP,
    PACKET_FETCH_ADD,
    PACKET_READ_RESPONSE, /* This and the following go from responder to requester. */
    PACKET_ATOMIC_RESPONSE,
    PACKET_ACK,
    PACKET_PADDING, /* The rest of the ring is unused; go on at its start. */
};

enum packet_flag {
    FIRST = 1 << 0,
    LAST = 1 << 1,
    WITH_IMMEDIATE = 1 << 2,
    WITH_INVALIDATE = 1 << 3,
    SOLICITED = 1 << 4,
    /* Faults that the sender chose and the receiver carries out. */
    DUPLICATE = 1 << 5,
    REORDER = 1 << 6,
    TRACED = 1 << 7, /* It is in its sender's trace. */
};

/* The syndrome of the acknowledgement header. */
enum syndrome {
    ACK = 0x1f,
    NAK_RNR = 0x20, /* The low five bits give the time to wait. */
    NAK_SEQUENCE = 0x60,
    NAK_INVALID_REQUEST = 0x61,
    NAK_ACCESS = 0x62,
    NAK_OPERATION = 0x63,
    SYNDROME_CLASS = 0x60,
};

struct route {
    union ibv_gid sgid, dgid;
    uint32_t flow_label;
    uint16_t slid, dlid;
    uint8_t sl, traffic_class, hop_limit;
    bool global;
};

struct packet {
    uint8_t kind, flags, qp_type, syndrome;
    uint16_t length; /* Of the payload, which follows this header. */
    uint16_t pkey;
    uint32_t dest_qp, src_qp, psn;
    uint32_t key;       /* The Q_Key of a datagram, else the R_Key. */
    uint32_t immediate; /* Or the key to invalidate. */
    uint32_t total;     /* The length of a whole write or read. */
    uint64_t address;
    uint32_t delay_us;
    struct route route;
};

/* The payload of an atomic request. That of the response is the original value. */
struct atomic_operands {
    uint64_t compare_add, swap;
};

struct packet_buffer {
    struct packet header;
    uint8_t payload[MAX_MTU];
};

static inline bool is_response(const struct packet *packet)
{
    return packet->kind >= PACKET_READ_RESPONSE;
}

/* How far `psn` is ahead of `base`, on the 24-bit circle. Negative if it is behind. */
static inline int32_t psn_distance(uint32_t psn, uint64_t base)
{
    return (int32_t)((psn - (uint32_t)base + PSN_WINDOW) & PSN_MASK) - PSN_WINDOW;
}

static inline uint32_t packets_for(uint32_t length, uint32_t mtu)
{
    return length <= mtu ? 1 : (length + mtu - 1) / mtu;
}

static inline bool gid_equal(const union ibv_gid *a, const union ibv_gid *b)
{
    return !memcmp(a, b, sizeof *a);
}

static inline bool gid_is_empty(const union ibv_gid *gid)
{
    return gid_equal(gid, &(union ibv_gid){0});
}

static inline bool gid_is_ipv4(const union ibv_gid *gid)
{
    return !memcmp(gid, &(union ibv_gid){.raw = {[10] = 0xff, 0xff}}, 12);
}

static inline bool gid_is_multicast(const union ibv_gid *gid)
{
    return gid->raw[0] == 0xff || (gid_is_ipv4(gid) && gid->raw[12] >> 4 == 0xe);
}

static inline bool lid_is_multicast(uint16_t lid)
{
    return lid >= FIRST_MULTICAST_LID && lid <= LAST_MULTICAST_LID;
}

/* ip_checksums.c */
uint16_t ones_complement_sum(const uint8_t *bytes, size_t length, uint32_t sum);
void ip_checksums_fill(uint8_t *frame, size_t length);
bool ip_checksums_hold(const uint8_t *frame, size_t length);

/* headers.c */
/* The first is enough for any mix of flags, since received packets are traced too. */
enum { MAX_TRANSPORT_HEADERS = 48, ICRC_BYTES = 4, UDP_BYTES = 8, IPV4_BYTES = 20 };

uint8_t *put_be(uint8_t *out, uint64_t value, unsigned bytes);
size_t write_transport_headers(uint8_t *out, const struct packet *packet);
size_t wire_payload_length(const struct packet *packet);
bool travels_over_ipv4(const struct route *route, bool infiniband);
void write_network_header(uint8_t grh[GRH_BYTES], const struct packet *packet, bool infiniband,
                          size_t transport_headers);
bool read_network_header(const uint8_t grh[GRH_BYTES], bool infiniband, struct route *route);
