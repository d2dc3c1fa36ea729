// peer_drafts MODEL [DRAFT]: runs llama.cpp's own speculative driver on an MTP layer.
//
// Each line of input is STEPS CHAIN and the ids of a prompt. The answer is lines of a kind, a position
// and numbers, and then "end". The trunk's logits are `logits`, the scores of its routers `router` and
// of its indexers `indexer`. The draft layer's have `draft-` before them, and `chain` has its ids.
#include <speculative.h>

#include <algorithm>
#include <iostream>
#include <iterator>
#include <sstream>

struct Watch {
    std::string prefix;
    int position = -1;  // of the next batch's first row. Below 0, nothing is printed
};

static void print(const std::string &kind, int position, const float *values, int count) {
    printf("%s %d", kind.c_str(), position);
    for (int i = 0; i < count; i++) printf(" %.9g", values[i]);
    puts("");
}

static bool watch(ggml_tensor *tensor, bool ask, void *data) {
    Watch &state = *static_cast<Watch *>(data);
    const std::string name = tensor->name;
    const bool logits = name == "result_output";
    const bool router = name.find("ffn_moe_logits-") == 0 || name.find("ffn_moe_probs_biased-") == 0;
    const bool view = name.find(' ') != name.npos;
    if (ask) return state.position >= 0 && !view && (logits || router || name.find("indexer_score-") == 0);
    const char *kind = logits ? "logits" : router ? "router" : "indexer";
    for (int row = 0; row < tensor->ne[1]; row++) {
        const char *values = static_cast<char *>(tensor->data) + row * tensor->nb[1];
        print(state.prefix + kind, state.position + row, reinterpret_cast<const float *>(values), tensor->ne[0]);
    }
    if (logits) state.position += tensor->ne[1];
    return true;
}

static llama_context *open(llama_model *model, Watch &state, llama_context *target) {
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = 256;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.cb_eval = watch;
    settings.cb_eval_user_data = &state;
    settings.ctx_other = target;
    if (target) settings.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    llama_context *context = model ? llama_init_from_model(model, settings) : nullptr;
    if (!context) exit(1);
    return context;
}

int main(int argc, char **argv) {
    llama_backend_init();
    llama_model_params loading = llama_model_default_params();
    loading.load_mtp = true;
    llama_model *model = llama_model_load_from_file(argv[1], loading);
    Watch trunk, layer{"draft-"};
    llama_context *target = open(model, trunk, nullptr);
    llama_context *drafter = open(argc > 2 ? llama_model_load_from_file(argv[2], loading) : model, layer, target);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

    for (std::string line; getline(std::cin, line);) {
        common_params_speculative settings;
        std::istringstream words(line);
        int steps;
        words >> steps >> settings.draft.n_max;
        llama_tokens known(std::istream_iterator<int>(words), {});
        settings.types = {COMMON_SPECULATIVE_TYPE_DRAFT_MTP};
        settings.draft.ctx_tgt = target;
        settings.draft.ctx_dft = drafter;
        settings.draft.p_min = 0;
        settings.draft.backend_sampling = false;
        llama_memory_clear(llama_get_memory(target), true);
        llama_memory_clear(llama_get_memory(drafter), true);
        common_speculative_ptr driver(common_speculative_init(settings, 1));

        // The trunk reads only true tokens, so its recurrent state never has to go back.
        for (int step = 0, read = 0; step < steps; step++) {
            common_batch batch(target);
            trunk.position = read;
            for (; read < int(known.size()); read++) batch.add(known[read], read, 0, true);
            if (llama_process(target, LLAMA_PROCESS_TYPE_DECODE, batch.get())) return 1;
            const float *logits = llama_get_logits_ith(target, -1);
            const llama_token next = std::max_element(logits, logits + vocabulary) - logits;
            if (!common_speculative_process(driver.get(), batch)) return 1;
            if (step == 0) common_speculative_begin(driver.get(), 0, known);

            llama_tokens chain;
            common_speculative_get_draft_params(driver.get(), 0) = {true, -1, read, next, &known, &chain};
            layer.position = read;
            common_speculative_draft(driver.get());
            layer.position = -1;
            if (!llama_memory_seq_rm(llama_get_memory(drafter), 0, read, -1)) return 1;
            print("chain", read, std::vector<float>(chain.begin(), chain.end()).data(), chain.size());
            known.push_back(next);
        }
        puts("end");
        fflush(stdout);
    }
}
