/* A fuzz target for rdma_cm. Commands take ids through their states, and in between comes all that
 * another process can send: CM messages, entries of the port table, and the SA's answers.
 * `make fuzz ARGS=cm` runs it under libFuzzer, and a scenario in host.c on seeded input.
 */
#include "../../../../native/soft/cm/cm.h"
#include "fuzz.h"

#include <assert.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

enum { PORT = 7471, STEPS = 200 };
enum { CREATE, LISTEN, RESOLVE, CONNECT, ACCEPT, REJECT, HANG_UP, DESTROY, QUERY, JOIN, FETCH };

static int fd;
static struct cm_channel *channel;

/* Any id of the node's, or NULL. Its state may change once the lock is released. */
static struct cm_id *pick(struct input *input)
{
    struct cm_id *picked = NULL;
    unsigned steps = byte(input) % 8;
    LIST_EACH(id, &channel->node->cm->ids, struct cm_id, entry)
    if (picked = id, !steps--)
        break;
    return picked;
}

static uint32_t pick_handle(struct input *input)
{
    LOCKED struct node *node = node_lock(channel->node);
    struct cm_id *id = pick(input);
    return id ? id_handle(id) : 0;
}

static uint16_t some_address(struct input *input, uint16_t port, struct sockaddr_storage *out)
{
    static const int families[] = {AF_INET, AF_INET, AF_INET6, AF_IB};
    unsigned shape = byte(input);
    union address address = {.any.sa_family = families[shape % 4]};
    union ibv_gid gid = default_address(shape & 4 ? 1 : 0);
    if (shape & 8)
        take(input, gid.raw + 12, 4);
    if (shape >> 4)
        address_set_gid(&address, &gid);
    address_set_port(&address, port);
    memcpy(out, &address, sizeof address);
    return address_size(&address);
}

#define SEND(code, command)                                                                        \
    (command.cmd = UCMA_CMD_##code, command.out = sizeof response,                                 \
     command.in = sizeof command - sizeof(struct ucma_abi_cmd_hdr),                                \
     write(fd, &command, sizeof command) == sizeof command)

static void run_command(struct input *input)
{
    static const uint16_t spaces[] = {RDMA_PS_TCP, RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB};
    struct ucma_abi_event_resp response;
    uint64_t to = (uintptr_t)&response;
    unsigned kind = byte(input) % (FETCH + 3), choice = byte(input);
    uint32_t id = pick_handle(input);
    struct ucma_abi_conn_param param = {.valid = choice & 1, .private_data_len = choice & 0xfe};
    struct ucma_abi_bind bind = {.id = id};
    struct ucma_abi_resolve_addr resolve = {.id = id, .timeout_ms = 1};
    struct ucma_abi_resolve_route route = {.id = id, .timeout_ms = 1};
    struct ucma_abi_create_id create = {
        .uid = 1, .response = to, .ps = spaces[choice % 4], .qp_type = choice >> 5};
    struct ucma_abi_listen listen = {.id = id, .backlog = choice % 3};
    struct ucma_abi_connect connect = {.id = id, .conn_param = param};
    struct ucma_abi_accept accept = {.id = id, .uid = 1, .conn_param = param};
    struct ucma_abi_reject reject = {.id = id, .private_data_len = choice};
    struct ucma_abi_disconnect disconnect = {.id = id};
    struct ucma_abi_destroy_id destroy = {.id = id, .response = to};
    struct ucma_abi_get_event event = {.response = to};
    struct ucma_abi_init_qp_attr attr = {.id = id, .response = to, .qp_state = choice % 4};
    struct ucma_abi_query query = {.id = id, .response = to, .option = choice % 3};
    struct ucma_abi_join_mcast join = {.id = id, .uid = 1, .response = to};
    bind.addr_size = some_address(input, PORT, &bind.addr);
    resolve.dst_size = join.addr_size = bind.addr_size;
    resolve.dst_addr = join.addr = bind.addr;
    /* Most of them are refused, which is as it should be. */
    (void)(kind == CREATE    ? SEND(CREATE_ID, create)
           : kind == LISTEN  ? SEND(BIND, bind) && SEND(LISTEN, listen)
           : kind == RESOLVE ? SEND(RESOLVE_ADDR, resolve) && SEND(RESOLVE_ROUTE, route)
           : kind == CONNECT ? SEND(CONNECT, connect)
           : kind == ACCEPT  ? SEND(ACCEPT, accept)
           : kind == REJECT  ? SEND(REJECT, reject)
           : kind == HANG_UP ? SEND(DISCONNECT, disconnect)
           : kind == DESTROY ? SEND(DESTROY_ID, destroy)
           : kind == QUERY   ? SEND(QUERY, query) && SEND(INIT_QP_ATTR, attr)
           : kind == JOIN    ? SEND(BIND, bind) && SEND(JOIN_MCAST, join)
                             : SEND(GET_EVENT, event));
}

/* Every input starts with some of these steps, which take ids through the states of a connection
 * and of a lookup. A step is a command, its option, the id by age, and the address 192.0.2.2. */
