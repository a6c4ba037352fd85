/* Puts each piece in the fullest bin that has room for it. */
#include "kernel.h"

static const int64_t MOST = INT32_MAX;

/* How many of the `count` ascending entries lie below `limit`. */
static Py_ssize_t entries_below(const int64_t *entries, Py_ssize_t count, int64_t limit)
{
    Py_ssize_t low = 0;
    while (low < count) {
        Py_ssize_t middle = low + (count - low) / 2;
        if (entries[middle] < limit)
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

PyObject *kernel_best_fit(PyObject *module, PyObject *args)
{
    enum { SIZES, BINS, ARRAYS };
    PyObject *o[ARRAYS];
    Ints a[ARRAYS] = {0};
    long long capacity;
    if (!PyArg_ParseTuple(args, "OLO", o + SIZES, &capacity, o + BINS))
        return NULL;
    if (borrow_all(o, a, ARRAYS, BINS) < 0)
        return release_all(a, ARRAYS);
    Py_ssize_t total = a[SIZES].count, open = 0;
    if (a[BINS].count != total || total > MOST || capacity < 1 || capacity > MOST) {
        PyErr_SetString(PyExc_ValueError, "expected a bin for each size, and a 31-bit capacity");
        return release_all(a, ARRAYS);
    }
    /* Each is a bin's room, and below it the bin's number. Ascending. */
    int64_t *rooms = PyMem_Malloc((total + 1) * sizeof *rooms), used = 0;
    if (!rooms)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; rooms && i < total; i++) {
        int64_t size = a[SIZES].at[i];
        if (size < 1 || size > capacity) {
            PyErr_SetString(PyExc_IndexError, "a size lies outside 1 to the capacity");
            break;
        }
        Py_ssize_t from = entries_below(rooms, open, size << 32);
        if (from == open)
            rooms[open++] = (int64_t)capacity << 32 | used++;
        int64_t entry = rooms[from] - (size << 32);
        Py_ssize_t to = entries_below(rooms, from, entry);
        memmove(rooms + to + 1, rooms + to, (from - to) * sizeof *rooms);
        rooms[to] = entry;
        a[BINS].at[i] = entry & MOST;
    }
    PyMem_Free(rooms);
    return release_all(a, ARRAYS);
}
