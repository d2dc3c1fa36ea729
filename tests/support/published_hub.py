"""Fills a mock hub with weightless copies of Flash-Next's published files, under their real names."""

from strata.weights.gguf_files.model_file import open_model
from strata.weights.gguf_files.types import BY_NAME
from strata.weights.gguf_files.writing import Output, write_gguf
from strata.weights.hub import names, published
from tests.support import hollow_files, vocabulary
from tests.support.mock_hub import LargeFile
from tools.bench import standin_draft, standin_tower

_IMAGE_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
_REAL_HEADER_BYTES = 11 << 20


def _add_tokenizer(writer):
    vocabulary.add_tokenizer(writer, hollow_files.VOCABULARY, _IMAGE_TOKENS)
    writer.add_description("x" * (_REAL_HEADER_BYTES // 2))  # since the real tokens are longer than ours


def write(folder, sizes=("Q2_0", "IQ2_XS", "IQ3_XXS", "IQ3_S")):
    """Returns the repositories for `MockHub`."""
    files = {}
    for size in sizes:
        (folder / size).mkdir()
        shards = hollow_files.write(folder / size, hollow_files.RELEASES[size], add_tokenizer=_add_tokenizer)
        repo, first = names.parse(published.hub_name(f"flash-next:{size}"))
        files |= {
            first.replace("00001-of", f"{n:05}-of"): LargeFile(path) for n, path in enumerate(shards, 1)
        }
    standin_draft.write(open_model(shards[0]), folder / "draft.gguf", "Q8_0", hollow=True)
    tower = standin_tower.header()
    keys = {
        key.removeprefix("clip."): value for key, value in tower.metadata.items() if key.startswith("clip.")
    }
    outputs = [Output(each.name, BY_NAME[each.type.name], each.shape, ()) for each in tower.tensors.values()]
    write_gguf(folder / "mmproj.gguf", "clip", keys, outputs, lambda done, total: None)
    draft_repo, draft = published.DRAFT
    return {
        repo: files | {"mmproj-BF16.gguf": LargeFile(folder / "mmproj.gguf")},
        draft_repo: {draft: LargeFile(folder / "draft.gguf")},
    }
