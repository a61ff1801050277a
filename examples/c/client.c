/* Sends each line of its input to the server, and prints the answer: client ADDRESS PORT */
#include "connection.h"

#include <string.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    static char inbox[MESSAGE_SIZE], outbox[MESSAGE_SIZE];
    struct rdma_cm_id *id = create_endpoint(argc, argv, 0);
    struct ibv_mr *in = rdma_reg_msgs(id, inbox, sizeof inbox);
    struct ibv_mr *out = rdma_reg_msgs(id, outbox, sizeof outbox);
    if (!in || !out || rdma_connect(id, NULL))
        err(1, "cannot connect");
    /* siw's listener can overlook a message that follows the handshake too closely. */
    if (id->verbs->device->transport_type == IBV_TRANSPORT_IWARP)
        usleep(100000);

    while (fgets(outbox, sizeof outbox, stdin)) {
        struct ibv_wc wc;
        if (rdma_post_recv(id, NULL, inbox, sizeof inbox, in) ||
            send_message(id, out, strlen(outbox)) || rdma_get_recv_comp(id, &wc) != 1 || wc.status)
            errx(1, "lost the server");
        fwrite(inbox, 1, wc.byte_len, stdout);
        fflush(stdout);
    }
    send_message(id, out, 0);
    rdma_disconnect(id);
    return 0;
}
