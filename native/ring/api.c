/* The functions behind api.h. */
#include "ring.h"

#include <stdlib.h>

enum { STACK_REQUESTS = 64 };

static void *expect(PyObject *object, PyTypeObject *type)
{
    if (object && PyObject_TypeCheck(object, type))
        return object;
    return PyErr_Format(PyExc_TypeError, "expected %R, not %R", type, object ? object : Py_None);
}

static int add_span(Request *request, Region *region, struct ring_span span)
{
    if (span.offset > region->length || span.length > region->length - span.offset) {
        PyErr_Format(PyExc_IndexError, "%u bytes at %zu do not lie within %S", span.length,
                     span.offset, region);
        return -1;
    }
    request->sges[request->sge_count++] =
        (struct ibv_sge){region->address + span.offset, span.length, region->lkey};
    request->length += span.length;
    request->memory = (PyObject *)region;
    return 0;
}

static int fill_send(QueuePair *qp, Region *region, const struct ring_send *send, Request *request)
{
    request_init(request);
    request->wr_id = send->wr_id;
    request->signaled = send->signaled;
    if (add_span(request, region, send->spans[0]) ||
        (send->spans[1].length && add_span(request, region, send->spans[1])))
        return -1;
    if (request->sge_count > qp->max_send_sge) {
        PyErr_Format(ring.InvalidArgument, "%S cannot gather two pieces", qp);
        return -1;
    }
    if (qp->datagram && (!expect(send->destination, ring.Destination) ||
                         set_destination(qp, request, (Destination *)send->destination)))
        return -1;
    if (send->inlined && region->mapped && request->length <= qp->max_inline)
        request->flags |= IBV_SEND_INLINE;
    if (send->ip_checksums)
        request->flags |= IBV_SEND_IP_CSUM;
    finish_send(request, IBV_WR_SEND);
    return 0;
}

static int fill_receive(Region *region, const struct ring_receive *receive, Request *request)
{
    request_init(request);
    request->wr_id = receive->wr_id;
    if (add_span(request, region, receive->span))
        return -1;
    finish_receive(request);
    return 0;
}

/* One of `sends` and `receives` is NULL. The requests only borrow what they name. */
static int post_chain(void *queue, PyObject *memory, const struct ring_send *sends,
                      const struct ring_receive *receives, size_t count)
{
    Region *region = queue ? expect(memory, ring.Region) : NULL;
    if (!region || require_open(queue) || check_region(queue, region, !sends))
        return -1;
    Request on_stack[STACK_REQUESTS],
        *requests = count <= STACK_REQUESTS ? on_stack : malloc(count * sizeof *requests);
    if (!requests)
        return PyErr_NoMemory(), -1;
    int failed = 0;
    for (size_t i = 0; i < count && !failed; i++)
        failed = sends ? fill_send(queue, region, &sends[i], &requests[i])
                       : fill_receive(region, &receives[i], &requests[i]);
    if (count && !failed)
        failed = sends ? post_send_requests(queue, requests, count)
                       : post_receive_requests(queue, requests, count);
    if (requests != on_stack)
        free(requests);
    return failed ? -1 : 0;
}

static int api_post_sends(PyObject *qp, PyObject *region, const struct ring_send *sends,
                          size_t count)
{
    return post_chain(expect(qp, ring.QueuePair), region, sends, NULL, count);
}

static int api_post_receives(PyObject *queue, PyObject *region, const struct ring_receive *receives,
                             size_t count)
{
    return post_chain(expect(queue, ring.Receiver), region, NULL, receives, count);
}

static Py_ssize_t api_send_room(PyObject *object)
{
    QueuePair *qp = expect(object, ring.QueuePair);
    if (!qp || require_open((Resource *)qp))
        return -1;
    if (!send_room(qp) && (reap_hidden(qp->sends->send_cq) || require_open((Resource *)qp)))
        return -1;
    return (Py_ssize_t)send_room(qp);
}

static Py_ssize_t api_poll(PyObject *object, struct ring_completion *out, size_t max)
{
    CompletionQueue *cq = expect(object, ring.CompletionQueue);
    Py_ssize_t count = cq ? cq_take(cq, out, max) : -1;
    run_deferred();
    return count;
}

static const struct ring_completion *api_completions(PyObject *object, size_t *count)
{
    Completions *done = expect(object, ring.Completions);
    if (!done)
        return NULL;
    *count = done->count;
    return done->entries;
}

const struct ring_api ring_api = {
    .send_room = api_send_room,
    .post_sends = api_post_sends,
    .post_receives = api_post_receives,
    .poll = api_poll,
    .completions = api_completions,
};
