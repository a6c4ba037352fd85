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

static inline uint64_t merged(const uint64_t lanes[4])
{
    uint64_t hash = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) +
                    rotate(lanes[3], 18);
    for (int lane = 0; lane < 4; lane++)
        hash = (hash ^ absorb(0, lanes[lane])) * P1 + P4;
    return hash;
}

static inline uint64_t avalanche(uint64_t hash)
{
    hash = (hash ^ hash >> 33) * P2;
    hash = (hash ^ hash >> 29) * P3;
    return hash ^ hash >> 32;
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
        hash = merged((const uint64_t[]){a, b, c, d});
    }
    hash += length;
    for (; length - done >= 8; done += 8)
        hash = rotate(hash ^ absorb(0, load(data + done, 8)), 27) * P1 + P4;
    for (; length - done >= 4; done += 4)
        hash = rotate(hash ^ load(data + done, 4) * P1, 23) * P2 + P3;
    for (; done < length; done++)
        hash = rotate(hash ^ data[done] * P5, 11) * P1;
    return avalanche(hash);
}

#if defined(__x86_64__) && defined(__GNUC__)
/* In step, so that the processor waits for the memory of all of them at once. */
__attribute__((target("avx512dq,avx512vl"))) static void
in_vectors(const uint8_t *const *data, size_t length, uint64_t *seeds_then_sums)
{
    typedef uint64_t Lanes __attribute__((vector_size(32)));
    Lanes lanes[HASHED_TOGETHER], words;
    for (int n = 0; n < HASHED_TOGETHER; n++)
        lanes[n] = (Lanes){P1 + P2, P2, 0, -P1} + seeds_then_sums[n];
    for (size_t done = 0; done < length; done += 32)
#pragma GCC unroll 8
        for (int n = 0; n < HASHED_TOGETHER; n++) {
            __builtin_prefetch((const void *)((uintptr_t)data[n] + (done + 256) % 4096));
            memcpy(&words, data[n] + done, 32);
            words = lanes[n] + words * P2;
            lanes[n] = (words << 31 | words >> 33) * P1;
        }
    for (int n = 0; n < HASHED_TOGETHER; n++) {
        Lanes own = lanes[n];
        seeds_then_sums[n] =
            avalanche(merged((const uint64_t[]){own[0], own[1], own[2], own[3]}) + length);
    }
}
#endif

void xxh64_together(const uint8_t *const *data, int count, size_t length, uint64_t *seeds_then_sums)
{
#if defined(__x86_64__) && defined(__GNUC__)
    if (count == HASHED_TOGETHER && length && !(length % 32) &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        in_vectors(data, length, seeds_then_sums);
        return;
    }
#endif
    for (int n = 0; n < count; n++)
        seeds_then_sums[n] = xxh64(data[n], length, seeds_then_sums[n]);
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
            Py_ssize_t i = 0;
            for (; data.len / block - i >= HASHED_TOGETHER; i += HASHED_TOGETHER) {
                const uint8_t *blocks[HASHED_TOGETHER];
                uint64_t found[HASHED_TOGETHER];
                for (int n = 0; n < HASHED_TOGETHER; n++) {
                    blocks[n] = (const uint8_t *)data.buf + (i + n) * block;
                    found[n] = seed + i + n;
                }
                xxh64_together(blocks, HASHED_TOGETHER, block, found);
                memcpy(out + 8 * i, found, sizeof found);
            }
            for (; i < count; i++) {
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
