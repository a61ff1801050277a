/* What cffi cannot name: the sides of an event's union, and the device behind a context. */

struct rdma_conn_param *shim_event_connection(struct rdma_cm_event *event)
{
    return &event->param.conn;
}

struct rdma_ud_param *shim_event_group(struct rdma_cm_event *event)
{
    return &event->param.ud;
}

const char *shim_context_name(struct ibv_context *context)
{
    return context->device->name;
}
