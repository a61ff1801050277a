/* Faults on demand. A sender draws each packet's fate, so that a seed fixes the whole sequence;
 * the receiver holds packets back, so that a lane never has to.
 */
#include "objects.h"

/* How long a reordered packet waits for another to overtake it. */
#define OVERTAKING_TIME (20 * MILLISECOND)
#define MAX_HELD_BYTES (64u << 20)

struct held_packet {
    struct list entry;
    struct timer timer;
    struct packet packet; /* Its payload follows. */
};

/* The code with which this operation is to fail, or 0. */
uint32_t faults_trigger(struct context *context, enum trigger_kind kind, uint32_t qp_num)
{
    struct trigger *trigger = &context->shared_port->triggers[kind];
    uint32_t code = atomic_load(&trigger->code);
    if (!code)
        return 0;
    uint32_t only = atomic_load(&trigger->qp_num);
    if ((only && only != qp_num) || atomic_load(&trigger->remaining) <= 0)
        return 0;
    int64_t remaining = atomic_fetch_sub(&trigger->remaining, 1);
    return remaining > 0 && remaining <= atomic_load(&trigger->count) ? code : 0;
}

/* SplitMix64, scaled to lie in [0, 1). */
static double draw(struct context *context)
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
    if (packet->qp_type == IBV_QPT_RC && !impairment->reliable)
        return true;
    if (draw(context) < impairment->drop) {
        count(context, COUNT_dropped_by_fault);
        return false;
    }
    if (draw(context) < impairment->duplicate) {
        count(context, COUNT_duplicated_by_fault);
        packet->flags |= DUPLICATE;
    }
    if (draw(context) < impairment->reorder) {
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

static void unlist(struct node *node, struct held_packet *held)
{
    list_remove(&held->entry);
    timer_stop(&held->timer);
    node->held_bytes -= sizeof *held + held->packet.length;
}

static void release(struct node *node, struct timer *timer)
{
    struct held_packet *held = CONTAINER(timer, struct held_packet, timer);
    unlist(node, held);
    if (held->packet.delay_us) {
        held->packet.delay_us = 0;
        faults_deliver(node, &held->packet);
    } else {
        deliver(node, &held->packet);
    }
    free(held);
}

/* Past the limit a packet is lost, as in any network with too much in flight. */
static void hold(struct node *node, struct list *list, const struct packet *packet, uint64_t time)
{
    size_t size = sizeof(struct held_packet) + packet->length;
    struct held_packet *held = node->held_bytes + size <= MAX_HELD_BYTES ? malloc(size) : NULL;
    if (!held)
        return;
    *held = (struct held_packet){.timer.expire = release};
    memcpy((char *)held + offsetof(struct held_packet, packet), packet,
           sizeof *packet + packet->length);
    node->held_bytes += size;
    list_append(list, &held->entry);
    timer_start(node, &held->timer, now() + time);
}

/* Every packet that leaves a lane comes through here. */
void faults_deliver(struct node *node, const struct packet *packet)
{
    if (packet->delay_us) {
        hold(node, &node->delayed, packet, packet->delay_us * MICROSECOND);
        return;
    }
    struct held_packet *overtaken = NULL;
    LIST_EACH (held, &node->overtakable, struct held_packet, entry)
        if (held->packet.dest_qp == packet->dest_qp)
            overtaken = held;
    if (packet->flags & REORDER && !overtaken) {
        hold(node, &node->overtakable, packet, OVERTAKING_TIME);
        return;
    }
    deliver(node, packet);
    if (overtaken)
        release(node, &overtaken->timer);
}

void faults_discard_held(struct node *node)
{
    LIST_EACH (held, &node->delayed, struct held_packet, entry)
        free(held);
    LIST_EACH (held, &node->overtakable, struct held_packet, entry)
        free(held);
}
