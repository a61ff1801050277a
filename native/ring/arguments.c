/* Vectorcall arguments. The limited API can parse keywords only from a dict, which would cost more
 * than a whole post. */
#include "ring.h"

static const char *const NAMES[PARAMETER_COUNT] = {
    [END_OF_PARAMETERS] = "",
    [ARG_DATA] = "data",
    [ARG_LOCAL] = "local",
    [ARG_REMOTE] = "remote",
    [ARG_ADD] = "add",
    [ARG_COMPARE] = "compare",
    [ARG_SWAP] = "swap",
    [ARG_WR_ID] = "wr_id",
    [ARG_SIGNALED] = "signaled",
    [ARG_SOLICITED] = "solicited",
    [ARG_FENCE] = "fence",
    [ARG_INLINE] = "inline",
    [ARG_IMMEDIATE] = "immediate",
    [ARG_INVALIDATE] = "invalidate",
    [ARG_TO] = "to",
    [ARG_N] = "n",
    [ARG_SOLICITED_ONLY] = "solicited_only",
};
static PyObject *interned[PARAMETER_COUNT];

int arguments_init(void)
{
    for (int i = 0; i < PARAMETER_COUNT; i++)
        if (!(interned[i] = PyUnicode_InternFromString(NAMES[i])))
            return -1;
    return 0;
}

static enum parameter find_parameter(const Signature *signature, PyObject *keyword)
{
    for (const uint8_t *parameter = signature->parameters; *parameter; parameter++)
        if (interned[*parameter] == keyword)
            return *parameter;
    for (const uint8_t *parameter = signature->parameters; *parameter; parameter++)
        if (PyUnicode_Compare(interned[*parameter], keyword) == 0)
            return *parameter;
    return END_OF_PARAMETERS;
}

int parse_arguments(const Signature *signature, PyObject *const *args, Py_ssize_t count,
                    PyObject *keywords, Arguments out)
{
    if (count > signature->positional) {
        PyErr_Format(PyExc_TypeError, "%s() takes at most %d positional arguments, not %zd",
                     signature->function, signature->positional, count);
        return -1;
    }
    for (Py_ssize_t i = 0; i < count; i++)
        out[signature->parameters[i]] = args[i];
    for (Py_ssize_t i = 0; keywords && i < Py_SIZE(keywords); i++) {
        PyObject *keyword = PyTuple_GetItem(keywords, i);
        enum parameter parameter = find_parameter(signature, keyword);
        if (!parameter || out[parameter]) {
            PyErr_Format(PyExc_TypeError, "%s() got %s argument %R", signature->function,
                         parameter ? "multiple values for" : "an unexpected keyword", keyword);
            return -1;
        }
        out[parameter] = args[count + i];
    }
    for (Py_ssize_t i = count; i < signature->required; i++)
        if (!out[signature->parameters[i]]) {
            PyErr_Format(PyExc_TypeError, "%s() is missing the argument '%s'", signature->function,
                         NAMES[signature->parameters[i]]);
            return -1;
        }
    return 0;
}

/* Parses a call that has the required arguments by position, and besides them at most wr_id. */
bool parse_plain_post(const Signature *signature, PyObject *const *args, Py_ssize_t count,
                      PyObject *keywords, Arguments out)
{
    Py_ssize_t required = signature->required;
    if (!keywords ? count != required && count != required + 1
                  : count != required || Py_SIZE(keywords) != 1 ||
                        PyTuple_GetItem(keywords, 0) != interned[ARG_WR_ID])
        return false;
    for (Py_ssize_t i = 0; i < required; i++)
        out[signature->parameters[i]] = args[i];
    out[ARG_WR_ID] = keywords || count > required ? args[required] : NULL;
    return true;
}

static inline uint64_t as_uint64(PyObject *number)
{
    return sizeof(long) == 8 ? PyLong_AsUnsignedLong(number) : PyLong_AsUnsignedLongLong(number);
}

/* Any integer but a plain one that is well in range. Like CPython, it gives -1 for an error. */
COLD static uint64_t unusual_unsigned(PyObject *value, const char *name, int bits)
{
    PyErr_Clear();
    if (!PyIndex_Check(value)) {
        PyErr_Format(PyExc_TypeError, "%s must be an integer, not %.80R", name, value);
        return UINT64_MAX;
    }
    PyObject *number = PyNumber_Index(value);
    if (!number)
        return UINT64_MAX;
    uint64_t result = as_uint64(number);
    Py_DECREF(number);
    if ((result == UINT64_MAX && PyErr_Occurred()) || (bits < 64 && result >> bits)) {
        PyErr_Clear();
        PyErr_Format(ring.InvalidArgument, "%s must be from 0 to 2**%d - 1, not %.80R", name, bits,
                     value);
        return UINT64_MAX;
    }
    return result;
}

/* Leaves `out` alone if the argument was not given. */
int unsigned_argument(Arguments arguments, enum parameter which, int bits, uint64_t *out)
{
    PyObject *value = arguments[which];
    if (!value)
        return 0;
    *out = LIKELY(PyLong_CheckExact(value)) ? as_uint64(value) : UINT64_MAX;
    if (LIKELY(*out < UINT64_MAX >> (64 - bits)))
        return 0;
    *out = unusual_unsigned(value, NAMES[which], bits);
    return *out == UINT64_MAX && PyErr_Occurred() ? -1 : 0;
}
