/* Connecting, accepting, rejecting and disconnecting. */
#include "harness.h"

CASE(a_connection_carries_data_both_ways, any)
{
    struct pair pair = connected();
    int port = port_of(pair.listener);
    CHECK(is_at(rdma_get_local_addr(pair.server), server_host, port));
    CHECK(is_at(rdma_get_peer_addr(pair.client), server_host, port));
    CHECK(is_at(rdma_get_peer_addr(pair.server), client_host, port_of(pair.client)));
    send_text(pair.client, pair.server, NULL);
    send_text(pair.server, pair.client, NULL);
}

static struct rdma_conn_param with_data(const void *data, int length)
{
    struct rdma_conn_param param = usual;
    param.private_data = data;
    param.private_data_len = length;
    return param;
}

CASE(private_data_goes_both_ways, any)
{
    unsigned char data[196];
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = i + 1;
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    struct rdma_cm_id *client = with_qp(routed(new_id(RDMA_PS_TCP), port_of(listener)));
    struct rdma_conn_param request = with_data(data, 56), reply = with_data(data, 196);
    OK(rdma_connect(client, &request));
    struct event event = EXPECT(listener, CONNECT_REQUEST, 0);
    CHECK(event.conn.private_data_len == 56 && !memcmp(event.data, data, 56));
    OK(rdma_accept(with_qp(event.id), &reply));
    event = EXPECT(client, ESTABLISHED, 0);
    CHECK(event.conn.private_data_len == 196 && !memcmp(event.data, data, 196));
}

CASE(private_data_is_padded_and_has_a_limit, infiniband_cm)
{
    char data[255] = "abc", zeros[56] = "";
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    struct rdma_cm_id *client = with_qp(routed(new_id(RDMA_PS_TCP), port_of(listener)));
    struct rdma_conn_param param = with_data(data, 57);
    FAILS(rdma_connect(client, &param), EINVAL);
    param = with_data(data, 2);
    OK(rdma_connect(client, &param));
    struct event event = EXPECT(listener, CONNECT_REQUEST, 0);
    EQUAL(event.conn.private_data_len, 56);
    CHECK(!memcmp(event.data, "ab", 2) && !memcmp(event.data + 2, zeros, 54));
    FAILS(rdma_reject(event.id, data, 149), EINVAL);
    param = with_data(data, 197);
    FAILS(rdma_accept(with_qp(event.id), &param), EINVAL);
    EXPECT(client, REJECTED, REJECTED_BY_PROGRAM);
}

CASE(each_end_learns_the_others_parameters, infiniband_cm)
{
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    struct rdma_cm_id *client = with_qp(routed(new_id(RDMA_PS_TCP), port_of(listener)));
    struct rdma_conn_param request = {
        .responder_resources = 3, .initiator_depth = 5, .retry_count = 9, .rnr_retry_count = 2};
    OK(rdma_connect(client, &request));
    struct event event = EXPECT(listener, CONNECT_REQUEST, 0);
    struct rdma_cm_id *server = with_qp(event.id);
    CHECK(event.conn.responder_resources == 5 && event.conn.initiator_depth == 3);
    CHECK(event.conn.retry_count == 7 && event.conn.rnr_retry_count == 2);
    EQUAL(event.conn.qp_num, client->qp->qp_num);

    struct rdma_conn_param reply = {.responder_resources = 4, .rnr_retry_count = 6};
    OK(rdma_accept(server, &reply));
    event = EXPECT(client, ESTABLISHED, 0);
    CHECK(event.conn.responder_resources == 0 && event.conn.initiator_depth == 4);
    CHECK(event.conn.rnr_retry_count == 6 && event.conn.qp_num == server->qp->qp_num);
    EQUAL(EXPECT(server, ESTABLISHED, 0).conn.private_data_len, 0);

    struct ibv_qp_attr active = attributes_of(client), passive = attributes_of(server);
    CHECK(active.qp_state == IBV_QPS_RTS && passive.qp_state == IBV_QPS_RTS);
    CHECK(active.max_rd_atomic == 4 && passive.max_dest_rd_atomic == 4);
    CHECK(active.rnr_retry == 6 && passive.rnr_retry == 2);
    CHECK(active.retry_cnt == 7 && passive.retry_cnt == 7);
    CHECK(active.sq_psn == passive.rq_psn && active.timeout == passive.timeout);
    EQUAL(active.min_rnr_timer, 0);
    unsigned rights = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    EQUAL(active.qp_access_flags & rights, IBV_ACCESS_REMOTE_WRITE);
    EQUAL(passive.qp_access_flags & rights, rights);
}

