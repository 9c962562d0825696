"""Chooses, from file names alone, a repository's GGUF files and a model's vision projector."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from stoker_engine.store.files import SPLIT_SUFFIX, split_names
from stoker_protocol.errors import ModelNotFoundError
from stoker_protocol.model_names import RepoName, is_gguf

_QUANT_LABEL = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|MXFP4\w*))(?=[-./]|$)", re.I
)
DEFAULT_IMPORT_QUANT = "Q8_0"
_PREFERRED_QUANTS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
_PREFERRED_PROJECTOR_TYPES = ("F16", "FP16", "BF16", "F32", "Q8_0")
_GENERIC_WORDS = {"", "mmproj", "model", "ggml", "gguf", "text", "vision", "i1"}


def is_projector(filename: str) -> bool:
    return "mmproj" in filename.lower()


def choose_gguf(name: RepoName, filenames: list[str]) -> tuple[str, list[str]] | None:
    """The quantisation and files to fetch, or None if the repository has no GGUF model."""
    models: dict[str, list[str]] = {}
    # Shorter names come first, so that the main model wins over a draft model of the same type.
    for file in sorted(filenames, key=lambda each: (len(SPLIT_SUFFIX.sub("", each)), each)):
        if is_gguf(file) and not is_projector(file):
            stem = SPLIT_SUFFIX.sub("", file)[: -len(".gguf")]
            label = (_QUANT_LABEL.findall(stem) or [stem.rpartition("/")[2]])[-1]
            models.setdefault(label.upper(), split_names(file))
    if not models:
        return None
    if name.quant is None:
        quant = next((each for each in _PREFERRED_QUANTS if each in models), min(models))
    elif (quant := name.quant.upper()) not in models:
        raise ModelNotFoundError(
            f"{name.repo} has no {name.quant} file. It has: {', '.join(sorted(models))}",
            available=sorted(models),
        )
    return quant, models[quant]


def imported_projector_path(model: Path) -> Path:
    """The path at which the importer writes a model's projector."""
    return model.with_name(f"mmproj-{model.name}")


def find_local_projector(model: Path) -> Path | None:
    """Find a model's projector in its folder, which may also hold unrelated models."""
    try:
        names = [each.name for each in model.parent.iterdir() if not each.name.startswith(".")]
    except OSError:  # A folder's permissions can allow opening its files but not listing them.
        return None
    model_words = _model_words(model.name)
    is_only_model = _distinct_models(names) == {model_words}
    if model_words and imported_projector_path(model).name in names:
        return imported_projector_path(model)
    chosen = _best_projector(
        name
        for name in _projectors(names)
        if (model_words and _model_words(name) == model_words)
        or (is_only_model and _could_belong_to(name, model_words))
    )
    return model.with_name(chosen) if chosen else None


def find_repository_projector(model: str, filenames: list[str]) -> str | None:
    """Find a model's projector in its repository.

    A repository's files were published together, so the match is looser than in a local folder.
    """
    model_words, projectors = _model_words(model), _projectors(filenames)
    matching = [name for name in projectors if _could_belong_to(name, model_words)]
    is_only_model = _distinct_models(filenames) == {model_words}
    return _best_projector(matching or (projectors if is_only_model else []))


def _model_words(filename: str) -> tuple[str, ...]:
    """The words of a file name that identify the model. `mmproj-model-f16.gguf` has none."""
    stem = _QUANT_LABEL.sub("", PurePosixPath(SPLIT_SUFFIX.sub("", filename)).stem)
    return tuple(word for word in re.split(r"[\W_]+", stem.lower()) if word not in _GENERIC_WORDS)


def _could_belong_to(projector: str, model_words: tuple[str, ...]) -> bool:
    """Whether the words in a projector's name are a prefix of the model's."""
    words = _model_words(projector)
    return words == model_words[: len(words)]


def _distinct_models(filenames: list[str]) -> set[tuple[str, ...]]:
    return {_model_words(name) for name in filenames if is_gguf(name) and not is_projector(name)}


def _projectors(filenames: list[str]) -> list[str]:
    return [name for name in filenames if is_gguf(name) and is_projector(name)]


def _best_projector(projectors: Iterable[str]) -> str | None:
    """Choose the projector with the most specific name, and then the preferred type."""

    def rank(name: str) -> tuple[int, int, str]:
        labels = {label.upper() for label in _QUANT_LABEL.findall(name)}
        precision = next(
            (i for i, each in enumerate(_PREFERRED_PROJECTOR_TYPES) if each in labels),
            len(_PREFERRED_PROJECTOR_TYPES),
        )
        return -len(_model_words(name)), precision, name

    return min(projectors, key=rank, default=None)
