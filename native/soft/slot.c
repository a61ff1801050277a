/* Node slots: claiming one, reaping those of dead processes, and waking a slot's engine. */
#include "fabric.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

struct file_name {
    char text[sizeof "rings-4294967295"];
};

static struct file_name rings_name(unsigned slot)
{
    struct file_name name;
    snprintf(name.text, sizeof name.text, "rings-%u", slot);
    return name;
}

static bool set_lock(struct fabric *fabric, unsigned slot, short type)
{
    struct flock lock = {.l_type = type, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
    return !fcntl(fabric->file, F_OFD_SETLK, &lock);
}

static bool is_taken(struct fabric *fabric, unsigned slot)
{
    return atomic_load(&fabric->shared->generations[slot]) % 2;
}

/* Every node does this when it joins and when it leaves, while it has no slot of its own. */
void slots_reap_dead(struct fabric *fabric)
{
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++)
        if (is_taken(fabric, slot))
            slot_reap_if_dead(fabric, slot);
}

/* Takes the lowest free slot. Others send to it only after slot_publish. */
int slot_claim(struct fabric *fabric, unsigned *slot)
{
    slots_reap_dead(fabric);
    for (*slot = FIRST_SLOT; *slot <= LAST_SLOT; ++*slot)
        if (set_lock(fabric, *slot, F_WRLCK)) {
            slot_release(fabric, *slot);
            return 0;
        }
    return EUSERS;
}

int slot_open_rings(struct fabric *fabric, unsigned slot, int flags)
{
    return openat(fabric->directory, rings_name(slot).text, O_RDWR | O_CLOEXEC | O_NOFOLLOW | flags,
                  0600);
}

void slot_publish(struct fabric *fabric, unsigned slot)
{
    struct doorbell *doorbell = &fabric->shared->doorbells[slot];
    for (unsigned word = 0; word < SLOT_WORDS; word++)
        atomic_store(&doorbell->pending[word], 0);
    atomic_store(&doorbell->engine_state, ENGINE_RUNNING);
    atomic_fetch_add(&fabric->shared->generations[slot], 1);
}

/* The caller holds the slot's lock. */
void slot_release(struct fabric *fabric, unsigned slot)
{
    unlinkat(fabric->directory, rings_name(slot).text, 0);
    if (!is_taken(fabric, slot))
        return;
    for (unsigned bucket = 0; bucket < GROUP_BUCKETS; bucket++)
        if (slot_set_has(fabric->shared->listeners[bucket], slot))
            slot_set_remove(fabric->shared->listeners[bucket], slot);
    atomic_fetch_add(&fabric->shared->generations[slot], 1);
    slots_notify_change(fabric);
}

/* Not for the caller's own slot, whose lock it would get and then drop. */
bool slot_reap_if_dead(struct fabric *fabric, unsigned slot)
{
    if (!set_lock(fabric, slot, F_WRLCK))
        return false;
    slot_release(fabric, slot);
    set_lock(fabric, slot, F_UNLCK);
    return true;
}

/* The kernel both stores ENGINE_RUNNING and wakes, so a caller that is killed cannot do only the
 * first. */
void slot_wake(struct fabric *fabric, unsigned slot)
{
    _Atomic uint32_t *engine_state = &fabric->shared->doorbells[slot].engine_state;
    syscall(SYS_futex, engine_state, FUTEX_WAKE_OP, 1, NULL, engine_state,
            FUTEX_OP(FUTEX_OP_SET, ENGINE_RUNNING, FUTEX_OP_CMP_LT, 0));
}

void slots_notify_change(struct fabric *fabric)
{
    atomic_fetch_add(&fabric->shared->revision, 1);
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++)
        if (is_taken(fabric, slot))
            slot_wake(fabric, slot);
}
