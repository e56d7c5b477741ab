"""Most tests use a tiny DINOv2 with random weights. Those on the real one skip without it."""

import copy
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from ccgr_data import UsageError, catalog
from ccgr_data.evaluation import load_embeddings
from ccgr_data.synthetic.people import make_walker
from ccgr_data.synthetic.recording import Recording
from ccgr_data.training import Recipe, Settings, Trainer, export, load_model, read_log, train
from ccgr_data.training.models import biggergait, mask_branch
from ccgr_data.training.models.biggergait import BiggerGait
from ccgr_data.training.run.checkpoint import load_checkpoint
from tests import processes
from tests.downloads import skip_without_dinov2
from tests.training.test_opengait import DATA, made_up_weights, save

transformers = pytest.importorskip("transformers")
UNSCORED = Settings(device="cpu", score=False, log_every=1)


def write_backbone(folder, kind="dinov2", seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("backbone"), hidden_dropout_prob=0.5)


@pytest.fixture
def any_mask(monkeypatch):
    """Noise shows no person, so this lets a run on it go on with whatever mask it learns."""
    monkeypatch.setattr(mask_branch, "_PERSONS_SHARE", 0)


@pytest.fixture(scope="module")
def real_backbone():
    skip_without_dinov2()


def small(backbone, **arguments):
    torch.manual_seed(0)
    return BiggerGait(3, 1 / 16, backbone=backbone, **{"patch_rows": 4, **arguments})


def recipe(backbone, model="biggergait", steps=4, **arguments):
    arguments = {"backbone": backbone, "patch_rows": 4, "mask_steps": 2, **arguments}
    sizes = {"width": 1 / 16, "batch": (2, 2), "frames": 2, "rgb_size": (16, 8)}
    return Recipe.paper(model, steps=steps, drops=[], model_args=arguments, **sizes)


def random_clips(count=2, length=3, seed=0):
    return torch.rand(count, length, 3, 16, 8, generator=torch.manual_seed(seed))


def with_a_mask(model):
    torch.nn.init.normal_(model.mask.down_sampling.weight)
    return model


def tensors(model):
    return {key: value for key, value in model.state_dict().items() if torch.is_tensor(value)}


@pytest.mark.parametrize("mini", [False, True])
def test_its_recipe_is_the_authors(mini):
    paper = Recipe.paper("biggergait", mini=mini)
    assert (paper.batch, paper.frames, paper.ordered) == ((8, 4), (30, 30), False)
    assert (paper.steps, paper.drops, paper.rate) == (30_000, (15_000, 25_000), 0.1)
    assert (paper.modality, paper.rgb_size, paper.rgb_fit) == ("rgb", (256, 128), "frame")


@torch.no_grad()
def test_opengaits_weights_give_its_embeddings_on_the_real_backbone(real_backbone, tmp_path):
    model = load_model(save(made_up_weights("biggergait", seed=2), tmp_path / "theirs.pt"))
    assert sum(weight.numel() for weight in model.parameters()) == 50_550_754
    cells = np.random.default_rng(2).random((1, 2, 3, 8, 4))
    clip = torch.from_numpy(cells.repeat(32, 3).repeat(32, 4)).float()
    embeddings = model(clip).embeddings
    assert embeddings.shape == (1, 256, 192)
    assert np.abs(embeddings[:, :8].numpy() - np.load(DATA / "biggergait.npy")).max() < 1e-3


def test_the_learned_mask_shows_the_person_on_the_real_backbone(real_backbone):
    walks = [
        Recording(make_walker(subject, 0), catalog.WALKS[0], 0).sequence(view, rgb=True)
        for subject, view in enumerate(catalog.VIEWS[:8], 1)
    ]
    frames = torch.stack([torch.from_numpy(walk["rgb"][0, :, :, 24:72]) for walk in walks]) / 255
    people = torch.stack([torch.from_numpy(walk["sil"][0, :, 16:48]) for walk in walks]) / 255
    model = BiggerGait(2, 1 / 16, patch_rows=16, mask_steps=150)
    tokens = functional.layer_norm(model.layer_outputs(frames)[-1], [384])
    optimizer = torch.optim.SGD(model.mask.parameters(), 0.1, 0.9, weight_decay=5e-4)
    while model.mask.steps_left:
        optimizer.zero_grad()
        model.mask(tokens, frames)[1].loss.backward()
        optimizer.step()
    masks, covered = model.eval().masks(frames), functional.avg_pool2d(people, 4)
    assert masks[covered > 0.5].float().mean() > 0.75
    assert masks[covered == 0].float().mean() < 0.2


