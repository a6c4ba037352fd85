/* Table: numbered buffers, and the one call that copies ranges out of them.
 *
 * A slot is filled once and kept until the table dies, so copying needs neither the GIL nor a lock.
 */
#include "frames.h"

#include <sys/mman.h>
#include <unistd.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

/* Whole rows are prefetched, some 8 KiB ahead. Within longer ones the processor does it unasked. */
enum { PREFETCH_DISTANCE = 8192, NEAREST_ROW = 3, FURTHEST_ROW = 16, PREFETCH_BYTES = 4096 };
enum { CACHE_LINE = 64, WIDE_ROW = 2048, BYTES_WORTH_RELEASING = 1 << 15 };
enum { WORTH_STREAMING = 4 << 20, SHORTEST_STREAMED = 256 };
enum { LONGEST_ADVICE = 128 << 10 }; /* Linux may ignore the rest of a longer one. */
enum { SHORT_FRAME = 640, PACKED_AHEAD = 4, RANGES_CHECKED_AHEAD = 128 };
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

static void free_slot(Slot *slot)
{
    for (int i = 0; slot && i < 3; i++)
        if (slot->views[i].obj)
            PyBuffer_Release(slot->views + i);
    PyMem_Free(slot);
}

static inline const Slot *slot_at(const Table *table, int64_t part)
{
    if ((uint64_t)part >= (uint64_t)table->count)
        return NULL;
    return __atomic_load_n(table->slots + part, __ATOMIC_ACQUIRE);
}

static int check_block(const Slot *slot, int64_t block)
{
    int64_t start = block << slot->block_shift, size = (int64_t)1 << slot->block_shift;
    int64_t left = slot->length - start;
    uint64_t sum = xxh64(slot->data + start, left < size ? left : size, slot->seed + block);
    if (memcmp(&sum, slot->sums + block * 8, 8))
        return 0;
    __atomic_store_n(slot->checked + block, 1, __ATOMIC_RELAXED);
    return 1;
}

static inline int is_sound(const Slot *slot, int64_t start, int64_t length)
{
    int64_t last = (start + length - 1) >> slot->block_shift;
    for (int64_t block = start >> slot->block_shift; block <= last; block++)
        if (!__atomic_load_n(slot->checked + block, __ATOMIC_RELAXED) && !check_block(slot, block))
            return 0;
    return 1;
}

INLINED int is_checked(const Slot *slot, int64_t start, int64_t length)
{
    int64_t last = (start + length - 1) >> slot->block_shift;
    for (int64_t block = start >> slot->block_shift; block <= last; block++)
        if (!__atomic_load_n(slot->checked + block, __ATOMIC_RELAXED))
            return 0;
    return 1;
}

typedef struct {
    int count;
    const Slot *slots[HASHED_TOGETHER];
    int64_t blocks[HASHED_TOGETHER];
} Unchecked;

static void check_together(Unchecked *found, int shift)
{
    const uint8_t *data[HASHED_TOGETHER];
    uint64_t sums[HASHED_TOGETHER];
    for (int n = 0; n < found->count; n++) {
        data[n] = found->slots[n]->data + (found->blocks[n] << shift);
        sums[n] = found->slots[n]->seed + found->blocks[n];
        __builtin_prefetch(found->slots[n]->sums + 8 * found->blocks[n]);
    }
    xxh64_together(data, found->count, (size_t)1 << shift, sums);
    for (int n = 0; n < found->count; n++)
        if (!memcmp(sums + n, found->slots[n]->sums + 8 * found->blocks[n], 8))
            __atomic_store_n(found->slots[n]->checked + found->blocks[n], 1, __ATOMIC_RELAXED);
    found->count = 0;
}

/* Checks the whole blocks of range `i` together with those of the next few that need it.
 * This only saves time: whatever fails here, or is left out, is for is_sound. */
static void check_ahead(const Table *table, const Job *job, Py_ssize_t i, int shift)
{
    Unchecked found = {0};
    for (Py_ssize_t at = i; at < job->count && at < i + RANGES_CHECKED_AHEAD; at++) {
        const Slot *slot = slot_at(table, job->parts[at]);
        uint64_t start = (uint64_t)job->starts[at] * job->unit;
        uint64_t length = (uint64_t)(job->lengths ? job->lengths[at] : 1) * job->unit;
        if (!slot || !slot->checked || slot->chunk_shift || slot->block_shift != shift || !length)
            continue;
        uint64_t last = (start + length - 1) >> shift, whole = slot->length >> shift;
        for (uint64_t block = start >> shift; block <= last && block < whole; block++) {
            int previous = found.count - 1;
            if (__atomic_load_n(slot->checked + block, __ATOMIC_RELAXED) ||
                (found.count && found.slots[previous] == slot && found.blocks[previous] == (int64_t)block))
                continue;
            found.slots[found.count] = slot;
            found.blocks[found.count++] = block;
            if (found.count == HASHED_TOGETHER) {
                check_together(&found, shift);
                if (at > i)
                    return;
            }
        }
    }
    check_together(&found, shift);
}

