/* A table's slots, and one request to copy ranges out of them. */
#ifndef TENSORWELL_TABLE_H
#define TENSORWELL_TABLE_H

#include "frames.h"

enum { COPIED, OUTSIDE, DAMAGED, PACKED };

typedef struct {
    const uint8_t *data;
    int64_t length;
    uint8_t *checked; /* one flag per block; NULL where the data is trusted */
    int block_shift;
    uint64_t seed;
    const uint8_t *sums;
    int chunk_shift; /* 0 unless the data is packed */
    int64_t size, directory;
    Py_buffer views[3];
} Slot;

typedef struct {
    PyObject_HEAD
    Py_ssize_t count;
    Slot **slots;
    int has_packed;
} Table;

typedef struct {
    const int64_t *parts, *starts, *lengths, *targets;
    Py_ssize_t count, skipped, failed;
    int64_t unit, room, limit;
    uint8_t *out;
} Job;

static inline const Slot *slot_at(const Table *table, int64_t part)
{
    if ((uint64_t)part >= (uint64_t)table->count)
        return NULL;
    return __atomic_load_n(table->slots + part, __ATOMIC_ACQUIRE);
}

/* Where a chunk's frame starts, or the one before it ends. Nothing has checked it yet. */
INLINED int64_t frame_start(const Slot *slot, int64_t chunk)
{
    return (int64_t)load_bytes(slot->data + slot->directory + 4 * chunk, 4);
}

/* Needs no GIL. Returns COPIED, OUTSIDE or DAMAGED. */
int run_job(const Table *table, Job *job);

#endif
