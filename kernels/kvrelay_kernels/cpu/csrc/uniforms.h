/* Sampling's random numbers: BLAKE2b (RFC 7693) with an 8-byte digest, one hash in each lane. */
#pragma once

typedef uint64_t words __attribute__((vector_size(4 * LANES)));
enum { HASHES = LANES / 2, KEY_WORDS = 3 };

INLINE words rotate_right(words x, int bits) { return x >> bits | x << (64 - bits); }

/* Half of the RFC's function G. */
INLINE void mix_words(words *v, int a, int b, int c, int d, words message, int first, int second) {
    v[a] += v[b] + message;
    v[d] = rotate_right(v[d] ^ v[a], first);
    v[c] += v[d];
    v[b] = rotate_right(v[b] ^ v[c], second);
}

INLINE words blake2b(const words message[16]) {
    static const uint64_t initial[8] = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                                        0xa54ff53a5f1d36f1, 0x510e527fade682d1, 0x9b05688c2b3e6c1f,
                                        0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};
    /* The order in which each round takes the message's words, as hex digits from the left. */
    static const uint64_t orders[10] = {0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194,
                                        0x7931dcbe265a40f8, 0x905724afe1bc683d, 0x2c6a0b834d75fe19,
                                        0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5,
                                        0xa2847615fb9e3cd0};
    words v[16];
    UNROLLED (i, 16) v[i] = (words){0} + initial[i % 8];
    const words first = v[0] ^= 0x01010008; /* Sequential mode, no key, 8 bytes of digest. */
    v[12] ^= 8 * KEY_WORDS;
    v[14] = ~v[14]; /* This is the last block. */
    for (int round = 0; round < 12; round++)
        UNROLLED (i, 8) { /* Four columns, then four diagonals. */
            const int a = i % 4, shift = i / 4, order = orders[round % 10] >> (56 - 8 * i) & 255;
            const int b = 4 + (a + shift) % 4, c = 8 + (a + 2 * shift) % 4,
                      d = 12 + (a + 3 * shift) % 4;
            mix_words(v, a, b, c, d, message[order >> 4], 32, 24);
            mix_words(v, a, b, c, d, message[order & 15], 16, 63);
        }
    return first ^ v[0] ^ v[8];
}

KERNEL void uniforms(const uint64_t *keys, double *out, int64_t count) {
    words message[16] = {0};
    for (int64_t first = 0; first < count; first += HASHES) {
        const int64_t lanes = smaller_of(HASHES, count - first);
        for (int word = 0; word < KEY_WORDS; word++)
            memcpy(message + word, keys + word * count + first, lanes * sizeof *keys);
        const words digests = blake2b(message);
        for (int lane = 0; lane < lanes; lane++)
            out[first + lane] = (int64_t)(digests[lane] >> 11) * 0x1p-53;
    }
}
