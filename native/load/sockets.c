/* Load through connected, blocking sockets. A receiver runs until its socket is shut down. */
#include "load.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>

/* What a datagram socket may report under overload, or while its peer is not yet there. */
static bool is_transient(int error)
{
    return error == EINTR || error == EAGAIN || error == ENOBUFS || error == ECONNREFUSED ||
           error == EHOSTUNREACH;
}

static PyObject *result(int error, uint64_t count)
{
    errno = error;
    return error ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromUnsignedLongLong(count);
}

/* Spreads units (packets or bytes) over a time, at `rate` a second; 0 means as fast as possible. */
struct pacer {
    uint64_t start, end, sent;
    double rate;
};

static struct pacer pacer_start(double seconds, double rate)
{
    uint64_t now = now_ns();
    return (struct pacer){.start = now, .end = now + seconds * 1e9, .rate = rate};
}

/* Sleeps until `min` units are due and returns how many are, up to `max`; 0 when time is up. */
static size_t pacer_next(const struct pacer *pacer, size_t min, size_t max)
{
    uint64_t now = now_ns();
    if (!pacer->rate)
        return now < pacer->end ? max : 0;
    double due = pacer->start + pacer->sent / pacer->rate * 1e9;
    if (now >= pacer->end || due >= pacer->end)
        return 0;
    if (due > now) {
        struct timespec until = {(uint64_t)due / 1000000000, (uint64_t)due % 1000000000};
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
        return min;
    }
    double overdue = min + (now - due) / 1e9 * pacer->rate;
    return overdue < max ? (size_t)overdue : max;
}

struct datagram {
    struct header header;
    struct iovec parts[2];
};

static struct msghdr compose(struct datagram *datagram, uint32_t stream, uint64_t sequence,
                             size_t size)
{
    datagram->header = header_for(stream, sequence, size);
    datagram->parts[0] = (struct iovec){&datagram->header, sizeof(struct header)};
    datagram->parts[1] = (struct iovec){(void *)pattern_at(sequence), size - sizeof(struct header)};
    return (struct msghdr){.msg_iov = datagram->parts, .msg_iovlen = 2};
}

static PyObject *send_datagrams(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int fd, error = 0;
    unsigned stream;
    size_t size, count;
    double seconds, rate;
    if (!PyArg_ParseTuple(arguments, "iIO&dd", &fd, &stream, as_packet_size, &size, &seconds,
                          &rate))
        return NULL;
    struct datagram datagrams[BURST];
    struct mmsghdr messages[BURST];
    PyThreadState *thread = PyEval_SaveThread();
    struct pacer pacer = pacer_start(seconds, rate);
    while (!error && (count = pacer_next(&pacer, 1, BURST))) {
        for (size_t i = 0; i < count; i++)
            messages[i].msg_hdr = compose(&datagrams[i], stream, pacer.sent + i, size);
        int sent = sendmmsg(fd, messages, count, MSG_NOSIGNAL);
        if (sent >= 0)
            pacer.sent += sent;
        else if (!is_transient(errno))
            error = errno;
    }
    PyEval_RestoreThread(thread);
    return result(error, pacer.sent);
}

static int count_datagrams(int fd, struct rx_stats *stats, uint8_t *buffers, size_t room)
{
    struct iovec parts[BURST];
    struct mmsghdr messages[BURST];
    for (size_t i = 0; i < BURST; i++) {
        parts[i] = (struct iovec){buffers + i * room, room};
        messages[i].msg_hdr = (struct msghdr){.msg_iov = &parts[i], .msg_iovlen = 1};
    }
    for (;;) {
        int count = recvmmsg(fd, messages, BURST, MSG_WAITFORONE, NULL);
        if (count < 0 && !is_transient(errno))
            return errno;
        uint64_t now = now_ns();
        for (int i = 0; i < count; i++) {
            struct header other;
            if (!messages[i].msg_len)
                return 0;
            count_packet(stats, parts[i].iov_base, messages[i].msg_len, now, &other);
        }
    }
}

static PyObject *receive_datagrams(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int fd;
    struct rx_stats *stats;
    size_t size;
    if (!PyArg_ParseTuple(arguments, "iO&O&", &fd, as_stats, &stats, as_packet_size, &size))
        return NULL;
    size_t room = size + 1; /* so that a packet that grew fails its checksum */
    uint8_t *buffers = malloc(BURST * room);
    if (!buffers)
        return PyErr_NoMemory();
    PyThreadState *thread = PyEval_SaveThread();
    int error = count_datagrams(fd, stats, buffers, room);
    PyEval_RestoreThread(thread);
    free(buffers);
    return result(error, stats->packets);
}

static PyObject *send_bytes(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int fd, error = 0;
    size_t size, count;
    double seconds, rate;
    if (!PyArg_ParseTuple(arguments, "iO&dd", &fd, as_packet_size, &size, &seconds, &rate))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    struct pacer pacer = pacer_start(seconds, rate);
    while (!error && (count = pacer_next(&pacer, size, PATTERN_WINDOW / 2))) {
        ssize_t sent = send(fd, pattern_at(pacer.sent), count, MSG_NOSIGNAL);
        if (sent >= 0)
            pacer.sent += sent;
        else if (errno != EINTR)
            error = errno;
    }
    PyEval_RestoreThread(thread);
    return result(error, pacer.sent);
}

