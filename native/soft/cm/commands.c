/* The commands that librdmacm writes to a channel: version 4 of Linux's ucma interface. Four older
 * ones are left out, since librdmacm uses them only on a kernel without AF_IB. */
#include "cm.h"

enum { MAX_BACKLOG = 1024, MAX_OPTION_BYTES = 4096 };

struct call {
    struct cm_channel *channel;
    struct cm_channel *old_channel; /* Of an id that migrates. */
    struct cm_id *id;
    union {
        struct ucma_abi_cmd_hdr header;
        struct ucma_abi_create_id create_id;
        struct ucma_abi_destroy_id destroy_id, leave_mcast;
        struct ucma_abi_bind bind;
        struct ucma_abi_resolve_addr resolve_addr;
        struct ucma_abi_resolve_route resolve_route;
        struct ucma_abi_query query;
        struct ucma_abi_connect connect;
        struct ucma_abi_listen listen;
        struct ucma_abi_accept accept;
        struct ucma_abi_reject reject;
        struct ucma_abi_disconnect disconnect;
        struct ucma_abi_init_qp_attr init_qp_attr;
        struct ucma_abi_notify notify;
        struct ucma_abi_join_mcast join_mcast;
        struct ucma_abi_get_event get_event;
        struct ucma_abi_set_option set_option;
        struct ucma_abi_migrate_id migrate_id;
    } in;
};

/* A librdmacm of another age may have room for less than we know. */
static int respond(struct call *call, uint64_t address, const void *response, size_t size)
{
    if (!address)
        return EFAULT;
    memcpy((void *)(uintptr_t)address, response, MIN(size, call->in.header.out));
    return 0;
}

static int respond_with_number(struct call *call, uint64_t address, uint32_t number)
{
    return respond(call, address, &number, sizeof number);
}

static bool read_address(const struct sockaddr_storage *given, size_t size, union address *out)
{
    *out = (union address){0};
    memcpy(out, given, MIN(size, sizeof *out));
    return size == address_size(out);
}

static int create_id(struct call *call)
{
    const struct ucma_abi_create_id *in = &call->in.create_id;
    bool datagram = in->ps == RDMA_PS_UDP || in->ps == RDMA_PS_IPOIB;
    if (!datagram && in->ps != RDMA_PS_TCP && in->ps != RDMA_PS_IB)
        return EINVAL;
    enum ibv_qp_type type = datagram ? IBV_QPT_UD : in->ps == RDMA_PS_IB ? in->qp_type : IBV_QPT_RC;
    struct cm_id *id = id_create(call->channel->node->cm, in->ps, type);
    if (!id)
        return ENOMEM;
    id->uid = in->uid;
    id_move(id, call->channel);
    return respond_with_number(call, in->response, id_handle(id));
}

static int destroy_id(struct call *call)
{
    uint32_t reported = call->id->events_reported;
    id_destroy(call->id);
    return respond_with_number(call, call->in.destroy_id.response, reported);
}

static int bind_id(struct call *call)
{
    union address address;
    if (!call->in.bind.addr_size ||
        !read_address(&call->in.bind.addr, call->in.bind.addr_size, &address))
        return EINVAL;
    return id_bind(call->id, &address);
}

static int resolve_addr(struct call *call)
{
    const struct ucma_abi_resolve_addr *in = &call->in.resolve_addr;
    union address source, destination;
    if (!read_address(&in->src_addr, in->src_size, &source) || !in->dst_size ||
        !read_address(&in->dst_addr, in->dst_size, &destination))
        return EINVAL;
    return id_resolve_address(call->id, &source, &destination, in->timeout_ms * MILLISECOND);
}

static int resolve_route(struct call *call)
{
    return id_resolve_route(call->id, call->in.resolve_route.timeout_ms * MILLISECOND);
}

static int query_path(struct call *call)
{
    struct {
        uint32_t count, reserved;
        struct ibv_path_data first;
    } out = {.count = call->id->has_route, .first = {USABLE_PATH, 0, path_pack(&call->id->path)}};
    return respond(call, call->in.query.response, &out, sizeof out);
}

