import hydra
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

import seglab
from seglab.config.compose import respell
from seglab.config.experiment import build_experiment
from seglab.core.locations import config_folder

GROUPS = config_folder() / "seglab"
CHOICES = [f"{path.parent.name}={path.stem}" for path in sorted(GROUPS.glob("*/*.yaml"))]
# What a user would have to add to these choices.
COMPANIONS = {
    "model=timm": ["dataset=demo_classification"],
    "model=auto_classifier": ["dataset=demo_classification"],
    "model=custom": ["model._target_=torch.nn.Identity"],
    "transforms=imagenet": ["dataset=demo_classification"],
    "transforms=dit": ["dataset=demo_classification"],
    "transforms=resized_crop": ["dataset=demo_classification"],
    "optimizer=custom": ["optimizer._target_=torch.optim.RMSprop"],
    "loss=custom": ["loss._target_=torch.nn.CrossEntropyLoss"],
    "task=classification": ["dataset=demo_classification"],
}


@pytest.mark.parametrize("choice", CHOICES)
def test_every_shipped_option_composes_and_builds(choice):
    experiment = build_experiment(seglab.compose(choice, *COMPANIONS.get(choice, [])))
    assert experiment.settings.total_steps(batches_per_epoch=10) > 0


@pytest.mark.parametrize("policy", ["randaug", "autoaug", "trivialaug", "augmix"])
def test_the_dataset_decides_the_pipeline_under_a_policy(policy):
    segmentation = seglab.compose(f"transforms={policy}")
    classification = seglab.compose(f"transforms={policy}", "dataset=demo_classification")
    assert "random_scale" in segmentation.transforms.train
    assert "random_resized_crop" in classification.transforms.train
    assert classification.model._target_.endswith("TimmClassifier")


def test_none_keeps_the_preprocessing_of_a_recipes_own_pipeline():
    expected = seglab.compose("experiment=cerebras_unet").transforms
    expected.train.update(random_horizontal_flip=None, random_quarter_turns=None, brightness=None)
    assert seglab.compose("experiment=cerebras_unet", "transforms=none").transforms == expected


@pytest.mark.parametrize(("typed", "mode"), [("true", "on"), ("False", "off"), ("ON", "on")])
def test_tiling_takes_the_usual_spellings_of_a_switch(typed, mode):
    assert seglab.compose(f"tiling={typed}").tiling.mode == mode


@pytest.mark.parametrize("root", ["~/data/camvid", "/data/my scans (2)", "/données/été", "a=b"])
def test_a_path_needs_no_quotes(root):
    assert seglab.compose(f"dataset.root={root}").dataset.root == root


def test_composing_inside_another_app_leaves_that_app_as_it_was(tmp_path):
    (tmp_path / "app.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert seglab.compose("seed=3").seed == 3
        assert OmegaConf.to_container(hydra.compose("app")) == {"answer": 42}


def test_an_added_key_is_kept_when_something_refers_to_it():
    assert seglab.compose("+trial=7", "seed=${trial}").seed == 7


@pytest.mark.parametrize("text", ["2024_01", "1.10", "1e-3", "Ann's scans"])
def test_a_name_or_a_path_stays_as_it_was_typed(text):
    config = seglab.compose(f"name={text}", f"dataset.root={text}", "steps=1_000")
    assert (config.name, config.dataset.root, config.steps) == (text, text, 1000)


def test_paths_can_be_swept_without_quotes():
    (override,) = OverridesParser.create().parse_overrides([respell("init_from=~/a,été (2),null")])
    assert list(override.sweep_string_iterator()) == ["'~/a'", "'été (2)'", "null"]
