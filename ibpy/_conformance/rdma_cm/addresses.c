/* Binding, listening and resolving. */
#include "harness.h"

#define NOBODYS "203.0.113.9"

CASE(binding_to_an_address_chooses_its_device_and_a_port, any)
{
    struct rdma_cm_id *first = new_id(RDMA_PS_TCP), *second = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(first, at(server_host, 0)));
    OK(rdma_bind_addr(second, at(server_host, 0)));
    CHECK(first->verbs && first->verbs == second->verbs && first->port_num == 1);
    CHECK(port_of(first) >= 1024 && port_of(first) != port_of(second));
    FAILS(rdma_bind_addr(first, at(server_host, 0)), EINVAL);
}

CASE(a_wildcard_or_loopback_address_chooses_no_device, any)
{
    const char *hosts[] = {"0.0.0.0", "127.0.0.1", "::", "::1"};
    for (int i = 0; i < 4; i++) {
        struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
        OK(rdma_bind_addr(id, at(hosts[i], 0)));
        CHECK(!id->verbs && port_of(id));
    }
}

CASE(a_strange_address_cannot_be_bound, any)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    FAILS(rdma_bind_addr(id, at(NOBODYS, 0)), EADDRNOTAVAIL);
    FAILS(rdma_bind_addr(id, at("fe80::1", 0)), EINVAL);
    FAILS(rdma_bind_addr(id, &(struct sockaddr){.sa_family = AF_UNIX}), EINVAL);
    OK(rdma_bind_addr(id, at(server_host, 0)));
}

CASE(a_port_is_taken_until_its_id_is_destroyed, any)
{
    struct rdma_cm_id *owner = new_id(RDMA_PS_TCP), *other = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(owner, at(server_host, 0)));
    int port = port_of(owner);
    FAILS(rdma_bind_addr(other, at(server_host, port)), EADDRINUSE);
    FAILS(rdma_bind_addr(other, at("0.0.0.0", port)), EADDRNOTAVAIL);
    OK(rdma_bind_addr(new_id(RDMA_PS_UDP), at(server_host, port)));
    OK(rdma_destroy_id(owner));
    OK(rdma_bind_addr(other, at(server_host, port)));
}

CASE(two_addresses_each_have_the_whole_port_space, two_devices)
{
    struct rdma_cm_id *server = listening(RDMA_PS_TCP), *other = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(other, at(client_host, port_of(server))));
    OK(rdma_listen(other, 0));
    OK(rdma_connect(with_qp(routed(new_id(RDMA_PS_TCP), port_of(server))), &usual));
    EXPECT(server, CONNECT_REQUEST, 0);
    QUIET(other);
}

CASE(reuseaddr_shares_a_port_but_not_with_a_listener, any)
{
    struct rdma_cm_id *first = new_id(RDMA_PS_TCP), *second = new_id(RDMA_PS_TCP);
    OK(set_flag(first, RDMA_OPTION_ID_REUSEADDR, 1));
    OK(set_flag(second, RDMA_OPTION_ID_REUSEADDR, 1));
    OK(rdma_bind_addr(first, at(server_host, 0)));
    OK(rdma_bind_addr(second, at(server_host, port_of(first))));
    FAILS(set_flag(first, RDMA_OPTION_ID_REUSEADDR, 0), EINVAL);
    FAILS(rdma_listen(first, 0), EADDRINUSE);
    OK(rdma_destroy_id(second));
    OK(rdma_listen(first, 0));
    second = new_id(RDMA_PS_TCP);
    OK(set_flag(second, RDMA_OPTION_ID_REUSEADDR, 1));
    FAILS(rdma_bind_addr(second, at(server_host, port_of(first))), EADDRINUSE);
}

CASE(an_ipv6_wildcard_takes_ipv4_unless_it_is_afonly, infiniband_cm)
{
    for (int only = 0; only <= 1; only++) {
        struct rdma_cm_id *listener = new_id(RDMA_PS_TCP);
        OK(set_flag(listener, RDMA_OPTION_ID_AFONLY, only));
        OK(rdma_bind_addr(listener, at("::", 0)));
        OK(rdma_listen(listener, 0));
        FAILS(set_flag(listener, RDMA_OPTION_ID_AFONLY, only), EINVAL);
        int port = port_of(listener);
        FAILS(rdma_bind_addr(new_id(RDMA_PS_TCP), at("0.0.0.0", port)), only ? 0 : EADDRNOTAVAIL);
        struct rdma_cm_id *client = with_qp(routed(new_id(RDMA_PS_TCP), port));
        OK(rdma_connect(client, &usual));
        if (only)
            EXPECT(client, REJECTED, REJECTED_BY_PROGRAM);
        else
            CHECK(is_at(rdma_get_local_addr(EXPECT(listener, CONNECT_REQUEST, 0).id), server_host,
                        port));
    }
}