CASE(the_clients_tos_and_ack_timeout_reach_both_qps, roce)
{
    struct pair pair = {.listener = listening(RDMA_PS_TCP), .client = new_id(RDMA_PS_TCP)};
    OK(set_byte(pair.client, RDMA_OPTION_ID_TOS, 0x68));
    OK(set_byte(pair.client, RDMA_OPTION_ID_ACK_TIMEOUT, 20));
    OK(rdma_connect(with_qp(routed(pair.client, port_of(pair.listener))), &usual));
    pair.server = EXPECT(pair.listener, CONNECT_REQUEST, 0).id;
    accept_request(pair);
    struct ibv_qp_attr active = attributes_of(pair.client), passive = attributes_of(pair.server);
    CHECK(active.ah_attr.grh.traffic_class == 0x68 && passive.ah_attr.grh.traffic_class == 0x68);
    CHECK(active.timeout == 20 && passive.timeout == 20);
    EQUAL(attributes_of(connected().client).timeout, 17);
}

CASE(a_port_without_a_listener_refuses, infiniband_cm)
{
    struct rdma_cm_id *bound = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(bound, at(server_host, 0)));
    struct rdma_cm_id *client = with_qp(routed(new_id(RDMA_PS_TCP), port_of(bound)));
    OK(rdma_connect(client, &usual));
    EXPECT(client, REJECTED, 8);
    EQUAL(attributes_of(client).qp_state, IBV_QPS_ERR);
}

CASE(a_rejection_carries_private_data, any)
{
    struct pair pair = requested(RDMA_PS_TCP);
    OK(rdma_reject(pair.server, "full", 5));
    struct event event = next_event(pair.client->channel);
    EQUAL(event.type, RDMA_CM_EVENT_REJECTED);
    CHECK(!strcmp((char *)event.data, "full"));
    FAILS(rdma_reject(pair.server, NULL, 0), EINVAL);
    FAILS(rdma_connect(pair.client, &usual), EINVAL);
    QUIET(pair.server);
}

CASE(destroying_a_request_rejects_it, infiniband_cm)
{
    struct pair pair = requested(RDMA_PS_TCP);
    OK(rdma_destroy_id(pair.server));
    EQUAL(EXPECT(pair.client, REJECTED, REJECTED_BY_PROGRAM).conn.private_data_len, 148);
}

CASE(destroying_a_listener_rejects_only_the_requests_not_yet_fetched, infiniband_cm)
{
    struct pair pair = requested(RDMA_PS_TCP);
    struct rdma_cm_id *late = with_qp(routed(new_id(RDMA_PS_TCP), port_of(pair.listener)));
    OK(rdma_connect(late, &usual));
    CHECK(is_readable(pair.listener->channel->fd, PATIENCE_MS));
    OK(rdma_destroy_id(pair.listener));
    CHECK(!is_readable(pair.server->channel->fd, 0));
    EXPECT(late, REJECTED, REJECTED_BY_PROGRAM);
    accept_request(pair);
}

/* Until it is accepted a request has no events, so the server learns only by trying. */
CASE(a_request_that_was_given_up_cannot_be_accepted, infiniband_cm)
{
    struct pair pair = requested(RDMA_PS_TCP);
    with_qp(pair.server);
    rdma_destroy_qp(pair.client);
    OK(rdma_destroy_id(pair.client));
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
    for (int mask, waited = 0; !rdma_init_qp_attr(pair.server, &attr, &mask); usleep(1000))
        CHECK(++waited < PATIENCE_MS);
    FAILS(rdma_accept(pair.server, &usual), EINVAL);
    QUIET(pair.server);
}

