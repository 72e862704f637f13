/* As ../../checksum.py defines it. The compiler vectorises the loop for each backend. */
#pragma once

KERNEL uint64_t checksum(const char *block, int64_t bytes) {
    uint64_t sum = 0, key = 0;
    for (int64_t offset = 0; offset < bytes; offset += 8) {
        uint64_t word;
        memcpy(&word, block + offset, 8);
        word += key += 0x1E3779B97F4A7C15;
        word = (word ^ word >> 32) * 0x3F58476D1CE4E5B9;
        sum += word ^ word >> 32;
    }
    return sum;
}
