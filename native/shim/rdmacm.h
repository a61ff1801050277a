/* librdmacm. Enumerators are fixed by the ABI and live in ibpy/_rdmacm/identifier.py. */
#include <ifaddrs.h>
#include <rdma/rdma_cma.h>

enum rdma_cm_event_type { ... };
enum rdma_port_space { ... };

struct sockaddr { unsigned short sa_family; ...; };
struct sockaddr_storage { ...; };

struct ibv_sa_path_rec {
    union ibv_gid dgid, sgid;
    __be16 dlid, slid, pkey;
    __be32 flow_label;
    uint8_t hop_limit, traffic_class, sl, mtu, rate, packet_life_time;
    ...;
};

struct rdma_addr { struct sockaddr_storage src_storage, dst_storage; ...; };
struct rdma_route { struct rdma_addr addr; struct ibv_sa_path_rec *path_rec; int num_paths; ...; };
struct rdma_event_channel { int fd; ...; };
struct rdma_cm_id { struct ibv_context *verbs; struct rdma_route route; uint8_t port_num; ...; };

struct rdma_conn_param {
    const void *private_data;
    uint8_t private_data_len, responder_resources, initiator_depth, flow_control;
    uint8_t retry_count, rnr_retry_count, srq;
    uint32_t qp_num;
    ...;
};

struct rdma_ud_param { struct ibv_ah_attr ah_attr; ...; };
struct rdma_cm_event { struct rdma_cm_id *id; enum rdma_cm_event_type event; int status; ...; };

struct rdma_cm_join_mc_attr_ex { uint32_t comp_mask, join_flags; struct sockaddr *addr; ...; };

struct ibpy_rdmacm {
    struct ibv_context **(*rdma_get_devices)(int *);
    void (*rdma_free_devices)(struct ibv_context **);

    struct rdma_event_channel *(*rdma_create_event_channel)(void);
    void (*rdma_destroy_event_channel)(struct rdma_event_channel *);
    int (*rdma_get_cm_event)(struct rdma_event_channel *, struct rdma_cm_event **);
    int (*rdma_ack_cm_event)(struct rdma_cm_event *);

    int (*rdma_create_id)(struct rdma_event_channel *, struct rdma_cm_id **, void *, enum rdma_port_space);
    int (*rdma_destroy_id)(struct rdma_cm_id *);
    int (*rdma_migrate_id)(struct rdma_cm_id *, struct rdma_event_channel *);
    int (*rdma_set_option)(struct rdma_cm_id *, int, int, void *, size_t);

    int (*rdma_bind_addr)(struct rdma_cm_id *, struct sockaddr *);
    int (*rdma_resolve_addr)(struct rdma_cm_id *, struct sockaddr *, struct sockaddr *, int);
    int (*rdma_resolve_route)(struct rdma_cm_id *, int);
    int (*rdma_init_qp_attr)(struct rdma_cm_id *, struct ibv_qp_attr *, int *);

    int (*rdma_listen)(struct rdma_cm_id *, int);
    int (*rdma_connect)(struct rdma_cm_id *, struct rdma_conn_param *);
    int (*rdma_accept)(struct rdma_cm_id *, struct rdma_conn_param *);
    int (*rdma_reject)(struct rdma_cm_id *, const void *, uint8_t);
    int (*rdma_establish)(struct rdma_cm_id *);

    int (*rdma_join_multicast_ex)(struct rdma_cm_id *, struct rdma_cm_join_mc_attr_ex *, void *);
    int (*rdma_leave_multicast)(struct rdma_cm_id *, struct sockaddr *);
};

/* rdmacm.c */
struct rdma_conn_param *shim_event_connection(struct rdma_cm_event *);
struct rdma_ud_param *shim_event_group(struct rdma_cm_event *);
const char *shim_context_name(struct ibv_context *);

/* libc, to learn which interface holds an address without loading a netlink library. */
struct ifaddrs { struct ifaddrs *ifa_next; char *ifa_name; struct sockaddr *ifa_addr, *ifa_netmask; ...; };
int getifaddrs(struct ifaddrs **);
void freeifaddrs(struct ifaddrs *);
