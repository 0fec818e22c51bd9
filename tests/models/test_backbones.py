"""`model: timm` and `model: hf` on images, against tiny random models in those libraries themselves."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import easyfl_ext
from easyfl_ext.deploy.local import local_sites
from easyfl_ext.deploy.server import serve
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.models.backbones import Encoder, TimmBackbone
from tests.deploy.in_process import InProcess, deployed
from tests.support import BASE, assert_close, assert_identical, assert_same_run, run

pytestmark = pytest.mark.slow
PROBE = {"model_args.freeze": True}
IMAGES = torch.randint(256, (36, 1, 12, 12), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def with_statistics(network):
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor in (norm.running_mean, norm.running_var, norm.weight.data):
                tensor.uniform_(0.5, 1)
    return network.eval()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    import timm
    import transformers

    root = tmp_path_factory.mktemp("backbones")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        # Its norms hold an activation.
        network = with_statistics(
            timm.create_model("test_efficientnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
        )
        timm.models.save_for_hf(network, root / "timm", safe_serialization=True)
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
        with_statistics(transformers.ResNetForImageClassification(config)).save_pretrained(root / "hf")
        transformers.ConvNextImageProcessor(size={"shortest_edge": 16}).save_pretrained(root / "hf")
    return {kind: str(root / kind) for kind in ("timm", "hf")}


def settings(folders, kind="timm", images=IMAGES):
    y = torch.arange(36) % 3
    easyfl_ext.register_dataset({"x": images[:24], "y": y[:24]}, {"x": images[24:], "y": y[24:]})
    few = {"data.num_of_clients": 3, "data.min_size": 1, "server.clients_per_round": 3, "server.rounds": 2}
    return {"model": kind, "model_args.name": folders[kind], **few}


@pytest.fixture
def encoded(monkeypatch):
    """How many images each pass of an encoder has taken."""
    counts, forward = [], Encoder.forward
    monkeypatch.setattr(Encoder, "forward", lambda self, x: counts.extend([len(x)] * (x.ndim > 2)) or forward(self, x))
    return counts


@pytest.mark.parametrize("kind", ["timm", "hf"])
def test_a_probe_has_the_librarys_features_and_sends_and_stores_its_head_alone(folders, kind):
    import safetensors.torch
    import timm
    import transformers

    result, colour = run(settings(folders, kind) | PROBE), IMAGES.expand(-1, 3, -1, -1)
    if kind == "timm":
        network = timm.create_model(f"local-dir:{folders[kind]}", pretrained=True, num_classes=0).eval()
        expected = network(timm.data.create_transform(**timm.data.resolve_model_data_config(network))(colour / 255))
    else:
        inputs = transformers.AutoImageProcessor.from_pretrained(folders[kind])(colour.float(), return_tensors="pt")
        expected = transformers.AutoModel.from_pretrained(folders[kind])(**inputs).pooler_output.flatten(1)
    model = easyfl_ext.load_model(result.run_dir).train()
    torch.testing.assert_close(model.encoder(IMAGES), expected)
    loss = nn.functional.cross_entropy(model.head(expected[24:]), torch.arange(12) % 3)
    assert result.metrics["test/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert result.history[0]["bytes/up"] == 3 * sum(own.nbytes for own in model.head.parameters())
    assert set(safetensors.torch.load_file(result.run_dir / "model.safetensors")) == {"head.weight", "head.bias"}


@pytest.mark.parametrize(
    "keys",
    [{}, {"algorithm": "ditto", "data.feature_skew": "noise"}, {"algorithm": "moon"}, {"execution.batched": True}],
)
def test_kept_features_spare_the_encoder_and_change_nothing(folders, encoded, keys):
    conf = settings(folders, "hf") | PROBE | keys | {"client.optimizer.lr": 0.01}
    kept, passes = run(conf), sum(encoded)
    encoded.clear()
    run(conf | {"server.rounds": 4})
    assert sum(encoded) == passes
    assert_close(kept, run(conf | {"model_args.cache_features": False}))


def test_unseen_clients_images_are_encoded_once_too(folders, caplog):
    conf = settings(folders, "hf") | PROBE | {"algorithm": "ditto", "data.unseen_clients": 0.3}
    kept, counts = run(conf), [line.split()[-3] for line in caplog.messages if "computes the features" in line]
    assert sum(map(int, counts)) == len(IMAGES)
    assert kept.metrics == pytest.approx(run(conf | {"model_args.cache_features": False}).metrics, abs=1e-4)


def test_images_that_may_be_augmented_are_encoded_each_time(folders, encoded):
    class Flipping(easyfl_ext.BaseClient):
        def compute_loss(self, batch):
            return super().compute_loss((batch[0].flip(3), batch[1]))

    def images_a_round(**keys):
        counts = []
        for rounds in (1, 2):
            encoded.clear()
            run(conf | {"server.rounds": rounds, "server.test_every": 9} | keys)
            counts.append(sum(encoded))
        return counts[1] - counts[0]

    conf = settings(folders, "hf") | PROBE
    easyfl_ext.register_client(Flipping, name="flipping")
    assert images_a_round(**{"client.name": "flipping"}) == 24
    easyfl_ext.register_dataset([(image, place % 3) for place, image in enumerate(IMAGES)])
    assert (images_a_round(), images_a_round(**{"model_args.cache_features": True})) == (36, 0)


def test_a_folder_of_images_comes_without_a_normalisation_of_its_own(folders, encoded):
    for place, image in enumerate(IMAGES):
        Path(f"images/{place % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(f"images/{place % 3}/{place}.png")
    data = {"dataset": "image_folder", "root": "images", "num_of_clients": 2, "image_size": 12, "augment": True}
    result = run({"model": "hf", "model_args.name": folders["hf"], "data": data, "server.rounds": 9} | PROBE)
    x = result.data.test.samples().fetch(torch.arange(4))[0]
    assert (x.min(), x.max()) == (0, 1) and sum(encoded) > 9 * result.data.train.size()


@pytest.mark.parametrize(
    ("keys", "trains"),
    [
        ({}, lambda name: True),
        ({"model_args.freeze": ["conv_stem", "bn1"]}, lambda name: not name.startswith(("conv_stem", "bn1"))),
        ({"model_args.lora.r": 2}, lambda name: "lora_" in name),
        ({"model_args.lora.r": 2, "algorithm": "ffalora", "data.dataset": ""}, lambda name: "lora_B" in name),
    ],
)
def test_only_what_is_not_frozen_moves_and_its_statistics_with_it(folders, keys, trains):
    conf = settings(folders) | keys
    start = TimmBackbone(easyfl_ext.DataSpec((1, 12, 12), {"": (3,)}), folders["timm"])
    before, after = start.encoder.network.state_dict(), run(conf).model.encoder.network.state_dict()
    for name, value in after.items():
        plain = name.removeprefix("base_model.model.").replace(".base_layer", "")
        if plain in before and ("running_" in name or value.ndim > 1):
            assert torch.equal(value, before[plain]) != trains(plain), name
        elif "lora_B" in name:
            assert value.any()


def test_a_probe_composes_with_workers_a_resume_sites_and_privacy(folders):
    conf = settings(folders, "hf") | PROBE
    whole = run(conf)
    assert_same_run(run(conf | {"execution.backend": "process", "execution.workers": 1}), whole)
    assert_same_run(easyfl_ext.resume(run(conf | {"server.rounds": 1}).run_dir, {"server.rounds": 2}), whole)
    assert_close(deployed(conf)[0], whole)
    private = {"privacy": {"unit": "sample", "epsilon": 4, "clip_norm": 1, "sample_rate": 0.5}}
    for keys in (PROBE, {"model_args.freeze": False, "model_args.lora.r": 2}):
        assert run(conf | private | keys).summary["privacy"]["steps"] == 4


def test_kept_features_are_those_of_the_starting_weights(folders):
    conf = settings(folders, "hf")
    conf |= PROBE | {"init_from": str(run(conf).run_dir), "client.optimizer.lr": 0.01}
    whole = run(conf)
    assert_close(whole, run(conf | {"model_args.cache_features": False}))
    assert_identical(easyfl_ext.resume(run(conf | {"server.rounds": 1}).run_dir, {"server.rounds": 2}), whole)
    sites = InProcess(local_sites(BASE | conf | {"init_from": ""}))
    with pytest.raises(ConfigError, match="another frozen encoder"):
        serve(BASE | conf, sites, Path("server"))


@pytest.mark.parametrize("keys", [PROBE, {"model_args.lora.r": 2}], ids=["probe", "lora"])
@pytest.mark.parametrize("kind", ["timm", "hf"])
def test_an_export_is_a_classifier_of_its_library(folders, kind, keys):
    import timm
    import transformers

    result, colour = run(settings(folders, kind) | keys | {"server.rounds": 1}), IMAGES.expand(-1, 3, -1, -1)
    out = easyfl_ext.export(result.run_dir, "out")
    if kind == "timm":
        network = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
        scores = network(timm.data.create_transform(**timm.data.resolve_model_data_config(network))(colour / 255))
    else:
        inputs = transformers.AutoImageProcessor.from_pretrained(out)(colour.float(), return_tensors="pt")
        scores = transformers.AutoModelForImageClassification.from_pretrained(out)(**inputs).logits
    torch.testing.assert_close(scores, result.model(IMAGES), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model_args.freeze": ["conv_stm"]}, "no part of the model.*conv_stem"),
        ({"model_args.freeze": True, "model_args.lora": True}, "Drop model_args.freeze"),
        ({"model_args.cache_features": True}, "no features to keep"),
        ({"model_args.freez": True}, "model_args.freez.*freeze"),
        ({"model_args.name": "nobody/nothing"}, "cannot be downloaded"),
        ({"model_args.freeze": True, "algorithm": "fedbn"}, "model has none"),
    ],
)
def test_what_cannot_work_is_refused(folders, monkeypatch, keys, words):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=words):
        run(settings(folders) | keys)


def test_images_that_are_normalised_already_must_be_declared(folders):
    conf = settings(folders, "hf", IMAGES / 128 - 1)
    with pytest.raises(DataError, match=r"from 0 to 1.*model_args\.preprocess=false"):
        run(conf)
    assert run(conf | {"model_args.preprocess": False}).model.encoder.preprocess is None
