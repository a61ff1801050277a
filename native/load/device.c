/* The CPU time spent in a device's provider. Every hot verb is a call through the table in its
 * context, so a profile puts timed twins there. A process profiles one context, for good. */
#include "load.h"

#include <infiniband/verbs.h>
#include <time.h>

static struct ibv_context_ops provider;
static int64_t device_ns, clock_ns;

static int64_t thread_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Reading this clock is a system call, and dearer than some verbs. One more reading gives its
 * cost, which is then left out. */
static int64_t timer_start(int64_t *reading)
{
    int64_t before = thread_ns(), start = thread_ns();
    *reading = start - before;
    return start;
}

static void timer_stop(int64_t start, int64_t reading)
{
    __atomic_fetch_add(&device_ns, thread_ns() - start - reading, __ATOMIC_RELAXED);
    __atomic_fetch_add(&clock_ns, 3 * reading, __ATOMIC_RELAXED);
}

#define RETURN_TIMED(call)                                                                         \
    int64_t reading, start = timer_start(&reading);                                                \
    int result = call;                                                                             \
    timer_stop(start, reading);                                                                    \
    return result

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    RETURN_TIMED(provider.post_send(qp, wr, bad_wr));
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    RETURN_TIMED(provider.post_recv(qp, wr, bad_wr));
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *wc)
{
    RETURN_TIMED(provider.poll_cq(cq, count, wc));
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    RETURN_TIMED(provider.req_notify_cq(cq, solicited_only));
}

static PyObject *start_profile(PyObject *Py_UNUSED(module), PyObject *address)
{
    struct ibv_context *context = PyLong_AsVoidPtr(address);
    if (!context)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "the context is NULL");
    if (context->ops.poll_cq != poll_cq)
        provider = context->ops;
    device_ns = clock_ns = 0;
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    context->ops.poll_cq = poll_cq;
    context->ops.req_notify_cq = req_notify_cq;
    Py_RETURN_NONE;
}

static PyObject *stop_profile(PyObject *Py_UNUSED(module), PyObject *address)
{
    struct ibv_context *context = PyLong_AsVoidPtr(address);
    if (!context || context->ops.poll_cq != poll_cq)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "no profile was started");
    context->ops.post_send = provider.post_send;
    context->ops.post_recv = provider.post_recv;
    context->ops.poll_cq = provider.poll_cq;
    context->ops.req_notify_cq = provider.req_notify_cq;
    return Py_BuildValue("dd", Py_MAX(device_ns, 0) / 1e9, clock_ns / 1e9);
}

PyMethodDef device_methods[] = {
    {"start_profile", start_profile, METH_O, NULL},
    {"stop_profile", stop_profile, METH_O, NULL},
    {0},
};