@pytest.mark.parametrize(
    ("kind", "form", "parts"),
    [("dinov2_with_registers", "grouped", 6 * 4), ("dinov3_vit", "plain", 12 * 4)],
)
def test_other_forms_and_backbones(tmp_path, kind, form, parts):
    output = small(write_backbone(tmp_path, kind), form=form)(random_clips())
    assert (output.embeddings.shape, output.logits.shape) == ((2, 16, parts), (2, 3, parts))


@torch.no_grad()
def test_padding_chunks_folding_and_export_change_no_embedding(tmp_path, monkeypatch):
    backbone = write_backbone(tmp_path, num_hidden_layers=6)
    model, clips = with_a_mask(small(backbone)), random_clips(2, 5)
    model(clips)  # so that the statistics are not the initial ones
    assert 0.1 < model.eval().masks(clips[0]).float().mean() < 0.9
    expected = model(clips[:, :3]).embeddings
    exported = torch.export.export(model, (random_clips(seed=1),), strict=False).module()
    torch.testing.assert_close(exported(clips[:, :3]).embeddings, expected)
    monkeypatch.setattr(biggergait, "_CHUNK_VALUES", 800)  # two frames
    model.fold_norms()
    torch.testing.assert_close(model(clips, torch.tensor([3, 5])).embeddings[0], expected[0])


def test_float32_gradients_are_those_of_float64(backbone):
    model, gradients = with_a_mask(small(backbone, mask_steps=0)), []
    for twin, dtype in ((copy.deepcopy(model), torch.float32), (model.double(), torch.float64)):
        twin(random_clips(4, 4).to(dtype)).embeddings.sin().sum().backward()
        gradients.append(twin.projections[0].output.weight.grad)
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()
    assert not model.backbone.training
    assert all(w.grad is None for w in (*model.backbone.parameters(), *model.mask.parameters()))


@pytest.mark.usefixtures("any_mask")
def test_the_mask_learns_then_freezes_and_a_run_resumes_exactly(backbone, walkers, tmp_path):
    assert train(
        recipe(backbone), tmp_path / "whole", walkers, settings=Settings(device="cpu", log_every=1)
    )
    assert ["mask" in line for line in read_log(tmp_path / "whole")] == [True, True, False, False]
    masks = []
    for steps in (1, 2, 4):
        train(recipe(backbone, steps=steps), tmp_path / "parts", walkers, settings=UNSCORED)
        (resumed := load_model(tmp_path / "parts")).mask.choose_channel()
        masks.append(resumed.mask.down_sampling.weight)
    assert not torch.equal(masks[0], masks[1]) and torch.equal(masks[1], masks[2])
    whole = load_model(tmp_path / "whole")
    torch.testing.assert_close(tensors(resumed), tensors(whole), rtol=0, atol=0)
    saved = load_checkpoint(tmp_path / "whole").state["model"]
    assert {key.split(".")[0] for key in saved} == {"mask", "projections", "heads"}


def learned_on_bright_middles(backbone, middle):
    """A model whose last learning step has just found the mask over this share of the middle."""
    model, tokens = small(backbone, patch_rows=32, mask_steps=1), torch.zeros(4, 32, 16, 8)
    tokens[:, 8:20, 6:10] = 1
    tokens[:, 8 + round(12 * middle) : 20] = 0
    tokens[:, 0, 0] = 1  # so that BatchNorm never sees a constant
    with torch.no_grad():
        model.mask.down_sampling.weight[1] = 1
    frames = random_clips(1, 4)[0]
    masks, learning = model.mask(tokens, frames)
    model.mask.finish_step(learning)
    resumed = small(backbone, patch_rows=32)
    resumed.load_state_dict(model.state_dict())
    return masks, lambda: resumed.mask(tokens, frames)[0]


@pytest.mark.parametrize("middle", [11 / 12, 1 / 12])
def test_the_person_is_the_channel_that_covers_the_middle(backbone, middle):
    learned, frozen = learned_on_bright_middles(backbone, middle)
    for _ in range(2):
        assert torch.equal(frozen(), learned if middle > 0.5 else ~learned)


