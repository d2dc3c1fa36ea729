// Times llama.cpp's vision tower on one image, from normalised pixels in RAM to rows in RAM.
//
//     tower_timer MMPROJ PIXELS WIDTH HEIGHT THREADS REPEATS ROWS VOCABULARY
//
// PIXELS is a file of 8-bit RGB. It prints the seconds of each repeat on a line, and writes the float32 rows,
// of Flash-Next's width, to the file ROWS. VOCABULARY is a GGUF that has a tokenizer. tower.py
// drives it, and docs/performance.md says how to build it.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "mtmd.h"

constexpr int ROW_WIDTH = 2560, TOKEN_PIXELS = 32 * 32;

[[noreturn]] static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

int main(int argc, char **argv) {
    if (argc != 9) fail("usage: tower_timer MMPROJ PIXELS WIDTH HEIGHT THREADS REPEATS ROWS VOCABULARY");
    const int width = atoi(argv[3]), height = atoi(argv[4]), tokens = width * height / TOKEN_PIXELS;
    auto warnings_only = [](ggml_log_level level, const char *text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR || level == GGML_LOG_LEVEL_WARN) fputs(text, stderr);
    };
    mtmd_log_set(warnings_only, nullptr);
    llama_log_set(warnings_only, nullptr);
    auto vocabulary = llama_model_default_params();
    vocabulary.vocab_only = true;
    auto options = mtmd_context_params_default();
    options.n_threads = atoi(argv[5]);
    options.print_timings = options.warmup = false;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    options.image_min_tokens = options.image_max_tokens = tokens;
    mtmd_context *context = mtmd_init_from_file(argv[1], llama_model_load_from_file(argv[8], vocabulary), options);
    if (!context) fail("llama.cpp cannot load the mmproj");

    std::vector<unsigned char> pixels(3 * width * height);
    std::ifstream(argv[2], std::ios::binary).read(reinterpret_cast<char *>(pixels.data()), pixels.size());
    const mtmd_input_part image = {nullptr, mtmd_bitmap_init(width, height, pixels.data())}, *parts = &image;
    mtmd_input_chunks *chunks = mtmd_input_chunks_init();
    if (mtmd_tokenize_from_parts(context, chunks, &parts, 1, false)) fail("llama.cpp cannot read the image");

    const mtmd_input_chunk *chunk = mtmd_input_chunks_get(chunks, 1);  // between the image's two markers
    if (int(mtmd_input_chunk_get_n_tokens(chunk)) != tokens) fail("llama.cpp has scaled the image");
    for (int repeat = atoi(argv[6]); repeat; repeat--) {
        const auto began = std::chrono::steady_clock::now();
        if (mtmd_encode_chunk(context, chunk)) fail("mtmd_encode_chunk failed");
        printf("%f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
    }
    const char *rows = reinterpret_cast<const char *>(mtmd_get_output_embd(context));
    std::ofstream(argv[7], std::ios::binary).write(rows, sizeof(float) * ROW_WIDTH * tokens);
}
