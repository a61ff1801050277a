/* Faults on demand. The sender picks the packets to impair, so that a seed fixes the sequence.
 * The receiver delays and reorders them, so that rings stay FIFO.
 */
#include "objects.h"

/* How long a reordered packet waits for another to overtake it. */
#define REORDER_TIMEOUT (20 * MILLISECOND)
#define MAX_DEFERRED_BYTES (64u << 20)

struct deferred_packet {
    struct list entry;
    struct timer timer;
    struct packet packet; /* Its payload follows. */
};

/* The code with which this operation is to fail, or 0. */
uint32_t trigger_fire(struct trigger *trigger, uint32_t qp_num)
{
    uint32_t code = atomic_load(&trigger->code);
    if (!code)
        return 0;
    uint32_t only = atomic_load(&trigger->qp_num);
    if ((only && only != qp_num) || atomic_load(&trigger->remaining) <= 0)
        return 0;
    int64_t remaining = atomic_fetch_sub(&trigger->remaining, 1);
    return remaining > 0 && remaining <= atomic_load(&trigger->count) ? code : 0;
}

uint32_t faults_trigger(struct context *context, enum trigger_kind kind, uint32_t qp_num)
{
    return trigger_fire(&context->shared_port->triggers[kind], qp_num);
}

/* SplitMix64, scaled to lie in [0, 1). */
static double random_unit(struct context *context)
{
    uint64_t bits = context->random += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return ((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

/* Returns false if the packet is to be dropped. */
bool faults_impair(struct context *context, struct packet *packet)
{
    const struct impairment *impairment = &context->settings.impairment;
    if (packet->qp_type == IBV_QPT_RC && !impairment->reliable) {
        count(context, COUNT_spared_by_fault);
        return true;
    }
    if (random_unit(context) < impairment->drop) {
        count(context, COUNT_dropped_by_fault);
        return false;
    }
    if (random_unit(context) < impairment->duplicate) {
        count(context, COUNT_duplicated_by_fault);
        packet->flags |= DUPLICATE;
    }
    if (random_unit(context) < impairment->reorder) {
        count(context, COUNT_reordered_by_fault);
        packet->flags |= REORDER;
    }
    if ((packet->delay_us = impairment->delay_us))
        count(context, COUNT_delayed_by_fault);
    return true;
}

static void deliver(struct node *node, const struct packet *packet)
{
    wire_receive(node, packet);
    if (packet->flags & DUPLICATE)
        wire_receive(node, packet);
}

static void dequeue(struct node *node, struct deferred_packet *deferred)
{
    list_remove(&deferred->entry);
    timer_stop(&deferred->timer);
    node->deferred_bytes -= sizeof *deferred + deferred->packet.length;
}

static void release(struct node *node, struct timer *timer)
{
    struct deferred_packet *deferred = CONTAINER(timer, struct deferred_packet, timer);
    dequeue(node, deferred);
    if (deferred->packet.delay_us) {
        deferred->packet.delay_us = 0;
        faults_deliver(node, &deferred->packet);
    } else {
        deliver(node, &deferred->packet);
    }
    free(deferred);
}

/* Past the limit a packet is lost, as in any network with too much in flight. */
static void defer(struct node *node, struct list *list, const struct packet *packet, uint64_t time)
{
    size_t size = sizeof(struct deferred_packet) + packet->length;
    struct deferred_packet *deferred =
        node->deferred_bytes + size <= MAX_DEFERRED_BYTES ? malloc(size) : NULL;
    if (!deferred)
        return;
    *deferred = (struct deferred_packet){.timer.expire = release};
    memcpy((char *)deferred + offsetof(struct deferred_packet, packet), packet,
           sizeof *packet + packet->length);
    node->deferred_bytes += size;
    list_append(list, &deferred->entry);
    timer_start(node, &deferred->timer, now() + time);
}

/* Every packet that leaves a ring comes through here. */
void faults_deliver(struct node *node, const struct packet *packet)
{
    if (packet->delay_us) {
        defer(node, &node->delayed, packet, packet->delay_us * MICROSECOND);
        return;
    }
    struct deferred_packet *overtaken = NULL;
    LIST_EACH (deferred, &node->reordered, struct deferred_packet, entry)
        if (deferred->packet.dest_qp == packet->dest_qp)
            overtaken = deferred;
    if (packet->flags & REORDER && !overtaken) {
        defer(node, &node->reordered, packet, REORDER_TIMEOUT);
        return;
    }
    deliver(node, packet);
    if (overtaken)
        release(node, &overtaken->timer);
}

void faults_discard_deferred(struct node *node)
{
    LIST_EACH (deferred, &node->delayed, struct deferred_packet, entry)
        free(deferred);
    LIST_EACH (deferred, &node->reordered, struct deferred_packet, entry)
        free(deferred);
}