def test_a_mask_that_finds_no_person_stops_the_run_and_is_shown(
    backbone, walkers, tmp_path, monkeypatch
):
    with pytest.raises(UsageError, match=r"not found the person.* 50% and 50%. Look at masks.png"):
        learned_on_bright_middles(backbone, 0.5)[1]()
    monkeypatch.setattr(mask_branch, "_PERSONS_SHARE", 1.1)
    with pytest.raises(UsageError, match="not found the person"):
        train(recipe(backbone), tmp_path, walkers, settings=UNSCORED)
    assert Image.open(tmp_path / "masks.png").size == (8 * 8, 2 * 16)


@pytest.mark.usefixtures("any_mask")
def test_chunks_and_recomputing_change_no_step(backbone, monkeypatch):
    def weights(**options):
        trainer = Trainer(recipe(backbone).for_dataset("ccgr"), 3, "cpu", **options)
        for seed in range(3):
            trainer.step({"rgb": random_clips(4, 2, seed), "label": torch.tensor([0, 0, 1, 1])})
        return tensors(trainer.model)

    expected, sizes, normalise = weights(), [], biggergait._normalise
    monkeypatch.setattr(biggergait, "_CHUNK_VALUES", 2400)
    monkeypatch.setattr(biggergait, "_normalise", lambda x: sizes.append(x.numel()) or normalise(x))
    torch.testing.assert_close(weights(recompute=True), expected, rtol=1e-3, atol=1e-4)
    assert 1200 < max(sizes) <= 2400


