/* The records that rdma_cm exchanges: CM messages (IBTA volume 1, chapter 12) and paths. */
#pragma once

#include "../packet.h"

#include <infiniband/sa.h>

enum { MAD_BYTES = 256, MAX_PRIVATE_DATA = 216 };

/* The attribute IDs of the MADs. */
enum message_kind {
    CM_REQ = 0x10,
    CM_MRA,
    CM_REJ,
    CM_REP,
    CM_RTU,
    CM_DREQ,
    CM_DREP,
    CM_SIDR_REQ,
    CM_SIDR_REP,
};

enum reject_reason {
    REJECT_TIMEOUT = 4,
    REJECT_INVALID_SERVICE_ID = 8,
    REJECT_CONSUMER = 28,
    REJECT_VENDOR_OPTION = 35,
};

enum sidr_status { SIDR_SUCCESS, SIDR_UNSUPPORTED, SIDR_REJECTED };

/* What a REJ or an MRA answers. */
enum subject { ABOUT_REQ, ABOUT_REP, ABOUT_OTHER };

enum transport { TRANSPORT_RC, TRANSPORT_UC };

struct path {
    struct route route;
    uint64_t service_id;
    uint16_t pkey, qos_class;
    uint8_t mtu, rate, lifetime; /* As coded on the wire. */
};

/* The fields of all the messages, in host order. "Local" is the sender. */
struct message {
    enum message_kind kind;
    uint64_t transaction, guid;
    uint32_t local_id, remote_id, qp_num, qkey, psn, vendor_id, vendor_options;
    uint16_t reason; /* Or the status of a SIDR_REP. */
    uint8_t subject, transport, timeout, max_retries, ack_timeout, subnet_local;
    uint8_t responder_resources, initiator_depth, retry_count, rnr_retry_count, flow_control, srq;
    struct path path;
    uint8_t private_data[MAX_PRIVATE_DATA];
};

/* The time that a five-bit field stands for. */
static inline uint64_t coded_time(unsigned exponent)
{
    return UINT64_C(4096) << exponent;
}

/* There and back takes twice a packet's lifetime. The least is the time that rxe allows itself. */
static inline uint8_t path_ack_timeout(const struct path *path)
{
    return MIN(MAX(path->lifetime + 1, 15), 31);
}

size_t message_private_bytes(enum message_kind kind);
void message_pack(const struct message *message, uint8_t mad[MAD_BYTES]);
bool message_unpack(const uint8_t mad[MAD_BYTES], struct message *message);

struct path path_reversed(const struct path *path);
struct ibv_path_record path_pack(const struct path *path);
struct path path_unpack(const struct ibv_path_record *record);
