// Times llama.cpp in ways that llama-bench cannot: behind its GPU expert cache, and on a growing conversation.
//
//     llama_timer MODEL vram|ram
//
// The last word says where the experts lie. It then obeys one line of its input at a time, and answers each
// with the seconds that it took. llama_timer.py drives it, and docs/performance.md says how to build it.
//
//     context TOKENS SEQUENCES CHUNK THREADS CACHE_MIB CPU_SHARE    replaces the context
//     feed SEQUENCE COUNT                                           appends random tokens at once
//     decode SEQUENCE COUNT                                         appends them one at a time
//     clear SEQUENCE
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <random>
#include <string>

#include "ggml-backend.h"
#include "llama.h"

[[noreturn]] static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static llama_model *load(const char *path, bool experts_in_ram) {
    static const llama_model_tensor_buft_override in_ram[] = {
        {"\\.ffn_(up|down|gate|gate_up)_exps", ggml_backend_cpu_buffer_type()},
        {nullptr, nullptr},
    };
    auto options = llama_model_default_params();
    options.n_gpu_layers = 99;
    if (experts_in_ram) {
        options.tensor_buft_overrides = in_ram;
        options.load_mode = LLAMA_LOAD_MODE_NONE;  // pinned rather than mapped, which is faster
    }
    llama_model *model = llama_model_load_from_file(path, options);
    if (!model) fail("llama.cpp cannot load the model");
    return model;
}

static llama_context *read_context(llama_model *model) {
    auto options = llama_context_default_params();
    size_t tokens, cache_mib;
    std::cin >> tokens >> options.n_seq_max >> options.n_ubatch >> options.n_threads >> cache_mib >>
        options.moe_cache_cpu_share;
    options.n_ctx = tokens * options.n_seq_max;
    options.n_batch = options.n_ubatch;
    options.n_threads_batch = options.n_threads;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    options.moe_cache_size = cache_mib << 20;
    llama_context *context = llama_init_from_model(model, options);
    if (!context) fail("llama.cpp cannot make a context; try a smaller cache");
    return context;
}

// Appends random tokens to a sequence, and returns once the last one's logits are there.
static void feed(llama_context *context, int sequence, int count) {
    static std::mt19937 random(0);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    const int chunk = std::min<int>(count, llama_n_batch(context));
    int position = llama_memory_seq_pos_max(llama_get_memory(context), sequence) + 1;
    llama_batch batch = llama_batch_init(chunk, 0, 1);
    for (; count; count -= batch.n_tokens) {
        batch.n_tokens = std::min(count, chunk);
        for (int row = 0; row < batch.n_tokens; row++) {
            batch.token[row] = random() % vocabulary;
            batch.pos[row] = position++;
            batch.n_seq_id[row] = 1;
            batch.seq_id[row][0] = sequence;
            batch.logits[row] = row == count - 1;
        }
        if (llama_decode(context, batch)) fail("llama_decode failed");
    }
    llama_synchronize(context);
    llama_batch_free(batch);
}

int main(int argc, char **argv) {
    if (argc != 3) fail("usage: llama_timer MODEL vram|ram");
    auto errors_only = [](ggml_log_level level, const char *text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    };
    llama_log_set(errors_only, nullptr);
    llama_backend_init();
    llama_model *model = load(argv[1], std::string(argv[2]) == "ram");
    llama_context *context = nullptr;
    std::cout << 0 << std::endl;
    for (std::string command; std::cin >> command;) {
        const auto began = std::chrono::steady_clock::now();
        int sequence, count;
        if (command == "context") {
            llama_free(context);
            context = read_context(model);
        } else if (command == "feed" && std::cin >> sequence >> count) {
            feed(context, sequence, count);
        } else if (command == "decode" && std::cin >> sequence >> count) {
            while (count--) feed(context, sequence, 1);
        } else if (command == "clear" && std::cin >> sequence) {
            llama_memory_seq_rm(llama_get_memory(context), sequence, -1, -1);
        } else {
            fail("unknown command");
        }
        std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count() << std::endl;
    }
}
