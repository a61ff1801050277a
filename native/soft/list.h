/* Circular intrusive lists. A head needs list_init; a zeroed entry is on no list. */
#pragma once

#include "base.h"

struct list {
    struct list *previous, *next;
};

#define LIST_FIRST(head, type, member) CONTAINER((head)->next, type, member)

/* The body may remove the current item. */
#define LIST_EACH(item, head, type, member)                                                        \
    for (type *item = list_item((head)->next, head, offsetof(type, member)), *following;           \
         item && (following = list_item(item->member.next, head, offsetof(type, member)), true);   \
         item = following)

static inline void *list_item(struct list *entry, const struct list *head, size_t offset)
{
    return entry == head ? NULL : (char *)entry - offset;
}

static inline void list_init(struct list *head)
{
    head->previous = head->next = head;
}

static inline bool list_empty(const struct list *head)
{
    return head->next == head;
}

static inline bool listed(const struct list *entry)
{
    return entry->next;
}

static inline void list_insert_after(struct list *place, struct list *entry)
{
    *entry = (struct list){.previous = place, .next = place->next};
    place->next->previous = entry;
    place->next = entry;
}

/* An entry that is already listed keeps its place. */
static inline void list_append(struct list *head, struct list *entry)
{
    if (!listed(entry))
        list_insert_after(head->previous, entry);
}

static inline void list_remove(struct list *entry)
{
    if (!listed(entry))
        return;
    entry->previous->next = entry->next;
    entry->next->previous = entry->previous;
    *entry = (struct list){0};
}
