/* The rest of libibverbs's symbols. Programs are bound when they are loaded, and perftest and
 * pyverbs bring in librdmacm, libmlx5 and libefa, so these must exist although only a kernel's
 * device could have a use for them. Without verbs.h, one definition can stand for many prototypes.
 */
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

#define EXPORT __attribute__((visibility("default")))
#define ALIASES(target, ...)                                                                       \
    EXPORT __attribute__((alias(#target))) extern __typeof__(target) __VA_ARGS__

static int nothing_to_do(void)
{
    return 0;
}

static int not_supported(void)
{
    return errno = EOPNOTSUPP;
}

static void *no_object(void)
{
    errno = EOPNOTSUPP;
    return NULL;
}

EXPORT bool verbs_allow_disassociate_destroy;

ALIASES(nothing_to_do, ibv_dofork_range, ibv_dontfork_range, ibv_query_qp_data_in_order,
        ibv_unimport_dm, ibv_unimport_mr, ibv_unimport_pd, ibv_copy_path_rec_from_kern,
        ibv_copy_path_rec_to_kern, verbs_register_driver_34, verbs_register_driver_57,
        verbs_register_driver_59, __verbs_log);

static int no_file(void)
{
    errno = ENOENT;
    return -1;
}

ALIASES(no_file, ibv_read_ibdev_sysfs_file);

ALIASES(no_object, ibv_import_device, ibv_import_dm, ibv_import_mr, ibv_import_pd,
        _verbs_init_and_alloc_context, verbs_open_device);

ALIASES(not_supported, ibv_query_ece, ibv_set_ece, ibv_resolve_eth_l2_from_gid,
        __ioctl_final_num_attrs, execute_ioctl, ibv_cmd_advise_mr, ibv_cmd_alloc_dm,
        ibv_cmd_alloc_mw, ibv_cmd_alloc_pd, ibv_cmd_attach_mcast, ibv_cmd_close_xrcd,
        ibv_cmd_create_ah, ibv_cmd_create_counters, ibv_cmd_create_cq, ibv_cmd_create_cq_ex,
        ibv_cmd_create_flow, ibv_cmd_create_flow_action_esp, ibv_cmd_create_qp,
        ibv_cmd_create_qp_ex, ibv_cmd_create_qp_ex2, ibv_cmd_create_rwq_ind_table,
        ibv_cmd_create_srq, ibv_cmd_create_srq_ex, ibv_cmd_create_wq, ibv_cmd_dealloc_mw,
        ibv_cmd_dealloc_pd, ibv_cmd_dereg_mr, ibv_cmd_destroy_ah, ibv_cmd_destroy_counters,
        ibv_cmd_destroy_cq, ibv_cmd_destroy_flow, ibv_cmd_destroy_flow_action, ibv_cmd_destroy_qp,
        ibv_cmd_destroy_rwq_ind_table, ibv_cmd_destroy_srq, ibv_cmd_destroy_wq,
        ibv_cmd_detach_mcast, ibv_cmd_free_dm, ibv_cmd_get_context, ibv_cmd_modify_cq,
        ibv_cmd_modify_flow_action_esp, ibv_cmd_modify_qp, ibv_cmd_modify_qp_ex, ibv_cmd_modify_srq,
        ibv_cmd_modify_wq, ibv_cmd_open_qp, ibv_cmd_open_xrcd, ibv_cmd_poll_cq, ibv_cmd_post_recv,
        ibv_cmd_post_send, ibv_cmd_post_srq_recv, ibv_cmd_query_context, ibv_cmd_query_device_any,
        ibv_cmd_query_mr, ibv_cmd_query_port, ibv_cmd_query_qp, ibv_cmd_query_srq,
        ibv_cmd_read_counters, ibv_cmd_reg_dm_mr, ibv_cmd_reg_dmabuf_mr, ibv_cmd_reg_mr,
        ibv_cmd_req_notify_cq, ibv_cmd_rereg_mr, ibv_cmd_resize_cq, verbs_init_cq, verbs_set_ops,
        verbs_uninit_context);
