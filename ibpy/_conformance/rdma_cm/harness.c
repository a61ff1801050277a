#include "harness.h"

#include <netdb.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

const char *client_host, *server_host;
struct rdma_conn_param usual = {.retry_count = 7, .rnr_retry_count = 7};

static struct {
    const char *name;
    void (*run)(void);
} cases[128];
static int case_count;

void enlist(const char *name, void (*run)(void))
{
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void check_equal(const char *file, int line, const char *text, long actual, long wanted)
{
    if (actual == wanted)
        return;
    fprintf(stderr, "%s:%d: %s gave %ld, not %ld\n", basename(file), line, text, actual, wanted);
    _exit(1);
}

bool is_readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

struct event next_event(struct rdma_event_channel *channel)
{
    struct rdma_cm_event *real;
    CHECK(is_readable(channel->fd, PATIENCE_MS));
    OK(rdma_get_cm_event(channel, &real));
    struct event event = {.id = real->id,
                          .listener = real->listen_id,
                          .type = real->event,
                          .status = real->status,
                          .conn = real->param.conn,
                          .ud = real->param.ud};
    if (event.conn.private_data_len)
        memcpy(event.data, event.conn.private_data, event.conn.private_data_len);
    OK(rdma_ack_cm_event(real));
    return event;
}

struct event expect(const char *file, int line, struct rdma_cm_id *id, enum rdma_cm_event_type type,
                    int status)
{
    check_equal(file, line, "waiting", is_readable(id->channel->fd, PATIENCE_MS), true);
    struct event event = next_event(id->channel);
    if (event.type != type || event.status != status) {
        fprintf(stderr, "%s:%d: got %s with status %d, not %s with %d\n", basename(file), line,
                rdma_event_str(event.type), event.status, rdma_event_str(type), status);
        _exit(1);
    }
    check_equal(file, line, "its id", (event.listener ? event.listener : event.id) == id, true);
    return event;
}

struct sockaddr *at(const char *host, int port)
{
    static struct sockaddr_in6 recent[8];
    static unsigned next;
    struct addrinfo *found;
    EQUAL(getaddrinfo(host, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found), 0);
    struct sockaddr_in6 *address = memcpy(&recent[next++ % 8], found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    address->sin6_port = htons(port);
    return (struct sockaddr *)address;
}

bool is_at(const struct sockaddr *address, const char *host, int port)
{
    char text[INET6_ADDRSTRLEN], service[8];
    int numeric = NI_NUMERICHOST | NI_NUMERICSERV;
    size_t size = sizeof(struct sockaddr_in6);
    EQUAL(getnameinfo(address, size, text, sizeof text, service, sizeof service, numeric), 0);
    return !strcmp(text, host) && atoi(service) == port;
}

int port_of(struct rdma_cm_id *id)
{
    return ntohs(rdma_get_src_port(id));
}

int set_flag(struct rdma_cm_id *id, int option, int value)
{
    return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value);
}

int set_byte(struct rdma_cm_id *id, int option, uint8_t value)
{
    return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value);
}

struct rdma_cm_id *new_id(enum rdma_port_space space)
{
    struct rdma_cm_id *id;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    OK(!channel);
    OK(rdma_create_id(channel, &id, NULL, space));
    return id;
}

struct rdma_cm_id *listening(enum rdma_port_space space)
{
    struct rdma_cm_id *id = new_id(space);
    OK(rdma_bind_addr(id, at(server_host, 0)));
    OK(rdma_listen(id, 0));
    return id;
}

struct rdma_cm_id *routed(struct rdma_cm_id *id, int port)
{
    OK(rdma_resolve_addr(id, at(client_host, 0), at(server_host, port), ARP_MS));
    EXPECT(id, ADDR_RESOLVED, 0);
    OK(rdma_resolve_route(id, PATIENCE_MS));
    EXPECT(id, ROUTE_RESOLVED, 0);
    return id;
}

struct rdma_cm_id *with_qp(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr attr = {.cap = {4, 4, 1, 1, 0}, .qp_type = id->qp_type};
    OK(rdma_create_qp(id, NULL, &attr));
    return id;
}

struct ibv_qp_attr attributes_of(struct rdma_cm_id *id)
{
    struct ibv_qp_attr attr;
    int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_ACCESS_FLAGS;
    EQUAL(ibv_query_qp(id->qp, &attr, mask, &(struct ibv_qp_init_attr){0}), 0);
    return attr;
}

struct pair requested(enum rdma_port_space space)
{
    struct pair pair = {.listener = listening(space)};
    pair.client = with_qp(routed(new_id(space), port_of(pair.listener)));
    OK(rdma_connect(pair.client, &usual));
    pair.server = EXPECT(pair.listener, CONNECT_REQUEST, 0).id;
    return pair;
}

void accept_request(struct pair pair)
{
    OK(rdma_accept(with_qp(pair.server), &usual));
    EXPECT(pair.client, ESTABLISHED, 0);
    EXPECT(pair.server, ESTABLISHED, 0);
}

struct pair connected(void)
{
    struct pair pair = requested(RDMA_PS_TCP);
    accept_request(pair);
    return pair;
}

/* As a datagram if there is a path. */
void send_text(struct rdma_cm_id *from, struct rdma_cm_id *to, const struct rdma_ud_param *path)
{
    char text[] = "hello", room[GRH + sizeof text] = "";
    struct ibv_mr *out = rdma_reg_msgs(from, text, sizeof text);
    struct ibv_mr *in = rdma_reg_msgs(to, room, sizeof room);
    struct ibv_wc wc;
    OK(rdma_post_recv(to, NULL, room, sizeof room, in));
    if (path) {
        struct ibv_ah_attr attr = path->ah_attr;
        struct ibv_ah *ah = ibv_create_ah(from->pd, &attr);
        OK(!ah);
        OK(rdma_post_ud_send(from, NULL, text, sizeof text, out, IBV_SEND_SIGNALED, ah,
                             path->qp_num));
    } else {
        OK(rdma_post_send(from, NULL, text, sizeof text, out, IBV_SEND_SIGNALED));
    }
    CHECK(rdma_get_send_comp(from, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    CHECK(rdma_get_recv_comp(to, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    CHECK(!strcmp(room + (path ? GRH : 0), text));
    OK(rdma_dereg_mr(in) || rdma_dereg_mr(out));
}

static int line; /* A socket to the other process. */
pid_t child;

void tell(int number)
{
    EQUAL(write(line, &number, sizeof number), sizeof number);
}

int hear(void)
{
    int number;
    EQUAL(read(line, &number, sizeof number), sizeof number);
    return number;
}

bool in_child(void)
{
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    child = fork();
    line = ends[!child];
    close(ends[!!child]);
    if (!child)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return !child;
}

void await_death(void)
{
    tell(0);
    pause();
}

void kill_child(void)
{
    hear();
    OK(kill(child, SIGKILL));
    EQUAL(waitpid(child, NULL, 0), child);
}

void ask_for(const char *action)
{
    puts(action);
    fflush(stdout);
    EQUAL(getchar(), '\n');
}

int main(int count, char **arguments)
{
    EQUAL(count, 4);
    client_host = arguments[2];
    server_host = arguments[3];
    for (int i = 0; i < case_count; i++)
        if (!strcmp(cases[i].name, arguments[1])) {
            cases[i].run();
            return 0;
        }
    fprintf(stderr, "there is no case %s\n", arguments[1]);
    return 2;
}