/* With a QP that librdmacm does not know. */
static struct pair replied(void)
{
    struct pair pair = {.listener = listening(RDMA_PS_TCP)};
    pair.client = routed(new_id(RDMA_PS_TCP), port_of(pair.listener));
    OK(rdma_connect(pair.client, &(struct rdma_conn_param){.qp_num = 0x7001}));
    pair.server = EXPECT(pair.listener, CONNECT_REQUEST, 0).id;
    OK(rdma_accept(pair.server, &(struct rdma_conn_param){.qp_num = 0x7002}));
    EQUAL(EXPECT(pair.client, CONNECT_RESPONSE, 0).conn.qp_num, 0x7002);
    return pair;
}

CASE(a_client_with_its_own_qp_confirms_the_reply, infiniband_cm)
{
    struct pair pair = replied();
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR};
    int mask;
    OK(rdma_init_qp_attr(pair.client, &attr, &mask));
    EQUAL(attr.dest_qp_num, 0x7002);
    EQUAL(mask, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    QUIET(pair.server);
    OK(rdma_establish(pair.client));
    EXPECT(pair.server, ESTABLISHED, 0);
    QUIET(pair.client);
}

CASE(a_client_can_reject_the_reply, infiniband_cm)
{
    struct pair pair = replied();
    OK(rdma_reject(pair.client, "no", 3));
    CHECK(!strcmp((char *)EXPECT(pair.server, REJECTED, REJECTED_BY_PROGRAM).data, "no"));
}

CASE(notify_stands_in_for_the_clients_confirmation, infiniband_cm)
{
    struct pair pair = replied();
    FAILS(rdma_notify(pair.client, IBV_EVENT_COMM_EST), EINVAL);
    OK(rdma_notify(pair.server, IBV_EVENT_COMM_EST));
    EXPECT(pair.server, ESTABLISHED, 0);
    FAILS(rdma_notify(pair.server, IBV_EVENT_COMM_EST), EISCONN);
    OK(rdma_establish(pair.client));
    QUIET(pair.server);
}

CASE(either_end_can_disconnect, any)
{
    for (int side = 0; side < 2; side++) {
        struct pair pair = connected();
        struct rdma_cm_id *first = side ? pair.client : pair.server;
        struct rdma_cm_id *second = side ? pair.server : pair.client;
        OK(rdma_disconnect(first));
        EXPECT(second, DISCONNECTED, 0);
        rdma_disconnect(second);
        EXPECT(first, DISCONNECTED, 0);
    }
}

CASE(a_disconnect_waits_for_the_other_end_and_then_for_timewait, infiniband_cm)
{
    struct pair pair = connected();
    OK(rdma_disconnect(pair.client));
    EXPECT(pair.server, DISCONNECTED, 0);
    QUIET(pair.client);
    EQUAL(attributes_of(pair.client).qp_state, IBV_QPS_ERR);
    EQUAL(attributes_of(pair.server).qp_state, IBV_QPS_RTS);
    OK(rdma_disconnect(pair.server));
    EXPECT(pair.client, DISCONNECTED, 0);
    OK(rdma_disconnect(pair.client));
    EXPECT(pair.client, TIMEWAIT_EXIT, 0);
    EXPECT(pair.server, TIMEWAIT_EXIT, 0);
}

CASE(both_ends_can_disconnect_at_once, infiniband_cm)
{
    struct pair pair = connected();
    OK(rdma_disconnect(pair.client));
    OK(rdma_disconnect(pair.server));
    EXPECT(pair.client, DISCONNECTED, 0);
    EXPECT(pair.server, DISCONNECTED, 0);
}

CASE(destroying_an_id_disconnects_it, any)
{
    struct pair pair = connected();
    rdma_destroy_qp(pair.client);
    OK(rdma_destroy_id(pair.client));
    EXPECT(pair.server, DISCONNECTED, 0);
}

