/* libibverbs. Enumerators and flags are fixed by the ABI and live in ibpy/verbs/_enums.py. */
#include <infiniband/verbs.h>

typedef uint16_t __be16;
typedef uint32_t __be32;
typedef int... __be64;

enum ibv_fork_status { IBV_FORK_DISABLED, IBV_FORK_ENABLED, IBV_FORK_UNNEEDED, ... };
enum ibv_mw_type { ... };
enum ibv_atomic_cap { ... };
enum ibv_mig_state { ... };
enum ibv_mtu { ... };
enum ibv_port_state { ... };
enum ibv_qp_state { ... };
enum ibv_qp_type { ... };
enum ibv_transport_type { ... };

union ibv_gid { uint8_t raw[16]; ...; };

struct ibv_device { enum ibv_transport_type transport_type; char name[...], dev_path[...]; ...; };
struct ibv_context { int async_fd; int num_comp_vectors; ...; };
struct ibv_pd { ...; };
struct ibv_mr { uint32_t lkey; uint32_t rkey; ...; };
struct ibv_mw { uint32_t rkey; ...; };
struct ibv_comp_channel { int fd; ...; };
struct ibv_cq { int cqe; ...; };
struct ibv_srq { ...; };
struct ibv_qp { uint32_t qp_num; ...; };
struct ibv_ah { ...; };
struct _compat_ibv_port_attr;

struct ibv_device_attr {
    char fw_ver[...];
    uint64_t max_mr_size;
    uint32_t vendor_id;
    uint32_t vendor_part_id;
    unsigned int device_cap_flags;
    int max_qp, max_qp_wr, max_sge, max_sge_rd, max_cq, max_cqe, max_mr, max_pd, max_mw, max_ah;
    int max_qp_rd_atom, max_qp_init_rd_atom, max_mcast_grp, max_srq, max_srq_wr, max_srq_sge;
    enum ibv_atomic_cap atomic_cap;
    uint8_t phys_port_cnt;
    ...;
};

struct ibv_odp_caps { uint64_t general_caps; ...; };
struct ibv_cq_moderation_caps { uint16_t max_cq_count; uint16_t max_cq_period; ...; };
struct ibv_device_attr_ex {
    struct ibv_odp_caps odp_caps;
    struct ibv_cq_moderation_caps cq_mod_caps;
    uint64_t completion_timestamp_mask;
    uint64_t hca_core_clock;
    ...;
};

struct ibv_port_attr {
    enum ibv_port_state state;
    enum ibv_mtu max_mtu, active_mtu;
    int gid_tbl_len;
    uint32_t max_msg_sz;
    uint16_t pkey_tbl_len, lid, sm_lid;
    uint8_t lmc, sm_sl, active_width, active_speed, link_layer, flags;
    ...;
};

struct ibv_gid_entry {
    union ibv_gid gid;
    uint32_t gid_index, port_num, gid_type, ndev_ifindex;
    ...;
};

struct ibv_async_event;

struct ibv_global_route {
    union ibv_gid dgid;
    uint32_t flow_label;
    uint8_t sgid_index, hop_limit, traffic_class;
    ...;
};

struct ibv_ah_attr {
    struct ibv_global_route grh;
    uint16_t dlid;
    uint8_t sl, src_path_bits, static_rate, is_global, port_num;
    ...;
};

struct ibv_srq_attr { uint32_t max_wr, max_sge, srq_limit; ...; };
struct ibv_srq_init_attr { struct ibv_srq_attr attr; ...; };

struct ibv_qp_cap {
    uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
    ...;
};

struct ibv_qp_init_attr {
    struct ibv_cq *send_cq, *recv_cq;
    struct ibv_srq *srq;
    struct ibv_qp_cap cap;
    enum ibv_qp_type qp_type;
    int sq_sig_all;
    ...;
};

struct ibv_qp_attr {
    enum ibv_qp_state qp_state, cur_qp_state;
    enum ibv_mtu path_mtu;
    enum ibv_mig_state path_mig_state;
    uint32_t qkey, rq_psn, sq_psn, dest_qp_num;
    unsigned int qp_access_flags;
    struct ibv_ah_attr ah_attr, alt_ah_attr;
    uint16_t pkey_index, alt_pkey_index;
    uint8_t en_sqd_async_notify, sq_draining, max_rd_atomic, max_dest_rd_atomic, min_rnr_timer;
    uint8_t port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout;
    uint32_t rate_limit;
    ...;
};

struct ibpy_verbs {
    struct ibv_device **(*ibv_get_device_list)(int *);
    void (*ibv_free_device_list)(struct ibv_device **);
    __be64 (*ibv_get_device_guid)(struct ibv_device *);
    enum ibv_fork_status (*ibv_is_fork_initialized)(void);
    int (*ibv_fork_init)(void);