/* Addresses to prefetch. That never faults, so they need not have been checked. */
typedef struct {
    uintptr_t at, stop;
} Lines;

INLINED Lines lines_of(const Table *table, const Job *job, const int64_t *lengths, int64_t unit,
                       Py_ssize_t i)
{
    const Slot *slot = i < job->count ? slot_at(table, job->parts[i]) : NULL;
    if (!slot || slot->chunk_shift)
        return (Lines){0, 0};
    uintptr_t at = (uintptr_t)slot->data + (uint64_t)job->starts[i] * unit;
    uint64_t length = lengths ? (uint64_t)lengths[i] * unit : (uint64_t)unit;
    uintptr_t stop = at + (length < PREFETCH_BYTES ? length : PREFETCH_BYTES);
    return (Lines){at & ~(uintptr_t)(CACHE_LINE - 1), stop};
}

/* Further ahead, what a wide row waits for first: its pages' addresses, and its block's flag. */
INLINED void prefetch_ends(const Table *table, const Job *job, const int64_t *lengths, int64_t unit,
                           Py_ssize_t i)
{
    Lines lines = lines_of(table, job, lengths, unit, i);
    if (lines.at >= lines.stop)
        return;
    const Slot *slot = slot_at(table, job->parts[i]);
    __builtin_prefetch((const void *)lines.at);
    __builtin_prefetch((const void *)(lines.stop - 1));
    if (slot && slot->checked) {
        uintptr_t block = (uint64_t)job->starts[i] * unit >> slot->block_shift;
        __builtin_prefetch((const void *)((uintptr_t)slot->checked + block));
    }
}

/* A line is asked for with each line copied. All at once, they would stall the copy behind them. */
INLINED void copy_and_prefetch(uint8_t *to, const uint8_t *from, int64_t length, Lines coming)
{
    int by_lines = length >= CACHE_LINE && length <= PREFETCH_BYTES;
    for (int64_t done = 0; by_lines && done + CACHE_LINE < length; done += CACHE_LINE) {
        if (coming.at < coming.stop)
            __builtin_prefetch((const void *)coming.at);
        coming.at += CACHE_LINE;
        memcpy(to + done, from + done, CACHE_LINE);
    }
    for (; coming.at < coming.stop; coming.at += CACHE_LINE)
        __builtin_prefetch((const void *)coming.at);
    if (by_lines)
        memcpy(to + length - CACHE_LINE, from + length - CACHE_LINE, CACHE_LINE);
    else
        memcpy(to, from, length);
}

#ifdef __SSE2__
INLINED void stream_words(uint8_t *to, const uint8_t *from, int64_t done, int64_t stop)
{
    for (int word; done < stop; done += 4) {
        memcpy(&word, from + done, 4);
        _mm_stream_si32((int *)(to + done), word);
    }
}

INLINED void stream_vector(uint8_t *to, const uint8_t *from)
{
    _mm_stream_si128((__m128i *)to, _mm_loadu_si128((const __m128i *)from));
}

/* The same past the cache, which would read each line of the result only to overwrite it. */
INLINED void stream_and_prefetch(uint8_t *to, const uint8_t *from, int64_t length, Lines coming)
{
    int64_t head = -(uintptr_t)to & 15, done = head < length ? head : length;
    stream_words(to, from, 0, done);
    for (; done + CACHE_LINE <= length; done += CACHE_LINE) {
        if (coming.at < coming.stop)
            __builtin_prefetch((const void *)coming.at);
        coming.at += CACHE_LINE;
        for (int part = 0; part < CACHE_LINE; part += 16)
            stream_vector(to + done + part, from + done + part);
    }
    for (; done + 16 <= length; done += 16)
        stream_vector(to + done, from + done);
    stream_words(to, from, done, length);
    for (; coming.at < coming.stop; coming.at += CACHE_LINE)
        __builtin_prefetch((const void *)coming.at);
}
#define end_streaming _mm_sfence
#else
#define stream_and_prefetch copy_and_prefetch
#define end_streaming()
#endif

