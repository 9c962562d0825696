"""The Idefics3 importer: its text model, its projector, and interrupted imports."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from stoker_engine.store.importer.convert import convert
from stoker_protocol.errors import ModelLoadError
from tests import tiny_models
from tests.engine.store.test_importer import WIDTH, write_checkpoint

TARGET, PROJECTOR = "imported-Q8_0.gguf", "mmproj-imported-Q8_0.gguf"


@pytest.fixture
def folder(tmp_path):
    text = {}
    for name, values in write_checkpoint(tmp_path).items():
        prefix = "" if name in ("embed_tokens", "norm") else "layers.0."
        text[f"model.text_model.{prefix}{name}.weight"] = values
    layer = {f"self_attn.{each}_proj": (32, 32) for each in ("q", "k", "v", "out")}
    layer |= {"mlp.fc1": (64, 32), "mlp.fc2": (32, 64), "layer_norm1": (32,), "layer_norm2": (32,)}
    parts = {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    parts |= {"embeddings.patch_embedding": (32, 3, 8, 8), "post_layernorm": (32,)}
    shapes = tiny_models.with_biases(parts) | {"embeddings.position_embedding.weight": (16, 32)}
    shapes = {f"model.vision_model.{name}": shape for name, shape in shapes.items()}
    shapes["model.connector.modality_projection.proj.weight"] = (WIDTH, 4 * 32)
    vision = {name: np.ones(shape, "<f4") for name, shape in shapes.items()}
    tiny_models.write_safetensors(tmp_path, text | vision)
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "text_config": json.loads((tmp_path / "config.json").read_bytes()),
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
        },
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text("{}")
    return tmp_path


def import_to_out(folder, quant="Q8_0", report=lambda *_: None):
    convert(folder, folder / "out" / f"imported-{quant}.gguf", quant, report)


def names_in_out(folder):
    return {each.name for each in folder.glob("out/*")}


def test_the_text_model_equals_the_same_llama_imported_alone(folder, tmp_path_factory):
    write_checkpoint(alone := tmp_path_factory.mktemp("llama"))
    import_to_out(alone)
    import_to_out(folder)
    assert (folder / "out" / TARGET).read_bytes() == (alone / "out" / TARGET).read_bytes()


def test_the_processors_chat_template_overrides_the_tokenizers(folder):
    def template():
        import_to_out(folder)
        return gguf.GGUFReader(folder / "out" / TARGET).fields["tokenizer.chat_template"].contents()

    for name in ("tokenizer_config.json", "chat_template.json"):
        (folder / name).write_text(json.dumps({"chat_template": name}))
        assert template() == name
    (folder / "chat_template.jinja").write_text("jinja")
    assert template() == "jinja"


@pytest.mark.parametrize(
    ("quant", "kept_as"), [("Q4_0", "Q8_0"), ("Q4_K_M", "Q8_0"), ("F16", "F16")]
)
def test_a_projector_has_at_least_eight_bits(folder, quant, kept_as):
    import_to_out(folder, quant)
    tensors = gguf.GGUFReader(folder / "out" / f"mmproj-imported-{quant}.gguf").tensors
    assert {each.tensor_type.name for each in tensors} == {"F32", kept_as}


def test_an_import_stopped_at_any_point_leaves_nothing(folder):
    reports = []
    import_to_out(folder, report=lambda _, done, total: reports.append((done, total)))
    assert names_in_out(folder) == {TARGET, PROJECTOR}
    assert reports == sorted(reports)
    assert {total for _, total in reports} == {reports[-1][0]}
    for name in (TARGET, PROJECTOR):
        (folder / "out" / name).unlink()

    for last, _ in reports:

        def stop(_, done, total, last=last):
            assert not list(folder.glob("out/*.gguf")), "A kill would leave this behind"
            if done == last:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            import_to_out(folder, report=stop)
        assert not names_in_out(folder)


def test_the_model_is_renamed_last_and_a_failure_removes_its_projector(folder, monkeypatch):
    replace = Path.replace

    def fail_on_target(partial, path):
        if path.name == TARGET:
            raise OSError(f"Beside {sorted(each.name for each in folder.glob('out/*.gguf'))}")
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", fail_on_target)
    with pytest.raises(OSError, match=rf"Beside \['{PROJECTOR}'\]"):
        import_to_out(folder)
    assert not names_in_out(folder)


def test_a_text_model_other_than_llama_is_refused(folder):
    config = json.loads((folder / "config.json").read_bytes())
    config["text_config"]["model_type"] = "qwen2"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelLoadError, match="text model is qwen2"):
        import_to_out(folder)
