"""Models learn, ancestors hold still, and batches come from (seed, step)."""

import random
from collections import Counter

import numpy as np
import pytest
import timm
import torch
from catalogs import write_catalog
from safetensors.torch import load_file, save_file
from torchvision import models

from pmtl_lightning import InputError, evaluate, load, plan, run
from pmtl_lightning.config import Augment, ImageEncoder, Level
from pmtl_lightning.networks.augment import augmented
from pmtl_lightning.networks.image_encoders import PooledEncoder
from pmtl_lightning.recipes import shipped
from pmtl_lightning.training.batches import Schedule


@pytest.mark.parametrize("recipe", sorted(path.stem for path in shipped("stages").glob("*.yaml")))
def test_every_recipe_learns_the_generated_catalog(recipe):
    result = run(recipe=recipe, configs="tiny")
    assert result.metrics[result.target]["held-out"]["leaf_accuracy"] > 0.9  # chance is 1 in 8


@pytest.mark.parametrize("ancestors", ["cached", "live"])
def test_ancestors_weights_and_batchnorm_statistics_do_not_move(ancestors):
    folder = run(
        "level3", configs="tiny", settings={"stages.level.ancestors": ancestors, "stages.level.epochs": 1}
    ).folder
    for level in ("level1", "level2"):
        # level3 writes its ancestors from the modules that it trained with
        before, after = (load_file(folder / stage / f"{level}.safetensors") for stage in (level, "level3"))
        assert any("running_var" in name and (tensor != 1).any() for name, tensor in before.items())
        torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_head_of_128_units_reads_the_sum_of_all_levels_features(trained):
    chain, images, read = load(trained).scorer.chain, torch.rand(2, 3, 16, 16), []
    last = chain.levels[-1][0]
    last.head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    chain(images)
    last.logits(last.features(images, chain.inherited(images)))
    torch.testing.assert_close(read, [sum(level[0].encoder(images) for level in chain.levels)] * 2)
    assert last.head[1].out_features == 128


def test_an_uneven_tree_of_depth_8_trains_and_predicts_shallow_leaves(tmp_path):
    def uneven(rows):
        for number, row in enumerate(rows):
            if row["category"].startswith("Garden"):
                row["category"] = "Garden"
            elif number % 5 == 0:
                row["category"] = "Kitchen"
            elif "Red" in row["category"]:
                row["category"] = "Kitchen > Red > a > b > c > d > e > " + row["category"].split()[-1]
        rows[1]["category"] = "Kitchen > Lone"
        return rows

    table = write_catalog(tmp_path, uneven)
    result = run("level8", data=table, configs="tiny")
    accuracy = {row["category"]: row["accuracy"] for row in evaluate(result, table)["per_class"]}
    assert accuracy["Garden"] > 0.9
    assert accuracy["Kitchen > Red > a > b > c > d > e > Rods"] > 0.8
    assert "Kitchen > Lone" in result.metrics["level8"]["held-out"]["leaves_not_evaluated"]


def test_two_rows_train_with_nothing_to_evaluate(tmp_path):
    result = run("level3", data=write_catalog(tmp_path, lambda rows: rows[:2]), configs="tiny")
    held_out = result.metrics["level3"]["held-out"]
    assert (held_out["accuracy"], len(held_out["leaves_not_evaluated"])) == ([None] * 3, 2)


def test_test_rows_are_reported_and_change_no_weight(tmp_path):
    def weights(name, test_label):
        def with_split(rows):
            return [
                {**row, "split": "train"} if n % 7 else {**row, "split": "test", "category": test_label}
                for n, row in enumerate(rows)
            ]

        result = run("level1", data=write_catalog(tmp_path / name, with_split), out=f"run-{name}", configs="tiny")
        assert result.metrics["level1"]["test"]["rows"] == 35
        return (result.model / "level1.safetensors").read_bytes()

    assert weights("a", "Garden") == weights("b", "Attic")


@pytest.mark.parametrize("seed", range(10))
def test_each_epoch_holds_each_row_once_in_whatever_order_steps_are_asked_for(seed):
    chance = random.Random(seed)
    schedule = Schedule.of(Level(batch_size=chance.randint(2, 40), epochs=3), seed, rows=chance.randint(1, 90))
    backwards = [schedule.rows_at(step) for step in reversed(range(schedule.steps))]
    stream = np.concatenate(backwards[::-1])
    assert (stream == np.concatenate([schedule.rows_at(step) for step in range(schedule.steps)])).all()
    for epoch in stream[: 3 * schedule.rows].reshape(3, -1):
        assert Counter(epoch.tolist()) == Counter(range(schedule.rows))
    assert (schedule.draws_at(1, 4) == schedule.draws_at(1, 4)).all()
    assert (schedule.draws_at(1, 4) != schedule.draws_at(2, 4)).all()


def test_augmentation_mirrors_only_when_asked():
    images = torch.linspace(0, 1, 16).expand(4, 3, 16, 16)
    draws = torch.rand(4, 5, generator=torch.Generator().manual_seed(0)) / 2
    for flip in (False, True):
        changed = augmented(images, draws, Augment(flip=flip))
        assert ((changed[..., 0] > changed[..., -1]) == flip).all()


@pytest.mark.parametrize(
    "name",
    ["test_resnet", "test_vit", "torchvision/resnet18", "torchvision/squeezenet1_1", "torchvision/googlenet"],
)
def test_timm_and_torchvision_backbones_give_pooled_features_with_no_idle_weight(name):
    encoder = PooledEncoder(ImageEncoder(name=name, pretrained=False, size=64))
    features = encoder(torch.rand(2, 3, 64, 64))
    features.sum().backward()
    assert features.shape == (2, encoder.width)
    assert encoder.width != 1000
    assert all(weight.grad is not None for weight in encoder.parameters())  # an idle one would stop DDP


@pytest.mark.parametrize("name", ["test_resnet", "torchvision/squeezenet1_1"])
def test_a_local_weights_file_is_loaded_and_is_part_of_the_fingerprint(name):
    def store():
        network = timm.create_model(name) if name == "test_resnet" else models.squeezenet1_1()
        save_file(network.state_dict(), "weights.safetensors")
        return next(network.parameters())

    first = store()
    encoder = {"name": name, "pretrained": True, "weights": "weights.safetensors", "size": 32}
    assert torch.equal(next(PooledEncoder(ImageEncoder(**encoder)).parameters()), first)
    options = {"configs": "tiny", "settings": {"stages.level.encoder": encoder, "stages.level.epochs": 1}}
    result = run("level1", **options)
    store()
    assert plan("level1", **options)[-1]["why"] == "the weights file changed"
    assert len(load(result).predict([{"image": "none.png"}])) == 1


@pytest.mark.parametrize(
    ("name", "message"), [("test_resnet.r160_in1k", "could not be loaded"), ("resnet188", "Did you mean 'resnet18'")]
)
def test_weights_that_cannot_be_had_are_an_error_and_never_random(name, message):
    with pytest.raises(InputError, match=message):
        run("level1", configs="tiny", settings={"stages.level.encoder": {"name": name, "pretrained": True}})