static int query(struct call *call)
{
    struct ucma_abi_query_addr_resp out = {0};
    switch (call->in.query.option) {
    case UCMA_QUERY_PATH:
        return query_path(call);
    case UCMA_QUERY_ADDR:
        query_addresses(call->id, &out);
        break;
    case UCMA_QUERY_GID:
        query_gids(call->id, &out);
        break;
    default:
        return ENOSYS;
    }
    return respond(call, call->in.query.response, &out, sizeof out);
}

static int connect_id(struct call *call)
{
    const struct ucma_abi_connect *in = &call->in.connect;
    return in->conn_param.valid ? connection_request(call->id, &in->conn_param, in->ece) : EINVAL;
}

static int listen_id(struct call *call)
{
    uint32_t backlog = call->in.listen.backlog;
    return id_listen(call->id, backlog && backlog < MAX_BACKLOG ? backlog : MAX_BACKLOG);
}

/* Without parameters, it is the active side that confirms the reply. */
static int accept_id(struct call *call)
{
    const struct ucma_abi_accept *in = &call->in.accept;
    int error = connection_accept(call->id, &in->conn_param, in->ece);
    if (!error && in->conn_param.valid)
        call->id->uid = in->uid;
    return error;
}

static int reject(struct call *call)
{
    const struct ucma_abi_reject *in = &call->in.reject;
    unsigned reason = in->reason ? in->reason : REJECT_CONSUMER;
    if (reason != REJECT_CONSUMER && reason != REJECT_VENDOR_OPTION)
        return EINVAL;
    return connection_reject(call->id, reason, in->private_data, in->private_data_len);
}

static int disconnect(struct call *call)
{
    return connection_disconnect(call->id);
}

static int init_qp_attr(struct call *call)
{
    struct ib_uverbs_qp_attr out;
    int error = query_qp_attr(call->id, call->in.init_qp_attr.qp_state, &out);
    return error ? error : respond(call, call->in.init_qp_attr.response, &out, sizeof out);
}

static int get_event(struct call *call)
{
    struct ucma_abi_event_resp out;
    if (list_empty(&call->channel->events)) {
        call->channel->readers++;
        return MUST_WAIT;
    }
    event_take(call->channel, &out);
    return respond(call, call->in.get_event.response, &out, sizeof out);
}

static int set_option(struct call *call)
{
    const struct ucma_abi_set_option *in = &call->in.set_option;
    _Alignas(struct ibv_path_data) char value[MAX_OPTION_BYTES];
    if (in->optlen > sizeof value)
        return EINVAL;
    if (in->optlen && !in->optval)
        return EFAULT;
    if (in->optlen)
        memcpy(value, (const void *)(uintptr_t)in->optval, in->optlen);
    return id_set_option(call->id, in->level, in->optname, value, in->optlen);
}

static int notify(struct call *call)
{
    return connection_notify(call->id, call->in.notify.event);
}

static int join_mcast(struct call *call)
{
    const struct ucma_abi_join_mcast *in = &call->in.join_mcast;
    union address address;
    if (!in->addr_size || !read_address(&in->addr, in->addr_size, &address) ||
        in->join_flags >= RDMA_MC_JOIN_FLAG_RESERVED)
        return EINVAL;
    bool send_only = in->join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
    struct cm_group *group = group_join(call->id, &address, send_only, in->uid);
    return group ? respond_with_number(call, in->response, group->handle) : errno;
}

static int leave_mcast(struct call *call)
{
    LIST_EACH (id, &call->channel->ids, struct cm_id, channel_entry)
        LIST_EACH (group, &id->groups, struct cm_group, entry) {
            if (group->handle != call->in.leave_mcast.id)
                continue;
            if (id->state == ID_REMOVED)
                return ENXIO;
            uint32_t reported = group->events_reported;
            group_leave(group);
            return respond_with_number(call, call->in.leave_mcast.response, reported);
        }
    return ENOENT;
}

static int migrate_id(struct call *call)
{
    id_move(call->id, call->channel);
    events_unsignal(call->old_channel, call->in.migrate_id.fd);
    return respond_with_number(call, call->in.migrate_id.response, call->id->events_reported);
}

