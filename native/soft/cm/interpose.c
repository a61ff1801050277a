/* The calls on a channel's descriptor that a pipe cannot serve, in a process that has the library
 * preloaded. */
#include "../host/libc.h"
#include "cm.h"

/* Returns EBADF, as the kernel did, if the descriptor is no channel. */
static int write_command(int fd, const void *bytes, size_t length, int cancel_state)
{
    for (ino_t inode; channel_is_marked(fd, &inode);) {
        struct cm_channel *channel = channel_get(inode);
        if (!channel)
            break;
        int error = command_run(channel, fd, bytes, length);
        if (error != MUST_WAIT) {
            channel_put(channel);
            return error;
        }
        if ((error = channel_wait(channel, fd, cancel_state)))
            return error;
    }
    return EBADF;
}

INTERPOSE(ssize_t, write, int fd, const void *bytes, size_t length)
{
    int before = errno, cancel_state;
    ssize_t written = REAL(write)(fd, bytes, length);
    if (written >= 0 || errno != EBADF)
        return written;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    int error = write_command(fd, bytes, length, cancel_state);
    pthread_setcancelstate(cancel_state, NULL);
    errno = error ? error : before;
    return error ? -1 : (ssize_t)length;
}

INTERPOSE(int, close, int fd)
{
    ino_t inode;
    if (!channel_is_marked(fd, &inode))
        return REAL(close)(fd);
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    int result = REAL(close)(fd), error = errno;
    channel_closed(inode);
    pthread_setcancelstate(cancel_state, NULL);
    errno = error;
    return result;
}

/* librdmacm insists on a character device. Before glibc 2.33, fstat was __fxstat. */
#define STAT(name, parameters, arguments)                                                          \
    INTERPOSE(int, name, LIST parameters)                                                          \
    {                                                                                              \
        int result = REAL(name) arguments;                                                         \
        if (!result && status->st_mode == CHANNEL_MODE)                                            \
            status->st_mode = S_IFCHR | 0666;                                                      \
        return result;                                                                             \
    }

STAT(fstat, (int fd, struct stat *status), (fd, status))
STAT(fstat64, (int fd, struct stat64 *status), (fd, status))
STAT(__fxstat, (int abi, int fd, struct stat *status), (abi, fd, status))
STAT(__fxstat64, (int abi, int fd, struct stat64 *status), (abi, fd, status))
