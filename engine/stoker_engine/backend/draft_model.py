"""Checks that one model can draft for another, and gives its placement and its context."""

from collections.abc import Sequence
from pathlib import Path

from stoker_engine.backend.fitting import MIN_BATCH, ContextShape, Placement
from stoker_engine.backend.gguf_header import read_header, read_tensor_sizes, read_tokens
from stoker_protocol.errors import ModelLoadError
from stoker_protocol.options import ChatOptions

# The models of one family pad their vocabularies differently, and name their spare tokens so too.
_MAX_SIZE_DIFFERENCE, _MAX_DIFFERING_SHARE = 256, 0.01
_COMPARED_TOKENS = 1000
# These read the hidden states or the KV cache of the model that they were trained for.
_ATTACHED_ARCHITECTURES = ("eagle3", "dflash", "gemma4-assistant")
_ALL_LAYERS = 4096
_SLOTS_WITH_OWN_MEMORY = 16


def check_draft_model(target: Path, draft: Sequence[Path]) -> None:
    """Raise unless the draft model runs by itself, and has the same tokens as the target."""
    values = read_header(draft[0]).values
    has_first_layer = any(name.startswith("blk.0.") for name in read_tensor_sizes(draft))
    if values.get("general.architecture") in _ATTACHED_ARCHITECTURES or not has_first_layer:
        raise ModelLoadError(
            f"The draft model {draft[0]} is not a whole language model. Stoker cannot use a draft"
            " head that is in a file of its own, such as an EAGLE-3, DFlash or MTP head."
        )
    size, own_size = (
        int(each.get("tokenizer.ggml.tokens") or 0) for each in (read_header(target).values, values)
    )
    ids = range(0, min(size, own_size), size // _COMPARED_TOKENS + 1)
    pairs = zip(ids, read_tokens(target, ids), read_tokens(draft[0], ids), strict=True)
    differing = [(token, text, own) for token, text, own in pairs if text != own]
    if abs(size - own_size) > _MAX_SIZE_DIFFERENCE:
        difference = f"it has {own_size} tokens, and the model has {size}"
    elif len(differing) > _MAX_DIFFERING_SHARE * len(ids):
        token, text, own = differing[len(differing) // 2]
        difference = f"its token {token} is {own!r}, and the model's is {text!r}"
    else:
        return
    raise ModelLoadError(
        f"The draft model {draft[0]} has another vocabulary: {difference}. Use a smaller model of"
        " the same family as `draft_model`."
    )


def draft_options(options: ChatOptions) -> ChatOptions:
    """A quantised KV cache is not passed on, since it suits only some sizes of attention head."""
    return ChatOptions(flash_attention=options.flash_attention)


def draft_placement(target: Placement) -> Placement:
    """A draft model is only of use if it is fast, so all of it goes with the output layer."""
    return Placement(tuple((gpu, _ALL_LAYERS) for gpu, _ in target.gpu_layers[-1:]))


def draft_shape(target: ContextShape, *, slots_take_memory: bool) -> ContextShape:
    slots = min(target.slots, _SLOTS_WITH_OWN_MEMORY) if slots_take_memory else target.slots
    return ContextShape(target.cells, slots, MIN_BATCH)
