/* What cffi cannot call as it stands: inlines that fall back on a linked symbol, and events. */
#include <errno.h>
#include <poll.h>

int shim_query_device_ex(struct ibv_context *context, struct ibv_device_attr_ex *attr)
{
    struct verbs_context *extended = verbs_get_ctx_op(context, query_device_ex);
    return extended ? extended->query_device_ex(context, NULL, attr, sizeof *attr) : EOPNOTSUPP;
}

/* A lane's speed, or 0. `active_speed` ends at NDR, and older copies of verbs.h have no other. */
uint32_t shim_lane_speed(struct ibv_context *context, uint8_t port)
{
    union {
        struct ibv_port_attr ibv;
        struct {
            char older[offsetof(struct ibv_port_attr, port_cap_flags2) + sizeof(uint16_t)];
            uint32_t active_speed_ex;
        };
    } attr;
    memset(&attr, 0, sizeof attr);
    struct verbs_context *extended = verbs_get_ctx_op(context, query_port);
    return extended && !extended->query_port(context, port, &attr.ibv, sizeof attr)
               ? attr.active_speed_ex
               : 0;
}

struct ibv_cq *shim_create_timestamped_cq(struct ibv_context *context, uint32_t size,
                                          struct ibv_comp_channel *channel, uint32_t vector,
                                          int with_sender)
{
    struct ibv_cq_init_attr_ex attr = {
        .cqe = size,
        .channel = channel,
        .comp_vector = vector,
        .wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
    };
    if (!with_sender)
        attr.wc_flags &= ~(uint64_t)(IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL);
    return ibv_cq_ex_to_cq(ibv_create_cq_ex(context, &attr));
}

int shim_moderate_cq(struct ibv_cq *cq, uint16_t count, uint16_t microseconds)
{
    struct ibv_modify_cq_attr attr = {
        .attr_mask = IBV_CQ_ATTR_MODERATE,
        .moderate = {.cq_count = count, .cq_period = microseconds},
    };
    return ibv_modify_cq(cq, &attr);
}

/* An event that is taken but not acknowledged blocks teardown for ever. Doing both in one call
 * leaves no gap for an exception. */

struct shim_event {
    int type, port; /* type is -errno if there was no event */
    uintptr_t subject;
};

struct shim_event shim_take_event(struct ibv_context *context, __typeof__(ibv_get_async_event) *get,
                                  __typeof__(ibv_ack_async_event) *ack)
{
    struct ibv_async_event event = {0};
    errno = 0;
    if (get(context, &event))
        return (struct shim_event){.type = errno ? -errno : -EAGAIN};
    struct shim_event taken = {event.event_type, event.element.port_num,
                               (uintptr_t)event.element.qp};
    ack(&event);
    return taken;
}

uintptr_t shim_take_cq_event(struct ibv_comp_channel *channel, __typeof__(ibv_get_cq_event) *get,
                             __typeof__(ibv_ack_cq_events) *ack)
{
    struct ibv_cq *cq;
    void *unused;
    if (get(channel, &cq, &unused))
        return 0;
    ack(cq, 1);
    return (uintptr_t)cq;
}

/* Sleeps until there is an event to take, or `wakeup` is readable. */
uintptr_t shim_await_cq_event(struct ibv_comp_channel *channel, __typeof__(ibv_get_cq_event) *get,
                              __typeof__(ibv_ack_cq_events) *ack, int wakeup)
{
    poll((struct pollfd[]){{channel->fd, POLLIN, 0}, {wakeup, POLLIN, 0}}, 2, -1);
    return shim_take_cq_event(channel, get, ack);
}
