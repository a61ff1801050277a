/* Cases in plain librdmacm. `cases NAME CLIENT SERVER` runs one between two IP addresses. */
#pragma once

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PATIENCE_MS = 60000, QUIET_MS = 100, REJECTED_BY_PROGRAM = 28, GRH = 40 };

/* Linux can miss an ARP reply that comes at once, and looks again only when this time is up. */
enum { ARP_MS = 2000 };

/* The second argument is what a device needs for the case: see runner.py. */
#define CASE(name, needs)                                                                          \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void enlist_##name(void)                                   \
    {                                                                                              \
        enlist(#name, name);                                                                       \
    }                                                                                              \
    static void name(void)

#define EQUAL(actual, wanted) check_equal(__FILE__, __LINE__, #actual, actual, wanted)
#define CHECK(condition) check_equal(__FILE__, __LINE__, #condition, !!(condition), true)
#define FAILS(call, error) check_equal(__FILE__, __LINE__, #call, (call) ? errno : 0, error)
#define OK(call) FAILS(call, 0)

/* Takes the id's next event, which must be this one. */
#define EXPECT(id, type, status) expect(__FILE__, __LINE__, id, RDMA_CM_EVENT_##type, status)
#define QUIET(id) CHECK(!is_readable((id)->channel->fd, QUIET_MS))

/* A copy of an event that has been acknowledged. */
struct event {
    struct rdma_cm_id *id, *listener;
    enum rdma_cm_event_type type;
    int status;
    struct rdma_conn_param conn;
    struct rdma_ud_param ud;
    unsigned char data[256];
};

/* The listener and the client have a channel each. The server shares the listener's. */
struct pair {
    struct rdma_cm_id *listener, *client, *server;
};

extern const char *client_host, *server_host;
extern struct rdma_conn_param usual;

void enlist(const char *name, void (*run)(void));
void check_equal(const char *file, int line, const char *text, long actual, long wanted);
bool is_readable(int fd, int milliseconds);
struct event next_event(struct rdma_event_channel *channel);
struct event expect(const char *file, int line, struct rdma_cm_id *id, enum rdma_cm_event_type type,
                    int status);

struct sockaddr *at(const char *host, int port); /* Valid for the next few calls. */
bool is_at(const struct sockaddr *address, const char *host, int port);
int port_of(struct rdma_cm_id *id);
int set_flag(struct rdma_cm_id *id, int option, int value);
int set_byte(struct rdma_cm_id *id, int option, uint8_t value);

struct rdma_cm_id *new_id(enum rdma_port_space space); /* With a channel of its own. */
struct rdma_cm_id *listening(enum rdma_port_space space);
struct rdma_cm_id *routed(struct rdma_cm_id *id, int port);
struct rdma_cm_id *with_qp(struct rdma_cm_id *id);
struct ibv_qp_attr attributes_of(struct rdma_cm_id *id);
struct pair requested(enum rdma_port_space space);
struct pair connected(void);
void accept_request(struct pair pair);
void send_text(struct rdma_cm_id *from, struct rdma_cm_id *to, const struct rdma_ud_param *path);

/* A second process. The two exchange numbers. */
extern pid_t child;
bool in_child(void);
void tell(int number);
int hear(void);
void await_death(void);
void kill_child(void); /* Once it has called await_death. */

/* Has the test evaluate some Python, in which `client` and `server` are the devices' faults. */
void ask_for(const char *action);
