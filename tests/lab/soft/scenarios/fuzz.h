/* A fuzz target's input. */
#pragma once

#include "../../../../native/soft/base.h"

struct input {
    const uint8_t *data;
    size_t left;
};

/* Zeros once the input has run out. */
static inline void take(struct input *input, void *out, size_t length)
{
    size_t there = MIN(length, input->left);
    memset(mempcpy(out, input->data, there), 0, length - there);
    input->data += there;
    input->left -= there;
}

static inline uint8_t byte(struct input *input)
{
    uint8_t value;
    take(input, &value, 1);
    return value;
}