/* Whether every range starts and ends on a multiple of 4 bytes in the result. */
static int is_in_words(const Job *job)
{
    uint64_t units = !job->lengths;
    for (Py_ssize_t i = 0; job->lengths && i < job->count; i++)
        units |= job->lengths[i] | (job->targets ? job->targets[i] : 0);
    return ((uintptr_t)job->out | units * job->unit) % 4 == 0;
}

/* Where a chunk's frame starts, or the one before it ends. Nothing has checked it yet. */
INLINED int64_t frame_start(const Slot *slot, int64_t chunk)
{
    return (int64_t)load_bytes(slot->data + slot->directory + 4 * chunk, 4);
}

/* The packed slot of range `i`, with the range's first and last byte; NULL if there is none. */
INLINED const Slot *packed_range(const Table *table, const Job *job, Py_ssize_t i, uint64_t *first,
                                 uint64_t *last)
{
    const Slot *slot = i < job->count ? slot_at(table, job->parts[i]) : NULL;
    if (!slot || !slot->chunk_shift)
        return NULL;
    *first = (uint64_t)job->starts[i] * job->unit;
    *last = *first + (uint64_t)(job->lengths ? job->lengths[i] : 1) * job->unit - 1;
    return *first <= *last && *last < (uint64_t)slot->size ? slot : NULL;
}

/* About where a byte is coded, if its frame is long. Otherwise `otherwise` chunks on. */
INLINED int64_t coded_near(const Slot *slot, int64_t byte, int otherwise)
{
    int64_t chunk = byte >> slot->chunk_shift, start = frame_start(slot, chunk);
    int64_t stored = frame_start(slot, chunk + 1) - start, within = byte - (chunk << slot->chunk_shift);
    return start + (stored > SHORT_FRAME ? stored * within >> slot->chunk_shift : stored * otherwise);
}

/* A range waits for its entry of the directory, and only then for its frames. */
INLINED void prefetch_frames(const Table *table, const Job *job, Py_ssize_t i)
{
    uint64_t first, last;
    const Slot *slot = packed_range(table, job, i + 3 * PACKED_AHEAD, &first, &last);
    if (slot)
        __builtin_prefetch(slot->data + slot->directory + 4 * (first >> slot->chunk_shift));
    if (!(slot = packed_range(table, job, i + PACKED_AHEAD, &first, &last)))
        return;
    uintptr_t data = (uintptr_t)slot->data, at = data + coded_near(slot, first, 0);
    uintptr_t stop = data + coded_near(slot, last, 1) + CACHE_LINE;
    __builtin_prefetch((const void *)(data + frame_start(slot, first >> slot->chunk_shift)));
    for (int lines = 0; at < stop && lines < PREFETCH_BYTES / CACHE_LINE; at += CACHE_LINE, lines++)
        __builtin_prefetch((const void *)at);
}

static int unpack_range(const Slot *slot, int64_t start, int64_t length, uint8_t *out,
                        Decoder *decode)
{
    int shift = slot->chunk_shift;
    int64_t chunk = start >> shift, last = (start + length - 1) >> shift;
    if (slot->checked && !is_sound(slot, slot->directory + 4 * chunk, 4 * (last - chunk + 2)))
        return DAMAGED;
    for (int64_t at = frame_start(slot, chunk), end; chunk <= last; chunk++, at = end) {
        end = frame_start(slot, chunk + 1);
        if (at >= end || end > slot->length - SLACK)
            return OUTSIDE;
        if (slot->checked && !is_sound(slot, at, end - at))
            return DAMAGED;
        int64_t first = chunk << shift, left = slot->size - first, from = start - first;
        int64_t size = left < 1 << shift ? left : 1 << shift;
        int64_t count = length < size - from ? length : size - from;
        if (out && !decode(slot->data + at, end - at, size, from, from + count, out))
            return OUTSIDE;
        out += out ? count : 0;
        start += count;
        length -= count;
    }
    return COPIED;
}

/* While they are in the cache, which a later pass over the whole result would not find them in. */
VECTORISED static int reaches(const uint8_t *numbers, int64_t length, int64_t limit)
{
    uint32_t most = 0;
    for (int64_t i = 0; i < length / 4; i++) {
        uint32_t number;
        memcpy(&number, numbers + 4 * i, 4);
        most = number > most ? number : most;
    }
    return most >= limit;
}

