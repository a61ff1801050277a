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
    Receipt receipt;
    WorkQueue *queue;
    PyObject *memory; /* this and `ah` are NULL in a free slot */
    Resource *ah;
};

static inline Slot *slot_of(uint64_t device_wr_id)
{
    return (Slot *)(uintptr_t)device_wr_id;
}

static inline Slot *nth_send(const WorkQueue *queue, size_t n)
{
    return &queue->slots[(queue->oldest + n) & (queue->slot_count - 1)];
}

COLD static void hold_all(PyObject *regions)
{
    Py_INCREF(regions);
    for (Py_ssize_t i = 0; i < Py_SIZE(regions); i++)
        hold((Resource *)PyTuple_GetItem(regions, i));
}

COLD static void release_all(PyObject *regions)
{
    for (Py_ssize_t i = 0; i < Py_SIZE(regions); i++)
        release((Resource *)PyTuple_GetItem(regions, i));
    defer_decref(regions);
}

static inline void take_holds(Slot *slot, const Request *request)
{
    PyObject *memory = slot->memory = request->memory;
    if ((slot->ah = request->ah))
        hold(request->ah);
    if (memory && LIKELY(!PyTuple_CheckExact(memory)))
        hold((Resource *)memory);
    else if (memory)
        hold_all(memory);
}

static inline bool same_resources(const Request *first, const Request *second)
{
    return first->memory == second->memory && first->ah == second->ah;
}

static inline bool has_holds(const Slot *slot)
{
    return (uintptr_t)slot->memory | (uintptr_t)slot->ah;
}

static inline void slot_release(Slot *slot)
{
    PyObject *memory = slot->memory;
    Resource *ah = slot->ah;
    slot->receipt.state = FREE;
    if (!has_holds(slot))
        return;
    slot->memory = NULL;
    slot->ah = NULL;
    if (ah)
        release(ah);
    if (memory && LIKELY(!PyTuple_CheckExact(memory)))
        release((Resource *)memory);
    else if (memory)
        release_all(memory);
}

