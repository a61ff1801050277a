/* The UDP port space, and multicast. */
#include "harness.h"

#define GROUP "239.1.2.9"

CASE(a_lookup_gives_the_way_to_the_servers_qp, infiniband_cm)
{
    char data[181] = "question";
    struct rdma_cm_id *listener = listening(RDMA_PS_UDP);
    struct rdma_cm_id *client = with_qp(routed(new_id(RDMA_PS_UDP), port_of(listener)));
    struct rdma_conn_param param = {.private_data = data, .private_data_len = 181};
    FAILS(rdma_connect(client, &param), EINVAL);
    param.private_data_len = 180;
    OK(rdma_connect(client, &param));
    struct event event = EXPECT(listener, CONNECT_REQUEST, 0);
    struct rdma_cm_id *server = with_qp(event.id);
    CHECK(event.ud.private_data_len == 180 && !strcmp((char *)event.data, data));
    CHECK(is_at(rdma_get_peer_addr(server), client_host, port_of(client)));
    EQUAL(server->route.num_paths, 0);

    OK(rdma_accept(server, &(struct rdma_conn_param){.private_data = "a", .private_data_len = 2}));
    event = EXPECT(client, ESTABLISHED, 0);
    CHECK(event.ud.private_data_len == 136 && !strcmp((char *)event.data, "a"));
    CHECK(event.ud.qp_num == server->qp->qp_num && event.ud.qkey == RDMA_UDP_QKEY);
    send_text(client, server, &event.ud);
    QUIET(server);
}

CASE(a_lookup_that_fails_is_unreachable, infiniband_cm)
{
    struct pair pair = requested(RDMA_PS_UDP);
    OK(rdma_reject(pair.server, "no", 3));
    CHECK(!strcmp((char *)EXPECT(pair.client, UNREACHABLE, 2).data, "no"));

    pair = requested(RDMA_PS_UDP);
    OK(rdma_destroy_id(pair.server));
    EXPECT(pair.client, UNREACHABLE, 2);

    int port = port_of(pair.listener);
    OK(rdma_destroy_id(pair.listener));
    struct rdma_cm_id *client = with_qp(routed(new_id(RDMA_PS_UDP), port));
    OK(rdma_connect(client, &usual));
    EXPECT(client, UNREACHABLE, 1);
}

static struct rdma_cm_id *bound_to(const char *host, enum rdma_port_space space)
{
    struct rdma_cm_id *id = new_id(space);
    OK(rdma_bind_addr(id, at(host, 0)));
    return id;
}

CASE(members_of_a_group_hear_a_sender, infiniband_cm)
{
    int context;
    struct rdma_cm_id *member = with_qp(bound_to(server_host, RDMA_PS_UDP));
    OK(rdma_join_multicast(member, at(GROUP, 0), &context));
    struct event event = EXPECT(member, MULTICAST_JOIN, 0);
    CHECK(event.ud.private_data == &context && event.ud.ah_attr.is_global);
    CHECK(event.ud.qp_num == 0xffffff && event.ud.qkey == RDMA_UDP_QKEY);

    struct rdma_cm_id *sender = with_qp(bound_to(client_host, RDMA_PS_UDP));
    struct rdma_cm_join_mc_attr_ex send_only = {
        .comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
        .join_flags = RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
        .addr = at(GROUP, 0),
    };
    OK(rdma_join_multicast_ex(sender, &send_only, NULL));
    event = EXPECT(sender, MULTICAST_JOIN, 0);
    send_text(sender, member, &event.ud);
    OK(rdma_leave_multicast(member, at(GROUP, 0)));
    FAILS(rdma_leave_multicast(member, at(GROUP, 0)), EADDRNOTAVAIL);
}

CASE(a_group_can_be_resolved_like_a_host, infiniband_cm)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_UDP);
    OK(rdma_resolve_addr(id, at(client_host, 0), at(GROUP, 0), ARP_MS));
    EXPECT(id, ADDR_RESOLVED, 0);
    OK(rdma_join_multicast(id, at(GROUP, 0), NULL));
    EXPECT(id, MULTICAST_JOIN, 0);
}

CASE(leaving_takes_back_a_joins_event, infiniband_cm)
{
    struct rdma_cm_id *id = bound_to(client_host, RDMA_PS_UDP);
    OK(rdma_join_multicast(id, at(GROUP, 0), NULL));
    CHECK(is_readable(id->channel->fd, PATIENCE_MS));
    OK(rdma_leave_multicast(id, at(GROUP, 0)));
    QUIET(id);
}

CASE(a_join_needs_a_datagram_id_with_a_device, any)
{
    FAILS(rdma_join_multicast(new_id(RDMA_PS_UDP), at(GROUP, 0), NULL), EINVAL);
    FAILS(rdma_join_multicast(bound_to(client_host, RDMA_PS_TCP), at(GROUP, 0), NULL), EINVAL);
}

CASE(a_roce_group_is_its_ipv4_address, roce)
{
    struct rdma_cm_id *id = bound_to(client_host, RDMA_PS_UDP);
    FAILS(rdma_join_multicast(id, at("0.0.0.0", 0), NULL), EINVAL);
    FAILS(rdma_join_multicast(id, at("ff02::9", 0), NULL), 524);
    OK(rdma_join_multicast(id, at(GROUP, 0), NULL));
    struct ibv_global_route route = EXPECT(id, MULTICAST_JOIN, 0).ud.ah_attr.grh;
    CHECK(!memcmp(&route.dgid, &((struct sockaddr_in6 *)at("::ffff:" GROUP, 0))->sin6_addr, 16));
    EQUAL(route.hop_limit, 64);
}
