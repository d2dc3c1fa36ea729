"""Runs the slow steps of opening a model, each on a thread.

Imports are among them: they happen here, late, so that `import strata` stays cheap for workers and the
caller's loop never waits for one.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from strata._errors import ModelError, OptionError
from strata._model import LoadProgress
from strata._options import EngineOptions
from strata._tasks import in_thread
from strata.worker.launch import ModelFiles

if TYPE_CHECKING:
    from strata.engine.requests.text import TextProcessor
    from strata.engine.scheduling.draft_vocabulary import DraftVocabulary
    from strata.images.processors import ImageProcessor
    from strata.weights.gguf_files.fingerprint import Fingerprint
    from strata.weights.gguf_files.model_file import ModelFile

logger = logging.getLogger(__name__)

_MAX_TEMPLATE_CHARACTERS = 1_000_000
_UNWIND_SECONDS = 2.0  # for an abandoned download or conversion to remove its partial files


@dataclass(frozen=True)
class ResolvedModel:
    """A model whose files are on this machine, and whose header Strata has read and can run."""

    file: "ModelFile"
    fingerprint: "Fingerprint"  # of all its files, with the draft layer's and the vision tower's
    ple_path: Path | None
    draft_path: Path | None  # the file that has the draft layer
    mmproj_path: Path | None
    image_processor: "ImageProcessor | None"  # if it has a vision tower
    chat_template: str | None  # if the user gave one
    name: str
    vocab_size: int
    trained_context: int  # with rope scaling
    expert_shape: tuple[int, int]  # layers that have experts, and experts in each
    layer_bytes: tuple[int, ...]  # of weights. The first and the last include what lies before and after them

    @property
    def files(self) -> ModelFiles:
        """The paths as a worker is told them."""
        return ModelFiles(
            path=str(self.file.path),
            draft_path=None if self.draft_path is None else str(self.draft_path),
            mmproj_path=None if self.mmproj_path is None else str(self.mmproj_path),
            ple_path=None if self.ple_path is None else str(self.ple_path),
        )


class _AbandonedError(Exception):
    """Raised in the loading thread once nobody waits for it."""


async def resolve_model(options: EngineOptions, hollow: Path | None = None) -> ResolvedModel:
    """Downloads and converts the model if need be, and checks its header. Cancelling stops the download.

    Given the folder `hollow`, files that are not cached are put there instead, without their weights.
    """
    loop = asyncio.get_running_loop()
    updates: asyncio.Queue[LoadProgress | None] = asyncio.Queue()
    abandoned = threading.Event()

    def progress(phase: str, done: int, total: int) -> None:
        if abandoned.is_set():
            raise _AbandonedError
        loop.call_soon_threadsafe(updates.put_nowait, LoadProgress(stage=phase, done=done, total=total))

    work = asyncio.create_task(in_thread(lambda: _resolve_model(options, progress, hollow)))
    work.add_done_callback(lambda _: updates.put_nowait(None))
    try:
        while (update := await updates.get()) is not None:
            if options.on_progress is not None:
                options.on_progress(update)
        return work.result()
    finally:
        abandoned.set()
        try:
            with anyio.CancelScope(shield=True):
                await asyncio.wait([work], timeout=_UNWIND_SECONDS)
        finally:
            work.cancel()


async def build_text(model: ResolvedModel) -> "TextProcessor":
    """Builds the model's tokenizer and chat template."""

    def build() -> "TextProcessor":
        from strata.engine.requests.text import TextProcessor

        return TextProcessor(model.file, model.vocab_size, model.image_processor, model.chat_template)

    return await in_thread(build)


async def build_draft_vocabulary(
    model: ResolvedModel, text: "TextProcessor", size: int
) -> "DraftVocabulary | None":
    """Sorts the model's tokens by language, if its draft layer chooses among `size` of them."""

    def build() -> "DraftVocabulary":
        from strata.engine.scheduling.draft_vocabulary import DraftVocabulary, token_groups

        return DraftVocabulary(token_groups(map(text.piece, range(model.vocab_size))), size)

    return await in_thread(build) if size else None


