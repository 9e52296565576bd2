"""The PMTL paper's protocols, full-shot and few-shot, and `compare`."""

import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from catalogs import command, random_tree, read_csv, stored_weights, write_catalog
from torch.nn import functional as F

from pmtl_lightning import InputError, compare, evaluate, load, plan, run
from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.catalog.seen import load_seen
from pmtl_lightning.config import Level
from pmtl_lightning.model.chain import new_levels
from pmtl_lightning.networks.chain import Chain
from pmtl_lightning.networks.level import closeness
from pmtl_lightning.taxonomy import Taxonomy
from pmtl_lightning.training.batches import Schedule
from pmtl_lightning.training.checkpoints import Checkpoints
from pmtl_lightning.training.episodes import Episodes
from pmtl_lightning.training.level import LevelModule

PROTOCOLS = ["pmtl", "tp1", "tp2", "tp3", "tp4"]
TINY = {"name": "conv4", "pretrained": False, "size": 16}
TREE = Taxonomy([("A", "a", "1"), ("A", "a", "2"), ("A", "b", "1"), ("B", "a", "1"), ("B", "a", "2")])


@pytest.mark.parametrize(("shots", "epochs"), [("", 4), ("+few-shot", 1)])
def test_each_protocol_learns_with_and_without_masking_and_loads_again(shots, epochs, shop):
    recipes = [name + masking + shots for name in PROTOCOLS for masking in ("", "+unmasked")]
    result = compare(*recipes, seeds=1, data=shop, configs="tiny", settings={"every.level.epochs": epochs})
    assert {line["recipe"]: line["leaf_accuracy"] > 0.85 for line in result.lines} == dict.fromkeys(recipes, True)
    for name in recipes[::2]:
        assert evaluate(result.folder / name / "seed-0", shop)["leaf_accuracy"] > 0.85
    level1 = {json.loads(path.read_text())["id"] for path in result.folder.glob("*/seed-0/level1/stage.json")}
    assert len(level1) == 1


def chain_of(**settings):
    torch.manual_seed(0)
    own = Level(encoder=TINY, flat_share=0, unmasked_weight=0, dropout=0, label_smoothing=0, **settings)
    if own.backbones == "shared":
        return Chain(new_levels(own, TREE))
    return Chain([*new_levels(own.at_the_top(), TREE.cut(1)), *new_levels(own, TREE.cut(2)), *new_levels(own, TREE)])


@pytest.mark.parametrize("inherit", [True, False])
def test_a_parents_network_reads_the_networks_on_its_own_path_in_training_and_in_prediction(inherit):
    chain, images, read = chain_of(backbones="per-parent", inherit=inherit).eval(), torch.rand(2, 3, 16, 16), []
    assert [len(level) for level in chain.levels] == [1, 2, 3]
    path = [chain.levels[0][0], chain.levels[1][1], chain.levels[2][2]]  # the root, B, and B > a
    path[-1].head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    chain(images)
    path[-1].logits(path[-1].features(images, chain.inherited(images, 2)))
    torch.testing.assert_close(read, [sum(own.encoder(images) for own in path[0 if inherit else 2 :])] * 2)


def learning_after(chain, paths):
    batch = {"pixels": torch.randint(255, (len(paths), 16, 16, 3), dtype=torch.uint8), "paths": torch.tensor(paths)}
    batch |= {"draws": torch.rand(len(paths), 5), "supports": torch.tensor(0)}
    LevelModule(chain, Schedule(0, 1, 1, 1)).train().loss(batch).backward()
    moved = lambda own: any(weight.grad is not None and weight.grad.any() for weight in own.head.parameters())  # noqa: E731
    return [[bool(moved(own)) for own in level] for level in chain.levels]


def test_a_row_teaches_only_its_parents_network_and_a_shared_backbone_only_the_levels_that_it_has():
    assert learning_after(chain_of(backbones="per-parent"), [[1, 2, 3]]) == [[False], [False] * 2, [False, False, True]]
    assert learning_after(chain_of(backbones="shared"), [[0, 0, -1], [0, 1, -1]]) == [[True], [True], [False]]


def test_raw_outputs_can_leave_the_tree_and_answers_cannot():
    chain = chain_of().eval()
    for favourites, impossible in (([1, 2, 3], False), ([1, 0, 1], True), ([0, 0, 2], True)):
        for (level,), favourite in zip(chain.levels, favourites, strict=True):
            level.head[-1].bias.data = 100 * F.one_hot(torch.tensor(favourite), len(level.parents)).float()
        output = chain(torch.rand(1, 3, 16, 16))
        assert output.impossible.tolist() == [impossible]
        assert TREE.leaves[output.log_probs.argmax()][0] == "AB"[favourites[0]]


def test_too_many_parents_are_refused_before_any_training():
    with pytest.raises(InputError, match=r"level3 would train 4 backbones.*limit of 3"):
        plan(recipe="tp2", configs="tiny", settings={"stages.level.max_backbones": 3})