static void open_connections(unsigned steps)
{
    static const uint8_t script[][3] = {
        {CREATE, 0, 0},  {LISTEN, 2, 0},  {CREATE, 0, 0}, {RESOLVE, 0, 1}, {CONNECT, 1, 1},
        {FETCH, 0, 0},   {FETCH, 0, 0},   {FETCH, 0, 0},  {ACCEPT, 1, 2},  {ACCEPT, 0, 1},
        {CREATE, 2, 0},  {LISTEN, 2, 3},  {CREATE, 2, 0}, {RESOLVE, 0, 4}, {CONNECT, 1, 4},
        {HANG_UP, 0, 1}, {HANG_UP, 0, 2},
    };
    for (unsigned i = 0; i <= steps % LENGTH(script); i++) {
        uint8_t step[] = {script[i][0], script[i][1], script[i][2], 0x14};
        run_command(&(struct input){step, sizeof step});
    }
    LOCKED struct node *node = node_lock(channel->node);
    if (steps % LENGTH(script) == LENGTH(script) - 1)
        assert(pick(&(struct input){(uint8_t[]){1}, 1})->state >= ID_TIMEWAIT);
}

static void mutate(struct input *input, void *bytes, size_t size)
{
    for (unsigned changes = byte(input) % 4; changes--;) {
        size_t offset = (byte(input) << 8 | byte(input)) % size;
        ((uint8_t *)bytes)[offset] = byte(input);
    }
}

/* One that an id might expect, but for a few bytes. */
static void receive_message(struct input *input, struct cm *cm)
{
    struct cm_id *id = pick(input);
    struct message message = {.kind = CM_REQ + byte(input) % 9}, again;
    struct {
        struct packet header;
        uint8_t mad[MAD_BYTES];
    } packet = {.header = {.length = MAD_BYTES, .pkey = DEFAULT_PKEY}};
    if (!id)
        return;
    message.remote_id = id->comm_id;
    message.local_id = byte(input) % 2 ? id->connection.remote_id : byte(input);
    message.timeout = byte(input) % 32;
    message.qkey = RDMA_UDP_QKEY;
    message.path = id->device ? path_reversed(&id->path) : (struct path){0};
    message.path.route.dgid = id->device ? id->path.route.sgid : default_address(0);
    message.path.service_id = address_service_id(&id->source, id->port_space);
    ip_header_write(message.private_data, &id->destination, &id->source);
    packet.header.route = message.path.route;
    packet.header.address = byte(input) % 2 ? cm->node->slot : byte(input);
    packet.header.total = gsi_self(cm).generation;
    message_pack(&message, packet.mad);
    assert(message_unpack(packet.mad, &again) && again.kind == message.kind);
    assert(!memcmp(again.private_data, message.private_data, message_private_bytes(again.kind)));
    mutate(input, &packet, sizeof packet);
    cm_receive(cm, &packet.header);
}

/* The id's own entry, or the next that shares its port. */
static void corrupt_port_table(struct input *input, struct cm *cm)
{
    struct cm_id *id = pick(input);
    if (!id || id->port_offset < 0)
        return;
    struct port_entry entry = port_entry_of(id);
    off_t plane = 4 * 65536 * sizeof entry;
    mutate(input, &entry, sizeof entry);
    assert(pwrite(cm->port_table, &entry, sizeof entry, id->port_offset + byte(input) % 2 * plane));
}

static void take_path(struct sa_query *query, int error)
{
    struct cm_id *id = CONTAINER(query, struct cm_id, query);
    if (!error)
        id->path = query->path;
    sa_cancel(query);
}

/* The answer becomes the id's path, as if it had asked. */
static void answer_as_the_sa(struct input *input, struct cm *cm)
{
    struct cm_id *id = pick(input);
    int ends[2];
    if (!id || id->query.socket >= 0 || listed(&id->query.entry))
        return;
    struct {
        uint32_t error, qkey;
        struct ibv_path_record path;
    } answer = {.path = path_pack(&id->path)};
    mutate(input, &answer, sizeof answer);
    assert(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends));
    assert(write(ends[1], &answer, sizeof answer - byte(input) / 250) > 0);
    close(ends[1]);
    id->query = (struct sa_query){.socket = ends[0], .done = take_path};
    sa_ask(cm, &id->query, 0);
    timer_stop(&cm->sa_timer);
    cm->sa_timer.expire(cm->node, &cm->sa_timer);
}

static void hear_from_others(struct input *input, unsigned kind)
{
    LOCKED struct node *node = node_lock(channel->node);
    (kind == 0   ? corrupt_port_table
     : kind == 1 ? answer_as_the_sa
                 : receive_message)(input, node->cm);
    assert(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) ==
           !list_empty(&channel->events));
}

int fuzz_cm(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    ino_t inode;
    fd = open("/dev/infiniband/rdma_cm", O_RDWR | O_NONBLOCK);
    assert(channel_is_marked(fd, &inode));
    channel = channel_get(inode);
    assert(!ftruncate(channel->node->cm->port_table, 0));
    open_connections(byte(&input));
    for (int step = 0; step < STEPS && input.left; step++) {
        unsigned kind = byte(&input) % 32;
        if (kind < 16)
            hear_from_others(&input, kind);
        else
            run_command(&input);
    }
    channel_put(channel);
    close(fd);
    assert(!channel_get(inode));
    return 0;
}