def test_the_projection_is_half_the_backbones_width_unless_a_checkpoint_has_the_old(tmp_path):
    backbone = write_backbone(tmp_path, hidden_size=160, num_hidden_layers=6)
    old, model = small(backbone), small(backbone)
    assert model.projections[0].output.in_channels == 160 // 2 // 16
    old.projections = torch.nn.ModuleList(
        biggergait._Projection(160, 192 // 16, 4) for _ in range(6)
    )
    model.load_state_dict(old.state_dict())
    assert torch.equal(*(one(random_clips()).embeddings for one in (old, model)))


RANK = """
import sys, torch
from ccgr_data._runtime.ranks import gather
from ccgr_data.training import Trainer
from ccgr_data.training.distributed import working_on
from tests.training.test_biggergait import mask_branch, random_clips, recipe
mask_branch._PERSONS_SHARE = 0
with working_on("cuda") as device:
    trainer = Trainer(recipe(sys.argv[1]).for_dataset("ccgr"), 3, device, recompute=True)
    rank, mask, states = device.index, trainer.model.mask, []
    for step in range(4):
        trainer.step({"rgb": random_clips(seed=2 * step + rank), "label": torch.tensor([rank] * 2)})
        states.append((mask.get_extra_state(), mask.down_sampling.weight.tolist()))
    first, second = gather(states)
    assert first == second and "middle" in states[1][0] and states[2] == states[3], (first, second)
    trainer.close()
"""


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ranks_learn_one_mask_and_then_leave_it(backbone, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    processes.ranks(2, "-c", RANK, backbone)


@pytest.mark.usefixtures("any_mask")
def test_a_copy_of_its_file_trains_the_same_as_a_users_model(backbone, walkers, tmp_path):
    own = f"{shutil.copy(biggergait.__file__, tmp_path / 'my_biggergait.py')}:BiggerGait"
    for run, model in (("ours", "biggergait"), ("own", own)):
        train(recipe(backbone, model, steps=3), tmp_path / run, walkers, settings=UNSCORED)
    ours, users = load_model(tmp_path / "ours"), load_model(tmp_path / "own", own)
    assert type(users) is not BiggerGait
    torch.testing.assert_close(tensors(ours), tensors(users), rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "Mask_Branch."])
def test_a_mask_from_a_file_stays_and_the_run_opens_without_it(backbone, walkers, tmp_path, prefix):
    mask = tensors(with_a_mask(small(backbone)).mask)
    file = save({prefix + key: value for key, value in mask.items()}, tmp_path / "mask.pt")
    train(recipe(backbone, steps=2, mask=str(file)), tmp_path / "run", walkers, settings=UNSCORED)
    file.unlink()
    model = load_model(tmp_path / "run")
    assert torch.equal(model.mask.down_sampling.weight, mask["down_sampling.weight"])
    assert model.masks(random_clips()[0]).shape == (3, 4, 2)


@pytest.mark.usefixtures("any_mask")
def test_opengaits_checkpoint_embeds_and_starts_a_run(ccgr, backbone, walkers, tmp_path):
    run, theirs, out = tmp_path / "run", tmp_path / "theirs.pt", tmp_path / "theirs.npz"
    train(recipe(backbone, steps=2, form="plain"), run, walkers, settings=Settings(device="cpu"))
    export(run, theirs)
    ours, weights = load_model(run), torch.load(theirs)["model"]
    ours.mask.choose_channel()
    weights |= {f"Backbone.{key}": value for key, value in ours.backbone.state_dict().items()}
    weights |= {"Gait_Net.Gait_List.0.FCs.fc_bin": torch.ones(1), "Renamed.weight": torch.ones(1)}
    embed = ["embed", theirs, "--root", walkers, "--out", out, "--model-arg", "patch_rows=4"]
    save(weights, theirs)
    assert ccgr(*embed, "--model-arg", f"backbone={backbone}").code == 0
    assert load_embeddings(out).embeddings.shape == (30, 16, 48)

    later = recipe(backbone, steps=1, form="plain").model_copy(update={"rate": 1e-12})
    train(later, tmp_path / "later", walkers, init=theirs, settings=UNSCORED)
    started = load_model(tmp_path / "later")
    for part in ("mask.down_sampling", "projections", "heads.0.blocks", "heads.11.head"):
        both = (list(model.get_submodule(part).parameters()) for model in (started, ours))
        torch.testing.assert_close(*both)
    assert "mask" not in read_log(tmp_path / "later")[0]

    other = write_backbone(tmp_path / "other", seed=1)
    assert "backbone differs" in ccgr(*embed, "--model-arg", f"backbone={other}").err
    del weights["HumanSpace_Conv.7.4.bias"]
    save(weights, theirs)
    assert "HumanSpace_Conv.7.4.bias" in ccgr(*embed, "--model-arg", f"backbone={backbone}").err


def test_mistakes_are_named(backbone, tmp_path, monkeypatch):
    (tmp_path / "text.pt").write_text("<html>Sign in to download</html>")
    torch.save(torch.ones(1), tmp_path / "tensor.pt")
    for arguments, message in (
        ({"form": "big"}, "form is grouped or plain; got 'big'"),
        ({"patch_rows": 5}, "patch_rows is an even number"),
        ({"mask_steps": -1}, "mask_steps is a whole number"),
        ({"mask": str(tmp_path / "absent.pt")}, "mask branch from .*absent.pt"),
        ({"mask": str(tmp_path / "text.pt")}, "mask branch from .*text.pt"),
        ({"mask": str(tmp_path / "tensor.pt")}, "mask branch from .*tensor.pt"),
        ({"mask": str(save({}, tmp_path / "empty.pt"))}, "it has no bn_s.running_mean"),
    ):
        with pytest.raises(UsageError, match=message):
            small(backbone, **arguments)(random_clips())
    for folder, message in (
        (str(tmp_path), "Cannot load the backbone"),
        (write_backbone(tmp_path / "vit", "vit"), "its type is vit"),
        (write_backbone(tmp_path / "short", num_hidden_layers=4), "multiple of 6 layers"),
    ):
        with pytest.raises(UsageError, match=message):
            small(folder)
    with pytest.raises(UsageError, match=r"float RGB clips .* got torch.uint8"):
        small(backbone)(random_clips().byte())
    with pytest.raises(UsageError, match="6 groups and 3 heads"):
        BiggerGait.opengait_arguments({"HumanSpace_Conv.5.1.bias": 0, "a.real_gait.2.b": 0})
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match=r"pip install .*\[transformers\]"):
        small(backbone)


@pytest.mark.cuda
@pytest.mark.usefixtures("any_mask")
def test_it_trains_and_is_scored_on_a_gpu_with_no_network(backbone, walkers, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert train(recipe(backbone), tmp_path, walkers, settings=Settings(device="cuda")).sequences
    clips, model = random_clips(), load_model(tmp_path)
    with torch.no_grad():
        expected, found = model(clips).embeddings, model.cuda()(clips.cuda()).embeddings.cpu()
    assert (found - expected).norm() < 1e-2 * expected.norm()
