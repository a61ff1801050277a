#include <infiniband/umad.h>

#define UMAD_CA_NAME_LEN ...
#define UMAD_MAX_DEVICES ...

typedef struct umad_port {
    unsigned base_lid;
    unsigned lmc;
    unsigned sm_lid;
    unsigned sm_sl;
    unsigned state;
    uint64_t gid_prefix;
    uint64_t port_guid;
    unsigned pkeys_size;
    uint16_t *pkeys;
    char link_layer[...];
    ...;
} umad_port_t;

typedef struct umad_ca {
    uint64_t node_guid;
    umad_port_t *ports[...];
    ...;
} umad_ca_t;

struct umad_reg_attr {
    uint8_t mgmt_class;
    uint8_t mgmt_class_version;
    uint64_t method_mask[2];
    uint32_t oui;
    uint8_t rmpp_version;
    ...;
};

struct ibpy_umad {
    int (*umad_get_cas_names)(char cas[][20], int max);
    int (*umad_get_ca)(const char *name, umad_ca_t *ca);
    int (*umad_release_ca)(umad_ca_t *ca);
    int (*umad_open_port)(const char *name, int port);
    int (*umad_close_port)(int fd);
    int (*umad_register2)(int fd, struct umad_reg_attr *attr, uint32_t *agent);
    int (*umad_unregister)(int fd, int agent);
    int (*umad_send)(int fd, int agent, void *umad, int length, int timeout_ms, int retries);
    int (*umad_recv)(int fd, void *umad, int *length, int timeout_ms);
    int (*umad_poll)(int fd, int timeout_ms);
};

int ibpy_umad_send_batch(struct ibpy_umad *umad, int fd, char *batch, int size);
int ibpy_umad_receive_batch(struct ibpy_umad *umad, int fd, char *batch, int slots, int room,
                            int timeout_ms);