def test_closeness_ranks_as_the_squared_distance_does():
    torch.manual_seed(0)
    features, prototypes = 1000 + torch.randn(5, 64), 1000 + torch.randn(7, 64)
    expected = -torch.cdist(features.double(), prototypes.double()).square()
    torch.testing.assert_close(
        closeness(features, prototypes).softmax(1), expected.softmax(1).float(), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("seed", range(10))
def test_an_episode_keeps_support_and_query_apart_and_ranks_share_the_queries(seed):
    chance = random.Random(seed)
    tree = random_tree(chance) if seed else Taxonomy((str(leaf // 7), str(leaf)) for leaf in range(5000))
    classes = np.array([leaf for leaf in range(len(tree.leaves)) for _ in range(chance.choice([1, 2, 5, 15]))])
    parents, ways = tree.ancestors_at(tree.depth - 1), chance.choice([8, 24])
    episodes = Episodes.over(Level(shots=15, ways=ways), seed, classes, parents)
    support, query = episodes.episode(3)
    assert len({*support, *query}) == len(support) + len(query)
    drawn = Counter(classes[support])
    assert len(drawn) == min(ways, len(tree.leaves))
    assert set(classes[query]) <= set(drawn)
    assert all((drawn[own], sum(classes[query] == own)) == (6, 4) for own in drawn if sum(classes == own) == 15)
    assert seed or len({parents[own] for own in drawn}) <= 2 + ways // 7  # siblings come together
    parts = [episodes.part(3, rank, 3) for rank in range(3)]
    assert all((part.rows[: part.supports] == support).all() for part in parts)
    assert np.concatenate([part.rows[part.supports :] for part in parts]).tolist() == query.tolist()


FEW_SHOT = {"recipe": "pmtl-fewshot", "configs": "tiny", "settings": {"stages.level.epochs": 1}}


def test_few_shot_learns_from_15_photos_a_leaf_and_its_prototypes_are_their_means(shop):
    result = run(data=shop, **FEW_SHOT)
    rows, seen = Prepared.load(result.folder / "prepare").rows, load_seen(result.model)
    shots = [row for row in rows if row.photo in seen]  # of all three levels
    assert list(Counter(row.label for row in shots).values()) == [15] * 8
    assert {row.side for row in shots} == {"train"}
    model, read = load(result), []
    head = model.scorer.chain.levels[-1][0].head
    head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    first = [row for row in shots if row.label == model.taxonomy.leaves[0]]
    model.predict([{"image": shop.parent / "images" / f"{row.id}.png"} for row in first])
    torch.testing.assert_close(head.means[0], torch.cat(read).mean(0))


def test_few_shot_resumes_to_the_same_weights_and_takes_leaves_with_too_few_rows(tmp_path, monkeypatch):
    def ragged(rows):
        rows[0]["category"], rows[1]["category"] = "Kitchen > Red > Lone", "Garden"
        rows[2]["category"] = rows[10]["category"] = rows[18]["category"] = "Kitchen > Three"
        return rows

    options = FEW_SHOT | {"data": write_catalog(tmp_path, ragged)}
    options["settings"] = options["settings"] | {"machine.checkpoint_seconds": 0}
    save = Checkpoints.save
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", lambda self, state: (save(self, state), 1 / (state["steps_done"] - 4)))
        with pytest.raises(ZeroDivisionError):
            run(out="cut", **options)
    assert stored_weights(run(out="cut", **options).folder) == stored_weights(run(out="whole", **options).folder)


def test_compare_runs_episodes_and_per_parent_networks_on_two_ranks():
    arguments = ["tp4", "tp4+few-shot", "--stage", "level2", "--seeds", 2, "-c", "tiny", "--every.level.epochs=2"]
    finished = command("compare", *arguments, "--devices", 2, "--wandb.mode=offline")
    assert finished.returncode == 0, finished.stderr
    assert "impossible raw" in finished.stdout
    assert "±" in finished.stdout
    lines, runs = read_csv("runs/compare/comparison.csv"), read_csv("runs/compare/runs.csv")
    assert [(line["recipe"], float(line["level2"]) > 0.9) for line in lines] == [("tp4", True), ("tp4+few-shot", True)]
    seconds = [float(own["seconds"]) for own in runs if own["recipe"] == "tp4"]
    assert [float(lines[0][key]) for key in ("seconds", "seconds_sd")] == pytest.approx(
        [np.mean(seconds), np.std(seconds, ddof=1)]
    )
    assert stored_weights("runs/compare/tp4/seed-0") != stored_weights("runs/compare/tp4/seed-1")
    assert len({path.read_bytes() for path in Path("runs/compare").glob("*/*/prepare/rows.parquet")}) == 1
    (table,) = Path("runs/compare/wandb").glob("offline-*/files/media/table/*.json")
    assert [line[0] for line in json.loads(table.read_text())["data"]] == ["tp4", "tp4+few-shot"]


def test_compare_sets_test_rows_aside_for_a_fusion_and_gives_a_text_recipe_the_same_split(shop):
    result = compare("fast", "default", seeds=1, data=shop, configs="tiny")
    assert (result.side, result.rows) == ("test", 48)
    assert len({path.read_bytes() for path in result.folder.glob("*/*/prepare/rows.parquet")}) == 1
