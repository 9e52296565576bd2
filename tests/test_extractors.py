"""The papers' architectures, and other Hugging Face ones, with small random weights."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from timm.models import register_model
from timm.models.resnetv2 import _create_resnetv2_bit

from pmtl_lightning import InputError, evaluate, load, run
from pmtl_lightning.catalog.generated import generated_records
from pmtl_lightning.config import ImageEncoder, TextEncoder, Trained
from pmtl_lightning.networks.extractor import new_encoder
from pmtl_lightning.networks.masking import span_cross_entropy
from pmtl_lightning.training.module import rate_factor

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


@register_model
def resnetv2_small_bit(pretrained=False, **options):
    """BiT's own blocks, with weight standardisation and group norm, in a network of two."""
    return _create_resnetv2_bit(
        "resnetv2_50x1_bit", pretrained, layers=[1, 1], channels=(128, 128), stem_chs=32, **options
    )


@pytest.fixture
def camembert(tmp_path):
    words = sorted({word for row in generated_records() for word in row["title"].split()[:-1]})
    pieces = [(piece, 0.0) for piece in ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *(f"▁{word}" for word in words)]]
    tokenizer = transformers.CamembertTokenizer(vocab=pieces)
    tokenizer.save_pretrained(tmp_path / "camembert")
    torch.manual_seed(0)
    architecture = transformers.CamembertConfig(vocab_size=len(tokenizer), max_position_embeddings=20, **SMALL)
    transformers.CamembertForMaskedLM(architecture).save_pretrained(tmp_path / "camembert")
    return {"name": "almanach/camembert-large", "pretrained": True, "weights": tmp_path / "camembert"}


def vision_model(folder, kind):
    torch.manual_seed(0)
    tower = {"image_size": 32, "patch_size": 8, **SMALL}
    if kind == "siglip":
        model = transformers.SiglipModel(transformers.SiglipConfig(text_config=SMALL, vision_config=tower))
    else:
        model = transformers.Dinov2Model(transformers.Dinov2Config(**tower))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3, "image_std": [0.3] * 3}))
    return {"name": f"some/{kind}", "pretrained": True, "weights": folder, "size": 16}


def test_in_bf16_a_rows_features_do_not_depend_on_its_batch(camembert, tmp_path):
    titles = [
        " ".join(row["title"].split()[: 1 + number % 5] * 2) for number, row in enumerate(generated_records()[:50])
    ]
    photos = torch.randint(256, (50, 16, 16, 3), dtype=torch.uint8)
    for settings, rows in [
        (TextEncoder(**camembert), titles),
        (ImageEncoder(**vision_model(tmp_path / "v", "siglip")), photos),
    ]:
        encoder = new_encoder(settings).eval()
        exact, encoder.steady = encoder.embed(rows), True
        assert torch.allclose(encoder.embed(rows), exact, atol=1e-4)
        with encoder.in_bf16():
            assert torch.equal(
                encoder.embed(rows)[:9], torch.cat([encoder.embed(rows[row : row + 1]) for row in range(9)])
            )


def test_camembert_is_fine_tuned_and_then_needs_only_its_own_folder(camembert):
    result = run("fe-text", recipe="cbb-fe", configs="tiny", settings={"stages.fe-text.encoder": camembert})
    before = load_file(camembert["weights"] / "model.safetensors")["roberta.encoder.layer.0.output.dense.weight"]
    shutil.rmtree(camembert["weights"])
    model = load(shutil.move(result.model, "moved"))
    assert not torch.equal(model.scorer.network.encoder.network.encoder.layer[0].output.dense.weight, before)
    assert evaluate(model, generated_records())["leaf_accuracy"] > 0.9
    assert len(model.predict([{"title": "Red " * 999}])) == 1  # cut at the encoder's 20 positions


def test_bit_trains_on_its_own_schedule():
    bit = {"optimizer": "sgd", "decay": "steps", "steps": 200, "lr": 0.03, "head_lr": 0.03}
    encoder = {"name": "resnetv2_small_bit", "size": 32}
    result = run("fe-image", recipe="cbb-fe", configs="tiny", settings={"stages.fe-image": {**bit, "encoder": encoder}})
    assert result.metrics["fe-image"]["held-out"]["leaf_accuracy"] > 0.9


def test_bits_schedule_warms_up_for_500_steps_and_drops_tenfold_three_times():
    rates = [
        rate_factor(step, 10_000, Trained(warmup=0.05, decay="steps")) for step in (249, 499, 2999, 3000, 6000, 9000)
    ]
    assert rates == pytest.approx([0.5, 1, 1, 0.1, 0.01, 0.001])


@pytest.mark.parametrize("kind", ["siglip", "dinov2"])
def test_a_frozen_hugging_face_image_encoder_is_stored_with_its_preprocessing(kind, tmp_path):
    encoder = vision_model(tmp_path / kind, kind)
    result = run("fe-image", configs="tiny", settings={"stages.fe-image.encoder": encoder})
    pixels = torch.randint(255, (2, 16, 16, 3), dtype=torch.uint8)
    expected = new_encoder(ImageEncoder(**encoder)).eval().embed(pixels)
    shutil.rmtree(tmp_path / kind)
    torch.testing.assert_close(load(result).scorer.network.encoder.embed(pixels), expected)
    assert evaluate(result, generated_records())["leaf_accuracy"] > 0.7


def test_transformers_come_in_train_mode_with_no_idle_weight(camembert, tmp_path):
    text, image = (
        new_encoder(TextEncoder(**camembert)),
        new_encoder(ImageEncoder(**vision_model(tmp_path / "d", "dinov2"))),
    )
    (text(text.tokenize(["Red Plate"])).sum() + image(torch.rand(1, 3, 16, 16)).sum()).backward()
    for encoder in (text, image):
        assert all(module.training for module in encoder.modules())
        assert all(weight.grad is not None for weight in encoder.parameters() if weight.requires_grad)


def test_padding_changes_no_feature(camembert):
    for settings in (camembert, {"name": "textcnn", "pretrained": False, "buckets": 99}):
        encoder = new_encoder(TextEncoder(**settings)).eval()
        torch.testing.assert_close(encoder.embed(["Red", "Blue Garden Rod " * 4])[:1], encoder.embed(["Red"]))


def test_a_checkpoint_that_lacks_weights_is_refused(camembert):
    file = camembert["weights"] / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if "query" not in name}, file)
    with pytest.raises(InputError, match="lacks weights"):
        new_encoder(TextEncoder(**camembert))


def test_a_label_at_an_inner_node_asks_only_for_that_nodes_probability():
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    assert span_cross_entropy(logits, torch.tensor([[1, 3]]), 0).neg().exp() == pytest.approx(0.5)
