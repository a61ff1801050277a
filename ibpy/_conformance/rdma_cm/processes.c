/* Peers in other processes, and their deaths. */
#include "harness.h"

#include <rdma/rsocket.h>

static struct rdma_cm_id *connect_to_other(void)
{
    struct rdma_cm_id *client = with_qp(routed(new_id(RDMA_PS_TCP), hear()));
    OK(rdma_connect(client, &usual));
    return client;
}

static struct rdma_cm_id *request_from_other(void)
{
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    tell(port_of(listener));
    return with_qp(EXPECT(listener, CONNECT_REQUEST, 0).id);
}

CASE(a_killed_client_disconnects, any)
{
    if (in_child()) {
        EXPECT(connect_to_other(), ESTABLISHED, 0);
        await_death();
    }
    struct rdma_cm_id *server = request_from_other();
    OK(rdma_accept(server, &usual));
    EXPECT(server, ESTABLISHED, 0);
    kill_child();
    EXPECT(server, DISCONNECTED, 0);
}

CASE(a_killed_server_disconnects_and_frees_its_port, infiniband_cm)
{
    if (in_child()) {
        struct rdma_cm_id *server = request_from_other();
        OK(rdma_accept(server, &usual));
        EXPECT(server, ESTABLISHED, 0);
        await_death();
    }
    struct rdma_cm_id *client = connect_to_other();
    EXPECT(client, ESTABLISHED, 0);
    struct sockaddr *address = rdma_get_peer_addr(client);
    FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), address), EADDRINUSE);
    kill_child();
    OK(rdma_bind_addr(new_id(RDMA_PS_TCP), address));
    EXPECT(client, DISCONNECTED, 0);
    EQUAL(attributes_of(client).qp_state, IBV_QPS_RTS);
}

CASE(a_server_killed_before_it_accepts_rejects, infiniband_cm)
{
    if (in_child()) {
        request_from_other();
        await_death();
    }
    struct rdma_cm_id *client = connect_to_other();
    kill_child();
    EXPECT(client, REJECTED, REJECTED_BY_PROGRAM);
}

CASE(a_client_killed_before_it_confirms_rejects, infiniband_cm)
{
    if (in_child()) {
        CHECK(is_readable(connect_to_other()->channel->fd, PATIENCE_MS));
        await_death();
    }
    struct rdma_cm_id *server = request_from_other();
    OK(rdma_accept(server, &usual));
    kill_child();
    EXPECT(server, REJECTED, REJECTED_BY_PROGRAM);
}

CASE(a_peer_killed_during_a_disconnect_completes_it, infiniband_cm)
{
    if (in_child()) {
        struct rdma_cm_id *client = connect_to_other();
        EXPECT(client, ESTABLISHED, 0);
        EXPECT(client, DISCONNECTED, 0);
        await_death();
    }
    struct rdma_cm_id *server = request_from_other();
    OK(rdma_accept(server, &usual));
    EXPECT(server, ESTABLISHED, 0);
    OK(rdma_disconnect(server));
    kill_child();
    EXPECT(server, DISCONNECTED, 0);
}

CASE(a_child_forked_later_can_connect_afresh, any)
{
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    if (in_child()) {
        EXPECT(connect_to_other(), ESTABLISHED, 0);
        await_death();
    }
    tell(port_of(listener));
    struct rdma_cm_id *server = with_qp(EXPECT(listener, CONNECT_REQUEST, 0).id);
    OK(rdma_accept(server, &usual));
    EXPECT(server, ESTABLISHED, 0);
    kill_child();
}

static struct rdma_cm_id *endpoint(int flags, int port)
{
    char service[8];
    struct rdma_cm_id *id;
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *found;
    snprintf(service, sizeof service, "%d", port);
    OK(rdma_getaddrinfo(server_host, service, &hints, &found));
    OK(rdma_create_ep(&id, found, NULL, &(struct ibv_qp_init_attr){.cap = {1, 1, 1, 1, 0}}));
    return id;
}

CASE(the_synchronous_calls_connect, any)
{
    if (in_child()) {
        struct rdma_cm_id *listener = endpoint(RAI_PASSIVE, 0), *server;
        OK(rdma_listen(listener, 0));
        tell(port_of(listener));
        OK(rdma_get_request(listener, &server));
        OK(rdma_reject(server, NULL, 0));
        OK(rdma_get_request(listener, &server));
        OK(rdma_accept(server, NULL));
        await_death();
    }
    int port = hear();
    FAILS(rdma_connect(endpoint(0, port), NULL), ECONNREFUSED);
    OK(rdma_connect(endpoint(0, port), NULL));
    kill_child();
}

CASE(rsockets_carry_a_stream, infiniband_cm)
{
    static char sent[1 << 18], received[sizeof sent];
    struct sockaddr_in address;
    for (size_t i = 0; i < sizeof sent; i++)
        sent[i] = i % 251;
    if (in_child()) {
        int client = rsocket(AF_INET, SOCK_STREAM, 0);
        OK(rconnect(client, at(server_host, hear()), sizeof address));
        EQUAL(rsend(client, sent, sizeof sent, 0), sizeof sent);
        OK(rclose(client));
        await_death();
    }
    int listener = rsocket(AF_INET, SOCK_STREAM, 0);
    OK(rbind(listener, at(server_host, 0), sizeof address) || rlisten(listener, 1));
    OK(rgetsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    tell(ntohs(address.sin_port));
    int server = raccept(listener, NULL, NULL);
    for (ssize_t got, total = 0; total < (ssize_t)sizeof received; total += got)
        CHECK((got = rrecv(server, received + total, sizeof received - total, 0)) > 0);
    CHECK(!memcmp(sent, received, sizeof sent));
    EQUAL(rrecv(server, received, 1, 0), 0);
    kill_child();
}
