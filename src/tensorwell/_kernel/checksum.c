/* XXH64, here so that blocks are checked without the GIL. Tests compare it with the library. */
#include "kernel.h"

static const uint64_t P1 = 0x9E3779B185EBCA87u, P2 = 0xC2B2AE3D27D4EB4Fu, P3 = 0x165667B19E3779F9u,
                      P4 = 0x85EBCA77C2B2AE63u, P5 = 0x27D4EB2F165667C5u;

static inline uint64_t rotate(uint64_t value, int bits)
{
    return value << bits | value >> (64 - bits);
}

static inline uint64_t load(const uint8_t *at, size_t bytes)
{
    uint64_t value = 0;
    memcpy(&value, at, bytes);
    return value;
}

static inline uint64_t absorb(uint64_t lane, uint64_t word)
{
    return rotate(lane + word * P2, 31) * P1;
}

uint64_t xxh64(const uint8_t *data, size_t length, uint64_t seed)
{
    size_t done = 0;
    uint64_t hash = seed + P5;
    if (length >= 32) {
        uint64_t a = seed + P1 + P2, b = seed + P2, c = seed, d = seed - P1;
        for (; length - done >= 32; done += 32) {
            a = absorb(a, load(data + done, 8));
            b = absorb(b, load(data + done + 8, 8));
            c = absorb(c, load(data + done + 16, 8));
            d = absorb(d, load(data + done + 24, 8));
        }
        hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
        const uint64_t lanes[] = {a, b, c, d};
        for (int lane = 0; lane < 4; lane++)
            hash = (hash ^ absorb(0, lanes[lane])) * P1 + P4;
    }
    hash += length;
    for (; length - done >= 8; done += 8)
        hash = rotate(hash ^ absorb(0, load(data + done, 8)), 27) * P1 + P4;
    for (; length - done >= 4; done += 4)
        hash = rotate(hash ^ load(data + done, 4) * P1, 23) * P2 + P3;
    for (; done < length; done++)
        hash = rotate(hash ^ data[done] * P5, 11) * P1;
    hash = (hash ^ hash >> 33) * P2;
    hash = (hash ^ hash >> 29) * P3;
    return hash ^ hash >> 32;
}

PyObject *kernel_checksums(PyObject *module, PyObject *args)
{
    Py_buffer data;
    Py_ssize_t block;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "y*nK", &data, &block, &seed))
        return NULL;
    PyObject *sums = NULL;
    if (block <= 0) {
        PyErr_SetString(PyExc_ValueError, "the block size must be positive");
    } else {
        Py_ssize_t count = data.len / block + (data.len % block != 0);
        if ((sums = PyBytes_FromStringAndSize(NULL, count * 8))) {
            char *out = PyBytes_AsString(sums);
            Py_BEGIN_ALLOW_THREADS
            for (Py_ssize_t i = 0; i < count; i++) {
                Py_ssize_t left = data.len - i * block;
                const uint8_t *at = (const uint8_t *)data.buf + i * block;
                uint64_t sum = xxh64(at, left < block ? left : block, seed + i);
                memcpy(out + i * 8, &sum, 8);
            }
            Py_END_ALLOW_THREADS
        }
    }
    PyBuffer_Release(&data);
    return sums;
}

PyObject *kernel_hash_ranges(PyObject *module, PyObject *args)
{
    Py_buffer data;
    PyObject *offsets_object, *out_object, *result = NULL;
    Ints offsets = {0}, out = {0};
    if (!PyArg_ParseTuple(args, "y*OO", &data, &offsets_object, &out_object))
        return NULL;
    if (borrow_ints(offsets_object, &offsets, 0) < 0 || borrow_ints(out_object, &out, 1) < 0)
        goto done;
    int inside = offsets.count == out.count + 1;
    for (Py_ssize_t i = 0; inside && i < out.count; i++) {
        int64_t start = offsets.at[i], stop = offsets.at[i + 1];
        if ((inside = 0 <= start && start <= stop && stop <= data.len))
            out.at[i] = (int64_t)xxh64((const uint8_t *)data.buf + start, stop - start, 0);
    }
    if (inside)
        result = Py_NewRef(Py_None);
    else
        PyErr_SetString(PyExc_IndexError, "a range lies outside its buffer");
done:
    release_ints(&offsets);
    release_ints(&out);
    PyBuffer_Release(&data);
    return result;
}