/* Inlined into each case of copy_plain, so that a constant `unit` makes memcpy a single move. */
INLINED int copy_ranges(const Table *table, Job *job, const int64_t *lengths, int64_t unit,
                        Decoder *decode)
{
    int64_t next = 0, typical = lengths && job->count ? job->room / job->count : unit;
    int64_t ahead = PREFETCH_DISTANCE / (typical > 0 ? typical : 1);
    ahead = ahead < NEAREST_ROW ? NEAREST_ROW : ahead > FURTHEST_ROW ? FURTHEST_ROW : ahead;
    int streams = job->room >= WORTH_STREAMING && typical >= SHORTEST_STREAMED &&
                  typical <= PREFETCH_BYTES && is_in_words(job);
    for (Py_ssize_t i = 0; i < job->count; i++) {
        if (typical >= WIDE_ROW && !decode)
            prefetch_ends(table, job, lengths, unit, i + 3 * ahead);
        int64_t part = job->parts[i], start, length = unit, target = next;
        if ((lengths && __builtin_mul_overflow(lengths[i], unit, &length)) || length < 0 ||
            (job->targets && __builtin_mul_overflow(job->targets[i], unit, &target)) ||
            part >= table->count)
            return OUTSIDE;
        if (job->out) {
            if (target < 0 || length > job->room - target)
                return OUTSIDE;
            next = target + length;
        }
        if (part < 0 || !length)
            continue;
        const Slot *slot = slot_at(table, part);
        if (!slot) {
            job->skipped++;
            continue;
        }
        if (__builtin_mul_overflow(job->starts[i], unit, &start) || start < 0 ||
            length > slot->size - start)
            return OUTSIDE;
        if (slot->chunk_shift && !decode)
            return PACKED;
        if (decode)
            prefetch_frames(table, job, i);
        if (decode && slot->chunk_shift) {
            int outcome = unpack_range(slot, start, length, job->out ? job->out + target : NULL, decode);
            job->failed = i;
            if (outcome != COPIED)
                return outcome;
            if (job->limit && job->out && reaches(job->out + target, length, job->limit))
                return OUTSIDE;
            continue;
        }
        if (slot->checked && !is_checked(slot, start, length)) {
            check_ahead(table, job, i, slot->block_shift);
            job->failed = i;
            if (!is_sound(slot, start, length))
                return DAMAGED;
        }
        if (!job->out)
            continue;
        if (lengths && job->limit && reaches(slot->data + start, length, job->limit))
            return OUTSIDE;
        Lines coming = lines_of(table, job, lengths, unit, i + ahead);
        if (streams)
            stream_and_prefetch(job->out + target, slot->data + start, length, coming);
        else
            copy_and_prefetch(job->out + target, slot->data + start, length, coming);
    }
    return COPIED;
}

VECTORISED static int copy_plain(const Table *table, Job *job)
{
    if (job->lengths)
        return copy_ranges(table, job, job->lengths, job->unit, NULL);
    switch (job->unit) {
    case 1: return copy_ranges(table, job, NULL, 1, NULL);
    case 4: return copy_ranges(table, job, NULL, 4, NULL);
    case 8: return copy_ranges(table, job, NULL, 8, NULL);
    default: return copy_ranges(table, job, NULL, job->unit, NULL);
    }
}

static int run_job(const Table *table, Job *job)
{
    /* Another thread may attach the first packed slot meanwhile. */
    int outcome = __atomic_load_n(&table->has_packed, __ATOMIC_RELAXED) ? PACKED : copy_plain(table, job);
    if (outcome != PACKED)
        return outcome;
    job->skipped = 0;
    return copy_ranges(table, job, job->lengths, job->unit, frame_decoder());
}

enum { PARTS, STARTS, LENGTHS, TARGETS, ARRAYS };

static int borrow_ranges(PyObject **objects, Ints *a, long long unit)
{
    for (int i = 0; i < ARRAYS; i++) {
        if (i >= LENGTHS && objects[i] == Py_None)
            continue;
        if (borrow_ints(objects[i], a + i, 0) < 0)
            return -1;
        if (a[i].count != a[PARTS].count || unit < 0) {
            PyErr_SetString(PyExc_ValueError, "the lengths do not agree, or the unit is negative");
            return -1;
        }
    }
    return 0;
}