    struct ibv_context *(*ibv_open_device)(struct ibv_device *);
    int (*ibv_close_device)(struct ibv_context *);
    int (*ibv_query_device)(struct ibv_context *, struct ibv_device_attr *);
    int (*ibv_query_port)(struct ibv_context *, uint8_t, struct _compat_ibv_port_attr *);
    ssize_t (*_ibv_query_gid_table)(struct ibv_context *, struct ibv_gid_entry *, size_t, uint32_t, size_t);
    int (*ibv_query_pkey)(struct ibv_context *, uint8_t, int, __be16 *);
    int (*ibv_get_async_event)(struct ibv_context *, struct ibv_async_event *);
    void (*ibv_ack_async_event)(struct ibv_async_event *);

    struct ibv_pd *(*ibv_alloc_pd)(struct ibv_context *);
    int (*ibv_dealloc_pd)(struct ibv_pd *);
    struct ibv_mr *(*ibv_reg_mr_iova2)(struct ibv_pd *, void *, size_t, uint64_t, unsigned int);
    struct ibv_mr *(*ibv_reg_dmabuf_mr)(struct ibv_pd *, uint64_t, size_t, uint64_t, int, int);
    int (*ibv_dereg_mr)(struct ibv_mr *);

    struct ibv_comp_channel *(*ibv_create_comp_channel)(struct ibv_context *);
    int (*ibv_destroy_comp_channel)(struct ibv_comp_channel *);
    struct ibv_cq *(*ibv_create_cq)(struct ibv_context *, int, void *, struct ibv_comp_channel *, int);
    int (*ibv_resize_cq)(struct ibv_cq *, int);
    int (*ibv_destroy_cq)(struct ibv_cq *);
    int (*ibv_get_cq_event)(struct ibv_comp_channel *, struct ibv_cq **, void **);
    void (*ibv_ack_cq_events)(struct ibv_cq *, unsigned int);

    struct ibv_srq *(*ibv_create_srq)(struct ibv_pd *, struct ibv_srq_init_attr *);
    int (*ibv_modify_srq)(struct ibv_srq *, struct ibv_srq_attr *, int);
    int (*ibv_query_srq)(struct ibv_srq *, struct ibv_srq_attr *);
    int (*ibv_destroy_srq)(struct ibv_srq *);

    struct ibv_qp *(*ibv_create_qp)(struct ibv_pd *, struct ibv_qp_init_attr *);
    int (*ibv_modify_qp)(struct ibv_qp *, struct ibv_qp_attr *, int);
    int (*ibv_query_qp)(struct ibv_qp *, struct ibv_qp_attr *, int, struct ibv_qp_init_attr *);
    int (*ibv_destroy_qp)(struct ibv_qp *);
    int (*ibv_attach_mcast)(struct ibv_qp *, const union ibv_gid *, uint16_t);
    int (*ibv_detach_mcast)(struct ibv_qp *, const union ibv_gid *, uint16_t);

    struct ibv_ah *(*ibv_create_ah)(struct ibv_pd *, struct ibv_ah_attr *);
    int (*ibv_destroy_ah)(struct ibv_ah *);
};

/* Header inlines that call through the context and need no symbol. */
struct ibv_mw *ibv_alloc_mw(struct ibv_pd *, enum ibv_mw_type);
int ibv_dealloc_mw(struct ibv_mw *);

/* inline.c */
int shim_query_device_ex(struct ibv_context *, struct ibv_device_attr_ex *);
uint32_t shim_lane_speed(struct ibv_context *, uint8_t);
struct ibv_cq *shim_create_timestamped_cq(struct ibv_context *, uint32_t, struct ibv_comp_channel *, uint32_t, int);
int shim_moderate_cq(struct ibv_cq *, uint16_t, uint16_t);
struct shim_event { int type, port; uintptr_t subject; };
struct shim_event shim_take_event(
    struct ibv_context *, int (*)(struct ibv_context *, struct ibv_async_event *), void (*)(struct ibv_async_event *));
uintptr_t shim_take_cq_event(
    struct ibv_comp_channel *, int (*)(struct ibv_comp_channel *, struct ibv_cq **, void **), void (*)(struct ibv_cq *, unsigned int));
uintptr_t shim_await_cq_event(
    struct ibv_comp_channel *, int (*)(struct ibv_comp_channel *, struct ibv_cq **, void **), void (*)(struct ibv_cq *, unsigned int), int);

/* ffi.memmove keeps the GIL; a call through cffi does not. */
void *memcpy(void *, const void *, size_t);