enum need { AN_ID, A_LIVE_ID, A_DEVICE };

#define ID_OF(command) offsetof(struct call, in.command.id)

static const struct command {
    int (*run)(struct call *call);
    size_t id_offset; /* 0 if the command names no id. */
    enum need need;
} commands[] = {
    [UCMA_CMD_CREATE_ID] = {.run = create_id},
    [UCMA_CMD_GET_EVENT] = {.run = get_event},
    [UCMA_CMD_LEAVE_MCAST] = {.run = leave_mcast},
    [UCMA_CMD_DESTROY_ID] = {destroy_id, ID_OF(destroy_id), AN_ID},
    [UCMA_CMD_BIND] = {bind_id, ID_OF(bind), A_LIVE_ID},
    [UCMA_CMD_RESOLVE_ADDR] = {resolve_addr, ID_OF(resolve_addr), A_LIVE_ID},
    [UCMA_CMD_QUERY] = {query, ID_OF(query), A_LIVE_ID},
    [UCMA_CMD_LISTEN] = {listen_id, ID_OF(listen), A_LIVE_ID},
    [UCMA_CMD_SET_OPTION] = {set_option, ID_OF(set_option), A_LIVE_ID},
    [UCMA_CMD_MIGRATE_ID] = {migrate_id, ID_OF(migrate_id), A_LIVE_ID},
    [UCMA_CMD_RESOLVE_ROUTE] = {resolve_route, ID_OF(resolve_route), A_DEVICE},
    [UCMA_CMD_CONNECT] = {connect_id, ID_OF(connect), A_DEVICE},
    [UCMA_CMD_ACCEPT] = {accept_id, ID_OF(accept), A_DEVICE},
    [UCMA_CMD_REJECT] = {reject, ID_OF(reject), A_DEVICE},
    [UCMA_CMD_DISCONNECT] = {disconnect, ID_OF(disconnect), A_DEVICE},
    [UCMA_CMD_INIT_QP_ATTR] = {init_qp_attr, ID_OF(init_qp_attr), A_DEVICE},
    [UCMA_CMD_NOTIFY] = {notify, ID_OF(notify), A_DEVICE},
    [UCMA_CMD_JOIN_MCAST] = {join_mcast, ID_OF(join_mcast), A_DEVICE},
};

static int find_id(struct call *call, const struct command *command)
{
    uint32_t handle;
    memcpy(&handle, (char *)call + command->id_offset, sizeof handle);
    struct cm_id *id = handle < MAX_IDS ? call->channel->node->cm->handles[handle] : NULL;
    if (!id)
        return ENOENT;
    if (id->channel != (call->old_channel ? call->old_channel : call->channel))
        return EINVAL;
    if (command->need >= A_LIVE_ID && id->state == ID_REMOVED)
        return ENXIO;
    call->id = id;
    return command->need >= A_DEVICE && !id->device ? EINVAL : 0;
}

static int run_locked(struct call *call, const struct command *command, int fd)
{
    LOCKED struct node *node = node_lock(call->channel->node);
    if (!node)
        return EIO;
    int error = command->id_offset ? find_id(call, command) : 0;
    if (!error)
        error = command->run(call);
    events_signal(call->channel);
    events_unsignal(call->channel, fd);
    return error;
}

int command_run(struct cm_channel *channel, int fd, const void *bytes, size_t length)
{
    struct call call = {.channel = channel};
    const struct ucma_abi_cmd_hdr *header = &call.in.header;
    if (length < sizeof *header)
        return EINVAL;
    memcpy(&call.in, bytes, MIN(length, sizeof call.in));
    if (header->cmd >= LENGTH(commands) || sizeof *header + header->in > length)
        return EINVAL;
    if (!commands[header->cmd].run)
        return ENOSYS;
    ino_t inode;
    if (header->cmd == UCMA_CMD_MIGRATE_ID && (!channel_is_marked(call.in.migrate_id.fd, &inode) ||
                                               !(call.old_channel = channel_get(inode))))
        return EINVAL;
    int error = run_locked(&call, &commands[header->cmd], fd);
    if (call.old_channel)
        channel_put(call.old_channel);
    return error;
}
