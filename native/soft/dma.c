/* Touching the program's memory.
 *
 * An adapter pins the pages of a region, so a program may unmap them and a peer's write is still
 * harmless. We cannot pin. A signal handler turns a fault during one of our own
 * accesses into a failed request, and hands every other fault to the handler that it replaced.
 */
#include "objects.h"

#include <setjmp.h>
#include <signal.h>

static const int signals[] = {SIGSEGV, SIGBUS};
static struct sigaction replaced[LENGTH(signals)];
static pthread_mutex_t installing = PTHREAD_MUTEX_INITIALIZER;

/* The other models of thread-local storage may allocate on first use, which a handler must not. */
static _Thread_local __attribute__((tls_model("initial-exec"))) sigjmp_buf *volatile fixup;

static void on_fault(int signal, siginfo_t *info, void *interrupted)
{
    if (fixup) {
        /* Having sigsetjmp save the mask would cost every copy a system call. */
        pthread_sigmask(SIG_SETMASK, &((ucontext_t *)interrupted)->uc_sigmask, NULL);
        siglongjmp(*fixup, 1);
    }
    /* Once only: the other handler may well pass the fault back to this one. */
    struct sigaction *previous = &replaced[signal == SIGBUS];
    sigaction(signal, previous, NULL);
    *previous = (struct sigaction){.sa_handler = SIG_DFL};
    /* A real fault happens again when we return. */
    if (info->si_code <= 0)
        raise(signal);
}

/* Called at each registration, because the program may have set its own handlers since. */
void dma_install_guard(void)
{
    struct sigaction ours = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    if (pthread_mutex_trylock(&installing))
        return;
    for (unsigned i = 0; i < LENGTH(signals); i++) {
        struct sigaction current;
        if (!sigaction(signals[i], NULL, &current) && current.sa_sigaction != on_fault)
            sigaction(signals[i], &ours, &replaced[i]);
    }
    pthread_mutex_unlock(&installing);
}

static void guard(sigjmp_buf *target)
{
    atomic_signal_fence(memory_order_seq_cst);
    fixup = target;
    atomic_signal_fence(memory_order_seq_cst);
}

/* Copies take effect in order, as an adapter's do: a program that polls its memory for the flag of
 * one write then trusts the data of the write before. x86 needs no instruction for that. */
bool dma_copy(void *to, const void *from, size_t length)
{
    atomic_thread_fence(memory_order_acq_rel);
    sigjmp_buf target;
    if (sigsetjmp(target, 0)) {
        guard(NULL);
        return false;
    }
    guard(&target);
    memcpy(to, from, length);
    guard(NULL);
    return true;
}

bool dma_atomic(void *memory, enum packet_kind kind, struct atomic_operands operands,
                uint64_t *original)
{
    sigjmp_buf target;
    if (sigsetjmp(target, 0)) {
        guard(NULL);
        return false;
    }
    guard(&target);
    if (kind == PACKET_FETCH_ADD)
        *original = __sync_fetch_and_add((uint64_t *)memory, operands.compare_add);
    else
        *original =
            __sync_val_compare_and_swap((uint64_t *)memory, operands.compare_add, operands.swap);
    guard(NULL);
    return true;
}