static inline void retire_send(WorkQueue *queue, Slot *slot)
{
    queue->send_cq->reserved--;
    if (slot->receipt.state == HIDDEN)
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
    for (; used && queue->slots[oldest & mask].receipt.state == FREE; used--)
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
    Slot *slots = queue->slots, *slot;
    size_t mask = queue->slot_count - 1, retired = 0;
    for (size_t place = queue->oldest; (slot = &slots[place & mask]) != done; place++)
        if (slot->receipt.state == UNSIGNALED) {
            slot_release(slot);
            retired++;
        }
    queue->send_cq->reserved -= retired;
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
        if (slot->receipt.state != FREE) {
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
        if (slot->receipt.state != FREE && queue->send_cq)
            retire_send(queue, slot);
        else if (slot->receipt.state != FREE)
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
        if (slot->receipt.state == FREE)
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

COLD static Resource *first_closed_of(PyObject *regions)
{
    for (Py_ssize_t i = 0; i < Py_SIZE(regions); i++)
        if (!is_open((Resource *)PyTuple_GetItem(regions, i)))
            return (Resource *)PyTuple_GetItem(regions, i);
    return NULL;
}

Resource *first_closed(const Chain *chain)
{
    for (const Request *request = chain->runs; request; request = request->next_run) {
        Resource *memory = (Resource *)request->memory, *closed;
        if (request->ah && !is_open(request->ah))
            return request->ah;
        if (memory &&
            (closed = PyTuple_CheckExact(request->memory) ? first_closed_of(request->memory)
                      : is_open(memory)                   ? NULL
                                                          : memory))
            return closed;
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

static inline Chain find_runs(Request *requests, size_t count)
{
    Chain chain = {.requests = requests, .count = count};
    for (size_t i = count; i--;)
        if (!chain.runs || !same_resources(&requests[i], chain.runs)) {
            requests[i].next_run = chain.runs;
            chain.runs = &requests[i];
        }
    return chain;
}

static inline Receipt receipt_for(const Request *request, enum slot_state state)
{
    return (Receipt){request->wr_id, (uint32_t)request->length, request->opcode, state};
}

Chain link_sends(Request *requests, size_t count)
{
    Chain chain = find_runs(requests, count);
    for (size_t i = 0; i < count; i++) {
        Request *request = &requests[i];
        enum slot_state state = request->signaled       ? SIGNALED
                                : has_response(request) ? HIDDEN
                                                        : UNSIGNALED;
        request->receipt = receipt_for(request, state);
        request->send.send_flags = request->flags | (state == UNSIGNALED ? 0 : IBV_SEND_SIGNALED);
        request->send.next = i + 1 < count ? &request[1].send : NULL;
        chain.hidden += state == HIDDEN;
        chain.unsignaled = state == UNSIGNALED ? chain.unsignaled + 1 : 0;
        chain.max_length = Py_MAX(chain.max_length, request->length);
    }
    return chain;
}

Chain link_receives(Request *requests, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        requests[i].receipt = receipt_for(&requests[i], SIGNALED);
        requests[i].receive.next = i + 1 < count ? &requests[i + 1].receive : NULL;
    }
    return find_runs(requests, count);
}

static inline void fill_send_slots(Slot *slots, Request *requests, size_t count)
{
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++) {
        slots[i].receipt = requests[i].receipt;
        requests[i].send.wr_id = (uintptr_t)&slots[i];
    }
}

/* Decides for the last request of a chain that ends unsignaled. */
static inline void signal_if_needed(WorkQueue *queue, const Chain *chain)
{
    Request *last = &chain->requests[chain->count - 1];
    queue->unsignaled =
        chain->unsignaled + (chain->unsignaled == chain->count ? queue->unsignaled : 0);
    last->send.send_flags = last->flags;
    if (must_signal(queue, queue->unsignaled, cq_room(queue->send_cq))) {
        last->send.send_flags |= IBV_SEND_SIGNALED;
        slot_of(last->send.wr_id)->receipt.state = HIDDEN;
        queue->send_cq->hidden++;
        queue->unsignaled = 0;
    }
}

/* A chain is of one opcode and so completes in order. Of a run of requests that name the same
 * memory, only the last need hold it. */
void track_sends(WorkQueue *queue, const Chain *chain)
{
    size_t first = (queue->oldest + queue->used) & (queue->slot_count - 1);
    size_t before_wrap = chain->count == 1 ? 1 : Py_MIN(chain->count, queue->slot_count - first);
    fill_send_slots(queue->slots + first, chain->requests, before_wrap);
    fill_send_slots(queue->slots, chain->requests + before_wrap, chain->count - before_wrap);
    for (const Request *request = chain->runs; request; request = request->next_run)
        take_holds(slot_of(request->send.wr_id), request);
    queue->used += chain->count;
    queue->send_cq->reserved += chain->count;
    queue->send_cq->hidden += chain->hidden;
    if (chain->unsignaled)
        signal_if_needed(queue, chain);
    else
        queue->unsignaled = 0;
}

void track_receives(WorkQueue *queue, const Chain *chain)
{
    Slot **slots = queue->free + queue->used;
    Request *requests = chain->requests;
    size_t count = chain->count;
    for (size_t i = 0; i < count; i++) {
        slots[i]->receipt = requests[i].receipt;
        requests[i].receive.wr_id = (uintptr_t)slots[i];
        take_holds(slots[i], &requests[i]);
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
        if (last_posted->receipt.state != FREE)
            take_holds(last_posted, first_bad);
    }
    for (; bad_wr; bad_wr = bad_wr->next) {
        retire_send(queue, slot_of(bad_wr->wr_id));
        queue->used--;
    }
    queue->unsignaled = 0;
    while (queue->unsignaled < queue->used &&
           nth_send(queue, queue->used - queue->unsignaled - 1)->receipt.state == UNSIGNALED)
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
    bool receive = slot->receipt.opcode == IBV_WC_RECV;
    *out = (struct ring_completion){
        .wr_id = slot->receipt.wr_id,
        .qp_num = wc->qp_num,
        .status = (uint8_t)wc->status,
        .opcode = slot->receipt.opcode,
        .flags = receive ? RING_WC_RECEIVE : 0,
    };
    if (!LIKELY(wc->status == IBV_WC_SUCCESS)) {
        out->vendor_err = wc->vendor_err;
        return;
    }
    out->byte_len = receive ? wc->byte_len : slot->receipt.length;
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
    if (wc->wc_flags & IBV_WC_IP_CSUM_OK)
        out->flags |= RING_WC_IP_CHECKSUMS_GOOD;
    if (wc->wc_flags & IBV_WC_WITH_IMM) {
        out->flags |= RING_WC_IMMEDIATE;
        out->immediate = be32toh(wc->imm_data);
    } else if (wc->wc_flags & IBV_WC_WITH_INV) {
        out->flags |= RING_WC_INVALIDATED;
        out->immediate = wc->invalidated_rkey;
    }
}

/* The usual case: successful signaled sends, oldest first. It stops where the slots wrap round. */
static inline size_t retire_oldest_sends(WorkQueue *queue, const struct ibv_wc *wcs, size_t count,
                                         struct ring_completion *out)
{
    size_t first = queue->oldest & (queue->slot_count - 1), n = 0;
    Slot *slots = queue->slots + first;
    for (count = Py_MIN(count, queue->slot_count - first); n < count; n++) {
        Slot *slot = &slots[n];
        if (!LIKELY(slot == slot_of(wcs[n].wr_id) && wcs[n].status == IBV_WC_SUCCESS &&
                    slot->receipt.state == SIGNALED))
            break;
        out[n] = (struct ring_completion){.wr_id = slot->receipt.wr_id,
                                          .byte_len = slot->receipt.length,
                                          .qp_num = wcs[n].qp_num,
                                          .opcode = slot->receipt.opcode};
        slot_release(slot);
    }
    queue->oldest += n;
    queue->used -= n;
    queue->send_cq->reserved -= n;
    skip_free_slots(queue);
    return n;
}

/* Reports the first failure, and any later one that is more than a flush. */
COLD static void note_failure(Receiver *qp, uint16_t opcode, enum ibv_wc_status status)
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
    bool plain = !timestamps && !queues && first && first->queue->send_cq;
    size_t seen = plain ? retire_oldest_sends(first->queue, wcs, count, out) : 0;
    for (size_t i = seen; i < count; i++) {
        Slot *slot = slot_of(wcs[i].wr_id);
        if (!LIKELY(slot && slot->receipt.state != FREE))
            continue; /* a flush of an unsignaled send that a later completion overtook */
        if (LIKELY(slot->receipt.state == SIGNALED || wcs[i].status != IBV_WC_SUCCESS)) {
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
            note_failure(slot->queue->qp, slot->receipt.opcode, wcs[i].status);
        if (slot->queue->send_cq)
            complete_send(slot->queue, slot);
        else
            retire_receive(slot);
    }
    return seen;
}
