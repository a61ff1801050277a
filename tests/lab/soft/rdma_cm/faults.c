/* rdma_cm under the embedded device's faults, and under load. */
#include "../../../../ibpy/_conformance/rdma_cm/harness.h"

#include <signal.h>
#include <sys/wait.h>
#include <time.h>

static struct rdma_cm_id *connecting(struct rdma_cm_id *listener, enum rdma_port_space space)
{
    struct rdma_cm_id *client = with_qp(routed(new_id(space), port_of(listener)));
    OK(rdma_connect(client, &usual));
    return client;
}

static double seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

CASE(a_fault_at_either_end_rejects_the_connects_that_it_counts, any)
{
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    ask_for("server.fail_connect(after=1, count=2)");
    connecting(listener, RDMA_PS_TCP);
    EXPECT(listener, CONNECT_REQUEST, 0);
    EXPECT(connecting(listener, RDMA_PS_TCP), REJECTED, REJECTED_BY_PROGRAM);
    EXPECT(connecting(listening(RDMA_PS_UDP), RDMA_PS_UDP), UNREACHABLE, 2);
    QUIET(listener);
    connected();
    ask_for("client.fail_connect('rejected')");
    EXPECT(connecting(listener, RDMA_PS_TCP), REJECTED, REJECTED_BY_PROGRAM);
}

CASE(a_lost_connect_is_silent_and_an_unreachable_one_is_not, any)
{
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    ask_for("client.fail_connect('lost')");
    struct rdma_cm_id *lost = connecting(listener, RDMA_PS_TCP);
    ask_for("client.fail_connect('unreachable')");
    EXPECT(connecting(listener, RDMA_PS_TCP), UNREACHABLE, -ETIMEDOUT);
    QUIET(listener);
    QUIET(lost);
    connected();
}

CASE(an_address_and_a_route_can_fail_and_then_be_resolved, any)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    ask_for("server.fail_connect('no-address')");
    OK(rdma_resolve_addr(id, at(client_host, 0), at(server_host, 7471), PATIENCE_MS));
    EXPECT(id, ADDR_ERROR, -EHOSTUNREACH);
    ask_for("server.fail_connect('no-route')");
    OK(rdma_resolve_addr(id, NULL, at(server_host, 7471), PATIENCE_MS));
    EXPECT(id, ADDR_RESOLVED, 0);
    OK(rdma_resolve_route(id, PATIENCE_MS));
    EXPECT(id, ROUTE_ERROR, -ETIMEDOUT);
    OK(rdma_resolve_route(id, PATIENCE_MS));
    EXPECT(id, ROUTE_RESOLVED, 0);
}

CASE(a_slow_connect_arrives_late_or_not_at_all, any)
{
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    ask_for("server.delay_connect(60)");
    struct rdma_cm_id *impatient = connecting(listener, RDMA_PS_TCP);
    rdma_destroy_qp(impatient);
    OK(rdma_destroy_id(impatient));
    ask_for("server.delay_connect(0.2)");
    double start = seconds();
    connected();
    CHECK(seconds() - start >= 0.2);
    QUIET(listener);
}

CASE(a_forced_disconnect_reaches_both_ends_and_spares_the_listener, any)
{
    struct pair pair = connected();
    ask_for("server.disconnect()");
    EXPECT(pair.server, DISCONNECTED, 0);
    EXPECT(pair.client, DISCONNECTED, 0);
    EQUAL(attributes_of(pair.server).qp_state, IBV_QPS_ERR);
    OK(rdma_disconnect(pair.server) || rdma_disconnect(pair.client));
    OK(rdma_destroy_id(pair.server));
    pair.client = connecting(pair.listener, RDMA_PS_TCP);
    pair.server = EXPECT(pair.listener, CONNECT_REQUEST, 0).id;
    accept_request(pair);
    send_text(pair.client, pair.server, NULL);
}

CASE(impairments_leave_the_handshake_alone, any)
{
    ask_for("client.impair(drop=1, reliable=True), server.impair(drop=1, reliable=True)");
    connected();
}

