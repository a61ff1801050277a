/* Packing and unpacking. Messages have their real layout, so that Wireshark reads a capture. */
#include "message.h"

#include <endian.h>

enum {
    MAD_HEADER = 24,
    BASE_VERSION = 1,
    CM_CLASS = 7,
    CM_CLASS_VERSION = 2,
    METHOD_SEND = 3,
    REQ_LOCAL_GID = MAD_HEADER + 56,
    REQ_REMOTE_GID = MAD_HEADER + 72,
    EXACTLY = 2 << 6, /* The selector of a path's MTU, rate and lifetime. */
    REVERSIBLE = 0x80,
};

/* Holds `bits` bits of a member of struct message, from its bit `shift` up. */
struct field {
    uint16_t start; /* In bits, from the top bit of the MAD's first byte. */
    uint8_t bits, shift, member, member_size;
};

#define PART(name, byte, bit, bits, shift)                                                         \
    {                                                                                              \
        8 * (MAD_HEADER + (byte)) + (bit), bits, shift, offsetof(struct message, name),            \
            sizeof((struct message){0}.name)                                                       \
    }
#define FIELD(name, byte, bit, bits) PART(name, byte, bit, bits, 0)
#define BOTH_IDS FIELD(local_id, 0, 0, 32), FIELD(remote_id, 4, 0, 32)
#define HEADER(name, byte, bits) FIELD(name, (byte)-MAD_HEADER, 0, bits)

static const struct field header[] = {
    HEADER(transaction, 8, 64), HEADER(kind, 16, 16), HEADER(vendor_options, 20, 32), {0}};

static const struct layout {
    uint8_t private_bytes; /* They end the message. */
    struct field fields[28];
} layouts[] = {
    [CM_REQ - CM_REQ] = {92,
                         {
                             FIELD(local_id, 0, 0, 32),
                             FIELD(vendor_id, 5, 0, 24),
                             FIELD(path.service_id, 8, 0, 64),
                             FIELD(guid, 16, 0, 64),
                             FIELD(qp_num, 32, 0, 24),
                             FIELD(responder_resources, 35, 0, 8),
                             FIELD(initiator_depth, 39, 0, 8),
                             FIELD(timeout, 43, 0, 5),
                             FIELD(transport, 43, 5, 2),
                             FIELD(flow_control, 43, 7, 1),
                             FIELD(psn, 44, 0, 24),
                             FIELD(timeout, 47, 0, 5),
                             FIELD(retry_count, 47, 5, 3),
                             FIELD(path.pkey, 48, 0, 16),
                             FIELD(path.mtu, 50, 0, 4),
                             FIELD(rnr_retry_count, 50, 5, 3),
                             FIELD(max_retries, 51, 0, 4),
                             FIELD(srq, 51, 4, 1),
                             FIELD(path.route.slid, 52, 0, 16),
                             FIELD(path.route.dlid, 54, 0, 16),
                             FIELD(path.route.flow_label, 88, 0, 20),
                             FIELD(path.rate, 91, 2, 6),
                             FIELD(path.route.traffic_class, 92, 0, 8),
                             FIELD(path.route.hop_limit, 93, 0, 8),
                             FIELD(path.route.sl, 94, 0, 4),
                             FIELD(subnet_local, 94, 4, 1),
                             FIELD(ack_timeout, 95, 0, 5),
                         }},
    [CM_MRA - CM_REQ] = {0, {BOTH_IDS, FIELD(subject, 8, 0, 2), FIELD(timeout, 9, 0, 5)}},
    [CM_REJ - CM_REQ] = {148, {BOTH_IDS, FIELD(subject, 8, 0, 2), FIELD(reason, 10, 0, 16)}},
    [CM_REP - CM_REQ] = {196,
                         {
                             BOTH_IDS,
                             FIELD(qp_num, 12, 0, 24),
                             PART(vendor_id, 15, 0, 8, 16),
                             PART(vendor_id, 19, 0, 8, 8),
                             FIELD(psn, 20, 0, 24),
                             PART(vendor_id, 23, 0, 8, 0),
                             FIELD(responder_resources, 24, 0, 8),
                             FIELD(initiator_depth, 25, 0, 8),
                             FIELD(flow_control, 26, 7, 1),
                             FIELD(rnr_retry_count, 27, 0, 3),
                             FIELD(srq, 27, 3, 1),
                             FIELD(guid, 28, 0, 64),
                         }},
    [CM_RTU - CM_REQ] = {0, {BOTH_IDS}},
    [CM_DREQ - CM_REQ] = {0, {BOTH_IDS, FIELD(qp_num, 8, 0, 24)}},
    [CM_DREP - CM_REQ] = {0, {BOTH_IDS}},
    [CM_SIDR_REQ - CM_REQ] = {216,
                              {
                                  FIELD(local_id, 0, 0, 32),
                                  FIELD(path.pkey, 4, 0, 16),
                                  FIELD(path.service_id, 8, 0, 64),
                              }},
    [CM_SIDR_REP - CM_REQ] = {136,
                              {
                                  FIELD(remote_id, 0, 0, 32),
                                  FIELD(reason, 4, 0, 8),
                                  FIELD(qp_num, 8, 0, 24),
                                  FIELD(path.service_id, 12, 0, 64),
                                  FIELD(qkey, 20, 0, 32),
                              }},
};

