/* Encodes a packed stream. twin_frames.py makes the same choices, and explains them. */
#include "frames.h"

enum { UNSIGNED, SIGNED, FLOAT, OFFSETS };
enum { SHORTEST_RUN = 16, TOO_WIDE = WIDEST_CODE + 1 };

/* Numbers to code. Keys are in the order of their values; one that is `odd` is an exception. */
typedef struct {
    int count, mode, bits, exceptions, bytes;
    uint64_t least, flip, keys[LARGEST_CHUNK];
    const uint64_t *values;
    uint8_t odd[LARGEST_CHUNK];
} Codes;

typedef struct {
    uint64_t elements[LARGEST_CHUNK], outside[LARGEST_CHUNK], differences[LARGEST_CHUNK];
    uint16_t runs[2 * MOST_LISTED];
    Codes plain, between, steps;
} Scratch;

INLINED int is_exception(const Codes *c, int i)
{
    return c->bits != WHOLE_WORD && (c->odd[i] || (c->keys[i] - c->least) >> c->bits);
}

INLINED void choose_bits(Codes *c, const int width)
{
    uint64_t least = ~(uint64_t)0;
    int wider = c->count, count = c->count, needing[4][TOO_WIDE + 1] = {{0}};
    for (int i = 0; i < count; i++) {
        uint64_t key = c->keys[i] | -(uint64_t)c->odd[i];
        least = key < least ? key : least;
    }
    for (int i = 0; i < count; i++) {
        uint64_t code = (c->keys[i] - least) | -(uint64_t)c->odd[i];
        needing[i & 3][code >> WIDEST_CODE ? TOO_WIDE : 63 - __builtin_clzll(2 * code + 1)]++;
    }
    int has_words = width == 8 && !c->mode;
    c->least = least;
    c->bits = WHOLE_WORD;
    c->exceptions = 0;
    c->bytes = has_words ? 8 * count : INT_MAX / 2;
    for (int bits = 0; bits <= WIDEST_CODE && bits <= 8 * width; bits++) {
        wider -= needing[0][bits] + needing[1][bits] + needing[2][bits] + needing[3][bits];
        int bytes = ((count * bits + 7) >> 3) + (wider ? 1 + wider * (2 + width) : 0);
        if (wider <= MOST_LISTED && bytes < c->bytes) {
            c->bits = bits;
            c->exceptions = wider;
            c->bytes = bytes;
        }
    }
}

/* Whether few of the floats are anything but whole numbers of 32 bits. Makes their keys if so. */
INLINED int are_whole(Codes *c, const uint64_t *values, int count, const int width)
{
    int others = 0;
    for (int i = 0; i < count; i++) {
        float narrow;
        double real;
        memcpy(&narrow, values + i, 4);
        memcpy(&real, values + i, 8);
        real = width == 4 ? narrow : real;
        int32_t number = real >= -2147483648.0 && real < 2147483648.0 ? (int32_t)real : 0;
        c->odd[i] = number != real || (!number && values[i]);
        c->keys[i] = (uint32_t)number ^ 0x80000000u;
        if ((others += c->odd[i]) > count / 8)
            return 0;
    }
    return others <= MOST_LISTED;
}

INLINED void code_values(Codes *c, const uint64_t *values, int count, const int width, int kind)
{
    c->count = count;
    c->values = values;
    c->mode = width >= 4 && kind == FLOAT && are_whole(c, values, count, width) ? FLOATS : 0;
    uint64_t flip = c->flip = c->mode ? 0x80000000u : (uint64_t)(kind == SIGNED) << (8 * width - 1);
    if (!c->mode) {
        for (int i = 0; i < count; i++) {
            c->odd[i] = 0;
            c->keys[i] = values[i] ^ flip;
        }
    }
    choose_bits(c, width);
}

