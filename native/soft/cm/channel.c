/* The descriptor of an event channel: the reading end of a pipe, which holds a byte while an event
 * waits. So poll, epoll, O_NONBLOCK, signals and dup all work by themselves. A command is a write,
 * which the kernel refuses; interpose.c then finds the channel here by the pipe's inode.
 */
#include "../host/host.h"
#include "cm.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

enum { BUCKETS = 256 };

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list table[BUCKETS];
static struct list closing = {&closing, &closing}; /* Closed once, but open in a copy. */
static _Atomic unsigned channel_count;

static void lock_table(void)
{
    pthread_mutex_lock(&table_lock);
}

static void unlock_table(void)
{
    pthread_mutex_unlock(&table_lock);
}

__attribute__((constructor)) static void on_load(void)
{
    pthread_atfork(lock_table, unlock_table, unlock_table);
}

static struct list *bucket_of(ino_t inode)
{
    struct list *bucket = &table[inode % BUCKETS];
    if (!listed(bucket))
        list_init(bucket);
    return bucket;
}

static struct cm_channel *find(ino_t inode)
{
    LIST_EACH (channel, bucket_of(inode), struct cm_channel, entry)
        if (channel->inode == inode)
            return channel;
    return NULL;
}

static int open_pipe(struct cm_channel *channel, int flags, int *fd)
{
    int ends[2];
    struct stat status;
    if (pipe2(ends, O_CLOEXEC | (flags & O_NONBLOCK)))
        return errno;
    if (fstat(ends[0], &status) || fchmod(ends[0], CHANNEL_MODE & ~S_IFMT)) {
        int error = errno;
        close(ends[0]);
        close(ends[1]);
        return error;
    }
    *fd = ends[0];
    channel->pipe = ends[1];
    channel->inode = status.st_ino;
    return 0;
}

static int attach(struct cm_channel *channel, int flags, int *fd)
{
    LOCKED struct node *node = node_lock(channel->node);
    int error = cm_join(node);
    if (!error && (error = open_pipe(channel, flags, fd)))
        cm_leave(node);
    return error;
}

static void destroy(struct cm_channel *channel)
{
    struct node *node = node_lock(channel->node);
    while (!list_empty(&channel->ids))
        id_destroy(LIST_FIRST(&channel->ids, struct cm_id, channel_entry));
    cm_leave(node);
    node_unlock(node);
    close(channel->pipe);
    node_leave(node);
    free(channel);
}

void channel_put(struct cm_channel *channel)
{
    lock_table();
    bool last = !--channel->references;
    unlock_table();
    if (last)
        destroy(channel);
}

static struct cm_channel *unlist_one_without_readers(void)
{
    LIST_EACH (channel, &closing, struct cm_channel, closing_entry) {
        struct pollfd end = {.fd = channel->pipe};
        if (channel->node->inherited || poll(&end, 1, 0) != 1 || !(end.revents & POLLERR))
            continue;
        list_remove(&channel->entry);
        list_remove(&channel->closing_entry);
        channel_count--;
        return channel;
    }
    return NULL;
}

/* A channel lives until the last copy of its descriptor is closed, which a child may do unseen. */
static void lock_table_and_reap(void)
{
    lock_table();
    for (struct cm_channel *channel; (channel = unlist_one_without_readers()); lock_table()) {
        unlock_table();
        channel_put(channel);
    }
}

/* Like open(), for /dev/infiniband/rdma_cm. The descriptor never outlives an exec. */
int cm_open(int flags)
{
    char path[PATH_MAX];
    struct cm_channel *channel = calloc(1, sizeof *channel);
    int fd = -1, error = channel ? fabric_locate(path) : ENOMEM;
    if (!error && !(channel->node = node_join(path)))
        error = errno;
    else if (!error && (error = attach(channel, flags, &fd)))
        node_leave(channel->node);
    if (error) {
        free(channel);
        return minus_one_with_errno(error);
    }
    list_init(&channel->ids);
    list_init(&channel->events);
    channel->references = 1;
    lock_table_and_reap();
    list_append(bucket_of(channel->inode), &channel->entry);
    channel_count++;
    unlock_table();
    return fd;
}

/* Safe in a signal handler. */
bool channel_is_marked(int fd, ino_t *inode)
{
    struct stat status;
    int error = errno;
    bool marked = LOAD(channel_count) && !fstatat(fd, "", &status, AT_EMPTY_PATH) &&
                  status.st_mode == CHANNEL_MODE;
    if (marked)
        *inode = status.st_ino;
    errno = error;
    return marked;
}

struct cm_channel *channel_get(ino_t inode)
{
    lock_table_and_reap();
    struct cm_channel *channel = find(inode);
    if (channel)
        channel->references++;
    unlock_table();
    return channel;
}

void channel_closed(ino_t inode)
{
    lock_table();
    struct cm_channel *channel = find(inode);
    if (channel)
        list_append(&closing, &channel->closing_entry);
    unlock_table();
    lock_table_and_reap();
    unlock_table();
}

struct reader {
    struct cm_channel *channel;
    char byte;     /* Not 0 once it is read. */
    bool returned; /* Not cancelled, so it goes on to fetch the event. */
};

static void stop_reading(void *argument)
{
    struct reader *reader = argument;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    struct node *node = node_lock(reader->channel->node);
    reader->channel->readers--;
    if (reader->byte)
        reader->channel->signalled = false;
    if (!reader->returned)
        events_signal(reader->channel);
    node_unlock(node);
    channel_put(reader->channel);
}

/* Waits, or not, as the program has set the descriptor. The caller has counted itself as a reader,
 * and gives up its reference. This is the one place where its thread can be cancelled. */
int channel_wait(struct cm_channel *channel, int fd, int cancel_state)
{
    struct reader reader = {.channel = channel};
    int error;
    pthread_cleanup_push(stop_reading, &reader);
    pthread_setcancelstate(cancel_state, NULL);
    ssize_t count = read(fd, &reader.byte, 1);
    error = count < 0 ? errno : count ? 0 : EIO;
    reader.returned = true;
    pthread_cleanup_pop(true);
    return error;
}
