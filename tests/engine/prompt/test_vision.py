import base64
import copy
import ctypes
import io
import signal
from contextlib import closing

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

import stoker
from stoker_engine.backend.native_log import start_backend
from stoker_engine.output.logprobs import log_softmax
from stoker_engine.prompt.images import decode_image
from tests import tiny_models
from tests.kit import ENDLESS, chat, eventually, fold, is_idle, kill, loaded, say, take

EXACT = {"seed": 1, "max_tokens": 6, "logprobs": True, "ignore_eos": True}


def picture(colour="red", size=(40, 30)):
    image = Image.new("RGB", size, colour)
    image.paste("white", (0, 0, 9, 9))
    return image


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def with_images(*images, text="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": each}} for each in images]
    return say([*parts, {"type": "text", "text": text}])


def logprobs_and_usage(client, messages, **keywords):
    answer = client.chat.completions.create(messages=messages, **EXACT | keywords)
    return [each.logprob for each in answer.choices[0].logprobs.content], answer.usage


@pytest.mark.parametrize("kind", tiny_models.KINDS.values())
def test_images_are_cached_by_their_content(client, tmp_path, kind):
    tiny_models.write_projector(tmp_path / "mmproj-it.gguf")
    info = client.reload(tiny_models.write(tmp_path / "it.gguf", kind, **tiny_models.VISION_TOKENS))
    assert info.model_type == "VLM"
    tiles = client.status().counters.tiles_encoded
    red, _ = logprobs_and_usage(client, with_images(picture()), repetition_penalty=1.1)
    blue, _ = logprobs_and_usage(client, with_images(picture("blue")), repetition_penalty=1.1)
    again, usage = logprobs_and_usage(client, with_images(picture()), repetition_penalty=1.1)
    assert again == pytest.approx(red, abs=1e-4)
    assert blue != pytest.approx(red, abs=1e-4)
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    logprobs_and_usage(client, with_images(picture(), picture("blue"), text="And now?"))
    assert client.status().counters.tiles_encoded == tiles + 4
    assert len(client.tokenize(messages=with_images(picture()))) == usage.prompt_tokens


def test_a_path_bytes_and_a_pil_image_are_the_same_image(client, models, tmp_path):
    client.reload(models["vision"])
    (path := tmp_path / "é.png").write_bytes(data := encoded(picture()))
    expected, _ = logprobs_and_usage(client, with_images(url(data)))
    for messages in [
        *map(with_images, (path, str(path), data, picture())),
        say([path, "What is it?"]),
    ]:
        before = copy.copy(messages[0]["content"])
        assert logprobs_and_usage(client, messages)[0] == pytest.approx(expected, abs=1e-4)
        assert messages[0]["content"] == before


@pytest.mark.parametrize("size", [(1, 1), (1, 25), (5000, 400)])
def test_extreme_image_sizes_are_accepted(client, models, size):
    assert logprobs_and_usage(client, with_images(picture(size=size)), model=models["vision"])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_exif_orientation_is_applied(kind):
    (exif := Image.Exif())[0x0112] = 6
    image = decode_image(url(encoded(picture("black"), kind, exif=exif)), "it")
    assert image.size == (30, 40)
    assert min(image.getpixel((27, 2))) > 200


