// Words 0-31: low bits. Words 32-47: high bits. Words 48-51: sixteen signed scales. Lone factor.
#define TWO_SCALES
#define CODE_BITS 6
#define BLOCK_SPANS 8
#define BLOCK_BYTES 210

INLINE Codes decode(Block block, uint span) {
    Codes c;
    EACH_WORD(i) {
        Word low = bits(word(block, span / 4 * 16 + span % 2 * 8 + i), span / 2 % 2 * 4, 4, 0);
        c.codes[i] = low | bits(word(block, 32 + span / 4 * 8 + i), span % 4 * 2, 2, 4);
    }
    UNROLL for (uint h = 0; h < 2; h++) {
        c.scale[h] = lone_half(block) * signed_byte(word(block, 48 + span / 2), span % 2 * 2 + h);
        c.offset[h] = 32 * c.scale[h];
    }
    return c;
}
