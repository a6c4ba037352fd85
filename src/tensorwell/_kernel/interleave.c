/* Shares places out among several sources, and gathers each source's share. */
#include "kernel.h"

static const uint64_t GOLDEN = 0x9E3779B97F4A7C15u;

/* How many of the `count` ascending slots, of which there is at least one, lie below `limit`. */
static inline int64_t count_below(const int64_t *slots, int64_t count, int64_t limit)
{
    int64_t base = 0;
    for (int64_t span = count; span > 1; span -= span / 2)
        base += span / 2 & -(int64_t)(slots[base + span / 2 - 1] < limit);
    return base + (slots[base] < limit);
}

PyObject *kernel_interleave(PyObject *module, PyObject *args)
{
    enum { OWNERS, RANKS, SLOTS, EDGES, PLACES, SOURCES, OFFSETS, ARRAYS };
    PyObject *o[ARRAYS];
    Ints a[ARRAYS] = {0};
    unsigned long long phase;
    long long partial;
    if (!PyArg_ParseTuple(args, "OOOOKLOOO", o + OWNERS, o + RANKS, o + SLOTS, o + EDGES, &phase,
                          &partial, o + PLACES, o + SOURCES, o + OFFSETS))
        return NULL;
    if (borrow_all(o, a, ARRAYS, SOURCES) < 0)
        return release_all(a, ARRAYS);
    uint64_t period = a[OWNERS].count;
    Py_ssize_t total = a[PLACES].count;
    if (!period || period > INT32_MAX || a[RANKS].count != a[OWNERS].count ||
        a[SLOTS].count != a[OWNERS].count || a[SOURCES].count != total ||
        a[OFFSETS].count != total) {
        PyErr_SetString(PyExc_ValueError, "the arrays' lengths do not agree");
        return release_all(a, ARRAYS);
    }
    const int64_t *edges = a[EDGES].at;
    int ownerless = 0;
    PyThreadState *saved = total >= WORTH_RELEASING ? PyEval_SaveThread() : NULL;
    for (Py_ssize_t i = 0; i < total; i++) {
        uint64_t place = (uint64_t)a[PLACES].at[i], number = place / period;
        uint64_t opening = ((number * GOLDEN + phase) >> 32) * period >> 32;
        opening &= -(uint64_t)(number != (uint64_t)partial);
        uint64_t slot = place % period + opening, wrapped = slot >= period;
        slot -= period & -wrapped;
        int64_t source = a[OWNERS].at[slot];
        if (source < 0 || source >= a[EDGES].count - 1 || edges[source] < 0 ||
            edges[source] >= edges[source + 1] || edges[source + 1] > (int64_t)period) {
            ownerless = 1;
            break;
        }
        int64_t count = edges[source + 1] - edges[source];
        int64_t passed = count_below(a[SLOTS].at + edges[source], count, opening);
        a[SOURCES].at[i] = source;
        a[OFFSETS].at[i] = (int64_t)((number + wrapped) * count + a[RANKS].at[slot] - passed);
    }
    if (saved)
        PyEval_RestoreThread(saved);
    if (ownerless)
        PyErr_SetString(PyExc_IndexError, "a slot's owner has no slots");
    return release_all(a, ARRAYS);
}

PyObject *kernel_partition(PyObject *module, PyObject *args)
{
    enum { LABELS, VALUES, PLACES, GROUPED, STOPS, ARRAYS };
    PyObject *o[ARRAYS];
    Ints a[ARRAYS] = {0};
    if (!PyArg_UnpackTuple(args, "partition", ARRAYS, ARRAYS, o, o + 1, o + 2, o + 3, o + 4))
        return NULL;
    if (borrow_all(o, a, ARRAYS, PLACES) < 0)
        return release_all(a, ARRAYS);
    Py_ssize_t total = a[LABELS].count, groups = a[STOPS].count;
    if (a[VALUES].count != total || a[PLACES].count != total || a[GROUPED].count != total) {
        PyErr_SetString(PyExc_ValueError, "the arrays' lengths do not agree");
        return release_all(a, ARRAYS);
    }
    const int64_t *labels = a[LABELS].at;
    int64_t *next = a[STOPS].at;
    for (Py_ssize_t group = 0; group < groups; group++)
        next[group] = 0;
    for (Py_ssize_t i = 0; i < total; i++) {
        if ((uint64_t)labels[i] >= (uint64_t)groups)
            goto outside;
        next[labels[i]]++;
    }
    for (int64_t group = 0, start = 0; group < groups; group++) {
        start += next[group];
        next[group] = start - next[group];
    }
    /* Checked again, since the caller may have passed arrays that overlap. */
    for (Py_ssize_t i = 0; i < total; i++) {
        int64_t label = labels[i];
        if ((uint64_t)label >= (uint64_t)groups || (uint64_t)next[label] >= (uint64_t)total)
            goto outside;
        int64_t at = next[label]++;
        a[PLACES].at[at] = i;
        a[GROUPED].at[at] = a[VALUES].at[i];
    }
    return release_all(a, ARRAYS);
outside:
    PyErr_SetString(PyExc_IndexError, "a label lies outside the groups");
    return release_all(a, ARRAYS);
}
