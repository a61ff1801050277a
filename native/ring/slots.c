/* The slot table: what each outstanding request is, what it holds, and which CQs it may fill.
 * Nothing here runs Python code or gives up the GIL, except to report an error from set-up. */
#include "ring.h"

#include <endian.h>
#include <stdlib.h>

enum slot_state {
    FREE,
    SIGNALED,
    UNSIGNALED,
    HIDDEN, /* signaled by the ring; reported to the caller only if it fails */
};

struct Slot {
    uint64_t wr_id;
    WorkQueue *queue;
    PyObject *memory;
    Resource *ah;
    uint32_t length;        /* of a send: most devices report none */
    uint16_t opcode, state; /* not bytes, stores to which might alias anything */
};

static inline Slot *slot_of(uint64_t device_wr_id)
{
    return (Slot *)(uintptr_t)device_wr_id;
}

static inline Slot *nth_send(const WorkQueue *queue, size_t n)
{
    return &queue->slots[(queue->oldest + n) & (queue->slot_count - 1)];
}

static inline void take_holds(Slot *slot, const Request *request)
{
    PyObject *memory = slot->memory = request->memory;
    if ((slot->ah = request->ah))
        hold(request->ah);
    if (!memory)
        return;
    if (LIKELY(!PyTuple_CheckExact(memory))) {
        hold((Resource *)memory);
        return;
    }
    Py_INCREF(memory);
    for (Py_ssize_t i = 0; i < Py_SIZE(memory); i++)
        hold((Resource *)PyTuple_GetItem(memory, i));
}

static inline void slot_fill(Slot *slot, const Request *request, enum slot_state state)
{
    slot->wr_id = request->wr_id;
    slot->length = (uint32_t)request->length;
    slot->opcode = request->opcode;
    slot->state = state;
    slot->memory = NULL;
    slot->ah = NULL;
}

static inline bool same_resources(const Request *first, const Request *second)
{
    return first->memory == second->memory && first->ah == second->ah;
}

static inline void slot_release(Slot *slot)
{
    PyObject *memory = slot->memory;
    slot->state = FREE;
    if (slot->ah)
        release(slot->ah);
    if (!memory)
        return;
    if (LIKELY(!PyTuple_CheckExact(memory))) {
        release((Resource *)memory);
        return;
    }
    for (Py_ssize_t i = 0; i < Py_SIZE(memory); i++)
        release((Resource *)PyTuple_GetItem(memory, i));
    defer_decref(memory);
}

static inline void retire_send(WorkQueue *queue, Slot *slot)
{
    queue->send_cq->reserved--;
    if (slot->state == HIDDEN)
        queue->send_cq->hidden--;
    slot_release(slot);
}

static inline void retire_receive(Slot *slot)
{
    WorkQueue *queue = slot->queue;
    slot_release(slot);
    queue->free[--queue->used] = slot;
    for (size_t i = 0; i < queue->recv_cq_count; i++)
        queue->recv_cqs[i].cq->reserved--;
}

static inline void skip_free_slots(WorkQueue *queue)
{
    size_t mask = queue->slot_count - 1, oldest = queue->oldest, used = queue->used;
    for (; used && queue->slots[oldest & mask].state == FREE; used--)
        oldest++;
    queue->oldest = oldest;
    queue->used = used;
    if (queue->unsignaled > used)
        queue->unsignaled = used; /* they were flushed */
}

/* A completion also retires the unsignaled sends before it. Signaled ones wait for their own,
 * because siw completes a send ahead of an earlier read. */
static inline void complete_send(WorkQueue *queue, Slot *done)
{
    for (size_t n = 0; nth_send(queue, n) != done; n++)
        if (nth_send(queue, n)->state == UNSIGNALED)
            retire_send(queue, nth_send(queue, n));
    retire_send(queue, done);
    skip_free_slots(queue);
}

WorkQueue *queue_new(size_t depth, CompletionQueue *send_cq)
{
    size_t slot_count = 1;
    while (slot_count < depth)
        slot_count *= 2;
    WorkQueue *queue = malloc(sizeof *queue);
    Slot *slots = calloc(slot_count, sizeof *slots);
    Slot **stack = send_cq ? NULL : malloc(slot_count * sizeof *stack);
    if (!queue || !slots || !(send_cq || stack)) {
        free(queue);
        free(slots);
        free(stack);
        return (WorkQueue *)PyErr_NoMemory();
    }
    *queue = (WorkQueue){.slots = slots,
                         .depth = depth,
                         .slot_count = slot_count,
                         .send_cq = send_cq,
                         .free = stack};
    for (size_t i = 0; i < slot_count; i++) {
        slots[i].queue = queue;
        if (stack)
            stack[i] = &slots[i];
    }
    return queue;
}

