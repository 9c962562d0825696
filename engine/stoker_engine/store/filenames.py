"""Tells from their names which vision projector belongs to a model.

Picks the files of a repository that a model's name means.
"""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from stoker_engine.store.files import SPLIT, split_names
from stoker_protocol.errors import ModelNotFoundError
from stoker_protocol.model_names import RepoName, is_gguf

QUANT = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|MXFP4\w*))(?=[-./]|$)", re.I
)
IMPORT_QUANT = "Q8_0"
_PREFERRED_QUANTS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")


def is_projector(filename: str) -> bool:
    return "mmproj" in filename.lower()


def choose_gguf(name: RepoName, filenames: list[str]) -> tuple[str, list[str]] | None:
    """The quantisation and files to fetch, or None if the repository has no GGUF model."""
    models: dict[str, list[str]] = {}
    # Shortest first, so that the model wins over a draft or other companion of the same type.
    for file in sorted(filenames, key=lambda each: (len(SPLIT.sub("", each)), each)):
        if is_gguf(file) and not is_projector(file):
            stem = SPLIT.sub("", file)[: -len(".gguf")]
            label = (QUANT.findall(stem) or [stem.rpartition("/")[2]])[-1]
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


_FILLER = {"", "mmproj", "model", "ggml", "gguf", "text", "vision", "i1"}
_PREFERRED_PROJECTOR_TYPES = ("F16", "FP16", "BF16", "F32", "Q8_0")


def own_projector(model: Path) -> Path:
    """Where the importer puts a model's projector."""
    return model.with_name(f"mmproj-{model.name}")


def projector_beside(model: Path) -> Path | None:
    try:
        names = [each.name for each in model.parent.iterdir() if not each.name.startswith(".")]
    except OSError:  # A folder can allow its files to be opened, and not be listed.
        return None
    subject = _subject(model.name)
    alone = _models(names) == {subject}
    if subject and own_projector(model).name in names:
        return own_projector(model)
    chosen = _best(
        name
        for name in _projectors(names)
        if (subject and _subject(name) == subject) or (alone and _could_name(name, subject))
    )
    return model.with_name(chosen) if chosen else None


def projector_in_repository(model: str, filenames: list[str]) -> str | None:
    """A repository's files were published together, so their names need to prove less."""
    subject, projectors = _subject(model), _projectors(filenames)
    fitting = [name for name in projectors if _could_name(name, subject)]
    return _best(fitting or (projectors if _models(filenames) == {subject} else []))


def _subject(filename: str) -> tuple[str, ...]:
    """The words that say which model a file is of. `mmproj-model-f16.gguf` has none."""
    stem = QUANT.sub("", PurePosixPath(SPLIT.sub("", filename)).stem)
    return tuple(word for word in re.split(r"[\W_]+", stem.lower()) if word not in _FILLER)


def _could_name(projector: str, subject: tuple[str, ...]) -> bool:
    words = _subject(projector)
    return words == subject[: len(words)]


def _models(filenames: list[str]) -> set[tuple[str, ...]]:
    return {_subject(name) for name in filenames if is_gguf(name) and not is_projector(name)}


def _projectors(filenames: list[str]) -> list[str]:
    return [name for name in filenames if is_gguf(name) and is_projector(name)]


def _best(projectors: Iterable[str]) -> str | None:
    def rank(name: str) -> tuple[int, int, str]:
        labels = {label.upper() for label in QUANT.findall(name)}
        precision = next(
            (i for i, each in enumerate(_PREFERRED_PROJECTOR_TYPES) if each in labels),
            len(_PREFERRED_PROJECTOR_TYPES),
        )
        return -len(_subject(name)), precision, name

    return min(projectors, key=rank, default=None)
