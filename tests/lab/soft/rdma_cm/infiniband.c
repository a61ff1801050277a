/* What only InfiniBand ports have, and what the ibsim lab's OpenSM adds. */
#include "../../../../ibpy/_conformance/rdma_cm/harness.h"

#include <endian.h>
#include <infiniband/ib.h>

#define GROUP "239.1.2.9"

static struct sockaddr_ib gid_at(const char *gid, uint16_t pkey, int port)
{
    struct sockaddr_ib address = {
        .sib_family = AF_IB,
        .sib_pkey = htobe16(pkey),
        .sib_sid = htobe64(RDMA_IB_IP_PS_TCP | port),
        .sib_sid_mask = UINT64_MAX,
    };
    EQUAL(inet_pton(AF_INET6, gid, &address.sib_addr), 1);
    return address;
}

static struct rdma_cm_id *routing(const char *from, const char *to, uint16_t pkey, int port)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct sockaddr_ib source = gid_at(from, pkey, 0), destination = gid_at(to, pkey, port);
    OK(rdma_resolve_addr(id, (void *)&source, (void *)&destination, PATIENCE_MS));
    EXPECT(id, ADDR_RESOLVED, 0);
    OK(rdma_resolve_route(id, PATIENCE_MS));
    return id;
}

CASE(gids_connect_in_the_partition_that_they_name, infiniband)
{
    char data[92] = {[91] = 'z'};
    struct pair pair = {.listener = new_id(RDMA_PS_TCP)};
    struct sockaddr_ib own = gid_at("fe80::31", 0x8010, 0);
    OK(rdma_bind_addr(pair.listener, (void *)&own) || rdma_listen(pair.listener, 0));
    pair.client = routing("fe80::21", "fe80::31", 0x8010, port_of(pair.listener));
    EXPECT(pair.client, ROUTE_RESOLVED, 0);
    struct rdma_conn_param param = {.private_data = data, .private_data_len = sizeof data};
    OK(rdma_connect(with_qp(pair.client), &param));
    struct event request = EXPECT(pair.listener, CONNECT_REQUEST, 0);
    CHECK(request.conn.private_data_len == sizeof data && request.data[91] == 'z');
    pair.server = request.id;
    accept_request(pair);
    CHECK(attributes_of(pair.client).pkey_index == 1 && attributes_of(pair.server).pkey_index == 1);
    CHECK(attributes_of(pair.client).ah_attr.dlid == 13);
    send_text(pair.client, pair.server, NULL);
}

CASE(there_is_no_path_to_a_strange_gid_or_between_limited_members, infiniband)
{
    EXPECT(routing("fe80::21", "fe80::99", 0xffff, 7471), ROUTE_ERROR, -EINVAL);
    EXPECT(routing("fe80::31", "fe80::31", 0x8010, 7471), ROUTE_ERROR, -EINVAL);
}

CASE(a_program_can_bring_its_own_path, infiniband)
{
    struct pair pair = {.listener = listening(RDMA_PS_TCP), .client = new_id(RDMA_PS_TCP)};
    OK(rdma_resolve_addr(pair.client, at(client_host, 0), rdma_get_local_addr(pair.listener), 1));
    EXPECT(pair.client, ADDR_RESOLVED, 0);
    struct ibv_path_data own = {
        .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
        .path = {.sgid = pair.client->route.addr.addr.ibaddr.sgid,
                 .dgid = pair.client->route.addr.addr.ibaddr.dgid,
                 .slid = htobe16(12),
                 .dlid = htobe16(13),
                 .pkey = 0xffff,
                 .qosclass_sl = htobe16(9),
                 .mtu = IBV_MTU_512},
    };
    OK(rdma_set_option(pair.client, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &own, sizeof own));
    EXPECT(pair.client, ROUTE_RESOLVED, 0);
    OK(rdma_connect(with_qp(pair.client), &usual));
    pair.server = EXPECT(pair.listener, CONNECT_REQUEST, 0).id;
    accept_request(pair);
    struct ibv_qp_attr passive = attributes_of(pair.server);
    CHECK(passive.ah_attr.sl == 9 && passive.path_mtu == IBV_MTU_512);
    send_text(pair.server, pair.client, NULL);
}

CASE(loopback_connects_on_infiniband, infiniband)
{
    client_host = server_host = "127.0.0.1";
    struct pair pair = connected();
    send_text(pair.client, pair.server, NULL);
}