CASE(a_full_backlog_delays_a_request, infiniband_cm)
{
    struct rdma_cm_id *listener = new_id(RDMA_PS_TCP), *clients[2];
    OK(rdma_bind_addr(listener, at(server_host, 0)));
    OK(rdma_listen(listener, 1));
    for (int i = 0; i < 2; i++) {
        clients[i] = with_qp(routed(new_id(RDMA_PS_TCP), port_of(listener)));
        OK(rdma_connect(clients[i], &usual));
        QUIET(clients[i]);
    }
    struct rdma_cm_id *first = EXPECT(listener, CONNECT_REQUEST, 0).id;
    struct rdma_cm_id *second = EXPECT(listener, CONNECT_REQUEST, 0).id;
    accept_request((struct pair){listener, clients[0], first});
    accept_request((struct pair){listener, clients[1], second});
}

CASE(the_infiniband_port_space_connects_too, infiniband_cm)
{
    struct pair pair = requested(RDMA_PS_IB);
    accept_request(pair);
    send_text(pair.client, pair.server, NULL);
}

/* Only rdma_create_ep can choose the type of QP. */
static struct rdma_cm_id *uc_endpoint(int flags, int port)
{
    char service[8];
    struct rdma_cm_id *id;
    struct rdma_addrinfo hints = {
        .ai_flags = flags, .ai_port_space = RDMA_PS_IB, .ai_qp_type = IBV_QPT_UC};
    struct rdma_addrinfo *found;
    snprintf(service, sizeof service, "%d", port);
    OK(rdma_getaddrinfo(server_host, service, &hints, &found));
    found->ai_port_space = RDMA_PS_IB;
    found->ai_qp_type = IBV_QPT_UC;
    OK(rdma_create_ep(&id, found, NULL, NULL));
    OK(rdma_migrate_id(id, rdma_create_event_channel()));
    return id;
}

CASE(uc_connects_in_the_infiniband_port_space, infiniband_cm)
{
    struct pair pair = {.listener = uc_endpoint(RAI_PASSIVE, 0)};
    OK(rdma_listen(pair.listener, 0));
    pair.client = with_qp(uc_endpoint(0, port_of(pair.listener)));
    OK(rdma_connect(pair.client, &usual));
    pair.server = EXPECT(pair.listener, CONNECT_REQUEST, 0).id;
    accept_request(pair);
    EQUAL(pair.server->qp->qp_type, IBV_QPT_UC);
    send_text(pair.client, pair.server, NULL);
}

CASE(vendor_options_go_both_ways, infiniband_cm)
{
    struct ibv_ece offered = {0x123456, 0x0badcafe, 0}, granted = {0x123456, 0xcafe, 0}, heard;
    struct rdma_cm_id *listener = listening(RDMA_PS_TCP);
    struct rdma_cm_id *client = routed(new_id(RDMA_PS_TCP), port_of(listener));
    OK(rdma_set_local_ece(client, &offered) || rdma_connect(client, &usual));
    struct rdma_cm_id *server = EXPECT(listener, CONNECT_REQUEST, 0).id;
    OK(rdma_get_remote_ece(server, &heard));
    CHECK(heard.vendor_id == offered.vendor_id && heard.options == offered.options);
    OK(rdma_set_local_ece(server, &granted) || rdma_accept(server, &usual));
    EXPECT(client, CONNECT_RESPONSE, 0);
    OK(rdma_get_remote_ece(client, &heard));
    CHECK(heard.vendor_id == granted.vendor_id && heard.options == granted.options);
}

CASE(a_removed_device_ends_its_ids_and_their_peers_hear, removable)
{
    struct pair pair = connected();
    struct rdma_cm_id *everywhere = new_id(RDMA_PS_TCP);
    OK(rdma_listen(everywhere, 0));
    ask_for("client.remove_device()");
    EXPECT(pair.client, DEVICE_REMOVAL, 0);
    EXPECT(pair.server, DISCONNECTED, 0);
    FAILS(set_byte(pair.client, RDMA_OPTION_ID_TOS, 0), ENXIO);
    FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), at(client_host, 0)), ENODEV);
    QUIET(everywhere);
    rdma_destroy_qp(pair.client);
    OK(rdma_destroy_id(pair.client));
}