static PyObject *receive_bytes(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int fd, error = 0;
    struct rx_stats *stats;
    if (!PyArg_ParseTuple(arguments, "iO&", &fd, as_stats, &stats))
        return NULL;
    uint8_t *buffer = malloc(PATTERN_WINDOW);
    if (!buffer)
        return PyErr_NoMemory();
    PyThreadState *thread = PyEval_SaveThread();
    for (ssize_t size; !error && (size = recv(fd, buffer, PATTERN_WINDOW, 0));) {
        if (size > 0) {
            stats->damaged += memcmp(buffer, pattern_at(stats->bytes), size) != 0;
            count_bytes(stats, size, now_ns());
        } else if (errno != EINTR) {
            error = errno;
        }
    }
    PyEval_RestoreThread(thread);
    free(buffer);
    return result(error, stats->bytes);
}

static PyObject *echo(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int fd, error = 0;
    uint64_t echoed = 0;
    uint8_t packet[MAX_PACKET];
    if (!PyArg_ParseTuple(arguments, "i", &fd))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    for (ssize_t size; !error && (size = recv(fd, packet, sizeof packet, 0));) {
        if (size > 0 && send(fd, packet, size, MSG_NOSIGNAL) == size)
            echoed++;
        else if (!is_transient(errno))
            error = errno;
    }
    PyEval_RestoreThread(thread);
    return result(error, echoed);
}

/* Returns when the echo of `sequence` came, or 0 if none did. Late echoes are counted too. */
static uint64_t await_echo(int fd, struct rx_stats *stats, uint64_t sequence, int timeout_ms)
{
    uint8_t packet[MAX_PACKET];
    struct header other;
    while (stats->next_sequence <= sequence) {
        if (!poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms))
            return 0;
        ssize_t size = recv(fd, packet, sizeof packet, MSG_DONTWAIT);
        if (size > 0)
            count_packet(stats, packet, size, now_ns(), &other);
        else if (!size || !is_transient(errno))
            return 0;
    }
    return stats->last_ns;
}

static PyObject *ping(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int fd, timeout_ms, error = 0;
    struct rx_stats *stats;
    size_t size;
    double seconds;
    Py_buffer samples;
    if (!PyArg_ParseTuple(arguments, "iO&O&diw*", &fd, as_stats, &stats, as_packet_size, &size,
                          &seconds, &timeout_ms, &samples))
        return NULL;
    size_t wanted = samples.len / sizeof(uint64_t), timed = 0;
    PyThreadState *thread = PyEval_SaveThread();
    struct pacer pacer = pacer_start(seconds, 0);
    for (; !error && (!wanted || timed < wanted) && pacer_next(&pacer, 1, 1); pacer.sent++) {
        struct datagram datagram;
        struct msghdr message = compose(&datagram, stats->stream, pacer.sent, size);
        uint64_t start = now_ns(), end;
        if (sendmsg(fd, &message, MSG_NOSIGNAL) < 0 && !is_transient(errno))
            error = errno;
        else if ((end = await_echo(fd, stats, pacer.sent, timeout_ms)) && wanted)
            memcpy((uint64_t *)samples.buf + timed++, &(uint64_t){end - start}, sizeof end);
    }
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&samples);
    return result(error, pacer.sent);
}

/* Times are nanoseconds from `start`. */
struct probes {
    uint32_t stream;
    size_t size, count, sent, answered;
    uint64_t start;
    const uint64_t *due;
    uint64_t *echoed; /* 0 until then */
};

static void take_echoes(int fd, struct probes *probes)
{
    uint8_t packet[MAX_PACKET];
    struct header header;
    for (ssize_t size; (size = recv(fd, packet, sizeof packet, MSG_DONTWAIT)) > 0;)
        if (read_packet(packet, size, &header) && header.stream == probes->stream &&
            header.sequence < probes->sent && !probes->echoed[header.sequence]) {
            probes->echoed[header.sequence] = now_ns() - probes->start;
            probes->answered++;
        }
}

static int run_probes(int fd, struct probes *probes, uint64_t end)
{
    while (probes->answered < probes->count) {
        bool more = probes->sent < probes->count;
        uint64_t now = now_ns() - probes->start, next = more ? probes->due[probes->sent] : end;
        if (now < next) {
            struct timespec wait = {(next - now) / 1000000000, (next - now) % 1000000000};
            ppoll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, &wait, NULL);
        } else if (more) {
            struct datagram datagram;
            struct msghdr probe = compose(&datagram, probes->stream, probes->sent++, probes->size);
            if (sendmsg(fd, &probe, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 && !is_transient(errno))
                return errno;
        } else {
            break;
        }
        take_echoes(fd, probes);
    }
    return 0;
}

static PyObject *probe(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int fd;
    unsigned long long end;
    struct probes probes = {0};
    Py_buffer due, echoed;
    if (!PyArg_ParseTuple(arguments, "iIO&y*Kw*", &fd, &probes.stream, as_packet_size, &probes.size,
                          &due, &end, &echoed))
        return NULL;
    probes.count = Py_MIN(due.len, echoed.len) / sizeof(uint64_t);
    probes.due = due.buf;
    probes.echoed = echoed.buf;
    PyThreadState *thread = PyEval_SaveThread();
    prctl(PR_SET_TIMERSLACK, 1); /* the usual 50 us would count as the link's delay */
    probes.start = now_ns();
    int error = run_probes(fd, &probes, end);
    prctl(PR_SET_TIMERSLACK, 0);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&due);
    PyBuffer_Release(&echoed);
    return result(error, probes.answered);
}

PyMethodDef socket_methods[] = {
    {"send_datagrams", send_datagrams, METH_VARARGS, NULL},
    {"receive_datagrams", receive_datagrams, METH_VARARGS, NULL},
    {"send_bytes", send_bytes, METH_VARARGS, NULL},
    {"receive_bytes", receive_bytes, METH_VARARGS, NULL},
    {"echo", echo, METH_VARARGS, NULL},
    {"ping", ping, METH_VARARGS, NULL},
    {"probe", probe, METH_VARARGS, NULL},
    {0},
};