INLINED int code_differences(Scratch *s, int count, const int width)
{
    Codes *c = &s->steps;
    uint64_t mask = ~(uint64_t)0 >> (64 - 8 * width);
    int falls = 0;
    for (int i = 1; i < count; i++)
        falls += (s->elements[i] - s->elements[i - 1]) >> (8 * width - 1) & 1;
    if (count < 2 || falls > count / 8)
        return 0;
    c->keys[0] = s->differences[0] = s->elements[0];
    c->odd[0] = 1;
    for (int i = 1; i < count; i++) {
        c->keys[i] = s->differences[i] = (s->elements[i] - s->elements[i - 1]) & mask;
        c->odd[i] = c->keys[i] >> (8 * width - 1);
    }
    c->count = count;
    c->values = s->differences;
    c->mode = DIFFERENCES;
    c->flip = 0;
    choose_bits(c, width);
    return 1;
}

/* Lists the long runs of the value that has the longest, and the `left` elements outside them. */
INLINED int find_runs(Scratch *s, int count, uint64_t *value, int *left)
{
    const uint64_t *e = s->elements;
    int longest = SHORTEST_RUN - 1, runs = 0, half = SHORTEST_RUN / 2;
    /* A long run holds two of every eighth element. */
    for (int i = 0; i + half < count; i += half) {
        if (e[i] != e[i + half])
            continue;
        int start = i, stop = i + 1;
        while (start && e[start - 1] == e[i])
            start--;
        while (stop < count && e[stop] == e[i])
            stop++;
        if (stop - start > longest) {
            longest = stop - start;
            *value = e[i];
        }
        i = (stop - 1) / half * half;
    }
    *left = 0;
    for (int start = 0, stop; longest >= SHORTEST_RUN && start < count; start = stop) {
        for (stop = start + 1; e[start] == *value && stop < count && e[stop] == *value;)
            stop++;
        if (stop - start >= SHORTEST_RUN && runs < MOST_LISTED) {
            s->runs[2 * runs] = start;
            s->runs[2 * runs++ + 1] = stop - start;
        } else {
            for (int i = start; i < stop; i++)
                s->outside[(*left)++] = e[i];
        }
    }
    return runs;
}

INLINED uint8_t *put(uint8_t *at, uint64_t value, const int bytes)
{
    memcpy(at, &value, bytes);
    return at + bytes;
}

/* May write up to 8 bytes too far. */
INLINED uint8_t *put_codes(uint8_t *at, const Codes *c, const int width)
{
    if (c->exceptions) {
        uint8_t *places = put(at, c->exceptions, 1);
        at = places + 2 * c->exceptions;
        for (int i = 0; i < c->count; i++)
            if (is_exception(c, i)) {
                places = put(places, i, 2);
                at = put(at, c->values[i], width);
            }
    }
    uint64_t waiting = 0, least = c->least;
    int held = 0, bits = c->bits, count = c->count;
    for (int i = 0; bits == WHOLE_WORD && i < count; i++)
        at = put(at, c->keys[i] - least, 8);
    for (int i = 0; bits && bits != WHOLE_WORD && i < count; i++) {
        uint64_t code = (c->keys[i] - least) | -(uint64_t)c->odd[i];
        waiting |= (code >> bits ? 0 : code) << held;
        put(at, waiting, 8);
        held += bits;
        at += held >> 3;
        waiting >>= held & ~7;
        held &= 7;
    }
    return held ? put(at, waiting, 1) : at;
}

INLINED uint8_t *put_frame(uint8_t *at, Scratch *s, const uint8_t *chunk, int size, int lead,
                           const int width, int kind)
{
    int count = (size - lead) / width, trail = (size - lead) % width, left;
    uint64_t run_value = 0;
    for (int i = 0; i < count; i++)
        s->elements[i] = load_bytes(chunk + lead + i * width, width);
    Codes *best = &s->plain;
    code_values(best, s->elements, count, width, kind);
    int bytes = best->bytes, runs = best->bits ? find_runs(s, count, &run_value, &left) : 0;
    if (runs) {
        code_values(&s->between, s->outside, left, width, kind);
        int with_runs = 1 + width + 4 * runs + s->between.bytes;
        best = with_runs < bytes ? &s->between : best;
        bytes = with_runs < bytes ? with_runs : bytes;
    }
    if (kind <= SIGNED && code_differences(s, count, width) && s->steps.bytes < bytes - bytes / 8) {
        best = &s->steps;
        bytes = best->bytes;
    }
    if (2 + width + (lead ? 1 + lead : 0) + bytes + trail > size - size / 8) {
        memcpy(put(at, RAW, 1), chunk, size);
        return at + 1 + size;
    }
    int mode = __builtin_ctz(width) | best->mode | (best == &s->between ? RUNS : 0);
    at = put(at, mode | (best->exceptions ? EXCEPTIONS : 0) | (lead ? LEAD : 0), 1);
    at = put(at, best->bits, 1);
    at = put(at, best->least ^ best->flip, width);
    if (lead) {
        memcpy(put(at, lead, 1), chunk, lead);
        at += 1 + lead;
    }
    if (mode & RUNS) {
        at = put(put(at, runs, 1), run_value, width);
        memcpy(at, s->runs, 4 * runs);
        at += 4 * runs;
    }
    at = put_codes(at, best, width);
    memcpy(at, chunk + size - trail, trail);
    return at + trail;
}

