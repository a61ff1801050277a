/* What the server and the client share. They use plain librdmacm, and know nothing of ibpy. */
#pragma once

#include <err.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>

enum { MESSAGE_SIZE = 1024 };

static struct rdma_cm_id *create_endpoint(int argc, char **argv, int flags)
{
    if (argc != 3)
        errx(2, "usage: %s ADDRESS PORT", argv[0]);
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *found;
    struct ibv_qp_init_attr qp = {
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .sq_sig_all = 1,
    };
    struct rdma_cm_id *id;
    if (rdma_getaddrinfo(argv[1], argv[2], &hints, &found) || rdma_create_ep(&id, found, NULL, &qp))
        err(1, "cannot use %s port %s", argv[1], argv[2]);
    rdma_freeaddrinfo(found);
    return id;
}

/* Sends the start of a region, and waits until it has gone. Returns 0 on success. */
static int send_message(struct rdma_cm_id *id, struct ibv_mr *region, size_t length)
{
    struct ibv_wc wc;
    return rdma_post_send(id, NULL, region->addr, length, region, 0) ||
           rdma_get_send_comp(id, &wc) != 1 || wc.status;
}