/* Synthesizes the completion that flushing the next outstanding request would give. `cursor` starts
 * at `queue->oldest`. */
bool queue_next_flush(const WorkQueue *queue, size_t *cursor, struct ibv_wc *wc)
{
    for (; queue->used; ++*cursor) {
        Slot *slot = &queue->slots[*cursor & (queue->slot_count - 1)];
        if (slot->state != FREE) {
            *wc = (struct ibv_wc){.wr_id = (uintptr_t)slot, .status = IBV_WC_WR_FLUSH_ERR};
            return true;
        }
    }
    return false;
}

/* For requests that will never complete, because their QP was reset or destroyed. */
void queue_discard(WorkQueue *queue)
{
    if (!queue)
        return;
    for (Slot *slot = queue->slots; slot < queue->slots + queue->slot_count; slot++) {
        if (slot->state != FREE && queue->send_cq)
            retire_send(queue, slot);
        else if (slot->state != FREE)
            retire_receive(slot);
    }
    queue->used = queue->unsignaled = 0;
    if (queue->send_cq)
        cq_detach_queue(queue->send_cq, queue);
    for (size_t i = 0; i < queue->recv_cq_count; i++)
        cq_detach_queue(queue->recv_cqs[i].cq, queue);
}

void queue_free(WorkQueue *queue)
{
    if (!queue)
        return;
    queue_discard(queue);
    free(queue->recv_cqs);
    free(queue->free);
    free(queue->slots);
    free(queue);
}

int queue_traverse(const WorkQueue *queue, visitproc visit, void *arg)
{
    for (size_t i = 0; queue && queue->used && i < queue->slot_count; i++) {
        const Slot *slot = &queue->slots[i];
        if (slot->state == FREE)
            continue;
        Py_VISIT(slot->ah);
        Py_VISIT(slot->memory);
        if (slot->memory && PyTuple_CheckExact(slot->memory))
            for (Py_ssize_t j = 0; j < Py_SIZE(slot->memory); j++)
                Py_VISIT(PyTuple_GetItem(slot->memory, j));
    }
    return 0;
}

static RecvCq *find_recv_cq(const WorkQueue *queue, const CompletionQueue *cq)
{
    for (size_t i = 0; i < queue->recv_cq_count; i++)
        if (queue->recv_cqs[i].cq == cq)
            return &queue->recv_cqs[i];
    return NULL;
}

int queue_add_recv_cq(WorkQueue *queue, CompletionQueue *cq)
{
    RecvCq *entry = find_recv_cq(queue, cq);
    if (entry) {
        entry->qps++;
        return 0;
    }
    if (queue->used > cq_room(cq))
        return raise_cq_full(cq, queue->used);
    RecvCq *recv_cqs = realloc(queue->recv_cqs, (queue->recv_cq_count + 1) * sizeof *recv_cqs);
    if (!recv_cqs)
        return PyErr_NoMemory(), -1;
    queue->recv_cqs = recv_cqs;
    recv_cqs[queue->recv_cq_count++] = (RecvCq){cq, 1};
    cq->reserved += queue->used;
    return 0;
}

void queue_remove_recv_cq(WorkQueue *queue, CompletionQueue *cq)
{
    RecvCq *entry = find_recv_cq(queue, cq);
    if (entry && --entry->qps == 0) {
        cq_detach_queue(cq, queue);
        cq->reserved -= queue->used;
        *entry = queue->recv_cqs[--queue->recv_cq_count];
    }
}

Resource *first_closed(const Request *requests, size_t count)
{
    for (const Request *request = requests; request < requests + count; request++) {
        PyObject *memory = request->memory;
        if (request > requests && same_resources(request, request - 1))
            continue;
        if (request->ah && !is_open(request->ah))
            return request->ah;
        if (!memory)
            continue;
        if (LIKELY(!PyTuple_CheckExact(memory))) {
            if (!is_open((Resource *)memory))
                return (Resource *)memory;
            continue;
        }
        for (Py_ssize_t i = 0; i < Py_SIZE(memory); i++)
            if (!is_open((Resource *)PyTuple_GetItem(memory, i)))
                return (Resource *)PyTuple_GetItem(memory, i);
    }
    return NULL;
}