def _resolve_model(
    options: EngineOptions, progress: Callable[[str, int, int], None], hollow: Path | None
) -> ResolvedModel:
    from strata.chat.tokenizer import check_tokenizer
    from strata.devices import parse_devices
    from strata.engine.opening.mmproj import find_mmproj
    from strata.models.architecture import trunk_experts
    from strata.models.reader import Settings
    from strata.models.registry import describe
    from strata.weights.gguf_files.added_settings import with_added_settings
    from strata.weights.gguf_files.model_file import fingerprint_of, open_model
    from strata.weights.hub.resolve import local_path, resolve, shown_name

    ple_gguf = options.ple_gguf
    parse_devices(options.device)  # a misspelling should not cost a download
    chat_template = (
        None if options.chat_template_file is None else _read_template(local_path(options.chat_template_file))
    )
    ple_path = None if ple_gguf is None else _for_workers(local_path(ple_gguf))
    path = _for_workers(resolve(options.model, progress=progress, hollow=hollow))
    file = with_added_settings(open_model(path, ple_path))
    check_tokenizer(file)
    draft = _find_draft(options, file, progress, hollow)
    mmproj = find_mmproj(options, file, progress, hollow)
    settings = Settings(
        rope_scaling=options.rope_scaling,
        rope_scale=options.rope_scale,
        draft=draft,
        mmproj=mmproj,
        image_tokens=options.image_tokens,
    )
    architecture = describe(file, settings)
    routed = list(trunk_experts(architecture).values())
    return ResolvedModel(
        file=file,
        fingerprint=fingerprint_of(*filter(None, (file, draft, mmproj))),
        ple_path=ple_path,
        draft_path=draft.path if draft else None,
        mmproj_path=_for_workers(mmproj.path) if mmproj else None,
        image_processor=architecture.tower.processor if architecture.tower else None,
        chat_template=chat_template,
        name=options.alias or shown_name(options.model, file),
        vocab_size=architecture.vocab_size,
        trained_context=architecture.trained_context,
        expert_shape=(len(routed), routed[0].count if routed else 0),
        layer_bytes=_layer_bytes(file, architecture.layer_count),
    )


def _read_template(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            source = file.read(_MAX_TEMPLATE_CHARACTERS + 1)
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise OptionError(
            f"cannot read the chat template {path}: {reason}; name a Jinja file in UTF-8"
        ) from None
    if len(source) > _MAX_TEMPLATE_CHARACTERS or "messages" not in source:
        raise OptionError(
            f"{path} is no chat template, which shows `messages` in at most {_MAX_TEMPLATE_CHARACTERS:,} "
            "characters; name a Jinja file"
        )
    return source


def _find_draft(
    options: EngineOptions, file: "ModelFile", progress: Callable[[str, int, int], None], hollow: Path | None
) -> "ModelFile | None":
    """Returns the file with the draft layer: the one named, the model's own, a published one, or None."""
    from strata.models.reader import Settings
    from strata.models.registry import describe, has_draft_layer
    from strata.weights.draft_layers.draft_file import published_draft, resolve_draft
    from strata.weights.gguf_files.model_file import open_model

    if options.mtp is False or not options.verifies_drafts:
        return None
    if options.mtp is not True:
        return open_model(_for_workers(resolve_draft(options.mtp, file, progress)))
    try:
        if has_draft_layer(file):
            draft = file
        elif path := published_draft(options.model, progress, hollow):
            draft = open_model(_for_workers(path))
        else:
            return None
        # Nobody asked for it, so it must not keep the model from running.
        describe(file, Settings(draft=draft))
    except ModelError as error:
        logger.warning("drafts will come from repeated text alone: %s", error)
        return None
    return draft


def _layer_bytes(file: "ModelFile", layers: int) -> tuple[int, ...]:
    """Returns each layer's bytes of weights, with the embedding in the first and the output in the last."""
    sizes = [0] * layers
    for name, tensor in file.tensors.items():
        stem, _, rest = name.partition(".")
        if stem == "token_embd":
            sizes[0] += tensor.nbytes
        elif stem == "output":
            sizes[-1] += tensor.nbytes
        elif stem == "blk" and (layer := int(rest.partition(".")[0])) < layers:
            sizes[layer] += tensor.nbytes
    return tuple(sizes)


def _for_workers(path: Path) -> Path:
    """Returns the absolute path, which a later worker finds even if the working directory has changed."""
    path = path.absolute()
    try:
        str(path).encode()  # as the message to the worker will
    except UnicodeEncodeError:
        raise ModelError(f"the path {str(path)!a} is not valid UTF-8; rename it") from None
    return path
