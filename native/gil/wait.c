/* libibpy-gil.so, which the benchmark preloads into its nodes: times threads' waits for the GIL.
 *
 * CPython waits for the GIL in pthread_cond_timedwait, and an engine's threads call that for
 * nothing else. A thread that finds the GIL free never comes here, so it pays nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))

enum { MAX_THREADS = 8192 };

static _Atomic pthread_t watched[MAX_THREADS];
static atomic_size_t watched_count;
static _Atomic uint64_t waited_ns;

/* Starts from zero, for these threads alone. */
EXPORT void ibpy_gil_watch(const pthread_t *threads, size_t count)
{
    count = count < MAX_THREADS ? count : MAX_THREADS;
    for (size_t i = 0; i < count; i++)
        watched[i] = threads[i];
    watched_count = count;
    waited_ns = 0;
}

EXPORT uint64_t ibpy_gil_waited_ns(void)
{
    return waited_ns;
}

static bool is_watched(pthread_t thread)
{
    for (size_t i = 0; i < watched_count; i++)
        if (pthread_equal(watched[i], thread))
            return true;
    return false;
}

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

typedef __typeof__(pthread_cond_timedwait) *timed_wait;

static timed_wait real_timed_wait(void)
{
    static _Atomic timed_wait real;
    if (!real) {
        /* Where glibc has two versions, dlsym may give the one from before 2003. */
        void *found = dlvsym(RTLD_NEXT, "pthread_cond_timedwait", "GLIBC_2.3.2");
        real = (timed_wait)(found ? found : dlsym(RTLD_NEXT, "pthread_cond_timedwait"));
    }
    return real;
}

EXPORT int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex,
                                  const struct timespec *deadline)
{
    if (!is_watched(pthread_self()))
        return real_timed_wait()(condition, mutex, deadline);
    uint64_t start = now_ns();
    int result = real_timed_wait()(condition, mutex, deadline);
    waited_ns += now_ns() - start;
    return result;
}