CASE(a_device_that_failed_or_was_removed_works_again_when_it_is_back, any)
{
    const char *faults[] = {"server.fail_device()", "server.remove_device()"};
    for (int i = 0; i < 2; i++) {
        struct pair pair = connected();
        ask_for(faults[i]);
        EXPECT(pair.listener, DEVICE_REMOVAL, 0);
        EXPECT(pair.server, DEVICE_REMOVAL, 0);
        EXPECT(pair.client, DISCONNECTED, 0);
        ask_for("server.heal()");
        OK(rdma_bind_addr(new_id(RDMA_PS_TCP), at(server_host, port_of(pair.listener))));
        pair = connected();
        send_text(pair.client, pair.server, NULL);
    }
}

CASE(a_request_is_sent_again_when_the_port_is_back, roce)
{
    struct pair pair = {.listener = listening(RDMA_PS_TCP)};
    ask_for("server.port_down()");
    FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), at(server_host, 0)), ENODEV);
    pair.client = connecting(pair.listener, RDMA_PS_TCP);
    QUIET(pair.listener);
    ask_for("server.port_up()");
    pair.server = EXPECT(pair.listener, CONNECT_REQUEST, 0).id;
    accept_request(pair);
}

CASE(a_request_that_is_never_heard_times_out, soak)
{
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    ask_for("client.fail_connect('lost')");
    struct rdma_cm_id *client = connecting(listener, RDMA_PS_TCP);
    CHECK(!is_readable(client->channel->fd, 70000));
    EXPECT(client, UNREACHABLE, -ETIMEDOUT);
}

CASE(a_forked_child_cannot_use_its_parents_channel_nor_close_it, any)
{
    struct pair pair = connected();
    if (in_child()) {
        FAILS(rdma_listen(pair.listener, 0), EIO);
        rdma_destroy_event_channel(pair.listener->channel);
        await_death();
    }
    kill_child();
    QUIET(pair.client);
    OK(rdma_disconnect(pair.client));
    EXPECT(pair.server, DISCONNECTED, 0);
}

enum { MANY = 2000 };

static void serve_many(void)
{
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    tell(port_of(listener));
    for (int established = 0; established < MANY;) {
        struct event event = next_event(listener->channel);
        if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST)
            OK(rdma_accept(event.id, &(struct rdma_conn_param){.qp_num = event.conn.qp_num}));
        else
            EQUAL(event.type, RDMA_CM_EVENT_ESTABLISHED);
        established += event.type == RDMA_CM_EVENT_ESTABLISHED;
    }
    await_death();
}

/* The server is stopped at first, so its ring fills, and then its backlog. */
CASE(two_thousand_ids_connect_at_once_on_one_channel, any)
{
    static struct rdma_cm_id *clients[MANY];
    if (in_child())
        serve_many();
    int port = hear();
    OK(kill(child, SIGSTOP));
    EQUAL(waitpid(child, NULL, WUNTRACED), child);
    struct rdma_event_channel *channel = rdma_create_event_channel();
    for (int i = 0; i < MANY; i++) {
        OK(rdma_create_id(channel, &clients[i], NULL, RDMA_PS_TCP));
        OK(rdma_connect(routed(clients[i], port), &(struct rdma_conn_param){.qp_num = i}));
    }
    OK(kill(child, SIGCONT));
    for (int i = 0; i < MANY; i++) {
        struct event reply = next_event(channel);
        EQUAL(reply.type, RDMA_CM_EVENT_CONNECT_RESPONSE);
        CHECK(reply.id == clients[reply.conn.qp_num]);
        OK(rdma_establish(reply.id));
    }
    kill_child();
    for (int i = 0; i < MANY; i++)
        EQUAL(next_event(channel).type, RDMA_CM_EVENT_DISCONNECTED);
}

CASE(a_request_is_refused_only_after_waiting_for_a_listener, any)
{
    struct pair pair = {.listener = new_id(RDMA_PS_TCP)};
    OK(rdma_bind_addr(pair.listener, at(server_host, 0)));
    double start = seconds();
    EXPECT(connecting(pair.listener, RDMA_PS_TCP), REJECTED, 8);
    CHECK(seconds() - start >= 0.1);
}

CASE(ipv6_connects_too, roce)
{
    client_host = "fe80::2ba:55ff:fe00:1%1", server_host = "fe80::2ba:55ff:fe00:2%1";
    struct pair pair = connected();
    EQUAL(rdma_get_peer_addr(pair.server)->sa_family, AF_INET6);
    send_text(pair.client, pair.server, NULL);
}