static PyObject *table_copy(PyObject *self, PyObject *args)
{
    PyObject *objects[ARRAYS] = {NULL, NULL, NULL, Py_None}, *out_object, *result = NULL;
    Ints a[ARRAYS] = {0};
    Py_buffer out = {0};
    long long unit, limit = 0;
    if (!PyArg_ParseTuple(args, "OOOLO|OL", objects + PARTS, objects + STARTS, objects + LENGTHS,
                          &unit, &out_object, objects + TARGETS, &limit))
        return NULL;
    if (borrow_ranges(objects, a, unit) < 0)
        goto done;
    if (out_object != Py_None && PyObject_GetBuffer(out_object, &out, PyBUF_WRITABLE) < 0)
        goto done;
    Job job = {a[PARTS].at, a[STARTS].at, a[LENGTHS].at, a[TARGETS].at, a[PARTS].count,
               .unit = unit, .room = out.len, .limit = a[LENGTHS].at ? limit : 0, .out = out.buf};
    /* Winning the GIL back can take milliseconds, which a small copy is not worth. */
    PyThreadState *saved = !out.obj || out.len >= BYTES_WORTH_RELEASING ? PyEval_SaveThread() : NULL;
    int outcome = run_job((Table *)self, &job);
    end_streaming();
    if (saved)
        PyEval_RestoreThread(saved);
    if (outcome == OUTSIDE)
        PyErr_SetString(PyExc_IndexError, "a range lies outside its buffer");
    else
        result = PyLong_FromSsize_t(outcome == DAMAGED ? -1 - job.failed : job.skipped);
done:
    for (int i = 0; i < ARRAYS; i++)
        release_ints(a + i);
    if (out.obj)
        PyBuffer_Release(&out);
    return result;
}

static void will_need(const uint8_t *start, int64_t length, uintptr_t page)
{
    uintptr_t stop = (uintptr_t)start + length;
    for (uintptr_t at = (uintptr_t)start & ~(page - 1); at < stop; at += LONGEST_ADVICE)
        posix_madvise((void *)at, stop - at < LONGEST_ADVICE ? stop - at : LONGEST_ADVICE,
                      POSIX_MADV_WILLNEED);
}

/* For a packed range, either its `entries` of the directory, or else the frames that they name. */
static void advise_ranges(const Table *table, const Ints *a, int64_t unit, int entries)
{
    uintptr_t page = sysconf(_SC_PAGESIZE);
    const uint8_t *run = NULL;
    int64_t run_length = 0;
    for (Py_ssize_t i = 0; i < a[PARTS].count; i++) {
        const Slot *slot = slot_at(table, a[PARTS].at[i]);
        int64_t start, length = unit;
        if (!slot || __builtin_mul_overflow(a[STARTS].at[i], unit, &start) || start < 0 ||
            (a[LENGTHS].at && __builtin_mul_overflow(a[LENGTHS].at[i], unit, &length)) ||
            length <= 0 || length > slot->size - start || (entries && !slot->chunk_shift))
            continue;
        if (slot->chunk_shift) {
            int64_t first = start >> slot->chunk_shift;
            int64_t stop = ((start + length - 1) >> slot->chunk_shift) + 1;
            start = entries ? slot->directory + 4 * first : frame_start(slot, first);
            length = entries ? 4 * (stop + 1 - first) : frame_start(slot, stop) - start;
            if (length <= 0 || length > slot->length - start)
                continue;
            if (entries && slot->checked &&
                __atomic_load_n(slot->checked + (start >> slot->block_shift), __ATOMIC_RELAXED))
                continue;
        }
        /* Neighbouring rows go in one call, which the disk serves as one request. */
        uint64_t within = (uintptr_t)slot->data + start - (uintptr_t)run;
        if (run && within <= (uint64_t)run_length && run_length < LONGEST_ADVICE) {
            run_length = (int64_t)within + length > run_length ? (int64_t)within + length : run_length;
            continue;
        }
        if (run)
            will_need(run, run_length, page);
        run = slot->data + start;
        run_length = length;
        int64_t block = start >> slot->block_shift;
        if (slot->checked && !__atomic_load_n(slot->checked + block, __ATOMIC_RELAXED))
            will_need(slot->sums + block * 8, 8, page);
    }
    if (run)
        will_need(run, run_length, page);
}

