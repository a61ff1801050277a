/*
 * Moves many MADs in one call, so that a busy port gives up the GIL once per batch.
 *
 * A batch is a run of struct ib_user_mad. Each one's `length` counts its MAD alone. In a batch to
 * send, the next one starts at the following multiple of 8 bytes.
 */
#include <errno.h>

enum { IBPY_UMAD_HEADER = sizeof(struct ib_user_mad) };

static int ibpy_umad_stride(const struct ib_user_mad *entry)
{
    return IBPY_UMAD_HEADER + ((entry->length + 7) & ~7u);
}

/* Returns how many MADs were refused. The `status` of each such entry holds its errno. */
static int ibpy_umad_send_batch(struct ibpy_umad *umad, int fd, char *batch, int size)
{
    int refused = 0;

    for (int at = 0; at < size;) {
        struct ib_user_mad *entry = (struct ib_user_mad *)(batch + at);

        at += ibpy_umad_stride(entry);
        errno = 0;
        if (umad->umad_send(fd, entry->agent_id, entry, entry->length, entry->timeout_ms,
                            entry->retries) < 0) {
            entry->status = errno ? errno : EIO;
            refused++;
        }
    }
    return refused;
}

/*
 * Waits for a MAD, then takes all that are there, each into a slot with `room` bytes for it.
 * Returns how many, or -errno. After -ENOSPC the first entry's `length` is that of the message,
 * which is still queued.
 */
static int ibpy_umad_receive_batch(struct ibpy_umad *umad, int fd, char *batch, int slots, int room,
                                   int timeout_ms)
{
    int count = 0;

    for (; count < slots; count++, batch += IBPY_UMAD_HEADER + room) {
        struct ib_user_mad *entry = (struct ib_user_mad *)batch;
        int length = room;

        errno = 0;
        int result = umad->umad_poll(fd, count ? 0 : timeout_ms);
        if (result == -ETIMEDOUT)
            break;
        if (result == 0)
            result = umad->umad_recv(fd, entry, &length, 0);
        entry->length = length;
        if (result < 0)
            return count ? count : -(errno ? errno : EIO);
    }
    return count;
}
