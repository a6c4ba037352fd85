/* The frames of a packed stream, which docs/format.md specifies. */
#ifndef TENSORWELL_FRAMES_H
#define TENSORWELL_FRAMES_H

#include "kernel.h"

/* A frame's first byte. Its lowest two bits are the logarithm of an element's width. */
enum { DIFFERENCES = 4, FLOATS = 8, RUNS = 16, EXCEPTIONS = 32, LEAD = 64, RAW = 128 };
enum {
    SMALLEST_CHUNK_SHIFT = 8,
    LARGEST_CHUNK_SHIFT = 12,
    LARGEST_CHUNK = 1 << LARGEST_CHUNK_SHIFT
};
enum { MOST_LISTED = 255, WIDEST_CODE = 32, WHOLE_WORD = 64 };
/* Zeros after the last frame, so that whole vectors can be loaded from anywhere in a frame. */
enum { SLACK = 32 };

INLINED uint64_t load_bytes(const uint8_t *at, int bytes)
{
    uint64_t value = 0;
    memcpy(&value, at, bytes);
    return value;
}

/* Writes the bytes from `from` to `to` of the `size` that a frame holds. 0 if it is malformed. */
typedef int Decoder(const uint8_t *frame, int64_t stored, int size, int from, int to, uint8_t *out);
Decoder *frame_decoder(void);

#endif
