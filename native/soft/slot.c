/* The slots in which nodes sit: taking one, clearing up after the dead, and waking the living. */
#include "fabric.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

struct file_name {
    char text[sizeof "lanes-4294967295"];
};

static struct file_name lanes_name(unsigned slot)
{
    struct file_name name;
    snprintf(name.text, sizeof name.text, "lanes-%u", slot);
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

/* Every node does this when it comes and when it goes, while it has no slot of its own. */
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
            slot_vacate(fabric, *slot);
            return 0;
        }
    return EUSERS;
}

int slot_open_lanes(struct fabric *fabric, unsigned slot, int flags)
{
    return openat(fabric->directory, lanes_name(slot).text, O_RDWR | O_CLOEXEC | O_NOFOLLOW | flags,
                  0600);
}

void slot_publish(struct fabric *fabric, unsigned slot)
{
    struct mailbox *mailbox = &fabric->shared->mailboxes[slot];
    for (unsigned word = 0; word < SLOT_WORDS; word++)
        atomic_store(&mailbox->callers[word], 0);
    atomic_store(&mailbox->attention, AWAKE);
    atomic_fetch_add(&fabric->shared->generations[slot], 1);
}

/* The caller holds the slot's lock. */
void slot_vacate(struct fabric *fabric, unsigned slot)
{
    unlinkat(fabric->directory, lanes_name(slot).text, 0);
    if (!is_taken(fabric, slot))
        return;
    for (unsigned bucket = 0; bucket < GROUP_BUCKETS; bucket++)
        if (slot_set_has(fabric->shared->listeners[bucket], slot))
            slot_set_remove(fabric->shared->listeners[bucket], slot);
    atomic_fetch_add(&fabric->shared->generations[slot], 1);
    slots_announce_change(fabric);
}

/* Not for the caller's own slot, whose lock it would get and then drop. */
bool slot_reap_if_dead(struct fabric *fabric, unsigned slot)
{
    if (!set_lock(fabric, slot, F_WRLCK))
        return false;
    slot_vacate(fabric, slot);
    set_lock(fabric, slot, F_UNLCK);
    return true;
}

/* The kernel both stores AWAKE and wakes, so a caller that is killed cannot do only the first. */
void slot_wake(struct fabric *fabric, unsigned slot)
{
    _Atomic uint32_t *attention = &fabric->shared->mailboxes[slot].attention;
    syscall(SYS_futex, attention, FUTEX_WAKE_OP, 1, NULL, attention,
            FUTEX_OP(FUTEX_OP_SET, AWAKE, FUTEX_OP_CMP_LT, 0));
}

void slots_announce_change(struct fabric *fabric)
{
    atomic_fetch_add(&fabric->shared->revision, 1);
    for (unsigned slot = FIRST_SLOT; slot <= LAST_SLOT; slot++)
        if (is_taken(fabric, slot))
            slot_wake(fabric, slot);
}
