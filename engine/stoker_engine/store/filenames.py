"""Chooses, from file names alone, a repository's GGUF files and a model's vision projector."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from stoker_engine.store.files import SPLIT_SUFFIX, split_names
from stoker_protocol.errors import ModelLoadError, ModelNotFoundError
from stoker_protocol.model_names import RepoName, is_gguf

_QUANT_LABEL = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|MXFP4\w*))(?=[-./]|$)", re.I
)
DEFAULT_IMPORT_QUANT = "Q8_0"
# A K-quant mixes several tensor types. These are its average bits per weight in Llama 3 8B.
K_QUANT_BITS = {
    "Q6_K": 6.6,
    "Q5_K_M": 5.7,
    "Q5_K_S": 5.6,
    "Q4_K_M": 4.9,
    "Q4_K_S": 4.7,
    "Q3_K_L": 4.3,
    "Q3_K_M": 4.0,
    "Q3_K_S": 3.7,
    "Q2_K": 3.2,
}
IMPORT_QUANTS = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", *K_QUANT_BITS, "F16", "BF16", "F32")
_PREFERRED_QUANTS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
_FALLBACK_BITS = "4567893210"
_PREFERRED_PROJECTOR_TYPES = ("F16", "FP16", "BF16", "F32", "Q8_0")
# llama.cpp matches these in lower case only, so `Qwen3.5-MTP-Q8_0.gguf` is a whole model.
_DRAFT_HEAD_KEYWORDS = ("mtp-", "dflash-", "eagle3-", "dspark-")
_GENERIC_WORDS = {"", "mmproj", "model", "ggml", "gguf", "text", "vision", "i1"}


def is_projector(filename: str) -> bool:
    return "mmproj" in filename.lower()


def choose_gguf(name: RepoName, filenames: list[str]) -> tuple[str | None, list[str]] | None:
    """The label and files of the model that a name selects, or None to import a checkpoint.

    The label is the `:QUANT` that names this model. It is None if another file has the same one.
    """
    models = _model_files(filenames)
    by_label: dict[str, str] = {}
    for each in models:
        by_label.setdefault(_label(each), each)

    def find(tag: str) -> str | None:
        # As in llama.cpp, a tag matches whole words: Q4_K_M finds UD-Q4_K_M, but F16 is not BF16.
        word = re.compile(rf"(?:^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE)
        return by_label.get(tag.upper()) or next(filter(word.search, models), None)

    if name.file:
        file = _named_file(name.repo, name.file, filenames)
    elif not models:
        others = list(filter(is_gguf, filenames))
        if others and not any(each.endswith(".safetensors") for each in filenames):
            raise ModelNotFoundError(
                f"{name.repo} has no model, only projectors, draft heads or importance matrices:"
                f" {', '.join(others)}. If one of these is a model, give its URL."
            )
        return None
    elif name.quant is None:
        fallback = by_label[min(by_label, key=_fallback_rank)]
        file = next(filter(None, map(find, _PREFERRED_QUANTS)), fallback)
    elif not (file := find(name.quant) or ""):
        raise ModelNotFoundError(
            f"{name.repo} has no {name.quant} file. It has: {', '.join(sorted(by_label))}",
            available=sorted(by_label),
        )
    files, label = split_names(file), _label(file)
    return label if by_label.get(label) in files else None, files


def offered_quants(filenames: list[str]) -> list[str]:
    """Each `:QUANT` that selects one of a repository's GGUF models."""
    labels = {_label(each) for each in _model_files(filenames)}
    return sorted(each for each in labels if RepoName.parse(f"owner/repo:{each}"))


def _fallback_rank(label: str) -> tuple[int, str]:
    """Rank four bits a weight first, then five to eight, then fewer, and unquantised files last."""
    found = re.match(r"(?:UD-)?(?:[IT]?Q|MXFP)(\d)", label)
    return _FALLBACK_BITS.index(found[1]) if found else len(_FALLBACK_BITS), label


def _named_file(repo: str, file: str, filenames: list[str]) -> str:
    if file not in filenames:
        available = sorted(filter(is_gguf, filenames))
        message = f"{repo} has no file {file}. Its GGUF files are: {', '.join(available) or 'none'}"
        raise ModelNotFoundError(message, available=available)
    if is_projector(file):
        raise ModelLoadError(
            f"{file} is a vision projector, not a model. Name the model, and its projector is"
            " downloaded with it."
        )
    return file


def _model_files(filenames: list[str]) -> list[str]:
    """The GGUF files that are models, with the shortest names first.

    That order makes a main model win over a draft model or a variant of the same quantisation.
    """
    files = [
        each
        for each in sorted(filenames, key=lambda each: (len(SPLIT_SUFFIX.sub("", each)), each))
        if is_gguf(each)
        and not is_projector(each)
        and not any(keyword in PurePosixPath(each).name for keyword in _DRAFT_HEAD_KEYWORDS)
    ]
    models = [each for each in files if "imatrix" not in PurePosixPath(each).name]
    # Some publishers put `imatrix` in the name of every model that was quantised with one.
    return models or [each for each in files if re.match(r"(UD-)?[IT]?Q\d", _label(each))]


def _label(file: str) -> str:
    """A file's quantisation, or its stem if its name gives none."""
    stem = SPLIT_SUFFIX.sub("", file)[: -len(".gguf")]
    return str((_QUANT_LABEL.findall(stem) or [stem.rpartition("/")[2]])[-1]).upper()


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
    return {_model_words(name) for name in _model_files(filenames)}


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