static PyObject *table_advise(PyObject *self, PyObject *args)
{
    PyObject *objects[ARRAYS] = {NULL, NULL, NULL, Py_None}, *result = NULL;
    Ints a[ARRAYS] = {0};
    long long unit;
    if (!PyArg_ParseTuple(args, "OOOL", objects + PARTS, objects + STARTS, objects + LENGTHS, &unit))
        return NULL;
    if (borrow_ranges(objects, a, unit) == 0) {
        Py_BEGIN_ALLOW_THREADS
        if (__atomic_load_n(&((Table *)self)->has_packed, __ATOMIC_RELAXED))
            advise_ranges((Table *)self, a, unit, 1);
        advise_ranges((Table *)self, a, unit, 0);
        Py_END_ALLOW_THREADS
        result = Py_NewRef(Py_None);
    }
    for (int i = 0; i < ARRAYS; i++)
        release_ints(a + i);
    return result;
}

static PyObject *fill_slot(Table *table, PyObject *args, int is_packed)
{
    Py_ssize_t part;
    unsigned long long seed = 0;
    long long size = 0, directory = 0;
    int shift = 0, chunk_shift = 0;
    Slot *slot = PyMem_Calloc(1, sizeof *slot);
    if (!slot)
        return PyErr_NoMemory();
    Py_buffer *data = slot->views, *sums = slot->views + 1, *checked = slot->views + 2;
    if (is_packed ? !PyArg_ParseTuple(args, "nLiLy*|y*w*iK", &part, &size, &chunk_shift, &directory,
                                      data, sums, checked, &shift, &seed)
                  : !PyArg_ParseTuple(args, "ny*|y*w*iK", &part, data, sums, checked, &shift, &seed)) {
        PyMem_Free(slot);
        return NULL;
    }
    if (is_packed && (chunk_shift < SMALLEST_CHUNK_SHIFT || chunk_shift > LARGEST_CHUNK_SHIFT ||
                      size < 0 || size > INT32_MAX || directory < 0 ||
                      directory > data->len - 4 * (((size - 1) >> chunk_shift) + 2))) {
        free_slot(slot);
        PyErr_SetString(PyExc_IndexError, "a directory lies outside its buffer");
        return NULL;
    }
    int fits = part >= 0 && part < table->count && shift >= 0 && shift <= 40;
    if (fits && sums->obj) {
        int64_t blocks = data->len ? ((data->len - 1) >> shift) + 1 : 0;
        fits = checked->obj && checked->len == blocks && sums->len == blocks * 8;
    }
    if (!fits) {
        free_slot(slot);
        PyErr_SetString(PyExc_ValueError, "no such slot, or not one checksum and flag per block");
        return NULL;
    }
    slot->data = data->buf;
    slot->length = data->len;
    slot->sums = sums->buf;
    slot->checked = checked->buf;
    slot->block_shift = shift;
    slot->seed = seed;
    slot->chunk_shift = chunk_shift;
    slot->size = is_packed ? size : data->len;
    slot->directory = directory;
    if (is_packed)
        __atomic_store_n(&table->has_packed, 1, __ATOMIC_RELAXED);
    Slot *empty = NULL; /* Of threads that race here, the first stays. */
    if (!__atomic_compare_exchange_n(table->slots + part, &empty, slot, 0, __ATOMIC_RELEASE,
                                     __ATOMIC_RELAXED))
        free_slot(slot);
    Py_RETURN_NONE;
}

static PyObject *table_attach(PyObject *self, PyObject *args)
{
    return fill_slot((Table *)self, args, 0);
}

static PyObject *table_attach_packed(PyObject *self, PyObject *args)
{
    return fill_slot((Table *)self, args, 1);
}

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "n", &count))
        return NULL;
    Table *table = (Table *)PyType_GenericAlloc(type, 0);
    if (!table)
        return NULL;
    if (count < 0 || !(table->slots = PyMem_Calloc(count + (size_t)1, sizeof(Slot *)))) {
        Py_DECREF((PyObject *)table);
        return PyErr_NoMemory();
    }
    table->count = count;
    return (PyObject *)table;
}

static void table_dealloc(PyObject *self)
{
    Table *table = (Table *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);
    for (Py_ssize_t i = 0; i < table->count; i++)
        free_slot(table->slots[i]);
    PyMem_Free(table->slots);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"advise", table_advise, METH_VARARGS, NULL},
    {"attach", table_attach, METH_VARARGS, NULL},
    {"attach_packed", table_attach_packed, METH_VARARGS, NULL},
    {"copy", table_copy, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot type_slots[] = {
    {Py_tp_new, table_new},
    {Py_tp_dealloc, table_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec table_spec = {
    "tensorwell._kernel._native.Table", sizeof(Table), 0, Py_TPFLAGS_DEFAULT, type_slots,
};
