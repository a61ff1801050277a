/* Questions for a subnet administrator, which a lab offers as the socket "sa" in the fabric's
 * directory. ibpy/lab/ibsim/_sa_relay.py is the other end. Each question takes a connection.
 * The engine can wait only for its futex, so a timer looks for the answers.
 */
#include "cm.h"

#include <stdio.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_NAME "sa"
#define POLL_INTERVAL (500 * MICROSECOND)

enum { MAX_IN_FLIGHT = 16 };

/* In both directions. A group is described as a path to its MGID and MLID. */
struct sa_record {
    uint32_t code; /* The join state in a question, an errno in an answer. */
    uint32_t qkey;
    struct ibv_path_record path;
};

bool sa_is_present(struct cm *cm)
{
    return !faccessat(cm->node->fabric.directory, SOCKET_NAME, F_OK, 0);
}

void sa_cancel(struct sa_query *query)
{
    list_remove(&query->entry);
    if (query->socket >= 0)
        close(query->socket);
    query->socket = -1;
}

/* Returns 0 also if the relay is busy: the question is then sent later. */
static int send_question(struct cm *cm, struct sa_query *query)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct sa_record question = {query->join_state, query->qkey, path_pack(&query->path)};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/" SOCKET_NAME,
             cm->node->fabric.directory);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return errno;
    if (connect(fd, (struct sockaddr *)&address, sizeof address) ||
        send(fd, &question, sizeof question, MSG_NOSIGNAL) < 0)
        close(fd);
    else
        query->socket = fd;
    return 0;
}

/* EAGAIN while there is none. */
static int read_answer(struct sa_query *query)
{
    struct sa_record answer;
    ssize_t length = query->socket < 0 ? -1 : recv(query->socket, &answer, sizeof answer, 0);
    if (length < 0 && (query->socket < 0 || errno == EAGAIN))
        return EAGAIN;
    if (length != sizeof answer) { /* The relay went away. Ask its successor. */
        close(query->socket);
        query->socket = -1;
        return EAGAIN;
    }
    if (answer.code)
        return answer.code == ETIMEDOUT ? ETIMEDOUT : EINVAL;
    query->path = path_unpack(&answer.path);
    query->qkey = answer.qkey;
    return 0;
}

static void poll_queries(struct node *node, struct timer *timer)
{
    struct cm *cm = CONTAINER(timer, struct cm, sa_timer);
    uint64_t time = now();
    unsigned in_flight = 0;
    LIST_EACH (query, &cm->queries, struct sa_query, entry) {
        int error = read_answer(query);
        if (error == EAGAIN && time >= query->deadline)
            error = ETIMEDOUT;
        if (error == EAGAIN && in_flight++ < MAX_IN_FLIGHT && query->socket < 0)
            error = send_question(cm, query) ?: EAGAIN;
        if (error == EAGAIN)
            continue;
        list_remove(&query->entry);
        if (error)
            sa_cancel(query);
        query->done(query, error);
    }
    if (!list_empty(&cm->queries))
        timer_start(node, timer, now() + POLL_INTERVAL);
}

void sa_ask(struct cm *cm, struct sa_query *query, uint64_t timeout)
{
    query->deadline = now() + timeout;
    list_append(&cm->queries, &query->entry);
    cm->sa_timer.expire = poll_queries;
    timer_start_by(cm->node, &cm->sa_timer, now());
}
