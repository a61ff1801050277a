/* What makes a port behave as a real adapter does. The adapters' tables, with the source of each
 * trait, are in ibpy/lab/soft/_adapters.py. The embedded device itself has no trait.
 */
#pragma once

#include "base.h"

enum {
    MAX_WR = 1 << 15,
    MAX_SGE = 32,
    MAX_INLINE = 512,
    MAX_CQE = 1 << 22,
    SPEED_NDR = 128, /* The last that `active_speed` has room for. */
};

#define TRAITS(X)                                                                                  \
    /* What it has or lacks. */                                                                    \
    X(dmabuf)       /* Any file that can be mapped stands for a dma-buf. */                        \
    X(ip_checksums) /* It fills in and checks those of IPoIB datagrams. */                         \
    X(no_rc)                                                                                       \
    X(no_uc)                                                                                       \
    X(no_ud)                                                                                       \
    X(no_srq)                                                                                      \
    X(no_multicast)                                                                                \
    X(no_atomics)                                                                                  \
    X(no_windows)                                                                                  \
    X(no_cq_resize)                                                                                \
    X(no_cq_moderation)                                                                            \
    X(no_cq_events) /* A CQ cannot have a channel. */                                              \
    X(no_timestamps)                                                                               \
    X(no_sqd)                                                                                      \
    X(no_query_qp)                                                                                 \
    X(no_send_with_immediate)                                                                      \
    X(no_send_with_invalidate)                                                                     \
    /* What it says of itself. */                                                                  \
    X(iwarp)               /* Only rdma_cm takes a QP to RTS. */                                   \
    X(unspecified_link)    /* It has no link layer or interface, and one GID. */                   \
    X(claims_ip_checksums) /* But it ignores the request for them. */                              \
    X(claims_windows)                                                                              \
    X(hides_type_2_windows)                                                                        \
    X(narrow_query_qp)                                                                             \
    /* Making things. */                                                                           \
    X(refuses_without_errno) /* A QP. */                                                           \
    X(refuses_uc_as_invalid)                                                                       \
    X(rounds_queues)                                                                               \
    X(send_queue_limited_in_bytes)                                                                 \
    X(grants_no_inline)                                                                            \
    X(timestamps_exclude_sender)                                                                   \
    X(plain_access_only) /* Local write, remote write and remote read. */                          \
    /* Requests. */                                                                                \
    X(ignores_inline_flag)                                                                         \
    X(signaled_sends_only)                                                                         \
    X(refuses_posts_in_error) /* Once the program has been told of it, by a modify or a query. */  \
    X(read_needs_remote_write)                                                                     \
    X(empty_sge_is_2_gib) /* In a receive. */                                                      \
    X(empty_srq_sge_is_2_gib)                                                                      \
    X(cpu_copies_short_receives)                                                                   \
    X(srq_drains_late) /* A QP gives its receive back only with LAST_WQE_REACHED. */               \
    /* Completions. */                                                                             \
    X(no_grh)                                                                                      \
    X(send_length_undefined)                                                                       \
    X(sender_undefined) /* All but the QP number of a datagram's. */

enum trait {
#define X(name) TRAIT_##name,
    TRAITS(X)
#undef X
};

/* Mirrored in ibpy/lab/soft/_native.py. */
struct profile {
    char name[16]; /* Empty for the embedded device. */
    uint64_t traits;
    uint32_t vendor_id, vendor_part_id;
    uint32_t max_qp_wr, max_sge, max_sge_rd, max_inline, max_cqe, max_srq_wr, max_srq_sge;
    uint32_t max_message;
    uint32_t lane_speed; /* As in `active_speed_ex`. */
};

#define PROFILE_HAS(profile, trait) ((profile).traits >> TRAIT_##trait & 1)