CASE(listening_without_binding_takes_every_address, any)
{
    struct pair pair = {.listener = new_id(RDMA_PS_TCP)};
    OK(rdma_listen(pair.listener, 0));
    FAILS(rdma_listen(pair.listener, 0), EINVAL);
    int port = port_of(pair.listener);
    CHECK(is_at(rdma_get_local_addr(pair.listener), "0.0.0.0", port) && !pair.listener->verbs);
    pair.client = with_qp(routed(new_id(RDMA_PS_TCP), port));
    OK(rdma_connect(pair.client, &usual));
    pair.server = EXPECT(pair.listener, CONNECT_REQUEST, 0).id;
    CHECK(is_at(rdma_get_local_addr(pair.server), server_host, port));
    accept_request(pair);
}

CASE(an_address_of_this_host_is_reached_from_itself, any)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, at(server_host, 7471), ARP_MS));
    EXPECT(id, ADDR_RESOLVED, 0);
    CHECK(is_at(rdma_get_local_addr(id), server_host, port_of(id)) && port_of(id));
    CHECK(is_at(rdma_get_peer_addr(id), server_host, 7471));
    CHECK(id->verbs == listening(RDMA_PS_TCP)->verbs);
}

CASE(a_missing_neighbour_times_out_and_the_id_can_try_again, lab_wire)
{
    char neighbour[INET_ADDRSTRLEN];
    int prefix = strrchr(server_host, '.') - server_host;
    snprintf(neighbour, sizeof neighbour, "%.*s.250", prefix, server_host);
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, at(client_host, 0), at(neighbour, 7471), 100));
    EXPECT(id, ADDR_ERROR, -ETIMEDOUT);
    routed(id, 7471);
}

CASE(an_address_on_no_subnet_is_unreachable, lab_wire)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    FAILS(rdma_resolve_addr(id, NULL, at(NOBODYS, 7471), ARP_MS), ENETUNREACH);
    QUIET(id);
}

CASE(loopback_resolves_but_has_no_route_on_roce, roce)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, at("127.0.0.1", 7471), ARP_MS));
    EXPECT(id, ADDR_RESOLVED, 0);
    CHECK(is_at(rdma_get_local_addr(id), "127.0.0.1", port_of(id)));
    FAILS(rdma_resolve_route(id, PATIENCE_MS), ENODEV);
}

CASE(steps_out_of_order_are_refused, any)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    OK(rdma_bind_addr(id, at(client_host, 0)));
    FAILS(rdma_resolve_route(id, PATIENCE_MS), EINVAL);
    FAILS(rdma_resolve_addr(id, NULL, at("2001:db8::1", 7471), ARP_MS), EINVAL);
    OK(rdma_resolve_addr(id, NULL, at(server_host, 7471), ARP_MS));
    EXPECT(id, ADDR_RESOLVED, 0);
    FAILS(rdma_resolve_addr(id, NULL, at(server_host, 7471), ARP_MS), EINVAL);
    FAILS(rdma_resolve_route(id, 0), EINVAL);
    FAILS(rdma_listen(id, 0), EINVAL);
    FAILS(rdma_connect(id, &usual), EINVAL);
    FAILS(rdma_accept(id, &usual), EINVAL);
    FAILS(rdma_reject(id, NULL, 0), EINVAL);
    FAILS(rdma_disconnect(id), EINVAL);
    OK(rdma_resolve_route(id, PATIENCE_MS));
    EXPECT(id, ROUTE_RESOLVED, 0);
    FAILS(rdma_resolve_route(id, PATIENCE_MS), EINVAL);
    QUIET(id);
}

CASE(a_roce_route_joins_the_gids_of_the_two_addresses, roce)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct ibv_port_attr port;
    OK(set_byte(id, RDMA_OPTION_ID_TOS, 0x68));
    routed(id, 7471);
    EQUAL(ibv_query_port(id->verbs, id->port_num, &port), 0);
    EQUAL(id->route.num_paths, 1);
    const struct ibv_sa_path_rec *path = id->route.path_rec;
    CHECK(!memcmp(path->sgid.raw + 12, &id->route.addr.src_sin.sin_addr, 4));
    CHECK(!memcmp(path->dgid.raw + 12, &id->route.addr.dst_sin.sin_addr, 4));
    CHECK(!memcmp(&path->sgid, &id->route.addr.addr.ibaddr.sgid, sizeof path->sgid));
    EQUAL(path->traffic_class, 0x68);
    EQUAL(path->sl, 0);
    EQUAL(path->hop_limit, 64);
    EQUAL(path->pkey, 0xffff);
    EQUAL(path->mtu, port.active_mtu);
    EQUAL(path->packet_life_time, 16);
    EQUAL(ntohl(path->flow_label) & 0xfffff, (port_of(id) * 31 + 7471) & 0xfffff);
}

CASE(wrong_options_are_refused, any)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    FAILS(set_flag(id, RDMA_OPTION_ID_TOS, 1), EINVAL);
    FAILS(set_byte(id, RDMA_OPTION_ID_REUSEADDR, 1), EINVAL);
    FAILS(set_flag(id, 99, 1), ENOSYS);
    FAILS(rdma_set_option(id, 99, 0, "", 1), ENOSYS);
    FAILS(rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, "", 1), EINVAL);
    FAILS(set_byte(new_id(RDMA_PS_UDP), RDMA_OPTION_ID_ACK_TIMEOUT, 14), EINVAL);
    FAILS(rdma_create_id(id->channel, &id, NULL, 0x1234), EINVAL);
}
