"""Adapter profiles: how nine real adapters differ from the embedded device.

A profile is a model. It was read from rdma-core 65 and Linux 6.12, and compared with no hardware.
Each trait names its source: `providers/` and `libibverbs/` are in rdma-core, and `hw/`, `sw/` and
`core/` in Linux's drivers/infiniband. native/soft/profile.h says what each trait does.

Limits that a driver leaves to its firmware are those of a usual card. None is above the embedded
device's own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ibpy._errors import InvalidArgument
from ibpy._text import quoted
from ibpy._values import normalize_name


@dataclass(frozen=True, kw_only=True)
class Adapter:
    model: str
    infiniband: bool = False
    limits: Mapping[str, int]
    """Fields of `struct profile`. Those left out stay as on the embedded device."""
    traits: Mapping[str, str]
    """Each with the file and function that it was read from."""


_MLX5 = Adapter(
    model="NVIDIA ConnectX-5 and later",
    limits={
        "vendor_id": 0x02C9, "vendor_part_id": 4129, "max_sge": 30, "max_sge_rd": 30,
        "max_srq_wr": 32767, "max_srq_sge": 31, "max_cqe": 4194303, "max_message": 2**30,
        "lane_speed": 128,
    },
    traits={
        "dmabuf": "hw/mlx5/main.c mlx5_ib_dev_ops",
        "cpu_copies_short_receives": "providers/mlx5/qp.c copy_to_scat",
        "send_queue_limited_in_bytes": "providers/mlx5/verbs.c mlx5_calc_sq_size",
        "rounds_queues": "providers/mlx5/verbs.c mlx5_calc_rq_size",
        "no_sqd": "hw/mlx5/qp.c __mlx5_ib_modify_qp",
        "send_length_undefined": "providers/mlx5/cq.c handle_good_req",
        "empty_srq_sge_is_2_gib": "providers/mlx5/srq.c mlx5_post_srq_recv",
        "srq_drains_late": "core/verbs.c __ib_drain_srq",
    },
)  # fmt: skip

_IRDMA = Adapter(
    model="Intel E810",
    limits={
        "vendor_id": 0x8086, "vendor_part_id": 0x1592, "max_qp_wr": 4063, "max_sge": 13,
        "max_sge_rd": 13, "max_inline": 101, "max_cqe": 1048574, "max_message": 2**31 - 1,
        "lane_speed": 32,
    },
    traits={
        "dmabuf": "hw/irdma/verbs.c irdma_reg_user_mr_dmabuf",
        "no_uc": "providers/irdma/uverbs.c irdma_ucreate_qp",
        "no_srq": "hw/irdma/verbs.c irdma_query_device",
        "no_atomics": "hw/irdma/verbs.c irdma_query_device",
        "no_cq_moderation": "providers/irdma/umain.c irdma_uctx_ops",
        "hides_type_2_windows": "hw/irdma/verbs.c irdma_query_device",
        "sender_undefined": "providers/irdma/uverbs.c irdma_process_cqe",
    },
)  # fmt: skip

ADAPTERS: dict[str, Adapter] = {
    "mlx5-roce": _MLX5,
    "mlx5-ib": replace(
        _MLX5,
        infiniband=True,
        limits={**_MLX5.limits, "lane_speed": 256},
        traits={**_MLX5.traits, "claims_ip_checksums": "providers/mlx5/qp.c _mlx5_post_send"},
    ),
    "mlx4-ib": Adapter(
        model="Mellanox ConnectX-3",
        infiniband=True,
        limits={
            "vendor_id": 0x02C9, "vendor_part_id": 4099, "max_qp_wr": 16351, "max_sge_rd": 30,
            "max_srq_wr": 16383, "max_srq_sge": 31, "max_cqe": 4194303, "max_message": 2**30,
            "lane_speed": 16,
        },
        traits={
            "ip_checksums": "providers/mlx4/verbs.c mlx4_modify_qp",
            "timestamps_exclude_sender": "providers/mlx4/verbs.c create_cq",
            "send_length_undefined": "providers/mlx4/cq.c handle_good_req",
            "empty_sge_is_2_gib": "providers/mlx4/qp.c _mlx4_post_recv",
            "empty_srq_sge_is_2_gib": "providers/mlx4/srq.c mlx4_post_srq_recv",
            "srq_drains_late": "core/verbs.c __ib_drain_srq",
        },
    ),
    "hfi1": Adapter(
        model="Cornelis Omni-Path",
        infiniband=True,
        limits={
            "vendor_id": 0x1175, "vendor_part_id": 0x24F0, "max_qp_wr": 16383, "max_cqe": 3145727,
            "lane_speed": 32,
        },
        traits={
            "grants_no_inline": "sw/rdmavt/qp.c rvt_create_qp",
            "ignores_inline_flag": "sw/rdmavt/qp.c rvt_post_one_wr",
            "no_windows": "providers/hfi1verbs/hfiverbs.c hfi1_ctx_common_ops",
            "no_cq_moderation": "providers/hfi1verbs/hfiverbs.c hfi1_ctx_common_ops",
            "no_timestamps": "providers/hfi1verbs/hfiverbs.c hfi1_ctx_common_ops",
        },
    ),
    "irdma-roce": _IRDMA,
    "irdma-iwarp": replace(
        _IRDMA,
        traits={
            **_IRDMA.traits,
            "iwarp": "core/cma.c cma_connect_iw",
            "no_ud": "hw/irdma/verbs.c irdma_validate_qp_attrs",
            "no_send_with_immediate": "providers/irdma/uverbs.c irdma_upost_send",
            "read_needs_remote_write": "core/rw.c rdma_rw_init_one_mr",
        },
    ),
    "bnxt-re": Adapter(
        model="Broadcom NetXtreme-E",
        limits={
            "vendor_id": 0x14E4, "vendor_part_id": 0x1750, "max_sge": 6, "max_sge_rd": 6,
            "max_inline": 96, "max_srq_sge": 6, "max_cqe": 1048575, "max_message": 2**30,
            "lane_speed": 32,
        },
        traits={
            "dmabuf": "hw/bnxt_re/main.c bnxt_re_dev_ops",
            "no_uc": "providers/bnxt_re/verbs.c bnxt_re_check_qp_limits",
            "refuses_without_errno": "providers/bnxt_re/verbs.c __bnxt_re_create_qp",
            "no_multicast": "hw/bnxt_re/ib_verbs.c bnxt_re_query_device",
            "no_windows": "providers/bnxt_re/main.c bnxt_re_cntx_ops",
            "claims_windows": "hw/bnxt_re/ib_verbs.c bnxt_re_query_device",
            "no_cq_moderation": "providers/bnxt_re/main.c bnxt_re_cntx_ops",
            "no_timestamps": "providers/bnxt_re/main.c bnxt_re_cntx_ops",
            "sender_undefined": "providers/bnxt_re/verbs.c bnxt_re_fill_ud_cqe",
            "srq_drains_late": "core/verbs.c __ib_drain_srq",
        },
    ),
    "efa": Adapter(
        model="AWS Elastic Fabric Adapter, without CQ notifications",
        limits={
            "vendor_id": 0x1D0F, "vendor_part_id": 0xEFA0, "max_qp_wr": 4096, "max_sge": 2,
            "max_sge_rd": 1, "max_inline": 32, "max_cqe": 32768, "max_message": 4096,
            "lane_speed": 32,
        },
        traits={
            "dmabuf": "hw/efa/efa_main.c efa_dev_ops",
            "unspecified_link": "hw/efa/efa_verbs.c efa_port_link_layer",
            "no_rc": "providers/efa/verbs.c efa_create_qp",
            "no_uc": "providers/efa/verbs.c efa_create_qp",
            "no_srq": "providers/efa/efa.c efa_ctx_ops",
            "no_multicast": "providers/efa/efa.c efa_ctx_ops",
            "no_windows": "providers/efa/efa.c efa_ctx_ops",
            "no_cq_resize": "providers/efa/efa.c efa_ctx_ops",
            "no_cq_moderation": "providers/efa/efa.c efa_ctx_ops",
            "no_atomics": "hw/efa/efa_verbs.c efa_query_device",
            "no_timestamps": "providers/efa/verbs.c create_cq",
            "no_cq_events": "providers/efa/verbs.c create_cq",
            "narrow_query_qp": "hw/efa/efa_verbs.c efa_query_qp",
            "plain_access_only": "hw/efa/efa_verbs.c efa_alloc_mr",
            "signaled_sends_only": "providers/efa/verbs.c efa_post_send_validate",
            "refuses_posts_in_error": "providers/efa/verbs.c efa_post_recv_validate",
            "no_grh": "providers/efa/verbs.c efa_process_cqe",
            "send_length_undefined": "providers/efa/verbs.c efa_process_cqe",
        },
    ),
    "mana": Adapter(
        model="Microsoft Azure Network Adapter",
        limits={"vendor_id": 0, "vendor_part_id": 0, "lane_speed": 64},
        traits={
            "no_ud": "providers/mana/qp.c mana_create_qp",
            "no_uc": "hw/mana/qp.c mana_ib_create_qp",
            "refuses_uc_as_invalid": "hw/mana/qp.c mana_ib_create_qp",
            "no_query_qp": "providers/mana/mana.c mana_ctx_ops",
            "no_srq": "providers/mana/mana.c mana_ctx_ops",
            "no_multicast": "providers/mana/mana.c mana_ctx_ops",
            "no_cq_resize": "providers/mana/mana.c mana_ctx_ops",
            "no_cq_moderation": "providers/mana/mana.c mana_ctx_ops",
            "no_timestamps": "providers/mana/mana.c mana_ctx_ops",
            "no_atomics": "hw/mana/main.c mana_ib_query_device",
            "no_windows": "hw/mana/main.c mana_ib_query_device",
            "plain_access_only": "hw/mana/mr.c mana_ib_reg_user_mr",
            "ignores_inline_flag": "providers/mana/wr.c mana_ib_post_send_request",
            "no_send_with_invalidate": "providers/mana/wr.c is_opcode_supported",
            "refuses_posts_in_error": "providers/mana/wr.c mana_ib_post_send",
            "send_length_undefined": "providers/mana/cq.c fill_verbs_from_shadow_wqe",
            "sender_undefined": "providers/mana/cq.c fill_verbs_from_shadow_wqe",
        },
    ),
}  # fmt: skip


def adapter_name(text: str) -> str:
    """Takes "bnxt_re" and "EFA" too."""
    if (name := normalize_name(str(text))) not in ADAPTERS:
        raise InvalidArgument(
            f"there is no adapter profile {quoted(text)}; choose from {', '.join(ADAPTERS)}"
        )
    return name
