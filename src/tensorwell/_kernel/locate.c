/* Looks keys up in a table of runs. */
#include "kernel.h"

enum { LANES = 16 };

/* Several branch-free searches advance together, so that their loads overlap. */
static void search(const Ints *starts, const int64_t *keys, int count, Py_ssize_t *run)
{
    for (int i = 0; i < count; i++)
        run[i] = 0;
    for (Py_ssize_t span = starts->count; span > 1; span -= span / 2) {
        Py_ssize_t half = span / 2;
        for (int i = 0; i < count; i++)
            run[i] += half & -(Py_ssize_t)(starts->at[run[i] + half] <= keys[i]);
    }
}

PyObject *kernel_locate(PyObject *module, PyObject *args)
{
    enum { STARTS, SHIFTS, LABELS, KEYS, SHIFTED, LABELLED, ARRAYS };
    PyObject *objects[ARRAYS], *result = NULL;
    Ints a[ARRAYS] = {0};
    if (!PyArg_UnpackTuple(args, "locate", ARRAYS, ARRAYS, objects, objects + 1, objects + 2,
                           objects + 3, objects + 4, objects + 5))
        return NULL;
    for (int i = 0; i < ARRAYS; i++)
        if (borrow_ints(objects[i], a + i, i >= SHIFTED) < 0)
            goto done;
    Py_ssize_t runs = a[STARTS].count, total = a[KEYS].count, unlabelled = 0;
    if (!runs || a[SHIFTS].count != runs || a[LABELS].count != runs || a[SHIFTED].count != total ||
        a[LABELLED].count != total) {
        PyErr_SetString(PyExc_ValueError, "the arrays' lengths do not agree");
        goto done;
    }
    for (Py_ssize_t first = 0; first < total; first += LANES) {
        int count = total - first < LANES ? (int)(total - first) : LANES;
        const int64_t *keys = a[KEYS].at + first;
        Py_ssize_t run[LANES];
        search(a + STARTS, keys, count, run);
        for (int i = 0; i < count; i++) {
            int64_t label = a[LABELS].at[run[i]];
            a[SHIFTED].at[first + i] = (int64_t)((uint64_t)keys[i] + a[SHIFTS].at[run[i]]);
            a[LABELLED].at[first + i] = label;
            unlabelled += label < 0;
        }
    }
    result = PyLong_FromSsize_t(unlabelled);
done:
    for (int i = 0; i < ARRAYS; i++)
        release_ints(a + i);
    return result;
}