static const uint8_t preamble[] = {BASE_VERSION, CM_CLASS, CM_CLASS_VERSION, METHOD_SEND};

/* Where in a member, in memory, its bit `number` is. The bit within that byte is `number % 8`. */
static size_t byte_of(const struct field *field, unsigned number)
{
    unsigned byte = number / 8;
    return field->member + (BYTE_ORDER == LITTLE_ENDIAN ? byte : field->member_size - 1 - byte);
}

static void pack(const struct field *field, const struct message *message, uint8_t *mad)
{
    for (; field->bits; field++)
        for (unsigned i = 0; i < field->bits; i++) {
            unsigned from = field->shift + i, to = field->start + field->bits - 1 - i;
            unsigned bit = ((const uint8_t *)message)[byte_of(field, from)] >> from % 8 & 1;
            mad[to / 8] |= bit << (7 - to % 8);
        }
}

static void unpack(const struct field *field, const uint8_t *mad, struct message *message)
{
    for (; field->bits; field++)
        for (unsigned i = 0; i < field->bits; i++) {
            unsigned to = field->shift + i, from = field->start + field->bits - 1 - i;
            unsigned bit = mad[from / 8] >> (7 - from % 8) & 1;
            ((uint8_t *)message)[byte_of(field, to)] |= bit << to % 8;
        }
}

/* What rdma_cm can use of it: none in the messages that carry none of a program's. */
size_t message_private_bytes(enum message_kind kind)
{
    return layouts[kind - CM_REQ].private_bytes;
}

void message_pack(const struct message *message, uint8_t mad[MAD_BYTES])
{
    const struct layout *layout = &layouts[message->kind - CM_REQ];
    memset(mad, 0, MAD_BYTES);
    memcpy(mad, preamble, sizeof preamble);
    pack(header, message, mad);
    pack(layout->fields, message, mad);
    if (message->kind == CM_REQ) {
        memcpy(mad + REQ_LOCAL_GID, &message->path.route.sgid, sizeof(union ibv_gid));
        memcpy(mad + REQ_REMOTE_GID, &message->path.route.dgid, sizeof(union ibv_gid));
    }
    memcpy(mad + MAD_BYTES - layout->private_bytes, message->private_data, layout->private_bytes);
}

bool message_unpack(const uint8_t mad[MAD_BYTES], struct message *message)
{
    *message = (struct message){0};
    unpack(header, mad, message);
    if (memcmp(mad, preamble, sizeof preamble) || message->kind < CM_REQ ||
        message->kind > CM_SIDR_REP)
        return false;
    const struct layout *layout = &layouts[message->kind - CM_REQ];
    unpack(layout->fields, mad, message);
    if (message->kind == CM_REQ) {
        memcpy(&message->path.route.sgid, mad + REQ_LOCAL_GID, sizeof(union ibv_gid));
        memcpy(&message->path.route.dgid, mad + REQ_REMOTE_GID, sizeof(union ibv_gid));
    }
    memcpy(message->private_data, mad + MAD_BYTES - layout->private_bytes, layout->private_bytes);
    return true;
}

struct path path_reversed(const struct path *path)
{
    struct path back = *path;
    back.route.sgid = path->route.dgid;
    back.route.dgid = path->route.sgid;
    back.route.slid = path->route.dlid;
    back.route.dlid = path->route.slid;
    return back;
}

struct ibv_path_record path_pack(const struct path *path)
{
    const struct route *route = &path->route;
    return (struct ibv_path_record){
        .service_id = htobe64(path->service_id),
        .dgid = route->dgid,
        .sgid = route->sgid,
        .dlid = htobe16(route->dlid),
        .slid = htobe16(route->slid),
        .flowlabel_hoplimit = htobe32(route->flow_label << 8 | route->hop_limit),
        .tclass = route->traffic_class,
        .reversible_numpath = REVERSIBLE,
        .pkey = htobe16(path->pkey),
        .qosclass_sl = htobe16(path->qos_class << 4 | route->sl),
        .mtu = EXACTLY | path->mtu,
        .rate = EXACTLY | path->rate,
        .packetlifetime = EXACTLY | path->lifetime,
    };
}

struct path path_unpack(const struct ibv_path_record *record)
{
    uint32_t flow_and_hops = be32toh(record->flowlabel_hoplimit);
    return (struct path){
        .route = {.sgid = record->sgid,
                  .dgid = record->dgid,
                  .slid = be16toh(record->slid),
                  .dlid = be16toh(record->dlid),
                  .flow_label = flow_and_hops >> 8 & 0xfffff,
                  .hop_limit = flow_and_hops & 0xff,
                  .traffic_class = record->tclass,
                  .sl = be16toh(record->qosclass_sl) & 0xf},
        .service_id = be64toh(record->service_id),
        .pkey = be16toh(record->pkey),
        .qos_class = be16toh(record->qosclass_sl) >> 4,
        .mtu = record->mtu & 0x3f,
        .rate = record->rate & 0x3f,
        .lifetime = record->packetlifetime & 0x3f,
    };
}
