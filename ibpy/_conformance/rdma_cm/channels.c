/* The event channel as a descriptor, and ids that share or change one. */
#include "harness.h"

#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/time.h>

static void resolve(struct rdma_cm_id *id)
{
    OK(rdma_resolve_addr(id, at(client_host, 0), at(server_host, 7471), ARP_MS));
}

CASE(a_channel_is_readable_exactly_while_an_event_waits, any)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP), *second;
    struct rdma_cm_event *event;
    struct epoll_event ready = {.events = EPOLLIN | EPOLLOUT | EPOLLET};
    int fd = id->channel->fd, poller = epoll_create1(0);
    OK(epoll_ctl(poller, EPOLL_CTL_ADD, fd, &ready));
    OK(fcntl(fd, F_SETFL, O_NONBLOCK));
    FAILS(rdma_get_cm_event(id->channel, &event), EAGAIN);
    EQUAL(epoll_wait(poller, &ready, 1, 0), 0);
    OK(rdma_create_id(id->channel, &second, NULL, RDMA_PS_TCP));
    resolve(id);
    CHECK(epoll_wait(poller, &ready, 1, PATIENCE_MS) == 1 && ready.events == EPOLLIN);
    resolve(second);
    EXPECT(id, ADDR_RESOLVED, 0);
    EXPECT(second, ADDR_RESOLVED, 0);
    CHECK(!is_readable(fd, 0));

    OK(rdma_resolve_route(id, PATIENCE_MS));
    EQUAL(epoll_wait(poller, &ready, 1, PATIENCE_MS), 1);
    OK(rdma_destroy_id(id));
    CHECK(!is_readable(fd, 0));
    FAILS(rdma_get_cm_event(second->channel, &event), EAGAIN);
}

static void ignore(int signal)
{
    (void)signal;
}

CASE(a_signal_interrupts_a_wait, any)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct rdma_cm_event *event;
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL));
    FAILS(rdma_get_cm_event(id->channel, &event), EINTR);
    OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
    resolve(id);
    EXPECT(id, ADDR_RESOLVED, 0);
}

static void *wait_for_event(void *channel)
{
    struct rdma_cm_event *event;
    OK(rdma_get_cm_event(channel, &event));
    void *id = event->id;
    OK(rdma_ack_cm_event(event));
    return id;
}

CASE(threads_that_wait_get_an_event_each_or_can_be_cancelled, any)
{
    enum { THREADS = 4 };
    struct rdma_event_channel *channel = new_id(RDMA_PS_TCP)->channel;
    pthread_t threads[THREADS + 1];
    void *results[THREADS + 1];
    struct rdma_cm_id *ids[THREADS];
    for (int i = 0; i < THREADS; i++) {
        OK(rdma_create_id(channel, &ids[i], NULL, RDMA_PS_TCP));
        resolve(ids[i]);
        EXPECT(ids[i], ADDR_RESOLVED, 0);
    }
    for (int i = 0; i <= THREADS; i++)
        EQUAL(pthread_create(&threads[i], NULL, wait_for_event, channel), 0);
    CHECK(!is_readable(channel->fd, QUIET_MS));
    CHECK(!pthread_cancel(threads[THREADS]) && !pthread_join(threads[THREADS], results));
    CHECK(*results == PTHREAD_CANCELED);
    for (int i = 0; i < THREADS; i++)
        OK(rdma_resolve_route(ids[i], PATIENCE_MS));
    for (int i = 0; i < THREADS; i++) {
        EQUAL(pthread_join(threads[i], &results[i]), 0);
        for (int earlier = 0; earlier < i; earlier++)
            CHECK(results[earlier] != results[i]);
    }
    CHECK(!is_readable(channel->fd, 0));
}

CASE(an_id_migrates_with_its_waiting_events, any)
{
    struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
    struct rdma_event_channel *before = id->channel;
    resolve(id);
    CHECK(is_readable(before->fd, PATIENCE_MS));
    OK(rdma_migrate_id(id, rdma_create_event_channel()));
    CHECK(!is_readable(before->fd, 0));
    rdma_destroy_event_channel(before);
    EXPECT(id, ADDR_RESOLVED, 0);
    OK(rdma_migrate_id(id, NULL));
    OK(rdma_resolve_route(id, PATIENCE_MS));
    EQUAL(id->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

CASE(closing_the_last_copy_of_a_channel_destroys_its_ids, any)
{
    struct pair pair = connected();
    int port = port_of(pair.listener), copy = dup(pair.listener->channel->fd);
    OK(close(pair.listener->channel->fd));
    pair.listener->channel->fd = copy;
    FAILS(rdma_listen(pair.listener, 0), EINVAL);
    QUIET(pair.client);
    OK(close(copy));
    EXPECT(pair.client, DISCONNECTED, 0);
    OK(rdma_bind_addr(new_id(RDMA_PS_TCP), at(server_host, port)));
}