def test_transparency_is_white_and_sixteen_bits_are_scaled():
    def pixel(image, **options):
        return decode_image(url(encoded(image, **options)), "it").getpixel((0, 0))

    assert (
        pixel(Image.new("RGBA", (2, 2)))
        == pixel(Image.new("P", (2, 2)), transparency=0)
        == (255,) * 3
    )
    assert pixel(Image.new("I;16", (2, 2), 257 * 100)) == (100,) * 3


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (url(b"text"), "not a PNG"),
        (url(encoded(Image.effect_noise((99, 99), 50))[:999]), "truncated"),
        ("data:image/png;base64,%%%", "base64"),
        (url(encoded(Image.new("1", (9000, 9000)))), "9000 by 9000"),
        ("http://127.0.0.1:1/a.png", "no URL is fetched"),
        (__file__, "no path is read"),
    ],
    ids=range(6),
)
def test_the_worker_names_a_bad_image(open_wire, endpoint, models, given, cause):
    asked = {"modelId": models["vision"], "request": {"messages": with_images(given)}}
    error = open_wire(endpoint).error("chatCompletionNonStreaming", asked)
    assert (error["name"], cause in error["message"]) == ("InvalidRequestError", True)
    assert error["details"]["param"].endswith("messages[0].content[0]")


def test_a_text_model_rejects_images_and_still_loads_with_a_wrong_projector(client, tmp_path):
    with pytest.raises(stoker.InvalidRequestError, match="cannot see"):
        logprobs_and_usage(client, with_images(picture()))
    tiny_models.write_projector(tmp_path / "mmproj-it.gguf", width=32)
    info = client.reload(tiny_models.write(tmp_path / "it.gguf"))
    assert (info.model_type, "cannot see" in info.warnings[0]) == ("LLM", True)


def test_an_answer_about_an_image_is_unchanged_by_a_worker_crash(spawn):
    client, keywords = spawn("vision"), ENDLESS | {"seed": 1, "max_tokens": 500}
    expected = fold(chat(client, with_images(picture()), **keywords))
    stream = chat(client, with_images(picture()), **keywords)
    chunks = take(stream, 5)
    kill(client)
    assert fold([*chunks, *stream]) == expected


def test_images_that_share_positions_are_restored_from_segments(spawn, tmp_path, home):
    tiny_models.write_projector(tmp_path / "mmproj-it.gguf", "qwen2vl_merger")
    client = spawn(tiny_models.write(tmp_path / "it.gguf", "qwen2vl", **tiny_models.VISION_TOKENS))
    first = with_images(picture(size=(80, 48)), text="x" * 1200)
    second = [*first, *with_images(picture("blue", (48, 96)), text="y" * 70)]
    logprobs_and_usage(client, first)
    expected, _ = logprobs_and_usage(client, second)
    kill(client, signal.SIGTERM)
    eventually(lambda: not client.status().counters.requests)
    restored, usage = logprobs_and_usage(client, second)
    assert restored == pytest.approx(expected, abs=1e-4)
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    assert any(each.read_bytes().startswith(b"stoker-segment") for each in home.rglob("*.state"))


def captioning_entry(models):
    return {
        "model_id": "both",
        "image_to_text_model": models["vision"],
        "chat_model": models["dense"],
    }


def test_an_image_is_captioned_once_even_if_only_one_model_fits_in_the_pool(spawn, models):
    client = spawn(None, {"pool": {"max_models": 1}, "models": [captioning_entry(models)]})
    question = with_images(picture(), text="Describe this image, with any text in it.")
    caption = fold(chat(client, question, model=models["vision"], temperature=0, max_tokens=128))
    with_caption = say(f"User uploaded image: {caption.texts[0].strip()}\nWhat is it?")
    keywords = ENDLESS | {"seed": 1, "max_tokens": 500}
    expected = fold(chat(client, with_caption, model=models["dense"], **keywords))
    stream = chat(client, with_images(picture()), model="both", **keywords)
    chunks = take(stream, 5)
    kill(client)
    assert fold([*chunks, *stream]) == expected
    requests = client.status().counters.requests
    turns = [*with_images(picture()), {"role": "assistant", "content": "A"}, *say("Sure?")]
    fold(chat(client, turns, model="both", max_tokens=1))
    assert (client.status().counters.requests, loaded(client)) == (requests + 1, ["both"])


