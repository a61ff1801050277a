/* Answers each message in capitals, one client after another: server ADDRESS PORT
 * It prints its port once it is listening, so 0 will do.
 */
#include "connection.h"

#include <arpa/inet.h>
#include <ctype.h>

static void serve(struct rdma_cm_id *id)
{
    static char inbox[MESSAGE_SIZE], outbox[MESSAGE_SIZE];
    struct ibv_mr *in = rdma_reg_msgs(id, inbox, sizeof inbox);
    struct ibv_mr *out = rdma_reg_msgs(id, outbox, sizeof outbox);
    if (!in || !out || rdma_post_recv(id, NULL, inbox, sizeof inbox, in) || rdma_accept(id, NULL))
        err(1, "cannot accept");

    struct ibv_wc wc;
    /* An empty message is the client's goodbye. */
    while (rdma_get_recv_comp(id, &wc) == 1 && !wc.status && wc.byte_len) {
        for (uint32_t i = 0; i < wc.byte_len; i++)
            outbox[i] = toupper((unsigned char)inbox[i]);
        if (rdma_post_recv(id, NULL, inbox, sizeof inbox, in) || send_message(id, out, wc.byte_len))
            break;
    }
    rdma_disconnect(id);
    rdma_dereg_mr(in);
    rdma_dereg_mr(out);
    rdma_destroy_ep(id);
}

int main(int argc, char **argv)
{
    struct rdma_cm_id *listener = create_endpoint(argc, argv, RAI_PASSIVE), *id;
    if (rdma_listen(listener, 8))
        err(1, "cannot listen");
    printf("%d\n", ntohs(rdma_get_src_port(listener)));
    fflush(stdout);
    while (!rdma_get_request(listener, &id))
        serve(id);
    err(1, "cannot take a request");
}