/* Only its own completion proves that the response to a read or an atomic has arrived. */
static inline bool has_response(const Request *request)
{
    return request->opcode == IBV_WC_RDMA_READ || request->opcode == IBV_WC_FETCH_ADD ||
           request->opcode == IBV_WC_COMP_SWAP;
}

/* Unsignaled sends are freed only by a later completion, so no post may leave them with more than
 * half of the queue or of the room in its CQ. */
static inline bool must_signal(const WorkQueue *queue, size_t unsignaled, size_t cq_room_left)
{
    return 2 * unsignaled >= queue->depth || unsignaled > cq_room_left;
}

/* A chain is of one opcode and so completes in order. Of a run of requests that name the same
 * memory, only the last need hold it. */
void track_sends(WorkQueue *queue, Request *requests, size_t count)
{
    CompletionQueue *cq = queue->send_cq;
    Request *last = &requests[count - 1];
    Slot *slots = queue->slots;
    size_t mask = queue->slot_count - 1, place = queue->oldest + queue->used;
    size_t unsignaled = queue->unsignaled;
    queue->used += count;
    cq->reserved += count;
    for (Request *request = requests; request <= last; request++) {
        Slot *slot = &slots[place++ & mask];
        enum slot_state state = request->signaled ? SIGNALED : UNSIGNALED;
        if (state == UNSIGNALED &&
            (has_response(request) ||
             (request == last && must_signal(queue, unsignaled + 1, cq_room(cq))))) {
            state = HIDDEN;
            cq->hidden++;
        }
        unsignaled = state == UNSIGNALED ? unsignaled + 1 : 0;
        slot_fill(slot, request, state);
        if (request == last || !same_resources(request, request + 1))
            take_holds(slot, request);
        request->send.send_flags = request->flags | (state == UNSIGNALED ? 0 : IBV_SEND_SIGNALED);
        request->send.wr_id = (uintptr_t)slot;
        request->send.next = &request[1].send;
    }
    last->send.next = NULL;
    queue->unsignaled = unsignaled;
}

void track_receives(WorkQueue *queue, Request *requests, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        Slot *slot = queue->free[queue->used + i];
        slot_fill(slot, &requests[i], SIGNALED);
        take_holds(slot, &requests[i]);
        requests[i].receive.wr_id = (uintptr_t)slot;
        requests[i].receive.next = i + 1 < count ? &requests[i + 1].receive : NULL;
    }
    queue->used += count;
    for (size_t i = 0; i < queue->recv_cq_count; i++)
        queue->recv_cqs[i].cq->reserved += count;
}

void untrack_sends(WorkQueue *queue, const Request *requests, const struct ibv_send_wr *bad_wr)
{
    const Request *first_bad = (const Request *)bad_wr;
    if (bad_wr && first_bad > requests && same_resources(first_bad, first_bad - 1)) {
        Slot *last_posted = slot_of(first_bad[-1].send.wr_id); /* a refused one held its memory */
        if (last_posted->state != FREE)
            take_holds(last_posted, first_bad);
    }
    for (; bad_wr; bad_wr = bad_wr->next) {
        retire_send(queue, slot_of(bad_wr->wr_id));
        queue->used--;
    }
    queue->unsignaled = 0;
    while (queue->unsignaled < queue->used &&
           nth_send(queue, queue->used - queue->unsignaled - 1)->state == UNSIGNALED)
        queue->unsignaled++;
}

void untrack_receives(const struct ibv_recv_wr *bad_wr)
{
    for (; bad_wr; bad_wr = bad_wr->next)
        retire_receive(slot_of(bad_wr->wr_id));
}