VECTORISED static uint8_t *put_any_frame(uint8_t *at, Scratch *s, const uint8_t *chunk, int size,
                                         int lead, int width, int kind)
{
    switch (width) {
    case 1: return put_frame(at, s, chunk, size, lead, 1, kind);
    case 2: return put_frame(at, s, chunk, size, lead, 2, kind);
    case 4: return put_frame(at, s, chunk, size, lead, 4, kind);
    default: return put_frame(at, s, chunk, size, lead, 8, kind);
    }
}

static int are_planes(const Ints *planes)
{
    int fine = planes->count && planes->count % 3 == 0 && !planes->at[0];
    for (Py_ssize_t i = 0; fine && i < planes->count; i += 3) {
        const int64_t *plane = planes->at + i, width = plane[1];
        fine = (!i || plane[0] >= plane[-3]) && plane[2] >= UNSIGNED && plane[2] <= OFFSETS &&
               (width == 1 || width == 2 || width == 4 || width == 8);
    }
    return fine;
}

PyObject *kernel_pack(PyObject *module, PyObject *args)
{
    Py_buffer data, out;
    PyObject *listed, *result = NULL;
    Ints planes = {0};
    Scratch *scratch = NULL;
    int shift, modes = 0;
    Py_ssize_t every;
    if (!PyArg_ParseTuple(args, "y*Oinw*", &data, &listed, &shift, &every, &out))
        return NULL;
    if (borrow_ints(listed, &planes, 0) < 0)
        goto done;
    int is_known = shift >= SMALLEST_CHUNK_SHIFT && shift <= LARGEST_CHUNK_SHIFT && every > 0 &&
                   every <= INT32_MAX && data.len <= INT32_MAX && are_planes(&planes);
    int64_t step = is_known ? (int64_t)every << shift : 1, count = (data.len + step - 1) / step;
    if (!is_known || out.len < 4 + count * (5 + (1 << shift)) + SLACK) {
        PyErr_SetString(PyExc_ValueError, "expected planes, a known chunk size, and room enough");
        goto done;
    }
    if (!(scratch = PyMem_Malloc(sizeof *scratch))) {
        PyErr_NoMemory();
        goto done;
    }
    uint8_t *stream = out.buf, *at = stream + 4 * (count + 1);
    const int64_t *plane = planes.at, *last = planes.at + planes.count - 3;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0, start = 0; i < count; i++, start += step) {
        int size = data.len - start < 1 << shift ? data.len - start : 1 << shift;
        while (plane < last && plane[3] <= start + size / 2)
            plane += 3;
        int lead = (plane[0] - start) & (plane[1] - 1);
        uint8_t *frame = at;
        put(stream + 4 * i, at - stream, 4);
        at = put_any_frame(at, scratch, (uint8_t *)data.buf + start, size,
                           lead < size ? lead : size, plane[1], plane[2]);
        modes |= *frame;
    }
    put(stream + 4 * count, at - stream, 4);
    memset(at, 0, SLACK);
    Py_END_ALLOW_THREADS
    result = Py_BuildValue("ni", (Py_ssize_t)(at + SLACK - stream), modes);
done:
    PyMem_Free(scratch);
    release_ints(&planes);
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return result;
}
