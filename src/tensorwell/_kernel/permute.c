/* A keyed permutation of range(size): a Feistel network over a grid that just covers it. */
#include "kernel.h"

enum { ROUNDS = 6, LANES = 256 };

typedef struct {
    uint64_t size;
    uint32_t height, width, keys[ROUNDS];
} Network;

/* `half`, moved round a circle of `modulus` by a hash of the other half. */
static inline uint32_t turn(uint32_t half, uint32_t other, uint32_t key, uint32_t modulus)
{
    uint32_t hash = (other ^ key) * 0x9E3779B1u;
    hash = (hash ^ hash >> 15) * 0x85EBCA77u;
    hash = (hash ^ hash >> 13) * 0xC2B2AE3Du;
    uint32_t moved = half + (uint32_t)((uint64_t)hash * modulus >> 32);
    return moved >= modulus ? moved - modulus : moved;
}

static inline void run_rounds(const Network *net, uint32_t *row, uint32_t *column, int count)
{
    for (int round = 0; round < ROUNDS; round += 2) {
        uint32_t first = net->keys[round], second = net->keys[round + 1];
        uint32_t height = net->height, width = net->width;
        for (int i = 0; i < count; i++) {
            row[i] = turn(row[i], column[i], first, height);
            column[i] = turn(column[i], row[i], second, width);
        }
    }
}

/* Returns 0 if a value is out of range. The width is a power of two, so nothing divides. */
VECTORISED static int permute_all(const Network *net, int64_t *values, Py_ssize_t total)
{
    int shift = __builtin_ctz(net->width);
    uint64_t size = net->size;
    uint32_t row[LANES], column[LANES], low = net->width - 1;
    for (; total > 0; total -= LANES, values += LANES) {
        int count = total < LANES ? (int)total : LANES, outside = 0;
        for (int i = 0; i < count; i++) {
            uint64_t value = (uint64_t)values[i];
            outside |= value >= size;
            row[i] = (uint32_t)(value >> shift);
            column[i] = (uint32_t)value & low;
        }
        if (outside)
            return 0;
        run_rounds(net, row, column, count);
        for (int i = 0; i < count; i++) {
            uint64_t value = (uint64_t)row[i] << shift | column[i];
            outside |= value >= size;
            values[i] = (int64_t)value;
        }
        /* The few that land in the grid's spare cells go round again. */
        for (int i = 0; outside && i < count; i++) {
            while ((uint64_t)values[i] >= size) {
                run_rounds(net, row + i, column + i, 1);
                values[i] = (int64_t)((uint64_t)row[i] << shift | column[i]);
            }
        }
    }
    return 1;
}

PyObject *kernel_permute(PyObject *module, PyObject *args)
{
    PyObject *values_object, *result = NULL;
    long long size;
    const char *key;
    Py_ssize_t key_length;
    Ints values = {0};
    Network net;
    if (!PyArg_ParseTuple(args, "OLy#", &values_object, &size, &key, &key_length))
        return NULL;
    if (size < 1 || size > 1LL << 62 || key_length != sizeof net.keys) {
        PyErr_SetString(PyExc_ValueError, "expected a size from 1 to 2**62 and a 24-byte key");
        return NULL;
    }
    int bits = size > 1 ? 64 - __builtin_clzll(size - 1) : 0, shift = bits / 2;
    net.size = size;
    net.width = 1u << shift;
    net.height = (uint32_t)((size - 1) >> shift) + 1;
    memcpy(net.keys, key, sizeof net.keys);
    if (borrow_ints(values_object, &values, 1) == 0) {
        if (permute_all(&net, values.at, values.count))
            result = Py_NewRef(Py_None);
        else
            PyErr_SetString(PyExc_IndexError, "a position lies outside the permutation");
    }
    release_ints(&values);
    return result;
}
