/* The thread that runs timers, and does a node's work while its program is not polling.
 *
 * Waking it costs a sender a system call, which would dwarf the cost of a small message. So while
 * the program polls and no CQ is armed, the engine is on standby: senders do not wake it, and it
 * checks periodically that the program still polls. When idle it sleeps without a timeout.
 */
#include "node.h"

#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define STANDBY_PERIOD MILLISECOND
#define SPIN_TIME (40 * MICROSECOND)

/* With this many polls in one standby period, the program keeps up without help. */
enum { BUSY_POLLS = 4 };

uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

/* Searches from both ends, so that thousands of long timers do not slow a short one down. */
static struct list *place_for(struct list *timers, uint64_t deadline)
{
    for (struct list *early = timers->next, *late = timers->previous;;
         early = early->next, late = late->previous) {
        if (late == timers || CONTAINER(late, struct timer, entry)->deadline <= deadline)
            return late;
        if (CONTAINER(early, struct timer, entry)->deadline > deadline)
            return early->previous;
    }
}

void timer_start(struct node *node, struct timer *timer, uint64_t deadline)
{
    struct engine *engine = &node->engine;
    list_remove(&timer->entry);
    timer->deadline = deadline;
    list_insert_after(place_for(&engine->timers, deadline), &timer->entry);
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
void engine_leave_standby(struct node *node)
{
    uint32_t standby = ENGINE_STANDBY;
    if (atomic_load(&node->doorbell->engine_state) == ENGINE_STANDBY &&
        atomic_compare_exchange_strong(&node->doorbell->engine_state, &standby, ENGINE_SLEEPING))
        links_poll(node);
}

static void yield_lock(struct node *node)
{
    node_unlock(node);
    for (int yields = 0; yields < 100 && LOAD(node->waiters); yields++)
        sched_yield();
    node_lock(node);
}

/* In the middle of a long message the next burst is near, and sleeping would leave one side of the
 * ring idle while the other works. It does not spin on the peer's CPU. */
static void spin_for_next_burst(struct node *node)
{
    bool streaming = node->streaming;
    node->streaming = false;
    if (!streaming || node_has_pending(node) || sched_getcpu() == LOAD(node->peer_cpu))
        return;
    node_unlock(node);
    for (uint64_t until = now() + SPIN_TIME; !node_has_pending(node) && now() < until;)
        cpu_relax();
    node_lock(node);
}

/* Returns true if it timed out, and false if it was woken. */
static bool sleep_until(struct node *node, enum engine_state state, uint64_t until)
{
    struct timespec deadline = {.tv_sec = until / SECOND, .tv_nsec = until % SECOND};
    node->engine.wakes_at = until;
    node_unlock(node);
    syscall(SYS_futex, &node->doorbell->engine_state, FUTEX_WAIT_BITSET, state,
            until == NEVER ? NULL : &deadline, NULL, FUTEX_BITSET_MATCH_ANY);
    node_lock(node);
    node->engine.wakes_at = 0;
    return atomic_exchange(&node->doorbell->engine_state, ENGINE_RUNNING) == state;
}

static void *run(void *argument)
{
    struct node *node = node_lock(argument);
    sem_post(&node->engine.started);
    uint32_t polls_before = 0;
    bool stood_by = false;
    while (!node->engine.stopping) {
        uint32_t polls = LOAD(node->polls) - polls_before;
        bool needed = !stood_by || polls < BUSY_POLLS || node->armed_cqs;
        stood_by = false;
        if (needed)
            links_poll(node);
        run_timers(node);
        links_run(node);
        if (!polls || node->armed_cqs)
            spin_for_next_burst(node);

        enum engine_state state = polls && !node->armed_cqs ? ENGINE_STANDBY : ENGINE_SLEEPING;
        atomic_store(&node->doorbell->engine_state, state);
        if ((needed && node_has_pending(node)) || node->engine.stopping ||
            atomic_load(&node->fabric.shared->revision) != node->revision) {
            atomic_store(&node->doorbell->engine_state, ENGINE_RUNNING);
            yield_lock(node);
            continue;
        }
        polls_before += polls;
        uint64_t until = next_deadline(&node->engine);
        if (state == ENGINE_STANDBY) {
            uint64_t end_of_period = now() + STANDBY_PERIOD;
            until = MIN(until, end_of_period);
        }
        stood_by = sleep_until(node, state, until) && state == ENGINE_STANDBY;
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