def test_a_request_can_be_interrupted_during_captioning(spawn, faults, models):
    faults(seconds_per_step=0.05)
    client = spawn(None)
    client.set_app_config({"model_list": [captioning_entry(models)]})
    stream = chat(client, with_images(picture()), model="both")
    eventually(lambda: client.status().counters.completion_tokens)
    stream.interrupt()
    assert fold(stream).tokens == {0: []}
    eventually(lambda: is_idle(client))
    assert client.status().counters.completion_tokens < 128


def logprobs_by_mtmd(model, projector, prompt, images):
    """Return the next token's logprobs, computed by llama.cpp's own multimodal helper."""
    start_backend()
    with closing(llama_cpp.Llama(model, n_ctx=1024, n_threads_batch=1, verbose=False)) as llama:
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.warmup = 1, False
        mtmd_context = mtmd.mtmd_init_from_file(projector.encode(), llama.model, params)
        data = [(ctypes.c_uint8 * len(i.tobytes())).from_buffer_copy(i.tobytes()) for i in images]
        bitmaps = [
            mtmd.mtmd_bitmap_init(*i.size, each) for i, each in zip(images, data, strict=True)
        ]
        text, chunks = (
            mtmd.mtmd_input_text(prompt, len(prompt), False, True),
            mtmd.mtmd_input_chunks_init(),
        )
        array = (mtmd.mtmd_bitmap_p_ctypes * len(images))(*bitmaps)
        assert not mtmd.mtmd_tokenize(mtmd_context, chunks, ctypes.byref(text), array, len(images))
        end = llama_cpp.llama_pos()
        assert not mtmd.mtmd_helper_eval_chunks(
            mtmd_context, llama.ctx, chunks, 0, 0, 512, True, end
        )
        return log_softmax(
            np.array(llama_cpp.llama_get_logits_ith(llama.ctx, -1)[: llama.n_vocab()])
        )


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "idefics3"), ("gemma3", "gemma3"), ("qwen2vl", "qwen2vl_merger")]
)
def test_image_positions_and_attention_match_llama_cpp(spawn, faults, tmp_path, family, kind):
    # Slow steps make the scheduler split qwen2vl's tiles across several steps.
    faults(seconds_per_token=0.02 * (family == "qwen2vl"))
    projector = tiny_models.write_projector(tmp_path / "mmproj-it.gguf", kind)
    model = tiny_models.write(tmp_path / "it.gguf", family, **tiny_models.VISION_TOKENS)
    client, images = spawn(model), [picture(size=(80, 48)), picture("blue", (48, 96))]
    for text in ("a", "b"):  # The second prompt reuses the first one's cached prefix.
        prompt = f"<|im_start|>user\n{'<__media__>' * 2}{text}<|im_end|>\n<|im_start|>assistant\n"
        expected = logprobs_by_mtmd(model, projector, prompt.encode(), images)
        answer = client.chat.completions.create(
            messages=with_images(*images, text=text), max_tokens=1, logprobs=True, top_logprobs=9
        )
        best = [each.logprob for each in answer.choices[0].logprobs.content[0].top_logprobs]
        assert best == pytest.approx(sorted(expected)[:-10:-1], abs=3e-3)


def test_a_large_non_causal_image_is_read_in_one_batch_or_refused(spawn, tmp_path):
    tiny_models.write_projector(tmp_path / "mmproj-it.gguf", "gemma3", tile=368)  # 529 tokens.
    model = tiny_models.write(tmp_path / "it.gguf", "gemma3", **tiny_models.VISION_TOKENS)
    client, messages = spawn(model), with_images(picture())
    if client.status().models[0].plan.max_batch < 529:  # A GPU gets larger batches.
        with pytest.raises(stoker.InvalidRequestError, match=r"529 tokens.*`image_max_tokens`"):
            logprobs_and_usage(client, messages)
    client.reload(model, image_max_tokens=529)
    _, usage = logprobs_and_usage(client, messages)
    assert (usage.prompt_tokens > 529, usage.completion_tokens) == (True, 6)
