// peer_logits MODEL BATCH OUTPUT ID...: writes llama.cpp's float32 logits after each id.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int size = atoi(argv[2]), count = argc - 4;
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = count;
    settings.n_threads = settings.n_threads_batch = sysconf(_SC_NPROCESSORS_ONLN);
    struct llama_context *context = llama_init_from_model(model, settings);
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    struct llama_batch batch = llama_batch_init(size, 0, 1);
    FILE *output = fopen(argv[3], "wb");
    for (int first = 0; first < count; first += size) {
        batch.n_tokens = count - first < size ? count - first : size;
        for (int i = 0; i < batch.n_tokens; i++) {
            batch.token[i] = atoi(argv[4 + first + i]);
            batch.pos[i] = first + i;
            batch.n_seq_id[i] = batch.logits[i] = 1;
            batch.seq_id[i][0] = 0;
        }
        if (llama_decode(context, batch)) return 1;
        for (int i = 0; i < batch.n_tokens; i++) fwrite(llama_get_logits_ith(context, i), 4, vocabulary, output);
    }
    return fclose(output);
}
