/* What a device says about itself and its port. */
#include "host/host.h"
#include "objects.h"

#include <endian.h>

#undef ibv_query_port

enum {
    UNLIMITED = 1 << 24,
    CLOCK_KHZ = 1000000, /* Timestamps are nanoseconds of CLOCK_MONOTONIC. */
};

static void hide_features(const struct context *context, struct ibv_device_attr *attr)
{
    if (HAS(context, no_srq))
        attr->max_srq = attr->max_srq_wr = attr->max_srq_sge = 0;
    if (HAS(context, no_multicast))
        attr->max_mcast_grp = attr->max_mcast_qp_attach = attr->max_total_mcast_qp_attach = 0;
    if (HAS(context, no_atomics))
        attr->atomic_cap = IBV_ATOMIC_NONE;
    if (HAS(context, no_rc))
        attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = attr->max_res_rd_atom = 0;
    if (HAS(context, hides_type_2_windows))
        attr->device_cap_flags &= ~IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    if (HAS(context, no_windows) && !HAS(context, claims_windows)) {
        attr->device_cap_flags &= ~(IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
        attr->max_mw = 0;
    }
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    LOCKED struct node *node = context_lock(context);
    if (!node)
        return EIO;
    const struct profile *profile = &context_of(context)->settings.profile;
    *attr = (struct ibv_device_attr){
        .fw_ver = FIRMWARE_VERSION,
        .vendor_id = profile->vendor_id,
        .vendor_part_id = profile->vendor_part_id,
        .node_guid = ibv_get_device_guid(context->device),
        .sys_image_guid = ibv_get_device_guid(context->device),
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~UINT64_C(0xfff),
        .device_cap_flags =
            IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_CURR_QP_STATE_MOD |
            IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |
            IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS,
        .max_qp = MAX_QP,
        .max_qp_wr = profile->max_qp_wr,
        .max_sge = profile->max_sge,
        .max_sge_rd = profile->max_sge_rd,
        .max_cq = UNLIMITED,
        .max_cqe = profile->max_cqe,
        .max_mr = MAX_KEYS,
        .max_mw = MAX_KEYS,
        .max_pd = UNLIMITED,
        .max_ah = UNLIMITED,
        .max_qp_rd_atom = MAX_RD_ATOMIC,
        .max_qp_init_rd_atom = MAX_RD_ATOMIC,
        .max_res_rd_atom = MAX_QP * MAX_RD_ATOMIC,
        .atomic_cap = IBV_ATOMIC_HCA,
        .max_mcast_grp = MAX_GROUP_ATTACHMENTS,
        .max_mcast_qp_attach = MAX_GROUP_ATTACHMENTS,
        .max_total_mcast_qp_attach = MAX_GROUP_ATTACHMENTS,
        .max_srq = UNLIMITED,
        .max_srq_wr = profile->max_srq_wr,
        .max_srq_sge = profile->max_srq_sge,
        .max_pkeys = PKEY_TABLE,
        .phys_port_cnt = 1,
    };
    if (profile_offers_ip_checksums(context_of(context)))
        attr->device_cap_flags |= IBV_DEVICE_UD_IP_CSUM;
    hide_features(context_of(context), attr);
    return 0;
}

/* The caller may have been built against a shorter or a longer structure than ours. */
static void copy_out(void *to, size_t their_size, const void *from, size_t our_size)
{
    memset(to, 0, their_size);
    memcpy(to, from, MIN(their_size, our_size));
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *out, size_t size)
{
    struct ibv_device_attr_ex attr = {
        .completion_timestamp_mask = UINT64_MAX,
        .hca_core_clock = CLOCK_KHZ,
        .cq_mod_caps = {.max_cq_count = UINT16_MAX, .max_cq_period = UINT16_MAX},
        .phys_port_cnt_ex = 1,
    };
    int error = input && input->comp_mask ? EINVAL : ibv_query_device(context, &attr.orig_attr);
    if (HAS(context_of(context), no_timestamps))
        attr.completion_timestamp_mask = attr.hca_core_clock = 0;
    if (HAS(context_of(context), no_cq_moderation))
        attr.cq_mod_caps = (struct ibv_cq_moderation_caps){0};
    attr.device_cap_flags_ex = attr.orig_attr.device_cap_flags;
    if (!error)
        copy_out(out, size, &attr, sizeof attr);
    return error;
}

static int query_rt_values(UNUSED struct ibv_context *context, struct ibv_values_ex *values)
{
    values->comp_mask &= IBV_VALUES_MASK_RAW_CLOCK;
    values->raw_clock = (struct timespec){.tv_nsec = now()};
    return 0;
}

static int read_port(struct ibv_context *context, uint32_t port, struct port_settings *settings)
{
    LOCKED struct node *node = context_lock(context);
    if (!node)
        return EIO;
    *settings = context_of(context)->settings;
    return port == PORT_NUMBER ? 0 : EINVAL;
}

/* Older copies of verbs.h end before `active_speed_ex`. */
union port_attr_ex {
    struct ibv_port_attr ibv;
    struct {
        char older[offsetof(struct ibv_port_attr, port_cap_flags2) + sizeof(uint16_t)];
        uint32_t active_speed_ex;
    };
};

static int query_port(struct ibv_context *ibv, uint8_t port, struct ibv_port_attr *out, size_t size)
{
    struct port_settings settings;
    struct counters counters;
    int error = read_port(ibv, port, &settings);
    if (error)
        return error;
    port_counters_sum(context_of(ibv)->node->fabric.shared, context_of(ibv)->port, &counters);
    union port_attr_ex attr = {.ibv = port_attributes(&settings, &counters)};
    attr.active_speed_ex = settings.profile.lane_speed;
    copy_out(out, size, &attr, sizeof attr);
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    size_t oldest_size = offsetof(struct ibv_port_attr, port_cap_flags2);
    return query_port(context, port, (struct ibv_port_attr *)attr, oldest_size);
}

static struct ibv_gid_entry gid_entry(struct ibv_context *context,
                                      const struct port_settings *settings, uint32_t index)
{
    bool ip = !settings->infiniband && !PROFILE_HAS(settings->profile, unspecified_link);
    return (struct ibv_gid_entry){
        .gid = settings->gids[index],
        .gid_index = index,
        .port_num = PORT_NUMBER,
        .gid_type = ip ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB,
        .ndev_ifindex = ip ? interfaces_index_for_program(context_of(context)->port) : 0,
    };
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *out, uint32_t flags, size_t size)
{
    struct port_settings settings;
    int error = flags || index >= GID_TABLE ? EINVAL : read_port(context, port, &settings);
    if (error)
        return error;
    struct ibv_gid_entry entry = gid_entry(context, &settings, index);
    copy_out(out, size, &entry, sizeof entry);
    return gid_is_empty(&entry.gid) ? ENODATA : 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t room, uint32_t flags, size_t size)
{
    struct port_settings settings;
    int error = flags ? EINVAL : read_port(context, PORT_NUMBER, &settings);
    if (error)
        return -error;
    size_t found = 0;
    for (uint32_t index = 0; index < GID_TABLE; index++) {
        struct ibv_gid_entry entry = gid_entry(context, &settings, index);
        if (gid_is_empty(&entry.gid))
            continue;
        if (found == room)
            return -EINVAL;
        copy_out((char *)entries + found++ * size, size, &entry, sizeof entry);
    }
    return found;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry;
    int error = _ibv_query_gid_ex(context, port, index, &entry, 0, sizeof entry);
    if (error && error != ENODATA)
        return minus_one_with_errno(error);
    *gid = entry.gid;
    return 0;
}

/* Private to rdma-core, whose ibv_devinfo calls it. The type is 1 for RoCE v2, else 0. */
EXPORT int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, int *type)
{
    struct port_settings settings;
    int error = index >= GID_TABLE ? EINVAL : read_port(context, port, &settings);
    if (error)
        return minus_one_with_errno(error);
    *type = !settings.infiniband;
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    struct port_settings settings;
    int error = read_port(context, port, &settings);
    if (error || (unsigned)index >= pkey_table_length(&settings))
        return minus_one_with_errno(error ? error : EINVAL);
    *pkey = htobe16(settings.pkeys[index]);
    return 0;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
    struct port_settings settings;
    int error = read_port(context, port, &settings);
    for (unsigned index = 0; !error && index < pkey_table_length(&settings); index++)
        if (settings.pkeys[index] == be16toh(pkey))
            return index;
    return minus_one_with_errno(error ? error : ENOENT);
}

void query_install(struct verbs_context *verbs)
{
    verbs->query_port = query_port;
    verbs->query_device_ex = query_device_ex;
    verbs->query_rt_values = query_rt_values;
}