static struct rdma_cm_id *member(struct ibv_ah_attr *group)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_UDP);
    OK(rdma_bind_addr(id, at(client_host, 0)) || rdma_join_multicast(id, at(GROUP, 0), NULL));
    *group = EXPECT(id, MULTICAST_JOIN, 0).ud.ah_attr;
    struct sockaddr_ib mgid = gid_at("ff12:4001:ffff::f01:209", 0, 0);
    CHECK(!memcmp(&group->grh.dgid, &mgid.sib_addr, sizeof mgid.sib_addr) && group->dlid >= 0xc000);
    return id;
}

CASE(the_ipoib_port_space_has_ipoibs_groups_and_q_key, infiniband)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_IPOIB);
    OK(rdma_bind_addr(id, at(client_host, 0)));
    OK(rdma_join_multicast(with_qp(id), at(GROUP, 0), NULL));
    struct event joined = EXPECT(id, MULTICAST_JOIN, 0);
    struct sockaddr_ib mgid = gid_at("ff12:401b:ffff::f01:209", 0, 0);
    CHECK(!memcmp(&joined.ud.ah_attr.grh.dgid, &mgid.sib_addr, 16) && joined.ud.qkey == 0x0b1b);
}

CASE(a_new_subnet_manager_resets_a_membership, infiniband)
{
    struct rdma_cm_id *id = member(&(struct ibv_ah_attr){0});
    ask_for("client.reregister()");
    EXPECT(id, MULTICAST_ERROR, -ENETRESET);
}

/* The lab's policy is in ibpy/lab/ibsim/data. This host is node1, and the server's is node2. */
CASE(both_ends_take_the_sl_and_mtu_that_opensm_chooses, opensm)
{
    static const struct {
        int port, tos, sl, mtu;
    } policy[] = {
        {7471, 0, 0, IBV_MTU_2048},
        {5000, 0, 1, IBV_MTU_2048},
        {7472, 8, 2, IBV_MTU_2048},
        {6000, 0, 6, IBV_MTU_1024},
    };
    server_host = "192.0.2.3";
    bool serving = in_child();
    if (serving)
        setenv("SIM_HOST", "node2", true);
    for (int i = 0; i < 4; i++) {
        struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
        if (serving) {
            OK(rdma_bind_addr(id, at("0.0.0.0", policy[i].port)) || rdma_listen(id, 0));
            tell(0);
            id = with_qp(EXPECT(id, CONNECT_REQUEST, 0).id);
            OK(rdma_accept(id, &usual));
        } else {
            hear();
            /* Each host has its own ports. */
            OK(rdma_bind_addr(new_id(RDMA_PS_TCP), at("0.0.0.0", policy[i].port)));
            OK(set_byte(id, RDMA_OPTION_ID_TOS, policy[i].tos));
            OK(rdma_connect(with_qp(routed(id, policy[i].port)), &usual));
        }
        EXPECT(id, ESTABLISHED, 0);
        EQUAL(attributes_of(id).ah_attr.sl, policy[i].sl);
        EQUAL(attributes_of(id).path_mtu, policy[i].mtu);
    }
    if (serving)
        await_death();
    kill_child();
}

CASE(opensm_weighs_the_partition_and_knows_who_has_no_path, opensm)
{
    const char *node1 = "fe80::2:c903:0:21", *node2 = "fe80::2:c903:0:31";
    struct rdma_cm_id *id = routing(node1, node2, 0x8010, 7471);
    EXPECT(id, ROUTE_RESOLVED, 0);
    EQUAL(id->route.path_rec->sl, 3);
    EXPECT(routing(node1, "fe80::2:c903:0:61", 0x8010, 7471), ROUTE_ERROR, -EINVAL);
}

CASE(a_route_times_out_while_opensm_is_stopped, opensm)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    OK(rdma_resolve_addr(id, NULL, at("192.0.2.3", 7471), PATIENCE_MS));
    EXPECT(id, ADDR_RESOLVED, 0);
    OK(system("kill -STOP $IBPY_IBSIM_SM_PID"));
    OK(rdma_resolve_route(id, 100));
    EXPECT(id, ROUTE_ERROR, -ETIMEDOUT);
    OK(system("kill -CONT $IBPY_IBSIM_SM_PID"));
    OK(rdma_resolve_route(id, PATIENCE_MS));
    EXPECT(id, ROUTE_RESOLVED, 0);
}

CASE(opensm_has_a_group_until_its_last_member_leaves, opensm)
{
    struct ibv_ah_attr group, same;
    struct rdma_cm_id *first = member(&group), *second = member(&same);
    EQUAL(same.dlid, group.dlid);
    OK(rdma_destroy_id(first));
    QUIET(second);
    ask_for("expect_group(True)");
    OK(rdma_leave_multicast(second, at(GROUP, 0)));
    ask_for("expect_group(False)");
}
