/* The thread that runs timers, and does a node's work while its program is not polling.
 *
 * Waking it costs a sender a system call, which would dwarf the cost of a small message. So while
 * the program polls and no CQ is armed, the engine only naps: senders leave it alone, and it looks
 * after each nap whether the program is still at it. With nothing to do it sleeps for good.
 */
#include "node.h"

#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NAP MILLISECOND
#define LINGER (40 * MICROSECOND)

/* With this many polls during a nap, the program keeps up without help. */
enum { BUSY_POLLS = 4 };

uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

void timer_start(struct node *node, struct timer *timer, uint64_t deadline)
{
    struct engine *engine = &node->engine;
    list_remove(&timer->entry);
    timer->deadline = deadline;
    struct list *place = engine->timers.previous;
    while (place != &engine->timers && CONTAINER(place, struct timer, entry)->deadline > deadline)
        place = place->previous;
    list_insert_after(place, &timer->entry);
    if (deadline < engine->wakes_at) {
        engine->wakes_at = 0;
        node_wake_later(node, node->slot);
    }
}

void timer_stop(struct timer *timer)
{
    list_remove(&timer->entry);
}

static uint64_t next_deadline(struct engine *engine)
{
    if (list_empty(&engine->timers))
        return NEVER;
    return LIST_FIRST(&engine->timers, struct timer, entry)->deadline;
}

static void run_timers(struct node *node)
{
    if (list_empty(&node->engine.timers))
        return;
    for (uint64_t time = now(); next_deadline(&node->engine) <= time;) {
        struct timer *timer = LIST_FIRST(&node->engine.timers, struct timer, entry);
        timer_stop(timer);
        timer->expire(node, timer);
    }
}

/* The program has armed a CQ, so it may stop polling at any moment. */
void engine_expect_sleeper(struct node *node)
{
    uint32_t napping = NAPPING;
    if (atomic_load(&node->mailbox->attention) == NAPPING &&
        atomic_compare_exchange_strong(&node->mailbox->attention, &napping, ASLEEP))
        links_take_mail(node);
}

static void let_others_in(struct node *node)
{
    node_unlock(node);
    for (int yields = 0; yields < 100 && LOAD(node->contenders); yields++)
        sched_yield();
    node_lock(node);
}

/* In the middle of a long message the next burst is near, and sleeping would leave one side of the
 * lane idle while the other works. Not if we would be in the way of the peer. */
static void linger(struct node *node)
{
    bool streaming = node->streaming;
    node->streaming = false;
    if (!streaming || node_has_mail(node) || sched_getcpu() == LOAD(node->peer_cpu))
        return;
    node_unlock(node);
    for (uint64_t until = now() + LINGER; !node_has_mail(node) && now() < until;)
        cpu_relax();
    node_lock(node);
}

/* Returns whether the sleep ran its course undisturbed. */
static bool rest(struct node *node, enum attention depth, uint64_t until)
{
    struct timespec deadline = {.tv_sec = until / SECOND, .tv_nsec = until % SECOND};
    node->engine.wakes_at = until;
    node_unlock(node);
    syscall(SYS_futex, &node->mailbox->attention, FUTEX_WAIT_BITSET, depth,
            until == NEVER ? NULL : &deadline, NULL, FUTEX_BITSET_MATCH_ANY);
    node_lock(node);
    node->engine.wakes_at = 0;
    return atomic_exchange(&node->mailbox->attention, AWAKE) == depth;
}

static void *run(void *argument)
{
    struct node *node = node_lock(argument);
    sem_post(&node->engine.started);
    uint32_t polls_before = 0;
    bool napped = false;
    while (!node->engine.stopping) {
        uint32_t polls = LOAD(node->polls) - polls_before;
        bool needed = !napped || polls < BUSY_POLLS || node->armed_cqs;
        napped = false;
        if (needed)
            links_take_mail(node);
        run_timers(node);
        links_run(node);
        if (!polls && !node->armed_cqs)
            linger(node);

        enum attention depth = polls && !node->armed_cqs ? NAPPING : ASLEEP;
        atomic_store(&node->mailbox->attention, depth);
        if ((needed && node_has_mail(node)) || node->engine.stopping ||
            atomic_load(&node->fabric.shared->revision) != node->revision) {
            atomic_store(&node->mailbox->attention, AWAKE);
            let_others_in(node);
            continue;
        }
        polls_before += polls;
        uint64_t until = next_deadline(&node->engine);
        if (depth == NAPPING) {
            uint64_t end_of_nap = now() + NAP;
            until = MIN(until, end_of_nap);
        }
        napped = rest(node, depth, until) && depth == NAPPING;
    }
    node_unlock(node);
    return NULL;
}

/* Waits for the thread. A sanitizer allocates while it sets a thread up, and a fork at that moment
 * would leave the child with the allocator locked. */
int engine_start(struct node *node)
{
    sem_init(&node->engine.started, 0, 0);
    /* The program's signals are for the program's threads. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(&node->engine.thread, NULL, run, node);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return error;
    pthread_setname_np(node->engine.thread, "ibpy-soft");
    while (sem_wait(&node->engine.started) && errno == EINTR)
        continue;
    return 0;
}

/* Called without the lock. */
void engine_stop(struct node *node)
{
    node_lock(node);
    node->engine.stopping = true;
    node_wake_later(node, node->slot);
    node_unlock(node);
    pthread_join(node->engine.thread, NULL);
}