/* After a failure only wr_id, status, qp_num and vendor_err mean anything. */
static inline void translate(const struct ibv_wc *wc, const Slot *slot, struct ring_completion *out)
{
    bool receive = slot->opcode == IBV_WC_RECV;
    *out = (struct ring_completion){
        .wr_id = slot->wr_id,
        .qp_num = wc->qp_num,
        .status = (uint8_t)wc->status,
        .opcode = slot->opcode,
        .flags = receive ? RING_WC_RECEIVE : 0,
    };
    if (!LIKELY(wc->status == IBV_WC_SUCCESS)) {
        out->vendor_err = wc->vendor_err;
        return;
    }
    out->byte_len = receive ? wc->byte_len : slot->length;
    if (!receive)
        return;
    if (wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM)
        out->opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    if (slot->queue->has_src_qp)
        out->src_qp = wc->src_qp;
    if (slot->queue->has_lids) {
        out->slid = wc->slid;
        out->sl = wc->sl;
        out->pkey_index = wc->pkey_index;
        out->path_bits = wc->dlid_path_bits;
    }
    if (wc->wc_flags & IBV_WC_GRH)
        out->flags |= RING_WC_GRH;
    if (wc->wc_flags & IBV_WC_WITH_IMM) {
        out->flags |= RING_WC_IMMEDIATE;
        out->immediate = be32toh(wc->imm_data);
    } else if (wc->wc_flags & IBV_WC_WITH_INV) {
        out->flags |= RING_WC_INVALIDATED;
        out->immediate = wc->invalidated_rkey;
    }
}

/* Fast path for most of a batch: successful sends, oldest first, that hold nothing themselves. */
static inline size_t retire_plain_sends(WorkQueue *queue, const struct ibv_wc *wcs, size_t count,
                                        struct ring_completion *out)
{
    size_t mask = queue->slot_count - 1, oldest = queue->oldest, n = 0;
    for (Slot *slots = queue->slots; n < count; n++) {
        Slot *slot = &slots[(oldest + n) & mask];
        if (slot != slot_of(wcs[n].wr_id) || wcs[n].status != IBV_WC_SUCCESS ||
            slot->state != SIGNALED || slot->memory || slot->ah)
            break;
        out[n] = (struct ring_completion){.wr_id = slot->wr_id,
                                          .byte_len = slot->length,
                                          .qp_num = wcs[n].qp_num,
                                          .opcode = slot->opcode};
        slot->state = FREE;
    }
    queue->oldest += n;
    queue->used -= n;
    queue->send_cq->reserved -= n;
    skip_free_slots(queue);
    return n;
}

/* Reports the first failure, and any later one that is more than a flush. */
static void note_failure(Receiver *qp, uint16_t opcode, enum ibv_wc_status status)
{
    Resource *resource = &qp->base;
    bool is_news = status != IBV_WC_WR_FLUSH_ERR || (!qp->failed && !resource->failure.status);
    qp->failed = true;
    if (is_news && is_open(resource)) {
        resource->failure.opcode = opcode;
        resource->failure.status = (uint8_t)status;
        defer_decref(Py_NewRef((PyObject *)resource));
    }
}

/* Retires the slots of `wcs`, and returns how many of them the caller is to see. If asked, it
 * also says which queue each of those came from. */
size_t retire_completions(const struct ibv_wc *wcs, const uint64_t *timestamps, size_t count,
                          struct ring_completion *out, WorkQueue **queues)
{
    Slot *first = slot_of(wcs->wr_id);
    bool plain = count > 1 && !timestamps && !queues && first && first->queue->send_cq;
    size_t seen = plain ? retire_plain_sends(first->queue, wcs, count, out) : 0;
    for (size_t i = seen; i < count; i++) {
        Slot *slot = slot_of(wcs[i].wr_id);
        if (!LIKELY(slot && slot->state != FREE))
            continue; /* a flush of an unsignaled send that a later completion overtook */
        if (LIKELY(slot->state == SIGNALED || wcs[i].status != IBV_WC_SUCCESS)) {
            translate(&wcs[i], slot, &out[seen]);
            if (timestamps && wcs[i].status == IBV_WC_SUCCESS) {
                out[seen].timestamp = timestamps[i];
                out[seen].flags |= RING_WC_TIMESTAMP;
            }
            if (queues)
                queues[seen] = slot->queue;
            seen++;
        }
        if (!LIKELY(wcs[i].status == IBV_WC_SUCCESS) && slot->queue->qp)
            note_failure(slot->queue->qp, slot->opcode, wcs[i].status);
        if (slot->queue->send_cq)
            complete_send(slot->queue, slot);
        else
            retire_receive(slot);
    }
    return seen;
}
